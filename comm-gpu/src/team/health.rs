//! Whether a team's work on the GPU can still finish, as all its threads and streams see it.

use std::mem::offset_of;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use comm_core::internal::{Settings, Watch};
use comm_core::{Error, Operation, Result, Team};

use super::waits::Wait;
use crate::Device;
use crate::collective::record;
use crate::driver::{Address, Memory};
use crate::kernels::{Evidence, Fault, ORDER_ABORT, ORDER_SERVE, Record, Status};
use crate::local::Allocation;
use crate::nccl::Monitor;
use crate::pause::Pause;
use crate::tracker::lock;

const ORDERS: usize = offset_of!(Status, orders) / 8;
const FAULT: usize = offset_of!(Status, fault) / 8;
const HAS_LONG_WAITS: usize = offset_of!(Status, has_long_waits) / 8;
const LONG_WAITS: usize = size_of::<Status>() / 8;

/// What is blamed when the watch finds a rank gone.
const WORK: &str = Wait::UNKNOWN.operation;

/// How long the host waits for a failed team's streams to run dry, before it reports regardless.
const DRAIN_LIMIT: Duration = Duration::from_secs(2);

/// How long an error of NCCL waits for the host to find the lost rank that is its likely cause.
const CAUSE_LIMIT: Duration = Duration::from_secs(1);

