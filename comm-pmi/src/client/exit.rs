//! Tells the launcher how a process fared that exits without finalizing.
//!
//! Dropping a session cannot know that. Finalizing there would hide a failure from hydra and Slurm,
//! whose other ranks would wait for ever, and never finalizing would make `mpirun` fail a good job.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::time::Duration;

use super::Slot;

/// Launchers kill every rank once one has failed. Where this failure follows from another rank's, the
/// pause lets that rank print the cause first, and be the one whose status the launcher takes.
const PAUSE_BEFORE_FAILING: Duration = Duration::from_millis(250);

struct Owner {
    /// A forked child runs the handler too, and must leave its parent's connection alone.
    process: u32,
    slot: Arc<Slot>,
}

pub(super) fn settle_at_exit(slot: Arc<Slot>) {
    let owner = Box::into_raw(Box::new(Owner { process: std::process::id(), slot }));
    // SAFETY: `settle` takes an `Owner`, and this one is never freed. If there is no room for the
    // handler, the launcher sees a rank that left without finalizing, which is what happened.
    unsafe { register(settle, owner.cast()) };
}

unsafe extern "C" fn settle(status: c_int, owner: *mut c_void) {
    // SAFETY: `settle_at_exit` leaked it for this call.
    let owner = unsafe { &*owner.cast::<Owner>() };
    if owner.process != std::process::id() {
        return;
    }
    // Another thread may be in a fence, and exiting must not wait for that.
    let Some(mut connected) = owner.slot.try_lock().ok().and_then(|mut slot| slot.take()) else { return };
    if status & 0xff == 0 && connected.failure.is_none() {
        _ = connected.client.finalize();
    } else {
        std::thread::sleep(PAUSE_BEFORE_FAILING);
        connected.client.report_failure(if status & 0xff == 0 { 1 } else { status });
    }
    // The connection closes with the process, so that the launcher learns the status at the same time.
    std::mem::forget(connected);
}

type Handler = unsafe extern "C" fn(c_int, *mut c_void);

#[cfg(target_env = "gnu")]
unsafe extern "C" {
    #[link_name = "on_exit"]
    fn register(handler: Handler, argument: *mut c_void) -> c_int;
}

/// Other C libraries do not tell a handler the status, so there a rank has to finalize.
#[cfg(not(target_env = "gnu"))]
unsafe fn register(_: Handler, _: *mut c_void) {}
