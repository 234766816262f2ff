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

use super::Hosts;
use super::connection::{Connection, VERSION};
use crate::local::signals::{ENDING, Signals};
use crate::support::poll_until;

/// What the host's login shell is given. Every kind of shell reads it alike, since the one thing that
/// varies, the path of the agent, comes as the first line of the input. One of two scripts follows it.
const COMMAND: &str = r#"exec sh -c 'IFS= read -r unicomm_path; exec sh -s -- "$unicomm_path"'"#;

/// Runs the agent only if no other user could have put it there, and else exits with [`UNTRUSTED`].
const CHECK_AND_RUN: &str = include_str!("start_agent.sh");
const UNTRUSTED: i32 = 77;

/// Runs the agent that the user named.
const RUN: &str = "exec \"$1\" agent\n";

/// How long a shell gets to exit by itself once its output has ended.
const TIME_TO_EXIT: Duration = Duration::from_secs(2);

/// A running remote shell. Dropping it kills what is left of it.
pub(super) struct Shell {
    pub(super) host: String,
    name: OsString,
    child: Child,
}

impl Shell {
    pub(super) fn start(host: &str, hosts: &Hosts) -> Result<(Self, Connection)> {
        let is_here = host == "localhost" || rustix::system::uname().nodename().to_bytes() == host.as_bytes();
        let (host_word, login): (&OsStr, &OsStr) = (host.as_ref(), COMMAND.as_ref());
        let (words, opening): (Vec<&OsStr>, _) = match &hosts.shell {
            Some(words) => {
                (words.iter().map(OsString::as_os_str).chain([host_word, login]).collect(), opening(hosts))
            }
            // The link leads to the very file that is running, whatever is at its path by now.
            None if is_here => (["/proc/self/exe", "agent"].map(OsStr::new).into(), Vec::new()),
            None => (vec!["ssh".as_ref(), host_word, login], opening(hosts)),
        };
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).stdin(Stdio::piped()).stdout(Stdio::piped());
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
        let mut connection = Connection::new(pipes.0.into(), pipes.1.into(), &opening).map_err(refuse)?;
        // The empty pipe takes all of the opening now, so that no heartbeat lands inside it.
        connection.flush();
        Ok((shell, connection))
    }

    /// Kills the shell and its process group, unless it has exited.
    pub(super) fn kill(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let _ = process::kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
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

    /// Says what became of a shell whose `connection` has ended too soon.
    pub(super) fn describe_end(&mut self, connection: &Connection) -> String {
        if let Some(limit) = connection.silence.exceeded() {
            return format!(
                "nothing came from it for {limit:?}; check the network, or raise UNICOMM_LINK_TIMEOUT"
            );
        }
        let status = self.wait(Instant::now());
        let how = status.map_or("stopped making sense".into(), |status| format!("ended with {status}"));
        match connection.banner() {
            banner if banner.is_empty() => format!("{} {how}", self.name.display()),
            banner => format!("{} {how}, after printing {banner:?}", self.name.display()),
        }
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        self.kill();
    }
}

/// What [`COMMAND`] reads: a path and a script.
fn opening(hosts: &Hosts) -> Vec<u8> {
    let script = if hosts.agent.is_some() { RUN } else { CHECK_AND_RUN };
    let path = hosts.agent.clone().or_else(|| env::current_exe().ok());
    let path = path.map(|path| path.into_os_string().into_vec()).filter(|path| !path.contains(&b'\n'));
    [&path.unwrap_or_default()[..], b"\n", script.as_bytes()].concat()
}

/// Waits for the greeting of every agent. Returns the signal that ended the wait, if one did.
pub(super) fn greet(
    shells: &mut [(Shell, Connection)],
    signals: Option<&Signals>,
    limit: Duration,
) -> Result<Option<i32>> {
    let (deadline, mut silent) = (Instant::now() + limit, Vec::from_iter(shells));
    while !silent.is_empty() {
        let mut watched = Vec::from_iter(signals.map(|signals| PollFd::new(signals, PollFlags::IN)));
        silent.iter().for_each(|(_, connection)| connection.watch(&mut watched));
        poll_until(&mut watched, Some(deadline))
            .map_err(|cause| Error::system("wait for the hosts", cause))?;
        if let Some(signal) = signals.and_then(Signals::next).filter(|signal| ENDING.contains(signal)) {
            return Ok(Some(signal));
        }
        for index in (0..silent.len()).rev() {
            let (shell, connection) = &mut *silent[index];
            if has_greeted(shell, connection)? {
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

fn has_greeted(shell: &mut Shell, connection: &mut Connection) -> Result<bool> {
    connection.pump();
    let reason = match connection.greeting() {
        Some(version) if version == VERSION => return Ok(true),
        Some(version) => {
            format!("it has unicomm {version:?}, and this is {VERSION}; install one version on all")
        }
        None if connection.has_ended => {
            let reason = shell.describe_end(connection);
            let advice = match shell.child.try_wait().ok().flatten().and_then(|status| status.code()) {
                Some(126 | 127) => {
                    "install unicomm there, at the same path as here or in PATH, or see --agent"
                }
                Some(UNTRUSTED) => {
                    "another user could replace the unicomm there, so it was not run; install it where \
                     only you and root can write, or name one that you trust with --agent"
                }
                _ => "check that the host can be reached, and logged in to without a prompt",
            };
            format!("{reason}; {advice}")
        }
        None => return Ok(false),
    };
    Err(Error::startup(format!("could not start ranks on {}: {reason}", shell.host)))
}
