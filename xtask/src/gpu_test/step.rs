//! One command of a row, and what its status and output mean.

use std::ffi::OsString;
use std::process::ExitStatus;

#[derive(Clone, Debug, Default)]
pub(super) struct Step {
    pub(super) name: String,
    pub(super) words: Vec<OsString>,
    pub(super) variables: Vec<(&'static str, &'static str)>,
    /// What it must print. A test harness that has run nothing also ends with status 0.
    pub(super) proofs: Vec<&'static str>,
    /// Why it cannot run on this machine, if that is known beforehand.
    pub(super) obstacle: Option<&'static str>,
    /// What to run instead if it fails with these words. Only for a row whose steps run in turn.
    pub(super) retry: Option<(&'static str, Box<Step>)>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    Passed,
    Skipped(String),
    Failed(String),
    /// It was running when its time ran out.
    Hung,
    /// The row's time had run out before its turn.
    NotStarted,
}

#[derive(Debug)]
pub(super) struct Outcome {
    pub(super) verdict: Verdict,
    pub(super) output: String,
}

/// How compute-sanitizer begins each of its lines.
const SANITIZER: &str = "========= ";

impl Step {
    pub(super) fn new(name: &str, program: impl Into<OsString>) -> Self {
        Self { name: name.to_owned(), words: vec![program.into()], ..Self::default() }
    }

    pub(super) fn with(mut self, words: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.words.extend(words.into_iter().map(Into::into));
        self
    }

    pub(super) fn setting(mut self, variables: &[(&'static str, &'static str)]) -> Self {
        self.variables.extend(variables);
        self
    }

    /// As one would type it.
    pub(super) fn command(&self) -> String {
        let variables: String =
            self.variables.iter().map(|(name, value)| format!("{name}={value} ")).collect();
        variables + &shell_words::join(self.words.iter().map(|word| word.to_string_lossy()))
    }

    pub(super) fn judge(&self, status: ExitStatus, output: &str) -> Verdict {
        let mut of_sanitizer = output.lines().filter_map(|line| line.strip_prefix(SANITIZER));
        // It says this under gVisor, and then fails the program's first allocation.
        if of_sanitizer.clone().any(|line| line.contains("Device not supported")) {
            return Verdict::Skipped("compute-sanitizer does not support this device".to_owned());
        }
        if !status.success() {
            return Verdict::Failed(status.to_string());
        }
        // It may end with status 0 after the program has crashed.
        if let Some(error) = of_sanitizer.find(|line| line.starts_with("Error: ")) {
            return Verdict::Failed(error.to_owned());
        }
        if let Some(reason) = output.lines().find_map(|line| Some(line.split_once("skipped: ")?.1)) {
            return Verdict::Skipped(reason.to_owned());
        }
        let missing = self.proofs.iter().find(|proof| !output.contains(**proof));
        missing.map_or(Verdict::Passed, |proof| Verdict::Failed(format!("it did not print {proof:?}")))
    }
}
