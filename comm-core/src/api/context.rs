//! A thread's own handle for one-sided calls.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::team::Team;
use crate::Result;
use crate::diagnose::report::new_watchdog;
use crate::group::Group;
use crate::progress::{Caller, Waiter};
use crate::rma::Access;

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
    pub(crate) access: Access,
    /// Whether the user holds it, and not a team.
    is_lent: bool,
}

impl Team {
    /// Makes a context, so that another thread can make one-sided calls. Not collective.
    pub fn context(&self) -> Result<Context> {
        Context::lend(&self.caller().group)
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
        Self { access: Access::new(Caller::new(group, new_watchdog)), is_lent: false }
    }

    /// This rank's number in the context's team.
    #[inline]
    pub fn rank(&self) -> usize {
        self.access.group.rank
    }

    /// The number of ranks in the context's team.
    #[inline]
    pub fn size(&self) -> usize {
        self.access.group.size()
    }

    #[inline(always)]
    pub(super) fn access(&self) -> &Access {
        &self.access
    }

    #[inline]
    pub(super) fn waiter(&self, operation: &'static str) -> Waiter<'_> {
        self.access.waiter(operation)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.access.group.job.contexts.fetch_sub(self.is_lent.into(), Relaxed);
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rank, size) = (self.rank(), self.size());
        f.debug_struct("Context").field("rank", &rank).field("size", &size).finish_non_exhaustive()
    }
}
