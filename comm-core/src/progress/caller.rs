//! What a thread keeps about the call that it is in: its line, its counts and its trace.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::panic::Location;
use std::sync::Arc;

use super::traced::OpenCalls;
use super::wait::{NewWatchdog, Waiter};
use crate::Result;
use crate::base::site::{Line, Site};
use crate::base::statistics::{CounterSet, Operation};
use crate::base::sync::now;
use crate::group::{COUNTING, Group, TRACING};
use crate::seam::roster::Roster;

/// Each team has one, and so has each context.
pub(crate) struct Caller {
    pub(crate) group: Arc<Group>,
    /// Where the last call that could wait was made.
    pub(crate) line: Cell<Option<Line>>,
    /// What a binding has said about the arrays of the present collective, or 0.
    pub(crate) shape: Cell<u32>,
    /// Whether waits begin in line. When they are timed they cannot.
    pub(super) spins_in_line: bool,
    /// For each rank of the job that has left, when a test or probe first looked to it in vain.
    pub(super) missed_since: RefCell<BTreeMap<usize, u64>>,
    /// How many waits it has begun, and the node's epoch when one last looked for lost members.
    pub(super) waits: Cell<u32>,
    pub(super) epoch: Cell<u64>,
    /// Whether its wait goes on though the team has failed.
    pub(super) is_recovering: Cell<bool>,
    /// Whether it can end without any member's doing, as at a deadline.
    pub(crate) has_other_ends: Cell<bool>,
    pub(super) open_calls: RefCell<OpenCalls>,
    pub(super) new_watchdog: NewWatchdog,
    counters: Arc<CounterSet>,
}

/// A call that is under way, with its caller if it is traced.
#[must_use]
pub(crate) struct Underway<'a>(Option<&'a Caller>);

impl Drop for Underway<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(caller) = self.0 {
            caller.end_traced();
        }
    }
}

impl Caller {
    pub(crate) fn new(group: Arc<Group>, new_watchdog: NewWatchdog) -> Self {
        let job = &group.job;
        Self {
            line: Cell::new(None),
            shape: Cell::new(0),
            spins_in_line: job.spins && !job.settings.statistics,
            missed_since: RefCell::default(),
            waits: Cell::new(0),
            epoch: Cell::new(job.node.epoch()),
            is_recovering: Cell::new(false),
            has_other_ends: Cell::new(false),
            open_calls: RefCell::default(),
            new_watchdog,
            counters: job.counter_pool.draw(),
            group,
        }
    }

    /// For a wait that drives only the thread's open scopes.
    #[inline]
    pub(crate) fn waiter(&self, operation: &'static str) -> Waiter<'_> {
        Waiter { operation, caller: self, group: &self.group, driver: None }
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

    /// Notes the caller's line. Enough for a call that has found the team's gate at zero.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn note_caller(&self) {
        self.line.set(Some(Location::caller()));
    }

    /// Begins one of the user's calls. `peer` is the other rank, or the root.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn call(&self, name: &'static str, peer: Option<usize>) -> Underway<'_> {
        self.call_from(Some(Location::caller()), name, peer)
    }

    #[inline(always)]
    pub(crate) fn call_from(
        &self,
        line: Option<Line>,
        name: &'static str,
        peer: Option<usize>,
    ) -> Underway<'_> {
        self.line.set(line);
        if self.group.gate() & TRACING == 0 {
            return Underway(None);
        }
        self.begin_traced(name, peer);
        Underway(Some(self))
    }

    /// Runs the user's `body` inside a call, which is at its own line again afterwards.
    #[inline(always)]
    pub(crate) fn interlude<R>(&self, body: impl FnOnce() -> R) -> R {
        let line = self.line.get();
        let result = body();
        self.line.set(line);
        result
    }

    /// Where the call that is under way was made.
    pub(crate) fn site(&self) -> Site {
        Site::of(self.line.get())
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        self.group.job.counter_pool.give_back(self.counters.clone());
    }
}
