//! The C interface of HIP 5, 6 and 7. `checks.rs` compares all of it with the real headers.

#![expect(non_camel_case_types, non_upper_case_globals, reason = "these are the runtime's names")]

use std::ffi::{CStr, c_char, c_int, c_uint, c_ulonglong, c_void};

use comm_backend::Library;
use comm_core::{BackendErrorKind, Error, Result};

use crate::driver::{IpcHandle, RawEvent, RawFunction, RawModule, RawStream};

/// A status, which a newer runtime may give a value that is not known here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct hipError_t(pub(super) c_int);

pub(super) type hipStream_t = RawStream;
pub(super) type hipEvent_t = RawEvent;
pub(super) type hipModule_t = RawModule;
pub(super) type hipFunction_t = RawFunction;
pub(super) type hipIpcMemHandle_t = IpcHandle;
pub(super) type hipUUID = [u8; 16];
pub(super) type hipMemcpyKind = c_uint;
pub(super) type hipPointer_attribute = c_uint;
pub(super) type hipStreamCaptureMode = c_uint;
pub(super) type hipStreamCaptureStatus = c_uint;

/// Room for the properties of any version, which [`Version`] tells how to read.
pub(super) type hipDeviceProp_t = [u64; 256];

#[derive(Debug, Default)]
#[repr(C)]
pub(super) struct hipPointerAttribute_t {
    pub(super) memory_type: c_int,
    pub(super) device: c_int,
    rest: [u64; 3],
}

macro_rules! constants {
    ($($name:ident = $value:literal,)* ; $($status:ident = $code:literal,)*) => {
        $(pub(super) const $name: c_uint = $value;)*
        $(pub(super) const $status: hipError_t = hipError_t($code);)*

        #[cfg(test)]
        pub(super) const CONSTANTS: &[(&str, c_uint)] =
            &[$((stringify!($name), $value),)* $((stringify!($status), $code),)*];
    };
}

constants! {
    hipDeviceMallocFinegrained = 1,
    hipHostMallocPortable = 1,
    hipHostMallocMapped = 2,
    hipHostMallocCoherent = 0x4000_0000,
    hipStreamNonBlocking = 1,
    hipEventDisableTiming = 2,
    hipMemcpyDefault = 4,
    hipStreamCaptureModeRelaxed = 2,
    hipStreamCaptureStatusNone = 0,
    hipStreamCaptureStatusActive = 1,
    HIP_POINTER_ATTRIBUTE_BUFFER_ID = 7,
    ;
    hipSuccess = 0,
    hipErrorInvalidValue = 1,
    hipErrorOutOfMemory = 2,
    hipErrorNoDevice = 100,
    hipErrorInvalidDevice = 101,
    hipErrorNotFound = 500,
    hipErrorNotReady = 600,
    hipErrorPeerAccessAlreadyEnabled = 704,
    hipErrorNotSupported = 801,
    hipErrorStreamCaptureImplicit = 906,
}

/// RCCL keeps its flags in this kind of memory from the runtime that first had it, 5.7.31920.
pub(super) const hipDeviceMallocUncached: c_uint = 3;
pub(super) const FIRST_WITH_UNCACHED: c_int = 50_731_920;

/// The link type of AMD's own fabric, from hsa_ext_amd.h.
pub(super) const HSA_AMD_LINK_INFO_TYPE_XGMI: u32 = 4;

/// What differs between the major versions.
#[derive(Debug)]
pub(super) struct Version {
    /// `hipIpcMemLazyEnablePeerAccess`, the only flag with which a handle can be opened.
    pub(super) open_flags: c_uint,
    /// `hipMemoryTypeDevice`.
    pub(super) device_memory: c_int,
    /// The symbol behind `hipGetDeviceProperties`, and the offsets of fields in what that writes.
    pub(super) get_properties: &'static CStr,
    pub(super) multiprocessors: usize,
    pub(super) architecture: usize,
    pub(super) flush_register: usize,
}

