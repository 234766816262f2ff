//! The nodes of a team as one of its ranks sees them, and the hypercube along which they combine.
//!
//! If the nodes are no power of two, the first ones pair up until that many *corners* are left. From there neighbours
//! combine, then pairs of neighbours, and so on, the lower on the left.

use std::ops::Range;

use super::records::RECORD;
use crate::collective::node::longest_element;
use crate::collective::task::Pattern;
use crate::group::Group;
use crate::shm::rounds::capacity;
use crate::shm::team_segment::Layout;

/// Data that goes inline with the header crosses every level of the hypercube whole, where a long call moves about twice its
/// length in all, but in twice the steps. This many bytes in all levels together break even.
const INLINE_BUDGET: usize = 128 << 10;
/// A block this short is not worth a frame of its own, however many there are.
const NEVER_ALONE: usize = 256;
/// One this long is, since going inline costs it several copies.
const ALWAYS_ALONE: usize = 32 << 10;
/// Only so many ranks of a node carry pieces of a reduction side by side.
const MOST_CARRIERS: usize = 8;

/// One step of a node on its way up. The way down is the same steps, backwards.
#[derive(Clone, Copy)]
pub(super) enum Hop {
    /// It takes in its right neighbour, and stands for both.
    Absorb(usize),
    /// It leaves all that follows to its left neighbour.
    Yield(usize),
    Swap {
        peer: usize,
        level: u32,
        is_left: bool,
    },
}

impl Hop {
    pub(super) fn peer(self) -> usize {
        let (Self::Absorb(peer) | Self::Yield(peer) | Self::Swap { peer, .. }) = self;
        peer
    }
}

/// So many nodes.
#[derive(Clone, Copy, Default)]
pub(super) struct Hypercube(pub(super) usize);

impl Hypercube {
    pub(super) fn levels(self) -> u32 {
        self.0.ilog2()
    }

    fn pairs(self) -> usize {
        self.0 - (1 << self.levels())
    }

    pub(super) fn corner_of(self, node: usize) -> usize {
        node - node.div_ceil(2).min(self.pairs())
    }

    pub(super) fn nodes_at(self, corner: usize) -> Range<usize> {
        corner + corner.min(self.pairs())..corner + 1 + (corner + 1).min(self.pairs())
    }

    pub(super) fn hops(self, node: usize) -> Vec<Hop> {
        let corner = self.corner_of(node);
        let swap = |level: u32| Hop::Swap {
            peer: self.nodes_at(corner ^ (1usize << level)).start,
            level,
            is_left: (corner >> level) & 1 == 0,
        };
        match self.nodes_at(corner) {
            pair if pair.start != node => vec![Hop::Yield(pair.start)],
            pair => pair.skip(1).map(Hop::Absorb).chain((0..self.levels()).map(swap)).collect(),
        }
    }
}

/// Every limit here is the same on all ranks.
#[derive(Default)]
pub(crate) struct Nodes {
    pub(super) cube: Hypercube,
    pub(super) own: usize,
    pub(super) hops: Vec<Hop>,
    pub(super) node_of: Box<[u32]>,
    /// Whether each node holds consecutive ranks.
    pub(crate) are_in_order: bool,
    pub(super) carriers: usize,
    /// The most ranks on one node.
    pub(super) largest: usize,
    /// What a rank of any node can post in one round.
    pub(crate) capacity: usize,
    pub(crate) longest_element: usize,
    /// The bytes of a long call that go through the hypercube at a time.
    pub(crate) piece: usize,
}

impl Nodes {
    pub(super) fn new(group: &Group) -> Self {
        let (topology, chosen) =
            (&group.topology, group.job.settings.ring_size.map(usize::next_power_of_two));
        let (count, mut node_of) = (topology.node_count(), vec![0; group.size()]);
        (0..count)
            .for_each(|node| topology.ranks_on(node).iter().for_each(|&rank| node_of[rank] = node as u32));
        let sizes = || (0..count).map(|node| topology.ranks_on(node).len());
        // Nodes choose their rings by their caches, but none smaller than this.
        let layouts =
            || sizes().map(|size| Layout::new([size; 2], chosen.unwrap_or(2 << 20), chosen.is_some()));
        Self {
            cube: Hypercube(count),
            own: topology.node(),
            hops: Hypercube(count).hops(topology.node()),
            are_in_order: node_of.is_sorted(),
            node_of: node_of.into(),
            carriers: sizes().fold(MOST_CARRIERS, usize::min),
            largest: sizes().fold(0, usize::max),
            capacity: layouts().map(|layout| capacity(&layout)).fold(usize::MAX, usize::min),
            longest_element: layouts().map(|layout| longest_element(&layout)).fold(usize::MAX, usize::min),
            // Its last halves must still be worth a frame. A ring size that is set scales it.
            piece: (chosen.unwrap_or(1 << 20) / 2 * count.div_ceil(8)).min(8 << 20),
        }
    }

    fn depth(&self) -> usize {
        self.cube.0.next_power_of_two().ilog2() as usize
    }

    /// The longest vector that goes inline with the header.
    pub(crate) fn longest_vector(&self) -> usize {
        (INLINE_BUDGET / self.depth()).min(self.capacity - RECORD)
    }

    /// The longest block that does.
    pub(crate) fn longest_block(&self, pattern: Pattern) -> usize {
        let size = self.node_of.len();
        // A root posts all its blocks in one round if it can.
        let in_one_round = (self.capacity / size).saturating_sub(RECORD);
        let block = match pattern {
            Pattern::Broadcast { .. } => return self.longest_vector(),
            Pattern::Gather { .. } | Pattern::AllGather => 2 * INLINE_BUDGET / size,
            Pattern::Scatter { .. } => in_one_round,
            Pattern::AllToAll => in_one_round.min(4 * INLINE_BUDGET / (size * self.largest * self.depth())),
        };
        block.clamp(NEVER_ALONE, ALWAYS_ALONE).min(self.capacity - RECORD)
    }
}
