//! What a library that computes for a rank may use of the node.

use crate::api::team::Team;
use crate::base::settings::Settings;

/// A rank's settings and its part of the node's cores.
#[derive(Debug)]
pub struct Allotment<'a> {
    /// The job's settings.
    pub settings: &'a Settings,
    /// How many threads it can run without taking time from the job's other ranks; at least one.
    pub threads: usize,
}

impl<'a> Allotment<'a> {
    /// That of this rank, whichever of its teams is given.
    pub fn of(team: &'a Team) -> Self {
        let job = &team.group().job;
        Self { settings: &job.settings, threads: job.node.threads_for(job.rank) }
    }
}
