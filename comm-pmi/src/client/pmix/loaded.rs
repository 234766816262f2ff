//! Finds the PMIx library at run time.

use std::fs;
use std::path::PathBuf;

use comm_backend::{Library, Wanted};
use comm_core::Result;
use comm_core::internal::Settings;

use super::raw::Api;
use crate::libraries::LibraryReport;

static LIBPMIX: Wanted = Wanted {
    name: "PMIx",
    setting: "UNICOMM_LIBPMIX",
    sonames: &["libpmix.so.2"],
    bare_name: "libpmix.so",
    required: &[
        c"PMIx_Init",
        c"PMIx_Finalize",
        c"PMIx_Abort",
        c"PMIx_Put",
        c"PMIx_Commit",
        c"PMIx_Fence",
        c"PMIx_Get",
    ],
    elsewhere: launchers_copy,
};

pub(super) fn api(settings: &Settings, reason: &str) -> Result<Api> {
    bind(&LIBPMIX.search(settings.libpmix.as_deref()).require(reason)?)
}

pub(crate) fn report(settings: &Settings) -> LibraryReport {
    let search = LIBPMIX.search(settings.libpmix.as_deref());
    LibraryReport {
        name: LIBPMIX.name,
        location: search.found.as_ref().map(|library| library.path().display().to_string()),
        version: search.found.and_then(|library| super::version(&bind(&library).ok()?)),
        attempts: search.attempts,
    }
}

fn bind(library: &Library) -> Result<Api> {
    // SAFETY: each field of `Api` has the type that pmix.h gives its symbol.
    unsafe {
        Ok(Api {
            init: library.symbol(c"PMIx_Init")?,
            finalize: library.symbol(c"PMIx_Finalize")?,
            abort: library.symbol(c"PMIx_Abort")?,
            put: library.symbol(c"PMIx_Put")?,
            commit: library.symbol(c"PMIx_Commit")?,
            fence: library.symbol(c"PMIx_Fence")?,
            get: library.symbol(c"PMIx_Get")?,
            value_destruct: library.symbol(c"PMIx_Value_destruct").ok(),
            error_string: library.symbol(c"PMIx_Error_string").ok(),
            get_version: library.symbol(c"PMIx_Get_version").ok(),
        })
    }
}

/// An `mpirun` from a module or a conda environment has its library where the loader does not look.
fn launchers_copy() -> Vec<PathBuf> {
    let mapped = |process| {
        let maps = fs::read_to_string(format!("/proc/{process}/maps")).ok()?;
        let mut paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
        paths.find(|path| path.contains("/libpmix.so")).map(PathBuf::from)
    };
    comm_backend::launchers::ancestor_ids().find_map(mapped).into_iter().collect()
}
