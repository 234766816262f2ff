//! The frames for one peer, on their way into the kernel.

use std::collections::VecDeque;
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::NonNull;

use comm_core::internal::{Copier, Sink};
use rustix::io::Errno;
use rustix::net::{self, SendFlags};

use super::frame::{HEADER, Header};
use super::socket::Socket;

/// Up to here, copying a body behind its header costs less than the kernel takes to read a list of parts.
const JOINED: usize = 2048;

/// The most frames in one system call.
const BATCH: usize = 32;

struct Frame {
    header: Header,
    body: NonNull<[u8]>,
    /// Counts from the start of the header.
    sent: usize,
    token: u64,
    /// What `body` points into after a recall.
    copy: Option<Vec<u8>>,
}

impl Frame {
    /// What is left of the header and of the body.
    fn parts(&self) -> [libc::iovec; 2] {
        let (of_header, of_body) = (self.sent.min(HEADER), self.sent.saturating_sub(HEADER));
        let part = |start: *const u8, len: usize, sent: usize| libc::iovec {
            iov_base: start.wrapping_add(sent).cast_mut().cast(),
            iov_len: len - sent,
        };
        [
            part(self.header.as_ptr(), HEADER, of_header),
            part(self.body.as_ptr().cast(), self.body.len(), of_body),
        ]
    }

    fn left(&self) -> usize {
        HEADER + self.body.len() - self.sent
    }
}

#[derive(Default)]
pub(super) struct Outbox {
    frames: VecDeque<Frame>,
}

// SAFETY: the bodies are lent to the link, not to a thread.
unsafe impl Send for Outbox {}

impl Outbox {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    pub(super) fn bytes_left(&self) -> usize {
        self.frames.iter().map(Frame::left).sum()
    }

    /// Queues a frame of which `sent` bytes have left.
    ///
    /// # Safety
    /// `body` stays readable until the frame is reported or recalled, or the outbox is dropped.
    pub(super) unsafe fn push(&mut self, header: Header, body: NonNull<[u8]>, sent: usize, token: u64) {
        self.frames.push_back(Frame { header, body, sent, token, copy: None });
    }

    /// Writes what the socket takes in one call, and says whether it took anything.
    pub(super) fn flush(&mut self, socket: &Socket, sink: &mut dyn Sink) -> Result<bool, Errno> {
        let mut parts = [[libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 }; 2]; BATCH];
        let count = parts.iter_mut().zip(&self.frames).map(|(parts, frame)| *parts = frame.parts()).count();
        // SAFETY: the headers are this outbox's, and the bodies are readable by the promise of `push`.
        let taken = unsafe { write_parts(socket, parts[..count].as_flattened()) }?;
        let mut left = taken;
        while let Some(frame) = self.frames.pop_front_if(|frame| frame.left() <= left) {
            left -= frame.left();
            sink.done(frame.token);
        }
        if let Some(frame) = self.frames.front_mut() {
            frame.sent += left;
        }
        Ok(taken > 0)
    }

    /// Goes on from a copy of what is left of the body of `token`. Says whether there was memory for it.
    pub(super) fn recall(&mut self, token: u64, copier: &Copier) -> bool {
        let first = self.frames.partition_point(|frame| frame.token < token);
        if let Some(frame) =
            self.frames.get_mut(first).filter(|frame| frame.token == token && frame.copy.is_none())
        {
            let ([_, rest], mut copy) = (frame.parts(), Vec::<u8>::new());
            if copy.try_reserve_exact(rest.iov_len).is_err() {
                return false;
            }
            // SAFETY: the body is still lent, and the copy has room for what is left of it.
            unsafe {
                copier.copy(copy.as_mut_ptr(), rest.iov_base.cast(), rest.iov_len);
                copy.set_len(rest.iov_len);
            }
            (frame.body, frame.sent) = (NonNull::from(&copy[..]), frame.sent.min(HEADER));
            frame.copy = Some(copy);
        }
        true
    }
}

/// Writes what the socket takes of one frame, in one call, and says how many bytes that was.
///
/// # Safety
/// `body` is readable.
#[inline]
pub(super) unsafe fn write_frame(
    socket: &Socket,
    header: &Header,
    body: NonNull<[u8]>,
    copier: &Copier,
) -> Result<usize, Errno> {
    if body.len() > JOINED {
        let frame = Frame { header: *header, body, sent: 0, token: 0, copy: None };
        // SAFETY: the caller's promise.
        return unsafe { write_parts(socket, &frame.parts()) };
    }
    let mut joined = MaybeUninit::<[u8; HEADER + JOINED]>::uninit();
    let start = joined.as_mut_ptr().cast::<u8>();
    // SAFETY: the header and the body fit, and the slice is what they have filled.
    let whole = unsafe {
        start.cast::<Header>().write(*header);
        copier.copy(start.add(HEADER), body.as_ptr().cast(), body.len());
        std::slice::from_raw_parts(start, HEADER + body.len())
    };
    zero_if_full(net::send(&socket.watched, whole, SendFlags::NOSIGNAL))
}

/// # Safety
/// Every part is readable.
unsafe fn write_parts(socket: &Socket, parts: &[libc::iovec]) -> Result<usize, Errno> {
    // SAFETY: zeros are a message with no address and no parts. The kernel only reads the parts.
    let written = unsafe {
        let mut message: libc::msghdr = mem::zeroed();
        (message.msg_iov, message.msg_iovlen) = (parts.as_ptr().cast_mut(), parts.len() as _);
        libc::sendmsg(socket.watched.as_fd().as_raw_fd(), &message, libc::MSG_NOSIGNAL)
    };
    zero_if_full(super::socket::counted(written))
}

#[inline]
fn zero_if_full(written: Result<usize, Errno>) -> Result<usize, Errno> {
    if let Err(Errno::AGAIN | Errno::INTR) = written { Ok(0) } else { written }
}
