//! What each rank of a node writes down about its long waits and its errors, for the others' messages.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytemuck::Zeroable;

use super::Node;
use crate::base::seqlock::{Seqlock, Text};
use crate::base::status::{Account, Deadlock, LastError, Purpose, Waiting};
use crate::base::sync::now;

/// After an inquiry has come by, the node's waits say for this long whether they are stuck.
const SURVEYED_FOR: Duration = Duration::from_millis(1500);

#[repr(C, align(128))]
pub(crate) struct RankStatus {
    pub(crate) waiting: Seqlock<Waiting, { size_of::<Waiting>() / 8 }>,
    pub(crate) last_error: Seqlock<LastError, { size_of::<LastError>() / 8 }>,
    /// The wait that was last found in a deadlock. Whoever changes it writes the record.
    pub(super) deadlocked: AtomicU64,
    pub(super) deadlock: Seqlock<Deadlock, { size_of::<Deadlock>() / 8 }>,
}

impl Node {
    pub(crate) fn account_of(&self, rank: usize) -> Account {
        let (is_gone, process) = (self.exit_of(rank).is_some(), self.process_of(rank).unwrap_or(0));
        let state = crate::base::system::process_status(&process.to_string(), 0);
        // A record that is being replaced reads as none.
        let waiting = (0..1000).find_map(|_| self.status(rank).waiting.read());
        Account {
            rank: rank as u32,
            is_gone: is_gone.into(),
            process: process as u32,
            is_stopped: matches!(state.as_deref(), Some("T" | "t")).into(),
            collectives: u64::MAX,
            host: Text::new(rustix::system::uname().nodename().to_string_lossy()),
            waiting: waiting.unwrap_or_else(Waiting::zeroed),
            read_at: now(),
        }
    }

    /// Notes an inquiry, unless one for the same purpose has come by within `pause`. Says whether it did.
    pub(crate) fn begin_inquiry(&self, purpose: Purpose, pause: Duration) -> bool {
        let time = now();
        let is_due = |then: u64| then == 0 || Duration::from_nanos(time.saturating_sub(then)) >= pause;
        let last = &self.header().inquired_at[purpose as usize];
        last.fetch_update(Relaxed, Relaxed, |then| is_due(then).then_some(time)).is_ok()
    }

    pub(crate) fn is_surveyed(&self, time: u64) -> bool {
        let is_recent = |then| then != 0 && Duration::from_nanos(time.saturating_sub(then)) < SURVEYED_FOR;
        self.header().inquired_at[..Purpose::Timeout as usize].iter().any(|at| is_recent(at.load(Relaxed)))
    }

    /// What `rank` has been told about its wait that `began` then.
    pub(crate) fn deadlock_of(&self, rank: usize, began: u64) -> Option<Deadlock> {
        self.status(rank).deadlock.read().filter(|deadlock| deadlock.began == began)
    }
}
