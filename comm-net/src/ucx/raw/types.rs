//! The constants, structs and callbacks of libucp.

use std::ffi::{c_char, c_int, c_uint, c_void};

use libc::size_t;

/// A packed enum, so one byte.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ucs_status_t(pub(crate) i8);

/// Null for success, a small negative number for a failure, and otherwise a request.
pub(crate) type ucs_status_ptr_t = *mut c_void;
pub(crate) type ucp_address_t = c_void;
pub(crate) type ucp_config_t = c_void;
pub(crate) type ucp_context_h = *mut c_void;
pub(crate) type ucp_worker_h = *mut c_void;
pub(crate) type ucp_ep_h = *mut c_void;
pub(crate) type ucp_mem_h = *mut c_void;
pub(crate) type ucp_rkey_h = *mut c_void;
pub(crate) type ucs_log_level_t = c_uint;
pub(crate) type ucs_log_func_rc_t = c_uint;
pub(crate) type ucs_log_component_config_t = c_void;
/// As an argument, which is a pointer on both x86-64 and aarch64.
pub(crate) type va_list = *mut c_void;

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub(crate) const $name: $type = $value;)*
        #[cfg(test)]
        pub(super) const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64)),*];
    };
}

macro_rules! statuses {
    ($($name:ident = $value:expr;)*) => {
        $(pub(crate) const $name: ucs_status_t = ucs_status_t($value);)*
        #[cfg(test)]
        pub(super) const STATUSES: &[(&str, i64)] = &[$((stringify!($name), $name.0 as i64)),*];
    };
}

macro_rules! callbacks {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        $(pub(crate) type $name = unsafe extern "C" fn($($argument),*) $(-> $result)?;)*
        #[cfg(test)]
        pub(super) const CALLBACKS: &[(&str, &[&str], &str)] =
            &[$((stringify!($name), &[$(stringify!($argument)),*], stringify!($($result)?))),*];
    };
}

