//! A team as the threads of a back end see it, when they wait for its ranks by other means.

use std::sync::Arc;

use crate::api::team::Team;
use crate::base::exit_state::{Departure, ExitState};
use crate::base::settings::Settings;
use crate::diagnose::statistics::{CounterSet, Operation};
use crate::group::Group;
use crate::{Error, Result};

/// Tells any thread whether a team's ranks are still there, and lets it fail the team.
#[derive(Debug)]
pub struct Watch {
    group: Arc<Group>,
    counters: Arc<CounterSet>,
}

impl Watch {
    /// Watches a team that a back end has made for itself. From here on the team's calls are not
    /// counted, since they are not the program's.
    pub fn new(team: &Team) -> Self {
        let group = team.context.group.clone();
        group.stop_counting();
        Self { counters: group.job.counter_pool.draw(), group }
    }

    /// The job's settings.
    pub fn settings(&self) -> &Settings {
        &self.group.job.settings
    }

    /// This rank's number among all of the job's ranks on its node.
    pub fn place_on_node(&self) -> usize {
        let job = &self.group.job;
        job.node.ranks_here().take_while(|&rank| rank != job.rank).count()
    }

    /// Fails if the team has failed or ended.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.group.check()
    }

    /// Fails the team if a member has died, panicked or failed. Otherwise says whether one has left.
    pub fn has_anyone_left(&self, operation: &str) -> Result<bool> {
        self.group.departures().try_fold(false, |_, departure| match departure.exit_state.is_failure() {
            false => Ok(true),
            true => Err(self.group.lose(operation, departure)),
        })
    }

    /// Fails the team if a member is gone, for whatever reason.
    pub fn require_everyone(&self, operation: &str) -> Result<()> {
        self.has_anyone_left(operation)?;
        self.group.departures().next().map_or(Ok(()), |departure| Err(self.group.lose(operation, departure)))
    }

    /// Fails the team. A rank that another team of the same ranks has lost is passed on as the cause.
    pub fn fail(&self, error: Error) {
        match error {
            Error::PeerLost { rank, .. } if rank < self.group.size() && self.check().is_ok() => {
                let departure = self
                    .group
                    .departure_of(rank)
                    .unwrap_or(Departure { rank, exit_state: ExitState::Failed });
                self.group.lose("a call", departure)
            }
            error => self.group.fail(error),
        };
    }

    /// Counts a call in the rank's statistics. Only one thread at a time may.
    #[inline]
    pub fn count(&self, operation: Operation, bytes: usize) {
        if self.settings().statistics {
            self.counters.count(operation, 1, bytes);
        }
    }

    /// Counts time spent waiting, likewise.
    pub fn count_wait(&self, waited: std::time::Duration) {
        if self.settings().statistics {
            self.counters.count_wait(waited.as_nanos() as u64);
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.group.job.counter_pool.give_back(self.counters.clone());
    }
}
