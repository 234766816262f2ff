//! Runs all of `gpu-test` from a packed folder, with the stand-ins where a machine has the vendor's libraries.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use super::vendors;
use crate::gpu_test::{self, STAND_IN_NOTICE};
use crate::process::{self, cargo};

/// The visible devices, and words that the table must have with them.
const MACHINES: [(&str, &[&str]); 2] = [
    (
        "0,1",
        &[
            "2 x stand-in",
            "| put, 64 MiB, two GPUs |",
            "| all_reduce, 64 MiB, 2 ranks, a GPU each |",
            "| NCCL 2.",
        ],
    ),
    ("0", &["1 x stand-in", "| put, 64 MiB, one GPU |", "it needs two GPUs"]),
];

pub(super) fn run() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let [libraries, packed] = ["libraries", "packed"].map(|name| scratch.path().join(name));
    lay_out(&libraries)?;
    gpu_test::pack::into(&packed, true)?;
    let nvrtc = vendors::toolkit("lib/libnvrtc.so.12")?;
    let gpu_test = |devices: &str| {
        // As on a machine that has neither cargo nor the checkout.
        let mut command = Command::new(packed.join("gpu-test"));
        command.arg("--quick").current_dir(&scratch).env_clear();
        command.env("PATH", "/usr/bin:/bin").env("HOME", scratch.path()).env("LD_LIBRARY_PATH", &libraries);
        command
            .env("UNICOMM_GPU", "cuda")
            .env("UNICOMM_LIBNVRTC", &nvrtc)
            .env("CUDA_VISIBLE_DEVICES", devices);
        // Two devices are all that any test needs.
        command.envs(devices.contains(',').then_some(("UNICOMM_TEST_NO_SKIP", "1")));
        process::stdout(&mut command)
    };
    for (devices, wanted) in MACHINES {
        let table = gpu_test(devices)?;
        eprintln!("{table}");
        for words in
            wanted.iter().chain(&[STAND_IN_NOTICE, "| device copy |", "| empty launch |", "staged |"])
        {
            ensure!(table.contains(words), "the table for the devices {devices} lacks {words:?}");
        }
    }
    let refusal = gpu_test("-1").map_err(|error| error.to_string());
    let is_refused = refusal.as_ref().is_err_and(|error| error.contains("there is no GPU to test"));
    ensure!(is_refused, "with no device, gpu-test gave {refusal:?}");
    Ok(())
}

/// Fills a folder with the stand-ins for the driver, cuBLAS and NCCL.
fn lay_out(folder: &Path) -> Result<()> {
    fs::create_dir(folder)?;
    let mut command = cargo(["test", "--locked", "--package=comm-blas", "--test=lay_out", "--"]);
    process::stdout(command.arg(folder))?;
    let mut compiler = Command::new("cc");
    compiler.args(["-O2", "-shared", "-fPIC", "-pthread", "comm-gpu/tests/nccl_stand_in/libnccl.c"]);
    compiler.arg("-I").arg(vendors::nccl("include")?).arg("-I").arg(vendors::toolkit("include")?);
    compiler.arg(folder.join("libcuda.so.1")).arg("-o").arg(folder.join("libnccl.so.2"));
    process::stdout(&mut compiler).map(drop)
}
