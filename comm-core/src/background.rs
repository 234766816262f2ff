//! Threads that stay out of the program's way.

use std::mem::MaybeUninit;
use std::ptr;
use std::thread::{self, JoinHandle};

use crate::{Error, Result};

/// Runs `body` with every signal blocked. A thread or process that it starts keeps them blocked.
pub fn without_signals<R>(body: impl FnOnce() -> R) -> R {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` initializes `all`, and `pthread_sigmask` initializes `before`.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let result = body();
    // SAFETY: `before` was initialized above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    result
}

/// Starts a thread that takes none of the program's signals.
pub fn spawn<R: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> R + Send + 'static,
) -> Result<JoinHandle<R>> {
    without_signals(|| thread::Builder::new().name(name.into()).spawn(body))
        .map_err(|cause| Error::system(format!("start the thread {name}"), cause))
}
