//! How long to wait for a launcher, and what to say when that runs out.

use std::time::{Duration, Instant};

use comm_core::internal::{Settings, warn};
use comm_core::{Error, Result};

use super::Identity;

/// How long a process that is about to exit waits for its launcher to take note.
const PARTING: Duration = Duration::from_secs(2);

/// The terms of a wait.
#[derive(Clone)]
pub(crate) struct Patience {
    awaited: String,
    limit: Option<Duration>,
    warn_after: Option<Duration>,
    advice: &'static str,
}

/// A wait that has begun.
pub(crate) struct Wait<'a> {
    patience: &'a Patience,
    start: Instant,
    warn_after: Option<Duration>,
}

impl Patience {
    /// For a request that `server` answers without the other ranks.
    pub(super) fn for_reply(settings: &Settings, server: &str) -> Self {
        Self {
            awaited: format!("an answer from {server}"),
            limit: Some(settings.startup_limit()),
            warn_after: settings.warn_after,
            advice: "it has hung, or its variables are left over from another job; if it is only slow, \
                     raise UNICOMM_STARTUP_TIMEOUT and any UNICOMM_TIMEOUT",
        }
    }

    /// A rank that never joins would hold the first fence for ever. At later ones it is only slow.
    pub(super) fn for_fence(settings: &Settings, identity: &Identity, all_arrived: bool) -> Self {
        let Identity { rank, size, .. } = identity;
        let (event, limit, advice) = if all_arrived {
            (
                "reach a fence",
                settings.timeout,
                "every rank must call it; if one is only slow, raise UNICOMM_TIMEOUT",
            )
        } else {
            (
                "join the job",
                Some(settings.startup_limit()),
                "the launcher does not say which are missing; every rank must run this program, and if \
                 one is only slow, raise UNICOMM_STARTUP_TIMEOUT and any UNICOMM_TIMEOUT",
            )
        };
        let awaited = format!("all {size} ranks to {event} (this is rank {rank})");
        // The ranks cannot agree on who reports before they have met. Two do, in case one is the missing rank.
        Self { awaited, limit, warn_after: settings.warn_after.filter(|_| *rank < 2), advice }
    }

    /// For the last request of a failing process, whose outcome nobody reads.
    pub(super) fn for_parting() -> Self {
        Self { awaited: "the launcher".to_owned(), limit: Some(PARTING), warn_after: None, advice: "" }
    }

    pub(super) fn begin(&self) -> Wait<'_> {
        Wait { patience: self, start: Instant::now(), warn_after: self.warn_after }
    }
}

impl Wait<'_> {
    /// How long to block before asking again. Reports a long wait once, and fails at the limit.
    pub(super) fn next(&mut self) -> Result<Duration> {
        let Patience { awaited, limit, advice, .. } = self.patience;
        let waited = self.start.elapsed();
        if limit.is_some_and(|limit| waited >= limit) {
            let detail = format!("gave up after {waited:.1?} of waiting for {awaited}: {advice}");
            return Err(Error::timeout(waited, Vec::new(), detail));
        }
        if self.warn_after.take_if(|after| waited >= *after).is_some() {
            warn(format!("still waiting after {waited:.1?} for {awaited}"));
        }
        let events = [*limit, self.warn_after].into_iter().flatten();
        Ok(events.map(|at| at - waited).fold(Duration::from_secs(3600), Duration::min))
    }
}
