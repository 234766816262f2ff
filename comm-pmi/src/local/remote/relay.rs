//! The launcher's side: a thread that makes ranks on other hosts look like those of a reaper.

use std::collections::VecDeque;
use std::ffi::{OsString, c_int};
use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{env, fs, iter, thread};

use comm_core::{Error, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, Shutdown, SocketType};

use super::Hosts;
use super::connection::{Kind, Message};
use super::heartbeat::{Heartbeat, Silence};
use super::request::Request;
use super::shell::{self, Shell};
use super::tunnel::{INPUT, Tunnel, channel_of, ready_among};
use crate::local::Launch;
use crate::local::output::Stream;
use crate::local::reaper::Event;
use crate::local::signals::{Signals, was_typed};
use crate::local::spawn::{Placement, send_with, socket_pair};
use crate::local::supervisor::Spawner;
use crate::support::{earliest, poll_until, spawn};

/// How long a host gets to confirm that its ranks were killed.
const TIME_TO_END: Duration = Duration::from_secs(10);

/// The launcher's handle on the thread. Dropping it ends the job, and waits until it has ended.
pub(in crate::local) struct Relay {
    /// Carries a byte for each item of `events` one way, and signals the other.
    socket: OwnedFd,
    events: Receiver<Event>,
}

/// For each rank, its connection and then its streams.
type Descriptors = Vec<Vec<OwnedFd>>;

impl Relay {
    /// Starts the ranks once every host has answered. The inner error is a signal that came first.
    pub(in crate::local) fn start(
        launch: &Launch,
        hosts: &Hosts,
        streams: &[Stream],
        signals: Option<&Signals>,
    ) -> Result<Result<(Self, Descriptors), c_int>> {
        let mut request = request_for(launch, streams)?;
        let shells = hosts.shares.iter().map(|(host, _)| Shell::start(host, hosts));
        let mut shells = shells.collect::<Result<Vec<_>>>()?;
        let outputs = Vec::from_iter(shells.iter().filter_map(|(_, connection)| connection.output()));
        let heartbeat = Heartbeat::start(&outputs, request.link_timeout)?;
        if let Some(signal) = shell::greet(&mut shells, signals, launch.settings.startup_limit())? {
            return Ok(Err(signal));
        }

        let refuse = |cause: io::Error| Error::system("set up the streams of the ranks", cause);
        let mut descriptors = Vec::from_iter((0..launch.ranks).map(|_| Vec::new()));
        let mut remotes = Vec::new();
        for ((shell, mut connection), (_, ranks)) in shells.into_iter().zip(&hosts.shares) {
            request.placement.ranks.clone_from(ranks);
            connection.send(Kind::Request, 0, &request.encode());
            connection.silence = Silence::new(request.link_timeout);
            let mut tunnel = Tunnel::new(connection);
            for (index, &rank) in ranks.iter().enumerate() {
                descriptors[rank] = open_channels(&mut tunnel, index, streams.len()).map_err(refuse)?;
            }
            if ranks[0] == 0 {
                let (reading, writing) = io::pipe().map_err(refuse)?;
                tunnel.open(INPUT, reading.into(), true).map_err(refuse)?;
                signals.map(|_| spawn("unicomm-input", || copy_input(writing))).transpose()?;
            }
            let running = ranks.iter().copied().map(Some).collect();
            let program = launch.program.clone();
            remotes.push(Remote { shell, tunnel, program, running, held: VecDeque::new(), is_over: false });
        }
        let (socket, far_end) = socket_pair(SocketType::SEQPACKET).map_err(|cause| refuse(cause.into()))?;
        let (sender, events) = mpsc::channel();
        spawn("unicomm-relay", move || relay(remotes, heartbeat, &far_end, &sender))?;
        Ok(Ok((Self { socket, events }, descriptors)))
    }
}

