//! Runs the tests under AddressSanitizer and ThreadSanitizer.

use std::process::Command;

use anyhow::{Result, ensure};

use super::{Filters, TINY, UNSTABLE_FLAGS, VISIBLE, cargo_test};
use crate::{process, toolchain, workspace};

#[derive(Debug, Default, clap::Args)]
pub(crate) struct Arguments {
    /// Run under this sanitizer alone.
    #[arg(long, value_enum)]
    only: Option<Sanitizer>,
    #[command(flatten)]
    filters: Filters,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Sanitizer {
    /// Accesses out of bounds or after a free, and leaks.
    Address,
    /// Data races.
    Thread,
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let is_chosen = |sanitizer| arguments.only.is_none_or(|only| only == sanitizer);
    let address = if is_chosen(Sanitizer::Address) { address(&arguments.filters) } else { Ok(()) };
    let thread = if is_chosen(Sanitizer::Thread) { thread(&arguments.filters) } else { Ok(()) };
    address.and(thread)
}

const PROGRAM: [&str; 4] = ["--package=unicomm", "--no-default-features", "--test=cluster", "--"];

/// The tests whose ranks are threads. ThreadSanitizer sees nothing of another process, and its run time
/// fails at the `clone` that starts one.
const ON_THREADS: [&str; 3] = ["::threads", "::nodes", "across_nodes::"];
const ON_PROCESSES: [&str; 2] = ["--skip=::processes", "--skip=an_array_is_freed_by_the_next_collective"];

/// Tests ask for more memory than there is, and expect an error.
const OPTIONS: &str = "allocator_may_return_null=1";

fn run_tests(mut command: Command, filters: &Filters) -> Result<()> {
    let all = ON_THREADS.iter().filter(|_| filters.words.is_empty());
    process::run(command.args(ON_PROCESSES).args(all).args(&filters.words))
}

fn address(filters: &Filters) -> Result<()> {
    let mut command = cargo_test("address", &[&VISIBLE[..], &["-Zsanitizer=address"]].concat());
    command.envs([UNSTABLE_FLAGS, ("ASAN_OPTIONS", OPTIONS)]).args(PROGRAM);
    // It leaks on purpose.
    command.arg("--skip=a_forgotten_array_or_context_blocks_nothing");
    run_tests(command, filters)
}

fn thread(filters: &Filters) -> Result<()> {
    let source = toolchain::library_source()?;
    let suppressions = workspace::root().join("xtask/src/verify/races.txt");
    let options = format!("{OPTIONS} suppressions=\"{}\"", suppressions.display());
    let command = || {
        let mut command = cargo_test("thread", &[&VISIBLE[..], &[TINY, "-Zsanitizer=thread"]].concat());
        // The standard library's locks and counts must be instrumented too, or all that they order is reported.
        command.arg("-Zbuild-std").env("__CARGO_TESTS_ONLY_SRC_ROOT", &source);
        command.envs([UNSTABLE_FLAGS, ("TSAN_OPTIONS", options.as_str())]).args(PROGRAM);
        command
    };
    run_tests(command(), filters)?;
    let planted = command().args(["--ignored", "a_planted_race"]).current_dir(workspace::root()).output()?;
    let is_reported = String::from_utf8_lossy(&planted.stderr).contains("ThreadSanitizer: data race");
    ensure!(is_reported && !planted.status.success(), "ThreadSanitizer has missed a race between two ranks");
    println!("ThreadSanitizer reports the planted race");
    Ok(())
}
