//! The seam below which the libraries differ, and the choice between them.

mod cblas;
pub(crate) mod gpu;
mod rust;

use std::fmt;
use std::path::PathBuf;

use comm_backend::{Attempt, Search};
use comm_core::internal::Settings;
use comm_core::{BlasChoice, Error, Result};
use comm_gpu::internal::Address;

use crate::element::Kind;
use crate::view::Operand;

/// Whose BLAS it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// NVIDIA's cuBLAS.
    Cublas,
    /// AMD's hipBLAS.
    Hipblas,
    /// OpenBLAS.
    OpenBlas,
    /// Intel's MKL.
    Mkl,
    /// BLIS.
    Blis,
    /// Any other CBLAS, which `UNICOMM_LIBBLAS` names.
    Cblas,
    /// The one that is built in, over the `matrixmultiply` crate.
    Rust,
}

impl Backend {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Cublas => "cuBLAS",
            Self::Hipblas => "hipBLAS",
            Self::OpenBlas => "OpenBLAS",
            Self::Mkl => "MKL",
            Self::Blis => "BLIS",
            Self::Cblas => "CBLAS",
            Self::Rust => "Rust BLAS",
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The library behind a context.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Library {
    /// Whose it is.
    pub backend: Backend,
    /// Its version, such as `0.3.21`, if it tells.
    pub version: Option<String>,
    /// The file that was loaded. The built-in one has none.
    pub path: Option<PathBuf>,
    /// The bits of the signed integers that hold its sizes and strides: 32 or 64.
    pub integer_bits: u32,
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.version {
            Some(version) => write!(f, "{} {version}", self.backend),
            None => write!(f, "{}", self.backend),
        }
    }
}

/// A call that has been checked: its sizes fit the library, no output is empty, and the output overlaps
/// nothing. Scalars and results are on the host, unless a GPU's handle is in device mode.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Routine {
    Copy {
        x: Operand,
        y: Operand,
    },
    Scal {
        alpha: Address,
        x: Operand,
    },
    Axpy {
        alpha: Address,
        x: Operand,
        y: Operand,
    },
    Dot {
        x: Operand,
        y: Operand,
        conjugates: bool,
        result: Address,
    },
    Nrm2 {
        x: Operand,
        result: Address,
    },
    Asum {
        x: Operand,
        result: Address,
    },
    /// The result counts from 1. It is a `u64` on the host, and an `i32` from a GPU.
    Iamax {
        x: Operand,
        result: Address,
    },
    /// `b` and `c` are vectors, and `a` is neither empty nor just conjugated.
    Gemv(Product),
    Gemm(Product),
}

/// `c = alpha * a * b + beta * c`, for each matrix of the batch, with `c` in column order.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Product {
    pub(crate) alpha: Address,
    pub(crate) a: Operand,
    pub(crate) b: Operand,
    pub(crate) beta: Address,
    pub(crate) c: Operand,
    /// The terms of each sum.
    pub(crate) depth: usize,
}

impl Product {
    /// The products of the batch, one by one.
    fn each(self) -> impl Iterator<Item = Self> {
        (0..self.c.count).map(move |at| Self {
            a: self.a.nth(at),
            b: self.b.nth(at),
            c: self.c.nth(at),
            ..self
        })
    }
}

/// A BLAS that runs on the host.
pub(crate) trait HostBlas: Send + Sync {
    fn library(&self) -> &Library;
    /// The threads that a call from this thread may use, if that is known.
    fn threads(&self) -> Option<usize>;
    /// Sets them for the whole process. A mere share gives way to the library's own variables.
    fn set_threads(&self, threads: usize, is_share: bool);
    /// # Safety
    ///
    /// Every address is valid for elements of that kind, which is no half.
    unsafe fn run(&self, kind: Kind, routine: Routine) -> Result<()>;
}

/// The host's BLAS that the settings ask for.
pub(crate) fn on_host(settings: &Settings, attempts: &mut Vec<Attempt>) -> Result<&'static dyn HostBlas> {
    match (settings.blas, &settings.libblas) {
        (BlasChoice::Rust, None) => Ok(&*rust::RUST),
        (BlasChoice::Rust, Some(path)) => {
            let detail = format!("it names {}, but UNICOMM_BLAS is rust; unset one of them", path.display());
            Err(Error::setting("UNICOMM_LIBBLAS", detail))
        }
        _ => Ok(match cblas::find(settings, attempts)? {
            Some(library) => library,
            None => &*rust::RUST,
        }),
    }
}

/// Ends a search, and keeps what it tried.
fn require(search: Search, reason: &str, attempts: &mut Vec<Attempt>) -> Result<comm_backend::Library> {
    attempts.extend_from_slice(&search.attempts);
    search.require(reason)
}

/// The first word of `text` that looks like a version.
fn version_in(text: &str) -> Option<String> {
    let is_version = |word: &&str| word.starts_with(|c: char| c.is_ascii_digit()) && word.contains('.');
    text.split([' ', '-']).find(is_version).map(str::to_owned)
}

/// What a context would use, for `unicomm info`.
#[derive(Debug)]
pub struct Survey {
    /// What was looked for.
    pub name: &'static str,
    /// What was found.
    pub outcome: Result<&'static Library>,
    /// What failed before that.
    pub attempts: Vec<Attempt>,
}

/// The host's BLAS, and then the GPU's if there is a GPU.
pub fn survey(settings: &Settings) -> Vec<Survey> {
    let mut attempts = Vec::new();
    let outcome = on_host(settings, &mut attempts).map(HostBlas::library);
    let mut all = vec![Survey { name: "BLAS", outcome, attempts }];
    if let Ok(driver) = comm_gpu::internal::choose(settings) {
        let mut attempts = Vec::new();
        let outcome = gpu::find(driver, settings, &mut attempts).map(|blas| &blas.library);
        all.push(Survey { name: gpu::Dialect::of(driver.vendor()).backend.name(), outcome, attempts });
    }
    all
}
