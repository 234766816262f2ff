//! Plain records about ranks, which travel both through shared memory and over the link.

use std::sync::atomic::AtomicU64;

use bytemuck::{Pod, Zeroable};

use super::exit_state::ExitState;
use super::seqlock::Text;
use super::site::SiteText;
use super::sync::now;

/// The most ranks that one node can hold. A table with an entry per rank must fit in a staging slot.
pub(crate) const MOST_RANKS: usize = 4096;

/// A wait that has lasted. Its ranks count within the job, and its times are on its node's clock.
#[derive(Clone, Copy, Pod, Zeroable, PartialEq)]
#[repr(C)]
pub(crate) struct Waiting {
    pub(crate) operation: Text<32>,
    pub(crate) site: SiteText,
    /// See `Group::name`.
    pub(crate) team: u64,
    /// When it last advanced.
    pub(crate) began: u64,
    /// The collective's number, if it is in one.
    pub(crate) number: u64,
    /// When it set out to report itself, or 0.
    pub(crate) report_began: u64,
    /// Both are 0 unless it is stuck: nothing has moved since the first, all that the rank has sent has arrived, and a look
    /// that began at the second has found nothing to do.
    pub(crate) idle_since: u64,
    pub(crate) looked_at: u64,
    /// The constants below.
    pub(crate) flags: u32,
    /// How many ranks it needs, or 0 if any would do, and the first of them.
    pub(crate) count: u32,
    pub(crate) first: [u32; 12],
}

impl Waiting {
    pub(crate) const COLLECTIVE: u32 = 1;
    pub(crate) const REPORTED: u32 = 2;
    /// It can be stuck: it does not poll another rank, and goes on only if some rank acts.
    pub(crate) const PASSIVE: u32 = 4;
    /// Who could move it, if more than the ranks that it needs.
    pub(crate) const BY_TEAM: u32 = 8;
    pub(crate) const BY_JOB: u32 = 16;
    /// Only a call on the `Team` itself could, and not one on a context or on another team.
    pub(crate) const NEEDS_TEAM: u32 = 32;
    /// Its thread has the `Team` borrowed, so no other can call that.
    pub(crate) const HOLDS_TEAM: u32 = 64;
    /// Another thread of the rank may make calls. That is only looked into when it is stuck.
    pub(crate) const THREADED: u32 = 128;

    pub(crate) fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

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
    /// That of a rank of which nothing more is known, as of now.
    pub(crate) fn new(rank: usize, exit_state: ExitState) -> Self {
        let named = rank as u32;
        Self { named, origin: named, exit_state: exit_state as u64, text: Text::new(""), time: now() }
    }

    /// Nodes have their own clocks, so between them it has its age in place of its time. This converts either way.
    pub(crate) fn across_nodes(self) -> Self {
        Self { time: now().wrapping_sub(self.time), ..self }
    }
}

/// What can be told about a rank from its node.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Account {
    pub(crate) rank: u32,
    /// Whether it is out of the job, and has nothing left to deliver.
    pub(crate) is_gone: u32,
    /// 0 if it is not known.
    pub(crate) process: u32,
    pub(crate) is_stopped: u32,
    /// How many collectives it has called in the team that was asked about, or `u64::MAX` if that is not known.
    pub(crate) collectives: u64,
    pub(crate) host: Text<64>,
    /// With no operation, it is in no wait.
    pub(crate) waiting: Waiting,
    /// When this was read, on its node's clock.
    pub(crate) read_at: u64,
}

/// What an inquiry is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// To find out whether any rank can still end a wait for anybody, once one has left.
    Standstill,
    /// To report a long wait, or prove a deadlock.
    Report,
    Timeout,
}

/// Tells a rank that its wait is in a deadlock.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Deadlock {
    pub(crate) rank: u64,
    /// That of its [`Waiting`].
    pub(crate) began: u64,
    /// Who waits for whom, beginning with the rank.
    pub(crate) chain: Text<768>,
}

/// A run of collectives that a rank was refused. A team's collectives are numbered from 1.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Refusal {
    pub(crate) rank: u64,
    pub(crate) first: u64,
    pub(crate) last: u64,
    /// Both are those of the last.
    pub(crate) operation: Text<32>,
    pub(crate) site: SiteText,
}

/// What any member of a team may have to know, on each of its nodes: its first failure, and that it has been revoked.
/// Each is 0, or an [`Exit`](super::exit_state::Exit) whose ranks count within the team.
pub(crate) type Alarms = [AtomicU64; 2];
pub(crate) const FAILED: usize = 0;
pub(crate) const REVOKED: usize = 1;

/// The most words of a vote in a team of `size`: some fields, and four sets with a word for each 32 ranks.
pub(crate) fn vote_len(size: usize) -> usize {
    12 + 4 * size.div_ceil(32)
}
