//! Checks the GPU code as far as that can be done without a GPU.

mod bindings;
mod blas;
mod compilers;
mod planted;
mod rehearsal;
mod vendors;

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::process::{self, cargo};
use crate::steps::{self, Step};

#[derive(Debug, Default, clap::Args)]
pub(crate) struct Arguments {
    /// Run only the checks with these names, such as `ptx`.
    pub(crate) checks: Vec<String>,
    /// Add the checks that need NVIDIA's compilers, later versions of HIP and more BLAS libraries: 7 GB.
    #[arg(long)]
    pub(crate) full: bool,
    /// Install what the checks need first, from Debian and with --full from conda-forge and PyPI.
    #[arg(long)]
    pub(crate) install: bool,
    /// Plant a fault for each check in a copy of the checkout, and require that the check fails.
    #[arg(long)]
    pub(crate) planted: bool,
    /// Renew the shipped PTX from its source, and check nothing.
    #[arg(long, conflicts_with_all = ["checks", "full", "planted"])]
    pub(crate) update: bool,
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    if arguments.install {
        vendors::install(arguments.full)?;
        blas::install(arguments.full)?;
    }
    if arguments.update {
        return compilers::update_ptx();
    }
    let always: [Step<'_>; 8] = [
        ("ptx", &compilers::shipped_ptx),
        ("clang", &compilers::clang),
        ("cpu", &|| test("cuda,hip", &["--test=kernels"], &mut |_| {})),
        ("hip-5.2", &bindings::installed_hip),
        ("stand-in", &|| test("cuda,hip", &["--test=gpu", "--", "--include-ignored"], &mut |_| {})),
        ("hip-stand-in", &|| hip_stand_in(Path::new("/usr/include"))),
        ("blas", &blas::stand_ins),
        ("clippy", &|| {
            process::run(&mut crate::ci::clippy(&["--package=unicomm", "--package=comm-gpu", FEATURES]))
        }),
    ];
    let extra: [Step<'_>; 12] = [
        ("ptxas", &compilers::ptxas),
        ("nvcc", &compilers::nvcc),
        ("nvrtc", &compilers::nvrtc),
        ("hiprtc", &compilers::hiprtc),
        ("cuda", &bindings::cuda),
        ("later-hip", &bindings::later_hip),
        ("link-hip", &bindings::link_hip),
        ("cublas", &blas::cublas),
        ("hipblas", &blas::hipblas),
        ("host-blas", &blas::host_libraries),
        ("nccl", &bindings::nccl),
        ("rehearsal", &rehearsal::run),
    ];
    if arguments.planted {
        return planted::run(&always, &extra, arguments);
    }
    steps::run(&always, &extra, arguments.full, &arguments.checks)
}

const FEATURES: &str = "--features=unicomm/cuda,unicomm/hip";

/// Runs the host code's tests through the HIP back end, on a stand-in for the version that these headers have.
fn hip_stand_in(include: &Path) -> Result<()> {
    let cache = tempfile::tempdir()?;
    test("cuda,hip", &["--test=gpu"], &mut |command| {
        command.env("XTASK_HIP_HEADERS", include).env("XDG_CACHE_HOME", cache.path());
    })
}

/// Runs some of comm-gpu's tests.
fn test(features: &str, selection: &[&str], prepare: &mut dyn FnMut(&mut Command)) -> Result<()> {
    let mut command = cargo(["test", "--locked", "--package=comm-gpu", "--features", features]);
    prepare(&mut command);
    run_tests(&mut command, selection)
}

/// A missing compiler or vendor's file fails, and so does an empty selection.
fn run_tests(cargo: &mut Command, selection: &[&str]) -> Result<()> {
    let output = process::stdout(cargo.args(selection).env("XTASK_NO_SKIP", "1"))?;
    let summary = output.lines().rfind(|line| line.starts_with("test result:")).unwrap_or_default();
    eprintln!("{}: {summary}", selection.join(" "));
    ensure!(summary.contains(" passed;") && !summary.contains(" 0 passed;"), "no test matches {selection:?}");
    Ok(())
}

/// Runs one of the library's own tests, with the paths that it needs.
fn unit_test(name: &str, variables: &[(&str, &Path)]) -> Result<()> {
    test("cuda,hip", &["--lib", name], &mut |command| _ = command.envs(variables.iter().copied()))
}
