//! The order in which the host folds a team's ranks, as a binary tree whose leaves are cliques, and the steps
//! by which the cliques go up and down it.
//!
//! The data is cut into *cells*. Where two subtrees join, each keeps half of the cells that it held, and gives the
//! rest to the other. So on the way up a clique sends each cell once at most, and the way down costs no more.
//! A cell also belongs to a *lane*, and the members of a clique share the lanes, so that all their links are used.

use std::ops::Range;

use comm_core::{Result, Team};

use crate::kernels::MOST_MEMBERS;
use crate::team::agreement::gather;
use crate::team::peers::{Peers, Route};

#[derive(Debug)]
pub(crate) struct Tree {
    root: Subtree,
    /// The ranks of each clique, from left to right.
    cliques: Vec<Vec<usize>>,
    /// The size of the largest clique.
    pub(crate) lanes: usize,
}

#[derive(Debug)]
struct Subtree {
    cliques: Range<usize>,
    height: u32,
    sides: Option<Box<[Subtree; 2]>>,
}

/// A part of the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cell {
    pub(super) lane: usize,
    /// A bit for each height, which is set if the right side keeps the cell there. The lowest has the highest bit.
    path: usize,
}

/// What a rank does where its subtree joins another.
#[derive(Debug)]
pub(super) struct Level {
    pub(super) is_right: bool,
    /// The cliques on its own side, and on the other.
    pub(super) own: Range<usize>,
    pub(super) other: Range<usize>,
    pub(super) runs: Vec<Run>,
}

/// Cells that lie side by side, and that one rank of the other side holds too.
#[derive(Debug)]
pub(super) struct Run {
    pub(super) cells: Range<usize>,
    pub(super) peer: usize,
    pub(super) keeps: bool,
}

impl Subtree {
    fn join(left: Self, right: Self) -> Self {
        let (cliques, height) = (left.cliques.start..right.cliques.end, left.height.max(right.height) + 1);
        Self { cliques, height, sides: Some(Box::new([left, right])) }
    }

    /// The ranks of a node fold pairwise. `reach` is the size of the largest subtree that each has mapped.
    fn of_node(ranks: &[usize], reach: &[u32], cliques: &mut Vec<Vec<usize>>) -> Self {
        let width = ranks.len().next_power_of_two();
        if ranks.iter().all(|&rank| reach[rank] as usize >= width) {
            cliques.push(ranks.to_vec());
            return Self { cliques: cliques.len() - 1..cliques.len(), height: 0, sides: None };
        }
        let (left, right) = ranks.split_at(width / 2);
        Self::join(Self::of_node(left, reach, cliques), Self::of_node(right, reach, cliques))
    }

    /// The first nodes pair up until a power of two is left, and those fold pairwise.
    fn of_nodes(mut nodes: Vec<Self>) -> Self {
        while nodes.len() > 1 {
            let (mut pairs, mut rest) =
                (nodes.len() - nodes.len().next_power_of_two() / 2, nodes.into_iter());
            nodes = Vec::new();
            while let Some(left) = rest.next() {
                let right = pairs.checked_sub(1).and_then(|_| rest.next());
                pairs = pairs.saturating_sub(1);
                nodes.push(right.into_iter().fold(left, Self::join));
            }
        }
        nodes.remove(0)
    }
}

impl Tree {
    /// Collective.
    pub(crate) fn exchange(team: &Team, peers: &Peers) -> Result<Self> {
        let topology = team.topology();
        let nodes = Vec::from_iter((0..topology.node_count()).map(|node| topology.ranks_on(node)));
        let is_mapped = |rank: usize| peers.paths[rank].route != Route::Staged;
        Ok(Self::new(&nodes, &gather(team, reach(nodes[topology.node()], team.rank(), is_mapped))?))
    }

    fn new(nodes: &[&[usize]], reach: &[u32]) -> Self {
        let mut cliques = Vec::new();
        let root = Subtree::of_nodes(
            nodes.iter().map(|ranks| Subtree::of_node(ranks, reach, &mut cliques)).collect(),
        );
        Self { root, lanes: cliques.iter().map(Vec::len).fold(1, usize::max), cliques }
    }

    pub(crate) fn is_one_clique(&self) -> bool {
        self.cliques.len() == 1
    }

    /// The number of each rank's clique.
    pub(super) fn clique_numbers(&self) -> Vec<usize> {
        let mut numbers = vec![0; self.cliques.iter().map(Vec::len).sum()];
        for (number, ranks) in self.cliques.iter().enumerate() {
            ranks.iter().for_each(|&rank| numbers[rank] = number);
        }
        numbers
    }

