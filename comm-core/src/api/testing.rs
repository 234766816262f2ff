//! What the workspace's tests look at, and set up, beyond the public calls.

use super::team::Team;
use crate::shm::domains::Domain;
use crate::shm::{inbox, rounds};

/// The lengths in bytes, of a message or of one rank's block, at which `team` changes its way of
/// working. Tests aim at both sides of each.
pub fn switch_points(team: &Team) -> Vec<usize> {
    team.collectives().switch_points()
}

/// Makes up where this rank runs, for the teams that are made from now on.
pub fn set_domain(team: &Team, cache: u32, numa_node: u32) {
    let job = &team.group().job;
    job.node.set_domain(job.rank, Domain { cache: Some(cache), numa_node: Some(numa_node) });
}

/// What a rank has done and holds so far.
#[derive(Debug)]
pub struct Counts {
    /// The cells that ranks of its node have put in its inbox.
    pub cells: u32,
    /// The sync slots that this thread has read in teams with a tree.
    pub slots: u64,
    /// The regions that it keeps open to other nodes.
    pub windows: usize,
    /// The ranks of other nodes that it is in contact with.
    pub contacts: usize,
}

/// This rank's counts in `team`.
pub fn counts(team: &Team) -> Counts {
    let (group, slots) = (team.group(), rounds::SLOTS_READ.get());
    let contacts = group.job.network.as_ref().map_or(0, |network| network.lock().contacts());
    Counts {
        contacts,
        cells: inbox::Reader::default().mark(&group.segment),
        slots,
        windows: group.windows_open(),
    }
}
