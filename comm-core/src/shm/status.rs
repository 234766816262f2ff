//! What each rank of a node writes down about its long waits and its errors, for the others' messages.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Zeroable;

use super::{Node, RankTable};
use crate::base::exit_state::ExitState;
use crate::base::seqlock::{Seqlock, Text};
use crate::base::status::{Account, LastError, ReportRequest, Waiting};
use crate::base::sync::now;
use crate::seam::roster::Roster;

#[repr(C, align(128))]
pub(crate) struct RankStatus {
    pub(crate) waiting: Seqlock<Waiting, { size_of::<Waiting>() / 8 }>,
    pub(crate) last_error: Seqlock<LastError, { size_of::<LastError>() / 8 }>,
}

/// The last report of a long wait that this node has allowed.
#[repr(C)]
pub(super) struct LastReport {
    made_at: AtomicU64,
    /// When its rank last said that it still waits.
    renewed_at: AtomicU64,
    collective: AtomicU64,
}

impl Node {
    pub(crate) fn account_of(&self, rank: usize) -> Account {
        let (exit_state, process) = (self.exit_state_of(rank), self.process_of(rank).unwrap_or(0));
        let state = crate::base::system::process_status(&process.to_string(), 0);
        let waiting = self.status(rank).waiting.read().unwrap_or_else(Waiting::zeroed);
        Account {
            rank: rank as u32,
            exit_state: exit_state.map_or(0, |exit_state| exit_state as u32),
            process: process as u32,
            is_stopped: matches!(state.as_deref(), Some("T" | "t")).into(),
            collectives: u64::MAX,
            host: Text::new(rustix::system::uname().nodename().to_string_lossy()),
            waiting,
            waited: now().saturating_sub(waiting.began),
        }
    }

    fn failure_table(&self) -> RankTable<'_> {
        RankTable(&self.header().failures[..self.is_here.len()])
    }

    /// Whether `rank` has no team any more, if it is on this node.
    fn has_left(&self, rank: usize) -> Option<bool> {
        self.ring_size_of(rank).map(|_| self.entry(rank).teams.load(Relaxed) == 0)
    }
}

impl Roster for Node {
    fn accounts(&self) -> Vec<Account> {
        self.ranks_here().map(|rank| self.account_of(rank)).collect()
    }

    /// With no team left, a rank always will look in vain.
    fn stuck_for(&self, rank: usize) -> u64 {
        let entry = self.entry(rank);
        match entry.stuck_since.load(Relaxed) {
            _ if entry.teams.load(Relaxed) == 0 => u64::MAX,
            0 => 0,
            since => entry.stuck_until.load(Relaxed).saturating_sub(since),
        }
    }

    /// Grants a report, unless one stands for this wait too: its own wait goes on, and it was made during this
    /// one or is about the same collective.
    fn grant_report(&self, request: ReportRequest) -> bool {
        let (last, time) = (&self.header().last_report, now());
        let covers = |made_at: u64| {
            let same = request.collective != 0 && request.collective == last.collective.load(Relaxed);
            made_at != 0
                && time.saturating_sub(made_at.max(last.renewed_at.load(Relaxed))) < request.lease
                && (same || time.saturating_sub(made_at) < request.waited)
        };
        let granted =
            last.made_at.fetch_update(Relaxed, Relaxed, |made_at| (!covers(made_at)).then_some(time));
        granted.inspect(|_| last.collective.store(request.collective, Relaxed)).is_ok()
    }

    fn renew_report(&self) {
        self.header().last_report.renewed_at.store(now(), Relaxed);
    }

    fn standing_of(&self, rank: usize) -> Option<(bool, Option<LastError>)> {
        Some((self.has_left(rank)?, self.status(rank).last_error.read()))
    }

    fn depart(&self, rank: usize, exit_state: ExitState) {
        Node::depart(self, rank, exit_state);
    }

    fn note_failure(&self, rank: usize, exit_state: ExitState) {
        // In a full table it is dropped, and they find only that the rank cannot be reached.
        exit_state.is_failure().then(|| self.failure_table().insert(rank, exit_state as u32));
    }

    fn failures(&self) -> Vec<(usize, ExitState)> {
        let suspects = BTreeSet::from_iter(self.failure_table().ranks().chain(self.ranks_here()));
        suspects.into_iter().filter_map(|rank| Some((rank, self.failure_of(rank)?))).collect()
    }

    fn failure_of(&self, rank: usize) -> Option<ExitState> {
        let died = || self.has_left(rank) == Some(false) && self.exit_state_of(rank) == Some(ExitState::Died);
        let noted = self.failure_table().find(rank).and_then(|(_, code)| ExitState::from_code(code));
        noted.or_else(|| died().then_some(ExitState::Died))
    }
}
