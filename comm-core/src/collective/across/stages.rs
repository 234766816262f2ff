//! Who combines with whom: the one tree along which a team on several nodes folds.
//!
//! A *crew* is the ranks of one node, or one rank of each node. If a crew of `n` is no power of two,
//! its first members pair up until one is left. From there neighbours combine, then pairs of
//! neighbours, and so on, the lower on the left. Nodes fold first, and then their results, by node.

use std::ops::Range;

use crate::group::Topology;

/// One step of a rank on its way up the tree. The way down is the same steps, backwards.
#[derive(Clone, Debug)]
pub(super) enum Stage {
    /// It folds in a peer's range from the right.
    Absorb(usize, Range<usize>),
    /// It gives its range to a peer, and has no part in what follows.
    Yield(usize, Range<usize>),
    /// It folds one half of its range with a peer, which folds the other.
    Halve {
        peer: usize,
        keep: Range<usize>,
        give: Range<usize>,
        is_left: bool,
        /// Whether the two are parent and child in a binomial tree from the crew's first member.
        is_edge: bool,
    },
}

/// `size` ranks, and which of them this one is.
pub(super) struct Crew<F> {
    pub(super) size: usize,
    pub(super) own: usize,
    pub(super) rank_at: F,
}

/// The steps that a crew has once it is a power of two.
pub(super) fn levels(size: usize) -> u32 {
    size.ilog2()
}

/// The place in a crew of the member that is number `survivor` once the crew is a power of two.
fn place_of(size: usize, survivor: usize) -> usize {
    survivor + survivor.min(size - (1 << levels(size)))
}

fn half(range: &Range<usize>, is_left: bool) -> Range<usize> {
    let middle = range.start + range.len() / 2;
    if is_left { range.start..middle } else { middle..range.end }
}

impl<F: Fn(usize) -> usize> Crew<F> {
    /// Adds this rank's steps for `range`, which is halved on the first `halvings` levels and then passed
    /// up whole. If the rank ends with a part of the result, returns its number among those, and the part.
    pub(super) fn climb(
        &self,
        halvings: u32,
        mut range: Range<usize>,
        stages: &mut Vec<Stage>,
    ) -> Option<(usize, Range<usize>)> {
        let (own, pairs) = (self.own, self.size - (1 << levels(self.size)));
        if own < 2 * pairs && own % 2 == 1 {
            stages.push(Stage::Yield((self.rank_at)(own - 1), range));
            return None;
        } else if own < 2 * pairs {
            stages.push(Stage::Absorb((self.rank_at)(own + 1), range.clone()));
        }
        let survivor = own - (own / 2).min(pairs);
        for level in 0..levels(self.size) {
            let peer = (self.rank_at)(place_of(self.size, survivor ^ 1 << level));
            let is_left = survivor >> level & 1 == 0;
            if level < halvings {
                let (keep, give, is_edge) =
                    (half(&range, is_left), half(&range, !is_left), survivor < 2 << level);
                range = keep.clone();
                stages.push(Stage::Halve { peer, keep, give, is_left, is_edge });
            } else if is_left {
                stages.push(Stage::Absorb(peer, range.clone()));
            } else {
                stages.push(Stage::Yield(peer, range));
                return None;
            }
        }
        Some((survivor, range))
    }
}

/// A team's ranks by node, as one of them sees them.
pub(super) struct Tree {
    pub(super) topology: Topology,
    /// This rank's place on its node.
    pub(super) local_rank: usize,
    /// Every node has at least two to the power of this many ranks. So many of each carry a share of a
    /// long vector between the nodes, side by side.
    pub(super) rail_levels: u32,
}

impl Tree {
    pub(super) fn new(topology: Topology, rank: usize) -> Self {
        let sizes = (0..topology.node_count()).map(|node| topology.ranks_on(node).len());
        let local_rank = topology.neighbours().partition_point(|&neighbour| neighbour < rank);
        Self { local_rank, rail_levels: sizes.map(levels).min().unwrap_or(0), topology }
    }

    /// The tree that folds in rank order: each run of consecutive ranks on one node counts as a node.
    pub(super) fn in_rank_order(topology: &Topology, rank: usize, size: usize) -> Self {
        let mut run_of = vec![0; size];
        for node in 0..topology.node_count() {
            for run in topology.ranks_on(node).chunk_by(|before, after| before + 1 == *after) {
                run.iter().for_each(|&member| run_of[member] = run[0] as u32);
            }
        }
        Self::new(Topology::new(run_of, rank), rank)
    }

    /// All ranks, node after node.
    pub(super) fn order(&self) -> impl Iterator<Item = usize> {
        (0..self.topology.node_count()).flat_map(|node| self.topology.ranks_on(node)).copied()
    }

    /// The longest chain of messages on the way up.
    pub(super) fn depth(&self) -> usize {
        let steps = |size: usize| size.next_power_of_two().ilog2() as usize;
        let nodes = self.topology.node_count();
        steps(nodes) + (0..nodes).map(|node| steps(self.topology.ranks_on(node).len())).max().unwrap_or(0)
    }

    fn on_rail(&self, node: usize, rail: usize) -> usize {
        let ranks = self.topology.ranks_on(node);
        ranks[place_of(ranks.len(), rail)]
    }

    /// This rank's steps for `len` elements: inside the node until it has `rail_levels` parts, and then
    /// between the nodes. Also returns the part of the result that it ends with, if any.
    pub(super) fn climb(&self, rail_levels: u32, len: usize) -> (Vec<Stage>, Option<Range<usize>>) {
        let (on_node, mut stages) = (self.topology.neighbours(), Vec::new());
        let node =
            Crew { size: on_node.len(), own: self.local_rank, rank_at: |local_rank| on_node[local_rank] };
        let held = node.climb(rail_levels, 0..len, &mut stages).and_then(|(rail, range)| {
            let (size, own) = (self.topology.node_count(), self.topology.node());
            Crew { size, own, rank_at: |node| self.on_rail(node, rail) }.climb(u32::MAX, range, &mut stages)
        });
        (stages, held.map(|(_, range)| range))
    }

    /// Every rank that ends a climb on all rails with a part of `len` elements, and that part.
    pub(super) fn holders(&self, len: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let nodes = self.topology.node_count();
        let narrow = |range, survivor: usize, levels| {
            (0..levels).fold(range, |range, level| half(&range, survivor >> level & 1 == 0))
        };
        (0..1 << self.rail_levels).flat_map(move |rail| {
            (0..1 << levels(nodes)).map(move |survivor| {
                let range = narrow(narrow(0..len, rail, self.rail_levels), survivor, levels(nodes));
                (self.on_rail(place_of(nodes, survivor), rail), range)
            })
        })
    }
}
