//! The thread that notices lost ranks and timeouts, and then ends every wait on the GPU.
//!
//! It is a thread of its own because the program may be blocked in the vendor's library.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use comm_core::{Error, Result};

use super::Health;
use super::health::{DRAIN_LIMIT, WORK};
use super::lane::{BEYOND, Lane, Wait};
use super::roll::Roll;
use super::service::Stop;
use crate::Stream;
use crate::driver::Address;
use crate::local::{Allocation, Span};
use crate::tracker::lock;

const LOOK_EVERY: Duration = Duration::from_millis(10);
const RELEASE_EVERY: Duration = Duration::from_micros(200);
/// How long a wait may go on after a rank has left in good order, before that rank is blamed.
pub(crate) const STANDSTILL: Duration = Duration::from_millis(500);
/// How long a staged collective has to report its own timeout, since it begins a little after the stream's wait.
pub(super) const HOSTS_TURN: Duration = Duration::from_secs(1);

pub(super) struct Watcher {
    pub(super) health: Arc<Health>,
    pub(super) lanes: Arc<Mutex<Vec<Arc<Lane>>>>,
    /// Its own, so that nothing else holds it up.
    pub(super) stream: Stream,
    /// A pinned word, into which it reads flags.
    pub(super) word: Allocation,
    /// The flags on which streams wait for a meeting of the ranks.
    pub(super) arrivals: Span,
    pub(super) roll: Roll,
}

impl Watcher {
    pub(super) fn run(self, stop: &Stop) {
        let (mut since, mut left_at) = (HashMap::new(), None);
        while let Ok(has_anyone_left) = self.health.survey() {
            if stop.load(Relaxed) {
                return;
            }
            if has_anyone_left && left_at.get_or_insert_with(Instant::now).elapsed() >= STANDSTILL {
                // Only a kernel that really spins reports a fault for this.
                self.health.abort_spins();
            }
            let (lanes, overdue) = (lock(&self.lanes).clone(), self.health.overdue());
            since = (lanes.iter())
                .filter_map(|lane| {
                    let (number, wait) = lane.present_wait()?;
                    let key = (Arc::as_ptr(lane), number);
                    let began = since.get(&key).copied().unwrap_or_else(Instant::now);
                    self.time(wait, began.elapsed().max(overdue.unwrap_or_default()));
                    self.judge(wait, began.elapsed(), left_at);
                    Some((key, began))
                })
                .collect();
            if let Some(waited) = overdue.filter(|_| since.is_empty()) {
                self.health.time_out(WORK, waited, self.roll.missing(None, &self.stream));
            }
            std::thread::park_timeout(LOOK_EVERY);
        }
        self.drain(stop);
    }

    fn time(&self, wait: Wait, waited: Duration) {
        let grace = if self.roll.is_left_to_the_host(wait.on) { HOSTS_TURN } else { Duration::ZERO };
        let is_late =
            self.health.settings().timeout.is_some_and(|limit| waited.saturating_sub(grace) >= limit);
        if is_late && !self.health.has_failed() {
            self.health.time_out(wait.operation, waited, self.roll.missing(Some(wait.on), &self.stream));
        }
    }

    fn judge(&self, wait: Wait, waited: Duration, left_at: Option<Instant>) {
        let Some((flag, _)) = wait.release.filter(|_| waited >= STANDSTILL) else { return };
        if left_at.is_some_and(|then| then.elapsed() >= STANDSTILL) {
            _ = self.health.require_everyone(wait.operation);
        }
        // The stream compares with a sign, and would never pass.
        if self.peek(flag).is_ok_and(|value| value >= 1 << 63) {
            let detail = "wait_until found a flag of 2^63 or more; where ranks share a GPU, flags must stay below that";
            self.health.fail(Error::unusable(detail));
        }
    }

    /// A recent value of some flag that was passed to this, which is enough to find one that is too large.
    fn peek(&self, flag: Address) -> Result<u64> {
        let value = self.word.word(0).load(Relaxed);
        if self.stream.activity().is_idle() {
            // SAFETY: the flag is in the heap, which outlives this thread, and the word is pinned.
            unsafe { self.stream.copy_raw(self.word.start(), flag, 8) }?;
        }
        Ok(value)
    }

    /// Ends each wait of the failed team as its stream comes to it.
    fn drain(&self, stop: &Stop) {
        let mut stopped_at = None;
        loop {
            let lanes = lock(&self.lanes).clone();
            let is_late = stopped_at.is_some_and(|then: Instant| then.elapsed() >= DRAIN_LIMIT / 2);
            if is_late || self.health.sending.try_lock().is_ok() {
                lanes.iter().for_each(|lane| lane.finish_step(BEYOND as usize));
            }
            let is_busy = lanes.iter().any(|lane| lane.is_busy());
            if stop.load(Relaxed)
                && (!is_busy || stopped_at.get_or_insert_with(Instant::now).elapsed() >= DRAIN_LIMIT)
            {
                return;
            }
            if is_busy && self.stream.activity().is_idle() {
                // A device that refuses this has failed, and runs nothing more.
                _ = self.release(&lanes);
            }
            std::thread::park_timeout(if is_busy { RELEASE_EVERY } else { LOOK_EVERY });
        }
    }

    /// Peers may still write these flags, so this is repeated until the streams are dry.
    fn release(&self, lanes: &[Arc<Lane>]) -> Result<()> {
        let driver = self.stream.device().enter()?;
        let arrivals = (self.arrivals.start..self.arrivals.end()).step_by(8).map(|flag| (flag, BEYOND));
        let flags = lanes.iter().filter_map(|lane| lane.present_wait()?.1.release);
        // SAFETY: the flags are in the heap, which outlives this thread.
        arrivals
            .chain(flags)
            .try_for_each(|(flag, value)| unsafe { driver.write_value(flag, value, self.stream.raw()) })
    }
}
