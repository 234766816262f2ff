//! The table of what passed, failed and was skipped.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::launcher::Skip;
use crate::setup::Source;

pub(super) enum Verdict {
    Passed,
    /// With what happened.
    PassedWith(String),
    Failed(String),
    Skipped(Skip),
}

/// The launcher, the ranks and the case.
pub(super) type Label = [String; 3];

/// Prints each row as it comes, and the failures again at the end.
pub(super) struct Table {
    required: Vec<Source>,
    passed: usize,
    skipped: usize,
    failures: Vec<String>,
}

impl Table {
    pub(super) fn new(required: &[Source]) -> Self {
        println!("{}", row(&["launcher", "ranks", "case"].map(str::to_owned), "seconds", "result"));
        Self { required: required.to_vec(), passed: 0, skipped: 0, failures: Vec::new() }
    }

    pub(super) fn add(&mut self, label: &Label, time: Duration, verdict: Verdict) {
        let line = |result: String| row(label, &format!("{:.1}", time.as_secs_f64()), &result);
        let failure = match verdict {
            Verdict::Passed => {
                self.passed += 1;
                return println!("{}", line("passed".to_owned()));
            }
            Verdict::PassedWith(note) => {
                self.passed += 1;
                return println!("{}", line(format!("passed: {note}")));
            }
            Verdict::Skipped(skip) if skip.source.is_none_or(|source| !self.required.contains(&source)) => {
                self.skipped += 1;
                return println!("{}", line(format!("skipped: {}", skip.reason)));
            }
            Verdict::Skipped(skip) => line(format!("FAILED: it is required, but {}", skip.reason)),
            Verdict::Failed(reason) => line(format!("FAILED: {reason}")),
        };
        println!("{failure}");
        self.failures.push(failure);
    }

    pub(super) fn finish(self) -> Result<()> {
        println!("\n{} passed, {} failed, {} skipped", self.passed, self.failures.len(), self.skipped);
        ensure!(self.failures.is_empty(), "these failed:\n{}", self.failures.join("\n"));
        ensure!(self.passed > 0, "nothing ran");
        Ok(())
    }
}

fn row([launcher, ranks, case]: &Label, time: &str, result: &str) -> String {
    format!("{launcher:<20}{ranks:<17}{case:<44}{time:>7}  {result}")
}
