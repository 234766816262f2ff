//! Starts this test program as a rank, and sees how it ends.

use std::env;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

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
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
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
    finish(command(case, variables).spawn().unwrap())
}

pub(crate) fn finish(child: Child) -> Outcome {
    let process = rustix::process::Pid::from_child(&child);
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(child.wait_with_output().unwrap()));
    let output = receiver.recv_timeout(DEADLINE).unwrap_or_else(|_| {
        _ = rustix::process::kill_process(process, rustix::process::Signal::KILL);
        panic!("a rank was still running after {DEADLINE:?}: {:?}", receiver.recv());
    });
    let text = [output.stdout, output.stderr].concat();
    Outcome { status: output.status.code(), output: String::from_utf8_lossy(&text).into_owned() }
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
