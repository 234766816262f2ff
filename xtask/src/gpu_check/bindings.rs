//! Compares the symbols, constants and layouts that are bound with the real headers and libraries.

use std::path::Path;

use anyhow::Result;

use super::vendors::{self, CUDA_12, CUDA_13, CUDAS};
use super::{hip_stand_in, test, unit_test};

const HIP_HEADERS: &str = "hip::checks::the_bindings_match";
const HIP_SYMBOLS: &str = "hip::checks::the_real_runtime";

pub(super) fn installed_hip() -> Result<()> {
    unit_test(HIP_SYMBOLS, &[("XTASK_LIBHIP", &vendors::installed_runtime()?)])?;
    unit_test(HIP_HEADERS, &[("XTASK_HIP_HEADERS", Path::new("/usr/include"))])
}

pub(super) fn later_hip() -> Result<()> {
    for suite in vendors::SUITES {
        unit_test(HIP_HEADERS, &[("XTASK_HIP_HEADERS", &vendors::headers_of(suite)?)])?;
    }
    // HIP 6 is bound as 7 is, so one run serves for both.
    hip_stand_in(&vendors::headers_of(vendors::ROCM_7)?)?;
    unit_test("files_of_hip_7", &[("XTASK_HIP_7_LIBRARIES", &vendors::libraries_of(vendors::ROCM_7)?)])?;
    unit_test("hip::checks::the_fabrics", &[("XTASK_HSA_HEADERS", &vendors::path("hip6", "include")?)])?;
    unit_test(HIP_SYMBOLS, &[("XTASK_LIBHIP", &vendors::path("hip6", "lib/libamdhip64.so.6")?)])
}

pub(super) fn link_hip() -> Result<()> {
    let runtime = vendors::installed_runtime()?;
    test("link-hip", &["--lib", HIP_SYMBOLS], &mut |command| {
        command.env("HIP_PATH", "/usr").env("XTASK_LIBHIP", &runtime);
    })
}

pub(super) fn cuda() -> Result<()> {
    CUDAS.iter().try_for_each(|cuda| {
        let (headers, stub) = (cuda.toolkit("include")?, cuda.toolkit("lib/stubs/libcuda.so")?);
        unit_test("cuda::checks", &[("XTASK_CUDA_HEADERS", &headers), ("XTASK_LIBCUDA", &stub)])
    })
}

pub(super) fn nccl() -> Result<()> {
    for cuda in CUDAS {
        let variables = [
            ("XTASK_NCCL_HEADERS", cuda.wheels("nccl/include")?),
            ("XTASK_LIBNCCL", cuda.wheels("nccl/lib/libnccl.so.2")?),
            ("XTASK_RCCL_HEADERS", vendors::headers_of(vendors::ROCM_7)?),
            ("CPATH", cuda.toolkit("include")?),
        ];
        test("cuda,hip", &["--test=nccl"], &mut |command| _ = command.envs(variables.clone()))?;
    }
    is_found("NCCL", &[])
}

/// Has the search find a library among the real wheels, and in the toolkits that the `more` variables name.
pub(super) fn is_found(library: &str, more: &[(&str, &Path)]) -> Result<()> {
    let (old, new) = (CUDA_12.packages()?, CUDA_13.packages()?);
    let variables =
        [("XTASK_LIBRARY", Path::new(library)), ("XTASK_WHEELS_12", &old), ("XTASK_WHEELS_13", &new)];
    unit_test("the_real_wheels", &[&variables, more].concat())
}
