//! Checks that the published crates compile for platforms on which no test runs.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::manifests::Manifests;
use crate::process::{self, cargo, stdout};
use crate::toolchain;

pub(crate) fn check(platform: &str) -> Result<()> {
    let (manifests, target) = (Manifests::read()?, &*format!("--target={platform}"));
    let mut check = cargo(["check", "--locked", "--quiet", target]);
    check.args(manifests.selection()).arg("--features=unicomm/blas,unicomm/bytes,unicomm/cuda,unicomm/hip");
    let installed = stdout(Command::new("rustc").args(["--print=target-libdir", target]))?;
    if !Path::new(installed.trim()).exists() {
        // Without `rustup target add`, cargo checks the standard library too, from this compiler's source.
        check.arg("-Zbuild-std=std").arg("--target-dir").arg(manifests.target.join("build-std"));
        check.env("RUSTC_BOOTSTRAP", "1");
        check.env("__CARGO_TESTS_ONLY_SRC_ROOT", toolchain::library_source()?);
    }
    process::run(&mut check)
}
