//! Whether a team's work on the GPU can still finish, as all its threads and streams see it.

use std::mem::offset_of;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use comm_core::internal::{Settings, Watch};
use comm_core::{Error, Operation, Result, Team};

use super::waits::Wait;
use crate::driver::Address;
use crate::kernels::{Fault, ORDER_ABORT, ORDER_SERVE, Status};
use crate::local::Allocation;
use crate::tracker::lock;

const ORDERS: usize = offset_of!(Status, orders) / 8;
const FAULT: usize = offset_of!(Status, fault) / 8;
const HAS_LONG_WAITS: usize = offset_of!(Status, has_long_waits) / 8;
const LONG_WAITS: usize = size_of::<Status>() / 8;

/// What is blamed when the watch finds a rank gone.
const WORK: &str = Wait::UNKNOWN.operation;

/// How long the host waits for a failed team's streams to run dry, before it reports regardless.
const DRAIN_LIMIT: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct Health {
    pub(super) watch: Watch,
    /// The duplicates of the team in which its threads wait.
    duplicates: Mutex<Vec<Watch>>,
    rank: usize,
    size: usize,
    /// The [`Status`] that kernels see, and its word for each rank.
    status: Allocation,
    /// The first failure, if this crate found it.
    failure: OnceLock<Error>,
    aborted_at: OnceLock<Instant>,
    /// The nanoseconds of the longest wait for a stream that the host has been in since the watcher last looked.
    host_wait: AtomicU64,
    /// Counts the beginnings and the ends of the collectives that the host runs for streams.
    pub(crate) host_collectives: AtomicU64,
    has_ended_well: AtomicBool,
    counting_waits: Mutex<()>,
    /// Held while the proxy thread may be sending from slots, which must not go back to their streams meanwhile.
    pub(crate) sending: Mutex<()>,
}

impl Health {
    pub(super) fn new(team: &Team, watch: Watch, status: Allocation) -> Self {
        Self {
            watch,
            duplicates: Mutex::default(),
            rank: team.rank(),
            size: team.size(),
            status,
            failure: OnceLock::new(),
            aborted_at: OnceLock::new(),
            host_wait: AtomicU64::new(0),
            host_collectives: AtomicU64::new(0),
            has_ended_well: AtomicBool::new(false),
            counting_waits: Mutex::new(()),
            sending: Mutex::new(()),
        }
    }

    pub(super) fn status(&self) -> Address {
        self.status.start()
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }

    /// Has a failure end the waits in a duplicate of the team too.
    pub(crate) fn also_fail(&self, duplicate: Watch) {
        lock(&self.duplicates).push(duplicate);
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
        lock(&self.duplicates).iter().for_each(|duplicate| duplicate.fail(first.clone()));
        self.abort_spins();
        self.aborted_at.get_or_init(Instant::now);
        first.clone()
    }

    pub(super) fn abort_spins(&self) {
        self.status.word(ORDERS).fetch_or(ORDER_ABORT, SeqCst);
    }

    /// Tells the kernels the time, and whether every spin must serve other ranks' requests.
    pub(super) fn give_orders(&self, time: Duration, must_serve: bool) {
        let orders = (time.as_millis() as u64) << 32 | if must_serve { ORDER_SERVE } else { 0 };
        _ = self.status.word(ORDERS).fetch_update(SeqCst, SeqCst, |old| Some(orders | old & ORDER_ABORT));
    }

    /// What kernels have said since the last call: each awaited rank, with the number of the call and its wait.
    pub(super) fn take_long_waits(&self) -> impl Iterator<Item = (usize, u32, Duration)> {
        let ranks = if self.status.word(HAS_LONG_WAITS).swap(0, Relaxed) == 0 { 0 } else { self.size };
        (0..ranks).filter_map(|rank| {
            let status = self.status.word(LONG_WAITS + rank).swap(0, Relaxed);
            (status != 0).then(|| (rank, status as u32, Duration::from_millis(status >> 32)))
        })
    }

    pub(super) fn take_host_wait(&self) -> Duration {
        Duration::from_nanos(self.host_wait.swap(0, Relaxed))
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
    pub(crate) fn gives_up(&self, waited: Duration) -> bool {
        self.host_wait.fetch_max(waited.as_nanos() as u64, Relaxed);
        self.aborted_at.get().is_some_and(|then| then.elapsed() >= DRAIN_LIMIT)
    }

    /// Notes that the team ends with no work left, so that its streams have nothing to report.
    pub(super) fn end_well(&self) {
        self.has_ended_well.store(true, Relaxed);
    }

    pub(crate) fn has_ended_well(&self) -> bool {
        self.has_ended_well.load(Relaxed)
    }
}
