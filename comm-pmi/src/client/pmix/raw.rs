//! The C ABI of the PMIx client library, which is the same in versions 4 and 5.

use std::ffi::{CStr, c_char, c_int};

/// `pmix_status_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct Status(pub(super) c_int);

/// Defines constants under the header's names, and the test that compares them with the header.
macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub(super) const $name: $type = $value;)*

        #[cfg(all(test, feature = "link-pmix"))]
        #[test]
        fn constants_match_the_header() {
            $(assert_eq!(i64::from($name), i64::from(pmix_sys::$name), stringify!($name));)*
        }
    };
}

constants! {
    PMIX_SUCCESS: c_int = 0;
    PMIX_ERR_PROC_ABORTED: c_int = -7;
    PMIX_ERR_PROC_REQUESTED_ABORT: c_int = -8;
    PMIX_ERR_INVALID_CRED: c_int = -12;
    PMIX_ERR_UNKNOWN_DATA_TYPE: c_int = -16;
    PMIX_ERR_TYPE_MISMATCH: c_int = -18;
    PMIX_ERR_UNPACK_FAILURE: c_int = -20;
    PMIX_ERR_NO_PERMISSIONS: c_int = -23;
    PMIX_ERR_TIMEOUT: c_int = -24;
    PMIX_ERR_UNREACH: c_int = -25;
    PMIX_ERR_BAD_PARAM: c_int = -27;
    PMIX_ERR_OUT_OF_RESOURCE: c_int = -29;
    PMIX_ERR_NOMEM: c_int = -32;
    PMIX_ERR_NOT_FOUND: c_int = -46;
    PMIX_ERR_NOT_SUPPORTED: c_int = -47;
    PMIX_ERR_COMM_FAILURE: c_int = -49;
    PMIX_ERR_UNPACK_READ_PAST_END_OF_BUFFER: c_int = -50;
    PMIX_ERR_PARTIAL_SUCCESS: c_int = -52;
    PMIX_ERR_LOST_CONNECTION: c_int = -61;
    PMIX_ERR_JOB_CANCELED: c_int = -180;
    PMIX_ERR_JOB_ABORTED: c_int = -182;
    PMIX_ERR_PROC_TERM_WO_SYNC: c_int = -200;
    PMIX_OPERATION_SUCCEEDED: c_int = -157;

    PMIX_BOOL: u16 = 1;
    PMIX_STRING: u16 = 3;
    PMIX_UINT32: u16 = 14;
    PMIX_BYTE_OBJECT: u16 = 27;

    PMIX_GLOBAL: u8 = 3;
    PMIX_MAX_NSLEN: u32 = 255;
    PMIX_MAX_KEYLEN: u32 = 511;
}

pub(super) const PMIX_RANK_WILDCARD: u32 = u32::MAX - 1;

pub(super) const PMIX_COLLECT_DATA: &CStr = c"pmix.collect";
pub(super) const PMIX_IMMEDIATE: &CStr = c"pmix.immediate";
pub(super) const PMIX_JOB_SIZE: &CStr = c"pmix.job.size";

/// `pmix_proc_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Process {
    pub(super) namespace: [u8; PMIX_MAX_NSLEN as usize + 1],
    pub(super) rank: u32,
}

/// `pmix_byte_object_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct ByteObject {
    pub(super) bytes: *mut u8,
    pub(super) size: usize,
}

/// The union in `pmix_value_t`: the members in use, and room for its largest.
#[repr(C)]
pub(super) union Data {
    pub(super) flag: bool,
    pub(super) uint32: u32,
    pub(super) string: *mut c_char,
    pub(super) byte_object: ByteObject,
    pub(super) whole: [usize; 3],
}

/// `pmix_value_t`.
#[repr(C)]
pub(super) struct Value {
    pub(super) tag: u16,
    pub(super) data: Data,
}

/// `pmix_info_t`.
#[repr(C)]
pub(super) struct Info {
    key: [u8; PMIX_MAX_KEYLEN as usize + 1],
    flags: u32,
    value: Value,
}

