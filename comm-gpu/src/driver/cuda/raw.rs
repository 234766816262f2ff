//! The calls of the CUDA driver, with cudarc's types.
//!
//! The compiler checks each signature against cudarc's. The symbols come from unicomm's finder, for the
//! reasons under "cudarc" in docs/gpu.md.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use comm_backend::Library;
use comm_core::{BackendErrorKind, Error, Result};
use cudarc::driver::sys::{self, *};

/// A `CUresult`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct Status(pub(super) c_int);

impl Status {
    pub(super) fn is(self, known: CUresult) -> bool {
        self.0 == known as c_int
    }

    fn kind(self) -> BackendErrorKind {
        use CUresult::*;
        let is_any = |known: &[CUresult]| known.iter().any(|&known| self.is(known));
        if is_any(&[CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, CUDA_ERROR_TOO_MANY_PEERS])
        {
            BackendErrorKind::OutOfResources
        } else if is_any(&[CUDA_ERROR_NO_DEVICE, CUDA_ERROR_NOT_FOUND]) {
            BackendErrorKind::NotFound
        } else if is_any(&[CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_INVALID_HANDLE, CUDA_ERROR_INVALID_PTX]) {
            BackendErrorKind::InvalidArgument
        } else if is_any(&[
            CUDA_ERROR_STUB_LIBRARY,
            CUDA_ERROR_NOT_SUPPORTED,
            CUDA_ERROR_NO_BINARY_FOR_GPU,
            CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
            CUDA_ERROR_PEER_ACCESS_UNSUPPORTED,
        ]) {
            BackendErrorKind::Unsupported
        } else if self.is(CUDA_ERROR_NOT_PERMITTED) {
            BackendErrorKind::PermissionDenied
        } else {
            BackendErrorKind::Other
        }
    }
}

macro_rules! calls {
    ($($name:ident($($type:ty),*);)*) => {
        #[derive(Debug)]
        #[expect(non_snake_case, reason = "these are the driver's names")]
        pub(super) struct Calls {
            $(pub(super) $name: unsafe extern "C" fn($($type),*) -> Status,)*
            cuGetErrorString: unsafe extern "C" fn(Status, *mut *const c_char) -> Status,
        }

        $(const _: unsafe fn($($type),*) -> CUresult = sys::$name;)*
        const _: unsafe fn(CUresult, *mut *const c_char) -> CUresult = sys::cuGetErrorString;

        /// Every symbol that is bound.
        pub(crate) const SYMBOLS: &[&CStr] = &[$(symbol(concat!(stringify!($name), "\0")),)* c"cuGetErrorString"];

        #[cfg(test)]
        pub(super) const SIGNATURES: &[(&str, &[&str])] = &[$((stringify!($name), &[$(stringify!($type)),*]),)*];

        impl Calls {
            pub(super) fn bind(library: &Library) -> Result<Self> {
                // SAFETY: the types are cudarc's, which are generated from cuda.h.
                unsafe {
                    Ok(Self {
                        $($name: library.symbol(symbol(concat!(stringify!($name), "\0")))?,)*
                        cuGetErrorString: library.symbol(c"cuGetErrorString")?,
                    })
                }
            }
        }
    };
}

const fn symbol(name: &str) -> &CStr {
    match CStr::from_bytes_with_nul(name.as_bytes()) {
        Ok(name) => name,
        Err(_) => panic!("a symbol ends with its only zero"),
    }
}

calls! {
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDeviceGetUuid_v2(*mut CUuuid, CUdevice);
    cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
    cuDeviceTotalMem_v2(*mut usize, CUdevice);
    cuDeviceGetP2PAttribute(*mut c_int, CUdevice_P2PAttribute, CUdevice, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuCtxGetCurrent(*mut CUcontext);
    cuCtxSetCurrent(CUcontext);
    cuCtxEnablePeerAccess(CUcontext, c_uint);
    cuCtxSynchronize();
    cuCtxGetStreamPriorityRange(*mut c_int, *mut c_int);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemFreeHost(*mut c_void);
    cuPointerGetAttributes(c_uint, *mut CUpointer_attribute, *mut *mut c_void, CUdeviceptr);
    cuIpcGetMemHandle(*mut CUipcMemHandle, CUdeviceptr);
    cuIpcOpenMemHandle_v2(*mut CUdeviceptr, CUipcMemHandle, c_uint);
    cuIpcCloseMemHandle(CUdeviceptr);
    cuStreamCreateWithPriority(*mut CUstream, c_uint, c_int);
    cuStreamDestroy_v2(CUstream);
    cuStreamGetCtx(CUstream, *mut CUcontext);
    cuThreadExchangeStreamCaptureMode(*mut CUstreamCaptureMode);
    cuStreamIsCapturing(CUstream, *mut CUstreamCaptureStatus);
    cuStreamGetCaptureInfo_v2(
        CUstream, *mut CUstreamCaptureStatus, *mut u64, *mut CUgraph, *mut *const CUgraphNode, *mut usize
    );
    cuStreamQuery(CUstream);
    cuStreamSynchronize(CUstream);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuStreamWriteValue64_v2(CUstream, CUdeviceptr, u64, c_uint);
    cuStreamWaitValue64_v2(CUstream, CUdeviceptr, u64, c_uint);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventDestroy_v2(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuEventQuery(CUevent);
    cuMemcpyAsync(CUdeviceptr, CUdeviceptr, usize, CUstream);
    cuMemcpy3DAsync_v2(*const CUDA_MEMCPY3D, CUstream);
    cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleUnload(CUmodule);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void,
        *mut *mut c_void
    );
}

impl Calls {
    pub(super) fn attribute(&self, which: CUdevice_attribute, device: CUdevice) -> Result<c_int> {
        let mut value = 0;
        // SAFETY: it writes one integer.
        self.check("cuDeviceGetAttribute", unsafe { (self.cuDeviceGetAttribute)(&mut value, which, device) })
            .map(|()| value)
    }

    #[inline]
    pub(super) fn check(&self, call: &str, status: Status) -> Result<()> {
        if status.0 == 0 { Ok(()) } else { Err(self.error(call, status)) }
    }

    #[cold]
    fn error(&self, call: &str, status: Status) -> Error {
        let mut text = std::ptr::null();
        // SAFETY: the driver gives a static string, or fails.
        let meaning = unsafe {
            let is_known = (self.cuGetErrorString)(status, &mut text).0 == 0 && !text.is_null();
            if is_known { CStr::from_ptr(text).to_string_lossy() } else { "unknown error".into() }
        };
        let detail = format!("CUDA's {call} failed with status {}: {meaning}", status.0);
        Error::backend("CUDA", status.kind(), status.0, detail)
    }
}

/// Makes a call, and turns its status into a `Result`.
macro_rules! call {
    ($calls:expr, $name:ident($($argument:expr),*)) => {
        $calls.check(stringify!($name), ($calls.$name)($($argument),*))
    };
}
pub(super) use call;
