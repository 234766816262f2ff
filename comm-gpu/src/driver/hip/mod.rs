//! The driver seam on HIP, where a device's number stands for its context.
//!
//! HIP's own waits and stores on a stream are kernels, and ones that the host cannot stop. So they are not bound.

#[cfg(test)]
mod checks;
mod load;
mod raw;

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::Mutex;

use comm_backend::Library;
use comm_core::Result;

pub(crate) use self::load::load;
use self::raw::*;
use super::*;
use crate::compile::Compiler;

#[derive(Debug)]
pub(crate) struct Hip {
    calls: Calls,
    library: Library,
    /// The major and the minor version.
    release: (c_int, c_int),
    version: &'static Version,
    flag_memory: Memory,
    devices: Vec<DeviceInfo>,
    flush_registers: Vec<Option<Address>>,
}

impl Hip {
    /// Runs calls that would otherwise spoil the program's capture of some other stream.
    #[inline]
    fn beside_capture<R>(&self, calls: impl FnOnce() -> Result<R>) -> Result<R> {
        let mut mode = hipStreamCaptureModeRelaxed;
        // SAFETY: it exchanges one integer with the thread's own.
        let mut exchange = || unsafe { call!(self, hipThreadExchangeStreamCaptureMode(&mut mode)) };
        exchange()?;
        let outcome = calls();
        exchange().and(outcome)
    }

    /// Whether a call succeeded, where `harmless` is an answer too.
    #[inline]
    fn unless(&self, harmless: hipError_t, call: &str, status: hipError_t) -> Result<bool> {
        if status != harmless {
            return self.calls.check(call, status).map(|()| true);
        }
        if harmless != hipErrorNotReady {
            self.calls.forget_failure();
        }
        Ok(false)
    }
}

/// HIP does not promise to copy a module's image, so one copy of each stays for the life of the process.
fn keep(code: Vec<u8>) -> &'static [u8] {
    static IMAGES: Mutex<BTreeSet<&[u8]>> = Mutex::new(BTreeSet::new());
    let mut images = crate::tracker::lock(&IMAGES);
    let image = images.get(&code[..]).copied().unwrap_or_else(|| code.leak());
    images.insert(image);
    image
}

#[expect(unsafe_op_in_unsafe_fn, reason = "each unsafe method is a call that has the trait's contract")]
impl Driver for Hip {
    fn vendor(&self) -> Vendor {
        Vendor::Hip
    }

    fn version(&self) -> String {
        format!("{}.{}", self.release.0, self.release.1)
    }

    fn path(&self) -> &Path {
        self.library.path()
    }

    fn devices(&self) -> &[DeviceInfo] {
        &self.devices
    }

    fn access(&self, device: usize, peer: usize) -> Result<Access> {
        let mut can = 0;
        // SAFETY: it writes one integer.
        unsafe { call!(self, hipDeviceCanAccessPeer(&mut can, device as _, peer as _)) }?;
        // Whether PCIe carries atomics between two devices depends on the switches, and HIP does not say.
        Ok(match can {
            0 => Access::None,
            _ if self.share_a_fabric(device, peer) => Access::Atomics,
            _ => Access::Plain,
        })
    }

    fn flag_memory(&self) -> Memory {
        self.flag_memory
    }

    fn retain(&self, device: usize) -> Result<RawContext> {
        Ok(RawContext(device))
    }

    unsafe fn release(&self, _: usize) -> Result<()> {
        Ok(())
    }

    unsafe fn make_current(&self, context: RawContext) -> Result<Option<RawContext>> {
        let mut current = 0;
        call!(self, hipGetDevice(&mut current))?;
        if current as usize == context.0 {
            return Ok(None);
        }
        call!(self, hipSetDevice(context.0 as _)).map(|()| Some(RawContext(current as usize)))
    }

    unsafe fn enable_peer(&self, peer: RawContext) -> Result<()> {
        let status = (self.calls.hipDeviceEnablePeerAccess)(peer.0 as _, 0);
        self.unless(hipErrorPeerAccessAlreadyEnabled, "hipDeviceEnablePeerAccess", status).map(drop)
    }

