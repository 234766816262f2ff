//! The few links over which news reaches every node, whichever nodes are gone.
//!
//! Nodes are the corners of a hypercube, as in collectives, so a healthy job has these connections anyway. For each bit,
//! a node is joined to the one that differs in that bit. If that is gone, the nearest that agrees with it in this bit and
//! all higher ones takes its place.

use crate::seam::runs::{Runs, ranks_in};
use crate::{Error, Result};

/// Which ranks of the job are on which node. Nodes are numbered in the order of their lowest ranks.
pub(crate) struct Placement {
    pub(crate) node_of: Box<[u32]>,
    nodes: Vec<Runs>,
}

impl Placement {
    pub(super) fn new(size: usize, nodes: Vec<Runs>) -> Result<Self> {
        let mut node_of = vec![u32::MAX; size];
        let mut place = |node, rank: usize| node_of.get_mut(rank).map(|it| std::mem::replace(it, node));
        let is_new = |(node, runs)| ranks_in(runs).all(|rank| place(node, rank) == Some(u32::MAX));
        if !(0..).zip(&nodes).all(is_new) || node_of.contains(&u32::MAX) {
            return Err(Error::startup("a rank is on no node, or on two; see the other ranks' errors"));
        }
        Ok(Self { node_of: node_of.into(), nodes })
    }

    pub(crate) fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// In ascending order.
    pub(super) fn ranks_on(&self, node: usize) -> impl Iterator<Item = usize> {
        ranks_in(&self.nodes[node])
    }

    /// The ranks on `rank`'s node, likewise.
    pub(crate) fn ranks_beside(&self, rank: usize) -> impl Iterator<Item = usize> {
        self.ranks_on(self.node_of[rank] as usize)
    }
}

/// The neighbour of node `own` for one `bit`, among `count` nodes. `contact` gives a node's rank to talk to, if it has any left.
pub(super) fn neighbour(
    (own, count): (usize, usize),
    bit: u32,
    contact: impl FnMut(usize) -> Option<usize>,
) -> Option<usize> {
    (0..1 << bit).map(|low| own ^ 1 << bit ^ low).filter(|&node| node < count).find_map(contact)
}

pub(super) fn neighbours(cube: (usize, usize), contact: impl Fn(usize) -> Option<usize>) -> Vec<usize> {
    (0..cube.1.next_power_of_two().ilog2()).filter_map(|bit| neighbour(cube, bit, &contact)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn news_reaches_every_node_whichever_are_gone() {
        for count in 1..=11_usize {
            for alive in 1..1_u32 << count {
                let contact = |node: usize| (alive >> node & 1 == 1).then_some(node);
                let (mut heard, mut next) = (0, vec![alive.ilog2() as usize]);
                while let Some(node) = next.pop() {
                    heard |= 1 << node;
                    let others = neighbours((node, count), contact);
                    assert!(others.len() <= 4);
                    next.extend(others.into_iter().filter(|other| heard >> other & 1 == 0));
                }
                assert_eq!(heard, alive, "{count} nodes");
            }
        }
    }
}
