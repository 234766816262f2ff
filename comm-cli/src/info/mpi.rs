//! What the report says about the MPI library.
//!
//! Another process looks for it. libmpi brings a PMIx of its own, so in this one either library would
//! change which copy of the other is found.

use std::env;
use std::process::{Command, ExitCode, Stdio};

use comm_core::internal::Settings;
use serde_json::{Value, json};

use super::report::{Attempt, Library};

pub(super) fn library() -> Library {
    let output = env::current_exe()
        .and_then(|program| Command::new(program).args(["info", "--find-mpi"]).stdin(Stdio::null()).output());
    let found = output.map_err(|error| error.to_string()).and_then(|output| {
        // A library may print as it loads.
        let text = String::from_utf8_lossy(&output.stdout);
        let found =
            text.lines().rev().find_map(|line| serde_json::from_str(line).ok().filter(Value::is_object));
        found.ok_or_else(|| format!("it ended with {}", output.status))
    });
    let found = found.unwrap_or_else(|reason| json!({ "attempts": [["a process to load it", reason]] }));
    let text = |value: &Value| value.as_str().map(str::to_owned);
    let attempt = |pair: &Value| Some(Attempt { candidate: text(&pair[0])?, reason: text(&pair[1])? });
    Library {
        name: "MPI",
        path: text(&found["path"]),
        version: text(&found["version"]),
        attempts: found["attempts"].as_array().into_iter().flatten().filter_map(attempt).collect(),
    }
}

/// What that other process does.
pub(super) fn find(settings: &Settings) -> ExitCode {
    let survey = comm_mpi::internal::survey(settings);
    let attempts: Vec<_> =
        survey.attempts.into_iter().map(|attempt| [attempt.candidate, attempt.reason]).collect();
    let path = survey.path.map(|path| path.display().to_string());
    println!("\n{}", json!({ "path": path, "version": survey.version, "attempts": attempts }));
    ExitCode::SUCCESS
}
