//! What happens to MPI when a process exits without finalizing.
//!
//! If this crate initialized MPI, only the exit status tells whether to finalize, without which `mpirun`
//! fails a good job, or to abort, without which the other ranks may wait for ever.

use std::sync::atomic::{AtomicBool, Ordering};

use comm_core::internal::{PAUSE_BEFORE_FAILING, announce_exit, at_exit};

use crate::link;
use crate::runtime::Runtime;

/// It guards no other memory.
static IS_ABORTING: AtomicBool = AtomicBool::new(false);

/// Call it after `MPI_Init`, so that the handler runs before those of the library.
pub(crate) fn settle_at_exit(is_ours: bool) {
    at_exit(move |status| {
        // The library is about to be torn down under any progress thread.
        link::halt_all();
        let Some(runtime) = Runtime::get().filter(|_| !IS_ABORTING.load(Ordering::Relaxed)) else { return };
        if is_ours {
            announce_exit();
            if status == 0 || runtime.world_size == 1 {
                _ = runtime.finalize();
            } else if !runtime.api.progress().1 {
                std::thread::sleep(PAUSE_BEFORE_FAILING);
                runtime.abort(status);
            }
        }
        // MPI may still be running: it is the program's, or another thread is in a call.
        if status == 0 {
            link::part_all();
        }
    });
}

/// `MPI_Abort` may itself call `exit`.
pub(crate) fn disarm() {
    IS_ABORTING.store(true, Ordering::Relaxed);
}
