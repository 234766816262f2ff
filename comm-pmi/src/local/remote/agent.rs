//! The host's side: runs some ranks under a reaper, and joins them to the launcher at the end of a shell.

use std::io::{self, ErrorKind, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::{env, fs};

use comm_core::internal::Settings;
use comm_core::{Error, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::process;

use super::connection::{Connection, GREETING, Kind, VERSION};
use super::heartbeat::{self, Silence};
use super::request::Request;
use super::tunnel::{INPUT, Tunnel, channel_of, ready_among};
use crate::local::Launch;
use crate::local::output::Stream;
use crate::local::reaper::{Event, Reaper, kill_descendants};
use crate::local::signals::Signals;
use crate::local::supervisor::Spawner;
use crate::support::poll_until;

const MISUSE: &str = "the agent is only for `unicomm run --hosts` to start";

/// Serves the launcher that is at the other end of the standard input and output, until the job is over.
///
/// # Safety
///
/// The process has no other thread, since this changes its environment.
pub unsafe fn serve_as_agent() -> Result<()> {
    if io::stdin().is_terminal() {
        return Err(Error::startup(format!("{MISUSE}, through a remote shell that makes no terminal")));
    }
    let mut connection = take_streams().map_err(|cause| Error::system("talk to the launcher", cause))?;
    // The launcher's own settings come with the request.
    connection.silence = Silence::new(Some(Settings::default().startup_timeout));
    let request = loop {
        if let Some(message) = connection.next() {
            let request = Request::decode(&message.body).filter(|_| message.kind == Kind::Request);
            break request.ok_or_else(|| Error::startup(MISUSE))?;
        } else if connection.has_ended {
            return Ok(());
        }
        wait_for(&mut connection);
    };
    // Its own `PATH` is where the program is sought.
    for (name, value) in request.variables.iter().chain([&("PWD".into(), request.directory.clone())]) {
        // SAFETY: the caller's promise.
        unsafe { env::set_var(name, value) };
    }

    connection.silence = Silence::new(request.link_timeout);
    let mut tunnel = Tunnel::new(connection);
    if let Err(error) = run(request, &mut tunnel) {
        let (errno, reason) = match &error {
            Error::System { action, cause, .. } if action.starts_with("run ") => {
                let errno = if cause.kind() == ErrorKind::NotFound { libc::ENOENT } else { libc::ENOEXEC };
                (errno as u32, cause.to_string())
            }
            _ => (0, error.to_string()),
        };
        tunnel.connection.send(Kind::Refused, errno, reason.as_bytes());
    }
    tunnel.empty_all();
    tunnel.connection.send(Kind::Done, 0, &[]);
    while !tunnel.connection.is_flushed() && !tunnel.connection.has_ended {
        wait_for(&mut tunnel.connection);
    }
    Ok(())
}

/// Moves the standard input and output to where no rank inherits them.
fn take_streams() -> io::Result<Connection> {
    let (input, output) =
        (io::stdin().as_fd().try_clone_to_owned()?, io::stdout().as_fd().try_clone_to_owned()?);
    let nothing = fs::File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&nothing)?;
    rustix::stdio::dup2_stdout(&nothing)?;
    Connection::new(input, output, format!("{GREETING}{VERSION}\n").as_bytes())
}

fn wait_for(connection: &mut Connection) {
    let mut watched = Vec::new();
    connection.watch(&mut watched);
    let _ = poll_until(&mut watched, connection.deadline());
    connection.pump();
}

/// Returns when no process of the job is left on this host.
fn run(request: Request, tunnel: &mut Tunnel) -> Result<()> {
    let Request { placement, binds, link_timeout, terminals, directory, program, arguments, .. } = request;
    tunnel.connection.output().map(|output| heartbeat::start_thread(output, link_timeout)).transpose()?;
    env::set_current_dir(&directory).map_err(|cause| {
        let directory = directory.display();
        Error::startup(format!(
            "could not enter {directory}: {cause}; start from a directory that all hosts have"
        ))
    })?;
    let refuse = |cause| Error::system("set up the streams of the ranks", cause);
    if placement.ranks[0] == 0 {
        let (reading, writing) = io::pipe().map_err(refuse)?;
        rustix::stdio::dup2_stdin(reading).map_err(|cause| refuse(cause.into()))?;
        tunnel.open(INPUT, writing.into(), false).map_err(refuse)?;
    }
    // The ranks join this group, which must not hold the shell as well.
    let _ = process::setpgid(None, None);
    let signals = Signals::catch()?;
    let (mut settings, mut running) = (Settings::default(), placement.ranks.len());
    settings.bind = binds;
    let launch =
        Launch { program, arguments, ranks: placement.size, variables: Vec::new(), settings, hosts: None };
    let streams = Vec::from_iter(terminals.into_iter().map(Stream::Elsewhere));
    let Some((reaper, descriptors)) = launch.start_here(placement, &streams, true)? else {
        return abandon();
    };
    for (index, descriptors) in descriptors.into_iter().enumerate() {
        for (which, descriptor) in descriptors.into_iter().enumerate() {
            tunnel.open(channel_of(index, which), descriptor, true).map_err(refuse)?;
        }
    }

    // Messages may have come with the request.
    let mut is_reaper_ready = false;
    let mut ready = Vec::new();
    loop {
        tunnel.pump(&ready).iter().for_each(|message| handle(message.kind, message.number as i32, &reaper));
        if tunnel.connection.has_ended {
            return Ok(());
        }
        while let Some(signal) = signals.next() {
            reaper.forward(signal);
        }
        match is_reaper_ready.then(|| reaper.next_event()) {
            Some(Event::Exited(index, status)) => {
                running -= 1;
                tunnel.empty(channel_of(index, 0));
                tunnel.connection.send(Kind::Exited, index as u32, &status.into_raw().to_le_bytes());
            }
            Some(_) if running == 0 => return Ok(()),
            Some(_) => return abandon(),
            None => {}
        }
        let mut watched = vec![PollFd::new(&reaper, PollFlags::IN), PollFd::new(&signals, PollFlags::IN)];
        tunnel.watch(&mut watched);
        poll_until(&mut watched, tunnel.connection.deadline())
            .map_err(|cause| Error::system("wait for the ranks", cause))?;
        is_reaper_ready = !watched[0].revents().is_empty();
        ready = ready_among(watched);
    }
}

/// The reaper was killed. The launcher takes the host for lost when it hears that the agent is done.
fn abandon() -> Result<()> {
    kill_descendants();
    Ok(())
}

fn handle(kind: Kind, signal: i32, reaper: &Reaper) {
    match kind {
        Kind::Signal => reaper.forward(signal),
        // SAFETY: this takes plain numbers. The agent catches the signal, and passes it on to any rank that
        // has left the group.
        Kind::GroupSignal => _ = unsafe { libc::kill(0, signal) },
        Kind::End => reaper.end_job(),
        _ => {}
    }
}
