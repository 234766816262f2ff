//! Whether the tests have real GPUs, and how one says that it did not run.

use std::io::Write;

use comm_core::Result;

pub fn is_real() -> bool {
    std::env::var_os("UNICOMM_TEST_GPU").is_some_and(|value| value == "real")
}

/// For a test that lacks something. Where every test is meant to run, that is a failure.
#[track_caller]
pub fn skip(reason: &str) -> Result<()> {
    let is_required = ["XTASK_NO_SKIP", "UNICOMM_TEST_NO_SKIP"].map(std::env::var_os) != [None, None];
    assert!(!is_required, "this test must not be skipped, but {reason}");
    leave_out(reason)
}

/// For a test that is not meant for this run on real GPUs, whatever the machine has.
pub fn leave_out(reason: &str) -> Result<()> {
    _ = writeln!(std::io::stderr(), "skipped: {reason}");
    Ok(())
}
