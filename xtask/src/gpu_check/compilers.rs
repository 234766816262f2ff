//! Puts the device code through the real compilers.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::vendors::{self, CLANG, CUDA_12, CUDA_13, CUDAS};
use super::{bindings, test, unit_test};
use crate::{process, workspace};

const KERNELS: &str = "comm-gpu/kernels/kernels.cu";
const EXAMPLE: &str = "examples/gpu_heat/relax.cu";
const HEADER_TEST: &str = "comm-gpu/tests/kernels/header.cu";

/// The sources whose PTX lies beside them.
const SHIPPED: [&str; 2] = [KERNELS, EXAMPLE];
const SOURCES: [&str; 4] = [KERNELS, EXAMPLE, HEADER_TEST, "comm-gpu/benches/gpu/header.cu"];

/// The page that gives users a command for nvcc.
const MANUAL: &str = "docs/gpu-kernels.md";

/// A block has 65,536 registers, and up to 512 threads.
const MOST_REGISTERS: u32 = 128;

fn clang_for(language: &str) -> Command {
    let mut command = Command::new(CLANG);
    command.args(["-x", language, "-std=c++17", "-O3", "-Wall", "-Wextra", "-Werror", "-Icomm-gpu/include"]);
    command.args(["-nogpuinc", "-nogpulib", "-Wno-unknown-cuda-version"]);
    command
}

/// PTX 6.0 is the first with sm_70's memory model, so any driver for such a GPU takes it.
fn ptx(source: &str) -> Result<String> {
    let options =
        ["--cuda-device-only", "--cuda-gpu-arch=sm_70", "--cuda-feature=+ptx60", "-fno-verbose-asm"];
    // No toolkit that happens to be installed may change the result.
    process::stdout(clang_for("cuda").args(options).args(["--cuda-path=/nonexistent", "-S", "-o-", source]))
}

pub(super) fn update_ptx() -> Result<()> {
    for source in SHIPPED {
        fs::write(workspace::root().join(source).with_extension("ptx"), ptx(source)?)?;
    }
    Ok(())
}

pub(super) fn shipped_ptx() -> Result<()> {
    for source in SHIPPED {
        let shipped = fs::read_to_string(workspace::root().join(source).with_extension("ptx"))?;
        ensure!(
            shipped == ptx(source)?,
            "the PTX of {source} is stale; run `cargo xtask gpu-check --update`"
        );
    }
    Ok(())
}

/// Builds and links code objects for AMD, and parses each source as the host's half of a compilation does.
pub(super) fn clang() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    for source in SOURCES {
        for architecture in ["gfx90a", "gfx942"] {
            let mut command = clang_for("hip");
            command.args([
                "--cuda-device-only",
                "--no-gpu-bundle-output",
                &format!("--offload-arch={architecture}"),
            ]);
            process::stdout(command.args(["-c", source, "-o"]).arg(scratch.path().join("code")))?;
        }
    }
    // These two functions of the header's test make plain and strided copies.
    let code = ptx(HEADER_TEST)?;
    for name in ["non_blocking", "there_and_back"] {
        let is_it = |function: &&str| function.lines().next().is_some_and(|head| head.contains(name));
        let is_wide = |function: &str| function.contains("ld.v2.u64") && function.contains("st.v2.u64");
        ensure!(code.split(".func").filter(is_it).any(is_wide), "{name} does not move 16 bytes at a time");
    }
    // A user's file has the vendor's header too.
    let mut beside = clang_for("hip");
    beside.args(["--offload-arch=gfx90a", "-fsyntax-only", "-w", "-D__HIP_PLATFORM_AMD__"]);
    process::stdout(beside.args(["-include", "hip/hip_runtime_api.h", HEADER_TEST])).map(drop)
}

pub(super) fn ptxas() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    for (source, cuda) in SHIPPED.into_iter().flat_map(|source| CUDAS.map(|cuda| (source, cuda))) {
        for architecture in cuda.architectures {
            let mut command = Command::new(cuda.root()?.join("bin/ptxas"));
            command.args(["--verbose", "--warn-on-spills", "--warning-as-error", "--gpu-name", architecture]);
            command.arg(workspace::root().join(source).with_extension("ptx"));
            let output = command.arg("--output-file").arg(scratch.path().join("cubin")).output()?;
            let report = String::from_utf8_lossy(&output.stderr);
            ensure!(
                output.status.success(),
                "ptxas refuses the PTX of {source} for {architecture}:\n{report}"
            );
            let counts =
                report.split("Used ").skip(1).filter_map(|rest| rest.split(' ').next()?.parse::<u32>().ok());
            let most = counts.max().context("ptxas reported no kernel")?;
            ensure!(most <= MOST_REGISTERS, "a kernel of {source} needs {most} registers on {architecture}");
        }
    }
    Ok(())
}

/// Builds both halves of each source, as a user's build does, and then runs the manual's command.
pub(super) fn nvcc() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let manual = fs::read_to_string(workspace::root().join(MANUAL))?;
    let shown = manual.split('`').find_map(|text| text.strip_prefix("nvcc -"));
    let shown = shell_words::split(&format!("-{}", shown.context("the manual has no command for nvcc")?))?;
    for cuda in CUDAS {
        let (nvcc, output) = (cuda.root()?.join("bin/nvcc"), scratch.path().join("output"));
        for source in SOURCES {
            let mut command = Command::new(&nvcc);
            command.args(["-std=c++17", "-arch=sm_80", "-ccbin=g++", "-Werror=all-warnings"]);
            process::stdout(command.args(["-Icomm-gpu/include", "-c", source, "-o"]).arg(&output))?;
        }
        process::stdout(Command::new(&nvcc).args(&shown).args([EXAMPLE, "-o"]).arg(&output))?;
        ensure!(fs::read_to_string(&output)?.contains(".entry relax("), "the manual's command made no PTX");
    }
    Ok(())
}

pub(super) fn nvrtc() -> Result<()> {
    for (cuda, library) in [(CUDA_12, "cuda_nvrtc/lib/libnvrtc.so.12"), (CUDA_13, "cu13/lib/libnvrtc.so.13")]
    {
        let (library, architectures) = (cuda.wheels(library)?, cuda.architectures.join(" "));
        let variables = [("XTASK_LIBNVRTC", &*library), ("XTASK_ARCHITECTURES", Path::new(&architectures))];
        unit_test("nvrtc_builds", &variables)?;
    }
    bindings::is_found(
        "NVRTC",
        &[("XTASK_TOOLKIT_12", &CUDA_12.root()?), ("XTASK_TOOLKIT_13", &CUDA_13.root()?)],
    )
}

pub(super) fn hiprtc() -> Result<()> {
    let runtimes = [
        (vendors::installed_runtime()?, "gfx90a"),
        (vendors::path("hip6", "lib/libamdhip64.so.6")?, "gfx90a gfx942:sramecc+:xnack- gfx1100"),
    ];
    for (runtime, architectures) in runtimes {
        test("cuda,hip", &["--lib", "hiprtc_builds"], &mut |command| {
            command.env("XTASK_LIBHIP", &runtime).env("XTASK_ARCHITECTURES", architectures);
        })?;
    }
    Ok(())
}