impl Version {
    pub(super) fn of(major: c_int) -> Option<&'static Self> {
        match major {
            5 => Some(&Self {
                open_flags: 0,
                device_memory: 1,
                get_properties: c"hipGetDeviceProperties",
                multiprocessors: 336,
                architecture: 396,
                flush_register: 696,
            }),
            6 | 7 => Some(&Self {
                open_flags: 1,
                device_memory: 2,
                get_properties: c"hipGetDevicePropertiesR0600",
                multiprocessors: 388,
                architecture: 1160,
                flush_register: 1432,
            }),
            _ => None,
        }
    }
}

pub(super) type GetProperties = unsafe extern "C" fn(*mut hipDeviceProp_t, c_int) -> hipError_t;

/// The address of a call. hip-sys gives statuses as enums and has HIP 5's constants, so only its symbols are used.
#[cfg(feature = "link-hip")]
macro_rules! address {
    ($library:ident, $name:ident) => {{
        let _ = $library;
        hip_sys::hiprt::$name as *const c_void
    }};
}

#[cfg(not(feature = "link-hip"))]
macro_rules! address {
    ($library:ident, $name:ident) => {{
        let name = concat!(stringify!($name), "\0").as_bytes();
        $library.symbol::<*const c_void>(CStr::from_bytes_until_nul(name).unwrap_or_default())?
    }};
}

macro_rules! calls {
    ($($name:ident($($type:ty),*) -> $result:ty;)*) => {
        #[derive(Debug)]
        #[expect(non_snake_case, reason = "these are the runtime's names")]
        pub(super) struct Calls {
            $(pub(super) $name: unsafe extern "C" fn($($type),*) -> $result,)*
        }

        /// Each call's name, result and parameters.
        #[cfg(test)]
        pub(super) const SIGNATURES: &[(&str, &str, &[&str])] =
            &[$((stringify!($name), stringify!($result), &[$(stringify!($type)),*]),)*];

        impl Calls {
            pub(super) fn bind(library: &Library) -> Result<Self> {
                // SAFETY: the types are those of hip_runtime_api.h.
                unsafe {
                    Ok(Self {$(
                        $name: std::mem::transmute::<*const c_void, unsafe extern "C" fn($($type),*) -> $result>(
                            address!(library, $name),
                        ),
                    )*})
                }
            }
        }
    };
}

