//! The only thread of a team that calls the driver, where the program can block it at any time.
//!
//! It launches the kernel that serves other ranks' requests, and reads the flags that sleeping streams wait for.
//! Nothing depends on it: if it stalls, the watcher has the waiting kernels do both.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use comm_core::{Cmp, Result};

use super::service::Stop;
use super::stream_state::{Condition, StreamStates};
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
    /// A pinned word, into which it reads flags.
    pub(super) word: Allocation,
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
        let mut pause = Pause::new();
        while !stop.load(Relaxed) {
            if self.per_device.requests.is_pending() {
                self.complete(stop, || self.serve())?;
                pause = Pause::new();
            }
            let states = self.states.used();
            for state in &states {
                if let Some((number, until)) = state.awaited_flag()
                    && self.holds(until, stop)?
                {
                    state.open_flag_gate(number);
                    pause = Pause::new();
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

    fn holds(&self, Condition { flag, cmp, value }: Condition, stop: &Stop) -> Result<bool> {
        // The wait may have been ended in another way by now, and its flags dropped.
        let Some((_segment, flag)) = self.directory.hold(self.kernels.team.rank as usize, flag, 8) else {
            return Ok(true);
        };
        // SAFETY: the flag's segment is held, and the word is pinned.
        self.complete(stop, || unsafe { self.stream.copy_raw(self.word.start(), flag.start, 8) })?;
        // Pairs with the end of the copy, which the idle stream has shown.
        let found = self.word.word(0).load(Acquire);
        Ok(match cmp {
            Cmp::Eq => found == value,
            Cmp::Ne => found != value,
            Cmp::Lt => found < value,
            Cmp::Le => found <= value,
            Cmp::Gt => found > value,
            _ => found >= value,
        })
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
