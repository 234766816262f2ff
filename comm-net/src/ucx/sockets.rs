//! Watches over the sockets of UCX's TCP transport as the TCP link does over its own.
//!
//! Left to itself, UCX gives an idle connection up after some seconds of silence, and a busy one after a
//! quarter of an hour.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use comm_core::internal::withhold_socket;
use comm_core::{BackendErrorKind, Error, Result};
use rustix::net::{self, Shutdown, SocketAddrAny, addr::SocketAddrStorage, sockopt};

use super::safe::Worker;
use crate::keepalive::{LOOKS, SilenceDetector, keep_alive, probe_interval_for};

/// The clock is read once in this many polls, and after each sleep.
const POLLS: u32 = 256;
const LOOK_EVERY: Duration = Duration::from_millis(50);

pub(super) struct Sockets {
    /// `UNICOMM_LINK_TIMEOUT`.
    timeout: Option<Duration>,
    /// By inode.
    detectors: BTreeMap<u64, SilenceDetector>,
    looked_at: Instant,
    /// When the detectors next look.
    next_look: Instant,
    polls_left: u32,
}

impl Sockets {
    pub(super) fn new(timeout: Option<Duration>) -> Self {
        Self {
            timeout,
            detectors: BTreeMap::new(),
            looked_at: Instant::now(),
            next_look: Instant::now(),
            polls_left: 0,
        }
    }

    /// Takes in the connections that are new, and forgets those that have gone. Gives each with its inode.
    pub(super) fn adopt<'a>(&mut self, worker: &'a Worker) -> Vec<(BorrowedFd<'a>, u64)> {
        let connections = worker.connections();
        let mut known = std::mem::take(&mut self.detectors);
        for &(socket, inode) in &connections {
            let detector = known.remove(&inode).unwrap_or_else(|| {
                withhold_socket(socket);
                match self.timeout {
                    Some(timeout) => keep_alive(socket, probe_interval_for(timeout)),
                    None => _ = sockopt::set_socket_keepalive(socket, false),
                }
                SilenceDetector::default()
            });
            self.detectors.insert(inode, detector);
        }
        connections
    }

    /// Whether it is time for a [`look`](Self::look).
    #[inline]
    pub(super) fn is_due(&mut self) -> bool {
        let left = self.polls_left.checked_sub(1);
        self.polls_left = left.unwrap_or(POLLS);
        left.is_none() && self.looked_at.elapsed() >= LOOK_EVERY
    }

    pub(super) fn note_sleep(&mut self) {
        self.polls_left = 0;
    }

    /// Gives each address that has been silent, with the timeout. The error is that UCX no longer listens.
    #[cold]
    pub(super) fn look(&mut self, worker: &Worker) -> Result<Vec<(IpAddr, Duration)>> {
        self.looked_at = Instant::now();
        if !worker.is_listening() {
            let detail =
                "UCX has stopped listening for peers, as it does on too many open files; raise `ulimit -n`";
            return Err(Error::backend("UCX", BackendErrorKind::OutOfResources, 0, detail));
        }
        let timeout = self.timeout.filter(|_| self.next_look <= self.looked_at);
        Ok(timeout.map_or(Vec::new(), |timeout| self.cut_silent(worker, timeout)))
    }

    /// Ends the connections on which nothing has come for `timeout`.
    fn cut_silent(&mut self, worker: &Worker, timeout: Duration) -> Vec<(IpAddr, Duration)> {
        // Looks keep to their times, or the lateness of each would add up.
        self.next_look = (self.next_look + timeout / LOOKS).max(Instant::now() + timeout / (2 * LOOKS));
        let mut silent = Vec::new();
        for (socket, inode) in self.adopt(worker) {
            if self.detectors.get_mut(&inode).is_some_and(|detector| detector.is_silent(socket)) {
                silent.extend(far_end(socket).map(|address| (address, timeout)));
                let _ = net::shutdown(socket, Shutdown::Both);
            }
        }
        silent
    }
}

/// Unlike `getpeername`, this option also tells whom a socket is still calling.
fn far_end(socket: BorrowedFd<'_>) -> Option<IpAddr> {
    // It takes only the exact length of an address.
    let read = |len: usize| {
        let (mut storage, mut len) =
            (std::mem::MaybeUninit::<SocketAddrStorage>::zeroed(), len as libc::socklen_t);
        let (level, name) = (libc::SOL_SOCKET, libc::SO_PEERNAME);
        // SAFETY: the storage holds any address, and the kernel fills `len` bytes of it when it succeeds.
        unsafe {
            (libc::getsockopt(socket.as_raw_fd(), level, name, storage.as_mut_ptr().cast(), &mut len) == 0)
                .then(|| SocketAddrAny::new(storage, len))
        }
    };
    let address = read(size_of::<libc::sockaddr_in6>()).or_else(|| read(size_of::<libc::sockaddr_in>()))?;
    Some(SocketAddr::try_from(address).ok()?.ip().to_canonical())
}
