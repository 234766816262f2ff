//! How a thread passes the time while it polls a GPU, which wakes nobody.

use std::time::{Duration, Instant};

const YIELD_FOR: Duration = Duration::from_millis(1);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

pub(crate) struct Pause(Instant);

impl Pause {
    pub(crate) fn new() -> Self {
        Self(Instant::now())
    }

    pub(crate) fn waited(&self) -> Duration {
        self.0.elapsed()
    }

    /// Yields at first, and then sleeps for a small part of the time already waited.
    pub(crate) fn rest(&mut self) {
        match self.waited() {
            waited if waited < YIELD_FOR => std::thread::yield_now(),
            waited => std::thread::park_timeout(LONGEST_SLEEP.min(waited / 64)),
        }
    }
}
