//! Lets a back end settle with the launcher when a process exits without finalizing.

use std::ffi::{c_int, c_void};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;
use std::sync::atomic::AtomicPtr;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use rustix::fs::FileType;

use super::system::lock;

/// Launchers kill every rank once one has failed. Where a failure follows from another rank's, this
/// pause lets that rank print the cause first, and be the one whose status the launcher takes.
pub const PAUSE_BEFORE_FAILING: Duration = Duration::from_millis(250);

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

/// Ends the process with status 1 and says why. Unlike `exit`, it may be called from an exit handler, or while
/// another thread is inside a library that has handlers of its own.
pub fn fail_now(reason: &str) -> ! {
    super::report::warn(reason);
    let_output_drain();
    // SAFETY: it takes any status.
    unsafe { libc::_exit(1) }
}

/// Calls `settle` with the low byte of the exit status, before the handlers of libraries that have
/// started by now. A forked child does not, and so leaves its parent's connections alone.
///
/// Only glibc tells a handler the status. With another C library `settle` gets 0: a rank that fails then does
/// the work of one that succeeds, and its launcher still sees the status.
pub fn at_exit<F: FnOnce(i32) + Send + 'static>(settle: F) {
    let entry: *mut c_void = Box::into_raw(Box::new((std::process::id(), settle))).cast();
    lock(&HANDLERS).push((with_status::<F>, AtomicPtr::new(entry)));
    // SAFETY: each handler takes such an entry, and is called once.
    unsafe {
        #[cfg(target_env = "gnu")]
        on_exit(with_status::<F>, entry);
        #[cfg(not(target_env = "gnu"))]
        __cxa_atexit(without_status::<F>, entry, std::ptr::null_mut());
    }
}

/// For an exit handler, whose thread may have been interrupted with a lock that `work` needs. Runs `work` on another
/// thread, and returns false if that does not end or call its argument for 5 s.
pub(crate) fn run_unless_stuck(work: impl Fn(&dyn Fn()) + Clone + Send + 'static) -> bool {
    let ((alive, signs), theirs) = (channel(), work.clone());
    let Ok(thread) = super::background::spawn("unicomm exit", move || theirs(&|| _ = alive.send(()))) else {
        work(&|| ());
        return true;
    };
    // It counts tries instead of reading the clock, which runs on while the process is stopped.
    let mut tries = 0;
    while tries < 100 {
        match signs.recv_timeout(Duration::from_millis(50)) {
            Ok(()) => tries = 0,
            Err(RecvTimeoutError::Timeout) => tries += 1,
            Err(RecvTimeoutError::Disconnected) => return thread.join().is_ok(),
        }
    }
    false
}

type Handler = (unsafe extern "C" fn(c_int, *mut c_void), AtomicPtr<c_void>);
static HANDLERS: Mutex<Vec<Handler>> = Mutex::new(Vec::new());

/// `_exit`, after the handlers of [`at_exit`] and no others.
///
/// # Safety
/// No thread has called `exit`, or does so meanwhile.
pub unsafe fn exit_at_once(status: i32) -> ! {
    let handlers = std::mem::take(&mut *lock(&HANDLERS));
    // SAFETY: the C library will not call them, so each is called once, with its entry.
    unsafe {
        handlers.into_iter().rev().for_each(|(handler, entry)| handler(status, entry.into_inner()));
        libc::_exit(status)
    }
}

unsafe extern "C" fn with_status<F: FnOnce(i32)>(status: c_int, entry: *mut c_void) {
    let entry = entry.cast::<(u32, F)>();
    // SAFETY: `at_exit` leaked it for this one call.
    unsafe {
        if (*entry).0 == std::process::id() {
            Box::from_raw(entry).1(status & 0xff);
        }
    }
}

#[cfg(any(test, not(target_env = "gnu")))]
unsafe extern "C" fn without_status<F: FnOnce(i32)>(entry: *mut c_void) {
    // SAFETY: it is the same entry.
    unsafe { with_status::<F>(0, entry) }
}

unsafe extern "C" {
    #[cfg(target_env = "gnu")]
    fn on_exit(handler: unsafe extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;

    /// The `atexit` of the C++ ABI, which passes an argument.
    #[cfg(any(test, not(target_env = "gnu")))]
    fn __cxa_atexit(
        handler: unsafe extern "C" fn(*mut c_void),
        argument: *mut c_void,
        library: *mut c_void,
    ) -> c_int;
}

#[cfg(test)]
mod tests {
    use super::*;

    /// glibc has that call too, so the way of other C libraries can be tried on it.
    #[test]
    fn a_handler_runs_where_the_c_library_gives_no_status() {
        let mut status = 0;
        // SAFETY: the child only allocates, which C libraries allow, and its handler ends it before any other runs.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let settle: fn(i32) = |status| libc::_exit(40 + status);
                let entry = Box::into_raw(Box::new((std::process::id(), settle))).cast();
                libc::alarm(60);
                __cxa_atexit(without_status::<fn(i32)>, entry, std::ptr::null_mut());
                libc::exit(3);
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!(libc::WEXITSTATUS(status), 40);
    }
}
