//! The thread that notices lost ranks and long waits, and ends every wait on the GPU after a failure.
//!
//! It never calls the driver, where the program can block it. All that it does to a stream is a store to pinned memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use comm_core::Result;
use comm_core::internal::{LongWait, OuterCall};

use super::launcher::BusySince;
use super::service::Stop;
use super::stragglers::{Finding, Stragglers};
use super::stream_state::StreamStates;
use super::waits::{Awaited, Wait};
use super::{Health, PerDevice};
use crate::tracker::lock;

const LOOK_EVERY: Duration = Duration::from_millis(10);
/// How long a wait may go on after a rank has left in good order, before that rank is blamed.
pub(crate) const STANDSTILL: Duration = Duration::from_millis(500);

pub(super) struct Watcher {
    pub(super) health: Arc<Health>,
    pub(super) per_device: Arc<PerDevice>,
    pub(super) states: Arc<StreamStates>,
    pub(super) launcher: Arc<BusySince>,
}

/// The wait that is being followed, and its length at the last look.
type Followed<'a> = Option<(Wait, Duration, LongWait<'a>)>;

impl Watcher {
    pub(super) fn run(self, stragglers: Stragglers, stop: &Stop) {
        if let Err(error) = self.watch(stragglers, stop) {
            self.health.fail(error);
            let _nothing_is_being_sent = lock(&self.health.sending);
            self.states.used().iter().for_each(|state| state.release());
        }
    }

    fn watch(&self, mut stragglers: Stragglers, stop: &Stop) -> Result<()> {
        let (began, mut left_at, mut followed, mut collectives) = (Instant::now(), None, None, 0);
        while !stop.load(Relaxed) {
            if self.health.survey()? {
                left_at.get_or_insert_with(Instant::now);
            }
            if self.launcher.is_stalled() {
                self.per_device.note_stall();
            }
            let (states, is_stalled) = (self.states.used(), self.per_device.is_stalled());
            self.health.give_orders(began.elapsed(), is_stalled);
            states.iter().filter(|_| is_stalled).for_each(|state| state.wake());

            let finding = stragglers.look(&self.health, &states);
            if let Some(Finding {
                wait: Wait { operation, on: Awaited::Named | Awaited::Host, .. },
                waited,
                is_fresh: true,
                ..
            }) = finding
                && left_at.is_some_and(|then| then.elapsed().min(waited) >= STANDSTILL)
            {
                self.health.require_everyone(operation)?;
            }
            let before = std::mem::replace(&mut collectives, self.health.host_collectives.load(Relaxed));
            self.follow(finding, collectives % 2 == 1 || collectives != before, &mut followed)?;
            drop(states);
            std::thread::park_timeout(LOOK_EVERY);
        }
        self.health.check()
    }

    /// Has the longest wait reported, or times it out. It has lasted at least as long as the host's for its stream.
    fn follow<'a>(
        &'a self,
        finding: Option<Finding>,
        is_host_in_collective: bool,
        followed: &mut Followed<'a>,
    ) -> Result<()> {
        let of_host = self.health.take_host_wait();
        let (wait, waited, missing) = match finding {
            Some(Finding { wait, waited, missing, .. }) => (wait, waited.max(of_host), missing),
            None => (Wait::UNKNOWN, of_host, Vec::new()),
        };
        let is_lone_computation = wait == Wait::UNKNOWN && self.health.size() == 1;
        let is_late = self.health.settings().timeout.is_some_and(|limit| waited >= limit);
        // That collective reports and times out by itself, and knows who is missing.
        let is_left_to_the_host = wait.on == Awaited::Host && is_host_in_collective;
        if waited < LOOK_EVERY || is_left_to_the_host || is_lone_computation && !is_late {
            *followed = None;
            return Ok(());
        }
        followed.take_if(|(other, before, _)| *other != wait || waited < *before / 2);
        let (_, before, long_wait) =
            followed.get_or_insert_with(|| (wait, waited, self.health.watch.long_wait(wait.operation)));
        *before = waited;
        let _call = OuterCall::new(wait.site);
        long_wait.watch(waited, missing)
    }
}
