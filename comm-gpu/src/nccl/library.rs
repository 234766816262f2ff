//! Finds NCCL, or RCCL on AMD, and turns its statuses into errors.

use std::ffi::{CStr, c_int};
use std::fmt;
use std::path::PathBuf;

use comm_backend::{Search, Wanted};
use comm_core::internal::Settings;
use comm_core::{BackendErrorKind, Choice, Error, Result};

use super::raw::{Calls, GetVersion, ncclInProgress, ncclRemoteError, ncclResult_t, ncclSuccess};
use crate::driver::{Driver, Vendor};
use crate::nvidia::NCCL;

static RCCL: Wanted = Wanted {
    name: "RCCL",
    sonames: &["librccl.so.1"],
    bare_name: "librccl.so",
    elsewhere: || RCCL.under(&["ROCM_PATH", "HIP_PATH"], "/opt/rocm", "lib"),
    ..NCCL.wanted
};

/// In earlier releases, only the thread that has made a non-blocking call can abort it.
const OLDEST: Version = Version(21900);

/// A release, as `ncclGetVersion` gives it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Version(pub c_int);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Up to 2.8 the minor number had one digit.
        let major = if self.0 < 10000 { 1000 } else { 10000 };
        write!(f, "{}.{}.{}", self.0 / major, self.0 % major / 100, self.0 % 100)
    }
}

/// A loaded copy that is new enough.
#[derive(Debug)]
pub struct Nccl {
    /// "NCCL" or "RCCL".
    pub name: &'static str,
    /// Its release.
    pub version: Version,
    /// The file that was loaded.
    pub path: PathBuf,
    /// Its functions.
    pub calls: Calls,
}

impl Nccl {
    /// What the library is called for a vendor's GPUs.
    pub fn name_for(vendor: Vendor) -> &'static str {
        if vendor == Vendor::Cuda { NCCL.wanted.name } else { RCCL.name }
    }

    /// Whether it is an error if the library cannot be found or started.
    pub fn is_asked_for(settings: &Settings) -> bool {
        settings.gpu_nccl == Choice::On || settings.libnccl.is_some()
    }

    /// Loads the one that goes with `driver`. The error lists what was tried.
    pub fn find(driver: &dyn Driver, settings: &Settings) -> Result<Self> {
        let choice = settings.libnccl.as_deref();
        let search = match driver.vendor() {
            Vendor::Cuda => NCCL.search(choice, driver.into()),
            Vendor::Hip => RCCL.search(choice),
        };
        Self::bind(Self::name_for(driver.vendor()), search)
    }

    /// Takes what a search has found.
    pub fn bind(name: &'static str, search: Search) -> Result<Self> {
        let library = search.require(&format!("GPUs on different nodes exchange data through {name}"))?;
        let (path, mut version) = (library.path().to_owned(), Version(0));
        // SAFETY: that is its type in every release. It writes one integer.
        unsafe { library.symbol::<GetVersion>(c"ncclGetVersion")?(&mut version.0) };
        if version < OLDEST {
            let detail = format!(
                "{} is {name} {version}, and unicomm needs {OLDEST} or later; install a newer one, or name one in \
                 UNICOMM_LIBNCCL",
                path.display()
            );
            return Err(Error::library(name, detail));
        }
        Ok(Self { name, version, path, calls: Calls::bind(&library)? })
    }

    /// Says whether what `call` began is done, or is still in progress.
    pub fn is_done(&self, call: &str, status: ncclResult_t) -> Result<bool> {
        if status == ncclSuccess || status == ncclInProgress {
            return Ok(status == ncclSuccess);
        }
        // SAFETY: it gives a constant string for any status.
        let text = unsafe { CStr::from_ptr((self.calls.ncclGetErrorString)(status)) }.to_string_lossy();
        let kind =
            if status == ncclRemoteError { BackendErrorKind::PeerFailed } else { BackendErrorKind::Other };
        let detail = format!("{call} failed in {self}: {text}; NCCL_DEBUG=WARN makes it say why");
        Err(Error::backend(self.name, kind, status, detail))
    }
}

impl fmt::Display for Nccl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.name, self.version)
    }
}
