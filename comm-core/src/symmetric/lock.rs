//! A fair lock across ranks: tickets, served in the order in which they were drawn.

use std::cell::RefCell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::segment::Segment;
use crate::collective::Call;
use crate::statistics::Operation;
use crate::team::Team;
use crate::wait::{Awaited, Step, Waiter};
use crate::{Error, Result};

/// A lock that one thread of one rank holds at a time, and that is granted in the order of asking.
/// Made by [`Team::alloc_lock`] and taken with [`Team::with_lock`].
#[derive(Debug)]
pub struct Lock(Segment);

/// What lies in rank 0's part.
#[repr(C)]
struct Counters {
    drawn: AtomicU64,
    serving: AtomicU64,
}

thread_local! {
    /// The locks that this thread holds, innermost last.
    static HELD: RefCell<Vec<*const Counters>> = const { RefCell::new(Vec::new()) };
}

impl Team {
    /// Makes a lock for this team's ranks. Collective.
    pub fn alloc_lock(&self) -> Result<Lock> {
        self.allocate::<u64>(Call::AllocLock, 2, 1).map(Lock)
    }
}

/// Releases the lock, also when its holder panics.
struct Holding<'a>(&'a Lock, u64);

impl Drop for Holding<'_> {
    fn drop(&mut self) {
        let _ = HELD.try_with(|held| held.borrow_mut().pop());
        // Pairs with the acquire in `Lock::hold`: the next holder sees all of this one's puts.
        self.0.counters().serving.store(self.1.wrapping_add(1), Release);
        self.0.0.group.commons.wake_all();
    }
}

impl Lock {
    fn counters(&self) -> &Counters {
        // SAFETY: rank 0's part has two words, which are only ever accessed as these atomics.
        unsafe { &*self.0.part(0).cast() }
    }

    pub(super) fn hold<R>(&self, waiter: Waiter<'_>, body: impl FnOnce() -> Result<R>) -> Result<R> {
        let (counters, group) = (self.counters(), &*self.0.group);
        group.check()?;
        if HELD.try_with(|held| held.borrow().contains(&std::ptr::from_ref(counters))).unwrap_or(false) {
            return Err(Error::invalid(
                "with_lock",
                "this thread holds the lock already, and would wait for itself",
            ));
        }
        waiter.context.enter(Operation::WithLock, 0)?;
        let (ticket, mut seen) = (counters.drawn.fetch_add(1, Relaxed), counters.serving.load(Relaxed));
        let look = || match counters.serving.load(Acquire) {
            serving if serving == ticket => Step::Done(()),
            serving if std::mem::replace(&mut seen, serving) != serving => Step::Moved,
            _ => Step::Idle,
        };
        // A ticket that is never used would hold up all later ones.
        Waiter { group, ..waiter }
            .until(look, || Awaited::AnyWriter)
            .inspect_err(|_| drop(group.abandon("with_lock")))?;
        let _ = HELD.try_with(|held| held.borrow_mut().push(counters));
        let _holding = Holding(self, ticket);
        body()
    }
}
