//! The only thread of a team that calls the driver, where the program can block it at any time.
//!
//! It launches the kernel that serves other ranks' requests, and reads the flags that sleeping streams wait for.
//! Nothing depends on it: if it stalls, the watcher has the waiting kernels do both.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use comm_core::{Cmp, Result};

use super::service::Stop;
use super::stream_state::{Condition, Marked, StreamStates};
use super::{Health, Kernels, PerDevice};
use crate::Stream;
use crate::heap::Directory;
use crate::kernels::Kernel;
use crate::local::Allocation;
use crate::pause::Pause;
use crate::tracker::lock;

/// How long the thread's work may take before it counts as stalled. It is many time slices of a shared GPU.
const STALL: Duration = Duration::from_millis(50);

/// When the thread began the work that it is waiting for.
#[derive(Debug, Default)]
pub(super) struct BusySince(Mutex<Option<Instant>>);

impl BusySince {
    pub(super) fn is_stalled(&self) -> bool {
        lock(&self.0).is_some_and(|then| then.elapsed() >= STALL)
    }
}

pub(super) struct Launcher {
    pub(super) health: Arc<Health>,
    pub(super) per_device: Arc<PerDevice>,
    pub(super) states: Arc<StreamStates>,
    pub(super) kernels: Arc<Kernels>,
    pub(super) directory: Arc<Directory>,
    pub(super) busy_since: Arc<BusySince>,
    pub(super) stream: Stream,
    /// The ranks of this one's clique, and a pinned word for each, into which it reads flags.
    pub(super) members: Vec<usize>,
    pub(super) words: Allocation,
}

impl Launcher {
    pub(super) fn run(self, stop: &Stop) {
        if let Err(error) = self.work(stop) {
            self.health.fail(error);
        }
        *lock(&self.busy_since.0) = None;
        while !stop.load(Relaxed) {
            std::thread::park();
        }
        // The team's memory is freed once the device is idle, so no request that names it may be left by then.
        if self.per_device.requests.is_pending() {
            _ = self.serve();
        }
    }

    fn work(&self, stop: &Stop) -> Result<()> {
        let (mut pause, mut sleeping) = (Pause::new(), None);
        while !stop.load(Relaxed) {
            if self.per_device.requests.is_pending() {
                self.complete(stop, || self.serve())?;
                pause = Pause::new();
            }
            let states = self.states.used();
            for state in &states {
                let Some((Marked { number, wait, .. }, until)) = state.awaited_flag() else { continue };
                let missing = self.missing(until, stop)?;
                if missing.is_empty() {
                    state.open_flag_gate(number);
                    pause = Pause::new();
                } else if let Condition::Arrivals(_) = until {
                    // A team has only one such wait at a time.
                    let this = (Arc::as_ptr(state), number);
                    sleeping.take_if(|(other, _)| *other != this);
                    let (_, since) = sleeping.get_or_insert((this, Instant::now()));
                    self.health.note_long_wait(wait.number(), since.elapsed(), missing);
                }
            }
            if states.iter().any(|state| state.has_closed_flag_gate()) {
                pause.rest();
            } else if !self.per_device.requests.is_pending() && !stop.load(Relaxed) {
                // A pause above may have taken the wake-up, so every reason for one has just been looked at.
                drop(states);
                std::thread::park();
                pause = Pause::new();
            }
        }
        Ok(())
    }

    fn serve(&self) -> Result<()> {
        // SAFETY: the ring is this device's, and each request in it names memory that outlasts the stream's work.
        unsafe { self.kernels.run(Kernel::Serve, 0, &self.kernels.team.requests, &self.stream) }
    }

    /// The ranks that keep a condition from holding. This rank stands for any.
    fn missing(&self, until: Condition, stop: &Stop) -> Result<Vec<usize>> {
        let me = self.kernels.team.rank as usize;
        let (flags, count) = match until {
            Condition::Flag { flag, .. } => (flag, 1),
            Condition::Arrivals(row) => (row, self.members.len()),
        };
        // The wait may have been ended in another way by now, and its flags dropped.
        let Some((_segment, flags)) = self.directory.hold(me, flags, 8 * count) else {
            return Ok(Vec::new());
        };
        // SAFETY: the flags' segment is held, and the words are pinned.
        self.complete(stop, || unsafe {
            self.stream.copy_raw(self.words.start(), flags.start, flags.bytes)
        })?;
        // Pairs with the end of the copy, which the idle stream has shown.
        let found = |index| self.words.word(index).load(Acquire);
        let Condition::Flag { cmp, value, .. } = until else {
            let own = found(self.members.partition_point(|&rank| rank < me));
            return Ok((0..count)
                .filter(|&index| found(index) < own)
                .map(|index| self.members[index])
                .collect());
        };
        let holds = match cmp {
            Cmp::Eq => found(0) == value,
            Cmp::Ne => found(0) != value,
            Cmp::Lt => found(0) < value,
            Cmp::Le => found(0) <= value,
            Cmp::Gt => found(0) > value,
            _ => found(0) >= value,
        };
        Ok(Vec::from_iter((!holds).then_some(me)))
    }

    /// Queues some work, and waits for it.
    fn complete(&self, stop: &Stop, queue: impl FnOnce() -> Result<()>) -> Result<()> {
        *lock(&self.busy_since.0) = Some(Instant::now());
        queue()?;
        let mut pause = Pause::new();
        while !stop.load(Relaxed) && !self.stream.is_done()? {
            pause.rest();
        }
        *lock(&self.busy_since.0) = None;
        Ok(())
    }
}
