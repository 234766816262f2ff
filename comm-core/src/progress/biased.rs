//! A lock that its owner takes with plain loads and stores, and that the helper thread can take when the owner is away.
//!
//! The owner marks the value as borrowed and then looks whether the helper wants it. The helper says that it wants it
//! and then looks whether it is borrowed. Each needs a full fence in between, and the helper pays for both: `membarrier`
//! has the kernel run one on the owner's core. Where the kernel refuses that call, the owner goes through a mutex
//! instead, but only while it has requests for the helper.
//!
//! It also does that while there are *guests*: owned requests, which any thread may drive, and too often to pay for a fence.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, compiler_fence};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use rustix::thread::{MembarrierCommand, MembarrierQuery, membarrier, membarrier_query};

use crate::base::system::lock;

/// In the state: the helper has looked since the owner last borrowed the value.
const ASKED: u8 = 1;
/// And it has made its fence since.
const FENCED: u8 = 2;
/// The owner passes through the mutex on every borrow, so the helper needs no fence.
const LOCKING: u8 = 4;
/// Likewise, for guests.
const GUESTS: u8 = 8;

const LOOKS_BEFORE_YIELDING: u64 = 64;

static HAS_MEMBARRIER: LazyLock<AtomicBool> =
    LazyLock::new(|| membarrier_query().contains(MembarrierQuery::PRIVATE_EXPEDITED).into());

pub(crate) struct Biased<T> {
    /// Only the owner writes it.
    is_borrowed: AtomicBool,
    /// It changes only under the mutex, which the helper also holds for as long as it has the value.
    state: AtomicU8,
    /// It counts the owner's passes, so that one which keeps starting requests does not change the state for each.
    mutex: Mutex<u8>,
    /// How many threads wait for the mutex. Only a hint.
    waiting: AtomicUsize,
    /// Only the owner raises it, so a zero that the owner reads stays.
    guests: Arc<AtomicUsize>,
    /// A forked child has no helper, and may have a mutex that is locked for ever.
    process: u32,
    value: UnsafeCell<T>,
}

// SAFETY: one thread at a time has the value, provided that one at a time acts as the owner, as `try_borrow` requires.
unsafe impl<T: Send> Sync for Biased<T> {}

/// The value, for its owner or with the mutex for another thread. Each lends a `&T`, and so is `Sync` only if `T` is.
pub(crate) struct Borrowed<'a, T>(&'a Biased<T>, PhantomData<T>);
pub(crate) struct Taken<'a, T>(
    &'a Biased<T>,
    #[expect(dead_code, reason = "held for its drop")] MutexGuard<'a, u8>,
    PhantomData<T>,
);

impl<T> Biased<T> {
    pub(crate) fn new(value: T, guests: Arc<AtomicUsize>) -> Self {
        let (is_borrowed, state, mutex, waiting) = Default::default();
        Self { is_borrowed, state, mutex, waiting, guests, process: std::process::id(), value: value.into() }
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
        Some(Borrowed(self, PhantomData))
    }

    /// Waits for other threads to let go. The mutex orders what they did before what the owner will do.
    #[cold]
    fn reclaim(&self) {
        let step_back = || {
            // A guest holds the mutex until it sees this. Pairs with the acquire in `visit`.
            self.is_borrowed.store(false, Release);
            let lock = self.wait_for_mutex();
            self.is_borrowed.store(true, Relaxed);
            lock
        };
        let Some(mut passes) = self.mutex.try_lock().ok().or_else(step_back) else { return };
        *passes = passes.wrapping_add(1);
        let kept = if *passes == 0 && self.guests.load(Relaxed) == 0 { LOCKING } else { LOCKING | GUESTS };
        self.state.store(self.state.load(Relaxed) & kept, Relaxed);
    }