    fn synchronize_device(&self) -> Result<()> {
        // SAFETY: it takes nothing.
        unsafe { call!(self, hipDeviceSynchronize()) }
    }

    fn flush_register(&self, device: usize) -> Option<Address> {
        self.flush_registers[device]
    }

    fn allocate(&self, bytes: usize, memory: Memory) -> Result<Address> {
        let mut base = null_mut();
        let pinned = hipHostMallocPortable | hipHostMallocMapped | hipHostMallocCoherent;
        // SAFETY: each writes one pointer.
        self.beside_capture(|| unsafe {
            match memory {
                Memory::Device => call!(self, hipMalloc(&mut base, bytes)),
                Memory::FineGrained => {
                    call!(self, hipExtMallocWithFlags(&mut base, bytes, hipDeviceMallocFinegrained))
                }
                Memory::Uncached => {
                    call!(self, hipExtMallocWithFlags(&mut base, bytes, hipDeviceMallocUncached))
                }
                Memory::Pinned => call!(self, hipHostMalloc(&mut base, bytes, pinned)),
            }
        })?;
        Ok(base as Address)
    }

    unsafe fn free(&self, base: Address, memory: Memory) -> Result<()> {
        self.beside_capture(|| match memory {
            Memory::Pinned => call!(self, hipHostFree(base as _)),
            _ => call!(self, hipFree(base as _)),
        })
    }

    fn allocation_at(&self, address: Address) -> Result<Option<Extent>> {
        let (mut about, mut base, mut bytes, mut id) =
            (hipPointerAttribute_t::default(), null_mut(), 0, 0u64);
        // SAFETY: the calls write what they are given, and do not follow the address. The runtime writes only
        // the low half of the id, but there is room for all of CUDA's.
        unsafe {
            // HIP 5 refuses memory that it does not know, where later versions give it a type of its own.
            let status = (self.calls.hipPointerGetAttributes)(&mut about, address as _);
            let is_known = self.unless(hipErrorInvalidValue, "hipPointerGetAttributes", status)?;
            if !is_known || about.memory_type != self.version.device_memory {
                return Ok(None);
            }
            call!(self, hipMemGetAddressRange(&mut base, &mut bytes, address as _))?;
            call!(
                self,
                hipPointerGetAttribute((&raw mut id).cast(), HIP_POINTER_ATTRIBUTE_BUFFER_ID, address as _)
            )?;
        }
        let (base, device) = (base as Address, about.device as usize);
        Ok((base..base + bytes as u64).contains(&address).then_some(Extent { base, bytes, id, device }))
    }

    unsafe fn export(&self, base: Address) -> Result<IpcHandle> {
        let mut handle = IpcHandle([0; 64]);
        call!(self, hipIpcGetMemHandle(&mut handle, base as _)).map(|()| handle)
    }

    unsafe fn import(&self, handle: &IpcHandle) -> Result<Address> {
        let mut base = null_mut();
        self.beside_capture(|| call!(self, hipIpcOpenMemHandle(&mut base, *handle, self.version.open_flags)))
            .map(|()| base as Address)
    }

    unsafe fn close(&self, base: Address) -> Result<()> {
        self.beside_capture(|| call!(self, hipIpcCloseMemHandle(base as _)))
    }

    fn create_stream(&self, is_urgent: bool) -> Result<RawStream> {
        let (mut stream, mut lowest, mut priority) = (RawStream(0), 0, 0);
        // SAFETY: they write two integers and a handle.
        unsafe {
            if is_urgent {
                call!(self, hipDeviceGetStreamPriorityRange(&mut lowest, &mut priority))?;
            }
            call!(self, hipStreamCreateWithPriority(&mut stream, hipStreamNonBlocking, priority))
                .map(|()| stream)
        }
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        call!(self, hipStreamDestroy(stream))
    }

