//! Keeps what has been dropped until no queued work can touch it.
//!
//! Freeing GPU memory waits for the whole device, whose streams may be waiting for other ranks. So what
//! is dropped is freed only at a moment when all known streams are idle. That also spares
//! each operation from noting which arrays it uses.

use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard};
use std::time::Duration;

use comm_core::{Error, Result};

use super::Event;
use crate::Device;
use crate::driver::RawStream;
use crate::pause::Pause;
use crate::tracker::lock;

struct Registry {
    streams: Vec<Arc<Activity>>,
    retired: Vec<Retired>,
}

struct Retired {
    device: Device,
    is_free: Box<dyn Fn() -> bool + Send>,
    _thing: Box<dyn Send>,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry { streams: Vec::new(), retired: Vec::new() });

/// The work on one stream, which can outlast the stream's handle.
#[derive(Debug)]
pub(crate) struct Activity {
    device: Device,
    /// Whether the program has the stream, and not only this crate.
    is_programs: bool,
    state: Mutex<State>,
}

#[derive(Debug)]
enum State {
    Open(RawStream),
    Ending(Arc<Event>),
    Over,
}

impl Activity {
    /// # Safety
    ///
    /// `stream` belongs to `device`, and is valid until [`end`](Self::end).
    pub(super) unsafe fn begin(device: &Device, stream: RawStream, is_programs: bool) -> Arc<Self> {
        let activity =
            Arc::new(Self { device: device.clone(), is_programs, state: Mutex::new(State::Open(stream)) });
        lock(&REGISTRY).streams.push(activity.clone());
        activity
    }

    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    pub(super) fn end(&self) {
        let last = self.present_work().unwrap_or_else(|_| {
            // With no event to stand for the work, all that is left is to see it out.
            let mut pause = Pause::new();
            while !self.is_capturing() && !self.is_idle() {
                pause.rest();
            }
            None
        });
        *lock(&self.state) = last.map_or(State::Over, State::Ending);
    }

    fn is_capturing(&self) -> bool {
        let state = lock(&self.state);
        let State::Open(stream) = *state else { return false };
        // SAFETY: the stream is valid while the state is open, and the lock keeps it so.
        self.device.enter().and_then(|driver| unsafe { driver.is_capturing(stream) }).unwrap_or(false)
    }

    /// A device that has failed runs nothing more, so an error counts as idle. A stream that is being captured
    /// cannot be asked, and counts as busy.
    pub(crate) fn is_idle(&self) -> bool {
        if self.is_capturing() {
            return false;
        }
        let mut state = lock(&self.state);
        match &*state {
            State::Open(stream) => {
                // SAFETY: the stream is valid while the state is open, and the lock keeps it so.
                self.device
                    .enter()
                    .and_then(|driver| unsafe { driver.stream_is_done(*stream) })
                    .unwrap_or(true)
            }
            State::Ending(event) if !event.is_done().unwrap_or(true) => false,
            _ => {
                *state = State::Over;
                true
            }
        }
    }

    /// Whether the stream is gone and its work is done.
    pub(crate) fn is_over(&self) -> bool {
        let is_open = matches!(*lock(&self.state), State::Open(_));
        !is_open && self.is_idle()
    }

    fn present_work(&self) -> Result<Option<Arc<Event>>> {
        if self.is_idle() {
            return Ok(None);
        } else if self.is_capturing() {
            return Err(Error::invalid("marking a stream's work", "it is being captured into a graph"));
        }
        match &*lock(&self.state) {
            State::Open(stream) => {
                let event = Event::new(&self.device)?;
                // SAFETY: as in `is_idle`.
                unsafe { self.device.enter()?.record(event.raw(), *stream) }?;
                Ok(Some(Arc::new(event)))
            }
            State::Ending(event) => Ok(Some(event.clone())),
            State::Over => Ok(None),
        }
    }
}

