//! A TCP socket that never blocks, with the options that the link needs.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use comm_backend::tcp::{Events, Source, Watched};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use crate::keepalive::SilenceDetector;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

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

/// Begins to connect.
pub(super) fn connect(address: SocketAddr) -> io::Result<OwnedFd> {
    let socket = open(address)?;
    match net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => {}
        Err(errno) => return Err(errno.into()),
    }
    // A call to a free port of this node may be given that very port, and then answers itself.
    if SocketAddr::try_from(net::getsockname(&socket)?) == Ok(address) {
        return Err(Errno::CONNREFUSED.into());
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
    detector: SilenceDetector,
}

impl Socket {
    pub(super) fn new(watched: Watched) -> Self {
        Self { watched, detector: SilenceDetector::default() }
    }

    /// Begins to connect. The outcome shows when the socket is read.
    pub(super) fn dial(address: SocketAddr, events: &Events, rank: usize) -> io::Result<Self> {
        Ok(Self::new(events.watch(connect(address)?, Source::Peer(rank))?))
    }

    pub(super) fn far_end(&self) -> Option<SocketAddr> {
        let address = SocketAddr::try_from(net::getpeername(&self.watched).ok()??).ok()?;
        Some(SocketAddr::new(address.ip().to_canonical(), address.port()))
    }

    /// See [`SilenceDetector::is_silent`].
    pub(super) fn is_silent(&mut self) -> bool {
        self.detector.is_silent(&self.watched)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.watched.as_fd()
    }
}

/// The result of a C function that returns a count of bytes.
#[inline]
pub(super) fn counted(result: isize) -> Result<usize, Errno> {
    usize::try_from(result)
        .map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
}
