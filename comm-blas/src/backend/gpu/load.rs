//! Finds the cuBLAS or hipBLAS that goes with the driver.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use comm_backend::{Attempt, Search, Wanted};
use comm_core::internal::Settings;
use comm_core::{BackendErrorKind, Error, Result};
use comm_gpu::Vendor;
use comm_gpu::internal::{CUBLAS, Driver};

use super::GpuBlas;
use super::raw::*;
use crate::backend::{Backend, Library, require};
use crate::lock;

/// A hipBLAS is linked to one major version of HIP, and would load a second runtime beside any other.
static FOR_HIP_7: Wanted = Wanted {
    name: "hipBLAS",
    setting: "UNICOMM_LIBHIPBLAS",
    sonames: &["libhipblas.so.3"],
    bare_name: "libhipblas.so",
    required: &[c"hipblasCreate"],
    elsewhere: || in_rocm(&FOR_HIP_7),
};
static FOR_HIP_6: Wanted =
    Wanted { sonames: &["libhipblas.so.2"], elsewhere: || in_rocm(&FOR_HIP_6), ..FOR_HIP_7 };
static FOR_HIP_5: Wanted = Wanted {
    sonames: &["libhipblas.so.1", "libhipblas.so.0"],
    elsewhere: || in_rocm(&FOR_HIP_5),
    ..FOR_HIP_7
};

fn in_rocm(wanted: &Wanted) -> Vec<PathBuf> {
    wanted.under(&["ROCM_PATH", "HIP_PATH"], "/opt/rocm", "lib")
}

fn search(driver: &dyn Driver, choice: Option<&Path>) -> Search {
    match (driver.vendor(), driver.version().split('.').next()) {
        (Vendor::Hip, Some("5")) => FOR_HIP_5.search(choice),
        (Vendor::Hip, Some("6")) => FOR_HIP_6.search(choice),
        (Vendor::Hip, _) => FOR_HIP_7.search(choice),
        _ => CUBLAS.search(choice, driver.into()),
    }
}

/// The BLAS of `driver`'s vendor. A process keeps the first copy that works.
pub(crate) fn find(
    driver: &dyn Driver,
    settings: &Settings,
    attempts: &mut Vec<Attempt>,
) -> Result<&'static GpuBlas> {
    static LOADED: Mutex<Vec<(Vendor, Option<PathBuf>, &'static GpuBlas)>> = Mutex::new(Vec::new());
    let vendor = driver.vendor();
    let (setting, named) = match vendor {
        Vendor::Hip => (FOR_HIP_7.setting, &settings.libhipblas),
        _ => (CUBLAS.wanted.setting, &settings.libcublas),
    };
    let mut loaded = lock(&LOADED);
    match loaded.iter().find(|old| old.0 == vendor) {
        Some((_, first, blas)) if named.is_none() || named == first => Ok(blas),
        Some((_, _, blas)) => {
            Err(Error::setting(setting, format!("this process already uses {}", blas.library)))
        }
        None => {
            let file =
                require(search(driver, named.as_deref()), "a BLAS context on this GPU needs it", attempts)?;
            let blas = Box::leak(Box::new(bind(&file, Dialect::of(vendor))?));
            loaded.push((vendor, named.clone(), blas));
            Ok(blas)
        }
    }
}

/// Loads a named file with no driver, for the checks that run without a GPU.
#[cfg(test)]
pub(super) fn open(vendor: Vendor, path: &Path) -> Result<GpuBlas> {
    let search = match vendor {
        Vendor::Hip => FOR_HIP_7.search(Some(path)),
        _ => CUBLAS.search(Some(path), comm_gpu::internal::CudaSupport::ALL),
    };
    bind(&search.require("a test needs it")?, Dialect::of(vendor))
}

fn bind(file: &comm_backend::Library, dialect: &'static Dialect) -> Result<GpuBlas> {
    let (mut calls, mut halves) = (Calls::bind(file, dialect), dialect.halves);
    let version = if dialect.backend == Backend::Cublas {
        Some(cublas_version(file)?)
    } else {
        // Version 2 takes HIP's numbers for types under a second name, and version 3, like 2.1 the first with
        // math modes, under the plain one.
        // SAFETY: the header check covers this name too.
        let second = unsafe { Function::bind(file, format!("{}_v2", calls.gemm_halves[0].symbol)) };
        if second.found.is_ok() {
            calls.gemm_halves = [second];
        } else if calls.set_math_mode[0].found.is_err() {
            halves = EARLY_HIPBLAS_HALVES;
        }
        version_of_file(file.path())
    };
    let path = Some(file.path().to_owned());
    Ok(GpuBlas {
        library: Library { backend: dialect.backend, version, path, integer_bits: 32 },
        dialect,
        calls,
        halves,
    })
}

fn cublas_version(file: &comm_backend::Library) -> Result<String> {
    // SAFETY: the header check covers the type.
    let get: GetProperty = unsafe { file.symbol(c"cublasGetProperty") }?;
    let [major, minor, patch] = VERSION_PARTS.map(|part| {
        let mut value = 0;
        // SAFETY: it writes one integer, and needs no device. If it fails, the version is 0.
        unsafe { get(part, &mut value) };
        value
    });
    if major < 11 {
        let detail = format!("{} is cuBLAS {major}.{minor}; use 11 or later", file.path().display());
        return Err(Error::backend("cuBLAS", BackendErrorKind::Unsupported, major, detail));
    }
    Ok(format!("{major}.{minor}.{patch}"))
}

/// hipBLAS has no call that tells its version.
fn version_of_file(path: &Path) -> Option<String> {
    Some(path.file_name()?.to_str()?.split_once(".so.")?.1.to_owned())
}
