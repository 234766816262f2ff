//! The checks that need a build of their own: loom, tiny rings, the sanitizers and the fuzzer.

pub(crate) mod fuzz;
pub(crate) mod sanitize;

use std::env;
use std::process::Command;

use anyhow::Result;

use crate::process::{self, cargo};
use crate::workspace;

/// `cargo test` with `flags` for the compiler, in the directory `name` of `target`.
fn cargo_test(name: &str, flags: &[&str]) -> Command {
    // Naming the target keeps the flags from build scripts and macros.
    let mut command = cargo(["test", "--locked", "--target"]);
    command.arg(format!("{}-unknown-linux-gnu", env::consts::ARCH));
    command.arg("--target-dir").arg(workspace::root().join("target").join(name));
    command.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    command
}

/// The flags that a sanitizer needs besides its own: copies that it can see, one mapping of each region,
/// and system calls through the C library, where it intercepts them.
const VISIBLE: [&str; 3] =
    ["--cfg=unicomm_sanitize", "--cfg=rustix_use_libc", "-Cdebuginfo=line-tables-only"];

/// The stable compiler ships the sanitizers, but takes their flags only with this.
const UNSTABLE_FLAGS: (&str, &str) = ("RUSTC_BOOTSTRAP", "1");

const TINY: &str = "--cfg=unicomm_tiny";

/// Processes run the same code as threads, `launched` repeats the other cases, and `scale` is slow and
/// measures the usual rings.
const LEFT_OUT: [&str; 3] = ["--skip=::processes", "--skip=launched::", "--skip=scale::"];

/// What follows a task's name.
#[derive(Debug, Default, clap::Args)]
pub(crate) struct Filters {
    /// Run only the tests with one of these in their names.
    words: Vec<String>,
}

pub(crate) fn loom() -> Result<()> {
    let mut command = cargo_test("loom", &["--cfg=loom", TINY]);
    process::run(command.args(["--package=comm-core", "--lib", "--", "--nocapture", "models::"]))
}

pub(crate) fn tiny(filters: &Filters) -> Result<()> {
    let mut command = cargo_test("tiny", &[TINY]);
    command.args(["--package=unicomm", "--no-default-features", "--test=cluster", "--test=bytes"]);
    process::run(command.args(["--no-fail-fast", "--"]).args(LEFT_OUT).args(&filters.words))
}
