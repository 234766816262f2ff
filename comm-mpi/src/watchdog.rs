//! Bounds `MPI_Init`, which waits in silence for a rank that ended before it got there. hydra ignores such a rank.

use std::io::Write;
use std::sync::mpsc::{self, RecvTimeoutError};

use comm_core::internal::{Settings, let_output_drain, spawn};

/// Runs `initialize`, and reports a long wait. It cannot be cancelled, so at the limit this ends the process,
/// which every launcher notices.
pub(crate) fn bounded<R>(settings: &Settings, initialize: impl FnOnce() -> R) -> R {
    let limit = settings.startup_timeout;
    let warn_after = settings.warn_after.filter(|&after| after < limit);
    let (running, ended) = mpsc::channel::<()>();
    let watchdog = spawn("unicomm mpi init", move || {
        let outlasts = |time| ended.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
        let report = |text: String| _ = std::io::stderr().write_all(format!("unicomm: {text}\n").as_bytes());
        if let Some(after) = warn_after.filter(|&after| outlasts(after)) {
            report(format!("MPI_Init is still waiting after {after:.1?} for all ranks to join the job"));
        }
        if outlasts(limit - warn_after.unwrap_or_default()) {
            report(format!(
                "MPI_Init has waited {limit:.1?}, so the job is aborted; look for a rank that failed before it, or \
                 raise UNICOMM_STARTUP_TIMEOUT"
            ));
            let_output_drain();
            // SAFETY: this has no preconditions. `exit` would run the library's handlers under `MPI_Init`.
            unsafe { libc::_exit(1) }
        }
    });
    let result = initialize();
    drop(running);
    _ = watchdog.map(|thread| thread.join());
    result
}