fn request_for(launch: &Launch, streams: &[Stream]) -> Result<Request> {
    let physical =
        env::current_dir().map_err(|cause| Error::startup(format!("no working directory: {cause}")))?;
    // The path as the user typed it may lead through a link that differs between hosts.
    let identity = |path: &OsString| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let logical = env::var_os("PWD").filter(|path| path.as_encoded_bytes().starts_with(b"/"));
    let logical = logical.filter(|path| identity(path) == identity(&".".into()));
    let is_setting = |name: &[u8]| name.starts_with(b"UNICOMM_") && !name.starts_with(b"UNICOMM_JOB_");
    let settings = env::vars_os().filter(|(name, _)| is_setting(name.as_encoded_bytes()));
    Ok(Request {
        placement: Placement::all(launch.ranks),
        binds: launch.settings.bind,
        link_timeout: launch.settings.link_timeout,
        terminals: streams.iter().map(|stream| stream.terminal()).collect(),
        directory: logical.unwrap_or(physical.into()),
        program: launch.program.clone(),
        arguments: launch.arguments.clone(),
        variables: settings.chain(launch.variables.iter().cloned()).collect(),
    })
}

/// Returns the launcher's ends.
fn open_channels(tunnel: &mut Tunnel, index: usize, streams: usize) -> io::Result<Vec<OwnedFd>> {
    let (connection, far_end) = socket_pair(SocketType::STREAM)?;
    tunnel.open(channel_of(index, 0), far_end, true)?;
    let streams = (1..=streams).map(|which| {
        let (reading, writing) = io::pipe()?;
        tunnel.open(channel_of(index, which), writing.into(), false).map(|()| reading.into())
    });
    iter::once(Ok(connection)).chain(streams).collect()
}

/// Others share the standard input, so it must stay blocking, and so needs a thread.
fn copy_input(mut pipe: io::PipeWriter) {
    let (input, mut buffer) = (io::stdin(), vec![0; 32 << 10]);
    loop {
        match rustix::io::read(&input, &mut buffer[..]) {
            Ok(len @ 1..) if pipe.write_all(&buffer[..len]).is_ok() => {}
            Err(Errno::AGAIN) => drop(poll_until(&mut [PollFd::new(&input, PollFlags::IN)], None)),
            // This thread blocks SIGTTIN, so that a job in the background is not stopped for reading.
            Err(Errno::IO) if input.is_terminal() => thread::sleep(Duration::from_millis(200)),
            _ => return,
        }
    }
}

impl Spawner for Relay {
    fn next_event(&self) -> Event {
        let _ = retry_on_intr(|| rustix::io::read(&self.socket, &mut [0]));
        self.events.try_recv().unwrap_or(Event::Gone)
    }

    fn forward(&self, signal: c_int) {
        let _ = send_with(&self.socket, &[signal as u8, (signal == libc::SIGINT && was_typed()).into()], &[]);
    }

    fn end_job(&self) {
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Write);
    }
}

impl AsFd for Relay {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.end_job();
        while !matches!(self.next_event(), Event::Gone) {}
    }
}

struct Remote {
    shell: Shell,
    tunnel: Tunnel,
    program: OsString,
    /// By index on the host, the ranks that have not exited.
    running: Vec<Option<usize>>,
    /// Events that wait until the store has what a rank sent before them, which is in this channel.
    held: VecDeque<(Option<u32>, Event)>,
    is_over: bool,
}

impl Remote {
    fn handle(&mut self, message: Message) {
        let (host, number) = (&self.shell.host, message.number as usize);
        match message.kind {
            Kind::Exited => {
                let (status, rank) =
                    (ExitStatus::from_raw(message.body_number() as i32), self.running.get_mut(number));
                let event = rank.and_then(Option::take).map(|rank| Event::Exited(rank, status));
                self.held.extend(event.map(|event| (Some(channel_of(number, 0)), event)));
            }
            Kind::Refused => {
                let reason = String::from_utf8_lossy(&message.body);
                let error = match io::Error::from_raw_os_error(number as i32).kind() {
                    _ if number == 0 => Error::startup(format!("on {host}: {reason}")),
                    kind => Error::system(
                        format!("run {} on {host}", self.program.display()),
                        io::Error::new(kind, reason),
                    ),
                };
                self.held.push_back((None, Event::Failed(error)));
            }
            Kind::Done if self.running.iter().any(Option::is_some) => {
                self.give_up("its agent or its job-reaper was ended from outside");
            }
            Kind::Done => self.close(),
            _ => {}
        }
    }