    unsafe fn stream_is_of(&self, stream: RawStream, context: RawContext) -> Result<bool> {
        Ok((self.calls.hipGetStreamDeviceId)(stream) == context.0 as c_int)
    }

    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        let mut found = hipStreamCaptureStatusNone;
        let status = (self.calls.hipStreamIsCapturing)(stream, &mut found);
        let is_known = self.unless(hipErrorStreamCaptureImplicit, "hipStreamIsCapturing", status)?;
        Ok(!is_known || found != hipStreamCaptureStatusNone)
    }

    unsafe fn capture_of(&self, stream: RawStream) -> Result<Option<u64>> {
        // Early releases refuse to give the details of the default stream.
        if !self.is_capturing(stream)? {
            return Ok(None);
        }
        let (mut found, mut id) = (hipStreamCaptureStatusNone, 0);
        let asked = call!(self, hipStreamGetCaptureInfo(stream, &mut found, &mut id));
        if asked.is_ok() && found == hipStreamCaptureStatusActive {
            Ok(Some(id))
        } else {
            Err(spoilt_capture())
        }
    }

    unsafe fn stream_is_done(&self, stream: RawStream) -> Result<bool> {
        self.beside_capture(|| {
            self.unless(hipErrorNotReady, "hipStreamQuery", (self.calls.hipStreamQuery)(stream))
        })
    }

    unsafe fn synchronize_stream(&self, stream: RawStream) -> Result<()> {
        self.beside_capture(|| call!(self, hipStreamSynchronize(stream)))
    }

    fn create_event(&self) -> Result<RawEvent> {
        let mut event = RawEvent(0);
        // SAFETY: it writes one handle.
        unsafe { call!(self, hipEventCreateWithFlags(&mut event, hipEventDisableTiming)) }.map(|()| event)
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        call!(self, hipEventDestroy(event))
    }

    unsafe fn record(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        call!(self, hipEventRecord(event, stream))
    }

    unsafe fn event_is_done(&self, event: RawEvent) -> Result<bool> {
        self.beside_capture(|| {
            self.unless(hipErrorNotReady, "hipEventQuery", (self.calls.hipEventQuery)(event))
        })
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        call!(self, hipStreamWaitEvent(stream, event, 0))
    }

    unsafe fn copy(&self, to: Address, from: Address, bytes: usize, stream: RawStream) -> Result<()> {
        call!(self, hipMemcpyAsync(to as _, from as _, bytes, hipMemcpyDefault, stream))
    }

    unsafe fn copy_2d(
        &self,
        to: Pitched,
        from: Pitched,
        width: usize,
        rows: usize,
        stream: RawStream,
    ) -> Result<()> {
        let (target, source) = (to.start as _, from.start as _);
        call!(
            self,
            hipMemcpy2DAsync(target, to.pitch, source, from.pitch, width, rows, hipMemcpyDefault, stream)
        )
    }

    unsafe fn fill(&self, to: Address, byte: u8, bytes: usize, stream: RawStream) -> Result<()> {
        call!(self, hipMemsetAsync(to as _, byte.into(), bytes, stream))
    }

    fn load_module(&self, device: usize, _: &str, source: &str) -> Result<(RawModule, Vec<CString>)> {
        let compiler = Compiler::hiprtc(self.library.path(), self.release.0)?;
        let code = keep(compiler.compile(&self.devices[device].architecture, source)?);
        let mut module = RawModule(0);
        // SAFETY: the code object is whole and is never freed, and the call writes one handle.
        self.beside_capture(|| unsafe { call!(self, hipModuleLoadData(&mut module, code.as_ptr().cast())) })?;
        Ok((module, image::kernel_names(code)))
    }

    unsafe fn unload_module(&self, module: RawModule) -> Result<()> {
        self.beside_capture(|| call!(self, hipModuleUnload(module)))
    }

    unsafe fn function(&self, module: RawModule, name: &CStr) -> Result<RawFunction> {
        let mut function = RawFunction(0);
        call!(self, hipModuleGetFunction(&mut function, module, name.as_ptr())).map(|()| function)
    }

    unsafe fn launch(
        &self,
        function: RawFunction,
        launch: Launch,
        arguments: &[*const c_void],
        stream: RawStream,
    ) -> Result<()> {
        let ([x, y, z], [u, v, w], arguments) = (launch.grid, launch.block, arguments.as_ptr() as _);
        call!(
            self,
            hipModuleLaunchKernel(
                function,
                x,
                y,
                z,
                u,
                v,
                w,
                launch.shared_bytes,
                stream,
                arguments,
                null_mut()
            )
        )
    }
}
