//! Streams, this crate's own and the program's, and waiting for them.

use std::any::Any;
use std::ffi::c_void;
use std::fmt;
use std::sync::{Arc, Mutex};

use comm_core::{Error, Result};

use super::transfer::Bounce;
use super::{Activity, Span, retire, sweep};
use crate::Device;
use crate::driver::RawStream;
use crate::pause::Pause;
use crate::team::{Health, PerDevice, Replays};
use crate::tracker::{Tracked, lock};

/// A queue of work on one GPU. Work on one stream runs in order, and different streams may overlap.
///
/// Clones refer to the same stream. Dropping the last does not wait, and what is queued still runs.
#[derive(Clone)]
pub struct Stream(Arc<Inner>);

struct Inner {
    device: Device,
    raw: RawStream,
    activity: Arc<Activity>,
    /// The teams that have queued work on it.
    teams: Mutex<Vec<Arc<Health>>>,
    /// It is there if the program has the stream, and so may replay graphs on it.
    replays: Option<Replays>,
    bounce: Mutex<Option<Bounce>>,
    owner: Option<Box<dyn Any + Send + Sync>>,
}

/// `CU_STREAM_PER_THREAD` and `hipStreamPerThread`.
const PER_THREAD: RawStream = RawStream(2);

pub(crate) const CAPTURED: &str =
    "it cannot be done while a stream is being captured into a graph; end the capture first";

impl Device {
    /// Makes a stream, which does not wait for the vendor's default stream. The driver may first wait for the
    /// whole device.
    #[track_caller]
    pub fn stream(&self) -> Result<Stream> {
        self.new_stream(false, true)
    }

    /// A stream for this crate's own work, which the program's must not hold up.
    #[track_caller]
    pub(crate) fn urgent_stream(&self) -> Result<Stream> {
        self.new_stream(true, false)
    }

    /// A stream for this crate's own work that waits for other ranks.
    #[track_caller]
    pub(crate) fn own_stream(&self) -> Result<Stream> {
        self.new_stream(false, false)
    }

    #[track_caller]
    fn new_stream(&self, is_urgent: bool, is_programs: bool) -> Result<Stream> {
        let raw = self.enter()?.create_stream(is_urgent)?;
        // SAFETY: the tracker calls this once, and the driver lets queued work finish.
        let owner = Tracked::new(self, "stream", raw, |driver, raw| unsafe { driver.destroy_stream(raw) });
        // SAFETY: its owner keeps it.
        unsafe { self.wrap(raw, owner, is_programs) }
    }

    /// Uses the program's own `CUstream` or `hipStream_t`. Null is the default stream. A stream of another
    /// device or context is an error, as is the per-thread default stream.
    ///
    /// # Safety
    ///
    /// The stream stays valid until the result and its clones are dropped, and is not being captured into a graph then.
    pub unsafe fn stream_from_raw(&self, stream: *mut c_void) -> Result<Stream> {
        // SAFETY: the caller keeps it.
        unsafe { self.adopt(RawStream(stream as usize), ()) }
    }

    /// Uses a stream of cudarc, and keeps it alive. It must be of this device's primary context, which is
    /// what `CudaContext::new` opens.
    ///
    /// # Safety
    ///
    /// The stream is not being captured into a graph when the last of the result and its clones is dropped.
    #[cfg(feature = "cuda")]
    pub unsafe fn stream_from_cudarc(&self, stream: &Arc<cudarc::driver::CudaStream>) -> Result<Stream> {
        if self.vendor() != crate::Vendor::Cuda || stream.context().ordinal() != self.number() {
            let detail =
                format!("the stream is on CUDA device {}, not on {self}", stream.context().ordinal());
            return Err(Error::invalid("using a stream", detail));
        }
        // The driver cannot tell whose a default stream is, nor one from another copy of the library.
        if stream.context().cu_ctx() as usize != self.context().0 {
            let detail = format!("the stream does not belong to the primary context of {self}");
            return Err(Error::invalid("using a stream", detail));
        }
        // SAFETY: the clone keeps it.
        unsafe { self.adopt(RawStream(stream.cu_stream() as usize), stream.clone()) }
    }

    /// # Safety
    ///
    /// `raw` is a stream that is valid until `owner` is dropped.
    unsafe fn adopt(&self, raw: RawStream, owner: impl Any + Send + Sync) -> Result<Stream> {
        let refuse = |detail: String| Err(Error::invalid("using a stream", detail));
        if raw == PER_THREAD {
            return refuse(
                "the per-thread default stream means another stream on each thread; make one".into(),
            );
        }
        // SAFETY: the caller vouches for the stream.
        unsafe {
            if !self.enter()?.stream_is_of(raw, self.context())? {
                return refuse(format!("the stream does not belong to the primary context of {self}"));
            }
            if self.enter()?.is_capturing(raw)? {
                return refuse(CAPTURED.into());
            }
            self.wrap(raw, owner, true)
        }
    }

