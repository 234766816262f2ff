//! A lock that its owner takes with plain loads and stores, and that the helper thread can take when the owner is away.
//!
//! The owner marks the value as borrowed and then looks whether the helper wants it. The helper says that it wants it
//! and then looks whether it is borrowed. Each needs a full fence in between, and the helper pays for both: `membarrier`
//! has the kernel run one on the owner's core. Where the kernel refuses that call, the owner goes through a mutex
//! instead, but only while it has requests for the helper.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, compiler_fence};
use std::sync::{LazyLock, Mutex, MutexGuard};

use rustix::thread::{MembarrierCommand, MembarrierQuery, membarrier, membarrier_query};

use crate::base::system::lock;

/// In the state: the helper has looked since the owner last borrowed the value.
const ASKED: u8 = 1;
/// And it has made its fence since.
const FENCED: u8 = 2;
/// The owner passes through the mutex on every borrow, so the helper needs no fence.
const LOCKING: u8 = 4;

static HAS_MEMBARRIER: LazyLock<AtomicBool> =
    LazyLock::new(|| membarrier_query().contains(MembarrierQuery::PRIVATE_EXPEDITED).into());

pub(crate) struct Biased<T> {
    /// Only the owner writes it.
    is_borrowed: AtomicBool,
    /// It changes only under the mutex, which the helper also holds for as long as it has the value.
    state: AtomicU8,
    mutex: Mutex<()>,
    /// A forked child has no helper, and may have a mutex that is locked for ever.
    process: u32,
    value: UnsafeCell<T>,
}

// SAFETY: one thread at a time has the value, provided that one at a time acts as the owner, as `try_borrow` requires.
unsafe impl<T: Send> Sync for Biased<T> {}

/// The value, for its owner or with the mutex for the helper.
pub(crate) struct Borrowed<'a, T>(&'a Biased<T>);
pub(crate) struct Taken<'a, T>(
    &'a Biased<T>,
    #[expect(dead_code, reason = "held for its drop")] MutexGuard<'a, ()>,
);

impl<T> Biased<T> {
    pub(crate) fn new(value: T) -> Self {
        let (is_borrowed, state, mutex) = Default::default();
        Self { is_borrowed, state, mutex, process: std::process::id(), value: value.into() }
    }

    /// The value, unless it is borrowed further up the stack.
    ///
    /// # Safety
    /// No other thread calls this at the same time.
    #[inline(always)]
    pub(crate) unsafe fn try_borrow(&self) -> Option<Borrowed<'_, T>> {
        if self.is_borrowed.load(Relaxed) {
            return None;
        }
        self.is_borrowed.store(true, Relaxed);
        // Pairs with the `membarrier` in `take`.
        compiler_fence(SeqCst);
        if self.state.load(Relaxed) != 0 {
            self.reclaim();
        }
        Some(Borrowed(self))
    }

    /// Waits for the helper to let go. The mutex orders what it did before what the owner will do.
    #[cold]
    fn reclaim(&self) {
        self.change(|state| state & LOCKING);
    }

    fn change(&self, change: impl FnOnce(u8) -> u8) {
        if self.process == std::process::id() {
            let _lock = lock(&self.mutex);
            self.state.store(change(self.state.load(Relaxed)), Relaxed);
        }
    }

    /// For the owner to say whether it has requests for the helper. That costs nothing if the kernel has `membarrier`.
    #[inline]
    pub(crate) fn share(&self, is_shared: bool) {
        if (is_shared && !HAS_MEMBARRIER.load(Relaxed)) != (self.state.load(Relaxed) & LOCKING != 0) {
            self.change(|state| state ^ LOCKING | ASKED);
        }
    }

    /// The value for the helper, unless the owner has it.
    pub(crate) fn take(&self) -> Option<Taken<'_, T>> {
        let lock = lock(&self.mutex);
        let state = self.state.load(Relaxed);
        self.state.store(state | ASKED, Relaxed);
        if state & (FENCED | LOCKING) == 0 {
            if !HAS_MEMBARRIER.load(Relaxed) || membarrier(MembarrierCommand::PrivateExpedited).is_err() {
                HAS_MEMBARRIER.store(false, Relaxed);
                return None;
            }
            self.state.store(state | ASKED | FENCED, Relaxed);
        }
        // Pairs with the release as a borrow ends.
        (!self.is_borrowed.load(Acquire)).then(|| Taken(self, lock))
    }
}

/// Tells the kernel that this process will ask for fences. That can take milliseconds, so the helper does it with no lock held.
pub(super) fn prepare() {
    if HAS_MEMBARRIER.load(Relaxed) && membarrier(MembarrierCommand::RegisterPrivateExpedited).is_err() {
        HAS_MEMBARRIER.store(false, Relaxed);
    }
}

impl<T> Taken<'_, T> {
    /// Whether the owner is back, and waits for the value.
    pub(crate) fn is_wanted(&self) -> bool {
        self.0.is_borrowed.load(Relaxed)
    }
}

impl<T> Drop for Borrowed<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        // Pairs with the acquire in `take`.
        self.0.is_borrowed.store(false, Release);
    }
}

macro_rules! access {
    ($($guard:ident),*) => {$(
        impl<T> Deref for $guard<'_, T> {
            type Target = T;

            #[inline(always)]
            fn deref(&self) -> &T {
                // SAFETY: there is one guard at a time, as the module says.
                unsafe { &*self.0.value.get() }
            }
        }

        impl<T> DerefMut for $guard<'_, T> {
            #[inline(always)]
            fn deref_mut(&mut self) -> &mut T {
                // SAFETY: as above.
                unsafe { &mut *self.0.value.get() }
            }
        }
    )*};
}

access!(Borrowed, Taken);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_owner_and_the_helper_never_have_the_value_together() {
        let (count, is_over) = (Biased::new(0_u64), AtomicBool::new(false));
        let add = |count: &mut u64| {
            let before = *count;
            (0..before % 40).for_each(|_| std::hint::spin_loop());
            *std::hint::black_box(count) = before + 1;
        };
        prepare();
        count.share(true);
        let total = std::thread::scope(|threads| {
            threads.spawn(|| {
                (0..).filter_map(|_| count.take()).take(300).for_each(|mut count| add(&mut count));
                is_over.store(true, Relaxed);
            });
            let own = (0..).take_while(|_| !is_over.load(Relaxed)).map(|turn| {
                // SAFETY: this thread is the owner.
                add(&mut unsafe { count.try_borrow() }.unwrap());
                (0..turn % 500).for_each(|_| std::hint::spin_loop());
            });
            own.count() as u64 + 300
        });
        assert_eq!(count.value.into_inner(), total);
    }
}
