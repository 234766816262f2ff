//! Starts an agent on each host through a remote shell, and waits until all have answered.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use comm_core::{Error, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{self, Pid, Signal};

use super::wire::{VERSION, Wire};
use crate::local::signals::{ENDING, Signals};
use crate::support::poll_until;

/// What the host's login shell is given. Every kind of shell reads it alike, since the one thing that
/// varies, the path of this program, comes as the first line of the input.
const COMMAND: &str = r#"exec sh -c 'IFS= read -r p; test -x "$p" || p=unicomm; exec "$p" agent'"#;

/// How long a shell gets to exit by itself once its output has ended.
const TIME_TO_EXIT: Duration = Duration::from_secs(2);

/// A running remote shell. Dropping it kills what is left of it.
pub(super) struct Shell {
    pub(super) host: String,
    name: OsString,
    child: Child,
}

impl Shell {
    pub(super) fn start(host: &str, words: Option<&[OsString]>) -> Result<(Self, Wire)> {
        let is_here = host == "localhost" || rustix::system::uname().nodename().to_bytes() == host.as_bytes();
        let words: Vec<&OsStr> = match words {
            Some(words) => words.iter().map(OsString::as_os_str).chain([host.as_ref()]).collect(),
            None if is_here => ["sh", "-c"].map(OsStr::new).into(),
            None => ["ssh", host].map(OsStr::new).into(),
        };
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).arg(COMMAND).stdin(Stdio::piped()).stdout(Stdio::piped());
        // SAFETY: the closure makes two system calls and allocates nothing.
        unsafe {
            command.pre_exec(|| {
                // Ctrl-C would end the shell, and so the ranks, before they could react to it.
                process::setsid()?;
                // One that is still connecting would not notice the end of its input.
                Ok(process::set_parent_process_death_signal(Some(Signal::TERM))?)
            });
        }
        let name = words[0].to_owned();
        let refuse = |cause: io::Error| {
            let name = name.display();
            Error::startup(format!("could not run {name} to reach {host}: {cause}; see --remote-shell"))
        };
        let mut child = command.spawn().map_err(refuse)?;
        let pipes = child.stdout.take().zip(child.stdin.take()).expect("both streams are piped");
        let shell = Self { host: host.into(), name: name.clone(), child };
        let path = env::current_exe().map(|path| path.into_os_string().into_vec());
        let path = path.ok().filter(|path| !path.contains(&b'\n')).unwrap_or_default();
        Ok((shell, Wire::new(pipes.0.into(), pipes.1.into(), &[&path[..], b"\n"].concat()).map_err(refuse)?))
    }

    /// Gives the shell a moment from `since` to exit.
    pub(super) fn wait(&mut self, since: Instant) -> Option<ExitStatus> {
        loop {
            match self.child.try_wait() {
                Ok(None) if since.elapsed() < TIME_TO_EXIT => thread::sleep(Duration::from_millis(1)),
                status => return status.ok().flatten(),
            }
        }
    }

    /// Says what became of a shell whose `wire` has ended too soon.
    pub(super) fn fate(&mut self, wire: &Wire) -> String {
        let status = self.wait(Instant::now());
        let how = status.map_or("stopped making sense".into(), |status| format!("ended with {status}"));
        match wire.chatter() {
            chatter if chatter.is_empty() => format!("{} {how}", self.name.display()),
            chatter => format!("{} {how}, after printing {chatter:?}", self.name.display()),
        }
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let _ = process::kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}

/// Waits for the greeting of every agent. Returns the signal that ended the wait, if one did.
pub(super) fn greet(
    shells: &mut [(Shell, Wire)],
    signals: Option<&Signals>,
    limit: Duration,
) -> Result<Option<i32>> {
    let (deadline, mut silent) = (Instant::now() + limit, Vec::from_iter(shells));
    while !silent.is_empty() {
        let mut watched = Vec::from_iter(signals.map(|signals| PollFd::new(signals, PollFlags::IN)));
        silent.iter().for_each(|(_, wire)| wire.watch(&mut watched));
        poll_until(&mut watched, Some(deadline))
            .map_err(|cause| Error::system("wait for the hosts", cause))?;
        if let Some(signal) = signals.and_then(Signals::next).filter(|signal| ENDING.contains(signal)) {
            return Ok(Some(signal));
        }
        for index in (0..silent.len()).rev() {
            let (shell, wire) = &mut *silent[index];
            if has_greeted(shell, wire)? {
                silent.remove(index);
            }
        }
        if !silent.is_empty() && deadline <= Instant::now() {
            let hosts = Vec::from_iter(silent.iter().map(|(shell, _)| &*shell.host)).join(", ");
            return Err(Error::startup(format!(
                "no answer from {hosts} within {limit:?}; check the name and the network, or raise \
                 UNICOMM_STARTUP_TIMEOUT"
            )));
        }
    }
    Ok(None)
}

fn has_greeted(shell: &mut Shell, wire: &mut Wire) -> Result<bool> {
    wire.pump();
    let reason = match wire.greeting() {
        Some(version) if version == VERSION => return Ok(true),
        Some(version) => {
            format!("it has unicomm {version:?}, and this is {VERSION}; install one version on all")
        }
        None if wire.has_ended => {
            let fate = shell.fate(wire);
            let advice = match shell.child.try_wait().ok().flatten().and_then(|status| status.code()) {
                Some(126 | 127) => "install unicomm there, at the same path as here or in PATH",
                _ => "check that the host can be reached, and logged in to without a prompt",
            };
            format!("{fate}; {advice}")
        }
        None => return Ok(false),
    };
    Err(Error::startup(format!("could not start ranks on {}: {reason}", shell.host)))
}
