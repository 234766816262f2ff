//! Starts other programs and reports their failures.

use std::env;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use comm_test::process::Running;
use rustix::process::{Signal, set_parent_process_death_signal};

/// Shows a command, runs it at the top of the checkout unless it has a directory, and needs success.
pub(crate) fn run(command: &mut Command) -> Result<()> {
    if command.get_current_dir().is_none() {
        command.current_dir(crate::workspace::root());
    }
    let shown = describe(command);
    eprintln!("$ {shown}");
    let status = command.status().with_context(|| format!("could not start `{shown}`"))?;
    ensure!(status.success(), "`{shown}` ended with {status}");
    Ok(())
}

/// Runs a command where [`run`] does, needs success, and gives what it printed.
pub(crate) fn stdout(command: &mut Command) -> Result<String> {
    if command.get_current_dir().is_none() {
        command.current_dir(crate::workspace::root());
    }
    let shown = describe(command);
    let output = command.output().with_context(|| format!("could not start `{shown}`"))?;
    let [text, complaint] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    ensure!(output.status.success(), "`{shown}` ended with {}:\n{text}{complaint}", output.status);
    Ok(text.into_owned())
}

/// Runs a command with its output in `log`. Gives `None` if it had to be ended, with all that it started.
pub(crate) fn run_with_deadline(
    words: &[String],
    deadline: Duration,
    log: File,
) -> Result<Option<ExitStatus>> {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).current_dir(crate::workspace::root());
    command.stdin(Stdio::null()).stderr(log.try_clone()?).stdout(log);
    let running = Running::start(&mut command).with_context(|| format!("could not start {}", words[0]))?;
    Ok(running.finish(deadline)?.status)
}

/// As [`stdout`], for a command that may hang.
pub(crate) fn stdout_within(command: &mut Command, deadline: Duration) -> Result<String> {
    let shown = describe(command);
    let ended =
        comm_test::process::run(command, deadline).with_context(|| format!("could not start `{shown}`"))?;
    let status = ended.status.with_context(|| format!("`{shown}` was still running after {deadline:?}"))?;
    ensure!(status.success(), "`{shown}` ended with {status}:\n{}", ended.output());
    Ok(ended.stdout)
}

/// Has the kernel send the command SIGTERM when this process ends, however that comes about.
pub(crate) fn end_with_this_process(command: &mut Command) {
    // SAFETY: the hook makes one system call and allocates nothing.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
}

/// The cargo that is running this task.
pub(crate) fn cargo<'a>(arguments: impl IntoIterator<Item = &'a str>) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.args(arguments);
    // What `cargo run` tells this program would make build scripts that watch those variables run again.
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command
}

/// The command as one would type it.
pub(crate) fn describe(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    shell_words::join(words.map(|word| word.to_string_lossy()))
}

/// Looks for a program on `PATH`, then among the system's daemons.
pub(crate) fn find(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path)
        .chain(["/usr/sbin".into(), "/sbin".into()])
        .map(|directory| directory.join(program))
        .find(|candidate| candidate.is_file())
}