impl Info {
    /// A directive that is switched on. It owns no memory, so it needs no destructor.
    pub(super) fn flag(key: &CStr) -> Self {
        let value = Value { tag: PMIX_BOOL, data: Data { whole: [0; 3] } };
        let mut info = Self { key: [0; _], flags: 0, value };
        info.key[..key.count_bytes()].copy_from_slice(key.to_bytes());
        info.value.data.flag = true;
        info
    }

    /// The pointer and count of a list that holds this directive, or of an empty one.
    pub(super) fn list_if(&self, wanted: bool) -> (*const Self, usize) {
        if wanted { (self, 1) } else { (std::ptr::null(), 0) }
    }
}

/// The functions that are called. The optional ones are absent from some versions, or only inform.
#[derive(Clone, Copy)]
pub(super) struct Api {
    pub(super) init: unsafe extern "C" fn(*mut Process, *mut Info, usize) -> Status,
    pub(super) finalize: unsafe extern "C" fn(*const Info, usize) -> Status,
    pub(super) abort: unsafe extern "C" fn(c_int, *const c_char, *mut Process, usize) -> Status,
    pub(super) put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> Status,
    pub(super) commit: unsafe extern "C" fn() -> Status,
    pub(super) fence: unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> Status,
    pub(super) get:
        unsafe extern "C" fn(*const Process, *const c_char, *const Info, usize, *mut *mut Value) -> Status,
    pub(super) value_destruct: Option<unsafe extern "C" fn(*mut Value)>,
    pub(super) error_string: Option<unsafe extern "C" fn(Status) -> *const c_char>,
    pub(super) get_version: Option<unsafe extern "C" fn() -> *const c_char>,
}

#[cfg(all(test, feature = "link-pmix"))]
mod tests {
    use std::mem::offset_of;

    use pmix_sys::{pmix_byte_object_t, pmix_info_t, pmix_proc_t, pmix_value_t};

    use super::*;

    macro_rules! assert_same_layout {
        ($ours:ty, $theirs:ty $(, $our_field:ident = $their_field:ident)*) => {
            assert_eq!(size_of::<$ours>(), size_of::<$theirs>(), stringify!($ours));
            assert_eq!(align_of::<$ours>(), align_of::<$theirs>(), stringify!($ours));
            $(assert_eq!(offset_of!($ours, $our_field), offset_of!($theirs, $their_field));)*
        };
    }

    #[test]
    fn layouts_match_the_header() {
        assert_same_layout!(Process, pmix_proc_t, namespace = nspace, rank = rank);
        assert_same_layout!(ByteObject, pmix_byte_object_t, bytes = bytes, size = size);
        assert_same_layout!(Value, pmix_value_t, tag = type_, data = data);
        assert_same_layout!(Info, pmix_info_t, key = key, flags = flags, value = value);
        assert_same_layout!(Status, pmix_sys::pmix_status_t);
        assert_same_layout!(u16, pmix_sys::pmix_data_type_t);
        assert_same_layout!(u8, pmix_sys::pmix_scope_t);
    }

    #[test]
    fn keys_match_the_header() {
        assert_eq!(PMIX_COLLECT_DATA.to_bytes_with_nul(), pmix_sys::PMIX_COLLECT_DATA);
        assert_eq!(PMIX_IMMEDIATE.to_bytes_with_nul(), pmix_sys::PMIX_IMMEDIATE);
        assert_eq!(PMIX_JOB_SIZE.to_bytes_with_nul(), pmix_sys::PMIX_JOB_SIZE);
    }

    /// bindgen drops this macro, because it is written with `UINT32_MAX`.
    #[test]
    fn the_wildcard_matches_the_header() {
        let directory = std::env::var("PMIX_INCLUDE_DIR").expect("pmix-sys was built with it");
        let header = std::fs::read_to_string(format!("{directory}/pmix_common.h")).unwrap();
        let definition = header.lines().find_map(|line| line.strip_prefix("#define PMIX_RANK_WILDCARD"));
        let ours = format!("UINT32_MAX-{}", u32::MAX - PMIX_RANK_WILDCARD);
        assert_eq!(definition.unwrap().replace([' ', '(', ')'], ""), ours);
    }
}
