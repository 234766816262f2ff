//! The store's server: it counts ranks into fences and hands their values round.
//!
//! It never waits. Its owner polls the descriptors that it names, and calls it when one is ready.

use std::collections::VecDeque;
use std::mem;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags};

use super::frame::{Broken, Failure, Message, Reader, send_some};
use super::values::push_field;

/// A rank's demand that the job end.
#[derive(Clone, Debug)]
pub(crate) struct Abort {
    pub(crate) rank: usize,
    pub(crate) status: i32,
    pub(crate) reason: String,
}

struct Connection {
    socket: OwnedFd,
    reader: Reader,
    /// Encoded messages, shared between all the ranks that get them.
    outbox: VecDeque<Arc<Vec<u8>>>,
    /// How much of the first has been sent.
    sent: usize,
}

#[derive(Default)]
struct Member {
    connection: Option<Connection>,
    /// What the rank put, while it waits in a fence.
    batch: Option<Vec<u8>>,
    blames: Option<usize>,
    is_given_up: bool,
}

pub(crate) struct Server {
    members: Vec<Member>,
    /// The rank whose process runs this server. It may exit as soon as it hears anything, so it hears last.
    host: Option<usize>,
    arrived: usize,
    has_released: bool,
    has_named_missing: bool,
    /// Whether the launcher's user or a rank has said that the program handles lost ranks.
    pub(crate) keeps_going: bool,
    first_gone: Option<usize>,
    failure: Option<Failure>,
    abort: Option<Abort>,
}

impl Server {
    pub(crate) fn new(size: usize) -> Self {
        Self {
            members: (0..size).map(|_| Member::default()).collect(),
            host: None,
            arrived: 0,
            has_released: false,
            has_named_missing: false,
            keeps_going: false,
            first_gone: None,
            failure: None,
            abort: None,
        }
    }

    pub(crate) fn size(&self) -> usize {
        self.members.len()
    }

    /// Whether every rank has passed a fence.
    pub(crate) fn has_started(&self) -> bool {
        self.has_released
    }

    pub(crate) fn is_connected(&self, rank: usize) -> bool {
        self.members.get(rank).is_some_and(|member| member.connection.is_some())
    }

    pub(crate) fn is_deserted(&self) -> bool {
        self.members.iter().all(|member| member.connection.is_none())
    }

    /// The rank whose loss made `rank` fail, if it is known to have.
    pub(crate) fn blamed_by(&self, rank: usize) -> Option<usize> {
        self.members[rank].blames
    }

    /// Whether another rank has gone on without `rank`.
    pub(crate) fn is_given_up(&self, rank: usize) -> bool {
        self.members[rank].is_given_up
    }

    /// Notes that `rank` has succeeded, and so has gone on without the rank that it lost, if any.
    pub(crate) fn note_success(&mut self, rank: usize) {
        if let Some(lost) = self.members[rank].blames {
            self.members[lost].is_given_up = true;
        }
    }

    pub(crate) fn take_abort(&mut self) -> Option<Abort> {
        self.abort.take()
    }

    pub(crate) fn attach(&mut self, rank: usize, socket: OwnedFd, is_host: bool) {
        let outbox = self.failure.iter().map(|failure| Arc::new(Message::Failed(failure.clone()).encode()));
        let (outbox, reader) = (outbox.collect(), Reader::new(self.size()));
        self.members[rank].connection = Some(Connection { socket, reader, outbox, sent: 0 });
        if is_host {
            self.host = Some(rank);
        }
    }

    /// Adds what to wait for to `watched`, and returns the rank of each entry.
    pub(crate) fn watch<'a>(&'a self, watched: &mut Vec<PollFd<'a>>) -> Vec<usize> {
        let mut ranks = Vec::new();
        for (rank, member) in self.members.iter().enumerate() {
            let Some(connection) = &member.connection else { continue };
            let is_sending = !connection.outbox.is_empty() && self.may_send_to(rank);
            let flags = if is_sending { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
            watched.push(PollFd::new(&connection.socket, flags));
            ranks.push(rank);
        }
        ranks
    }

    /// Handles all that `rank` has sent, and sends it what it has room for.
    pub(crate) fn serve(&mut self, rank: usize) {
        while let Some(connection) = &mut self.members[rank].connection {
            match connection.reader.next(&connection.socket) {
                Ok(Some(message)) => self.handle(rank, message),
                Ok(None) => return self.flush(rank),
                Err(Broken::Closed) => self.disconnect(rank),
                Err(Broken::Malformed(what)) => self.expel(rank, &what),
            }
        }
    }

