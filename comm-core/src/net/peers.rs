//! What is known about each rank on another node. Only those that this rank has dealt with take memory.

use std::collections::BTreeSet;
use std::time::Instant;

use super::Token;
use super::arrival::Arriving;
use super::gather::Batch;
use super::window::Flushes;
use crate::base::by_rank::ByRank;
use crate::base::exit_state::Exit;
use crate::seam::link::Loss;

#[derive(Default)]
pub(super) struct Peer {
    /// Whether a frame has gone either way, and whether one has come from it.
    pub(super) is_in_contact: bool,
    pub(super) was_heard: bool,
    /// Whether it was in contact by the end of `init`.
    pub(super) is_acquainted: bool,
    pub(super) farewell: Option<Exit>,
    /// Whether the job goes on without it, though it may be alive. Its frames are thrown away.
    pub(super) is_given_up: bool,
    /// Whether it has been sent anything since [`is_settled`](super::LockedLink::is_settled) last asked for a receipt.
    pub(super) is_unconfirmed: bool,
    /// When it was lost, or the log first had it without evidence.
    pub(super) lost_at: Option<Instant>,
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
}

impl Peer {
    /// Whether it is lost because it has ended, most likely, and not only because the way to it has failed.
    pub(super) fn has_ended(&self) -> bool {
        self.loss
            .as_ref()
            .is_some_and(|loss| matches!(loss, Loss::Closed | Loss::Reset) || self.farewell.is_some())
    }

    pub(super) fn is_reachable(&self) -> bool {
        self.loss.is_none() && !self.is_given_up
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
