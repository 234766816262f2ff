//! Runs a program that has to succeed, and says why it did not.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail};
pub(crate) use comm_test::process::Ended;

const ERROR_LINES: usize = 12;

/// Runs `command`. If it fails or is late, the error has the end of what it wrote to stderr.
pub(crate) fn run(command: &mut Command, deadline: Duration) -> Result<Ended> {
    let ended =
        comm_test::process::run(command, deadline).with_context(|| format!("could not start {command:?}"))?;
    let lines: Vec<_> = ended.stderr.lines().collect();
    let tail = lines[lines.len().saturating_sub(ERROR_LINES)..].join("\n");
    match ended.status {
        Some(status) if status.success() => Ok(ended),
        Some(status) => bail!("{command:?} ended with {status}\n{tail}"),
        None => {
            bail!("{command:?} was stopped after {deadline:?}; if it is only slow, raise --deadline\n{tail}")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, deadline: Duration) -> Result<Ended> {
        run(Command::new("sh").args(["-c", script]), deadline)
    }

    #[test]
    fn a_failure_gives_the_status_and_the_complaint() {
        let error = shell("echo $((6 * 7)) >&2; exit 3", Duration::from_secs(60)).unwrap_err().to_string();
        assert!(error.ends_with("exit status: 3\n42"), "{error}");
    }

    #[test]
    fn a_late_program_is_stopped() {
        let error = shell("exec sleep 60", Duration::from_millis(50)).unwrap_err().to_string();
        assert!(error.contains("was stopped after 50ms"), "{error}");
    }
}
