//! The C interface of libmpi, in each of its ABIs.

mod batch;
mod constants;
mod functions;

use std::ffi::{c_char, c_int};
use std::fmt;
use std::path::PathBuf;

use comm_backend::Library;
use comm_core::{BackendErrorKind, Error, Result};

pub(crate) use self::batch::Batch;
pub(crate) use self::constants::Constants;
pub use self::constants::{Value, expectations};
pub use self::functions::PROTOTYPES;
pub(crate) use self::functions::{Functions, REQUIRED, UserFunction};

/// Room for `MPI_MAX_ERROR_STRING` and `MPI_MAX_LIBRARY_VERSION_STRING` in every ABI.
const TEXT_BYTES: usize = 8192;

/// What the first line of the version has in the libraries that share MPICH's ABI.
const MPICH_RELATIVES: [&str; 3] = ["MPICH", "MVAPICH", "Intel(R) MPI"];

/// A binary interface of libmpi.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Abi {
    /// That of Open MPI.
    OpenMpi,
    /// That of MPICH, Intel MPI, Cray MPICH and MVAPICH.
    Mpich,
    /// The standard one of MPI 5.
    Standard,
}

/// Any handle. A 32-bit one is in the low half, which is also where a pointer to this points.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Handle(pub(crate) usize);

const _: () = assert!(cfg!(target_endian = "little") && size_of::<usize>() == 8);

/// Room for the `MPI_Status` of every ABI.
#[derive(Debug, Default)]
#[repr(C, align(8))]
pub(crate) struct RawStatus(pub(crate) [c_int; 8]);

/// What an MPI function returns.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub(crate) struct Code(pub(crate) c_int);

/// A loaded libmpi, and how to speak to it.
#[derive(Debug)]
pub(crate) struct Api {
    pub(crate) abi: Abi,
    pub(crate) path: PathBuf,
    /// The library's name and version, on one line.
    pub(crate) version: String,
    pub(crate) functions: Functions,
    pub(crate) constants: Constants,
}

impl Api {
    /// Tells the ABI with calls that are allowed before `MPI_Init`.
    pub(crate) fn probe(library: &Library) -> Result<Self> {
        let mut functions = Functions::bind(library)?;
        // SAFETY: it takes no handle, and the buffer is long enough in every ABI.
        let version = text(|buffer, len| unsafe { functions.get_library_version(buffer, len) });
        let first_line = version.lines().next().and_then(|line| line.split(',').next()).unwrap_or_default();
        let version = first_line.split_whitespace().collect::<Vec<_>>().join(" ");

        type AbiVersion = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
        // MPICH 5's ordinary library has the function too, and answers -1.
        let (mut major, mut minor) = (-1, -1);
        // SAFETY: MPI 5 gives the function this type, and the data is never read.
        let is_open_mpi = unsafe {
            if let Ok(abi_version) = library.symbol::<AbiVersion>(c"MPI_Abi_get_version") {
                abi_version(&mut major, &mut minor);
            }
            library.symbol::<*const u8>(c"ompi_mpi_comm_world").is_ok()
        };
        let abi = match major {
            1 => Abi::Standard,
            ..1 if is_open_mpi => Abi::OpenMpi,
            ..1 if MPICH_RELATIVES.iter().any(|name| version.contains(name)) => Abi::Mpich,
            _ => {
                let detail = format!(
                    "{} ({version}) has the ABI of neither Open MPI nor MPICH, nor version 1 of the standard \
                     one; set UNICOMM_LIBMPI to a library that has",
                    library.path().display()
                );
                return Err(Error::library("MPI", detail));
            }
        };
        functions.has_narrow_handles = abi == Abi::Mpich;
        let constants = Constants::resolve(abi, library)?;
        Ok(Self { abi, path: library.path().to_owned(), version, functions, constants })
    }

    /// Whether MPI has been initialized, and whether it has been finalized.
    pub(crate) fn progress(&self) -> (bool, bool) {
        let (mut initialized, mut finalized) = (0, 0);
        // SAFETY: any thread may call these at any time.
        _ = unsafe {
            (self.functions.initialized(&mut initialized), self.functions.finalized(&mut finalized))
        };
        (initialized != 0, finalized != 0)
    }

    /// The handle of this ABI for a program's `MPI_Comm`, whose cast may have extended its sign.
    pub(crate) fn handle(&self, raw: usize) -> Handle {
        Handle(if self.functions.has_narrow_handles { raw as u32 as usize } else { raw })
    }

    /// Two handles as C lays out an array of them.
    pub(crate) fn pair(&self, first: Handle, second: Handle) -> [Handle; 2] {
        match self.functions.has_narrow_handles {
            true => [Handle(first.0 | second.0 << 32), Handle(0)],
            false => [first, second],
        }
    }

    pub(crate) fn check(&self, function: &str, code: Code) -> Result<()> {
        if code.0 == 0 { Ok(()) } else { Err(self.failure(function, code)) }
    }

    #[cold]
    fn failure(&self, function: &str, Code(code): Code) -> Error {
        let mut class = 0;
        // SAFETY: the library gave the code, and the buffer is long enough in every ABI.
        let words = text(|buffer, len| unsafe {
            _ = self.functions.error_class(code, &mut class);
            self.functions.error_string(code, buffer, len)
        });
        let known = &self.constants;
        let kind = match class {
            _ if class == known.no_memory => BackendErrorKind::OutOfResources,
            _ if class == known.bad_argument => BackendErrorKind::InvalidArgument,
            _ => BackendErrorKind::Other,
        };
        Error::backend("MPI", kind, code, format!("{function} failed in {self}: {}", words.trim()))
    }
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.path.display(), self.version)
    }
}

impl fmt::Display for Abi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::OpenMpi => "Open MPI",
            Self::Mpich => "MPICH",
            Self::Standard => "standard",
        })
    }
}

fn text(fill: impl FnOnce(*mut c_char, *mut c_int) -> Code) -> String {
    let mut buffer = vec![0u8; TEXT_BYTES];
    _ = fill(buffer.as_mut_ptr().cast(), &mut 0);
    String::from_utf8_lossy(buffer.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}
