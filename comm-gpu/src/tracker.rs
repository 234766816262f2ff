//! Owns every handle that a vendor's library gives out, counts them, and frees each once.
//!
//! Ownership gives the order: a handle holds its device and whatever else it needs, and lets go of
//! them only after it has been freed.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt;
use std::panic::Location;
use std::sync::{Mutex, MutexGuard, Once};

use comm_core::Result;
pub(crate) use comm_core::internal::lock;
use comm_core::internal::{at_exit, warn};

use crate::Device;
use crate::driver::Driver;

/// A handle of a vendor's library that has not been freed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LiveHandle {
    /// What it is, such as `stream` or `IPC mapping`.
    pub kind: &'static str,
    /// The number of its device, if it has one.
    pub device: Option<usize>,
    /// The call that made it.
    pub made_at: &'static Location<'static>,
}

impl fmt::Display for LiveHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.device {
            Some(device) => write!(f, "{} on device {device}, made at {}", self.kind, self.made_at),
            None => write!(f, "{} made at {}", self.kind, self.made_at),
        }
    }
}

struct Register {
    alive: BTreeMap<u64, LiveHandle>,
    next: u64,
}

fn register() -> MutexGuard<'static, Register> {
    static REGISTER: Mutex<Register> = Mutex::new(Register { alive: BTreeMap::new(), next: 0 });
    lock(&REGISTER)
}

/// The allocations, mappings, streams, events, modules and library handles that this process holds
/// through unicomm, oldest first. What is left when a program has dropped everything is a leak.
pub fn live_handles() -> Vec<LiveHandle> {
    crate::local::sweep();
    register().alive.values().cloned().collect()
}

/// Has the process list its leaks when it ends well. Only then is it known what will never be dropped.
pub(crate) fn report_leaks_at_exit() {
    static ASKED: Once = Once::new();
    ASKED.call_once(|| {
        at_exit(|status| {
            // What has been dropped and waits for queued work is no leak. Telling it from the rest would take
            // calls of the driver, which may be shutting down by now.
            if status == 0 && !crate::local::is_any_retired() {
                leaks().inspect(|text| warn(text));
            }
        })
    });
}

/// A line for each call whose handles are alive on a GPU, or nothing.
fn leaks() -> Option<String> {
    let mut counts = BTreeMap::<String, usize>::new();
    for handle in register().alive.values().filter(|handle| handle.device.is_some()) {
        *counts.entry(handle.to_string()).or_default() += 1;
    }
    if counts.is_empty() {
        return None;
    }
    Some(format!(
        "process {} never freed these; drop them and finalize each Gpu, or set \
         UNICOMM_GPU_REPORT_LEAKS=off{}",
        std::process::id(),
        counts.iter().map(|(what, count)| format!("\n  {count} x {what}")).collect::<String>()
    ))
}

type Free<H> = Box<dyn FnOnce(H) -> Result<()> + Send + Sync>;

/// The one owner of a handle.
pub struct Tracked<H: Copy> {
    raw: H,
    id: u64,
    free: Option<Free<H>>,
    needs: Vec<Box<dyn Any + Send + Sync>>,
}

impl<H: Copy> Tracked<H> {
    /// Takes over a handle of `device`. `free` runs once, with that device current.
    #[track_caller]
    pub fn new(
        device: &Device,
        kind: &'static str,
        raw: H,
        free: impl FnOnce(&dyn Driver, H) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let (number, device) = (device.number(), device.clone());
        Self::record(kind, Some(number), raw, Box::new(move |raw| free(&*device.enter()?, raw)))
    }

    /// Takes over a handle that belongs to no device. `free` runs once.
    #[track_caller]
    pub fn on_host(
        kind: &'static str,
        raw: H,
        free: impl FnOnce(H) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self::record(kind, None, raw, Box::new(free))
    }

    #[track_caller]
    fn record(kind: &'static str, device: Option<usize>, raw: H, free: Free<H>) -> Self {
        let mut register = register();
        let id = register.next;
        register.next += 1;
        register.alive.insert(id, LiveHandle { kind, device, made_at: Location::caller() });
        Self { raw, id, free: Some(free), needs: Vec::new() }
    }

    /// Keeps `other` until this handle has been freed.
    pub fn needs(&mut self, other: impl Any + Send + Sync) {
        self.needs.push(Box::new(other));
    }

    /// The handle, which is valid while `self` lives.
    #[inline]
    pub fn raw(&self) -> H {
        self.raw
    }

    /// Takes it off the list of live handles, since it is no leak.
    pub(crate) fn unlist(&self) {
        register().alive.remove(&self.id);
    }

    /// Frees it now, to learn whether that worked. A handle that could not be freed stays counted.
    pub fn free(mut self) -> Result<()> {
        self.free_once()
    }

    fn free_once(&mut self) -> Result<()> {
        let Some(free) = self.free.take() else { return Ok(()) };
        free(self.raw)?;
        register().alive.remove(&self.id);
        Ok(())
    }
}

impl<H: Copy> Drop for Tracked<H> {
    fn drop(&mut self) {
        _ = self.free_once();
    }
}

impl<H: Copy + fmt::Debug> fmt::Debug for Tracked<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.fmt(f)
    }
}
