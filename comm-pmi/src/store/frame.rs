//! The store's messages, and the frames that carry them over a stream.
//!
//! A frame is a kind byte, a 32-bit little-endian length, and at most [`LONGEST_PAYLOAD`] bytes. A longer
//! message is sent as `PART` frames and a last frame of its own kind, so memory is spent only on bytes
//! that have arrived, whatever a length claims.

use std::io;
use std::os::fd::AsFd;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

const HEADER: usize = 5;
const LONGEST_PAYLOAD: usize = 64 << 10;

const PART: u8 = 1;
const FENCE: u8 = 2;
const ASK_WHO_IS_MISSING: u8 = 3;
const GIVE_UP: u8 = 4;
const BLAME: u8 = 5;
const ABORT: u8 = 6;
const RELEASE: u8 = 7;
const MISSING: u8 = 8;
const LOST: u8 = 9;
const TIMED_OUT: u8 = 10;
const REFUSED: u8 = 11;
const GO_ON_WITHOUT: u8 = 12;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Message {
    /// From a rank: it has arrived, with this batch of puts.
    Fence(Vec<u8>),
    /// From a rank whose fence is taking long.
    AskWhoIsMissing,
    /// From a rank whose deadline has passed.
    GiveUp,
    /// From a rank that fails because it lost this one.
    Blame(usize),
    /// From a rank whose program handles lost ranks: first with none, and then with those that it has given up.
    GoOnWithout(Vec<usize>),
    /// From a rank, and passed on to every rank of a job that has no launcher to end it.
    Abort { status: i32, reason: String },
    /// To every rank: all have arrived, and this is what they put.
    Release(Vec<u8>),
    /// To the first rank that asks in a fence.
    Missing(Vec<usize>),
    /// To every rank: neither this fence nor any later one will complete.
    Failed(Failure),
}

/// Why the fences of a job fail.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Failure {
    /// This rank has gone.
    Lost(usize),
    /// A rank gave up waiting for these.
    TimedOut(Vec<usize>),
    /// The ranks do not make up a job, for this reason.
    Refused(String),
}

impl Message {
    pub(super) fn encode(&self) -> Vec<u8> {
        let ranks = |ranks: &[usize]| ranks.iter().flat_map(|&rank| (rank as u32).to_le_bytes()).collect();
        let (kind, body): (u8, &Vec<u8>) = match self {
            Self::Fence(batch) => (FENCE, batch),
            Self::AskWhoIsMissing => (ASK_WHO_IS_MISSING, &Vec::new()),
            Self::GiveUp => (GIVE_UP, &Vec::new()),
            Self::Blame(rank) => (BLAME, &ranks(&[*rank])),
            Self::GoOnWithout(lost) => (GO_ON_WITHOUT, &ranks(lost)),
            Self::Abort { status, reason } => (ABORT, &[&status.to_le_bytes(), reason.as_bytes()].concat()),
            Self::Release(collected) => (RELEASE, collected),
            Self::Missing(missing) => (MISSING, &ranks(missing)),
            Self::Failed(Failure::Lost(rank)) => (LOST, &ranks(&[*rank])),
            Self::Failed(Failure::TimedOut(missing)) => (TIMED_OUT, &ranks(missing)),
            Self::Failed(Failure::Refused(reason)) => (REFUSED, &reason.as_bytes().to_vec()),
        };
        let (parts, last) = body.split_at(body.len() / LONGEST_PAYLOAD * LONGEST_PAYLOAD);
        let mut out = Vec::with_capacity(body.len() + HEADER * (1 + parts.len() / LONGEST_PAYLOAD));
        for (kind, payload) in parts.chunks(LONGEST_PAYLOAD).map(|part| (PART, part)).chain([(kind, last)]) {
            out.push(kind);
            out.extend((payload.len() as u32).to_le_bytes());
            out.extend(payload);
        }
        out
    }

    /// `size` bounds every rank that the message names.
    fn decode(kind: u8, body: Vec<u8>, size: usize) -> Option<Self> {
        let rank =
            |bytes: &[u8]| Some(u32::from_le_bytes(bytes.try_into().ok()?) as usize).filter(|&r| r < size);
        let ranks = |bytes: &[u8]| bytes.chunks(4).map(rank).collect::<Option<Vec<_>>>();
        Some(match kind {
            FENCE => Self::Fence(body),
            ASK_WHO_IS_MISSING if body.is_empty() => Self::AskWhoIsMissing,
            GIVE_UP if body.is_empty() => Self::GiveUp,
            BLAME => Self::Blame(rank(&body)?),
            GO_ON_WITHOUT => Self::GoOnWithout(ranks(&body)?),
            ABORT => {
                let (status, reason) = body.split_first_chunk()?;
                let reason = String::from_utf8_lossy(reason).into_owned();
                Self::Abort { status: i32::from_le_bytes(*status), reason }
            }
            RELEASE => Self::Release(body),
            MISSING => Self::Missing(ranks(&body)?),
            LOST => Self::Failed(Failure::Lost(rank(&body)?)),
            TIMED_OUT => Self::Failed(Failure::TimedOut(ranks(&body)?)),
            REFUSED => Self::Failed(Failure::Refused(String::from_utf8(body).ok()?)),
            _ => return None,
        })
    }
}

/// Why no more messages will come.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Broken {
    Closed,
    Malformed(String),
}

/// Gathers the messages of one stream.
pub(super) struct Reader {
    size: usize,
    /// Bytes that do not make a whole frame yet.
    unread: Vec<u8>,
    /// The parts so far of the next message.
    body: Vec<u8>,
}

impl Reader {
    pub(super) fn new(size: usize) -> Self {
        Self { size, unread: Vec::new(), body: Vec::new() }
    }

    /// The next message, if all of it has arrived. It never waits.
    pub(super) fn next(&mut self, socket: impl AsFd) -> Result<Option<Message>, Broken> {
        loop {
            if let Some(message) = self.take_message()? {
                return Ok(Some(message));
            }
            self.unread.reserve(if self.body.is_empty() { 4096 } else { LONGEST_PAYLOAD });
            let room = rustix::buffer::spare_capacity(&mut self.unread);
            match rustix::net::recv(&socket, room, RecvFlags::DONTWAIT) {
                Ok((1.., _)) | Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return Ok(None),
                _ => return Err(Broken::Closed),
            }
        }
    }

    fn take_message(&mut self) -> Result<Option<Message>, Broken> {
        while let Some((&[kind, a, b, c, d], rest)) = self.unread.split_first_chunk::<HEADER>() {
            let len = u32::from_le_bytes([a, b, c, d]) as usize;
            if !(PART..=GO_ON_WITHOUT).contains(&kind) {
                return Err(Broken::Malformed(format!("a frame of the unknown kind {kind}")));
            }
            if len > LONGEST_PAYLOAD {
                let what = format!("a frame of {len} bytes, above the limit of {LONGEST_PAYLOAD}");
                return Err(Broken::Malformed(what));
            }
            let Some(payload) = rest.get(..len) else { break };
            self.body.extend(payload);
            self.unread.drain(..HEADER + len);
            if kind != PART {
                let malformed = || Broken::Malformed(format!("a malformed message of kind {kind}"));
                return Message::decode(kind, std::mem::take(&mut self.body), self.size)
                    .map(Some)
                    .ok_or_else(malformed);
            }
        }
        Ok(None)
    }
}

/// Sends what the socket has room for, without waiting and without raising SIGPIPE.
pub(super) fn send_some(socket: impl AsFd, bytes: &[u8]) -> io::Result<usize> {
    match rustix::net::send(socket, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        sent => Ok(sent?),
    }
}
