//! The TCP link: one connection for each pair of ranks that talk, made when they first do.

mod address;
mod closing;
mod connection;
mod connector;
mod frame;
#[cfg(test)]
pub(crate) mod fuzz;
pub(crate) mod interfaces;
mod listening;
mod mute;
mod opening;
mod receiving;
mod sending;
mod socket;

use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use comm_backend::tcp::{Acceptor, Caller, Events, NO_TIME, Source, Verdict};
use comm_core::internal::{Addresses, ByRank, Closing, Head, Link, Loss, Sink};
use comm_core::{Error, Result};
use rustix::event::epoll::{self, EventFlags};
use rustix::io::Errno;

use self::connection::Connection;
use self::connector::Connector;
use self::opening::Directory;

pub use self::opening::open_tcp;
use self::receiving::Stage;
use self::sending::Outbox;
use self::socket::Socket;
use crate::keepalive::{LOOKS, keep_alive, unacknowledged};

/// While one peer does all the talking, its socket is read directly, which saves a system call for each
/// frame. The others are asked after once in this many polls.
const DIRECT_POLLS: u32 = 8;

/// Everything that is due makes the descriptor readable, so a sleep needs no limit.
const LONG_SLEEP: Duration = Duration::from_secs(3600);

enum Peer {
    Idle,
    /// With the frames that wait for the connection. The peer is called only if there are any.
    Connecting(Box<(Connector, Outbox)>),
    Open(Box<Connection>),
    Lost,
}

impl Peer {
    fn is_active(&self) -> bool {
        matches!(self, Self::Connecting(_) | Self::Open(_))
    }
}

struct Tcp {
    peers: ByRank<Peer>,
    stage: Stage,
    /// The peer that was heard last, and whether it was also the one before.
    last_heard: (usize, bool),
    direct_polls_left: u32,
    events: Events,
    acceptor: Acceptor,
    /// Keeps the port at which this rank refuses calls.
    _closed_port: Option<OwnedFd>,
    directory: Directory,
    timeout: Option<Duration>,
    next_look: Instant,
    closing: Closing,
}

impl Tcp {
    fn poll_all(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        let mut ready = [const { MaybeUninit::uninit() }; 64];
        let ready = match epoll::wait(&self.events, &mut ready, Some(&NO_TIME)) {
            Ok((ready, _)) => ready,
            Err(Errno::INTR) => return Ok(false),
            Err(errno) => return Err(self.fail(Error::system("poll the sockets of the TCP link", errno))),
        };
        for event in &*ready {
            match Source::decode(event.data) {
                Source::Peer(rank) => _ = self.serve(rank, event.flags, sink),
                Source::Listener => self.acceptor.accept(&self.events),
                Source::Stranger(number) => {
                    if let Some(caller) = self.acceptor.hear(number) {
                        self.admit(caller).map_err(|error| self.fail(error))?;
                    }
                }
                Source::Alarm => self.tick(sink),
            }
        }
        Ok(!ready.is_empty())
    }

    #[inline]
    fn serve(&mut self, rank: usize, ready: EventFlags, sink: &mut dyn Sink) -> bool {
        let Peer::Open(connection) = &mut self.peers[rank] else {
            self.drive_connector(rank, sink);
            return true;
        };
        match connection.serve(ready, &mut self.stage, sink) {
            Ok(false) => return false,
            Ok(true) => self.last_heard = (rank, self.last_heard.0 == rank && ready == EventFlags::IN),
            Err(loss) => self.lose(rank, loss, sink),
        }
        true
    }

    /// Takes the steps towards a connection with `rank` that are possible now, if one is being made.
    #[cold]
    fn drive_connector(&mut self, rank: usize, sink: &mut dyn Sink) {
        let Peer::Connecting(waiting) = &mut self.peers[rank] else { return };
        let (connector, outbox) = &mut **waiting;
        if let Some(socket) = connector.hear() {
            self.connect(rank, socket);
        } else if !outbox.is_empty()
            && let Err(loss) = connector.dial(&self.events)
        {
            self.lose(rank, loss, sink);
        }
    }

    /// The connector for `rank`, made now if need be. `None` once that rank is connected or lost.
    fn connector(&mut self, rank: usize) -> Option<&mut (Connector, Outbox)> {
        if let Peer::Idle = self.peers[rank] {
            self.peers[rank] =
                Peer::Connecting(Box::new((self.directory.connector(rank), Outbox::default())));
        }
        if let Peer::Connecting(waiting) = &mut self.peers[rank] { Some(waiting) } else { None }
    }

    fn connect(&mut self, rank: usize, socket: Socket) {
        if let Some((connector, outbox)) = self.connector(rank) {
            connector.probe_interval.inspect(|&probe_interval| keep_alive(&socket, probe_interval));
            self.peers[rank] = Peer::Open(Box::new(Connection::new(socket, rank, mem::take(outbox))));
        }
    }

