//! Chooses the libmpi of this process.

mod launcher;

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use comm_backend::{Attempt, Library, Search, Wanted, keeping_signals};
use comm_core::internal::Settings;
use comm_core::{Error, Result};

pub(crate) use self::launcher::Launcher;
use crate::raw::{Api, REQUIRED};

macro_rules! wanted {
    ([$($before:literal)?], [$($after:literal)?]) => {
        Wanted {
            name: "MPI",
            setting: "UNICOMM_LIBMPI",
            sonames: &[
                $($before,)?
                // MPICH, Intel MPI and MVAPICH; then MPICH as Debian names it.
                "libmpi.so.12",
                "libmpich.so.12",
                // Cray has a name for each compiler, and the bare libmpich.so leads to any other.
                "libmpi_cray.so.12",
                "libmpi_gnu.so.12",
                "libmpi_gnu_123.so.12",
                "libmpi_gnu_91.so.12",
                "libmpi_intel.so.12",
                "libmpi_nvidia.so.12",
                "libmpi_abi.so.1",
                "libmpich.so",
                $($after,)?
            ],
            bare_name: "libmpi.so",
            required: REQUIRED,
            elsewhere: Vec::new,
        }
    };
}
static OPEN_MPI_FIRST: Wanted = wanted!(["libmpi.so.40"], []);
static MPICH_FIRST: Wanted = wanted!([], ["libmpi.so.40"]);

/// What `unicomm info` says about MPI.
#[derive(Debug)]
pub struct Survey {
    /// The library that a program would use.
    pub path: Option<PathBuf>,
    /// Its version and ABI.
    pub version: Option<String>,
    /// What was tried without success.
    pub attempts: Vec<Attempt>,
}

/// Loads the library that a program would use, and does not initialize it.
pub fn survey(settings: &Settings) -> Survey {
    let launcher = Launcher::detect();
    let Search { found, mut attempts, .. } = search(settings, &launcher);
    let usable = found.and_then(|library| {
        let api = Api::probe(&library).and_then(|api| launcher.admit(&api).map(|()| api));
        let candidate = library.path().display().to_string();
        api.map_err(|error| attempts.push(Attempt { candidate, reason: error.to_string() })).ok()
    });
    let version = usable.as_ref().map(|api| format!("{}, with the {} ABI", api.version, api.abi));
    Survey { path: usable.map(|api| api.path), version, attempts }
}

/// Whether this process has initialized MPI and not finalized it. It loads nothing.
pub(crate) fn is_running() -> bool {
    loaded().is_some_and(|library| progress(&library) == (true, false))
}

/// The library that the process has loaded, or else the user's choice, or else the launcher's.
pub(crate) fn library(settings: &Settings, launcher: &Launcher) -> Result<Api> {
    let Some(library) = loaded() else {
        return Api::probe(&search(settings, launcher).require("this program asks for MPI")?);
    };
    match &settings.libmpi {
        Some(choice) if !names(choice, &library) => Err(Error::setting(
            "UNICOMM_LIBMPI",
            format!(
                "it names {}, but this process has already loaded {} and can use only one; unset it",
                choice.display(),
                library.path().display()
            ),
        )),
        _ => Api::probe(&library),
    }
}

/// The launcher's own directories come before the loader's. Nothing is unloaded, and a wrong copy would
/// leave its PMIx and hwloc behind for the right one.
fn search(settings: &Settings, launcher: &Launcher) -> Search {
    let wanted = if launcher.prefers_mpich() { &MPICH_FIRST } else { &OPEN_MPI_FIRST };
    keeping_signals(|| {
        if let Some(choice) = &settings.libmpi {
            return wanted.search(Some(choice));
        }
        let directories = launcher.library_directories();
        let own = wanted.sonames.iter().flat_map(|name| directories.iter().map(move |path| path.join(name)));
        let mut attempts = Vec::new();
        let found = own.filter(|path| path.is_file()).find_map(|path| {
            let mut search = wanted.search(Some(&path));
            attempts.append(&mut search.attempts);
            search.found.is_some().then_some(search)
        });
        let mut search = found.unwrap_or_else(|| wanted.search(None));
        search.attempts.splice(..0, attempts);
        search
    })
}

/// A copy in this process under any name that begins `libmpi`, and of several the initialized one.
fn loaded() -> Option<Library> {
    unsafe extern "C" fn note(object: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record, and the vector that it was given below.
        let (name, paths) = unsafe { ((*object).dlpi_name, &mut *paths.cast::<Vec<PathBuf>>()) };
        if !name.is_null() {
            // SAFETY: the name ends in a zero, and lasts for this call.
            let path = Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(name) }.to_bytes()));
            if path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"libmpi")) {
                paths.push(path.to_owned());
            }
        }
        0
    }
    let mut paths = Vec::<PathBuf>::new();
    // SAFETY: `note` takes such a vector.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut paths).cast()) };
    let copies = paths.iter().filter_map(|path| MPICH_FIRST.search(Some(path)).found);
    copies.min_by_key(|library| !progress(library).0)
}

/// Whether it was initialized and whether finalized, which can be asked of any ABI.
fn progress(library: &Library) -> (bool, bool) {
    let ask = |name| {
        let mut flag = 0;
        // SAFETY: both functions have this type, and any thread may call them at any time.
        unsafe {
            let function = library.symbol::<unsafe extern "C" fn(*mut c_int) -> c_int>(name);
            function.is_ok_and(|function| function(&mut flag) == 0) && flag != 0
        }
    };
    (ask(c"MPI_Initialized"), ask(c"MPI_Finalized"))
}

/// Whether the user's `choice` means this library, found out without loading another.
fn names(choice: &Path, library: &Library) -> bool {
    if choice.as_os_str().as_bytes().contains(&b'/') || choice.is_dir() {
        let is_it = |path: PathBuf| path == library.path() || Some(&*path) == library.path().parent();
        return choice.canonicalize().is_ok_and(is_it);
    }
    let Ok(name) = CString::new(choice.as_os_str().as_bytes()) else { return false };
    // SAFETY: with RTLD_NOLOAD no code runs.
    !unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOLOAD | libc::RTLD_LAZY) }.is_null()
}
