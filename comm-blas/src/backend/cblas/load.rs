//! Finds a CBLAS, and learns whose it is and how wide its integers are.

use std::ffi::{CStr, CString, c_char, c_int};
use std::path::PathBuf;
use std::sync::Mutex;

use comm_backend::{Attempt, Wanted};
use comm_core::internal::{Settings, without_signals};
use comm_core::{BlasChoice, Error, Result};
use comm_gpu::internal::Address;

use super::{Cblas, Dot, Table, Threads};
use crate::backend::{Backend, Library, require, version_in};
use crate::lock;

/// Never `libblas.so.3`, which may be the reference loops: the built-in products are faster than those.
const SONAMES: &[&str] = &[
    "libopenblas.so.0",
    "libopenblasp.so.0",
    "libopenblas64.so.0",
    "libmkl_rt.so.3",
    "libmkl_rt.so.2",
    "libmkl_rt.so.1",
    "libblis.so.4",
    "libblis-mt.so.4",
    "libblis64.so.4",
];

static ANY: Wanted = Wanted {
    name: "BLAS",
    setting: "UNICOMM_LIBBLAS",
    sonames: SONAMES,
    bare_name: "libopenblas.so",
    required: &[c"cblas_dgemm"],
    elsewhere: Vec::new,
};
static OPENBLAS: Wanted = Wanted {
    name: "OpenBLAS",
    sonames: SONAMES.split_at(3).0,
    required: &[c"cblas_dgemm", c"openblas_get_config"],
    ..ANY
};
static MKL: Wanted = Wanted {
    name: "MKL",
    sonames: SONAMES.split_at(6).0.split_at(3).1,
    bare_name: "libmkl_rt.so",
    required: &[c"cblas_dgemm", c"MKL_Get_Version_String"],
    ..ANY
};
static BLIS: Wanted = Wanted {
    name: "BLIS",
    sonames: SONAMES.split_at(6).1,
    bare_name: "libblis.so",
    required: &[c"cblas_dgemm", c"bli_info_get_version_str"],
    ..ANY
};
/// The build whose symbols end in `64_`, so that it can share a process with a 32-bit one.
static SUFFIXED: Wanted = Wanted {
    sonames: &["libopenblas64_.so.0"],
    bare_name: "libopenblas64_.so",
    required: &[c"cblas_dgemm64_"],
    ..ANY
};

/// The library that the settings ask for. `None` if they ask for none, and there is none.
pub(in crate::backend) fn find(
    settings: &Settings,
    attempts: &mut Vec<Attempt>,
) -> Result<Option<&'static Cblas>> {
    type Search = (BlasChoice, Option<PathBuf>, Option<&'static Cblas>, Vec<Attempt>);
    static SEARCHES: Mutex<Vec<Search>> = Mutex::new(Vec::new());
    let (choice, named) = (settings.blas, settings.libblas.as_deref());
    let mut searches = lock(&SEARCHES);
    if let Some((_, _, found, tried)) =
        searches.iter().find(|old| (old.0, old.1.as_deref()) == (choice, named))
    {
        attempts.clone_from(tried);
        return Ok(*found);
    }
    let (wanted, may_be_suffixed) = match choice {
        BlasChoice::OpenBlas => (&OPENBLAS, true),
        BlasChoice::Mkl => (&MKL, false),
        BlasChoice::Blis => (&BLIS, false),
        _ => (&ANY, true),
    };
    // OpenBLAS starts its threads as it loads.
    let (mut search, mut suffix) = (without_signals(|| wanted.search(named)), "");
    if search.found.is_none() && may_be_suffixed {
        let second = without_signals(|| SUFFIXED.search(named));
        let is_new = |new: &Attempt| search.attempts.iter().all(|old| old.candidate != new.candidate);
        let more: Vec<_> = second.attempts.into_iter().filter(is_new).collect();
        search.attempts.extend(more);
        (search.found, suffix) = (second.found, "64_");
    }
    let setting = if named.is_some() { "UNICOMM_LIBBLAS" } else { "UNICOMM_BLAS" };
    let found = match require(search, &format!("{setting} asks for a library"), attempts) {
        // One file has one pool of threads, however it was asked for.
        Ok(file) => Some(
            match searches
                .iter()
                .filter_map(|old| old.2)
                .find(|old| old.library.path.as_deref() == Some(file.path()))
            {
                Some(old) => old,
                None => Box::leak(Box::new(Symbols { file, suffix }.bind()?)),
            },
        ),
        Err(_) if choice == BlasChoice::Auto && named.is_none() => None,
        Err(error) => return Err(error),
    };
    searches.push((choice, settings.libblas.clone(), found, attempts.clone()));
    Ok(found)
}

struct Symbols {
    file: comm_backend::Library,
    suffix: &'static str,
}

