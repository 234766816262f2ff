//! What is known about each rank on another node. Only those that this rank has dealt with take memory.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::Token;
use super::arrival::Arriving;
use super::gather::Batch;
use super::window::Flushes;
use crate::base::by_rank::ByRank;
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
    /// Whether a frame in a batch of its was refused, so that all that follow are.
    pub(super) is_refused: bool,
    pub(super) batch: Batch,
    /// What the link has not finished with, and how many of those are native transfers.
    pub(super) sending: BTreeSet<Token>,
    pub(super) natives: usize,
    /// How many writes to its symmetric memory have been sent, and how many are known to have landed.
    pub(super) writes: u64,
    pub(super) landed: u64,
    pub(super) flushes: Flushes,
    /// The native transfers that were given up and may yet land, which no flush covers.
    pub(super) abandoned: usize,
    /// Grows as the frames of a long transfer to or from it go by.
    pub(super) full_bodies: u64,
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
        (self.arriving, self.natives, self.batch) = (None, 0, Batch::default());
        std::mem::take(&mut self.sending)
    }
}

impl ByRank<Peer> {
    /// Once the link has ended, even the peers that it never knew are lost.
    pub(super) fn of_peers(size: usize) -> Self {
        Self::new(size, Peer::default(), |_, unknown| Peer { loss: unknown.loss.clone(), ..Peer::default() })
    }

    pub(super) fn in_contact(&self) -> Vec<usize> {
        self.select(|peer| peer.is_in_contact)
    }
}
