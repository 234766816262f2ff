//! Turns PMIx statuses into errors.

use std::ffi::CStr;

use comm_core::{BackendErrorKind as Kind, Error, Result};

use super::raw::*;

impl Status {
    fn kind(self) -> Kind {
        match self.0 {
            PMIX_ERR_UNREACH | PMIX_ERR_COMM_FAILURE | PMIX_ERR_LOST_CONNECTION => Kind::Unreachable,
            PMIX_ERR_PROC_ABORTED
            | PMIX_ERR_PROC_REQUESTED_ABORT
            | PMIX_ERR_PROC_TERM_WO_SYNC
            | PMIX_ERR_PARTIAL_SUCCESS
            | PMIX_ERR_JOB_CANCELED
            | PMIX_ERR_JOB_ABORTED => Kind::PeerFailed,
            PMIX_ERR_NOT_FOUND => Kind::NotFound,
            PMIX_ERR_TIMEOUT => Kind::TimedOut,
            PMIX_ERR_NO_PERMISSIONS | PMIX_ERR_INVALID_CRED => Kind::PermissionDenied,
            PMIX_ERR_NOMEM | PMIX_ERR_OUT_OF_RESOURCE => Kind::OutOfResources,
            PMIX_ERR_NOT_SUPPORTED => Kind::Unsupported,
            PMIX_ERR_BAD_PARAM => Kind::InvalidArgument,
            PMIX_ERR_UNKNOWN_DATA_TYPE
            | PMIX_ERR_TYPE_MISMATCH
            | PMIX_ERR_UNPACK_FAILURE
            | PMIX_ERR_UNPACK_READ_PAST_END_OF_BUFFER => Kind::Protocol,
            _ => Kind::Other,
        }
    }

    /// Succeeds if `call` did.
    pub(super) fn check(self, api: &Api, call: &str) -> Result<()> {
        if matches!(self.0, PMIX_SUCCESS | PMIX_OPERATION_SUCCEEDED) {
            return Ok(());
        }
        // SAFETY: it takes any status, and gives null or a static string.
        let name = api.error_string.and_then(|describe| unsafe {
            describe(self).as_ref().map(|text| format!(" ({})", CStr::from_ptr(text).to_string_lossy()))
        });
        let advice = match self.kind() {
            Kind::Unreachable => {
                "the launcher's PMIx server has gone or cannot be reached. If PMIX_NAMESPACE and PMIX_RANK \
                 are left over from an outer job, unset them"
            }
            Kind::PeerFailed => "another rank has ended; look for its error",
            Kind::TimedOut => "the launcher gave up waiting for another rank",
            Kind::PermissionDenied => {
                "the launcher refused this process; run it as the user who started the job"
            }
            Kind::OutOfResources => "the library or the launcher has run out of memory or descriptors",
            _ => {
                "the library may not suit this launcher; set UNICOMM_LIBPMIX to the one that the launcher uses"
            }
        };
        let detail = format!("{call} failed with status {}{}: {advice}", self.0, name.unwrap_or_default());
        Err(Error::backend("PMIx", self.kind(), self.0, detail))
    }
}
