//! A context's stream and modes.

use comm_core::{Error, Result};
use comm_gpu::internal::Event;
use comm_gpu::{Stream, Vendor};

use super::{Context, Engine};
use crate::backend::gpu::Mode;

/// Where scalars and results are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PointerMode {
    /// Scalars are values, and `dot`, `nrm2`, `asum` and `iamax` wait and return theirs.
    #[default]
    Host,
    /// Scalars are on the GPU, and `dot_into` and its siblings leave their results there without waiting.
    Device,
}

/// Whether the library may add with atomics, whose order differs from run to run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum AtomicsMode {
    /// It may not.
    #[default]
    NotAllowed,
    /// It may.
    Allowed,
}

/// How much precision the library may trade for speed. The host's libraries trade none in any mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum MathMode {
    /// At least the precision of the type.
    #[default]
    Default,
    /// The type's own arithmetic at every step.
    Pedantic,
    /// Factors of `f32` may be rounded to 10 bits of mantissa: NVIDIA's TF32, and AMD's XF32.
    Tf32,
}

impl Context {
    /// The stream on which its routines are queued. It is an error on the host.
    pub fn stream(&self) -> Result<Stream> {
        self.hold("stream")?.stream().cloned().ok_or_else(|| needs_gpu("stream", "a stream"))
    }

    /// Queues later routines on `stream`, which must be of its GPU, and keeps that alive.
    pub fn set_stream(&self, stream: &Stream) -> Result<()> {
        const CALL: &str = "set_stream";
        let mut call = self.hold(CALL)?;
        let (Engine::Gpu(blas, device), Some(old)) = (&self.engine, call.stream()) else {
            return Err(needs_gpu(CALL, "a stream"));
        };
        stream.check_device(CALL, device)?;
        // A hipBLAS handle has one work space, which two streams must not use at once.
        if device.vendor() == Vendor::Hip && old.raw() != stream.raw() {
            let earlier = Event::new(device)?;
            earlier.record(old).and_then(|()| earlier.hold(stream))?;
        }
        let (_current, live) = (device.enter()?, call.live_mut());
        // SAFETY: the call holds the handle, and the stream is kept with it.
        unsafe { blas.set_stream(live.handle.raw(), stream) }?;
        live.stream = Some(stream.clone());
        Ok(())
    }

    /// Waits for its stream, and reports errors as `Stream::synchronize` does. On the host nothing is pending.
    pub fn synchronize(&self) -> Result<()> {
        self.wait("synchronize")
    }

    /// It does not hold the handle meanwhile, so that a shutdown need not wait too.
    pub(crate) fn wait(&self, name: &'static str) -> Result<()> {
        let stream = self.hold(name)?.stream().cloned();
        stream.map_or(Ok(()), |stream| stream.synchronize())
    }

    /// Where it expects scalars and results.
    pub fn pointer_mode(&self) -> Result<PointerMode> {
        Ok([PointerMode::Host, PointerMode::Device][self.mode("pointer_mode", Mode::Pointer)?])
    }

    /// Sets that. Device mode is an error on the host.
    pub fn set_pointer_mode(&self, mode: PointerMode) -> Result<()> {
        if mode == PointerMode::Device && self.device().is_none() {
            return Err(needs_gpu("set_pointer_mode", "device mode"));
        }
        self.set_mode("set_pointer_mode", Mode::Pointer, mode as usize)
    }

    /// Whether it may add with atomics.
    pub fn atomics_mode(&self) -> Result<AtomicsMode> {
        Ok([AtomicsMode::NotAllowed, AtomicsMode::Allowed][self.mode("atomics_mode", Mode::Atomics)?])
    }

    /// Sets that.
    pub fn set_atomics_mode(&self, mode: AtomicsMode) -> Result<()> {
        self.set_mode("set_atomics_mode", Mode::Atomics, mode as usize)
    }

    /// How much precision it may trade for speed.
    pub fn math_mode(&self) -> Result<MathMode> {
        Ok([MathMode::Default, MathMode::Pedantic, MathMode::Tf32][self.mode("math_mode", Mode::Math)?])
    }

    /// Sets that. A mode that the GPU's library lacks is an error.
    pub fn set_math_mode(&self, mode: MathMode) -> Result<()> {
        self.set_mode("set_math_mode", Mode::Math, mode as usize)
    }

    fn mode(&self, name: &'static str, mode: Mode) -> Result<usize> {
        let call = self.hold(name)?;
        let Engine::Gpu(blas, device) = &self.engine else { return Ok(call.live().modes[mode as usize]) };
        let _current = device.enter()?;
        // SAFETY: the call holds the handle.
        unsafe { blas.mode(call.live().handle.raw(), mode) }
    }

    fn set_mode(&self, name: &'static str, mode: Mode, value: usize) -> Result<()> {
        let mut call = self.hold(name)?;
        if let Engine::Gpu(blas, device) = &self.engine {
            let _current = device.enter()?;
            // SAFETY: the call holds the handle.
            unsafe { blas.set_mode(call.live().handle.raw(), mode, value) }?;
        }
        call.live_mut().modes[mode as usize] = value;
        Ok(())
    }
}

fn needs_gpu(name: &'static str, what: &str) -> Error {
    Error::invalid(name, format!("{what} needs a context on a GPU, and this one is on the host"))
}