impl Symbols {
    /// # Safety
    ///
    /// `T` is the type of the function.
    unsafe fn get<T: Copy>(&self, name: &str) -> Result<T> {
        let name = CString::new(format!("{name}{}", self.suffix)).expect("the names here hold no zero");
        // SAFETY: the caller vouches for the type.
        unsafe { self.file.symbol(&name) }
    }

    /// The routines of the type `letter`, whose norms are called by `norms`.
    ///
    /// # Safety
    ///
    /// `S` and `R` are that type's.
    unsafe fn table<S, R>(&self, letter: &str, norms: &str) -> Result<Table<S, R>> {
        let name = |routine| format!("cblas_{letter}{routine}");
        // SAFETY: these are the signatures in cblas.h.
        unsafe {
            Ok(Table {
                copy: self.get(&name("copy"))?,
                scal: self.get(&name("scal"))?,
                axpy: self.get(&name("axpy"))?,
                dot: match letter == norms {
                    true => Dot::Real(self.get(&name("dot"))?),
                    false => Dot::Complex([self.get(&name("dotu_sub"))?, self.get(&name("dotc_sub"))?]),
                },
                nrm2: self.get(&format!("cblas_{norms}nrm2"))?,
                asum: self.get(&format!("cblas_{norms}asum"))?,
                iamax: self.get(&format!("cblas_i{letter}amax"))?,
                gemv: self.get(&name("gemv"))?,
                gemm: self.get(&name("gemm"))?,
            })
        }
    }

    fn bind(&self) -> Result<Cblas> {
        // SAFETY: the types go with the letters.
        let tables = unsafe {
            (self.table("s", "s")?, self.table("d", "d")?, self.table("c", "sc")?, self.table("z", "dz")?)
        };
        let (backend, text) = self.identify();
        let path = Some(self.file.path().to_owned());
        let library = Library {
            backend,
            version: version_in(&text),
            path,
            integer_bits: self.integer_bits(&tables.1)?,
        };
        // SAFETY: that is its signature in OpenBLAS's cblas.h.
        let is_serial = unsafe { self.get::<extern "C" fn() -> c_int>("openblas_get_parallel") }
            .is_ok_and(|get| get() == 0);
        Ok(Cblas {
            library,
            tables,
            threads: self.threads(backend),
            wanted: 0.into(),
            turn: ().into(),
            is_serial,
        })
    }

    /// Asks the library itself, since neither its name nor its symbols tell: MKL's width is chosen at run time.
    fn integer_bits(&self, table: &Table<f64, f64>) -> Result<u32> {
        // The length is 1 in 32 bits, and in 64 it is negative, which means none.
        let (len, element) = (1 - (1 << 32), [1.0]);
        // SAFETY: at most that one element is read.
        match unsafe { (table.asum)(len, element.as_ptr() as Address, 1) } {
            1.0 => Ok(32),
            0.0 => Ok(64),
            sum => {
                let path = self.file.path().display();
                Err(Error::library("BLAS", format!("{path} is no CBLAS: its sum of the number 1 is {sum}")))
            }
        }
    }

    /// Whose it is, and what it says about itself.
    fn identify(&self) -> (Backend, String) {
        // SAFETY: these are the signatures in the vendors' headers, and each gives text with a zero at its end.
        unsafe {
            let text = |start: *const c_char| CStr::from_ptr(start).to_string_lossy().into_owned();
            if let Ok(get) = self.get::<extern "C" fn(*mut c_char, c_int)>("MKL_Get_Version_String") {
                let mut buffer = [0; 256];
                get(buffer.as_mut_ptr(), 255);
                return (Backend::Mkl, text(buffer.as_ptr()));
            }
            let others =
                [(Backend::OpenBlas, "openblas_get_config"), (Backend::Blis, "bli_info_get_version_str")];
            let ask = |(backend, name)| Some((backend, text(self.get::<extern "C" fn() -> _>(name).ok()?())));
            others.into_iter().find_map(ask).unwrap_or((Backend::Cblas, String::new()))
        }
    }

    fn threads(&self, backend: Backend) -> Option<Threads> {
        let (get, set, variable) = match backend {
            Backend::OpenBlas => {
                ("openblas_get_num_threads", "openblas_set_num_threads", "OPENBLAS_NUM_THREADS")
            }
            Backend::Mkl => ("MKL_Get_Max_Threads", "MKL_Set_Num_Threads", "MKL_NUM_THREADS"),
            Backend::Blis => ("bli_thread_get_num_threads", "bli_thread_set_num_threads", "BLIS_NUM_THREADS"),
            _ => return None,
        };
        let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
        let is_users = is_set(variable) || is_set("OMP_NUM_THREADS");
        // SAFETY: each gives or takes one integer.
        unsafe { Some(Threads { get: self.get(get).ok()?, set: self.get(set).ok()?, is_users }) }
    }
}
