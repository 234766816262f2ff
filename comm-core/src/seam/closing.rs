//! How long the end of a link may wait for peers.

use std::time::Duration;

use crate::base::error::list_ranks;
use crate::base::report::warn;
use crate::base::settings::Settings;
use crate::{Error, Result};

/// A peer that is only stopped is no error, so this wait is like any other: it is reported when it is long,
/// and only `UNICOMM_TIMEOUT` ends it. A peer that is dead or cut off is for the link to notice.
#[derive(Clone, Copy, Debug)]
pub struct Closing {
    /// What is waiting, for messages.
    call: &'static str,
    limit: Option<Duration>,
    warn_after: Option<Duration>,
}

impl Closing {
    /// With the limits of these settings.
    pub fn new(settings: &Settings) -> Self {
        Self { call: "finalize", limit: settings.timeout, warn_after: settings.warn_after }
    }

    /// The same for a process that exits without finalizing.
    pub(crate) fn at_exit(settings: &Settings) -> Self {
        Self { call: "a rank that is exiting", ..Self::new(settings) }
    }

    /// Reports the wait once, and fails at its limit. `missing` is empty if the link cannot tell who is.
    pub fn check(&mut self, waited: Duration, missing: &[usize]) -> Result<()> {
        let call = self.call;
        let describe = || {
            let whom = if missing.is_empty() { "the other ranks".into() } else { list_ranks(missing) };
            format!("{call} has waited {waited:.1?} for {whom} to take the last data from the link")
        };
        if self.limit.is_some_and(|limit| waited >= limit) {
            let detail = describe() + ", longer than UNICOMM_TIMEOUT allows";
            return Err(Error::timeout(waited, missing.into(), detail));
        }
        if self.warn_after.take_if(|after| waited >= *after).is_some() {
            warn(format_args!("{}; set UNICOMM_TIMEOUT to make that an error", describe()));
        }
        Ok(())
    }
}
