//! Finds an outside library at run time, and records each place that it looked.

use std::error::Error as _;
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::fmt::{self, Write};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use comm_core::{Error, Result};
use libloading::os::unix::Library as Handle;

/// What a back end knows about the library that it needs.
#[derive(Debug)]
pub struct Wanted {
    /// What to call it in messages.
    pub name: &'static str,
    /// The variable with which the user picks a copy.
    pub setting: &'static str,
    /// Its versioned sonames, best first.
    pub sonames: &'static [&'static str],
    /// Its name without a version. That comes last, because it may be a stub for the linker.
    pub bare_name: &'static str,
    /// The symbols without which a copy is of no use. There is at least one.
    pub required: &'static [&'static CStr],
    /// Gives the paths of more copies, once the loader has found none.
    pub elsewhere: fn() -> Vec<PathBuf>,
}

/// A place that did not have a usable copy.
#[derive(Clone, Debug)]
pub struct Attempt {
    /// The name or path that was tried.
    pub candidate: String,
    /// Why it failed.
    pub reason: String,
}

/// How the search for a library went.
#[derive(Debug)]
pub struct Search {
    /// The copy to use.
    pub found: Option<Library>,
    /// What failed before it, in order.
    pub attempts: Vec<Attempt>,
    wanted: &'static Wanted,
    chosen_by_user: bool,
}

/// A loaded library. It stays loaded, since its threads and exit handlers may outlive any owner.
#[derive(Debug)]
pub struct Library {
    name: &'static str,
    handle: ManuallyDrop<Handle>,
    path: PathBuf,
}

impl Wanted {
    /// Tries the user's `choice` alone if there is one: a name, a file or a directory. Otherwise tries a
    /// copy that is already loaded, the sonames, the bare name and then [`elsewhere`](Self::elsewhere).
    pub fn search(&'static self, choice: Option<&Path>) -> Search {
        let mut search = self.begin(choice);
        let names = || self.sonames.iter().chain([&self.bare_name]).map(PathBuf::from);
        match choice {
            Some(directory) if directory.is_dir() => search.load(names().map(|name| directory.join(name))),
            Some(choice) => search.load([choice.to_owned()]),
            None => {
                search.reuse(names());
                if search.found.is_none() {
                    search.load(names().chain(std::iter::once_with(self.elsewhere).flatten()));
                }
            }
        }
        search
    }

    /// A search that has tried nothing yet, for a back end that has an order of its own.
    pub fn begin(&'static self, choice: Option<&Path>) -> Search {
        Search { found: None, attempts: Vec::new(), wanted: self, chosen_by_user: choice.is_some() }
    }

    /// Where it may be in a vendor's tree, which one of `variables` may name.
    pub fn under(&self, variables: &[&str], usual: &str, folder: &str) -> Vec<PathBuf> {
        let named =
            variables.iter().filter_map(std::env::var_os).filter(|root| !root.is_empty()).map(PathBuf::from);
        let roots = named.chain([usual.into()]);
        roots.flat_map(|root| self.sonames.iter().map(move |name| root.join(folder).join(name))).collect()
    }
}

impl Search {
    /// The library, or an error that lists the attempts. `reason` says why it is needed.
    pub fn require(self, reason: &str) -> Result<Library> {
        let Wanted { name, setting, .. } = *self.wanted;
        self.found.ok_or_else(|| {
            let mut detail = format!("{reason}, but no usable {name} library was found. Tried:");
            for attempt in &self.attempts {
                _ = write!(detail, "\n  {attempt}");
            }
            _ = if self.chosen_by_user {
                write!(detail, "\nCorrect {setting}, or unset it to search the usual places.")
            } else {
                write!(detail, "\nInstall {name}, add its directory to LD_LIBRARY_PATH, or set {setting}.")
            };
            Error::library(name, detail)
        })
    }

    /// Takes a copy that is already loaded. Two copies of one library in a process usually crash it.
    pub fn reuse(&mut self, mut names: impl Iterator<Item = PathBuf>) {
        let loaded = names.find_map(|name| open(&name, libc::RTLD_NOLOAD).ok());
        let outcome = loaded.ok_or_else(|| "there is none".to_owned());
        self.consider("a copy that is already loaded".to_owned(), outcome);
    }

    /// Loads the first usable one of these names or paths.
    pub fn load(&mut self, candidates: impl IntoIterator<Item = PathBuf>) {
        for candidate in candidates {
            self.consider(candidate.display().to_string(), open(&candidate, 0));
            if self.found.is_some() {
                return;
            }
        }
    }

    fn consider(&mut self, candidate: String, opened: Result<ManuallyDrop<Handle>, String>) {
        match opened.and_then(|handle| Library::check(self.wanted, handle)) {
            Ok(library) => self.found = Some(library),
            Err(reason) => {
                let reason = reason.strip_prefix(&format!("{candidate}: ")).unwrap_or(&reason).to_owned();
                self.attempts.push(Attempt { candidate, reason });
            }
        }
    }
}

impl Library {
    /// Loads a file that another library will ask for by name. If this fails, that library reports it.
    pub fn preload(path: &Path) {
        _ = open(path, 0);
    }

    /// The file that was loaded.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Looks up a symbol. The result is valid for the rest of the process.
    ///
    /// # Safety
    ///
    /// `T` is the function pointer type of the symbol, or a raw pointer to its data.
    pub unsafe fn symbol<T: Copy>(&self, name: &CStr) -> Result<T> {
        // SAFETY: the caller vouches for the type.
        let symbol = unsafe { self.handle.get::<T>(name) };
        symbol.map(|symbol| *symbol).map_err(|_| {
            let (path, symbol) = (self.path.display(), name.to_string_lossy());
            Error::library(self.name, format!("{path} lacks the symbol {symbol}; use a newer {}", self.name))
        })
    }

