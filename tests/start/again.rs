//! Runs a test again as a program of its own, under a deadline.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use unicomm::{Op, Result, Team};

const MARKER: &str = "UNICOMM_TEST_AGAIN";

pub(crate) fn is_again() -> bool {
    env::var_os(MARKER).is_some()
}

pub(crate) struct Running(Child);

#[derive(Debug)]
pub(crate) struct Ended {
    pub(crate) status: Option<i32>,
    /// Stdout, then stderr.
    pub(crate) output: String,
}

/// Starts the calling test with these variables and no others, so no outer launcher shows through.
pub(crate) fn start_with(options: &[&str], variables: &[(&str, &str)]) -> Running {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([thread::current().name().unwrap(), "--exact"]).args(options);
    command.env_clear().env(MARKER, "1").envs(variables.iter().copied());
    Running(command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
}

pub(crate) fn start(variables: &[(&str, &str)]) -> Running {
    start_with(&["--nocapture"], variables)
}

impl Running {
    /// These programs write less than a pipe holds, so their output can wait until they end.
    pub(crate) fn finish(mut self) -> Ended {
        let deadline = Instant::now() + Duration::from_secs(60);
        while self.0.try_wait().unwrap().is_none() {
            assert!(Instant::now() < deadline, "the program hangs");
            thread::sleep(Duration::from_millis(5));
        }
        let stdout = io::read_to_string(self.0.stdout.take().unwrap()).unwrap();
        let stderr = io::read_to_string(self.0.stderr.take().unwrap()).unwrap();
        Ended { status: self.0.wait().unwrap().code(), output: stdout + &stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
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
