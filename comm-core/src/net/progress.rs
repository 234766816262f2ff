//! The thread that polls the link while the program computes or sleeps.
//!
//! While the program polls for itself, this thread must not sleep on the link's descriptor, or every
//! frame would wake it. It stands by on a timer instead, and takes over after a stretch with no poll. A single poll
//! between long stretches does not make it stand by.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};

use super::gather::Timer;
use super::{LockedLink, Network, exiting};
use crate::base::background;
use crate::base::system::lock;
use crate::seam::closing::Closing;
use crate::{Error, Result};

/// The stand-by timer. Each tick takes the core from the program, and a get can wait for one. So it is shorter if the
/// rank has symmetric memory, and shortest if that has lately been asked for while the program computed.
/// Even then it is not needed while the program's own polls serve requests, since those keep the [`Timer`] set.
const STAND_BY: [Duration; 2] = [Duration::from_millis(4), Duration::from_millis(1)];
const SHORT_STAND_BY: Duration = Duration::from_micros(200);
const IN_DEMAND_FOR: Duration = Duration::from_millis(200);

const LONGEST_SLEEP: Duration = Duration::from_millis(100);

pub(super) struct Shared {
    pub(super) locked: Mutex<LockedLink>,
    /// Whether the program has polled since the thread last looked. No data hangs on it.
    pub(super) is_attended: AtomicBool,
    /// Whether the program is in a wait, and how many threads wait for the lock. These are hints too.
    is_waiting: AtomicBool,
    pub(super) contenders: AtomicUsize,
    pub(super) eventful_polls: Arc<AtomicU64>,
    must_stop: AtomicBool,
    is_standing_by: AtomicBool,
    /// Ends the thread's sleep.
    alarm: OwnedFd,
    pub(super) timer: Arc<Timer>,
    link: Option<OwnedFd>,
}

impl Shared {
    pub(super) fn new(locked: LockedLink) -> Result<Self> {
        let failed = |cause| Error::system("get descriptors for the progress thread", cause);
        let link = locked.link.as_ref().and_then(|link| link.descriptor());
        Ok(Self {
            link: link.map(|descriptor| descriptor.try_clone_to_owned()).transpose().map_err(failed)?,
            alarm: rustix::event::eventfd(0, EventfdFlags::CLOEXEC).map_err(|cause| failed(cause.into()))?,
            timer: Timer::new().map_err(|cause| failed(cause.into()))?.into(),
            is_standing_by: AtomicBool::new(false),
            eventful_polls: locked.state.eventful_polls.clone(),
            locked: Mutex::new(locked),
            is_waiting: AtomicBool::new(false),
            contenders: AtomicUsize::new(0),
            is_attended: AtomicBool::new(false),
            must_stop: AtomicBool::new(false),
        })
    }

    /// The lock, unless some thread holds it.
    #[inline]
    pub(super) fn try_lock(&self) -> Option<MutexGuard<'_, LockedLink>> {
        match self.locked.try_lock() {
            Ok(locked) => Some(locked),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Threads that poll leave the lock alone meanwhile. They would take it back before this one had woken.
    #[cold]
    pub(super) fn wait_for_lock(&self) -> MutexGuard<'_, LockedLink> {
        self.contenders.fetch_add(1, Relaxed);
        let locked = lock(&self.locked);
        self.contenders.fetch_sub(1, Relaxed);
        locked
    }

