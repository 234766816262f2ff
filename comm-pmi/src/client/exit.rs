//! Tells the launcher how a process fared that exits without finalizing.
//!
//! Dropping a session cannot know that. Finalizing there would hide a failure from hydra and Slurm,
//! whose other ranks would wait for ever, and never finalizing would make `mpirun` fail a good job.

use std::sync::Arc;

use comm_core::internal::{PAUSE_BEFORE_FAILING, at_exit};

use super::Slot;

pub(super) fn settle_at_exit(slot: Arc<Slot>) {
    at_exit(move |status| {
        // Another thread may be in a fence, and exiting must not wait for that.
        let Some(mut connected) = slot.try_lock().ok().and_then(|mut slot| slot.take()) else { return };
        if (status == 0 || connected.keeps_going) && connected.failure.is_none() {
            _ = connected.client.finalize();
        } else {
            std::thread::sleep(PAUSE_BEFORE_FAILING);
            connected.client.report_failure(status.max(1));
        }
        // The connection closes with the process, so that the launcher learns the status at the same time.
        std::mem::forget(connected);
    });
}
