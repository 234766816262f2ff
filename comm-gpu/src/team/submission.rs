//! Queues the parts of a call that waits.
//!
//! Every wait ends in a kernel that spins, because a store by the host can stop a kernel and have it serve other
//! ranks, whatever the driver is blocked in. On a shared GPU the stream first sleeps on a pinned word, its gate,
//! so that the others keep the GPU. The host opens the gate when the wait should be over, or when it needs the kernel.

use std::ops::Deref;
use std::sync::Arc;

use comm_core::internal::agreement::SiteText;
use comm_core::{Cmp, Error, Result};

use super::Gpu;
use super::stream_state::{Condition, SLOTS, StreamState, Word};
use super::waits::Wait;
use crate::Stream;
use crate::driver::Address;
use crate::heap::Place;
use crate::kernels::{self, Kernel};
use crate::local::hold_frees;
use crate::pause::Pause;

/// The most steps that are queued on a stream. A driver's queue holds about a thousand commands, and a step takes
/// up to ten. A thread that waits in the driver for room cannot see a failure.
const MOST_STEPS: usize = 96;

/// A stream on which a call of the team is about to queue work.
pub(crate) struct Attached<'a> {
    pub(crate) gpu: &'a Gpu,
    pub(crate) stream: &'a Stream,
    pub(crate) state: Arc<StreamState>,
    /// The capture that takes the stream's work.
    pub(crate) capture: Option<u64>,
    operation: &'static str,
}

impl Gpu {
    /// The stream must be on the team's device. From here on it reports the team's failures.
    #[inline]
    pub(crate) fn attach<'a>(&'a self, operation: &'static str, stream: &'a Stream) -> Result<Attached<'a>> {
        stream.check_device(operation, &self.device)?;
        let capture = stream.capture()?;
        let (state, is_first_use) = self.states.take(stream.activity())?;
        if is_first_use {
            stream.serve(&self.health);
        }
        if capture.is_some() {
            self.note_capture();
        }
        Ok(Attached { gpu: self, stream, state, capture, operation })
    }
}

impl<'a> Attached<'a> {
    /// Fails if the stream is being captured, and there is a reason why the host takes part in the call.
    pub(crate) fn refuse_capture(self, obstacle: Option<&str>) -> Result<Self> {
        let Some(obstacle) = obstacle.filter(|_| self.capture.is_some()) else { return Ok(self) };
        let detail = format!("it cannot be captured into a graph, since {obstacle}; end the capture first");
        Err(Error::invalid(self.operation, detail))
    }

    pub(crate) fn waiting(self, wait: Wait) -> Submission<'a> {
        let (gpu, (call, site)) = (self.gpu, wait.entry());
        let sleeps = self.capture.is_none()
            && gpu.kernels.has_stream_values
            && gpu.shares_device()
            && !gpu.per_device.is_stalled();
        Submission {
            on: self,
            wait,
            site,
            team: kernels::Team { call: call.into(), ..gpu.kernels.team },
            sleeps,
        }
    }

    /// Queues a copy. In a graph it is a kernel, which does nothing once the team's memory is gone.
    ///
    /// # Safety
    ///
    /// As for [`Stream::copy_raw`].
    #[inline]
    pub(crate) unsafe fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        let kernels = &self.gpu.kernels;
        // SAFETY: the caller's promise.
        unsafe {
            if self.capture.is_none() {
                return self.stream.copy_raw(to, from, bytes);
            }
            kernels.run(
                Kernel::Copy,
                bytes,
                &kernels::Copy { team: kernels.team, to, from, bytes: bytes as u64 },
                self.stream,
            )
        }
    }
}

pub(crate) struct Submission<'a> {
    on: Attached<'a>,
    pub(crate) wait: Wait,
    pub(crate) site: SiteText,
    /// The team as this call's kernels get it.
    pub(crate) team: kernels::Team,
    pub(crate) sleeps: bool,
}

impl<'a> Deref for Submission<'a> {
    type Target = Attached<'a>;

    fn deref(&self) -> &Self::Target {
        &self.on
    }
}

