//! A thread's own handle for one-sided calls.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::Result;
use crate::api::team::Team;
use crate::base::copy::{Copier, Writer};
use crate::base::site::Line;
use crate::base::statistics::{CounterSet, Operation};
use crate::base::sync::now;
use crate::diagnose::trace::OpenCalls;
use crate::group::{COUNTING, Group, TRACING};
use crate::progress::Waiter;
use crate::rma::Unflushed;

/// One-sided calls for one thread, with a [`fence`](Self::fence) and a [`quiet`](Self::quiet) of
/// their own. Made by [`Team::context`].
///
/// A context can move to another thread but not be shared. Once its team has ended, its calls fail.
///
/// ```
/// # use comm_core::internal::facade as unicomm;
/// unicomm::threads(2, |team| {
///     let (counter, context) = (team.alloc_atomic::<u64>(1)?, team.context()?);
///     let place = counter.at(0, 0);
///     std::thread::scope(|threads| {
///         let helper = threads.spawn(move || context.atomic_add(place, 1).and_then(|()| context.quiet()));
///         helper.join().unwrap()
///     })?;
///     team.barrier()?;
///     assert_eq!(team.load(place)?, 2);
///     team.finalize()
/// })?;
/// # Ok::<(), unicomm::Error>(())
/// ```
pub struct Context {
    pub(crate) group: Arc<Group>,
    pub(crate) copier: Copier,
    /// Where the last call that could wait was made.
    pub(crate) line: Cell<Option<Line>>,
    /// Whether waits begin in line. When they are timed they cannot.
    pub(crate) spins_in_line: bool,
    /// For each rank of the job that has left, when a test or probe first looked to it in vain.
    pub(crate) missed_since: RefCell<BTreeMap<usize, u64>>,
    pub(crate) unflushed: RefCell<Unflushed>,
    pub(crate) open_calls: RefCell<OpenCalls>,
    /// Whether the user holds it, and not a team.
    is_lent: bool,
    /// For long puts, one for each rank of the job up to a limit; beyond it, ranks share them.
    writers: OnceCell<Box<[Writer]>>,
    counters: Arc<CounterSet>,
}

const MOST_WRITERS: usize = 256;

impl Team {
    /// Makes a context, so that another thread can make one-sided calls. Not collective.
    pub fn context(&self) -> Result<Context> {
        Context::lend(&self.context.group)
    }
}

impl Context {
    /// One for the user to hold.
    pub(crate) fn lend(group: &Arc<Group>) -> Result<Self> {
        group.check()?;
        let mut context = Self::new(group.clone());
        context.is_lent = true;
        group.job.contexts.fetch_add(1, Relaxed);
        Ok(context)
    }

    pub(crate) fn new(group: Arc<Group>) -> Self {
        let job = &group.job;
        Self {
            copier: job.copier,
            line: Cell::new(None),
            spins_in_line: job.spins && !job.settings.statistics,
            missed_since: RefCell::default(),
            unflushed: RefCell::default(),
            open_calls: RefCell::default(),
            is_lent: false,
            writers: OnceCell::new(),
            counters: job.counter_pool.draw(),
            group,
        }
    }

    /// This rank's number in the context's team.
    #[inline]
    pub fn rank(&self) -> usize {
        self.group.rank
    }

    /// The number of ranks in the context's team.
    #[inline]
    pub fn size(&self) -> usize {
        self.group.size()
    }

    #[inline]
    pub(crate) fn waiter(&self, operation: &'static str) -> Waiter<'_> {
        Waiter { operation, context: self, group: &self.group, team: None }
    }

    pub(crate) fn writer_for(&self, rank_in_job: usize) -> &Writer {
        let writers =
            self.writers.get_or_init(|| (0..MOST_WRITERS).map(|_| self.group.job.writer()).collect());
        &writers[rank_in_job % MOST_WRITERS]
    }

    /// Begins a call: fails if the team has, and counts it.
    #[inline(always)]
    pub(crate) fn enter(&self, operation: Operation, bytes: usize) -> Result<()> {
        if self.group.gate() == 0 { Ok(()) } else { self.enter_slowly(operation, bytes) }
    }

    #[cold]
    pub(crate) fn enter_slowly(&self, operation: Operation, bytes: usize) -> Result<()> {
        self.group.check()?;
        if self.group.gate() & COUNTING != 0 {
            self.counters.count(operation, 1, bytes);
        }
        self.trace_bytes(bytes, None);
        Ok(())
    }

    /// Counts bytes that were not known when the call began.
    #[inline]
    pub(crate) fn count_bytes(&self, operation: Operation, bytes: usize) {
        self.count_from(operation, bytes, None);
    }

    /// Likewise, with the rank that they came from.
    #[inline]
    pub(crate) fn count_from(&self, operation: Operation, bytes: usize, from: Option<usize>) {
        if self.group.gate() & (COUNTING | TRACING) != 0 {
            self.count_slowly(operation, bytes, from);
        }
    }

    #[cold]
    fn count_slowly(&self, operation: Operation, bytes: usize, from: Option<usize>) {
        if self.group.gate() & COUNTING != 0 {
            self.counters.count(operation, 0, bytes);
        }
        self.trace_bytes(bytes, from);
    }

    #[inline]
    pub(crate) fn start_timing(&self) -> Option<u64> {
        (self.group.gate() & COUNTING != 0).then(now)
    }

    #[inline]
    pub(crate) fn stop_timing(&self, began: Option<u64>) {
        if let Some(began) = began {
            self.counters.count_wait(now() - began);
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.group.job.contexts.fetch_sub(self.is_lent.into(), Relaxed);
        self.group.job.counter_pool.give_back(self.counters.clone());
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}
