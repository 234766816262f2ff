//! Loads libucp, and explains its statuses.

use std::ffi::CStr;
use std::fmt;
use std::path::PathBuf;

use comm_backend::{Library, Search, Wanted, keeping_signals};
use comm_core::internal::Settings;
use comm_core::{BackendErrorKind, Error, Result};

use super::log;
use crate::ucx::raw::*;

/// The oldest version whose headers the bindings are checked against.
pub(super) const OLDEST: [u32; 2] = [1, 13];

static WANTED: Wanted = Wanted {
    name: "UCX",
    setting: "UNICOMM_LIBUCP",
    sonames: &["libucp.so.0"],
    bare_name: "libucp.so",
    required: REQUIRED,
    elsewhere: Vec::new,
};

/// A loaded libucp.
#[derive(Debug)]
pub(crate) struct Api {
    pub(super) call: Functions,
    pub(crate) path: PathBuf,
    pub(crate) version: [u32; 3],
}

/// A status of failure, with what UCX logged about it.
#[derive(Clone, Debug)]
pub(crate) struct Failure {
    status: ucs_status_t,
    text: String,
}

impl Api {
    pub(crate) fn search(settings: &Settings) -> Search {
        keeping_signals(|| WANTED.search(settings.libucp.as_deref()))
    }

    pub(crate) fn bind(library: &Library) -> Result<Self> {
        let call = Functions::bind(library)?;
        let (mut major, mut minor, mut release) = (0, 0, 0);
        // SAFETY: it only fills the three numbers.
        unsafe { (call.ucp_get_version)(&mut major, &mut minor, &mut release) };
        if major != OLDEST[0] || minor < OLDEST[1] {
            let (path, [first, second]) = (library.path().display(), OLDEST);
            let detail = format!(
                "{path} is UCX {major}.{minor}, and {first}.{second} or a later {first}.x is needed; name another \
                 copy with UNICOMM_LIBUCP"
            );
            return Err(Error::library("UCX", detail));
        }
        Ok(Self { call, path: library.path().to_owned(), version: [major, minor, release] })
    }

    #[inline]
    pub(super) fn check(&self, status: ucs_status_t) -> Result<(), Failure> {
        if status == UCS_OK { Ok(()) } else { Err(self.failure(status)) }
    }

    #[cold]
    pub(super) fn failure(&self, status: ucs_status_t) -> Failure {
        // SAFETY: it gives a static string for any number.
        let name = unsafe { CStr::from_ptr((self.call.ucs_status_string)(status)) }.to_string_lossy();
        let logged = log::take();
        let text = if logged.is_empty() { name.into_owned() } else { format!("{name} ({logged})") };
        Failure { status, text }
    }
}

impl Failure {
    /// Whether the other end is known to have closed the connection.
    pub(crate) fn is_reset(&self) -> bool {
        self.status == UCS_ERR_CONNECTION_RESET
    }

    /// The error for an attempt to do `action`.
    pub(crate) fn during(self, action: &str) -> Error {
        let kind = match self.status {
            UCS_ERR_NO_MEMORY => BackendErrorKind::OutOfResources,
            UCS_ERR_INVALID_PARAM => BackendErrorKind::InvalidArgument,
            UCS_ERR_UNREACHABLE => BackendErrorKind::Unreachable,
            UCS_ERR_NO_DEVICE => BackendErrorKind::NotFound,
            UCS_ERR_TIMED_OUT => BackendErrorKind::TimedOut,
            UCS_ERR_UNSUPPORTED => BackendErrorKind::Unsupported,
            _ => BackendErrorKind::Other,
        };
        let detail = format!(
            "UCX could not {action}: {self}; check the UCX_* variables, `ucx_info -d` and `ulimit -l`, or set \
             UNICOMM_LINK=tcp"
        );
        Error::backend("UCX", kind, self.status.0.into(), detail)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}
