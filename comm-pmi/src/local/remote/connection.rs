//! The messages between the launcher and an agent, and the two pipes that carry them.
//!
//! The agent begins with a line of [`GREETING`] and its version. From then on a message is a kind byte, a
//! number and a length of 32 bits each, and that many bytes.
//!
//! The byte [`HEARTBEAT`] may come anywhere, even inside a message, so that a second writer can share the
//! pipe with no lock. In a message, that byte and [`ESCAPE`] become `ESCAPE` and their complement.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::heartbeat::Silence;

pub(super) const GREETING: &str = "unicomm-agent-1 ";
pub(super) const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (protocol 3)");

/// Neither of these occurs in UTF-8, so what a login prints is not taken for them.
pub(super) const HEARTBEAT: u8 = 0xff;
const ESCAPE: u8 = 0xfe;

const HEADER: usize = 9;

/// More than Linux lets a program have of arguments and environment together.
const LONGEST: usize = 16 << 20;

/// How much of what a login prints is kept, to show if no greeting follows.
const BANNER: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    /// Either way: bytes for the channel of this number.
    Data,
    /// Either way: the channel has room for as many more bytes as the body's number says.
    Credit,
    /// Either way: the channel's descriptor has closed.
    Close,
    /// To the agent, first: an encoded request.
    Request,
    /// To the agent: pass this signal on to the ranks.
    Signal,
    /// To the agent: send this signal to the ranks' process group, as a terminal does.
    GroupSignal,
    /// To the agent: kill the ranks.
    End,
    /// From the agent: its rank of this index has ended, with the body's number as its wait status.
    Exited,
    /// From the agent: the ranks cannot start, for the reason in the body. The number is the `errno` of
    /// `exec`, or zero.
    Refused,
    /// From the agent, last: no process of the job is left.
    Done,
}

const KINDS: [Kind; 10] = {
    use Kind::*;
    [Data, Credit, Close, Request, Signal, GroupSignal, End, Exited, Refused, Done]
};

pub(super) struct Message {
    pub(super) kind: Kind,
    pub(super) number: u32,
    pub(super) body: Vec<u8>,
}

impl Message {
    pub(super) fn body_number(&self) -> u32 {
        self.body.first_chunk().map_or(0, |bytes| u32::from_le_bytes(*bytes))
    }
}

/// One end. It never waits.
pub(super) struct Connection {
    input: OwnedFd,
    output: Option<OwnedFd>,
    unread: Vec<u8>,
    unsent: Vec<u8>,
    /// Whether the last byte of a message that was read is `ESCAPE`.
    is_escaped: bool,
    pub(super) silence: Silence,
    /// Whether the input has ended, has been silent for too long, or holds something that is no message.
    pub(super) has_ended: bool,
}

impl Connection {
    /// `opening` is sent as it is, before any message.
    pub(super) fn new(input: OwnedFd, output: OwnedFd, opening: &[u8]) -> io::Result<Self> {
        rustix::fs::fcntl_setfl(&input, OFlags::NONBLOCK)?;
        rustix::fs::fcntl_setfl(&output, OFlags::NONBLOCK)?;
        Ok(Self {
            input,
            output: Some(output),
            unread: Vec::new(),
            unsent: opening.to_vec(),
            is_escaped: false,
            silence: Silence::new(None),
            has_ended: false,
        })
    }

    pub(super) fn send(&mut self, kind: Kind, number: u32, body: &[u8]) {
        self.unsent.push(kind as u8);
        for &byte in [number, body.len() as u32].map(u32::to_le_bytes).as_flattened().iter().chain(body) {
            match byte {
                HEARTBEAT | ESCAPE => self.unsent.extend([ESCAPE, !byte]),
                _ => self.unsent.push(byte),
            }
        }
    }

