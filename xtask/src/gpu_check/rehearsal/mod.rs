//! Runs all of `gpu-test` from a packed folder, with the stand-ins where a machine has the vendor's libraries.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use super::vendors::{self, CUDA_12, CUDA_13};
use crate::gpu_test::rows::{TEST_PROGRAMS, tests_of};
use crate::gpu_test::{STAND_IN_NOTICE, pack};
use crate::process::{self, cargo};
use crate::workspace;

const HERE: &str = "xtask/src/gpu_check/rehearsal";

/// A folder with the pack and the made-up machines.
struct Rehearsal<'a>(&'a Path);

pub(super) fn run() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let rehearsal = Rehearsal(scratch.path());
    rehearsal.build_stand_ins()?;
    pack::into(&rehearsal.path("packed"), false, true)?;
    rehearsal.with_a_toolkit()?;
    rehearsal.with_only_pip()?;
    rehearsal.with_the_real_sanitizer()?;
    rehearsal.with_no_device()
}

impl Rehearsal<'_> {
    /// Two GPUs and CUDA 12's toolkit, with torch.
    fn with_a_toolkit(&self) -> Result<()> {
        let libraries = self.path("toolkit/lib64");
        self.link("stand-ins/libcublas.so.12", &libraries.join("libcublas.so.12"))?;
        self.link("stand-ins/libnccl.so.2", &libraries.join("libnccl.so.2"))?;
        self.link(CUDA_12.toolkit("lib/libnvrtc.so.12")?, &libraries.join("libnvrtc.so.12"))?;
        let sanitizer = workspace::root().join(HERE).join("compute-sanitizer");
        self.link(sanitizer, &self.path("toolkit/bin/compute-sanitizer"))?;

        let mut command = self.gpu_test(None, "driver-12", "0,1", &[vendors::path("torch", "bin")?])?;
        // Two devices are all that any test needs.
        command.env("CUDA_HOME", self.path("toolkit")).env("UNICOMM_TEST_NO_SKIP", "1");
        self.expect_every_row(
            command,
            &[
                "2 x stand-in",
                "/libnvrtc.so.12.",
                "| put, 64 MiB, two GPUs |",
                "| all_reduce, 64 MiB, 2 ranks, a GPU each |",
                "| all_reduce, 64 MiB, 2 ranks, two nodes, through NCCL |",
                "| host-16 | passed; 3 ran |",
                "; Gloo of torch",
                "| sanitizer | passed; 3 ran |",
            ],
        )
    }

    /// One GPU, the driver of CUDA 13 and a Python with its wheels, on a kernel that refuses much.
    fn with_only_pip(&self) -> Result<()> {
        let (venv, sandbox) = (self.path("venv"), self.path("sandbox"));
        process::stdout(Command::new("python3").args(["-m", "venv", "--without-pip"]).arg(&venv))?;
        let version = fs::read_dir(venv.join("lib"))?.next().context("the environment has no lib")??;
        let wheels = version.path().join("site-packages/nvidia");
        self.link("stand-ins/libcublas.so.12", &wheels.join("cu13/lib/libcublas.so.13"))?;
        self.link(CUDA_13.wheels("cu13/lib/libnvrtc.so.13")?, &wheels.join("cu13/lib/libnvrtc.so.13"))?;
        self.link("stand-ins/libnccl.so.2", &wheels.join("nccl/lib/libnccl.so.2"))?;
        process::stdout(Command::new("cc").arg(format!("{HERE}/sandbox.c")).arg("-o").arg(&sandbox))?;
        self.expect_every_row(
            self.gpu_test(Some(sandbox), "driver-13", "0", &[venv.join("bin")])?,
            &[
                "1 x stand-in (sm_90), CUDA 13.0",
                "/libnvrtc.so.13\n",
                "between nodes: NCCL 2.",
                "| put, 64 MiB, one GPU |",
                "| bench-nodes | skipped; 1 skipped (the stage between nodes needs two GPUs",
                " without process_vm_readv.",
                "| host-16 | passed; 2 ran; 1 skipped (Gloo needs torch",
            ],
        )
    }

    /// It finds no GPU behind the stand-in. So this shows that it takes the options, and that the row then fails.
    fn with_the_real_sanitizer(&self) -> Result<()> {
        let mut command = self.gpu_test(None, "driver-13", "0", &[CUDA_13.root()?.join("bin")])?;
        expect_failure(command.arg("sanitizer"), "terminated before first instrumented API call")
    }

    fn with_no_device(&self) -> Result<()> {
        expect_failure(self.gpu_test(None, "driver-12", "-1", &[])?.arg("tests"), "finds no device")
    }

    /// As on a machine that has neither cargo nor the checkout.
    fn gpu_test(
        &self,
        under: Option<PathBuf>,
        driver: &str,
        devices: &str,
        path: &[PathBuf],
    ) -> Result<Command> {
        let mut command = Command::new(under.unwrap_or("env".into()));
        // The stand-in's kernels are slow, and xtask/tests has the limits' own tests.
        command.arg(self.path("packed/gpu-test")).args(["--quick", "--deadline=600", "--out=results"]);
        let path = env::join_paths(path.iter().cloned().chain(["/usr/bin".into(), "/bin".into()]))?;
        command.current_dir(self.0).env_clear().env("PATH", path).env("HOME", self.0);
        command.env("LD_LIBRARY_PATH", self.path(driver)).env("UNICOMM_GPU", "cuda");
        command.env("CUDA_VISIBLE_DEVICES", devices);
        Ok(command)
    }

    /// Needs success, the `wanted` words in what is printed or logged, and every test in the log.
    fn expect_every_row(&self, mut command: Command, wanted: &[&str]) -> Result<()> {
        let printed = process::stdout(&mut command)?;
        eprintln!("{printed}");
        let log = fs::read_to_string(self.path("results/log.txt"))?;
        fs::remove_dir_all(self.path("results"))?;
        for words in wanted.iter().chain(&[
            STAND_IN_NOTICE,
            "| device copy |",
            "| empty launch |",
            "staged |",
            "through the hosts |",
            "| NCCL 2.",
            "| bench-nccl | passed",
            "| bench-targets | passed",
            "| bench-graphs | passed",
            "| bench-registered | passed",
            "| bench-header | passed",
            "| alltoallv | 4096 |",
            "; MPICH",
        ]) {
            ensure!(printed.contains(words) || log.contains(words), "the results lack {words:?}");
        }
        // The excuses of a test whose row lacks something that it should have.
        for words in ["runs alone", "need NVRTC"] {
            ensure!(!printed.contains(words), "a test was skipped with the words {words:?}");
        }
        for program in TEST_PROGRAMS {
            for test in tests_of(&self.path("packed").join(program))? {
                ensure!(
                    log.contains(&format!("/{program} --exact {test} ")),
                    "no row covers the test {test}"
                );
            }
        }
        Ok(())
    }

    /// The stand-ins for cuBLAS and NCCL, and a folder with only the driver for each version of CUDA.
    fn build_stand_ins(&self) -> Result<()> {
        let folder = self.path("stand-ins");
        fs::create_dir(&folder)?;
        let mut command = cargo(["test", "--locked", "--package=comm-blas", "--test=lay_out", "--"]);
        process::stdout(command.arg(&folder))?;
        let driver = folder.join("libcuda.so.1").canonicalize()?;
        let mut cc = Command::new("cc");
        cc.args(["-O2", "-shared", "-fPIC", "-pthread", "-Wl,--no-as-needed", &format!("{HERE}/cuda_13.c")]);
        cc.arg(format!("-DSTAND_IN={driver:?}")).arg("-I").arg(CUDA_13.toolkit("include")?).arg(&driver);
        process::stdout(cc.arg("-o").arg(folder.join("libcuda-13.so")))?;
        // One file stands in for the driver and for NCCL.
        self.link(&driver, &folder.join("libnccl.so.2"))?;
        for name in ["libcuda.so", "libcuda.so.1"] {
            self.link(&driver, &self.path("driver-12").join(name))?;
            self.link("stand-ins/libcuda-13.so", &self.path("driver-13").join(name))?;
        }
        Ok(())
    }

    fn path(&self, inside: impl AsRef<Path>) -> PathBuf {
        self.0.join(inside)
    }

    fn link(&self, file: impl AsRef<Path>, name: &Path) -> Result<()> {
        name.parent().map_or(Ok(()), fs::create_dir_all)?;
        Ok(symlink(self.path(file), name)?)
    }
}

fn expect_failure(command: &mut Command, words: &str) -> Result<()> {
    let outcome = process::stdout(command).map_err(|error| error.to_string());
    ensure!(
        outcome.as_ref().is_err_and(|error| error.contains(words)),
        "expected {words:?}, and got {outcome:?}"
    );
    Ok(())
}
