//! The C interface that NCCL and RCCL share. `tests/nccl.rs` compares all of it with the real headers.

#![expect(non_camel_case_types, non_snake_case, non_upper_case_globals, reason = "these are NCCL's names")]
#![expect(missing_docs, reason = "nccl.h documents them")]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use comm_backend::Library;
use comm_core::Result;

use crate::driver::RawStream;

pub type ncclResult_t = c_int;
pub type ncclDataType_t = c_int;
pub type ncclRedOp_t = c_int;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(transparent)]
pub struct ncclComm_t(usize);

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ncclUniqueId(pub [u8; 128]);

/// The fields of release 2.17. Later releases go by `size` and `version`, and take their defaults for the rest.
#[derive(Debug)]
#[repr(C)]
pub struct ncclConfig_t {
    pub size: usize,
    pub magic: c_uint,
    pub version: c_uint,
    pub blocking: c_int,
    pub cgaClusterSize: c_int,
    pub minCTAs: c_int,
    pub maxCTAs: c_int,
    pub netName: *const c_char,
}

impl ncclConfig_t {
    pub fn new(is_blocking: bool) -> Self {
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: 21700,
            blocking: is_blocking.into(),
            cgaClusterSize: NCCL_CONFIG_UNDEF_INT,
            minCTAs: NCCL_CONFIG_UNDEF_INT,
            maxCTAs: NCCL_CONFIG_UNDEF_INT,
            netName: std::ptr::null(),
        }
    }
}

macro_rules! constants {
    ($($name:ident = $value:expr,)*) => {
        $(pub const $name: c_int = $value;)*
        pub const CONSTANTS: &[(&str, c_int)] = &[$((stringify!($name), $name)),*];
    };
}

constants! {
    ncclSuccess = 0,
    ncclRemoteError = 6,
    ncclInProgress = 7,
    ncclUint8 = 1,
    ncclFloat32 = 7,
    ncclMax = 2,
    NCCL_CONFIG_UNDEF_INT = c_int::MIN,
}

macro_rules! calls {
    ($($name:ident($($type:ty),*) -> $result:ty;)*) => {
        #[derive(Debug)]
        pub struct Calls {
            $(pub $name: unsafe extern "C" fn($($type),*) -> $result,)*
        }

        /// The name, result and parameters of each.
        pub const SIGNATURES: &[(&str, &str, &[&str])] =
            &[$((stringify!($name), stringify!($result), &[$(stringify!($type)),*]),)*];

        impl Calls {
            pub(super) fn bind(library: &Library) -> Result<Self> {
                let symbol = |name: &'static str| CStr::from_bytes_until_nul(name.as_bytes()).unwrap_or_default();
                // SAFETY: the types are those of nccl.h.
                unsafe { Ok(Self { $($name: library.symbol(symbol(concat!(stringify!($name), "\0")))?,)* }) }
            }
        }
    };
}

pub type GetVersion = unsafe extern "C" fn(*mut c_int) -> ncclResult_t;

calls! {
    ncclGetVersion(*mut c_int) -> ncclResult_t;
    ncclGetErrorString(ncclResult_t) -> *const c_char;
    ncclGetUniqueId(*mut ncclUniqueId) -> ncclResult_t;
    ncclCommInitRankConfig(*mut ncclComm_t, c_int, ncclUniqueId, c_int, *mut ncclConfig_t) -> ncclResult_t;
    ncclCommGetAsyncError(ncclComm_t, *mut ncclResult_t) -> ncclResult_t;
    ncclCommCount(ncclComm_t, *mut c_int) -> ncclResult_t;
    ncclCommFinalize(ncclComm_t) -> ncclResult_t;
    ncclCommDestroy(ncclComm_t) -> ncclResult_t;
    ncclCommAbort(ncclComm_t) -> ncclResult_t;
    ncclGroupStart() -> ncclResult_t;
    ncclGroupEnd() -> ncclResult_t;
    ncclSend(*const c_void, usize, ncclDataType_t, c_int, ncclComm_t, RawStream) -> ncclResult_t;
    ncclRecv(*mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, RawStream) -> ncclResult_t;
    // Only the benchmark calls these.
    ncclAllGather(*const c_void, *mut c_void, usize, ncclDataType_t, ncclComm_t, RawStream) -> ncclResult_t;
    ncclBroadcast(*const c_void, *mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, RawStream) -> ncclResult_t;
    ncclAllReduce(*const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, RawStream)
        -> ncclResult_t;
}
