//! Knows every context that has not been destroyed, so that each is destroyed exactly once.
//!
//! A handle lives in a slot, under a lock that each call holds. Whoever takes it out destroys it.

use std::collections::BTreeMap;
use std::panic::Location;
use std::sync::{Arc, Mutex, MutexGuard};

use comm_core::internal::warn;
use comm_core::{Error, Result};
use comm_gpu::Stream;
use comm_gpu::internal::Tracked;

use crate::backend::gpu::Handle;
use crate::lock;
use crate::routines::Staging;

/// By their addresses.
static SLOTS: Mutex<BTreeMap<usize, Arc<Slot>>> = Mutex::new(BTreeMap::new());

pub(crate) struct Slot {
    live: Mutex<Option<Live>>,
    made_at: &'static Location<'static>,
    /// What the log calls it, if there is a log.
    label: Option<String>,
}

/// What a context has until it is destroyed.
pub(crate) struct Live {
    pub(crate) handle: Tracked<Handle>,
    pub(crate) stream: Option<Stream>,
    /// The value of each [`Mode`](crate::backend::gpu::Mode) that was last set.
    pub(crate) modes: [usize; 3],
    /// The pinned memory of an earlier transfer.
    pub(crate) spare: Option<Staging>,
}

impl Live {
    pub(super) fn new(handle: Tracked<Handle>, stream: Option<Stream>) -> Self {
        Self { handle, stream, modes: [0; 3], spare: None }
    }
}

impl Slot {
    #[track_caller]
    pub(super) fn register(live: Live, label: Option<String>) -> Arc<Self> {
        let slot = Arc::new(Self { live: Mutex::new(Some(live)), made_at: Location::caller(), label });
        let mut slots = lock(&SLOTS);
        slots.insert(Arc::as_ptr(&slot).addr(), slot.clone());
        slot.log("new", slots);
        slot
    }

    /// Keeps the handle alive, and to this thread, until the result is dropped. That holds `Some`.
    #[inline]
    pub(crate) fn hold(&self, operation: &str) -> Result<MutexGuard<'_, Option<Live>>> {
        Some(lock(&self.live)).filter(|live| live.is_some()).ok_or_else(|| {
            let made_at = self.made_at;
            Error::unusable(format!(
                "{operation}: shutdown has destroyed the context made at {made_at}; make another"
            ))
        })
    }

    pub(super) fn is_alive(&self) -> bool {
        lock(&self.live).is_some()
    }

    /// Says whether it was this call that destroyed it.
    pub(super) fn destroy(&self, cause: &str) -> Result<bool> {
        let mut live = lock(&self.live);
        let Some(Live { handle, stream, spare, .. }) = live.take() else { return Ok(false) };
        // Under the lock, so that a shutdown on another thread does not return before this is done.
        let outcome = handle.free();
        drop(live);
        // Not under it, since these free what has been dropped on the device, which may be this context.
        drop((stream, spare));
        let mut slots = lock(&SLOTS);
        slots.remove(&std::ptr::from_ref(self).addr());
        self.log(cause, slots);
        outcome.map(|()| true)
    }

    fn log(&self, event: &str, slots: MutexGuard<'_, BTreeMap<usize, Arc<Self>>>) {
        let alive = slots.len();
        drop(slots);
        if let Some(label) = &self.label {
            let (process, made_at) = (std::process::id(), self.made_at);
            warn(format_args!("process {process}: BLAS {event}: {label}, made at {made_at}; {alive} alive"));
        }
    }
}

/// Destroys every context that is left in this process, on any thread, and gives their number.
///
/// It waits for calls that are under way, and the vendors' libraries wait for their GPUs. A context that is used
/// afterwards gives [`Error::Unusable`], and dropping it does nothing. New contexts can be made.
///
/// If a library fails to destroy one, the rest are destroyed all the same, and that is the error.
pub fn shutdown() -> Result<usize> {
    let slots: Vec<_> = lock(&SLOTS).values().cloned().collect();
    let outcomes: Vec<_> = slots.iter().map(|slot| slot.destroy("shutdown").map(usize::from)).collect();
    outcomes.into_iter().sum()
}
