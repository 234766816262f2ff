//! Which ranks of the node are out of the job. One rank at a time asks the kernel, for all of them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use rustix::process::{Pid, Signal, getpid, kill_process};

use super::Node;
use crate::base::exit_state::{Departure, Exit, ExitState};
use crate::base::status::{Account, Deadlock, LastError, Purpose};
use crate::base::sync::now;
use crate::seam::roster::Roster;

/// The time between sweeps, and what each rank adds to it: a sweep takes a system call for each.
const BETWEEN_SWEEPS: Duration = Duration::from_millis(10);
const FOR_EACH_RANK: Duration = Duration::from_micros(100);

impl Node {
    /// What has become of another rank, if it is gone.
    pub(crate) fn exit_state_of(&self, rank: usize) -> Option<ExitState> {
        self.sweep();
        ExitState::from_code(self.entry(rank).exit_state.load(Acquire))
    }

    /// What to tell other nodes about a rank that has ended, or is about to.
    pub(crate) fn describe_exit(&self, rank: usize) -> Exit {
        let exit_state = match self.exit_state_of(rank) {
            Some(ExitState::Died) if self.entry(rank).teams.load(SeqCst) == 0 => ExitState::Left,
            known => known.unwrap_or(ExitState::Left),
        };
        let error = self.status(rank).last_error.read().filter(|error| error.origin as usize != rank);
        let cause = error.and_then(|error| {
            let exit_state = ExitState::from_code(error.exit_state as u32)?;
            Some(Departure { rank: error.origin as usize, exit_state })
        });
        Exit { rank, exit_state, cause: cause.unwrap_or(Departure { rank, exit_state }) }
    }

    /// A rank that leaves in good order is out only once its data has arrived.
    pub(super) fn exit_of(&self, rank: usize) -> Option<Exit> {
        let is_finished = self.entry(rank).is_finished.load(SeqCst);
        let exit = (is_finished || self.exit_state_of(rank).is_some()).then(|| self.describe_exit(rank));
        exit.filter(|exit| is_finished || exit.exit_state.is_failure())
    }

    /// Returns how many teams the rank then has.
    pub(crate) fn count_team(&self, rank: usize, change: i32) -> u32 {
        self.entry(rank).teams.fetch_add(change as u32, SeqCst).wrapping_add_signed(change)
    }
}

impl Roster for Node {
    #[inline]
    fn epoch(&self) -> u64 {
        self.header().epoch.0.load(SeqCst)
    }

    /// Pairs with the load in `epoch`: who sees the new number sees what was learnt.
    fn advance_epoch(&self) {
        self.header().epoch.0.fetch_add(1, SeqCst);
    }

    #[inline]
    fn sweep(&self) {
        #[cold]
        fn sweep(node: &Node, time: u64) {
            let ranks = Vec::from_iter(node.ranks_here());
            let pause = BETWEEN_SWEEPS + FOR_EACH_RANK * ranks.len() as u32;
            node.header().next_sweep.store(time + pause.as_nanos() as u64, Relaxed);
            for rank in ranks.into_iter().filter(|&rank| !node.entry(rank).has_ended.load(Relaxed)) {
                if node.process_of(rank).is_none() {
                    node.depart(rank, ExitState::Died);
                    node.finish(rank);
                    node.entry(rank).has_ended.store(true, Relaxed);
                }
            }
        }
        let (next, time) = (&self.header().next_sweep, now());
        let soon = time + BETWEEN_SWEEPS.as_nanos() as u64;
        // A rank in another time namespace may have set a time that is far off.
        let is_due = |next: u64| next <= time || next - time > 1_000_000_000;
        if next.fetch_update(Relaxed, Relaxed, |next| is_due(next).then_some(soon)).is_ok() {
            sweep(self, time);
        }
    }

    /// The first exit state stands.
    fn depart(&self, rank: usize, exit_state: ExitState) {
        // Pairs with the acquire in `exit_state_of`: who sees the exit state sees all that the rank sent.
        let _ = self.entry(rank).exit_state.compare_exchange(0, exit_state as u32, Release, Relaxed);
        self.advance_epoch();
    }

    fn finish(&self, rank: usize) {
        self.entry(rank).is_finished.store(true, SeqCst);
        self.advance_epoch();
    }

    fn exits(&self) -> Vec<Exit> {
        self.ranks_here().filter_map(|rank| self.exit_of(rank)).collect()
    }

    fn exit_log(&self) -> &[AtomicU64] {
        let first = self.roster.start().as_ptr().wrapping_add(self.shape.exit_log_at());
        // SAFETY: the roster ends with so many words, which are only used as atomics.
        unsafe { std::slice::from_raw_parts(first.cast(), self.shape.exit_log_len()) }
    }

    fn last_error_of(&self, rank: usize) -> Option<LastError> {
        self.entries()[self.ranks().find(rank)?].status.last_error.read()
    }

    fn first_errors(&self) -> Vec<LastError> {
        self.header().first_errors.iter().filter_map(|(_, error)| error.read()).collect()
    }

    fn note_first_error(&self, error: LastError) {
        for (origin, room) in &self.header().first_errors {
            match origin.compare_exchange(0, error.origin + 1, Relaxed, Relaxed) {
                Ok(_) => return room.write(error),
                Err(other) if other == error.origin + 1 => return,
                Err(_) => {}
            }
        }
    }

    fn accounts(&self, purpose: Purpose) -> Vec<Account> {
        self.begin_inquiry(purpose, Duration::ZERO);
        self.ranks_here().map(|rank| self.account_of(rank)).collect()
    }

    fn tell_deadlock(&self, deadlock: Deadlock) {
        let status = self.ranks().find(deadlock.rank as usize).map(|index| &self.entries()[index].status);
        let status = status.filter(|it| it.deadlocked.swap(deadlock.began, Relaxed) != deadlock.began);
        status.inspect(|status| status.deadlock.write(deadlock));
    }

    fn kill_ranks(&self) {
        let running = self.ranks_here().filter(|&rank| self.exit_state_of(rank).is_none());
        for process in running.filter_map(|rank| Pid::from_raw(self.process_of(rank)?)) {
            if process != getpid() {
                let _ = kill_process(process, Signal::KILL);
            }
        }
    }
}
