//! The C interface that NCCL and RCCL share. `tests/nccl.rs` compares all of it with the real headers.

#![expect(non_camel_case_types, non_snake_case, non_upper_case_globals, reason = "these are NCCL's names")]

use std::ffi::{CStr, c_int, c_void};

use comm_backend::{Library, Wanted};
use comm_core::Result;

pub(crate) static RCCL: Wanted = Wanted {
    name: "RCCL",
    sonames: &["librccl.so.1"],
    bare_name: "librccl.so",
    elsewhere: || RCCL.under(&["ROCM_PATH", "HIP_PATH"], "/opt/rocm", "lib"),
    ..comm_gpu::internal::NCCL.wanted
};

pub(crate) type ncclResult_t = c_int;
pub(crate) type ncclDataType_t = c_int;
pub(crate) type ncclRedOp_t = c_int;
pub(crate) type ncclComm_t = *mut c_void;
pub(crate) type Stream = *mut c_void;

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct ncclUniqueId(pub(crate) [u8; 128]);

pub(crate) const ncclSuccess: ncclResult_t = 0;
pub(crate) const ncclFloat32: ncclDataType_t = 7;
pub(crate) const ncclMax: ncclRedOp_t = 2;

macro_rules! calls {
    ($($name:ident($($type:ty),*);)*) => {
        pub(crate) struct Calls {
            $(pub(crate) $name: unsafe extern "C" fn($($type),*) -> ncclResult_t,)*
        }

        #[allow(dead_code, reason = "the comparison with the headers reads it")]
        pub(crate) const SIGNATURES: &[(&str, &[&str])] = &[$((stringify!($name), &[$(stringify!($type)),*]),)*];

        impl Calls {
            pub(crate) fn bind(library: &Library) -> Result<Self> {
                let symbol = |name: &'static str| CStr::from_bytes_until_nul(name.as_bytes()).unwrap_or_default();
                // SAFETY: the types are those of nccl.h.
                unsafe { Ok(Self { $($name: library.symbol(symbol(concat!(stringify!($name), "\0")))?,)* }) }
            }
        }
    };
}

calls! {
    ncclGetVersion(*mut c_int);
    ncclGetUniqueId(*mut ncclUniqueId);
    ncclCommInitRank(*mut ncclComm_t, c_int, ncclUniqueId, c_int);
    ncclAllReduce(*const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, Stream);
    ncclCommDestroy(ncclComm_t);
}
