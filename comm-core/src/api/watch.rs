//! A team as the threads of a back end see it, when they wait for its ranks by other means.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use crate::api::context::Context;
use crate::api::team::Team;
use crate::base::exit_state::{Departure, ExitState};
use crate::base::settings::Settings;
use crate::base::statistics::{CounterSet, Operation};
use crate::base::sync::now;
use crate::diagnose::report::new_watchdog;
use crate::group::Group;
use crate::progress::{Awaited, Lull, Rest, Watchdog};
use crate::shm::{Node, Region};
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
        let group = team.caller().group.clone();
        group.stop_counting();
        group.job.watched.fetch_add(1, Relaxed);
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

    /// Words that all of the job's ranks on this node share. They start as zeros.
    pub fn device_users(&self) -> &[AtomicU64] {
        self.group.job.node.device_users()
    }

    /// Starts to follow a wait of this team that no thread of the host is in.
    pub fn long_wait(&self, operation: &'static str) -> LongWait<'_> {
        let context = Context::new(self.group.clone());
        LongWait { watchdog: new_watchdog(&self.group), context, operation, began: None }
    }

    /// Fails if the team has failed or ended.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.group.check()
    }

    /// Fails the team if a member has died, panicked or failed. Otherwise says whether one is known to have left.
    pub fn has_anyone_left(&self, operation: &str) -> Result<bool> {
        let group = &self.group;
        group.check_in_wait()?;
        group.first_failure(false).map_or(Ok(()), |departure| Err(group.lose(operation, departure)))?;
        Ok(group.size() > 1 && group.is_only_member() || group.any_departure().is_some())
    }

    /// Fails the team if a member is gone, for whatever reason.
    pub fn require_everyone(&self, operation: &str) -> Result<()> {
        self.has_anyone_left(operation)?;
        self.group.any_departure().map_or(Ok(()), |departure| Err(self.group.lose(operation, departure)))
    }

    /// Whether a member is known to have failed the team with a mismatch.
    pub fn has_disagreed(&self) -> bool {
        let causes = [self.group.departure_of(self.group.rank), self.group.first_failure(false)];
        causes.iter().flatten().any(|cause| cause.exit_state == ExitState::Disagreed)
    }

    /// Fails the team. A rank that another team of the same ranks has lost is passed on as the cause.
    pub fn fail(&self, error: Error) {
        match error {
            Error::PeerLost { rank, .. } if rank < self.group.size() && self.check().is_ok() => {
                let failed = Departure { rank, exit_state: ExitState::Failed };
                self.group.lose("a call", self.group.departure_of(rank).unwrap_or(failed))
            }
            Error::Mismatch { .. } => self.group.disagree(error),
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
    pub fn count_wait(&self, waited: Duration) {
        if self.settings().statistics {
            self.counters.count_wait(waited.as_nanos() as u64);
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.group.job.watched.fetch_sub(1, Relaxed);
        self.group.job.counter_pool.give_back(self.counters.clone());
    }
}

/// Gives a back end's wait the report and the timeout that the host's waits have.
pub struct LongWait<'a> {
    watchdog: Box<dyn Watchdog + 'a>,
    context: Context,
    operation: &'static str,
    began: Option<u64>,
}

impl LongWait<'_> {
    /// To be called again and again while the wait lasts. If no rank is `missing`, any could end it.
    pub fn watch(&mut self, waited: Duration, missing: Vec<usize>) -> Result<()> {
        let (operation, context) = (self.operation, &self.context);
        let began = *self.began.get_or_insert_with(|| now().saturating_sub(waited.as_nanos() as u64));
        let awaited = if missing.is_empty() { Awaited::AnyWriter } else { Awaited::Ranks(missing) };
        self.watchdog.watch(context.waiter(operation), Lull { began, waited, rest: Rest::Active }, &awaited)
    }
}

impl std::fmt::Debug for LongWait<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("LongWait").field(&self.operation).finish()
    }
}

/// Tells a team's ranks on one node when all have let go of something. It outlasts the team.
#[derive(Debug)]
pub struct Lease {
    region: Region,
    node: Arc<Node>,
    /// Their ranks in the job, and this one's position.
    holders: Vec<usize>,
    own: usize,
}

impl Lease {
    /// Collective.
    pub fn new(team: &Team) -> Result<Self> {
        let (group, ranks) = (team.group(), team.topology().neighbours());
        let (node, bytes, mut names) = (group.job.node.clone(), 8 * ranks.len(), vec![0; team.size()]);
        let claim = (group.local_rank == 0).then(|| Region::claim(&node, bytes)).transpose()?;
        team.all_gather(&[claim.as_ref().map_or(0, |claim| claim.name())], &mut names)?;
        let region = Region::open(&node, names[ranks[0]], bytes, 1)?;
        let holders = ranks.iter().map(|&rank| group.members[rank]).collect();
        team.barrier().map(|()| Self { region, node, holders, own: group.local_rank })
    }

    fn word(&self, at: usize) -> &AtomicU64 {
        // SAFETY: the region has a zeroed word for each holder, which is used only through this atomic.
        unsafe { self.region.start().cast().add(at).as_ref() }
    }

    /// Says that this rank has let go. Pairs with the acquire in `is_over`.
    pub fn let_go(&self) {
        self.word(self.own).store(1, Release);
    }

    /// Whether each rank has let go, or its process has ended.
    pub fn is_over(&self) -> bool {
        let mut holders = self.holders.iter().enumerate();
        holders.all(|(at, &rank)| self.word(at).load(Acquire) != 0 || self.node.process_of(rank).is_none())
    }
}
