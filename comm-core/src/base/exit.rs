//! Lets a back end settle with the launcher when a process exits without finalizing.

use std::ffi::{c_int, c_void};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::fs::FileType;

/// Launchers kill every rank once one has failed. Where a failure follows from another rank's, this
/// pause lets that rank print the cause first, and be the one whose status the launcher takes.
pub const PAUSE_BEFORE_FAILING: Duration = Duration::from_millis(250);

/// How long a process that exits without finalizing waits for peers that take none of what it has sent.
pub const PATIENCE_AT_EXIT: Duration = Duration::from_secs(5);

/// Waits, but not long, until the launcher has read this process's output. One that is asked to abort the
/// job throws away what is still in its pipes, which is often the reason.
pub fn let_output_drain() {
    let (output, errors, began) = (io::stdout(), io::stderr(), Instant::now());
    let _ = output.lock().flush();
    let is_unread = |stream: BorrowedFd<'_>| {
        rustix::fs::fstat(stream)
            .is_ok_and(|status| FileType::from_raw_mode(status.st_mode) == FileType::Fifo)
            && rustix::io::ioctl_fionread(stream).is_ok_and(|bytes| bytes > 0)
    };
    while [output.as_fd(), errors.as_fd()].into_iter().any(is_unread)
        && began.elapsed() < PAUSE_BEFORE_FAILING
    {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Calls `settle` with the low byte of the exit status, before the handlers of libraries that have
/// started by now. A forked child does not, and so leaves its parent's connections alone.
///
/// Only glibc tells a handler the status. With another C library, or with no room for a handler,
/// nothing is called, and the launcher sees a rank that left without finalizing.
pub fn at_exit<F: FnOnce(i32) + Send + 'static>(settle: F) {
    unsafe extern "C" fn call<F: FnOnce(i32)>(status: c_int, entry: *mut c_void) {
        let entry = entry.cast::<(u32, F)>();
        // SAFETY: `at_exit` leaked it for this one call.
        unsafe {
            if (*entry).0 == std::process::id() {
                Box::from_raw(entry).1(status & 0xff);
            }
        }
    }
    let entry = Box::into_raw(Box::new((std::process::id(), settle)));
    // SAFETY: the handler takes such an entry.
    unsafe { register(call::<F>, entry.cast()) };
}

type Handler = unsafe extern "C" fn(c_int, *mut c_void);

#[cfg(target_env = "gnu")]
unsafe extern "C" {
    #[link_name = "on_exit"]
    fn register(handler: Handler, argument: *mut c_void) -> c_int;
}

#[cfg(not(target_env = "gnu"))]
unsafe fn register(_: Handler, _: *mut c_void) {}