    fn serve(&self) {
        background::run_promptly();
        let node = lock(&self.locked).state.node.clone();
        // When this thread last found that the program had polled, and when it last served a request while that computed.
        let (mut attended_at, mut served_at) = (None::<Instant>, None::<Instant>);
        let (mut stands_by, mut has_windows) = (false, false);
        while !self.must_stop.load(Relaxed) {
            node.sweep();
            // This store and swap pair with those of `hand_over`: either no stand-by begins, or that ends it.
            self.is_standing_by.store(true, SeqCst);
            let (is_attended, is_waiting) =
                (self.is_attended.swap(false, SeqCst), self.is_waiting.load(Relaxed));
            let is_within = |then: Option<Instant>, span| then.is_some_and(|then| then.elapsed() < span);
            stands_by = is_attended && (stands_by || is_waiting || is_within(attended_at, SHORT_STAND_BY));
            attended_at = is_attended.then(Instant::now).or(attended_at);
            if !stands_by {
                self.is_standing_by.store(false, Relaxed);
            }

            // A wait can take its messages straight into their buffers, so those are left to it.
            let locked = if stands_by { self.try_lock() } else { Some(self.wait_for_lock()) };
            let (mut moved, mut limit) = (false, Duration::ZERO);
            if let Some(mut locked) = locked {
                // Whoever takes the lock after stopping this thread may count on its being out of the link.
                if self.must_stop.load(Relaxed) {
                    return;
                }
                locked.obey_abort();
                locked.poll_lifelines();
                let served = locked.state.served;
                has_windows = !locked.state.windows.is_empty();
                moved = (!stands_by || has_windows && !is_waiting) && locked.poll_link(None);
                if locked.state.served != served && !stands_by && !is_waiting {
                    served_at = Some(Instant::now());
                }
                let locked = &mut *locked;
                let Some(link) = &mut locked.link else { return };
                if !moved && !stands_by {
                    limit = link.rest().min(locked.state.turns.longest_sleep());
                }
            }
            if stands_by {
                let (is_in_demand, usual) =
                    (is_within(served_at, IN_DEMAND_FOR), STAND_BY[usize::from(has_windows)]);
                self.timer.follows_requests.store(is_in_demand, Relaxed);
                self.sleep(
                    None,
                    if is_in_demand && !self.timer.is_set.load(Relaxed) { SHORT_STAND_BY } else { usual },
                );
            } else if !limit.is_zero() {
                self.sleep(self.link.as_ref(), limit.min(LONGEST_SLEEP));
            } else if self.timer.has_batches() {
                self.sleep(None, limit);
            } else if !moved {
                thread::yield_now();
            }
        }
    }

    pub(super) fn stop_serving(&self) {
        self.must_stop.store(true, Relaxed);
        self.wake();
    }

    pub(super) fn wake(&self) {
        let _ = rustix::io::write(&self.alarm, &1u64.to_ne_bytes());
    }

    /// Sleeps until `link` has work, and sends the batches if their time has come.
    fn sleep(&self, link: Option<&OwnedFd>, limit: Duration) {
        let descriptors = [&self.alarm, &self.timer.descriptor, link.unwrap_or(&self.alarm)];
        let mut watched = descriptors.map(|descriptor| PollFd::new(descriptor, PollFlags::IN));
        // Waking early, for any reason, is harmless.
        let _ = rustix::event::poll(&mut watched, Timespec::try_from(limit).ok().as_ref());
        if !watched[0].revents().is_empty() {
            let _ = rustix::io::read(&self.alarm, &mut [0; 8]);
        }
        if !watched[1].revents().is_empty() {
            let mut locked = self.wait_for_lock();
            if !self.must_stop.load(Relaxed) {
                locked.send_overdue_batches();
            }
        }
    }
}

impl Network {
    /// Starts the progress thread. Until the world has a channel, nothing may be taken from the link.
    pub(crate) fn start_serving(&self, closing: Closing) -> Result<()> {
        let shared = self.shared.clone();
        *lock(&self.thread) = Some(background::spawn("unicomm link", move || shared.serve())?);
        self.lock().state.turns.thread = Arc::downgrade(&self.shared);
        self.lock().state.gathering.timer = Some(self.shared.timer.clone());
        exiting::deliver_at_exit(&self.shared, closing);
        Ok(())
    }

    /// Tells the progress thread that a wait begins or ends.
    #[inline]
    pub(crate) fn set_waiting(&self, is_waiting: bool) {
        self.shared.is_waiting.store(is_waiting, Relaxed);
    }

    /// Tells the progress thread that this one has stopped polling, which ends its stand-by.
    pub(crate) fn hand_over(&self) {
        self.shared.is_attended.store(false, SeqCst);
        if self.shared.is_standing_by.swap(false, SeqCst) {
            self.shared.wake();
        }
    }

    pub(super) fn join_thread(&self) {
        let Some(handle) = lock(&self.thread).take() else { return };
        self.shared.stop_serving();
        let _ = handle.join();
    }
}

impl LockedLink {
    /// How many requests for its memory this rank has served.
    pub(crate) fn served(&self) -> u64 {
        self.state.served
    }
}
