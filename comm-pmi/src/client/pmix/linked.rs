//! Takes the PMIx functions from the library that the feature `link-pmix` links.

use std::mem::transmute;

use comm_core::internal::Settings;
use comm_core::{Error, Result};

use super::raw::Api;
use crate::libraries::LibraryReport;

pub(super) fn api(settings: &Settings, _reason: &str) -> Result<Api> {
    if settings.libpmix.is_some() {
        let detail =
            "this program links PMIx (feature `link-pmix`), so it cannot load another copy; unset it";
        return Err(Error::setting("UNICOMM_LIBPMIX", detail));
    }
    Ok(bind())
}

pub(crate) fn report(_: &Settings) -> LibraryReport {
    let location = Some("linked at build time".to_owned());
    LibraryReport { name: "PMIx", location, version: super::version(&bind()), attempts: Vec::new() }
}

#[expect(clippy::missing_transmute_annotations, reason = "the fields of `Api` give the types")]
fn bind() -> Api {
    // SAFETY: the two sets of signatures differ only in the names of types whose layouts are tested to
    // be the same.
    unsafe {
        Api {
            init: transmute(pmix_sys::PMIx_Init as *const ()),
            finalize: transmute(pmix_sys::PMIx_Finalize as *const ()),
            abort: transmute(pmix_sys::PMIx_Abort as *const ()),
            put: transmute(pmix_sys::PMIx_Put as *const ()),
            commit: transmute(pmix_sys::PMIx_Commit as *const ()),
            fence: transmute(pmix_sys::PMIx_Fence as *const ()),
            get: transmute(pmix_sys::PMIx_Get as *const ()),
            value_destruct: transmute(pmix_sys::PMIx_Value_destruct as *const ()),
            error_string: transmute(pmix_sys::PMIx_Error_string as *const ()),
            get_version: transmute(pmix_sys::PMIx_Get_version as *const ()),
        }
    }
}
