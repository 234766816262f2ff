//! Looks after what is the whole process's: its limit on descriptors, and its handlers of signals.

use std::mem::MaybeUninit;
use std::ptr;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Makes room for `more` descriptors, raising the soft limit only if it is tight. The error is the
/// hard limit, which has no room.
pub fn reserve_descriptors(more: usize) -> Result<(), u64> {
    /// Room for those that the process has open besides.
    const OTHERS: u64 = 24;
    let (more, limit) = (more as u64, getrlimit(Resource::Nofile));
    let (soft, hard) = (limit.current.unwrap_or(u64::MAX), limit.maximum.unwrap_or(u64::MAX));
    if more > soft / 2 || more + OTHERS > soft {
        let raised = Rlimit { current: Some(soft.saturating_add(more + OTHERS).min(hard)), ..limit };
        let _ = setrlimit(Resource::Nofile, raised);
    }
    if more + OTHERS > hard { Err(hard) } else { Ok(()) }
}

/// Runs `body`, and then undoes the handlers that libmpi and UCX set for signals that are the program's,
/// and the stack that UCX gives this thread for them.
pub fn keeping_signals<R>(body: impl FnOnce() -> R) -> R {
    let signals = [libc::SIGABRT, libc::SIGBUS, libc::SIGFPE, libc::SIGHUP, libc::SIGILL, libc::SIGSEGV];
    let before = signals.map(|signal| {
        let mut action = MaybeUninit::zeroed();
        // SAFETY: this only reads the action of a valid signal.
        unsafe { libc::sigaction(signal, ptr::null(), action.as_mut_ptr()) };
        (signal, action)
    });
    let mut stack = MaybeUninit::zeroed();
    // SAFETY: this only reads which stack the thread has.
    unsafe { libc::sigaltstack(ptr::null(), stack.as_mut_ptr()) };
    let result = body();
    for (signal, action) in before {
        // SAFETY: it is the action that this signal had.
        unsafe { libc::sigaction(signal, action.as_ptr(), ptr::null_mut()) };
    }
    // SAFETY: it is the stack that this thread had, or says that it had none.
    unsafe { libc::sigaltstack(stack.as_ptr(), ptr::null_mut()) };
    result
}
