//! Bounds the steps of start-up, in which MPI waits in silence for a rank that has ended or never comes.

use std::sync::mpsc::{self, RecvTimeoutError};

use comm_core::internal::{Settings, fail_now, spawn, warn};

/// What the steps after `MPI_Init` are called in messages.
pub(crate) const STARTING: &str = "start-up through MPI";

/// Runs `step`, and reports a long wait. MPI's collectives cannot be cancelled, so at the limit this ends the
/// process, which every launcher notices.
pub(crate) fn bounded<R>(name: &'static str, settings: &Settings, step: impl FnOnce() -> R) -> R {
    let limit = settings.startup_timeout;
    let warn_after = settings.warn_after.filter(|&after| after < limit);
    let (running, ended) = mpsc::channel::<()>();
    let watchdog = spawn("unicomm mpi init", move || {
        let outlasts = |time| ended.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
        if let Some(after) = warn_after.filter(|&after| outlasts(after)) {
            warn(format_args!("{name} is still waiting after {after:.1?} for all ranks to join the job"));
        }
        if outlasts(limit - warn_after.unwrap_or_default()) {
            fail_now(&format!(
                "{name} has waited {limit:.1?}, so the job is aborted; look for a rank that failed before it, or \
                 raise UNICOMM_STARTUP_TIMEOUT"
            ));
        }
    });
    let result = step();
    drop(running);
    _ = watchdog.map(|thread| thread.join());
    result
}
