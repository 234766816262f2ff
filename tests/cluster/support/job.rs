//! Runs a test's ranks as a program of their own, for tests that look at a job's status and output.

use std::process::{self, Command};
use std::time::Duration;
use std::{env, thread};

use unicomm::{Result, Team};

const SCENARIO: &str = "CLUSTER_TEST_SCENARIO";

/// Starts jobs that run the calling test again, as far as its call of [`Job::of`].
pub(crate) struct Job {
    test: String,
}

/// How a job ended.
#[derive(Debug)]
pub(crate) struct Outcome {
    pub(crate) status: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Job {
    /// In a rank, runs `body` on the world and the scenario's words, and exits as `main` would.
    pub(crate) fn of(body: fn(Team, &[&str]) -> Result<()>) -> Self {
        if let Ok(scenario) = env::var(SCENARIO) {
            let words: Vec<&str> = scenario.split_whitespace().collect();
            let result = unicomm::init().and_then(|world| body(world, &words));
            process::exit(result.inspect_err(|error| eprintln!("Error: {error:?}")).map_or(1, |()| 0));
        }
        Self { test: thread::current().name().expect("the harness names a test's thread").to_owned() }
    }

    pub(crate) fn run(&self, ranks: usize, scenario: &str, settings: &[(&str, &str)]) -> Outcome {
        let mut command = Command::new(env::current_exe().unwrap());
        command
            .args(["--exact", &self.test, "--nocapture", "--include-ignored"])
            .envs([(SCENARIO, scenario), ("UNICOMM_BOOTSTRAP", "local"), ("UNICOMM_TIMEOUT", "60s")])
            .env("UNICOMM_RANKS", ranks.to_string())
            .envs(settings.iter().copied());
        let ended = comm_test::process::run(&mut command, Duration::from_secs(180)).unwrap();
        assert!(
            ended.status.is_some(),
            "{ranks} ranks hang in the scenario {scenario:?}:\n{}",
            ended.output()
        );
        Outcome { status: ended.code(), stdout: ended.stdout, stderr: ended.stderr }
    }
}

impl Outcome {
    /// What the ranks passed to [`report`], sorted.
    pub(crate) fn reports(&self) -> Vec<&str> {
        let mut reports: Vec<_> =
            self.stdout.lines().filter_map(|line| Some(line.split_once("report: ")?.1)).collect();
        reports.sort_unstable();
        reports
    }
}

/// Tells the test that started this rank something.
pub(crate) fn report(text: impl std::fmt::Display) {
    println!("report: {text}");
}
