//! A TCP socket that never blocks, with the options that the link needs.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use super::events::{Events, Source, Watched};

pub(super) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A socket is looked at this often in each `UNICOMM_LINK_TIMEOUT`.
pub(super) const LOOKS: u32 = 5;

/// Opens a socket for `address`'s family. Sockets that it accepts inherit its options.
pub(super) fn open(address: SocketAddr) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket_with(family, SocketType::STREAM, FLAGS, None)?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    // BBR paces each burst at the rate that it last saw, which more than doubles the time of a long
    // message. Any other choice is the site's, and stays. Reno is the one that every user may take.
    if sockopt::tcp_congestion(&socket).is_ok_and(|name| name.starts_with("bbr")) {
        let _ = sockopt::set_tcp_congestion(&socket, "cubic")
            .or_else(|_| sockopt::set_tcp_congestion(&socket, "reno"));
    }
    Ok(socket)
}

/// What went wrong, with the remedy where there is one.
pub(super) fn explain(error: &io::Error) -> String {
    match Errno::from_io_error(error) {
        Some(Errno::MFILE) => format!("{error}; each peer takes a descriptor, so raise `ulimit -n`"),
        _ => error.to_string(),
    }
}

pub(super) struct Socket {
    pub(super) watched: Watched,
    /// The segments that had arrived at the last look.
    segments: u32,
    /// The looks in a row that found no new one.
    quiet_looks: u32,
}

impl Socket {
    pub(super) fn new(watched: Watched) -> Self {
        Self { watched, segments: u32::MAX, quiet_looks: 0 }
    }

    /// Begins to connect. The outcome shows when the socket is read.
    pub(super) fn dial(address: SocketAddr, events: &Events, rank: usize) -> io::Result<Self> {
        let socket = open(address)?;
        match net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        // A call to a free port of this node may be given that very port, and then answers itself.
        if SocketAddr::try_from(net::getsockname(&socket)?) == Ok(address) {
            return Err(Errno::CONNREFUSED.into());
        }
        Ok(Self::new(events.watch(socket, Source::Peer(rank))?))
    }

    pub(super) fn far_end(&self) -> Option<SocketAddr> {
        let address = SocketAddr::try_from(net::getpeername(&self.watched).ok()??).ok()?;
        Some(SocketAddr::new(address.ip().to_canonical(), address.port()))
    }

    /// Makes the kernel send something every `beat` seconds, even while this process is stopped.
    pub(super) fn keep_alive(&self, beat: u16) {
        let (socket, beat) = (&self.watched, Duration::from_secs(beat.into()));
        // A kernel without these options cannot count segments either, so `is_silent` is never misled.
        let _ = sockopt::set_tcp_keepidle(socket, beat)
            .and_then(|()| sockopt::set_tcp_keepintvl(socket, beat))
            .and_then(|()| sockopt::set_socket_keepalive(socket, true));
    }

    /// Takes a look, and says whether nothing at all has arrived for a whole timeout.
    ///
    /// `TCP_USER_TIMEOUT` would also end a connection whose peer is stopped with its window full, and
    /// keepalive alone does nothing while data is waiting. But a peer that is only stopped has a kernel
    /// that sends data, acknowledgements or probes of its own.
    pub(super) fn is_silent(&mut self) -> bool {
        let segments = self.segments_in();
        let is_uncounted = segments == 0 && self.far_end().is_some();
        self.quiet_looks = if segments == self.segments && !is_uncounted { self.quiet_looks + 1 } else { 0 };
        self.segments = segments;
        self.quiet_looks >= LOOKS - 1
    }

    /// `tcpi_segs_in`, which is the 36th word of `struct tcp_info`. Zero if the kernel lacks it.
    fn segments_in(&self) -> u32 {
        let mut info = [0u32; 36];
        let (socket, mut len) = (self.watched.as_fd().as_raw_fd(), size_of_val(&info) as libc::socklen_t);
        // SAFETY: the kernel writes at most `len` bytes.
        unsafe {
            libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len)
        };
        info[35]
    }

    /// The bytes that the peer's kernel has not acknowledged. The end of the stream counts as one.
    pub(super) fn unacknowledged(&self) -> usize {
        let mut bytes: libc::c_int = 0;
        // SAFETY: this request writes one `int`.
        unsafe { libc::ioctl(self.watched.as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut bytes) };
        bytes as usize
    }

    pub(super) fn discard_unread(&self) {
        // SAFETY: with `MSG_TRUNC`, TCP drops the bytes and writes nowhere.
        unsafe {
            libc::recv(self.watched.as_fd().as_raw_fd(), std::ptr::null_mut(), 1 << 30, libc::MSG_TRUNC)
        };
    }

    /// Sends a message of the handshake, which always fits in the buffer of a new socket.
    pub(super) fn say(&self, message: &[u8]) -> io::Result<()> {
        let sent = rustix::io::retry_on_intr(|| net::send(&self.watched, message, SendFlags::NOSIGNAL))?;
        if sent == message.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
    }
}

/// A message of the handshake, as far as it has come.
pub(super) struct Partial<const N: usize> {
    bytes: [u8; N],
    filled: usize,
}

impl<const N: usize> Partial<N> {
    pub(super) fn new() -> Self {
        Self { bytes: [0; N], filled: 0 }
    }

    /// Reads no further than the message's end, and gives the message once it is whole.
    pub(super) fn read(&mut self, socket: &Socket) -> io::Result<Option<[u8; N]>> {
        match net::recv(&socket.watched, &mut self.bytes[self.filled..], RecvFlags::empty()) {
            Ok((0, _)) => return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it hung up")),
            Ok((count, _)) => self.filled += count,
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        Ok((self.filled == N).then_some(self.bytes))
    }
}

/// The result of a C function that returns a count of bytes.
#[inline]
pub(super) fn counted(result: isize) -> Result<usize, Errno> {
    usize::try_from(result)
        .map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
}
