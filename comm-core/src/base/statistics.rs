//! Counts of what a rank has done, kept when `UNICOMM_STATISTICS` is on.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::base::system::lock;

macro_rules! operations {
    ($($(#[$doc:meta])* $name:ident = $text:literal,)*) => {
        /// A kind of call. Each covers all forms of it: non-blocking, varying, strided and symmetric.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Operation { $(#[doc = concat!("`", $text, "`.")] $(#[$doc])* $name,)* }

        const OPERATIONS: &[(Operation, &str)] = &[$((Operation::$name, $text)),*];
    };
}

operations! {
    Send = "send",
    /// Its bytes are those that arrived.
    Recv = "recv",
    Barrier = "barrier",
    Broadcast = "broadcast",
    Reduce = "reduce",
    AllReduce = "all_reduce",
    ReduceScatter = "reduce_scatter",
    /// Exclusive scans too.
    Scan = "scan",
    Gather = "gather",
    Scatter = "scatter",
    AllGather = "all_gather",
    AllToAll = "all_to_all",
    Alloc = "alloc",
    WithLocal = "with_local",
    /// `put_signal` too.
    Put = "put",
    Get = "get",
    /// Every atomic operation.
    Atomic = "atomic",
    /// Every wait for flags and test of them.
    WaitUntil = "wait_until",
    WithLock = "with_lock",
}

/// Calls and bytes for each operation, then nanoseconds of waiting.
const COUNTERS: usize = 2 * OPERATIONS.len() + 1;

/// What a rank has done since it started or last reset its statistics, in all its teams and
/// contexts. All zeros unless `UNICOMM_STATISTICS` is on. `Display` prints a table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Statistics(pub(crate) [u64; COUNTERS]);

impl Statistics {
    /// How often `operation` was called.
    pub fn calls(&self, operation: Operation) -> u64 {
        self.0[2 * operation as usize]
    }

    /// The bytes of those calls. For a collective, that is the data that the rank put in; for a
    /// broadcast or a scatter, what it ends up with.
    pub fn bytes(&self, operation: Operation) -> u64 {
        self.0[2 * operation as usize + 1]
    }

    /// The time spent in calls that could not finish at once, until they could.
    pub fn waited(&self) -> Duration {
        Duration::from_nanos(self.0[COUNTERS - 1])
    }
}

impl fmt::Display for Statistics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:<16}{:>14}{:>18}", "operation", "calls", "bytes")?;
        for &(operation, name) in OPERATIONS.iter().filter(|(operation, _)| self.calls(*operation) > 0) {
            writeln!(f, "{name:<16}{:>14}{:>18}", self.calls(operation), self.bytes(operation))?;
        }
        write!(f, "waited {:.3?}", self.waited())
    }
}

/// One context's counters. It is their only writer, so counting takes no locked instruction.
#[derive(Debug)]
#[repr(align(128))]
pub(crate) struct CounterSet([AtomicU64; COUNTERS]);

impl CounterSet {
    fn add(&self, counter: usize, amount: u64) {
        self.0[counter].store(self.0[counter].load(Relaxed).wrapping_add(amount), Relaxed);
    }

    pub(crate) fn count(&self, operation: Operation, calls: u64, bytes: usize) {
        self.add(2 * operation as usize, calls);
        self.add(2 * operation as usize + 1, bytes as u64);
    }

    pub(crate) fn count_wait(&self, nanoseconds: u64) {
        self.add(COUNTERS - 1, nanoseconds);
    }
}

/// All of a rank's counter sets, and the free list from which new contexts draw theirs.
#[derive(Debug, Default)]
pub(crate) struct CounterPool(Mutex<Pool>);

#[derive(Debug, Default)]
struct Pool {
    all: Vec<Arc<CounterSet>>,
    free: Vec<Arc<CounterSet>>,
    /// The sums at the last reset. Only a counter set's context may write it, so a reset cannot.
    baseline: Option<[u64; COUNTERS]>,
}

impl Pool {
    fn sums(&self) -> [u64; COUNTERS] {
        std::array::from_fn(|counter| {
            self.all.iter().fold(0, |sum: u64, counters| sum.wrapping_add(counters.0[counter].load(Relaxed)))
        })
    }
}

impl CounterPool {
    pub(crate) fn draw(&self) -> Arc<CounterSet> {
        let mut pool = lock(&self.0);
        pool.free.pop().unwrap_or_else(|| {
            let counters = Arc::new(CounterSet([const { AtomicU64::new(0) }; COUNTERS]));
            pool.all.push(counters.clone());
            counters
        })
    }

    pub(crate) fn give_back(&self, counters: Arc<CounterSet>) {
        lock(&self.0).free.push(counters);
    }

    pub(crate) fn read(&self) -> Statistics {
        let pool = lock(&self.0);
        let (sums, baseline) = (pool.sums(), pool.baseline.unwrap_or([0; COUNTERS]));
        Statistics(std::array::from_fn(|counter| sums[counter].wrapping_sub(baseline[counter])))
    }

    pub(crate) fn reset(&self) {
        let mut pool = lock(&self.0);
        pool.baseline = Some(pool.sums());
    }
}
