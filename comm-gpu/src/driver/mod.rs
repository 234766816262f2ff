//! The seam below which CUDA and HIP differ.

mod choice;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
#[cfg(feature = "hip")]
mod hip;
#[cfg(any(feature = "cuda", feature = "hip"))]
mod image;
mod types;

use std::ffi::{CStr, CString, c_void};
use std::fmt;
use std::path::Path;

use comm_core::{BackendErrorKind, Error, Result};

pub use self::choice::{VENDORS, choose, driver};
pub use self::types::*;

/// A vendor's driver, initialized and with at least one device. It stays loaded.
///
/// A method that takes no device acts on the one that is current on this thread. A status of failure is
/// `Error::Backend`, of the kind `OutOfResources` if memory ran out.
///
/// Only `synchronize_device`, and what cannot be captured on a stream that is being captured, spoil a capture.
///
/// Allocating, freeing, making a stream, loading a module and the first look-up of a kernel may wait for the whole
/// device. While code is being loaded, every call of other threads may be blocked too.
///
/// # Safety
///
/// The unsafe methods share one contract. Each handle is alive and belongs to the current device. Each
/// range of addresses lies in one allocation or mapping, until the work queued on it is done. What is
/// freed, closed or destroyed is not used again.
#[expect(clippy::missing_safety_doc, reason = "the trait states one contract for all its methods")]
pub trait Driver: fmt::Debug + Send + Sync {
    /// Whose driver it is.
    fn vendor(&self) -> Vendor;
    /// Its version, such as `12.4`.
    fn version(&self) -> String;
    /// The file that was loaded.
    fn path(&self) -> &Path;
    /// The devices that this process can see, in the order of their numbers.
    fn devices(&self) -> &[DeviceInfo];
    /// What kernels on `device` can do in the memory of `peer`, another device.
    fn access(&self, device: usize, peer: usize) -> Result<Access>;
    /// The kind of memory for flags that running kernels watch.
    fn flag_memory(&self) -> Memory;

    /// Keeps the primary context of `device` alive until `release`.
    fn retain(&self, device: usize) -> Result<RawContext>;
    /// Undoes one `retain`.
    unsafe fn release(&self, device: usize) -> Result<()>;
    /// Makes `context` current on this thread. Returns the one to put back, if another was current.
    unsafe fn make_current(&self, context: RawContext) -> Result<Option<RawContext>>;
    /// Lets the current device reach the memory of `peer`, a context of this process. May be repeated.
    unsafe fn enable_peer(&self, peer: RawContext) -> Result<()>;
    /// Waits for all work on the current device.
    fn synchronize_device(&self) -> Result<()>;
    /// The register to which a peer or the host writes 1, so that writes that came over PCIe become
    /// visible to the device, if it needs that.
    fn flush_register(&self, device: usize) -> Option<Address>;

    /// Allocates `bytes`, which is not zero, aligned to 256 and with any contents.
    fn allocate(&self, bytes: usize, memory: Memory) -> Result<Address>;
    /// Frees an allocation of that kind, which no other process has open.
    unsafe fn free(&self, base: Address, memory: Memory) -> Result<()>;
    /// The allocation of device memory that holds an address. It may be asked during a capture.
    fn allocation_at(&self, address: Address) -> Result<Option<Extent>>;
    /// The device whose memory holds all of a range, or `None` if it is not in one allocation of device memory.
    fn device_of(&self, start: Address, bytes: usize) -> Result<Option<usize>> {
        let holds_all = |found: &Extent| bytes <= found.bytes - (start - found.base) as usize;
        Ok(self.allocation_at(start)?.filter(holds_all).map(|found| found.device))
    }
    /// Names an allocation of device memory for other processes.
    unsafe fn export(&self, base: Address) -> Result<IpcHandle>;
    /// Maps an allocation of another process.
    unsafe fn import(&self, handle: &IpcHandle) -> Result<Address>;
    /// Undoes `import`.
    unsafe fn close(&self, base: Address) -> Result<()>;

