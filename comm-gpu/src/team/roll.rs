//! Finds the ranks that a wait on the GPU was waiting for when its time ran out.

use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use comm_core::Result;

use super::lane::Awaited;
use super::peers::{Peers, Route};
use crate::collective::Pool;
use crate::driver::{Address, Memory};
use crate::local::Allocation;
use crate::pause::Pause;
use crate::{Device, Stream, kernels};

/// How long the counts may take to read. The copies can be stuck in a hardware queue behind the wait itself.
pub(super) const READ_LIMIT: Duration = Duration::from_secs(1);

pub(super) struct Roll {
    rank: usize,
    unmapped: Vec<usize>,
    /// Where each rank counts the host's collectives. It is empty if they do not.
    of_host: Vec<Address>,
    /// Where each counts the meetings of users' kernels.
    of_kernels: Vec<Address>,
    /// A pinned word for each rank.
    copies: Allocation,
}

impl Roll {
    pub(super) fn new(device: &Device, rank: usize, peers: &Peers, pool: &Pool) -> Result<Self> {
        let size = peers.routes.len();
        let row = pool.work.address(rank) + kernels::user_row(size) as u64;
        Ok(Self {
            rank,
            unmapped: (0..size).filter(|&other| peers.routes[other] == Route::Staged).collect(),
            of_host: pool
                .begun
                .iter()
                .flat_map(|begun| (0..size).map(|other| begun.address(other)))
                .collect(),
            of_kernels: (0..size).map(|other| row + other as u64 * 8).collect(),
            copies: Allocation::new(device, size * 8, Memory::Pinned)?,
        })
    }

    /// Whether the wait is in a collective of the host, which times out by itself and names the missing.
    pub(super) fn is_left_to_the_host(&self, on: Awaited) -> bool {
        on == Awaited::Latecomers && self.of_host.is_empty()
    }

    /// The ranks that hold a wait up, or none if that is not known. `None` is a wait in a user's kernel.
    pub(super) fn missing(&self, on: Option<Awaited>, stream: &Stream) -> Vec<usize> {
        match on {
            Some(Awaited::Anyone) => Vec::new(),
            Some(Awaited::Rank(rank)) => vec![rank],
            Some(Awaited::Unmapped) => self.unmapped.clone(),
            Some(Awaited::Latecomers) => self.behind(&self.of_host, stream),
            // Kernels refuse a collective at once unless all ranks are mapped.
            None if self.unmapped.is_empty() => self.behind(&self.of_kernels, stream),
            None => Vec::new(),
        }
    }

    /// The ranks whose counts are below this one's.
    fn behind(&self, counts: &[Address], stream: &Stream) -> Vec<usize> {
        let queued = counts.iter().zip(0..).try_for_each(|(&count, rank)| {
            // SAFETY: the count is in the heap, which stays mapped while a stream waits, and the word is pinned.
            unsafe { stream.copy_raw(self.copies.start() + rank * 8, count, 8) }
        });
        let mut pause = Pause::new();
        while !stream.activity().is_idle() && pause.waited() < READ_LIMIT {
            pause.rest();
        }
        if queued.is_err() || !stream.activity().is_idle() {
            return Vec::new();
        }
        // Pairs with the end of the copies, which the idle stream has shown.
        let count = |rank| self.copies.word(rank).load(Acquire);
        (0..counts.len()).filter(|&rank| count(rank) < count(self.rank)).collect()
    }
}