macro_rules! structs {
    ($($name:ident { $($field:ident: $type:ty,)* })*) => {
        $(
            #[repr(C)]
            pub(crate) struct $name { $(pub(crate) $field: $type,)* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: each field is an integer, a raw pointer or an optional function.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*
        /// Each field's struct, name, offset and size.
        #[cfg(test)]
        pub(super) const FIELDS: &[(&str, &str, usize, usize)] = &[$($(
            (stringify!($name), stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>()),
        )*)*];
    };
}

statuses! {
    UCS_OK = 0;
    UCS_INPROGRESS = 1;
    UCS_ERR_NO_MEMORY = -4;
    UCS_ERR_INVALID_PARAM = -5;
    UCS_ERR_UNREACHABLE = -6;
    UCS_ERR_NO_DEVICE = -14;
    UCS_ERR_BUSY = -15;
    UCS_ERR_TIMED_OUT = -20;
    UCS_ERR_UNSUPPORTED = -22;
    UCS_ERR_CONNECTION_RESET = -25;
    UCS_ERR_LAST = -100;
}

constants! {
    UCP_PARAM_FIELD_FEATURES: u64 = 1 << 0;
    UCP_PARAM_FIELD_ESTIMATED_NUM_EPS: u64 = 1 << 6;
    UCP_PARAM_FIELD_NAME: u64 = 1 << 8;
    UCP_FEATURE_RMA: u64 = 1 << 1;
    UCP_FEATURE_WAKEUP: u64 = 1 << 4;
    UCP_FEATURE_AM: u64 = 1 << 6;

    UCP_WORKER_PARAM_FIELD_THREAD_MODE: u64 = 1 << 0;
    UCS_THREAD_MODE_SERIALIZED: c_uint = 1;
    UCP_WORKER_ATTR_FIELD_ADDRESS: u64 = 1 << 1;
    UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS: u64 = 1 << 2;
    UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER: u64 = 1 << 3;
    UCP_WORKER_ADDRESS_FLAG_NET_ONLY: u32 = 1 << 0;

    UCP_EP_PARAM_FIELD_REMOTE_ADDRESS: u64 = 1 << 0;
    UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE: u64 = 1 << 1;
    UCP_EP_PARAM_FIELD_ERR_HANDLER: u64 = 1 << 2;
    UCP_ERR_HANDLING_MODE_PEER: c_uint = 1;
    UCP_EP_CLOSE_FLAG_FORCE: u32 = 1 << 0;

    UCP_OP_ATTR_FIELD_CALLBACK: u32 = 1 << 1;
    UCP_OP_ATTR_FIELD_USER_DATA: u32 = 1 << 2;
    UCP_OP_ATTR_FIELD_FLAGS: u32 = 1 << 4;
    UCP_OP_ATTR_FIELD_MEMORY_TYPE: u32 = 1 << 6;
    UCP_OP_ATTR_FLAG_FAST_CMPL: u32 = 1 << 17;
    UCS_MEMORY_TYPE_HOST: c_uint = 0;

    UCP_AM_HANDLER_PARAM_FIELD_ID: u64 = 1 << 0;
    UCP_AM_HANDLER_PARAM_FIELD_FLAGS: u64 = 1 << 1;
    UCP_AM_HANDLER_PARAM_FIELD_CB: u64 = 1 << 2;
    UCP_AM_HANDLER_PARAM_FIELD_ARG: u64 = 1 << 3;
    UCP_AM_FLAG_WHOLE_MSG: u32 = 1 << 0;
    UCP_AM_SEND_FLAG_REPLY: u32 = 1 << 0;
    UCP_AM_RECV_ATTR_FLAG_RNDV: u64 = 1 << 17;

    UCP_MEM_MAP_PARAM_FIELD_ADDRESS: u64 = 1 << 0;
    UCP_MEM_MAP_PARAM_FIELD_LENGTH: u64 = 1 << 1;
    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE: u64 = 1 << 4;

    UCS_LOG_LEVEL_ERROR: ucs_log_level_t = 1;
    UCS_LOG_LEVEL_WARN: ucs_log_level_t = 2;
    UCS_LOG_FUNC_RC_STOP: ucs_log_func_rc_t = 0;
    UCS_LOG_FUNC_RC_CONTINUE: ucs_log_func_rc_t = 1;
}

callbacks! {
    ucp_send_nbx_callback_t(*mut c_void, ucs_status_t, *mut c_void);
    ucp_am_recv_data_nbx_callback_t(*mut c_void, ucs_status_t, size_t, *mut c_void);
    ucp_err_handler_cb_t(*mut c_void, ucp_ep_h, ucs_status_t);
    ucp_am_recv_callback_t(*mut c_void, *const c_void, size_t, *mut c_void, size_t, *const ucp_am_recv_param_t)
        -> ucs_status_t;
    ucs_log_func_t(
        *const c_char, c_uint, *const c_char, ucs_log_level_t, *const ucs_log_component_config_t, *const c_char,
        va_list) -> ucs_log_func_rc_t;
}

structs! {
    ucp_params_t {
        field_mask: u64,
        features: u64,
        request_size: size_t,
        request_init: *const c_void,
        request_cleanup: *const c_void,
        tag_sender_mask: u64,
        mt_workers_shared: c_int,
        estimated_num_eps: size_t,
        estimated_num_ppn: size_t,
        name: *const c_char,
    }
    ucp_worker_params_t {
        field_mask: u64,
        thread_mode: c_uint,
        cpu_mask: [u64; 16],
        events: c_uint,
        user_data: *mut c_void,
        event_fd: c_int,
        flags: u64,
        name: *const c_char,
        am_alignment: size_t,
        client_id: u64,
    }
    ucp_worker_attr_t {
        field_mask: u64,
        thread_mode: c_uint,
        address_flags: u32,
        address: *mut ucp_address_t,
        address_length: size_t,
        max_am_header: size_t,
        name: [c_char; 32],
        max_debug_string: size_t,
    }
    ucp_err_handler_t {
        cb: Option<ucp_err_handler_cb_t>,
        arg: *mut c_void,
    }
    ucp_ep_params_t {
        field_mask: u64,
        address: *const ucp_address_t,
        err_mode: c_uint,
        err_handler: ucp_err_handler_t,
        user_data: *mut c_void,
        flags: c_uint,
        sockaddr: [usize; 2],
        conn_request: *mut c_void,
        name: *const c_char,
        local_sockaddr: [usize; 2],
    }
    ucp_request_param_t {
        op_attr_mask: u32,
        flags: u32,
        request: *mut c_void,
        // A union of the callbacks.
        cb: *const c_void,
        datatype: u64,
        user_data: *mut c_void,
        reply_buffer: *mut c_void,
        memory_type: c_uint,
        recv_info: *mut c_void,
        memh: ucp_mem_h,
    }
    ucp_am_handler_param_t {
        field_mask: u64,
        id: c_uint,
        flags: u32,
        cb: Option<ucp_am_recv_callback_t>,
        arg: *mut c_void,
    }
    ucp_am_recv_param_t {
        recv_attr: u64,
        reply_ep: ucp_ep_h,
    }
    ucp_mem_map_params_t {
        field_mask: u64,
        address: *mut c_void,
        length: size_t,
        flags: c_uint,
        prot: c_uint,
        memory_type: c_uint,
    }
}
