//! Cuts the bytes from one peer into frames, and puts each body where the core wants it.

use std::os::fd::{AsFd, AsRawFd};
use std::ptr::NonNull;

use comm_core::internal::{Copier, Sink};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags};

use super::frame::{self, HEADER, Header};
use super::socket::{Socket, counted};

/// What is read before it is known where it goes. Copying this much costs about as much as another call.
const STAGE: usize = 16 << 10;

/// The most reads for one peer in one poll.
const MOST_READS: usize = 8;

/// Where bytes wait between a read and their place. It is empty between reads, so all peers share it.
pub(super) struct Stage {
    bytes: Box<[u8]>,
    pub(super) copier: Copier,
}

impl Stage {
    pub(super) fn new() -> Self {
        Self { bytes: vec![0; STAGE].into(), copier: Copier::cached() }
    }
}

/// Why nothing more can be read.
pub(super) enum End {
    Closed,
    Failed(Errno),
    BadFrame(String),
}

pub(super) struct Inbox {
    /// The start of a header that a read has cut in two.
    header: Header,
    header_filled: usize,
    /// What is still to come of the body that was placed last.
    body_left: usize,
    /// Where its next byte goes, or `None` to throw it away.
    place: Option<NonNull<u8>>,
}

// SAFETY: the place is lent to the link, not to a thread.
unsafe impl Send for Inbox {}

impl Inbox {
    pub(super) fn new() -> Self {
        Self { header: [0; HEADER], header_filled: 0, body_left: 0, place: None }
    }

    pub(super) fn divert(&mut self) {
        self.place = None;
    }

    /// Reads what has come from the rank `from`, and says whether that was anything.
    #[inline]
    pub(super) fn read(
        &mut self,
        socket: &Socket,
        from: usize,
        stage: &mut Stage,
        sink: &mut dyn Sink,
    ) -> Result<bool, End> {
        for reads in 0..MOST_READS {
            let direct = if self.place.is_some() { self.body_left } else { 0 };
            let count = match self.receive(socket, direct, &mut stage.bytes) {
                Ok(0) => return Err(End::Closed),
                Ok(count) => count,
                Err(Errno::AGAIN | Errno::INTR) => return Ok(reads > 0),
                Err(errno) => return Err(End::Failed(errno)),
            };
            if direct > 0 {
                self.advance(count.min(direct), from, sink);
            }
            self.unpack(&stage.bytes[..count.saturating_sub(direct)], from, &stage.copier, sink)?;
            if count < direct + STAGE {
                break;
            }
        }
        Ok(true)
    }

    /// Reads `direct` bytes straight into place, and what follows them into `stage`.
    #[inline]
    fn receive(&mut self, socket: &Socket, direct: usize, stage: &mut [u8]) -> Result<usize, Errno> {
        let (Some(place), 1..) = (self.place, direct) else {
            return Ok(net::recv(&socket.watched, stage, RecvFlags::empty())?.0);
        };
        let parts = [
            libc::iovec { iov_base: place.as_ptr().cast(), iov_len: direct },
            libc::iovec { iov_base: stage.as_mut_ptr().cast(), iov_len: stage.len() },
        ];
        // SAFETY: the sink has lent the rest of the body, which is `direct` bytes.
        counted(unsafe { libc::readv(socket.watched.as_fd().as_raw_fd(), parts.as_ptr(), 2) })
    }

    #[inline]
    fn unpack(
        &mut self,
        mut bytes: &[u8],
        from: usize,
        copier: &Copier,
        sink: &mut dyn Sink,
    ) -> Result<(), End> {
        while !bytes.is_empty() {
            if self.body_left == 0 {
                let Some(header) = self.take_header(&mut bytes) else { break };
                let (head, len) = frame::decode(&header).map_err(End::BadFrame)?;
                let refused = || End::BadFrame(format!("it sent a frame of {len} bytes that was refused"));
                (self.place, self.body_left) = (Some(sink.place(from, &head, len).ok_or_else(refused)?), len);
            }
            let count = bytes.len().min(self.body_left);
            if let Some(place) = self.place {
                // SAFETY: the sink has lent the rest of the body, which is at least `count` bytes.
                unsafe { copier.copy(place.as_ptr(), bytes.as_ptr(), count) };
            }
            bytes = &bytes[count..];
            self.advance(count, from, sink);
        }
        Ok(())
    }

    #[inline]
    fn take_header(&mut self, bytes: &mut &[u8]) -> Option<Header> {
        if let (0, Some((&header, rest))) = (self.header_filled, bytes.split_first_chunk()) {
            *bytes = rest;
            return Some(header);
        }
        let part = bytes.split_off(..bytes.len().min(HEADER - self.header_filled))?;
        self.header[self.header_filled..][..part.len()].copy_from_slice(part);
        self.header_filled = (self.header_filled + part.len()) % HEADER;
        (self.header_filled == 0).then_some(self.header)
    }

    /// Notes that `count` more bytes of the body have come.
    #[inline]
    fn advance(&mut self, count: usize, from: usize, sink: &mut dyn Sink) {
        self.body_left -= count;
        // SAFETY: this stays within the lent body, or just past its end.
        self.place = self.place.map(|place| unsafe { place.add(count) });
        if self.body_left == 0 {
            self.place = None;
            sink.landed(from);
        }
    }
}