    #[cold]
    fn admit(&mut self, caller: Caller) -> Result<()> {
        let (me, rank) = (self.directory.me, caller.claim.rank);
        let verdict = match (rank < me.size && caller.claim.size == me.size).then(|| &self.peers[rank]) {
            Some(Peer::Idle | Peer::Connecting(_)) if rank != me.rank => Verdict::Admitted,
            Some(Peer::Lost) => Verdict::Over,
            Some(_) => Verdict::Claimed,
            None => Verdict::OtherSize(me.size),
        };
        let admitted = self.acceptor.answer(caller, verdict, &self.events).map_err(|cause| {
            let action = format!("take a TCP connection from rank {rank}");
            Error::system(action, std::io::Error::new(cause.kind(), socket::explain(&cause)))
        });
        let Some(socket) = admitted?.map(Socket::new) else { return Ok(()) };
        if me.rank < rank {
            self.connect(rank, socket);
        } else if let Some((connector, _)) = self.connector(rank) {
            connector.await_choice(socket);
        }
        Ok(())
    }

    /// Does what is due, and asks to be woken for the rest.
    #[cold]
    fn tick(&mut self, sink: &mut dyn Sink) {
        let now = Instant::now();
        self.events.silence_alarm();
        self.acceptor.tick(now, &self.events);
        let look = self.timeout.filter(|_| self.next_look <= now);
        for rank in self.peers.select(Peer::is_active) {
            match (&mut self.peers[rank], look) {
                (Peer::Connecting(waiting), _) => {
                    look.inspect(|&timeout| waiting.0.look(timeout));
                    self.drive_connector(rank, sink);
                }
                (Peer::Open(connection), Some(timeout)) => {
                    connection.look(timeout).unwrap_or_else(|loss| self.lose(rank, loss, sink));
                }
                _ => {}
            }
        }
        if let Some(timeout) = look {
            self.next_look = now + timeout / LOOKS;
        }
        self.timeout.inspect(|_| self.events.wake_at(self.next_look));
    }

    #[cold]
    fn lose(&mut self, rank: usize, loss: Loss, sink: &mut dyn Sink) {
        if loss == Loss::Closed {
            // A peer that is closing its link still reads what it is sent.
            self.peers[rank] = Peer::Lost;
        }
        self.abandon(rank);
        sink.lost(rank, loss);
    }

    /// Lets go of every peer, and so of all lent memory.
    #[cold]
    fn fail(&mut self, error: Error) -> Error {
        self.peers.values_mut().for_each(|peer| *peer = Peer::Lost);
        self.last_heard.1 = false;
        error
    }
}

impl Link for Tcp {
    fn name(&self) -> &'static str {
        "tcp"
    }

    fn address(&self) -> Vec<u8> {
        self.directory.endpoint.encode()
    }

    fn start(&mut self, addresses: Addresses) -> Result<()> {
        self.directory.learn(addresses)?;
        self.timeout.inspect(|_| self.events.wake_at(self.next_look));
        Ok(())
    }

    unsafe fn send(&mut self, to: usize, head: &Head, body: NonNull<[u8]>, token: u64) -> bool {
        let header = frame::encode(head, body.len());
        if let Peer::Open(connection) = &mut self.peers[to] {
            // SAFETY: the caller's promise.
            return unsafe { connection.send(header, body, token, &self.stage.copier) };
        }
        if let Some((_, outbox)) = self.connector(to) {
            // SAFETY: the caller's promise.
            unsafe { outbox.push(header, body, 0, token) };
            // The call is made by the next poll, which has a sink to report to.
            self.events.wake_at(Instant::now());
            self.direct_polls_left = 0;
        }
        false
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        if let ((rank, true), 1..) = (self.last_heard, self.direct_polls_left) {
            self.direct_polls_left -= 1;
            return Ok(self.serve(rank, EventFlags::IN, sink));
        }
        self.direct_polls_left = DIRECT_POLLS;
        self.poll_all(sink)
    }

    fn recall(&mut self, to: usize, token: u64) -> bool {
        match &mut self.peers[to] {
            Peer::Connecting(waiting) => waiting.1.recall(token, &self.stage.copier),
            Peer::Open(connection) => connection.outbox.recall(token, &self.stage.copier),
            Peer::Idle | Peer::Lost => true,
        }
    }

    fn divert(&mut self, from: usize) -> bool {
        if let Peer::Open(connection) = &mut self.peers[from] {
            connection.inbox.divert();
        }
        true
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.events.as_fd())
    }

    fn rest(&mut self) -> Duration {
        // Whatever ends the sleep may come from any peer.
        self.direct_polls_left = 0;
        LONG_SLEEP
    }

    fn has_delivered(&mut self, peer: usize) -> bool {
        match &self.peers[peer] {
            Peer::Connecting(waiting) => waiting.1.is_empty(),
            // What the peer's kernel has acknowledged can be read even after a reset.
            Peer::Open(connection) => connection.outbox.is_empty() && unacknowledged(connection) == 0,
            Peer::Idle | Peer::Lost => true,
        }
    }

    fn abandon(&mut self, peer: usize) -> bool {
        if let Peer::Open(connection) = mem::replace(&mut self.peers[peer], Peer::Lost) {
            connection.reset_on_drop();
        }
        self.last_heard.1 = false;
        true
    }

    fn close(mut self: Box<Self>) -> Result<()> {
        closing::close(&mut self)
    }
}
