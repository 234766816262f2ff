//! Checks comm-blas against the stand-ins, the vendors' headers and the real libraries.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::vendors::{self, CUDA_12, CUDA_13};
use super::{bindings, run_tests};
use crate::process::{self, cargo};
use crate::setup;

const SYSTEM: &str = "/usr/lib/x86_64-linux-gnu";

/// Debian's other host libraries, and their files.
const HOST_LIBRARIES: [(&str, &str); 3] = [
    ("libopenblas64-0-pthread", "libopenblas64.so.0"),
    ("libblis4-pthread", "libblis.so.4"),
    ("libblis64-4-pthread", "libblis64.so.4"),
];

pub(super) fn install(full: bool) -> Result<()> {
    setup::debian(&["libopenblas0-pthread"])?;
    if !full {
        return Ok(());
    }
    setup::debian(&HOST_LIBRARIES.map(|(package, _)| package))?;
    setup::conda_environment("mkl", "lib/libmkl_rt.so", &["mkl"])?;
    setup::wheels("cublas11", &["nvidia-cublas-cu11==11.11.*"])?;
    // Only the later suites have the common header in a package of its own.
    let more = [&[][..], &["libhipblas-common-dev"], &["libhipblas-common-dev", "libhipblas3"]];
    for (suite, more) in vendors::SUITES.into_iter().zip(more) {
        if !vendors::headers_of(suite)?.join("hipblas").exists() {
            vendors::unpack(suite, &[&["libhipblas-dev"], more].concat())?;
        }
    }
    Ok(())
}

/// The host's routines on OpenBLAS, the handles' lifetimes, the GPU's cases as hipBLAS, and the feature alone.
pub(super) fn stand_ins() -> Result<()> {
    test(&["--test=blas", "--", "on_library", "choice::", "lifetimes::"], &[])?;
    let cache = tempfile::tempdir()?;
    let variables = [("XTASK_HIP_HEADERS", Path::new("/usr/include")), ("XDG_CACHE_HOME", cache.path())];
    test(&["--test=blas", "--", "on_gpu", "status"], &variables)?;
    process::run(&mut crate::ci::clippy(&["--package=unicomm", "--no-default-features", "--features=blas"]))
}

pub(super) fn cublas() -> Result<()> {
    let wheels = [
        (11, vendors::path("cublas11", "nvidia/cublas")?, CUDA_12),
        (12, CUDA_12.wheels("cublas")?, CUDA_12),
        (13, CUDA_13.wheels("cu13")?, CUDA_13),
    ];
    for (major, wheel, cuda) in wheels {
        let (headers, library) = (wheel.join("include"), wheel.join(format!("lib/libcublas.so.{major}")));
        // The wheels lack some headers of CUDA that theirs include.
        let toolkit = cuda.toolkit("include")?;
        let variables =
            [("XTASK_CUBLAS_HEADERS", &*headers), ("XTASK_LIBCUBLAS", &library), ("CPATH", &toolkit)];
        test(&["--lib", "cublas"], &variables)?;
    }
    bindings::is_found("cuBLAS", &[])
}

pub(super) fn hipblas() -> Result<()> {
    let check =
        |suite| test(&["--lib", "hipblas"], &[("XTASK_HIPBLAS_HEADERS", &vendors::headers_of(suite)?)]);
    vendors::SUITES.into_iter().try_for_each(check)?;
    test(&["--lib", "rocm_7"], &[("XTASK_HIP_7_LIBRARIES", &vendors::libraries_of(vendors::ROCM_7)?)])
}

/// OpenBLAS, BLIS and MKL, each with integers of both widths.
pub(super) fn host_libraries() -> Result<()> {
    let mkl = vendors::path("mkl", "lib/libmkl_rt.so")?;
    let debian = HOST_LIBRARIES.map(|(_, file)| (Path::new(SYSTEM).join(file), "LP64"));
    let all: Vec<(PathBuf, _)> = debian.into_iter().chain([(mkl.clone(), "LP64"), (mkl, "ILP64")]).collect();
    all.iter().try_for_each(|(library, width)| {
        let variables =
            [("UNICOMM_TEST_BLAS", &**library), ("MKL_INTERFACE_LAYER", OsStr::new(width).as_ref())];
        test(&["--test=blas", "--", "on_library", "choice::", "integers"], &variables)
    })
}

fn test(selection: &[&str], variables: &[(&str, &Path)]) -> Result<()> {
    let mut command = cargo(["test", "--locked", "--package=comm-blas"]);
    run_tests(command.envs(variables.iter().copied()), selection)
}
