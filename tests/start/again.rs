//! Runs a test again as a program of its own, under a deadline.

use std::env;
use std::process::Stdio;
use std::time::Duration;

use comm_test::process;
use unicomm::{Op, Result, Team};

const MARKER: &str = "UNICOMM_TEST_AGAIN";

pub(crate) fn is_again() -> bool {
    env::var_os(MARKER).is_some()
}

pub(crate) struct Running(process::Running);

#[derive(Debug)]
pub(crate) struct Ended {
    pub(crate) status: Option<i32>,
    /// Stdout, then stderr.
    pub(crate) output: String,
}

/// Starts the calling test with these variables and no others, so no outer launcher shows through.
pub(crate) fn start_with(options: &[&str], variables: &[(&str, &str)]) -> Running {
    let mut command = process::this_test();
    command.args(options);
    command.env_clear().env(MARKER, "1").envs(variables.iter().copied());
    Running(process::Running::capture(command.stdin(Stdio::null())).unwrap())
}

pub(crate) fn start(variables: &[(&str, &str)]) -> Running {
    start_with(&["--nocapture"], variables)
}

impl Running {
    pub(crate) fn finish(self) -> Ended {
        let ended = self.0.finish(Duration::from_secs(60)).unwrap();
        Ended { status: ended.code(), output: ended.output() }
    }
}

impl Ended {
    /// Checks the status, and how often each text appears.
    #[track_caller]
    pub(crate) fn check(&self, status: i32, texts: &[(&str, usize)]) {
        assert_eq!(self.status, Some(status), "{}", self.output);
        for &(text, count) in texts {
            assert_eq!(self.output.matches(text).count(), count, "{text:?} in {}", self.output);
        }
    }
}

/// Prints the sum of the ranks' numbers, counted from one, and leaves.
pub(crate) fn print_sum(team: Team) -> Result<()> {
    let mut sum = [team.rank() + 1];
    team.all_reduce(&mut sum, Op::Sum)?;
    println!("sum={};", sum[0]);
    team.finalize()
}
