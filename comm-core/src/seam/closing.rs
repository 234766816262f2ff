//! How long the end of a link may wait for peers.

use std::io::Write;
use std::time::Duration;

use crate::base::error::list_ranks;
use crate::base::settings::Settings;
use crate::{Error, Result};

/// A peer that is only stopped is no error, so this wait is like any other: it is reported when it is long,
/// and only `UNICOMM_TIMEOUT` ends it. A peer that is dead or cut off is for the link to notice.
#[derive(Clone, Copy, Debug)]
pub struct Closing {
    limit: Option<Duration>,
    warn_after: Option<Duration>,
}

impl Closing {
    /// With the limits of these settings.
    pub fn new(settings: &Settings) -> Self {
        Self { limit: settings.timeout, warn_after: settings.warn_after }
    }

    /// Reports the wait once, and fails at its limit. `missing` is empty if the link cannot tell who is.
    pub fn check(&mut self, waited: Duration, missing: &[usize]) -> Result<()> {
        let describe = || {
            let whom = if missing.is_empty() { "the other ranks".into() } else { list_ranks(missing) };
            format!("finalize has waited {waited:.1?} for {whom} to take the last data from the link")
        };
        if self.limit.is_some_and(|limit| waited >= limit) {
            return Err(Error::timeout(
                waited,
                missing.into(),
                describe() + ", longer than UNICOMM_TIMEOUT allows",
            ));
        }
        if self.warn_after.take_if(|after| waited >= *after).is_some() {
            let report = format!("unicomm: {}; set UNICOMM_TIMEOUT to make that an error\n", describe());
            let _ = std::io::stderr().write_all(report.as_bytes());
        }
        Ok(())
    }
}
