//! Starts this test program as a rank, and sees how it ends.

use std::env;
use std::process::{Command, Stdio};
use std::time::Duration;

use comm_test::process::Running;

const DEADLINE: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(crate) struct Outcome {
    pub(crate) status: Option<i32>,
    pub(crate) output: String,
}

/// A rank that runs `case` with this process's variables.
pub(crate) fn with_own_variables(case: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "conformance::launched", "--nocapture"]).env("CLUSTER_TEST_CASE", case);
    command.stdin(Stdio::null());
    command
}

/// A rank that runs `case` with no variables but the `NAME=value` words of `variables`.
pub(crate) fn command(case: &str, variables: &str) -> Command {
    let mut command = with_own_variables(case);
    command.env_clear().env("CLUSTER_TEST_CASE", case);
    command.envs(env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)));
    command.envs(variables.split_whitespace().map(|word| word.split_once('=').unwrap()));
    command
}

pub(crate) fn run(case: &str, variables: &str) -> Outcome {
    finish(start(&mut command(case, variables)))
}

pub(crate) fn start(command: &mut Command) -> Running {
    Running::capture(command).unwrap()
}

pub(crate) fn finish(rank: Running) -> Outcome {
    let ended = rank.finish(DEADLINE).unwrap();
    Outcome { status: ended.code(), output: ended.output() }
}

impl Outcome {
    #[track_caller]
    pub(crate) fn assert_passed(&self) {
        assert!(self.status == Some(0) && self.output.contains("passed: rank"), "{}", self.output);
    }

    /// An error that names `cause`, and neither a panic nor a signal.
    #[track_caller]
    pub(crate) fn assert_failed_with(&self, cause: &str) {
        assert!(self.status == Some(1) && self.output.contains(cause), "expected {cause:?} in {self:#?}");
    }
}
