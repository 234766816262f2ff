//! What is known about each rank on another node. Only those that this rank has dealt with take memory.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::Token;
use super::arrival::Arriving;
use crate::base::exit_state::ExitState;
use crate::seam::link::Loss;

#[derive(Default)]
pub(super) struct Peer {
    /// Whether a frame has gone either way, and whether one has come from it.
    pub(super) is_in_contact: bool,
    pub(super) was_heard: bool,
    /// Whether it was in contact by the end of `init`, and whether it has said since that it is out of the world.
    pub(super) is_acquainted: bool,
    pub(super) has_left_world: bool,
    pub(super) has_said_farewell: bool,
    /// When it was lost, and what another rank has said about it.
    pub(super) lost_at: Option<Instant>,
    pub(super) reported_exit: Option<ExitState>,
    pub(super) loss: Option<Loss>,
    pub(super) arriving: Option<Arriving>,
    /// What the link has not finished with, and how many of those are native transfers.
    pub(super) sending: BTreeSet<Token>,
    pub(super) natives: usize,
    /// How many writes to its symmetric memory have been sent, and how many are known to have landed.
    pub(super) writes: u64,
    pub(super) landed: u64,
    /// The native transfers that were given up and may yet land, which no flush covers.
    pub(super) strays: usize,
    /// Grows as the frames of a long transfer to or from it go by.
    pub(super) strides: u64,
    /// Its last answer to a survey, when that came, and when it was last asked.
    pub(super) stuck: Option<(Duration, Instant)>,
    pub(super) surveyed_at: Option<Instant>,
}

impl Peer {
    /// Whether it is lost because it has ended, and not only because the way to it has failed.
    pub(super) fn has_ended(&self) -> bool {
        self.loss.as_ref().is_some_and(|loss| *loss == Loss::Closed || self.has_left_world)
    }

    /// Returns the sends that will never finish.
    pub(super) fn lose(&mut self, loss: Loss) -> BTreeSet<Token> {
        self.loss.get_or_insert(loss);
        self.lost_at.get_or_insert_with(Instant::now);
        (self.arriving, self.natives) = (None, 0);
        std::mem::take(&mut self.sending)
    }
}

/// Indexed by rank in the job.
pub(super) struct Peers {
    pub(super) size: usize,
    known: FxHashMap<usize, Peer>,
    /// Stands for all others. It is lost once the link has ended.
    pub(super) unknown: Peer,
}

impl Peers {
    pub(super) fn new(size: usize) -> Self {
        Self { size, known: FxHashMap::default(), unknown: Peer::default() }
    }

    /// The known peers that pass `test`, in ascending order.
    pub(super) fn select(&self, test: impl Fn(&Peer) -> bool) -> Vec<usize> {
        let mut ranks =
            Vec::from_iter(self.known.iter().filter(|(_, peer)| test(peer)).map(|(&rank, _)| rank));
        ranks.sort_unstable();
        ranks
    }

    pub(super) fn in_contact(&self) -> Vec<usize> {
        self.select(|peer| peer.is_in_contact)
    }

    pub(super) fn lose_all(&mut self, loss: &Loss) {
        self.known.values_mut().chain([&mut self.unknown]).for_each(|peer| _ = peer.lose(loss.clone()));
    }
}

impl Index<usize> for Peers {
    type Output = Peer;

    #[inline]
    fn index(&self, rank: usize) -> &Peer {
        self.known.get(&rank).unwrap_or(&self.unknown)
    }
}

impl IndexMut<usize> for Peers {
    #[inline]
    fn index_mut(&mut self, rank: usize) -> &mut Peer {
        self.known.entry(rank).or_insert_with(|| Peer { loss: self.unknown.loss.clone(), ..Peer::default() })
    }
}
