//! Runs a program to its end or to a deadline, and times it.

use std::fs::File;
use std::io::{Read, Seek};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

/// How long a launcher gets to end its ranks before it is killed itself.
const GRACE: Duration = Duration::from_secs(10);
const ERROR_LINES: usize = 12;

/// A program that ended with success.
#[derive(Debug)]
pub(crate) struct Finished {
    pub(crate) output: String,
    pub(crate) elapsed: Duration,
}

/// Runs `command`. If it fails or is late, the error has the end of what it wrote to stderr.
pub(crate) fn run(command: &mut Command, deadline: Duration) -> Result<Finished> {
    // Files, not pipes: nothing has to read while the ranks have the cores, and a daemon that
    // outlives the launcher holds nothing up.
    let capture = || tempfile::tempfile().context("could not make a temporary file");
    let (output, errors) = (capture()?, capture()?);
    command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(errors.try_clone()?);

    let start = Instant::now();
    let mut child = command.spawn().with_context(|| format!("could not start {command:?}"))?;
    let in_time = await_exit(&child, deadline);
    let elapsed = start.elapsed();
    let status = child.wait()?;

    let errors = contents(errors)?;
    let lines: Vec<_> = errors.lines().collect();
    let tail = lines[lines.len().saturating_sub(ERROR_LINES)..].join("\n");
    if !in_time {
        bail!("{command:?} was stopped after {deadline:?}; if it is only slow, raise --deadline\n{tail}");
    }
    ensure!(status.success(), "{command:?} ended with {status}\n{tail}");
    Ok(Finished { output: contents(output)?, elapsed })
}

/// Returns when the child has ended, and says whether it did so by itself.
///
/// The child is not reaped here, so that its id cannot pass to another process before the signals.
fn await_exit(child: &Child, deadline: Duration) -> bool {
    let pid = Pid::from_child(child);
    let (exit, exited) = mpsc::channel::<()>();
    let is_late = move |limit| exited.recv_timeout(limit) == Err(mpsc::RecvTimeoutError::Timeout);
    let watchdog = thread::spawn(move || {
        if !is_late(deadline) {
            return true;
        }
        let _ = kill_process(pid, Signal::TERM);
        if is_late(GRACE) {
            let _ = kill_process(pid, Signal::KILL);
        }
        false
    });
    // An error here comes again from the wait that reaps the child.
    let _ = retry_on_intr(|| waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT));
    drop(exit);
    watchdog.join().expect("the watchdog does not panic")
}

fn contents(mut file: File) -> Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, deadline: Duration) -> Result<Finished> {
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