/// How long NCCL's kernels get to notice an abort, before ours give up and leave them garbage to send.
const ABORT_TAKES: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub(crate) struct Health {
    pub(super) watch: Watch,
    /// The duplicates of the team in which its threads wait.
    duplicates: Mutex<Vec<Watch>>,
    rank: usize,
    size: usize,
    /// The [`Status`] that kernels see, its word for each rank, and the [`Evidence`].
    pub(super) status: Arc<Allocation>,
    pub(super) nccl: OnceLock<Monitor>,
    foreseen: OnceLock<Error>,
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
    /// The memory that [`new`](Self::new) takes.
    pub(super) fn allocate(device: &Device, ranks: usize) -> Result<Allocation> {
        Allocation::new(device, (LONG_WAITS + ranks) * 8 + size_of::<Evidence>(), Memory::Pinned)
    }

    pub(super) fn new(team: &Team, watch: Watch, status: Allocation) -> Self {
        Self {
            watch,
            duplicates: Mutex::default(),
            rank: team.rank(),
            size: team.size(),
            status: Arc::new(status),
            nccl: OnceLock::new(),
            foreseen: OnceLock::new(),
            failure: OnceLock::new(),
            aborted_at: OnceLock::new(),
            host_wait: AtomicU64::new(0),
            host_collectives: AtomicU64::new(0),
            has_ended_well: AtomicBool::new(false),
            counting_waits: Mutex::new(()),
            sending: Mutex::new(()),
        }
    }

    pub(crate) fn evidence_address(&self) -> Address {
        self.status.start() + (LONG_WAITS + self.size) as u64 * 8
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
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        self.watch.check().and_then(|()| self.check_kernels()).map_err(|error| self.fail(error))
    }

    /// Fails if a kernel has found something after which the team cannot go on.
    #[inline]
    fn check_kernels(&self) -> Result<()> {
        match Fault::decode(self.status.word(FAULT).load(SeqCst)) {
            Some((fault @ Fault::Mismatch, other)) => Err(Error::mismatch(self.describe(fault, other))),
            Some((fault @ Fault::Overlap, _)) => {
                Err(Error::unusable(format!("a kernel on rank {} {fault}", self.rank)))
            }
            Some((fault @ Fault::Aborted, other)) => {
                self.watch.require_everyone(WORK).and(Err(Error::unusable(self.describe(fault, other))))
            }
            _ => Ok(()),
        }
    }

    #[cold]
    fn describe(&self, fault: Fault, other: usize) -> String {
        format!("a kernel on rank {} {fault}, in a call that concerned rank {other}", self.rank)
    }

    /// The mismatch that a kernel has found.
    fn evidence(&self) -> Option<Error> {
        // Pairs with the fence before a kernel stores the count.
        let word = |offset: usize| self.status.word(LONG_WAITS + self.size + offset / 8).load(Acquire);
        let count = Some(word(offset_of!(Evidence, count)) as usize).filter(|&count| count > 0)?;
        let offsets = (0..count * size_of::<Record>()).step_by(8);
        let words = Vec::from_iter(offsets.map(|offset| word(offset_of!(Evidence, records) + offset)));
        Some(match bytemuck::cast_slice(&words) {
            [send, receive] if word(offset_of!(Evidence, is_message)) != 0 => {
                record::of_message(send, receive)
            }
            records => record::of_collective(records),
        })
    }

    /// A rank that has failed with a mismatch is not lost: the others have that mismatch too, in its words if they
    /// have not seen it themselves.
    fn first_failure(&self, error: Error) -> Error {
        let has_disagreed =
            || self.watch.has_disagreed() || lock(&self.duplicates).iter().any(Watch::has_disagreed);
        let seen = self.foreseen.get().cloned().or_else(|| self.evidence());
        seen.unwrap_or_else(|| match self.watch.check().err().unwrap_or(error) {
            Error::PeerLost { detail, .. } if has_disagreed() => Error::mismatch(detail),
            error => error,
        })
    }

    /// Fixes the error that this rank will report, without failing yet.
    pub(crate) fn foresee(&self, mismatch: &Error) {
        _ = self.foreseen.set(mismatch.clone());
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

    /// Fails the team, and returns its first failure.
    ///
    /// Peers are told before any wait is ended. So a rank that gets data which this one made up after an
    /// unfinished wait also finds the failure, in its own [`verdict`](Self::verdict).
    #[cold]
    pub(crate) fn fail(&self, error: Error) -> Error {
        let first = self.failure.get_or_init(|| self.first_failure(error));
        self.watch.fail(first.clone());
        lock(&self.duplicates).iter().for_each(|duplicate| duplicate.fail(first.clone()));
        self.aborted_at.get_or_init(|| {
            if let Some(nccl) = self.nccl.get() {
                nccl.abort();
                std::thread::sleep(ABORT_TAKES);
            }
            self.abort_spins();
            Instant::now()
        });
        first.clone()
    }

    /// Fails the team after an error of NCCL, which may notice a lost rank before the host does.
    #[cold]
    pub(crate) fn blame(&self, error: Error) -> Error {
        let mut pause = Pause::new();
        while pause.waited() < CAUSE_LIMIT && self.check().and_then(|()| self.require_everyone(WORK)).is_ok()
        {
            pause.rest();
        }
        self.fail(error)
    }

    pub(super) fn abort_spins(&self) {
        self.status.word(ORDERS).fetch_or(ORDER_ABORT, SeqCst);
    }

    /// Tells the kernels the time, and whether every spin must serve other ranks' requests.
    pub(super) fn give_orders(&self, time: Duration, must_serve: bool) {
        let orders = (time.as_millis() as u64) << 32 | if must_serve { ORDER_SERVE } else { 0 };
        _ = self.status.word(ORDERS).fetch_update(SeqCst, SeqCst, |old| Some(orders | old & ORDER_ABORT));
    }

    /// Says what a kernel would, for a thread that waits for `ranks` in its place.
    pub(crate) fn note_long_wait(&self, call: u32, waited: Duration, ranks: impl IntoIterator<Item = usize>) {
        let status = (waited.as_millis() as u64) << 32 | u64::from(call);
        if status >> 32 != 0 {
            ranks.into_iter().for_each(|rank| self.status.word(LONG_WAITS + rank).store(status, Relaxed));
            self.status.word(HAS_LONG_WAITS).store(1, Relaxed);
        }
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
        let has_anyone_left = self.check().and_then(|()| self.watch.has_anyone_left(WORK));
        let has_anyone_left = has_anyone_left.map_err(|error| self.fail(error))?;
        self.nccl.get().map_or(Ok(()), Monitor::check).map_err(|error| self.blame(error))?;
        Ok(has_anyone_left)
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
        self.survey()?;
        let found = self.status.word(FAULT).load(SeqCst);
        let Some((fault, other)) = Fault::decode(found) else { return Ok(()) };
        self.check()?;
        // A graver fault may have taken its place by now, and must stay.
        _ = self.status.word(FAULT).compare_exchange(found, 0, SeqCst, SeqCst);
        Err(Error::invalid("launch", self.describe(fault, other)))
    }

    /// Called again and again while the host waits in another library. Says whether the team has failed.
    pub(crate) fn note_host_wait(&self, waited: Duration) -> Result<()> {
        self.host_wait.fetch_max(waited.as_nanos() as u64, Relaxed);
        self.check()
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
