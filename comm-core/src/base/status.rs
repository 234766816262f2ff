//! Plain records about ranks, which travel both through shared memory and over the link.

use bytemuck::{Pod, Zeroable};

use super::seqlock::Text;
use super::site::SiteText;
use super::sync::now;

/// The most ranks that one node can hold. A table with an entry per rank must fit in a staging slot.
pub(crate) const MOST_RANKS: usize = 4096;

/// A wait that has lasted. Its ranks count within the job.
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

/// A rank's request to report a wait. The times are nanoseconds.
#[derive(Clone, Copy)]
pub(crate) struct ReportRequest {
    pub(crate) waited: u64,
    /// The same on all ranks that wait in one collective, and 0 in other waits.
    pub(crate) collective: u64,
    /// How long after its last renewal a reported wait counts as over.
    pub(crate) lease: u64,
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
