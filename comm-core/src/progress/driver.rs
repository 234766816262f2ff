//! What a wait drives: its own team's pending calls, and those of every scope that the thread has open.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;

use crate::group::Group;

/// A team's messages and collectives.
pub(crate) trait Driver {
    fn group(&self) -> &Group;

    /// Whether the thread holds the team itself, and not just one of its owned requests.
    fn is_owner(&self) -> bool {
        true
    }

    /// Moves pending calls along, and says whether any moved. A part that is in use further up the stack is left alone.
    fn progress(&self) -> bool;

    /// Handles all that is in the inbox now. Returns false if some of it is behind a cell that has yet to be filled.
    fn catch_up(&self) -> bool;

    /// Whether no cell of it has been claimed since the last was handled.
    fn is_inbox_empty(&self) -> bool;

    /// Steps over the inbox's front cell if a rank has died while filling it, since that blocks all that was sent after.
    fn unblock_inbox(&self);

    /// Whether it is known to have no transfer with another node.
    fn is_busy_on_node_only(&self) -> bool {
        false
    }
}

thread_local! {
    static OPEN: RefCell<Vec<*const dyn Driver>> = const { RefCell::new(Vec::new()) };
    /// Whether there are any. It has no destructor, so reading it is one load.
    static ANY_OPEN: Cell<bool> = const { Cell::new(false) };
}

#[inline]
pub(super) fn has_open_scopes() -> bool {
    ANY_OPEN.get()
}

/// Whether this thread has a scope open in the team of `driver`, and whether in any other.
pub(crate) fn open_scopes(driver: Option<&dyn Driver>) -> [bool; 2] {
    let is_own = |open: &*const dyn Driver| driver.is_some_and(|driver| std::ptr::addr_eq(driver, *open));
    let both = |open: &[_]| [open.iter().any(is_own), !open.iter().all(is_own)];
    OPEN.try_with(|open| both(&open.borrow())).unwrap_or([true; 2])
}

/// Drives the teams of this thread's open scopes, except one that the caller drives itself.
#[inline]
pub(super) fn progress_open_scopes(except: Option<&dyn Driver>) -> bool {
    let is_other = |driver: *const ()| except.is_none_or(|except| !std::ptr::addr_eq(except, driver));
    // SAFETY: a driver is listed only while an `OpenScope` on this thread borrows it.
    let progress = |&driver: &*const dyn Driver| is_other(driver.cast()) && unsafe { &*driver }.progress();
    let all =
        |open: &RefCell<Vec<_>>| open.borrow().iter().fold(false, |moved, driver| moved | progress(driver));
    has_open_scopes() && OPEN.try_with(all).unwrap_or(false)
}

/// While this lives, every wait on its thread drives a team.
pub(crate) struct OpenScope<'a>(PhantomData<(&'a (), *const ())>);

impl<'a> OpenScope<'a> {
    /// # Safety
    /// The results are dropped, in reverse order.
    #[inline]
    pub(crate) unsafe fn new(driver: &'a (dyn Driver + 'static)) -> Self {
        // The list is gone only in a thread's destructors; the scope's own waits still drive it then.
        let _ = OPEN.try_with(|open| open.borrow_mut().push(driver));
        ANY_OPEN.set(true);
        Self(PhantomData)
    }
}

impl Drop for OpenScope<'_> {
    #[inline]
    fn drop(&mut self) {
        let _ = OPEN.try_with(|open| {
            let mut open = open.borrow_mut();
            open.pop();
            ANY_OPEN.set(!open.is_empty());
        });
    }
}
