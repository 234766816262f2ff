//! The processor's atomics and the kernel's futex.

pub(crate) use std::sync::atomic::{
    AtomicI32, AtomicI64, AtomicIsize, AtomicU32, AtomicU64, AtomicUsize, fence,
};
pub(crate) use std::thread::yield_now;
use std::time::Duration;

use rustix::thread::futex;

/// Sleeps if `word` is `value`, for at most `limit`. It may end early, for a signal or no reason.
pub(crate) fn sleep_while(word: &AtomicU32, value: u32, limit: Duration) {
    let limit = futex::Timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos().into() };
    let _ = futex::wait(word, futex::Flags::empty(), value, Some(&limit));
}

/// Ends all sleeps on `word`.
#[inline]
pub(crate) fn wake(word: &AtomicU32) {
    let _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
}

/// Nanoseconds on a clock that all processes of the node share.
pub(crate) fn now() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// The core that this thread was on a moment ago.
#[inline]
pub(crate) fn this_core() -> u32 {
    rustix::thread::sched_getcpu() as u32
}

/// Tells loom of a read that is not atomic.
#[inline(always)]
pub(crate) fn note_read(_start: *const u8, _len: usize) {}

/// Likewise of a write.
#[inline(always)]
pub(crate) fn note_write(_start: *const u8, _len: usize) {}
