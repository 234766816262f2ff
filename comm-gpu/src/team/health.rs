//! Whether a team's work on the GPU can still finish, as all its threads and streams see it.

use std::io::Write;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use comm_core::internal::{Settings, Watch};
use comm_core::{Error, Operation, Result, Team};

use super::roll::READ_LIMIT;
use super::watcher::HOSTS_TURN;
use crate::driver::Address;
use crate::kernels::{Fault, Status};
use crate::local::Allocation;
use crate::tracker::lock;

const ABORT: usize = std::mem::offset_of!(Status, abort) / 8;
const FAULT: usize = std::mem::offset_of!(Status, fault) / 8;

/// What is blamed when the watch finds a rank gone.
pub(super) const WORK: &str = "work on the GPU";

/// The most ranks that a message lists.
const MOST_NAMED: usize = 8;

/// How long the host waits for a failed team's streams to run dry, before it reports regardless.
pub(super) const DRAIN_LIMIT: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct Health {
    watch: Watch,
    rank: usize,
    size: usize,
    /// The [`Status`] that kernels see.
    status: Allocation,
    /// The first failure, if this crate found it.
    failure: OnceLock<Error>,
    aborted_at: OnceLock<Instant>,
    /// When a wait of the host began that has outlasted the timeout.
    overdue_since: OnceLock<Instant>,
    has_ended_well: AtomicBool,
    counting_waits: Mutex<()>,
    /// Held while the courier may be sending from slots, which must not go back to their streams meanwhile.
    pub(crate) sending: Mutex<()>,
}

impl Health {
    pub(super) fn new(team: &Team, watch: Watch, status: Allocation) -> Self {
        Self {
            watch,
            rank: team.rank(),
            size: team.size(),
            status,
            failure: OnceLock::new(),
            aborted_at: OnceLock::new(),
            overdue_since: OnceLock::new(),
            has_ended_well: AtomicBool::new(false),
            counting_waits: Mutex::new(()),
            sending: Mutex::new(()),
        }
    }

    pub(super) fn status(&self) -> Address {
        self.status.start()
    }

    pub(crate) fn settings(&self) -> &Settings {
        self.watch.settings()
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.failure.get().map_or_else(|| self.watch.check(), |failure| Err(failure.clone()))
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.check().is_err()
    }

    /// Begins a call of the program's: fails if the team has, and counts it.
    #[inline]
    pub(crate) fn enter(&self, operation: Operation, bytes: usize) -> Result<()> {
        self.check().map(|()| self.watch.count(operation, bytes))
    }

    pub(crate) fn count_wait(&self, waited: Duration) {
        let _turn = lock(&self.counting_waits);
        self.watch.count_wait(waited);
    }

    /// Fixes the error that this rank will report, without telling the others yet.
    pub(crate) fn foresee(&self, error: Error) {
        _ = self.failure.set(error);
    }

    /// Fails the team, and returns its first failure.
    ///
    /// Peers are told before any wait is ended. So a rank that gets data which this one made up after an
    /// unfinished wait also finds the failure, in its own [`verdict`](Self::verdict).
    #[cold]
    pub(crate) fn fail(&self, error: Error) -> Error {
        let first = self.failure.get_or_init(|| self.watch.check().err().unwrap_or(error));
        self.watch.fail(first.clone());
        self.abort_spins();
        self.aborted_at.get_or_init(Instant::now);
        first.clone()
    }

    pub(super) fn abort_spins(&self) {
        self.status.word(ABORT).store(1, SeqCst);
    }

    /// Fails if a rank has died or failed, or this one has. Otherwise says whether a rank has left.
    pub(super) fn survey(&self) -> Result<bool> {
        self.watch.check().and_then(|()| self.watch.has_anyone_left(WORK)).map_err(|error| self.fail(error))
    }

    pub(crate) fn require_everyone(&self, operation: &str) -> Result<()> {
        self.watch.require_everyone(operation).map_err(|error| self.fail(error))
    }

    pub(super) fn has_fault(&self) -> bool {
        self.status.word(FAULT).load(SeqCst) != 0
    }

    /// Whether the work that is done by now can be trusted. A kernel's fault is reported once.
    pub(crate) fn verdict(&self) -> Result<()> {
        if self.has_ended_well() {
            return Ok(());
        }
        self.check()?;
        self.survey()?;
        if let Some(waited) = self.overdue() {
            // The work ended too late, and before the watcher came round.
            self.time_out(WORK, waited, Vec::new());
            return self.check();
        }
        let Some((fault, other)) = Fault::decode(self.status.word(FAULT).load(SeqCst)) else { return Ok(()) };
        self.status.word(FAULT).store(0, SeqCst);
        let detail = format!("a kernel on rank {} {fault}, in a call that concerned rank {other}", self.rank);
        Err(match fault {
            Fault::Aborted => {
                self.require_everyone(WORK).err().unwrap_or_else(|| self.fail(Error::unusable(detail)))
            }
            Fault::Mismatch => self.fail(Error::mismatch(detail)),
            _ => Error::invalid("launch", detail),
        })
    }

    /// Called again and again while the host waits for a stream. Says whether to stop waiting.
    pub(crate) fn gives_up(&self, waited: Duration, was_reported: &mut bool) -> bool {
        if let Some(then) = self.aborted_at.get() {
            return then.elapsed() >= DRAIN_LIMIT;
        }
        if let Some(excess) = self.settings().timeout.and_then(|limit| waited.checked_sub(limit)) {
            // The watcher finds out who is missing, unless it has stopped.
            self.overdue_since.get_or_init(|| Instant::now() - waited);
            if excess >= HOSTS_TURN + READ_LIMIT {
                self.time_out(WORK, waited, Vec::new());
            }
        } else if self.size > 1
            && !*was_reported
            && self.settings().warn_after.is_some_and(|after| waited >= after)
        {
            *was_reported = true;
            let report = format!(
                "unicomm: {}; set UNICOMM_TIMEOUT to make that an error\n",
                self.describe(WORK, waited)
            );
            _ = std::io::stderr().write_all(report.as_bytes());
        }
        false
    }

    /// How long ago a wait of the host began, if one has outlasted the timeout.
    pub(super) fn overdue(&self) -> Option<Duration> {
        self.overdue_since.get().map(Instant::elapsed)
    }

    /// With no rank known to be `missing`, any other could have ended the wait.
    pub(super) fn time_out(&self, operation: &str, waited: Duration, mut missing: Vec<usize>) {
        if missing.is_empty() {
            missing.extend((0..self.size).filter(|&rank| rank != self.rank));
        }
        let whom = match missing[..] {
            [] => String::new(),
            [rank] => format!(" for rank {rank}"),
            _ if missing.len() == self.size - 1 => " for the other ranks".to_owned(),
            _ if missing.len() <= MOST_NAMED => format!(" for ranks {missing:?}"),
            _ => format!(" for ranks {:?} and {} more", &missing[..MOST_NAMED], missing.len() - MOST_NAMED),
        };
        let detail =
            format!("{}{whom}, longer than UNICOMM_TIMEOUT allows", self.describe(operation, waited));
        self.fail(Error::timeout(waited, missing, detail));
    }

    fn describe(&self, operation: &str, waited: Duration) -> String {
        format!("{operation} on rank {} of a team of {} has waited {waited:.1?}", self.rank, self.size)
    }

    /// Notes that the team ends with no work left, so that its streams have nothing to report.
    pub(super) fn end_well(&self) {
        self.has_ended_well.store(true, Relaxed);
    }

    pub(crate) fn has_ended_well(&self) -> bool {
        self.has_ended_well.load(Relaxed)
    }
}