    /// Where heartbeats are to be written.
    pub(super) fn output(&self) -> Option<BorrowedFd<'_>> {
        self.output.as_ref().map(AsFd::as_fd)
    }

    /// When to [`pump`](Self::pump) again, even if nothing is ready.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.silence.next_check().filter(|_| !self.has_ended)
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.unsent.is_empty() || self.output.is_none()
    }

    /// Ends the other side's input.
    pub(super) fn hang_up(&mut self) {
        self.output = None;
    }

    /// Adds what to wait for before the next [`pump`](Self::pump).
    pub(super) fn watch<'a>(&'a self, watched: &mut Vec<PollFd<'a>>) {
        watched.extend((!self.has_ended).then(|| PollFd::new(&self.input, PollFlags::IN)));
        watched.extend(
            self.output
                .iter()
                .filter(|_| !self.is_flushed())
                .map(|output| PollFd::new(output, PollFlags::OUT)),
        );
    }

    /// Writes what can be.
    pub(super) fn flush(&mut self) {
        if let (Some(output), false) = (&self.output, self.is_flushed()) {
            match rustix::io::write(output, &self.unsent) {
                Ok(written) => drop(self.unsent.drain(..written)),
                Err(Errno::AGAIN | Errno::INTR) => {}
                // The input ends too, after whatever the other end said last.
                Err(_) => self.unsent.clear(),
            }
        }
    }

    /// Writes and reads what can be.
    pub(super) fn pump(&mut self) {
        self.flush();
        if !self.has_ended {
            self.unread.reserve(64 << 10);
            let start = self.unread.len();
            let read = rustix::io::read(&self.input, rustix::buffer::spare_capacity(&mut self.unread));
            self.silence.record(read.is_ok());
            self.has_ended = !matches!(read, Ok(1..) | Err(Errno::AGAIN | Errno::INTR))
                || self.silence.exceeded().is_some();
            self.decode_from(start);
        }
    }

    /// Removes the heartbeats and escapes from what has just been read.
    fn decode_from(&mut self, start: usize) {
        let mut end = start;
        for at in start..self.unread.len() {
            match self.unread[at] {
                HEARTBEAT => {}
                ESCAPE => self.is_escaped = true,
                byte => {
                    self.unread[end] = if self.is_escaped && byte <= !ESCAPE { !byte } else { byte };
                    (end, self.is_escaped) = (end + 1, false);
                }
            }
        }
        self.unread.truncate(end);
    }

    /// The agent's version, once its greeting has come. What a login prints before it is dropped.
    pub(super) fn greeting(&mut self) -> Option<String> {
        let Some(start) = self.unread.windows(GREETING.len()).position(|bytes| bytes == GREETING.as_bytes())
        else {
            self.unread.drain(..self.unread.len().saturating_sub(BANNER));
            return None;
        };
        let rest = &self.unread[start + GREETING.len()..];
        let len = rest.iter().position(|&byte| byte == b'\n')?;
        let version = String::from_utf8_lossy(&rest[..len]).into_owned();
        self.unread.drain(..=start + GREETING.len() + len);
        Some(version)
    }

    /// The last of what came that was not understood.
    pub(super) fn banner(&self) -> String {
        String::from_utf8_lossy(&self.unread[..self.unread.len().min(BANNER)]).trim().into()
    }

    /// The next message, if all of it has been read.
    pub(super) fn next(&mut self) -> Option<Message> {
        let (&[kind, a, b, c, d, len @ ..], rest) = self.unread.split_first_chunk::<HEADER>()?;
        let len = u32::from_le_bytes(len) as usize;
        let Some(&kind) = KINDS.get(usize::from(kind)).filter(|_| len <= LONGEST) else {
            self.has_ended = true;
            return None;
        };
        let message =
            Message { kind, number: u32::from_le_bytes([a, b, c, d]), body: rest.get(..len)?.to_vec() };
        self.unread.drain(..HEADER + len);
        Some(message)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write, pipe};

    use super::{Connection, HEARTBEAT, Kind};

    #[test]
    fn heartbeats_between_any_two_bytes_leave_a_message_whole() {
        let ((mut sent, output), (input, mut arriving)) = (pipe().unwrap(), pipe().unwrap());
        let mut connection = Connection::new(input.into(), output.into(), &[]).unwrap();
        let body = Vec::from_iter((0..=255).chain([0xfe, 0, 0xff, 1, 0xfe]));
        connection.send(Kind::Data, u32::MAX - 1, &body);
        connection.pump();
        let mut bytes = [0; 1024];
        let len = sent.read(&mut bytes).unwrap();
        for &byte in &bytes[..len] {
            assert!(connection.next().is_none());
            arriving.write_all(&[byte, HEARTBEAT]).unwrap();
            connection.pump();
        }
        let message = connection.next().unwrap();
        assert_eq!((message.kind, message.number, message.body), (Kind::Data, u32::MAX - 1, body));
    }
}