    /// Notes that the process of `rank` has ended, even if a child of its holds its socket open.
    pub(crate) fn lose(&mut self, rank: usize) {
        self.serve(rank);
        self.disconnect(rank);
    }

    /// Fails the present fence and every later one. Only the first failure counts.
    pub(crate) fn fail(&mut self, failure: Failure) {
        if self.failure.is_none() {
            self.broadcast(&Message::Failed(failure.clone()));
            self.failure = Some(failure);
        }
    }

    /// Tells every rank to exit, without waiting for one that is slow to listen.
    pub(crate) fn pass_on(&mut self, abort: Abort) {
        self.broadcast(&Message::Abort { status: abort.status, reason: String::new() });
        if let Some(host) = self.host.take() {
            self.flush(host);
        }
    }

    fn handle(&mut self, rank: usize, message: Message) {
        match message {
            Message::Fence(_) if self.failure.is_some() => {}
            Message::Fence(batch) if self.members[rank].batch.is_none() => {
                self.members[rank].batch = Some(batch);
                self.arrived += 1;
                self.advance();
            }
            // These two can cross a release on their way.
            Message::AskWhoIsMissing | Message::GiveUp if self.members[rank].batch.is_none() => {}
            Message::AskWhoIsMissing => {
                let answer = (!mem::replace(&mut self.has_named_missing, true)).then(|| self.missing());
                if let (Some(missing), Some(connection)) = (answer, &mut self.members[rank].connection) {
                    connection.outbox.push_back(Arc::new(Message::Missing(missing).encode()));
                }
            }
            Message::GiveUp => self.fail(Failure::TimedOut(self.missing())),
            Message::Blame(lost) => _ = self.members[rank].blames.get_or_insert(lost),
            Message::GoOnWithout(lost) => {
                self.keeps_going = true;
                lost.into_iter().for_each(|rank| self.members[rank].is_given_up = true);
            }
            Message::Abort { status, reason } => _ = self.abort.get_or_insert(Abort { rank, status, reason }),
            _ => self.expel(rank, "a message out of turn"),
        }
    }

    fn advance(&mut self) {
        if self.failure.is_some() || self.arrived == 0 {
            return;
        }
        if let Some(gone) = self.first_gone {
            self.fail(Failure::Lost(gone));
        } else if self.arrived == self.size() {
            let mut collected = Vec::new();
            for member in &mut self.members {
                push_field(&mut collected, &member.batch.take().unwrap_or_default());
            }
            (self.arrived, self.has_released, self.has_named_missing) = (0, true, false);
            self.broadcast(&Message::Release(collected));
        }
    }

    fn missing(&self) -> Vec<usize> {
        (0..self.size()).filter(|&rank| self.members[rank].batch.is_none()).collect()
    }

    fn expel(&mut self, rank: usize, what: &str) {
        let advice = "check that every rank runs the same build";
        self.fail(Failure::Refused(format!("rank {rank} sent {what} while ranks met; {advice}")));
        self.disconnect(rank);
    }

    fn disconnect(&mut self, rank: usize) {
        self.members[rank].connection = None;
        self.first_gone.get_or_insert(rank);
        self.advance();
    }

    fn broadcast(&mut self, message: &Message) {
        let encoded = Arc::new(message.encode());
        for connection in self.members.iter_mut().filter_map(|member| member.connection.as_mut()) {
            connection.outbox.push_back(encoded.clone());
        }
        (0..self.size()).for_each(|rank| self.flush(rank));
    }

    fn may_send_to(&self, rank: usize) -> bool {
        let is_flushed =
            |member: &Member| member.connection.as_ref().is_none_or(|other| other.outbox.is_empty());
        self.host != Some(rank)
            || self.members.iter().enumerate().all(|(other, member)| other == rank || is_flushed(member))
    }

    fn flush(&mut self, rank: usize) {
        let may_send = self.may_send_to(rank);
        let Some(connection) = self.members[rank].connection.as_mut().filter(|_| may_send) else { return };
        while let Some(message) = connection.outbox.front() {
            match send_some(&connection.socket, &message[connection.sent..]) {
                Ok(0) => return,
                Ok(sent) if connection.sent + sent < message.len() => connection.sent += sent,
                // After an error the socket reads as closed, once what it holds has been handled.
                _ => (_, connection.sent) = (connection.outbox.pop_front(), 0),
            }
        }
    }
}
