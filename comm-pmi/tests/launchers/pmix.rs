//! The PMIx client against a small library, which can be told to misbehave.

use std::path::Path;
use std::process::Command;

use crate::rank::{self, Outcome};

const VARIABLES: &str = "PMIX_NAMESPACE=7 PMIX_RANK=0";

fn build_library(directory: &Path, flags: &[&str]) {
    let rustc = Path::new(env!("CARGO")).with_file_name("rustc");
    let status = Command::new(if rustc.exists() { rustc } else { "rustc".into() })
        .args(["--edition=2024", "--crate-type=cdylib", "-o"])
        .arg(directory.join("libpmix.so.2"))
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/launchers/fixtures/libpmix.rs"))
        .args(flags)
        .status();
    assert!(status.unwrap().success());
}

fn run(directory: &Path, case: &str, variables: &str) -> Outcome {
    let mut command = rank::command(case, &format!("{VARIABLES} {variables}"));
    // Jobs that run at once need servers that differ.
    command.env("UNICOMM_LIBPMIX", directory).env("PMIX_SERVER_URI4", directory);
    rank::finish(rank::start(&mut command))
}

fn finalizations(outcome: &Outcome) -> Vec<&str> {
    outcome.output.lines().filter(|line| line.starts_with("finalized")).collect()
}

#[test]
fn it_frees_each_value_and_finalizes_once_after_success() {
    let directory = tempfile::tempdir().unwrap();
    build_library(directory.path(), &[]);
    for case in ["values", "drop", "claim"] {
        let outcome = run(directory.path(), case, "");
        outcome.assert_passed();
        assert_eq!(finalizations(&outcome), ["finalized with 0 values unfreed"]);
    }
    let (aborted, failed) = (run(directory.path(), "abort", ""), run(directory.path(), "error", ""));
    assert!(aborted.status == Some(7) && aborted.output.contains("aborted with 7"), "{aborted:?}");
    assert!(finalizations(&aborted).is_empty() && finalizations(&failed).is_empty());
}

#[test]
fn a_library_without_the_destructor_of_values_works() {
    let directory = tempfile::tempdir().unwrap();
    build_library(directory.path(), &["--cfg=old"]);
    run(directory.path(), "values", "").assert_passed();
}

#[test]
fn a_bad_library_or_server_is_named() {
    let directory = tempfile::tempdir().unwrap();
    build_library(directory.path(), &[]);
    for (variables, cause, finalized) in [
        ("FAULT=unreachable", "kind Unreachable, code -25", 0),
        ("FAULT=silent UNICOMM_STARTUP_TIMEOUT=200ms", "an answer from the launcher's PMIx server", 0),
        ("FAULT=rank", "rank 1 in a job of size 1", 1),
        ("FAULT=size-type", "the job's size as a value of type 13", 1),
        ("FAULT=value-type", "a value of rank 0 as a value of type 14", 0),
        ("FAULT=oversized", "oversized", 0),
        ("FAULT=lost", "kind Unreachable, code -61", 0),
        ("FAULT=unheard-of", "kind Other, code -9999", 0),
        ("PMIX_RANK=", "needs PMIX_RANK", 0),
    ] {
        let outcome = run(directory.path(), "values", variables);
        outcome.assert_failed_with(cause);
        assert_eq!(finalizations(&outcome).len(), finalized, "{outcome:?}");
    }
}

#[test]
fn an_unusable_library_is_an_error_that_lists_the_attempts() {
    let directory = tempfile::tempdir().unwrap();
    let absent = run(directory.path(), "join", "");
    absent.assert_failed_with("libpmix.so.2: cannot open");
    absent.assert_failed_with("Correct UNICOMM_LIBPMIX");
    build_library(directory.path(), &["--cfg=incomplete"]);
    run(directory.path(), "join", "").assert_failed_with("libpmix.so.2: it lacks PMIx_Fence");
}

#[test]
fn a_single_rank_loads_nothing() {
    let outcome = rank::run("values", "UNICOMM_LIBPMIX=/nowhere LD_DEBUG=files");
    outcome.assert_passed();
    assert!(!outcome.output.contains("libpmix") && !outcome.output.contains("/nowhere"));
}
