//! The C interface of libucp, under its C names.
//!
//! Structs have the fields of UCX 1.13. Later versions only add fields at the end, and read those only
//! when a bit of the mask says so. The macros also list what they declare, for the test against real headers.

#![allow(non_camel_case_types)]

#[cfg(test)]
mod headers;
mod types;

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use comm_backend::Library;
use comm_core::Result;
use libc::{FILE, size_t};

pub(super) use self::types::*;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// Each is as unsafe as the C function, and has its contract.
        #[derive(Debug)]
        pub(super) struct Functions {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        pub(super) const REQUIRED: &[&CStr] = &[$(symbol(concat!(stringify!($name), "\0"))),*];

        #[cfg(test)]
        const PROTOTYPES: &[(&str, &[&str], &str)] =
            &[$((stringify!($name), &[$(stringify!($argument)),*], stringify!($($result)?))),*];

        impl Functions {
            pub(super) fn bind(library: &Library) -> Result<Self> {
                // SAFETY: the headers give each symbol this type.
                unsafe { Ok(Self { $($name: library.symbol(symbol(concat!(stringify!($name), "\0")))?,)* }) }
            }
        }
    };
}

const fn symbol(name: &str) -> &CStr {
    match CStr::from_bytes_with_nul(name.as_bytes()) {
        Ok(name) => name,
        Err(_) => panic!("a name ends in its only zero"),
    }
}

functions! {
    ucp_get_version(*mut c_uint, *mut c_uint, *mut c_uint);
    ucp_config_read(*const c_char, *const c_char, *mut *mut ucp_config_t) -> ucs_status_t;
    ucp_config_modify(*mut ucp_config_t, *const c_char, *const c_char) -> ucs_status_t;
    ucp_config_release(*mut ucp_config_t);
    ucp_init_version(c_uint, c_uint, *const ucp_params_t, *const ucp_config_t, *mut ucp_context_h) -> ucs_status_t;
    ucp_context_print_info(ucp_context_h, *mut FILE);
    ucp_cleanup(ucp_context_h);

    ucp_worker_create(ucp_context_h, *const ucp_worker_params_t, *mut ucp_worker_h) -> ucs_status_t;
    ucp_worker_query(ucp_worker_h, *mut ucp_worker_attr_t) -> ucs_status_t;
    ucp_worker_release_address(ucp_worker_h, *mut ucp_address_t);
    ucp_worker_set_am_recv_handler(ucp_worker_h, *const ucp_am_handler_param_t) -> ucs_status_t;
    ucp_worker_progress(ucp_worker_h) -> c_uint;
    ucp_worker_get_efd(ucp_worker_h, *mut c_int) -> ucs_status_t;
    ucp_worker_arm(ucp_worker_h) -> ucs_status_t;
    ucp_worker_signal(ucp_worker_h) -> ucs_status_t;
    ucp_worker_destroy(ucp_worker_h);

    ucp_ep_create(ucp_worker_h, *const ucp_ep_params_t, *mut ucp_ep_h) -> ucs_status_t;
    ucp_ep_flush_nbx(ucp_ep_h, *const ucp_request_param_t) -> ucs_status_ptr_t;
    ucp_ep_close_nbx(ucp_ep_h, *const ucp_request_param_t) -> ucs_status_ptr_t;
    ucp_request_free(*mut c_void);

    ucp_am_send_nbx(ucp_ep_h, c_uint, *const c_void, size_t, *const c_void, size_t, *const ucp_request_param_t)
        -> ucs_status_ptr_t;
    ucp_am_recv_data_nbx(ucp_worker_h, *mut c_void, *mut c_void, size_t, *const ucp_request_param_t)
        -> ucs_status_ptr_t;
    ucp_am_data_release(ucp_worker_h, *mut c_void);

    ucp_mem_map(ucp_context_h, *const ucp_mem_map_params_t, *mut ucp_mem_h) -> ucs_status_t;
    ucp_mem_unmap(ucp_context_h, ucp_mem_h) -> ucs_status_t;
    ucp_rkey_pack(ucp_context_h, ucp_mem_h, *mut *mut c_void, *mut size_t) -> ucs_status_t;
    ucp_rkey_buffer_release(*mut c_void);
    ucp_ep_rkey_unpack(ucp_ep_h, *const c_void, *mut ucp_rkey_h) -> ucs_status_t;
    ucp_rkey_destroy(ucp_rkey_h);
    ucp_put_nbx(ucp_ep_h, *const c_void, size_t, u64, ucp_rkey_h, *const ucp_request_param_t) -> ucs_status_ptr_t;
    ucp_get_nbx(ucp_ep_h, *mut c_void, size_t, u64, ucp_rkey_h, *const ucp_request_param_t) -> ucs_status_ptr_t;

    // These are in libucs, on which libucp depends.
    ucs_status_string(ucs_status_t) -> *const c_char;
    ucs_log_push_handler(ucs_log_func_t);
}