    pub(crate) fn clique_of(&self, rank: usize) -> &[usize] {
        &self.cliques[self.clique_numbers()[rank]]
    }

    /// The number of the member that has a lane, in a clique of `members`.
    pub(super) fn carrier(&self, lane: usize, members: usize) -> usize {
        lane * members / self.lanes
    }

    /// Cells that spread a vector evenly, in order.
    pub(super) fn even_cells(&self) -> Vec<Cell> {
        let of_lane = |lane| (0..1 << self.root.height).map(move |path| Cell { lane, path });
        (0..self.lanes).flat_map(of_lane).collect()
    }

    /// For each rank, a cell that the rank itself holds at the top.
    pub(super) fn cells_by_rank(&self) -> Vec<Cell> {
        let cell = |(rank, clique): (usize, usize)| {
            let members = &self.cliques[clique];
            let lane = (members.partition_point(|&other| other < rank) * self.lanes).div_ceil(members.len());
            let bits =
                self.joins(clique).into_iter().map(|(at, is_right)| usize::from(is_right) * self.bit(at));
            Cell { lane, path: bits.sum() }
        };
        self.clique_numbers().into_iter().enumerate().map(cell).collect()
    }

    /// The cells that a rank holds at first, and its levels from the lowest on. The cells must be sorted.
    pub(super) fn levels(&self, rank: usize, cells: &[Cell]) -> (Range<usize>, Vec<Level>) {
        let clique = self.clique_numbers()[rank];
        let carrier = |clique: usize, cell: Cell| {
            self.cliques[clique][self.carrier(cell.lane, self.cliques[clique].len())]
        };
        let own = cells.partition_point(|&cell| carrier(clique, cell) < rank)
            ..cells.partition_point(|&cell| carrier(clique, cell) <= rank);
        let mut held = Vec::from_iter(own.clone());
        let level = |(at, is_right): (&Subtree, bool)| {
            let [own, other] =
                [is_right, !is_right].map(|side| &at.sides.as_ref().expect("it joins")[usize::from(side)]);
            let mut runs = Vec::<Run>::new();
            held.retain(|&index| {
                let cell = cells[index];
                let (peer, keeps) =
                    (carrier(self.holder(other, cell), cell), (cell.path & self.bit(at) != 0) == is_right);
                match runs.last_mut() {
                    Some(run) if (run.cells.end, run.peer, run.keeps) == (index, peer, keeps) => {
                        run.cells.end += 1
                    }
                    _ => runs.push(Run { cells: index..index + 1, peer, keeps }),
                }
                keeps
            });
            Level { is_right, own: own.cliques.clone(), other: other.cliques.clone(), runs }
        };
        (own, self.joins(clique).into_iter().rev().map(level).collect())
    }

    fn bit(&self, at: &Subtree) -> usize {
        1 << (self.root.height - at.height)
    }

    /// The subtrees above a clique from the root on, each with whether the clique is on its right.
    fn joins(&self, clique: usize) -> Vec<(&Subtree, bool)> {
        let (mut at, mut joins) = (&self.root, Vec::new());
        while let Some(sides) = &at.sides {
            let is_right = sides[1].cliques.contains(&clique);
            joins.push((at, is_right));
            at = &sides[usize::from(is_right)];
        }
        joins
    }

    /// The clique that holds a subtree's result for a cell.
    fn holder(&self, mut at: &Subtree, cell: Cell) -> usize {
        while let Some(sides) = &at.sides {
            at = &sides[usize::from(cell.path & self.bit(at) != 0)];
        }
        at.cliques.start
    }
}