    fn close(&mut self) {
        (self.is_over, self.tunnel.connection.has_ended) = (true, true);
        self.tunnel.wind_up();
    }

    /// Fails the job even if the host's ranks have all exited, since their last output comes after that.
    fn give_up(&mut self, reason: &str) {
        self.close();
        let ranks = Vec::from_iter(self.running.drain(..).flatten());
        self.held.push_back((None, Event::HostLost(self.shell.host.clone(), ranks, reason.into())));
    }
}

fn relay(mut remotes: Vec<Remote>, heartbeat: Heartbeat, launcher: &OwnedFd, sender: &Sender<Event>) {
    let mut deadline = None;
    while remotes.iter().any(|remote| !remote.is_over || !remote.held.is_empty()) {
        let mut watched = Vec::from_iter(deadline.is_none().then(|| PollFd::new(launcher, PollFlags::IN)));
        remotes.iter().for_each(|remote| remote.tunnel.watch(&mut watched));
        let next_check = remotes.iter().filter_map(|remote| remote.tunnel.connection.deadline()).min();
        let _ = poll_until(&mut watched, earliest(deadline, next_check));
        let (ready, mut signal) = (ready_among(watched), [0; 2]);
        let request = match rustix::net::recv(launcher, &mut signal, RecvFlags::DONTWAIT) {
            Ok((2, _)) => Some(if signal[1] == 0 { Kind::Signal } else { Kind::GroupSignal }),
            Err(Errno::AGAIN) => None,
            _ => deadline.is_none().then_some(Kind::End),
        };
        deadline = deadline.or((request == Some(Kind::End)).then(|| Instant::now() + TIME_TO_END));
        for remote in &mut remotes {
            request.inspect(|&kind| remote.tunnel.connection.send(kind, signal[0].into(), &[]));
            remote.tunnel.pump(&ready).into_iter().for_each(|message| remote.handle(message));
            if !remote.is_over && remote.tunnel.connection.has_ended {
                let reason = remote.shell.describe_end(&remote.tunnel.connection);
                remote.give_up(&reason);
                // Should the network come back, the agent must find the connection closed.
                remote.shell.kill();
            } else if !remote.is_over && deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                remote.give_up(&format!("it did not confirm the end of the job within {TIME_TO_END:?}"));
            }
            // A launcher that is ending the job may no longer serve the store.
            let is_due = |channel: Option<u32>| {
                deadline.is_some() || channel.is_none_or(|channel| remote.tunnel.is_written(channel))
            };
            while let Some((_, event)) = remote.held.pop_front_if(|(channel, _)| is_due(*channel)) {
                let _ = sender.send(event).map(|()| send_with(launcher, &[0], &[]));
            }
        }
    }

    // It holds the shells' input open too.
    drop(heartbeat);
    let since = Instant::now();
    let mut tunnels = Vec::from_iter(remotes.into_iter().map(|Remote { mut shell, mut tunnel, .. }| {
        tunnel.connection.hang_up();
        shell.wait(since);
        tunnel
    }));
    let _ = rustix::net::shutdown(launcher, Shutdown::Write);
    // The last output may still wait for a slow reader.
    while tunnels.iter().any(Tunnel::has_channels) {
        let mut watched = Vec::new();
        tunnels.iter().for_each(|tunnel| tunnel.watch(&mut watched));
        let _ = poll_until(&mut watched, None);
        let ready = ready_among(watched);
        tunnels.iter_mut().for_each(|tunnel| drop(tunnel.pump(&ready)));
    }
}
