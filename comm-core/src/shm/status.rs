//! What each rank of a node writes down about its long waits and its errors, for the others' messages.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use bytemuck::{Pod, Zeroable};

use super::Node;
use crate::base::exit_state::ExitState;
use crate::base::seqlock::{Seqlock, Text};
use crate::base::site::SiteText;
use crate::base::sync::now;

/// A wait that has lasted. Its ranks, like all in this module, count within the job.
#[derive(Clone, Copy, Pod, Zeroable, PartialEq)]
#[repr(C)]
pub(crate) struct Waiting {
    pub(crate) operation: Text<32>,
    pub(crate) site: SiteText,
    /// See `Group::name`.
    pub(crate) team: u64,
    /// When it last advanced, on its node's clock.
    pub(crate) began: u64,
    /// The collective's number, if it is in one.
    pub(crate) number: u64,
    pub(crate) is_collective: u16,
    /// Whether one of several ranks would do.
    pub(crate) is_choice: u16,
    /// How many ranks it needs, or 0 if any would do, and the first of them.
    pub(crate) count: u32,
    pub(crate) first: [u32; 12],
}

impl Waiting {
    pub(crate) fn awaited(&self) -> impl Iterator<Item = usize> + use<> {
        self.first.into_iter().take(self.count as usize).map(|rank| rank as usize)
    }
}

/// The last time that a team or a wait failed on a rank.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct LastError {
    /// The rank that its error named, which may be itself.
    pub(crate) named: u32,
    /// The rank with which it all began, what became of that one, and its own error if it had one.
    pub(crate) origin: u32,
    pub(crate) exit_state: u64,
    pub(crate) text: Text<1024>,
    /// On this node's clock.
    pub(crate) time: u64,
}

impl LastError {
    /// Nodes have their own clocks, so between them it has its age in place of its time. This converts either way.
    pub(crate) fn across_nodes(self) -> Self {
        Self { time: now().wrapping_sub(self.time), ..self }
    }
}

#[repr(C, align(128))]
pub(crate) struct RankStatus {
    pub(crate) waiting: Seqlock<Waiting, { size_of::<Waiting>() / 8 }>,
    pub(crate) last_error: Seqlock<LastError, { size_of::<LastError>() / 8 }>,
}

/// What can be told about a rank from its node.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Account {
    pub(crate) rank: u32,
    /// 0 while it is in the job.
    pub(crate) exit_state: u32,
    /// 0 if it is not known.
    pub(crate) process: u32,
    pub(crate) is_stopped: u32,
    /// How many collectives it has called in the team that was asked about, or `u64::MAX` if that is not known.
    pub(crate) collectives: u64,
    pub(crate) host: Text<64>,
    /// With no operation, it is in no wait.
    pub(crate) waiting: Waiting,
    /// The nanoseconds that the wait has lasted.
    pub(crate) waited: u64,
}

/// The last report of a long wait that this node has allowed.
#[repr(C)]
pub(super) struct LastReport {
    made_at: AtomicU64,
    /// When its rank last said that it still waits.
    renewed_at: AtomicU64,
    collective: AtomicU64,
}

/// A rank's wish to report a wait. The times are nanoseconds.
#[derive(Clone, Copy)]
pub(crate) struct Petition {
    pub(crate) waited: u64,
    /// The same on all ranks that wait in one collective, and 0 in other waits.
    pub(crate) collective: u64,
    /// How long after its last renewal a reported wait counts as over.
    pub(crate) lease: u64,
}

/// The exit state of a rank that is known to have come to harm, on whichever node, or 0.
#[repr(transparent)]
pub(super) struct Harm(AtomicU32);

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

    /// Grants a report, unless one stands for this wait too: its own wait goes on, and it was made during this
    /// one or is about the same collective.
    pub(crate) fn grant_report(&self, petition: Petition) -> bool {
        let (last, time) = (&self.header().last_report, now());
        let covers = |made_at: u64| {
            let same = petition.collective != 0 && petition.collective == last.collective.load(Relaxed);
            made_at != 0
                && time.saturating_sub(made_at.max(last.renewed_at.load(Relaxed))) < petition.lease
                && (same || time.saturating_sub(made_at) < petition.waited)
        };
        let granted =
            last.made_at.fetch_update(Relaxed, Relaxed, |made_at| (!covers(made_at)).then_some(time));
        granted.inspect(|_| last.collective.store(petition.collective, Relaxed)).is_ok()
    }

    pub(crate) fn renew_report(&self) {
        self.header().last_report.renewed_at.store(now(), Relaxed);
    }

    /// Keeps what has become of `rank` for those who have never been in contact with it.
    pub(crate) fn note_harm(&self, rank: usize, exit_state: ExitState) {
        if exit_state.is_failure() {
            let _ = self.entries()[rank].harm.0.compare_exchange(0, exit_state as u32, Relaxed, Relaxed);
        }
    }

    /// Whether `rank` has no team any more, if it is on this node.
    pub(crate) fn has_left(&self, rank: usize) -> Option<bool> {
        self.ring_size_of(rank).map(|_| self.entries()[rank].teams.load(Relaxed) == 0)
    }

    /// What has become of `rank`, of any node, if it is known here not to have left in good order.
    pub(crate) fn harm_of(&self, rank: usize) -> Option<ExitState> {
        let entry = &self.entries()[rank];
        // Only ranks of this node have teams here.
        let died = || entry.teams.load(Relaxed) > 0 && self.exit_state_of(rank) == Some(ExitState::Died);
        ExitState::from_code(entry.harm.0.load(Relaxed)).or_else(|| died().then_some(ExitState::Died))
    }
}
