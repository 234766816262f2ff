//! Whether a team's work on the GPU can still finish, as all its threads and streams see it.

use std::io::Write;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use comm_core::internal::{Settings, Watch};
use comm_core::{Error, Operation, Result, Team};

use crate::driver::Address;
use crate::kernels::{Fault, Status};
use crate::local::Allocation;
use crate::tracker::lock;

const ABORT: usize = std::mem::offset_of!(Status, abort) / 8;
const FAULT: usize = std::mem::offset_of!(Status, fault) / 8;

/// What is blamed when the watch finds a rank gone.
const WORK: &str = "work on the GPU";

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
        if self.settings().timeout.is_some_and(|limit| waited >= limit) {
            self.time_out(WORK, waited);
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

    pub(super) fn time_out(&self, operation: &str, waited: Duration) {
        let detail = self.describe(operation, waited) + ", longer than UNICOMM_TIMEOUT allows";
        self.fail(Error::timeout(waited, (0..self.size).filter(|&rank| rank != self.rank).collect(), detail));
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