/// The size of the largest subtree of a node that holds `me`, and all of whose ranks `me` has mapped.
fn reach(on_node: &[usize], me: usize, is_mapped: impl Fn(usize) -> bool) -> u32 {
    let index = on_node.partition_point(|&rank| rank < me);
    let is_whole =
        |&width: &usize| on_node.iter().skip(index / width * width).take(width).all(|&rank| is_mapped(rank));
    (0..=MOST_MEMBERS.ilog2()).map(|level| 1 << level).take_while(is_whole).last().unwrap_or(1) as u32
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    /// Nodes of these sizes, on which the rank `alone` maps no other.
    fn tree(sizes: &[usize], alone: Option<usize>) -> (Tree, Vec<Vec<usize>>) {
        let mut ranks = 0..;
        let nodes = Vec::from_iter(sizes.iter().map(|&size| Vec::from_iter(ranks.by_ref().take(size))));
        let is_mapped = |me, rank| me == rank || alone != Some(me) && alone != Some(rank);
        let of_node = |node: &Vec<usize>| {
            Vec::from_iter(node.iter().map(|&me| reach(node, me, |rank| is_mapped(me, rank))))
        };
        let reach = Vec::from_iter(nodes.iter().flat_map(of_node));
        (Tree::new(&Vec::from_iter(nodes.iter().map(Vec::as_slice)), &reach), nodes)
    }

    fn text(tree: &Tree, at: &Subtree) -> String {
        match &at.sides {
            Some(sides) => format!("({} {})", text(tree, &sides[0]), text(tree, &sides[1])),
            None => format!("{:?}", tree.cliques[at.cliques.start]),
        }
    }

    #[test]
    fn cliques_are_whole_subtrees_of_the_hosts_order() {
        let shown = |sizes: &[usize], alone| text(&tree(sizes, alone).0, &tree(sizes, alone).0.root);
        assert_eq!(shown(&[5], None), "[0, 1, 2, 3, 4]");
        assert_eq!(shown(&[7], Some(1)), "((([0] [1]) [2, 3]) [4, 5, 6])");
        assert_eq!(shown(&[1; 6], None), "((([0] [1]) ([2] [3])) ([4] [5]))");
        assert_eq!(shown(&[1; 5], None), "((([0] [1]) [2]) ([3] [4]))");
        assert_eq!(Vec::from_iter(tree(&[130], None).0.cliques.iter().map(Vec::len)), [64, 64, 2]);
    }

    #[test]
    fn every_cell_is_folded_in_order_and_no_node_sends_more_than_twice_the_vector() {
        let layouts: [(&[usize], _); 6] = [
            (&[8; 16], None),
            (&[3, 1, 8, 2, 5], None),
            (&[7, 7], Some(1)),
            (&[1; 13], None),
            (&[70, 2], Some(69)),
            (&[3], Some(2)),
        ];
        for (sizes, alone) in layouts {
            let (tree, nodes) = tree(sizes, alone);
            let node_of = |rank| nodes.iter().position(|node| node.contains(&rank)).unwrap();
            let by_rank = tree.cells_by_rank();
            let mut sorted = by_rank.clone();
            sorted.sort();
            for cells in [tree.even_cells(), sorted] {
                // What each rank has of each cell, and the messages on their way.
                let (mut held, mut mail) = (BTreeMap::new(), BTreeMap::new());
                let (mut plans, mut sent) = (Vec::new(), vec![0; nodes.len()]);
                for rank in 0..by_rank.len() {
                    let (own, levels) = tree.levels(rank, &cells);
                    held.extend(own.map(|cell| ((rank, cell), format!("{:?}", tree.clique_of(rank)))));
                    plans.extend(
                        levels.into_iter().map(|level| (level.own.len() + level.other.len(), rank, level)),
                    );
                }
                plans.sort_by_key(|plan| plan.0);
                for stage in plans.chunk_by(|one, next| one.0 == next.0) {
                    for keeps in [false, true] {
                        for (_, rank, level) in stage {
                            for run in level.runs.iter().filter(|run| run.keeps == keeps) {
                                // What is kept is sent on the way down.
                                sent[node_of(*rank)] +=
                                    run.cells.len() * usize::from(node_of(*rank) != node_of(run.peer));
                                let mut parts = Vec::from_iter(
                                    run.cells.clone().map(|cell| held.remove(&(*rank, cell)).unwrap()),
                                );
                                if !keeps {
                                    mail.insert((*rank, run.peer, run.cells.start), parts);
                                    continue;
                                }
                                let mut theirs = mail.remove(&(run.peer, *rank, run.cells.start)).unwrap();
                                assert_eq!(theirs.len(), parts.len());
                                if level.is_right {
                                    std::mem::swap(&mut parts, &mut theirs);
                                }
                                let joined =
                                    parts.iter().zip(theirs).map(|(left, right)| format!("({left} {right})"));
                                held.extend(run.cells.clone().map(|cell| (*rank, cell)).zip(joined));
                            }
                        }
                    }
                }
                assert!(mail.is_empty() && held.len() == cells.len(), "{sizes:?}");
                assert!(held.values().all(|fold| *fold == text(&tree, &tree.root)), "{sizes:?}");
                if cells == tree.even_cells() {
                    assert!(sent.iter().all(|&sent| sent <= 2 * cells.len()), "{sizes:?}: {sent:?}");
                } else {
                    assert!(held.keys().all(|&(rank, cell)| cells[cell] == by_rank[rank]), "{sizes:?}");
                }
            }
        }
    }
}
