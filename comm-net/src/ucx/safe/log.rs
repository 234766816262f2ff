//! Keeps UCX's complaints off the program's stdout, and saves them for error messages.
//!
//! The handler is the whole process's, and the program may use UCX too. So it takes only what is logged
//! inside this crate's calls, and nothing if the user has set `UCX_LOG_LEVEL` or `UCX_LOG_FILE`.

use std::cell::{Cell, RefCell};
use std::env;
use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::Once;

use crate::ucx::raw::*;

/// How many lines are kept. The last ones are the likeliest to belong to a failure.
const KEPT: usize = 3;

thread_local! {
    static IS_CAPTURING: Cell<bool> = const { Cell::new(false) };
    static LINES: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

unsafe extern "C" {
    fn vsnprintf(into: *mut c_char, len: usize, format: *const c_char, arguments: va_list) -> c_int;
}

pub(super) fn install(call: &Functions) {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        if ["UCX_LOG_LEVEL", "UCX_LOG_FILE"].iter().all(|name| env::var_os(name).is_none()) {
            // SAFETY: the handler has the type that is asked for, and any thread may call it.
            unsafe { (call.ucs_log_push_handler)(handle) };
        }
    });
}

/// Runs `body`, and keeps what UCX logs on this thread meanwhile.
#[inline]
pub(super) fn capturing<R>(body: impl FnOnce() -> R) -> R {
    let before = IS_CAPTURING.replace(true);
    let result = body();
    IS_CAPTURING.set(before);
    result
}

/// What this thread has captured since it last asked.
pub(super) fn take() -> String {
    LINES.try_with(|lines| lines.take().join("; ")).unwrap_or_default()
}

unsafe extern "C" fn handle(
    _file: *const c_char,
    _line: c_uint,
    _function: *const c_char,
    level: ucs_log_level_t,
    _component: *const ucs_log_component_config_t,
    format: *const c_char,
    arguments: va_list,
) -> ucs_log_func_rc_t {
    if !IS_CAPTURING.get() || ![UCS_LOG_LEVEL_ERROR, UCS_LOG_LEVEL_WARN].contains(&level) {
        return UCS_LOG_FUNC_RC_CONTINUE;
    }
    let mut text = [0u8; 512];
    // SAFETY: UCX passes a format with its arguments, and the length is the buffer's.
    unsafe { vsnprintf(text.as_mut_ptr().cast(), text.len(), format, arguments) };
    let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
    _ = LINES.try_with(|lines| {
        let mut lines = lines.borrow_mut();
        if lines.len() == KEPT {
            lines.remove(0);
        }
        lines.push(text.trim().replace('\n', " "));
    });
    UCS_LOG_FUNC_RC_STOP
}