impl Submission<'_> {
    /// Runs `body`, which queues the call. Other ranks may be counting on all of it, so an error fails the team.
    pub(crate) fn run(&self, body: impl FnOnce() -> Result<()>) -> Result<()> {
        let _frees = hold_frees();
        body().map_err(|error| self.gpu.health.fail(error))
    }

    /// Has the stream report the beginning and the end of what `body` queues, where no kernel of ours tells the
    /// watcher how long it has waited. `body` gets the number of the mark.
    pub(crate) fn marked(
        &self,
        wait: Wait,
        until: Option<Condition>,
        body: impl FnOnce(u64) -> Result<()>,
    ) -> Result<()> {
        let number = self.state.mark(wait, until);
        self.store(Word::Mark, 2 * number - 1)?;
        body(number).and_then(|()| self.store(Word::Mark, 2 * number))
    }

    /// On a shared GPU, has the stream sleep until a kernel that waits for the condition will not have to.
    pub(crate) fn sleep_until(&self, until: Condition) -> Result<()> {
        if !self.sleeps {
            return Ok(());
        }
        self.marked(self.wait, Some(until), |number| {
            self.gpu.launcher.wake();
            self.sleep(Word::FlagGate, number)
        })
    }

    /// Holds the stream until a flag of this rank compares with `value` as `cmp` says.
    pub(crate) fn await_flag(&self, flag: Place, cmp: Cmp, value: u64) -> Result<()> {
        self.sleep_until(Condition::Flag { flag: flag.location, cmp, value })?;
        self.spin(flag.address, cmp, value, false)
    }

    /// Queues a step: `fill` queues copies to its slot, which is then handed to the host.
    pub(crate) fn begin_step(&self, fill: impl FnOnce(Address) -> Result<()>) -> Result<usize> {
        self.hand_over(|step| {
            self.await_step(step.saturating_sub(SLOTS)).and_then(|()| fill(self.state.outgoing(step)))
        })
    }

    /// Queues a step that does not use its slot.
    pub(crate) fn begin_bare_step(&self) -> Result<usize> {
        self.hand_over(|_| Ok(()))
    }

    fn hand_over(&self, prepare: impl FnOnce(usize) -> Result<()>) -> Result<usize> {
        let mut pause = Pause::new();
        while self.state.backlog() >= MOST_STEPS {
            self.gpu.health.check()?;
            pause.rest();
        }
        let step = self.state.next_step();
        prepare(step)?;
        self.store(Word::Ready, step as u64).map(|()| step)
    }

    /// Holds the stream until the host has done a step.
    pub(crate) fn await_step(&self, step: usize) -> Result<()> {
        if !self.state.must_await(step) {
            return Ok(());
        } else if self.sleeps {
            self.marked(self.wait, None, |_| self.sleep(Word::StepGate, step as u64))?;
        }
        // Even after a failure, only the host knows when the slot is no longer being sent.
        self.spin(self.state.address(Word::Done), Cmp::Ge, step as u64, true)
    }

    fn store(&self, word: Word, value: u64) -> Result<()> {
        // SAFETY: the word is pinned, and is not freed while the stream is busy.
        unsafe { self.gpu.kernels.store(self.state.address(word), value, self.stream) }
    }

    fn sleep(&self, gate: Word, until: u64) -> Result<()> {
        // SAFETY: as in `store`.
        unsafe { self.gpu.device.enter()?.wait_value(self.state.address(gate), until, self.stream.raw()) }
    }

    fn spin(&self, flag: Address, cmp: Cmp, value: u64, ignores_abort: bool) -> Result<()> {
        let cmp = kernels::comparison(cmp).expect("GPUs have it");
        let wait = kernels::Wait { team: self.team, flag, value, cmp, ignores_abort: ignores_abort.into() };
        // SAFETY: the flag is a word of this rank's heap or of the stream's state, which outlast the stream's work.
        unsafe { self.gpu.kernels.run(Kernel::Wait, 0, &wait, self.stream) }
    }
}
