//! The owners of allocations, events and modules.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;

use comm_core::{BackendErrorKind, Error, Result};

use super::{Stream, reclaim, retire, retire_when, sweep};
use crate::Device;
use crate::driver::{Address, Memory, RawEvent, RawFunction, RawModule};
use crate::tracker::{Tracked, lock};

/// Memory from the driver, which is freed once it has been dropped and the device is idle.
#[derive(Debug)]
pub struct Allocation {
    handle: Option<Tracked<Address>>,
    device: Device,
    start: Address,
    bytes: usize,
    memory: Memory,
}

impl Allocation {
    /// Allocates at least one byte. Device memory has any contents, and pinned memory is zeroed.
    #[track_caller]
    pub fn new(device: &Device, bytes: usize, memory: Memory) -> Result<Self> {
        let is_full = |outcome: &Result<_>| {
            matches!(outcome, Err(Error::Backend { kind: BackendErrorKind::OutOfResources, .. }))
        };
        let is_possible = match memory {
            Memory::Pinned => comm_bytes::internal::check_headroom(bytes).is_ok(),
            _ => bytes <= device.info().memory,
        };
        let full = || {
            Error::out_of_memory(match memory {
                Memory::Pinned => format!("the host cannot pin {bytes} more bytes"),
                _ => format!(
                    "{device} has no room for {bytes} more bytes; it has {} in all",
                    device.info().memory
                ),
            })
        };
        if !is_possible {
            return Err(full());
        }
        sweep();
        let mut outcome = device.enter()?.allocate(bytes.max(1), memory);
        if is_full(&outcome) && reclaim(device) {
            outcome = device.enter()?.allocate(bytes.max(1), memory);
        }
        let start = if is_full(&outcome) { Err(full()) } else { outcome }?;
        let kind = if memory == Memory::Pinned { "pinned allocation" } else { "device allocation" };
        // SAFETY: this runs once no stream is busy. Exported memory is dropped only after its importers close.
        let handle =
            Tracked::new(device, kind, start, move |driver, start| unsafe { driver.free(start, memory) });
        if memory == Memory::Pinned {
            // SAFETY: it is host memory of that length, which nothing else knows yet.
            unsafe { (start as *mut u8).write_bytes(0, bytes) };
        }
        Ok(Self { handle: Some(handle), device: device.clone(), start, bytes, memory })
    }

    /// Its first byte.
    #[inline]
    pub fn start(&self) -> Address {
        self.start
    }

    /// Its length.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    /// A word of pinned memory, which is used in no other way.
    #[inline]
    pub(crate) fn word(&self, index: usize) -> &AtomicU64 {
        assert!(self.memory == Memory::Pinned && index < self.bytes / 8);
        // SAFETY: the word is aligned host memory that lives as long as `self`, and GPUs store it whole.
        unsafe { AtomicU64::from_ptr((self.start as *mut u64).add(index)) }
    }

    /// Gives it up, to be freed only once `is_unmapped` says that no other process has it open.
    pub(crate) fn free_when(&mut self, is_unmapped: impl Fn() -> bool + Send + 'static) {
        let start = self.start;
        if let Some(handle) = self.handle.take() {
            retire_when(&self.device, handle, move || is_unmapped() && !lock(&LOANS).contains_key(&start));
        }
    }

    /// Notes that it is kept on purpose until the process ends.
    pub(crate) fn unlist(&self) {
        self.handle.iter().for_each(Tracked::unlist);
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.free_when(|| true);
    }
}

/// How many loans each allocation has, by its start.
static LOANS: Mutex<BTreeMap<Address, usize>> = Mutex::new(BTreeMap::new());

/// Keeps the [`Allocation`] that starts at an address from being freed, if there is one.
#[derive(Debug)]
pub(crate) struct Loan(Address);

impl Loan {
    pub(crate) fn new(start: Address) -> Self {
        *lock(&LOANS).entry(start).or_default() += 1;
        Self(start)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let mut loans = lock(&LOANS);
        if let Some(count @ 2..) = loans.remove(&self.0) {
            loans.insert(self.0, count - 1);
        }
    }
}

/// A point in a stream's work.
#[derive(Debug)]
pub struct Event {
    handle: Tracked<RawEvent>,
    device: Device,
}

impl Event {
    /// An event that stands for no work yet.
    #[track_caller]
    pub fn new(device: &Device) -> Result<Self> {
        let raw = device.enter()?.create_event()?;
        // SAFETY: the tracker calls this once, and the driver lets pending work finish.
        let handle = Tracked::new(device, "event", raw, |driver, raw| unsafe { driver.destroy_event(raw) });
        Ok(Self { handle, device: device.clone() })
    }

    pub(crate) fn raw(&self) -> RawEvent {
        self.handle.raw()
    }

    /// Makes it stand for the work that is on `stream` now.
    pub fn record(&self, stream: &Stream) -> Result<()> {
        stream.check_device("record", &self.device)?;
        // SAFETY: both are alive, and of this device.
        unsafe { self.device.enter()?.record(self.raw(), stream.raw()) }
    }

    /// Makes later work on `stream` wait for that work.
    pub fn hold(&self, stream: &Stream) -> Result<()> {
        stream.check_device("wait", &self.device)?;
        // SAFETY: both are alive, and of this device.
        unsafe { self.device.enter()?.wait_event(stream.raw(), self.raw()) }
    }

    /// Whether that work is done.
    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: it is alive, and of this device.
        unsafe { self.device.enter()?.event_is_done(self.raw()) }
    }
}

/// Kernels on a device, which are unloaded once this has been dropped and the device is idle.
#[derive(Debug)]
pub struct Loaded {
    handle: Option<Tracked<RawModule>>,
    raw: RawModule,
    kernels: BTreeMap<CString, RawFunction>,
    device: Device,
}

impl Loaded {
    /// Loads `ptx` on CUDA, and compiles `source` on HIP.
    ///
    /// It looks every kernel up now, since a driver that loads one on first use waits for the device to do so.
    #[track_caller]
    pub fn new(device: &Device, ptx: &str, source: &str) -> Result<Self> {
        let (raw, names) = device.enter()?.load_module(device.number(), ptx, source)?;
        // SAFETY: this runs once no stream is busy.
        let handle = Tracked::new(device, "module", raw, |driver, raw| unsafe { driver.unload_module(raw) });
        let mut loaded = Self { handle: Some(handle), raw, kernels: BTreeMap::new(), device: device.clone() };
        for name in names {
            match loaded.function(&name) {
                Ok(kernel) => _ = loaded.kernels.insert(name, kernel),
                Err(Error::Backend { kind: BackendErrorKind::NotFound, .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(loaded)
    }

    /// A kernel, which is valid while `self` lives.
    pub fn function(&self, name: &CStr) -> Result<RawFunction> {
        if let Some(&kernel) = self.kernels.get(name) {
            return Ok(kernel);
        }
        // SAFETY: the module is alive, and of this device.
        unsafe { self.device.enter()?.function(self.raw, name) }
    }

    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    /// Notes that it is kept on purpose until the process ends.
    pub(crate) fn unlist(&self) {
        self.handle.iter().for_each(Tracked::unlist);
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        retire(&self.device, self.handle.take());
    }
}