/// All the work that was queued on a device's streams at one moment.
#[derive(Debug)]
pub(crate) struct Horizon(Vec<Arc<Event>>);

impl Horizon {
    pub(crate) fn now(device: &Device) -> Result<Self> {
        streams_of(device)
            .iter()
            .filter_map(|stream| stream.present_work().transpose())
            .collect::<Result<_>>()
            .map(Self)
    }

    pub(crate) fn has_passed(&self) -> bool {
        self.0.iter().all(|event| event.is_done().unwrap_or(true))
    }

    pub(crate) fn wait(&self) {
        let mut pause = Pause::new();
        while !self.has_passed() {
            pause.rest();
        }
    }
}

fn streams_of(device: &Device) -> Vec<Arc<Activity>> {
    lock(&REGISTRY).streams.iter().filter(|stream| stream.device == *device).cloned().collect()
}

pub(crate) fn programs_streams(device: &Device) -> Vec<Arc<Activity>> {
    streams_of(device).into_iter().filter(|stream| stream.is_programs && !stream.is_over()).collect()
}

pub(crate) fn is_any_captured(device: &Device) -> bool {
    streams_of(device).iter().any(|stream| stream.is_capturing())
}

pub(crate) fn is_idle(device: &Device) -> bool {
    streams_of(device).iter().all(|stream| stream.is_idle())
}

/// Drops `thing` once the work that is now on the streams of `device` is done. It does not wait.
pub fn retire(device: &Device, thing: impl Send + 'static) {
    retire_when(device, thing, || true);
}

/// Likewise, but not before `is_free` says so.
pub(crate) fn retire_when(
    device: &Device,
    thing: impl Send + 'static,
    is_free: impl Fn() -> bool + Send + 'static,
) {
    let retired = Retired { device: device.clone(), is_free: Box::new(is_free), _thing: Box::new(thing) };
    lock(&REGISTRY).retired.push(retired);
    sweep();
}

/// Whether anything that has been dropped is still waiting to be freed.
pub(crate) fn is_any_retired() -> bool {
    !lock(&REGISTRY).retired.is_empty()
}

/// Keeps a thread that has found a device idle from freeing while another queues a wait on it.
static FREEING: RwLock<()> = RwLock::new(());

/// To be held while queueing work that waits for other ranks.
#[inline]
pub(crate) fn hold_frees() -> RwLockReadGuard<'static, ()> {
    FREEING.read().unwrap_or_else(PoisonError::into_inner)
}

/// Frees what was retired, if all streams are idle. Freeing can wait for the other devices of a process too.
pub(crate) fn sweep() {
    if let Ok(_alone) = FREEING.try_write() {
        while sweep_once() {}
    }
}

fn sweep_once() -> bool {
    let mut registry = lock(&REGISTRY);
    let over: Vec<_> = registry.streams.extract_if(.., |stream| stream.is_over()).collect();
    let is_due = registry.retired.iter().any(|retired| (retired.is_free)())
        && registry.streams.iter().all(|stream| stream.is_idle());
    let due: Vec<_> = registry.retired.extract_if(.., |retired| is_due && (retired.is_free)()).collect();
    // Dropping them may retire more.
    drop(registry);
    !over.is_empty() || !due.is_empty()
}

/// How long an allocation that does not fit waits for work that holds dropped memory. That work may be
/// waiting for the caller.
pub(crate) const RECLAIM_LIMIT: Duration = Duration::from_secs(10);

/// Waits for a while for the streams to run dry, so that what was retired on `device` is freed. Says whether
/// there was any.
pub(crate) fn reclaim(device: &Device) -> bool {
    let is_held = || lock(&REGISTRY).retired.iter().any(|retired| retired.device == *device);
    let (was_held, mut pause) = (is_held(), Pause::new());
    while is_held() && pause.waited() < RECLAIM_LIMIT {
        pause.rest();
        sweep();
    }
    was_held
}