    /// Makes a stream that does not wait for the default one. An urgent one has the highest priority.
    fn create_stream(&self, is_urgent: bool) -> Result<RawStream>;
    /// Destroys a stream once its work is done, without waiting for that.
    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()>;
    /// Whether a live stream of any device belongs to `context`.
    unsafe fn stream_is_of(&self, stream: RawStream, context: RawContext) -> Result<bool>;
    /// Whether work on a stream would be captured into a graph, or would spoil a capture.
    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool>;
    /// The id of the capture that would take work on a stream. No two captures of a process have the same.
    /// It is an error if that capture is spoilt, or if the work would spoil one.
    unsafe fn capture_of(&self, stream: RawStream) -> Result<Option<u64>>;
    /// Whether all work on a stream that is not being captured is done.
    unsafe fn stream_is_done(&self, stream: RawStream) -> Result<bool>;
    /// Waits for all work on a stream.
    unsafe fn synchronize_stream(&self, stream: RawStream) -> Result<()>;

    /// Makes an event, which keeps no time.
    fn create_event(&self) -> Result<RawEvent>;
    /// Destroys an event, without waiting for it.
    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()>;
    /// Makes `event` stand for the work that is on `stream` now.
    unsafe fn record(&self, event: RawEvent, stream: RawStream) -> Result<()>;
    /// Whether that work is done.
    unsafe fn event_is_done(&self, event: RawEvent) -> Result<bool>;
    /// Makes later work on `stream` wait for that work.
    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()>;

    /// Queues a copy between ranges that do not overlap, in any memory: host, device or mapped.
    unsafe fn copy(&self, to: Address, from: Address, bytes: usize, stream: RawStream) -> Result<()>;
    /// Likewise for `rows` rows of `width` bytes. Neither is zero, and no pitch is less than `width`.
    unsafe fn copy_2d(
        &self,
        to: Pitched,
        from: Pitched,
        width: usize,
        rows: usize,
        stream: RawStream,
    ) -> Result<()>;
    /// Queues the setting of every byte of a range of device memory.
    unsafe fn fill(&self, to: Address, byte: u8, bytes: usize, stream: RawStream) -> Result<()>;

    /// Whether streams on `device` can store to and wait for a `u64` with no kernel. Only then do the next two work.
    fn has_stream_values(&self, _device: usize) -> Result<bool> {
        Ok(false)
    }
    /// Queues a store that is visible everywhere only after the stream's earlier writes.
    unsafe fn write_value(&self, _at: Address, _value: u64, _stream: RawStream) -> Result<()> {
        Err(no_stream_values())
    }
    /// Holds a stream until a word of pinned memory is the value or more. Both are below 2^63.
    unsafe fn wait_value(&self, _at: Address, _value: u64, _stream: RawStream) -> Result<()> {
        Err(no_stream_values())
    }

    /// Loads kernels on `device`, the current one. CUDA takes the PTX, and HIP compiles the source. It also gives
    /// names among which are those of all the kernels.
    fn load_module(&self, device: usize, ptx: &str, source: &str) -> Result<(RawModule, Vec<CString>)>;
    /// Unloads a module whose kernels are not running.
    unsafe fn unload_module(&self, module: RawModule) -> Result<()>;
    /// Finds a kernel, which lives as long as its module.
    unsafe fn function(&self, module: RawModule, name: &CStr) -> Result<RawFunction>;
    /// Queues a kernel. `arguments` points to each of its parameters, which are copied at once.
    unsafe fn launch(
        &self,
        function: RawFunction,
        launch: Launch,
        arguments: &[*const c_void],
        stream: RawStream,
    ) -> Result<()>;
}

#[cfg(any(feature = "cuda", feature = "hip"))]
#[cold]
fn spoilt_capture() -> Error {
    let detail = "the stream's capture into a graph has been invalidated by an earlier call, or it is the \
                  default stream while another is being captured; end the capture";
    Error::invalid("queuing work on a GPU", detail)
}

fn no_stream_values() -> Error {
    Error::backend("GPU", BackendErrorKind::Unsupported, 0, "streams cannot store to or wait for a word")
}
