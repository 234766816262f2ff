//! A job of two ranks that stays up and times what it is asked to.

use std::env;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use comm_cli::timing::{Case, Placement};

use crate::ranks;

/// This executable, started again as two ranks. `ranks` describes what is said between them and it.
pub(crate) struct Job {
    launcher: Child,
    answers: BufReader<ChildStdout>,
}

/// The time of some operations.
pub(crate) struct Sample {
    pub(crate) elapsed: Duration,
    /// Whether any of them ran under another placement than was asked for.
    pub(crate) is_mixed: bool,
}

impl Job {
    /// Starts the ranks with these `UNICOMM_*` settings.
    pub(crate) fn start(settings: &[(&str, &str)]) -> Result<Self> {
        let mut launcher = Command::new(env::current_exe()?)
            .arg(ranks::FLAG)
            // Rank 1 waits for as long as criterion thinks or another job runs, which is no fault.
            .envs([("UNICOMM_RANKS", "2"), ("UNICOMM_WARN_AFTER", "off")])
            .envs(settings.iter().copied())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("could not start the ranks")?;
        let answers = BufReader::new(launcher.stdout.take().expect("stdout is piped"));
        let mut job = Self { launcher, answers };
        // Their start-up must not run beside another job's batches.
        job.placement()?;
        Ok(job)
    }

    /// How the ranks' cores lie now.
    pub(crate) fn placement(&mut self) -> Result<Placement> {
        let answer = self.ask("placement")?;
        Placement::named(&answer).with_context(|| format!("`{answer}` is no placement"))
    }

    /// Times this many operations of a case, under `placement` unless the cores have left it for long.
    pub(crate) fn time(&mut self, case: Case, operations: u64, placement: Placement) -> Result<Sample> {
        let (name, placement) = (case.operation.name(), placement.name());
        let answer = self.ask(&format!("time {name} {} {operations} {placement}", case.bytes))?;
        let (nanoseconds, is_mixed) =
            answer.split_once(' ').with_context(|| format!("`{answer}` is no time"))?;
        Ok(Sample { elapsed: Duration::from_nanos(nanoseconds.parse()?), is_mixed: is_mixed.parse()? })
    }

    fn ask(&mut self, question: &str) -> Result<String> {
        let questions = self.launcher.stdin.as_mut().expect("stdin is piped");
        questions.write_all(format!("{question}\n").as_bytes()).context("the ranks have ended")?;
        let mut answer = String::new();
        ensure!(self.answers.read_line(&mut answer)? > 0, "the ranks ended without answering `{question}`");
        Ok(answer.trim_end().into())
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // This closes the ranks' input, at the end of which they leave.
        let _ = self.launcher.wait();
    }
}
