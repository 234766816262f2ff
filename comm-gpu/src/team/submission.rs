//! Queues the parts of a call that waits.
//!
//! Every wait ends in a kernel that spins, because a store by the host can stop a kernel and have it serve other
//! ranks, whatever the driver is blocked in. On a shared GPU the stream first sleeps on a pinned word, its gate,
//! so that the others keep the GPU. The host opens the gate when the wait should be over, or when it needs the kernel.

use std::sync::Arc;

use comm_core::{Cmp, Result};

use super::Gpu;
use super::stream_state::{Condition, SLOTS, StreamState, Word};
use super::waits::Wait;
use crate::Stream;
use crate::driver::Address;
use crate::kernels::{self, Kernel};
use crate::local::hold_frees;
use crate::pause::Pause;

/// The most steps that are queued on a stream. A driver's queue holds about a thousand commands, and a step takes
/// up to ten. A thread that waits in the driver for room cannot see a failure.
const MOST_STEPS: usize = 96;

pub(crate) struct Submission<'a> {
    pub(crate) gpu: &'a Gpu,
    pub(crate) stream: &'a Stream,
    pub(crate) state: Arc<StreamState>,
    pub(crate) wait: Wait,
    /// The team as this call's kernels get it.
    pub(crate) team: kernels::Team,
    sleeps: bool,
}

impl<'a> Submission<'a> {
    pub(crate) fn new(gpu: &'a Gpu, wait: Wait, state: Arc<StreamState>, stream: &'a Stream) -> Self {
        let sleeps = gpu.kernels.has_stream_values && gpu.shares_device() && !gpu.per_device.is_stalled();
        let team = kernels::Team { call: wait.number().into(), ..gpu.kernels.team };
        Self { gpu, stream, state, wait, team, sleeps }
    }

    /// Runs `body`, which queues the call. Other ranks may be counting on all of it, so an error fails the team.
    pub(crate) fn run(&self, body: impl FnOnce() -> Result<()>) -> Result<()> {
        self.marked(None, |_| body())
    }

    fn marked(&self, until: Option<Condition>, body: impl FnOnce(u64) -> Result<()>) -> Result<()> {
        let _frees = hold_frees();
        let outcome = if self.sleeps {
            // A sleeping stream has no kernel to tell the watcher how long it has waited.
            let number = self.state.mark(self.wait, until);
            (self.store(Word::Mark, 2 * number - 1))
                .and_then(|()| body(number))
                .and_then(|()| self.store(Word::Mark, 2 * number))
        } else {
            body(0)
        };
        outcome.map_err(|error| self.gpu.health.fail(error))
    }

    /// Queues the whole of a wait for a flag, which is mapped at `flag`. `cmp` is the comparison's code.
    pub(super) fn await_flag(&self, flag: Address, cmp: u64, until: Condition) -> Result<()> {
        self.marked(Some(until), |number| {
            if self.sleeps {
                self.gpu.launcher.wake();
            }
            self.sleep(Word::FlagGate, number)?;
            self.spin(kernels::Wait { team: self.team, flag, value: until.value, cmp, ignores_abort: 0 })
        })
    }

    /// Queues a step: `fill` queues copies to its slot, which is then handed to the host.
    pub(crate) fn begin_step(&self, fill: impl FnOnce(Address) -> Result<()>) -> Result<usize> {
        let mut pause = Pause::new();
        while self.state.backlog() >= MOST_STEPS {
            self.gpu.health.check()?;
            pause.rest();
        }
        let step = self.state.next_step();
        self.await_step(step.saturating_sub(SLOTS))?;
        fill(self.state.outgoing(step))?;
        self.store(Word::Ready, step as u64).map(|()| step)
    }

    /// Holds the stream until the host has done a step.
    pub(crate) fn await_step(&self, step: usize) -> Result<()> {
        if self.state.done() >= step {
            return Ok(());
        }
        let (flag, cmp) =
            (self.state.address(Word::Done), kernels::comparison(Cmp::Ge).expect("GPUs have it"));
        self.sleep(Word::StepGate, step as u64)?;
        // Even after a failure, only the host knows when the slot is no longer being sent.
        self.spin(kernels::Wait { team: self.team, flag, value: step as u64, cmp, ignores_abort: 1 })
    }

    fn store(&self, word: Word, value: u64) -> Result<()> {
        // SAFETY: the word is pinned, and is not freed while the stream is busy.
        unsafe { self.gpu.kernels.store(self.state.address(word), value, self.stream) }
    }

    fn sleep(&self, gate: Word, until: u64) -> Result<()> {
        if !self.sleeps {
            return Ok(());
        }
        // SAFETY: as in `store`.
        unsafe { self.gpu.device.enter()?.wait_value(self.state.address(gate), until, self.stream.raw()) }
    }

    fn spin(&self, wait: kernels::Wait) -> Result<()> {
        // SAFETY: the flag is a word of this rank's heap or of the stream's state, which outlast the stream's work.
        unsafe { self.gpu.kernels.run(Kernel::Wait, 0, &wait, self.stream) }
    }
}