    fn check(wanted: &Wanted, handle: ManuallyDrop<Handle>) -> Result<Self, String> {
        // SAFETY: any symbol has an address, and this one is never followed.
        let address = |name: &CStr| unsafe { handle.get::<*const c_void>(name) }.ok().map(|symbol| *symbol);
        let missing: Vec<_> = (wanted.required.iter())
            .filter(|name| address(name).is_none_or(|address| address.is_null()))
            .map(|name| name.to_string_lossy())
            .collect();
        if !missing.is_empty() {
            return Err(format!("it lacks {}", missing.join(", ")));
        }
        let path = wanted.required.first().and_then(|name| file_holding(address(name)?));
        Ok(Self { name: wanted.name, path: path.unwrap_or_else(|| wanted.bare_name.into()), handle })
    }
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.candidate, self.reason)
    }
}

fn open(candidate: &Path, flags: c_int) -> Result<ManuallyDrop<Handle>, String> {
    // The loader would wait for ever on a named pipe.
    let is_path = candidate.as_os_str().as_bytes().contains(&b'/');
    if is_path && candidate.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return Err("it is not a regular file".to_owned());
    }
    // Binding now turns a symbol that a dependency lacks into an error here, not a crash later.
    let flags = flags | libc::RTLD_NOW | libc::RTLD_LOCAL;
    // SAFETY: this runs the library's initializers, which the user or the system's search path vouches
    // for as they do for a linked library. It is never closed, so its finalizers run only at exit.
    let opened = unsafe { Handle::open(Some(candidate.as_os_str()), flags) };
    opened.map(ManuallyDrop::new).map_err(|error| error.source().unwrap_or(&error).to_string())
}

fn file_holding(address: *const c_void) -> Option<PathBuf> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills `info` when it succeeds, and the name lives as long as its library.
    let name = unsafe {
        if libc::dladdr(address, info.as_mut_ptr()) == 0 || info.assume_init().dli_fname.is_null() {
            return None;
        }
        CStr::from_ptr(info.assume_init().dli_fname)
    };
    let path = Path::new(OsStr::from_bytes(name.to_bytes()));
    Some(path.canonicalize().unwrap_or_else(|_| path.to_owned()))
}

#[cfg(all(test, target_env = "gnu"))]
mod tests {
    use super::*;

    /// The C library's mathematics, which every system has.
    const MATHS: Wanted = Wanted {
        name: "maths",
        setting: "UNICOMM_LIBMATHS",
        sonames: &["libunicomm-absent.so.9", "libm.so.6"],
        bare_name: "libunicomm-absent.so",
        required: &[c"cbrt"],
        elsewhere: Vec::new,
    };

    fn candidates(search: &Search) -> Vec<&str> {
        search.attempts.iter().map(|attempt| attempt.candidate.as_str()).collect()
    }

    #[test]
    fn a_missing_optional_symbol_fails_only_its_own_call() {
        let library = MATHS.search(None).require("a test needs it").unwrap();
        assert!(library.path().is_absolute() && library.path().is_file());
        // SAFETY: the first is never called, and the second has this type in C.
        let (absent, root) = unsafe {
            (library.symbol::<*const u8>(c"absent"), library.symbol::<extern "C" fn(f64) -> f64>(c"cbrt"))
        };
        assert!(absent.unwrap_err().to_string().contains("lacks the symbol absent"));
        assert_eq!(root.unwrap()(8.0), 2.0);
    }

    #[test]
    fn a_loaded_copy_comes_before_a_better_soname() {
        let loaded =
            &Wanted { sonames: &["libunicomm-absent.so.9", "libc.so.6"], required: &[c"getpid"], ..MATHS };
        let search = loaded.search(None);
        assert!(search.found.is_some() && search.attempts.is_empty(), "{search:?}");
    }

    #[test]
    fn an_absent_library_lists_each_attempt_in_order() {
        let elsewhere = || vec!["/nowhere/libmaths.so".into()];
        let absent = Box::leak(Box::new(Wanted { sonames: &["libunicomm-absent.so.9"], elsewhere, ..MATHS }));
        let search = absent.search(None);
        let expected = [
            "a copy that is already loaded",
            "libunicomm-absent.so.9",
            "libunicomm-absent.so",
            "/nowhere/libmaths.so",
        ];
        assert_eq!(candidates(&search), expected);
        let message = search.require("a test needs it").unwrap_err().to_string();
        assert!(expected.iter().chain(&["UNICOMM_LIBMATHS"]).all(|part| message.contains(part)), "{message}");
    }

    #[test]
    fn the_users_choice_has_no_fallback() {
        for (choice, reason) in [
            ("/nowhere/libm.so.6", "cannot open"),
            ("/dev/null", "not a regular file"),
            ("libc.so.6", "it lacks cbrt"),
        ] {
            let search = MATHS.search(Some(Path::new(choice)));
            assert!(search.found.is_none());
            assert_eq!(candidates(&search), [choice]);
            assert!(search.attempts[0].reason.contains(reason), "{search:?}");
        }
    }

    #[test]
    fn the_users_choice_may_be_a_directory() {
        let path = MATHS.search(None).found.unwrap().path;
        assert_eq!(MATHS.search(path.parent()).found.unwrap().path, path);
    }
}