    /// One of the program's streams gets its pinned memory now, since later a stream may be waiting.
    ///
    /// # Safety
    ///
    /// `raw` is a stream of this device that is valid until `owner` is dropped.
    unsafe fn wrap(
        &self,
        raw: RawStream,
        owner: impl Any + Send + Sync,
        is_programs: bool,
    ) -> Result<Stream> {
        let stream = Stream(Arc::new(Inner {
            device: self.clone(),
            raw,
            // SAFETY: `Inner` ends the activity before it drops the owner.
            activity: unsafe { Activity::begin(self, raw, is_programs) },
            teams: Mutex::default(),
            replays: is_programs.then(|| Replays::new(self)),
            bounce: Mutex::default(),
            owner: Some(Box::new(owner)),
        }));
        if is_programs {
            stream.prepare_transfers()?;
            PerDevice::find(self).map_or(Ok(()), |shared| shared.add_stream(stream.activity()))?;
        }
        Ok(stream)
    }
}

impl Stream {
    /// The GPU that it runs on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Its `CUstream` or `hipStream_t`, for the program's own kernels. It is valid while `self` lives.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.raw.0 as *mut c_void
    }

    /// Waits for all that is queued. This is where errors that arise on the GPU are reported: a lost
    /// rank, a timeout, or a kernel's misuse of the device header.
    pub fn synchronize(&self) -> Result<()> {
        self.refuse_capture("synchronize")?;
        let outcome = self.wait_for(|| self.is_done());
        sweep();
        outcome
    }

    pub(crate) fn is_done(&self) -> Result<bool> {
        // SAFETY: the stream is alive, and of this device.
        unsafe { self.device().enter()?.stream_is_done(self.raw()) }
    }

    /// Fails if the stream is being captured into a graph.
    #[doc(hidden)]
    #[inline]
    pub fn refuse_capture(&self, operation: &'static str) -> Result<()> {
        // SAFETY: the stream is alive, and of this device.
        let is_capturing =
            self.device().enter().and_then(|driver| unsafe { driver.is_capturing(self.raw()) });
        match self.heed(is_capturing)? {
            true => Err(Error::invalid(operation, CAPTURED)),
            false => Ok(()),
        }
    }

    /// The capture that takes the stream's work, if it is being captured into a graph.
    #[inline]
    pub(crate) fn capture(&self) -> Result<Option<u64>> {
        // SAFETY: the stream is alive, and of this device.
        self.heed(self.device().enter().and_then(|driver| unsafe { driver.capture_of(self.raw()) }))
    }

    /// Passes an outcome on. If that is a driver's error after which the device runs nothing more, every team on the
    /// device fails, so that their peers do not wait for it.
    #[doc(hidden)]
    #[inline]
    pub fn heed<T>(&self, outcome: Result<T>) -> Result<T> {
        if let Err(error @ Error::Backend { .. }) = &outcome
            && let Some(shared) = PerDevice::find(self.device())
            && shared.stream.is_done().is_err()
        {
            shared.fail(error);
        }
        outcome
    }

    /// Waits for some of the stream's work, and fails if a team that used the stream does.
    #[doc(hidden)]
    pub fn wait_for(&self, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
        let teams = {
            let mut teams = lock(&self.0.teams);
            teams.retain(|team| !team.has_ended_well());
            teams.clone()
        };
        let mut pause = Pause::new();
        while !self.heed(is_done())? && !teams.iter().any(|team| team.gives_up(pause.waited())) {
            pause.rest();
        }
        teams.first().inspect(|team| team.count_wait(pause.waited()));
        let of_replays = self.0.replays.as_ref().map_or(Ok(()), |replays| replays.check(self.device()));
        let of_teams = teams.iter().try_for_each(|team| {
            let outcome = team.verdict();
            if outcome.is_err() && team.has_failed() {
                // The stream stays usable for other work.
                lock(&self.0.teams).retain(|other| !Arc::ptr_eq(other, team));
            }
            outcome
        });
        of_teams.and(of_replays)
    }

    #[doc(hidden)]
    #[inline]
    pub fn raw(&self) -> RawStream {
        self.0.raw
    }

    #[doc(hidden)]
    #[inline]
    pub fn check_device(&self, operation: &'static str, device: &Device) -> Result<()> {
        if self.device() == device {
            return Ok(());
        }
        Err(Error::invalid(operation, format!("the stream is on {}, not on {device}", self.device())))
    }

    #[inline]
    pub(crate) fn activity(&self) -> &Arc<Activity> {
        &self.0.activity
    }

    pub(crate) fn serve(&self, team: &Arc<Health>) {
        let mut teams = lock(&self.0.teams);
        teams.retain(|team| !team.has_ended_well());
        teams.push(team.clone());
    }

    pub(super) fn bounce(&self) -> &Mutex<Option<Bounce>> {
        &self.0.bounce
    }

    /// Zeroes memory that this crate has just allocated on the device, and waits.
    pub(crate) fn zero(&self, span: Span) -> Result<()> {
        if span.bytes > 0 {
            // SAFETY: the memory is not freed while the stream is busy.
            unsafe { self.device().enter()?.fill(span.start, 0, span.bytes, self.raw()) }?;
        }
        self.synchronize()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.activity.end();
        if !self.activity.is_over() {
            // On HIP, destroying a stream waits for its work.
            retire(&self.device, self.owner.take());
        }
        sweep();
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("device", self.device()).field("raw", &self.as_raw()).finish()
    }
}