    #[cold]
    fn wait_for_mutex(&self) -> Option<MutexGuard<'_, u8>> {
        (self.process == std::process::id()).then(|| {
            self.waiting.fetch_add(1, Relaxed);
            let lock = lock(&self.mutex);
            self.waiting.fetch_sub(1, Relaxed);
            lock
        })
    }

    /// The owner may not have a borrow that a guest could be waiting out.
    fn change(&self, change: impl FnOnce(u8) -> u8) {
        if let Some(_lock) = self.wait_for_mutex() {
            self.state.store(change(self.state.load(Relaxed)), Relaxed);
        }
    }

    /// For the owner, once it has counted a guest.
    #[inline]
    pub(crate) fn admit_guests(&self) {
        if !self.has_guests() {
            self.change(|state| state | GUESTS);
        }
    }

    #[inline]
    pub(crate) fn has_guests(&self) -> bool {
        self.state.load(Relaxed) & GUESTS != 0
    }

    /// The value for a guest, once the owner's borrow has ended. `None` if no guest is admitted, or a fork has
    /// left it taken for ever.
    #[inline]
    pub(crate) fn visit(&self) -> Option<Taken<'_, T>> {
        // The mutex is not fair, and a guest that polls would keep it from those who wait.
        let is_free = self.waiting.load(Relaxed) == 0;
        let lock = is_free.then(|| self.mutex.try_lock().ok()).flatten().or_else(|| {
            std::thread::yield_now();
            self.wait_for_mutex()
        })?;
        // Only the owner changes this bit, under the mutex. While it is set, every borrow begins by passing through that.
        self.has_guests().then_some(())?;
        // Pairs with the release as a borrow ends.
        for look in (0_u64..).take_while(|_| self.is_borrowed.load(Acquire)) {
            match look {
                ..LOOKS_BEFORE_YIELDING => std::hint::spin_loop(),
                _ if self.process == std::process::id() => std::thread::yield_now(),
                _ => return None,
            }
        }
        Some(Taken(self, lock, PhantomData))
    }

    /// For the owner to say whether it has requests for the helper. That costs nothing if the kernel has `membarrier`.
    #[inline]
    pub(crate) fn share(&self, is_shared: bool) {
        if (is_shared && !HAS_MEMBARRIER.load(Relaxed)) != (self.state.load(Relaxed) & LOCKING != 0) {
            self.change(|state| state ^ LOCKING | ASKED);
        }
    }

    /// The value for the helper or a guest, unless the owner has it.
    pub(crate) fn take(&self) -> Option<Taken<'_, T>> {
        let lock = lock(&self.mutex);
        let state = self.state.load(Relaxed);
        self.state.store(state | ASKED, Relaxed);
        if state & (FENCED | LOCKING | GUESTS) == 0 {
            if !HAS_MEMBARRIER.load(Relaxed) || membarrier(MembarrierCommand::PrivateExpedited).is_err() {
                HAS_MEMBARRIER.store(false, Relaxed);
                return None;
            }
            self.state.store(state | ASKED | FENCED, Relaxed);
        }
        // Pairs with the release as a borrow ends.
        (!self.is_borrowed.load(Acquire)).then(|| Taken(self, lock, PhantomData))
    }
}

/// Tells the kernel that this process will ask for fences. That can take milliseconds, so the helper does it with no lock held.
pub(super) fn prepare() {
    if HAS_MEMBARRIER.load(Relaxed) && membarrier(MembarrierCommand::RegisterPrivateExpedited).is_err() {
        HAS_MEMBARRIER.store(false, Relaxed);
    }
}

impl<T> Taken<'_, T> {
    /// Whether the owner or a guest waits for the value.
    pub(crate) fn is_wanted(&self) -> bool {
        self.0.waiting.load(Relaxed) > 0
    }
}

impl<T> Drop for Borrowed<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        // Pairs with the acquires in `take` and `visit`.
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
    fn the_owner_the_helper_and_a_guest_never_have_the_value_together() {
        let (count, is_over) = (Biased::new(0_u64, Arc::default()), AtomicBool::new(false));
        let add = |count: &mut u64| {
            let before = *count;
            (0..before % 40).for_each(|_| std::hint::spin_loop());
            *std::hint::black_box(count) = before + 1;
        };
        prepare();
        count.share(true);
        let total = std::thread::scope(|threads| {
            threads.spawn(|| {
                let take = |turn| if turn % 2 == 0 { count.take() } else { count.visit() };
                (0..).filter_map(take).take(300).for_each(|mut count| add(&mut count));
                is_over.store(true, Relaxed);
            });
            let own = (0..).take_while(|_| !is_over.load(Relaxed)).map(|turn| {
                // SAFETY: this thread is the owner.
                add(&mut unsafe { count.try_borrow() }.unwrap());
                if turn % 1000 == 500 {
                    count.admit_guests();
                }
                (0..turn % 500).for_each(|_| std::hint::spin_loop());
            });
            own.count() as u64 + 300
        });
        assert_eq!(count.value.into_inner(), total);
    }
}
