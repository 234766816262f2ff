//! Ends MPI for a process that initialized it through this crate and exits without finalizing.
//!
//! Only the exit status tells whether to finalize, without which `mpirun` fails a good job, or to abort,
//! without which the other ranks may wait for ever.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use crate::runtime::Runtime;

/// Where this failure follows from another rank's, the pause lets that rank print the cause first.
const PAUSE_BEFORE_FAILING: Duration = Duration::from_millis(250);

/// The process that has to settle, so that a forked child does not. It guards no other memory.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// Call it after `MPI_Init`, so that the handler runs before those of the library.
pub(crate) fn settle_at_exit() {
    OWNER.store(std::process::id(), Ordering::Relaxed);
    // SAFETY: the handler has the type that the C library calls, and ignores its argument.
    unsafe { register(settle, std::ptr::null_mut()) };
}

/// `MPI_Abort` may itself call `exit`.
pub(crate) fn disarm() {
    OWNER.store(0, Ordering::Relaxed);
}

extern "C" fn settle(status: c_int, _: *mut c_void) {
    let is_owner = OWNER.load(Ordering::Relaxed) == std::process::id();
    let Some(runtime) = Runtime::get().filter(|_| is_owner) else { return };
    if status & 0xff == 0 || runtime.world_size == 1 {
        _ = runtime.finalize();
    } else if !runtime.api.progress().1 {
        std::thread::sleep(PAUSE_BEFORE_FAILING);
        runtime.abort(status & 0xff);
    }
}

type Handler = extern "C" fn(c_int, *mut c_void);

#[cfg(target_env = "gnu")]
unsafe extern "C" {
    #[link_name = "on_exit"]
    fn register(handler: Handler, argument: *mut c_void) -> c_int;
}

/// Other C libraries do not tell a handler the status, so there a rank has to finalize.
#[cfg(not(target_env = "gnu"))]
unsafe fn register(_: Handler, _: *mut c_void) {}
