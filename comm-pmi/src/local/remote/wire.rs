//! The messages between the launcher and an agent, and the two pipes that carry them.
//!
//! The agent begins with a line of [`GREETING`] and its version. From then on a message is a kind byte, a
//! number and a length of 32 bits each, and that many bytes.

use std::io;
use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags};
use rustix::fs::OFlags;
use rustix::io::Errno;

pub(super) const GREETING: &str = "unicomm-agent-1 ";
pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");

const HEADER: usize = 9;

/// More than Linux lets a program have of arguments and environment together.
const LONGEST: usize = 16 << 20;

/// How much of what a login prints is kept, to show if no greeting follows.
const CHATTER: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    /// Either way: bytes for the lane of this number.
    Data,
    /// Either way: the lane has room for as many more bytes as the body's number says.
    Credit,
    /// Either way: the lane's descriptor has closed.
    Close,
    /// To the agent, first: an encoded order.
    Order,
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
    [Data, Credit, Close, Order, Signal, GroupSignal, End, Exited, Refused, Done]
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
pub(super) struct Wire {
    input: OwnedFd,
    output: Option<OwnedFd>,
    unread: Vec<u8>,
    unsent: Vec<u8>,
    /// Whether the input has ended, or holds something that is no message.
    pub(super) has_ended: bool,
}

impl Wire {
    /// `opening` is sent as it is, before any message.
    pub(super) fn new(input: OwnedFd, output: OwnedFd, opening: &[u8]) -> io::Result<Self> {
        rustix::fs::fcntl_setfl(&input, OFlags::NONBLOCK)?;
        rustix::fs::fcntl_setfl(&output, OFlags::NONBLOCK)?;
        Ok(Self {
            input,
            output: Some(output),
            unread: Vec::new(),
            unsent: opening.to_vec(),
            has_ended: false,
        })
    }

    pub(super) fn send(&mut self, kind: Kind, number: u32, body: &[u8]) {
        self.unsent.push(kind as u8);
        self.unsent.extend([number, body.len() as u32].map(u32::to_le_bytes).as_flattened());
        self.unsent.extend(body);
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

    /// Writes and reads what can be.
    pub(super) fn pump(&mut self) {
        if let (Some(output), false) = (&self.output, self.is_flushed()) {
            match rustix::io::write(output, &self.unsent) {
                Ok(written) => drop(self.unsent.drain(..written)),
                Err(Errno::AGAIN | Errno::INTR) => {}
                // The input ends too, after whatever the other end said last.
                Err(_) => self.unsent.clear(),
            }
        }
        if !self.has_ended {
            self.unread.reserve(64 << 10);
            let read = rustix::io::read(&self.input, rustix::buffer::spare_capacity(&mut self.unread));
            self.has_ended = !matches!(read, Ok(1..) | Err(Errno::AGAIN | Errno::INTR));
        }
    }

    /// The agent's version, once its greeting has come. What a login prints before it is dropped.
    pub(super) fn greeting(&mut self) -> Option<String> {
        let Some(start) = self.unread.windows(GREETING.len()).position(|bytes| bytes == GREETING.as_bytes())
        else {
            self.unread.drain(..self.unread.len().saturating_sub(CHATTER));
            return None;
        };
        let rest = &self.unread[start + GREETING.len()..];
        let len = rest.iter().position(|&byte| byte == b'\n')?;
        let version = String::from_utf8_lossy(&rest[..len]).into_owned();
        self.unread.drain(..=start + GREETING.len() + len);
        Some(version)
    }

    /// The last of what came that was not understood.
    pub(super) fn chatter(&self) -> String {
        String::from_utf8_lossy(&self.unread[..self.unread.len().min(CHATTER)]).trim().into()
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
