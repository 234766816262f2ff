//! The driver seam on CUDA.

#[cfg(test)]
mod checks;
mod load;
mod raw;

use std::ffi::{CStr, CString, c_int, c_uint, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use comm_backend::Library;
use comm_core::{Error, Result};
use cudarc::driver::sys::CUdevice_P2PAttribute::*;
use cudarc::driver::sys::CUpointer_attribute::*;
use cudarc::driver::sys::{self, CUdevice, CUmemorytype, CUresult};

pub(crate) use self::load::load;
pub(crate) use self::raw::SYMBOLS;
use self::raw::{Calls, Status, call};
use super::*;
use crate::compile::Compiler;

#[derive(Debug)]
pub(crate) struct Cuda {
    calls: Calls,
    library: Library,
    version: c_int,
    numbers: Vec<CUdevice>,
    devices: Vec<DeviceInfo>,
    /// The longest pitch that all of them take.
    max_pitch: usize,
    /// The user's choice of run-time compiler.
    nvrtc: Option<PathBuf>,
}

impl Cuda {
    /// Runs calls that would otherwise spoil the program's capture of some other stream.
    #[inline]
    fn beside_capture<R>(&self, calls: impl FnOnce() -> Result<R>) -> Result<R> {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as c_uint;
        // SAFETY: it exchanges one integer with the thread's own.
        let mut exchange =
            || unsafe { call!(self.calls, cuThreadExchangeStreamCaptureMode((&raw mut mode).cast())) };
        exchange()?;
        let outcome = calls();
        exchange().and(outcome)
    }

    #[inline]
    fn is_done(&self, call: &str, status: Status) -> Result<bool> {
        if status.is(CUresult::CUDA_ERROR_NOT_READY) {
            return Ok(false);
        }
        self.calls.check(call, status).map(|()| true)
    }
}

#[expect(unsafe_op_in_unsafe_fn, reason = "each unsafe method is a call that has the trait's contract")]
impl Driver for Cuda {
    fn vendor(&self) -> Vendor {
        Vendor::Cuda
    }

    fn version(&self) -> String {
        format!("{}.{}", self.version / 1000, self.version % 1000 / 10)
    }

    fn path(&self) -> &Path {
        self.library.path()
    }

    fn devices(&self) -> &[DeviceInfo] {
        &self.devices
    }

    fn access(&self, device: usize, peer: usize) -> Result<Access> {
        let has = |which| {
            let (mut value, from, to) = (0, self.numbers[device], self.numbers[peer]);
            // SAFETY: it writes one integer.
            unsafe { call!(self.calls, cuDeviceGetP2PAttribute(&mut value, which, from, to)) }
                .map(|()| value != 0)
        };
        if !has(CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED)? {
            return Ok(Access::None);
        }
        Ok(if has(CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED)? {
            Access::Atomics
        } else {
            Access::Plain
        })
    }

    fn flag_memory(&self) -> Memory {
        Memory::FineGrained
    }

    fn retain(&self, device: usize) -> Result<RawContext> {
        let mut context = null_mut();
        // SAFETY: it writes one handle.
        unsafe { call!(self.calls, cuDevicePrimaryCtxRetain(&mut context, self.numbers[device])) }?;
        Ok(RawContext(context as usize))
    }

    unsafe fn release(&self, device: usize) -> Result<()> {
        call!(self.calls, cuDevicePrimaryCtxRelease_v2(self.numbers[device]))
    }

    unsafe fn make_current(&self, context: RawContext) -> Result<Option<RawContext>> {
        let mut current = null_mut();
        call!(self.calls, cuCtxGetCurrent(&mut current))?;
        if current as usize == context.0 {
            return Ok(None);
        }
        call!(self.calls, cuCtxSetCurrent(context.0 as _))?;
        Ok((!current.is_null()).then_some(RawContext(current as usize)))
    }

    unsafe fn enable_peer(&self, peer: RawContext) -> Result<()> {
        match (self.calls.cuCtxEnablePeerAccess)(peer.0 as _, 0) {
            status if status.is(CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) => Ok(()),
            status => self.calls.check("cuCtxEnablePeerAccess", status),
        }
    }

    fn synchronize_device(&self) -> Result<()> {
        // SAFETY: it has no arguments.
        unsafe { call!(self.calls, cuCtxSynchronize()) }
    }

    fn flush_register(&self, _: usize) -> Option<Address> {
        None
    }

    fn allocate(&self, bytes: usize, memory: Memory) -> Result<Address> {
        const EVERYWHERE: c_uint = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        let (mut host, mut device) = (null_mut(), 0);
        // SAFETY: each writes one address.
        self.beside_capture(|| unsafe {
            match memory {
                Memory::Pinned => {
                    call!(self.calls, cuMemHostAlloc(&mut host, bytes, EVERYWHERE)).map(|()| host as _)
                }
                _ => call!(self.calls, cuMemAlloc_v2(&mut device, bytes)).map(|()| device),
            }
        })
    }

    unsafe fn free(&self, base: Address, memory: Memory) -> Result<()> {
        self.beside_capture(|| match memory {
            Memory::Pinned => call!(self.calls, cuMemFreeHost(base as _)),
            _ => call!(self.calls, cuMemFree_v2(base)),
        })
    }

    fn allocation_at(&self, address: Address) -> Result<Option<Extent>> {
        let (mut kind, mut device, mut base, mut bytes, mut id) =
            (0 as c_uint, -1 as c_int, 0 as Address, 0usize, 0u64);
        let mut which = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            CU_POINTER_ATTRIBUTE_BUFFER_ID,
        ];
        let mut answers: [*mut c_void; 5] = [
            (&raw mut kind).cast(),
            (&raw mut device).cast(),
            (&raw mut base).cast(),
            (&raw mut bytes).cast(),
            (&raw mut id).cast(),
        ];
        // SAFETY: each answer has the type of its attribute, and the address is not followed.
        unsafe {
            call!(self.calls, cuPointerGetAttributes(5, which.as_mut_ptr(), answers.as_mut_ptr(), address))
        }?;
        let is_held = kind == CUmemorytype::CU_MEMORYTYPE_DEVICE as c_uint
            && (base..base + bytes as u64).contains(&address);
        Ok(is_held.then_some(Extent { base, bytes, id, device: device as usize }))
    }

    unsafe fn export(&self, base: Address) -> Result<IpcHandle> {
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        call!(self.calls, cuIpcGetMemHandle(&mut handle, base))?;
        Ok(bytemuck::cast(handle.reserved))
    }

    unsafe fn import(&self, handle: &IpcHandle) -> Result<Address> {
        let (mut base, handle) = (0, sys::CUipcMemHandle { reserved: bytemuck::cast(*handle) });
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as c_uint;
        self.beside_capture(|| call!(self.calls, cuIpcOpenMemHandle_v2(&mut base, handle, flags)))
            .map(|()| base)
    }

    unsafe fn close(&self, base: Address) -> Result<()> {
        self.beside_capture(|| call!(self.calls, cuIpcCloseMemHandle(base)))
    }

    fn create_stream(&self, is_urgent: bool) -> Result<RawStream> {
        let (mut stream, mut least, mut greatest) = (null_mut(), 0, 0);
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as c_uint;
        // SAFETY: they write two integers and a handle.
        unsafe {
            call!(self.calls, cuCtxGetStreamPriorityRange(&mut least, &mut greatest))?;
            call!(
                self.calls,
                cuStreamCreateWithPriority(&mut stream, flags, if is_urgent { greatest } else { 0 })
            )?;
        }
        Ok(RawStream(stream as usize))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        call!(self.calls, cuStreamDestroy_v2(stream.0 as _))
    }

    unsafe fn stream_is_of(&self, stream: RawStream, context: RawContext) -> Result<bool> {
        let mut found = null_mut();
        call!(self.calls, cuStreamGetCtx(stream.0 as _, &mut found)).map(|()| found as usize == context.0)
    }

    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        let mut found: c_uint = 0;
        match (self.calls.cuStreamIsCapturing)(stream.0 as _, (&raw mut found).cast()) {
            status if status.is(CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) => Ok(true),
            status => (self.calls.check("cuStreamIsCapturing", status))
                .map(|()| found != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as c_uint),
        }
    }

    unsafe fn capture_of(&self, stream: RawStream) -> Result<Option<u64>> {
        use sys::CUstreamCaptureStatus::*;
        let (mut found, mut id, ask) = (0 as c_uint, 0, self.calls.cuStreamGetCaptureInfo_v2);
        let status = ask(stream.0 as _, (&raw mut found).cast(), &mut id, null_mut(), null_mut(), null_mut());
        if status.is(CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) {
            return Err(spoilt_capture());
        }
        self.calls.check("cuStreamGetCaptureInfo", status)?;
        match found {
            _ if found == CU_STREAM_CAPTURE_STATUS_NONE as c_uint => Ok(None),
            _ if found == CU_STREAM_CAPTURE_STATUS_ACTIVE as c_uint => Ok(Some(id)),
            _ => Err(spoilt_capture()),
        }
    }

    unsafe fn stream_is_done(&self, stream: RawStream) -> Result<bool> {
        self.beside_capture(|| self.is_done("cuStreamQuery", (self.calls.cuStreamQuery)(stream.0 as _)))
    }

    unsafe fn synchronize_stream(&self, stream: RawStream) -> Result<()> {
        self.beside_capture(|| call!(self.calls, cuStreamSynchronize(stream.0 as _)))
    }

    fn create_event(&self) -> Result<RawEvent> {
        let mut event = null_mut();
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as c_uint;
        // SAFETY: it writes one handle.
        unsafe { call!(self.calls, cuEventCreate(&mut event, flags)) }.map(|()| RawEvent(event as usize))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        call!(self.calls, cuEventDestroy_v2(event.0 as _))
    }

    unsafe fn record(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        call!(self.calls, cuEventRecord(event.0 as _, stream.0 as _))
    }

    unsafe fn event_is_done(&self, event: RawEvent) -> Result<bool> {
        self.beside_capture(|| self.is_done("cuEventQuery", (self.calls.cuEventQuery)(event.0 as _)))
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        call!(self.calls, cuStreamWaitEvent(stream.0 as _, event.0 as _, 0))
    }

    unsafe fn copy(&self, to: Address, from: Address, bytes: usize, stream: RawStream) -> Result<()> {
        call!(self.calls, cuMemcpyAsync(to, from, bytes, stream.0 as _))
    }

    unsafe fn copy_2d(
        &self,
        to: Pitched,
        from: Pitched,
        width: usize,
        rows: usize,
        stream: RawStream,
    ) -> Result<()> {
        if to.pitch.max(from.pitch) > self.max_pitch {
            // That is 2 GiB on today's GPUs, so such rows are few.
            let row_of = |side: Pitched, row: usize| side.start + (row * side.pitch) as u64;
            return (0..rows)
                .try_for_each(|row| self.copy(row_of(to, row), row_of(from, row), width, stream));
        }
        // Between device buffers the 2-D call may refuse any pitch that `cuMemAllocPitch` did not give. This does not.
        let copy = sys::CUDA_MEMCPY3D {
            srcXInBytes: 0,
            srcY: 0,
            srcZ: 0,
            srcLOD: 0,
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            srcHost: null(),
            srcDevice: from.start,
            srcArray: null_mut(),
            reserved0: null_mut(),
            srcPitch: from.pitch,
            srcHeight: rows,
            dstXInBytes: 0,
            dstY: 0,
            dstZ: 0,
            dstLOD: 0,
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            dstHost: null_mut(),
            dstDevice: to.start,
            dstArray: null_mut(),
            reserved1: null_mut(),
            dstPitch: to.pitch,
            dstHeight: rows,
            WidthInBytes: width,
            Height: rows,
            Depth: 1,
        };
        call!(self.calls, cuMemcpy3DAsync_v2(&copy, stream.0 as _))
    }

    unsafe fn fill(&self, to: Address, byte: u8, bytes: usize, stream: RawStream) -> Result<()> {
        call!(self.calls, cuMemsetD8Async(to, byte, bytes, stream.0 as _))
    }

    fn has_stream_values(&self, device: usize) -> Result<bool> {
        let which = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS;
        self.calls.attribute(which, self.numbers[device]).map(|value| value != 0)
    }

    unsafe fn write_value(&self, at: Address, value: u64, stream: RawStream) -> Result<()> {
        // Without flags, a system-wide fence comes before the store.
        call!(self.calls, cuStreamWriteValue64_v2(stream.0 as _, at, value, 0))
    }

    unsafe fn wait_value(&self, at: Address, value: u64, stream: RawStream) -> Result<()> {
        let flags = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ;
        call!(self.calls, cuStreamWaitValue64_v2(stream.0 as _, at, value, flags as c_uint))
    }

    fn load_module(&self, device: usize, ptx: &str, source: &str) -> Result<(RawModule, Vec<CString>)> {
        let image = if ptx.is_empty() {
            Compiler::nvrtc(self.nvrtc.as_deref(), self.into())?
                .compile(&self.devices[device].architecture, source)?
        } else {
            CString::new(ptx)
                .map_err(|_| Error::invalid("load_module", "the PTX holds a zero byte"))?
                .into_bytes_with_nul()
        };
        let mut module = null_mut();
        // SAFETY: the image is whole machine code, or text that ends with a zero. The call writes one handle.
        self.beside_capture(|| unsafe {
            call!(self.calls, cuModuleLoadData(&mut module, image.as_ptr().cast()))
        })?;
        Ok((RawModule(module as usize), image::kernel_names(&image)))
    }

    unsafe fn unload_module(&self, module: RawModule) -> Result<()> {
        self.beside_capture(|| call!(self.calls, cuModuleUnload(module.0 as _)))
    }

    unsafe fn function(&self, module: RawModule, name: &CStr) -> Result<RawFunction> {
        let mut function = null_mut();
        call!(self.calls, cuModuleGetFunction(&mut function, module.0 as _, name.as_ptr()))?;
        Ok(RawFunction(function as usize))
    }

    unsafe fn launch(
        &self,
        function: RawFunction,
        launch: Launch,
        arguments: &[*const c_void],
        stream: RawStream,
    ) -> Result<()> {
        let Launch { grid: [x, y, z], block: [u, v, w], shared_bytes } = launch;
        let (function, stream, arguments) = (function.0 as _, stream.0 as _, arguments.as_ptr() as _);
        call!(
            self.calls,
            cuLaunchKernel(function, x, y, z, u, v, w, shared_bytes, stream, arguments, null_mut())
        )
    }
}