calls! {
    hipInit(c_uint) -> hipError_t;
    hipRuntimeGetVersion(*mut c_int) -> hipError_t;
    hipGetErrorString(hipError_t) -> *const c_char;
    hipGetLastError() -> hipError_t;
    hipGetDeviceCount(*mut c_int) -> hipError_t;
    hipDeviceGetName(*mut c_char, c_int, c_int) -> hipError_t;
    hipDeviceGetUuid(*mut hipUUID, c_int) -> hipError_t;
    hipDeviceGetPCIBusId(*mut c_char, c_int, c_int) -> hipError_t;
    hipDeviceTotalMem(*mut usize, c_int) -> hipError_t;
    hipDeviceCanAccessPeer(*mut c_int, c_int, c_int) -> hipError_t;
    hipExtGetLinkTypeAndHopCount(c_int, c_int, *mut u32, *mut u32) -> hipError_t;
    hipGetDevice(*mut c_int) -> hipError_t;
    hipSetDevice(c_int) -> hipError_t;
    hipDeviceEnablePeerAccess(c_int, c_uint) -> hipError_t;
    hipDeviceSynchronize() -> hipError_t;
    hipMalloc(*mut *mut c_void, usize) -> hipError_t;
    hipExtMallocWithFlags(*mut *mut c_void, usize, c_uint) -> hipError_t;
    hipHostMalloc(*mut *mut c_void, usize, c_uint) -> hipError_t;
    hipFree(*mut c_void) -> hipError_t;
    hipHostFree(*mut c_void) -> hipError_t;
    hipPointerGetAttributes(*mut hipPointerAttribute_t, *const c_void) -> hipError_t;
    hipPointerGetAttribute(*mut c_void, hipPointer_attribute, *mut c_void) -> hipError_t;
    hipMemGetAddressRange(*mut *mut c_void, *mut usize, *mut c_void) -> hipError_t;
    hipIpcGetMemHandle(*mut hipIpcMemHandle_t, *mut c_void) -> hipError_t;
    hipIpcOpenMemHandle(*mut *mut c_void, hipIpcMemHandle_t, c_uint) -> hipError_t;
    hipIpcCloseMemHandle(*mut c_void) -> hipError_t;
    hipDeviceGetStreamPriorityRange(*mut c_int, *mut c_int) -> hipError_t;
    hipStreamCreateWithPriority(*mut hipStream_t, c_uint, c_int) -> hipError_t;
    hipStreamDestroy(hipStream_t) -> hipError_t;
    hipGetStreamDeviceId(hipStream_t) -> c_int;
    hipStreamQuery(hipStream_t) -> hipError_t;
    hipStreamSynchronize(hipStream_t) -> hipError_t;
    hipStreamWaitEvent(hipStream_t, hipEvent_t, c_uint) -> hipError_t;
    hipStreamIsCapturing(hipStream_t, *mut hipStreamCaptureStatus) -> hipError_t;
    hipStreamGetCaptureInfo(hipStream_t, *mut hipStreamCaptureStatus, *mut c_ulonglong) -> hipError_t;
    hipThreadExchangeStreamCaptureMode(*mut hipStreamCaptureMode) -> hipError_t;
    hipEventCreateWithFlags(*mut hipEvent_t, c_uint) -> hipError_t;
    hipEventDestroy(hipEvent_t) -> hipError_t;
    hipEventRecord(hipEvent_t, hipStream_t) -> hipError_t;
    hipEventQuery(hipEvent_t) -> hipError_t;
    hipMemcpyAsync(*mut c_void, *const c_void, usize, hipMemcpyKind, hipStream_t) -> hipError_t;
    hipMemcpy2DAsync(
        *mut c_void, usize, *const c_void, usize, usize, usize, hipMemcpyKind, hipStream_t
    ) -> hipError_t;
    hipMemsetAsync(*mut c_void, c_int, usize, hipStream_t) -> hipError_t;
    hipModuleLoadData(*mut hipModule_t, *const c_void) -> hipError_t;
    hipModuleUnload(hipModule_t) -> hipError_t;
    hipModuleGetFunction(*mut hipFunction_t, hipModule_t, *const c_char) -> hipError_t;
    hipModuleLaunchKernel(
        hipFunction_t, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, hipStream_t, *mut *mut c_void,
        *mut *mut c_void
    ) -> hipError_t;
}

impl Calls {
    #[inline]
    pub(super) fn check(&self, call: &str, status: hipError_t) -> Result<()> {
        if status == hipSuccess { Ok(()) } else { Err(self.error(call, status)) }
    }

    /// HIP keeps a thread's last failure, and the program would take it for that of its own next launch.
    pub(super) fn forget_failure(&self) {
        // SAFETY: it takes nothing.
        unsafe { (self.hipGetLastError)() };
    }

    #[cold]
    fn error(&self, call: &str, status: hipError_t) -> Error {
        self.forget_failure();
        // SAFETY: the runtime gives a static string.
        let meaning = unsafe { (self.hipGetErrorString)(status).as_ref().map(|text| CStr::from_ptr(text)) };
        let meaning = meaning.unwrap_or(c"unknown error").to_string_lossy();
        let kind = match status {
            hipErrorOutOfMemory => BackendErrorKind::OutOfResources,
            hipErrorNoDevice | hipErrorNotFound => BackendErrorKind::NotFound,
            hipErrorInvalidValue | hipErrorInvalidDevice => BackendErrorKind::InvalidArgument,
            hipErrorNotSupported => BackendErrorKind::Unsupported,
            _ => BackendErrorKind::Other,
        };
        let mut detail = format!("HIP's {call} failed with status {}: {meaning}", status.0);
        if call.starts_with("hipIpc") {
            const MODE: &str = "HSA_ENABLE_IPC_MODE_LEGACY";
            let value = std::env::var_os(MODE).map_or("unset".to_owned(), |value| format!("{value:?}"));
            detail += &format!("; {MODE} is {value}, and the kernel's driver may need another value");
        }
        Error::backend("HIP", kind, status.0, detail)
    }
}

/// Makes a call, and turns its status into a `Result`.
macro_rules! call {
    ($hip:expr, $name:ident($($argument:expr),*)) => {
        $hip.calls.check(stringify!($name), ($hip.calls.$name)($($argument),*))
    };
}
pub(super) use call;
