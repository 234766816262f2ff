//! Keeps UCX's descriptors from child programs.
//!
//! UCX opens its sockets without close-on-exec. A child that held one would hide this rank's death from
//! its peers. They are found through the epoll sets that watch them.

use std::collections::HashSet;
use std::fs;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, RawFd};

use rustix::net;

/// Runs `body`, and sets close-on-exec on the descriptors that were opened meanwhile.
pub(super) fn sealing_new<R>(body: impl FnOnce() -> R) -> R {
    let before = open();
    let result = body();
    open().difference(&before).for_each(|&descriptor| seal(descriptor));
    result
}

/// A worker's TCP listener, which UCX closes for good if it ever fails to accept.
pub(super) struct Listener {
    descriptor: RawFd,
    address: SocketAddr,
}

impl Listener {
    /// Those that were not open `before` and whose port is in the worker's `address`. It keeps them from
    /// forked children.
    pub(super) fn find(before: &HashSet<RawFd>, address: &[u8]) -> Vec<Self> {
        let new = |&descriptor: &RawFd| Some(Self { descriptor, address: listens_at(descriptor)? });
        let is_its =
            |new: &Self| address.array_windows().any(|&port| port == new.address.port().to_be_bytes());
        let listeners = Vec::from_iter(open().difference(before).filter_map(new).filter(is_its));
        for listener in &listeners {
            // SAFETY: it was open just now, and the call only asks about it.
            comm_core::internal::withhold_socket(unsafe { BorrowedFd::borrow_raw(listener.descriptor) });
        }
        listeners
    }

    pub(super) fn is_open(&self) -> bool {
        listens_at(self.descriptor) == Some(self.address)
    }
}

fn listens_at(descriptor: RawFd) -> Option<SocketAddr> {
    // SAFETY: the calls only ask about it, or fail.
    let socket = unsafe { BorrowedFd::borrow_raw(descriptor) };
    net::getsockname(socket)
        .ok()
        .filter(|_| net::sockopt::socket_acceptconn(socket) == Ok(true))?
        .try_into()
        .ok()
}

/// Sets close-on-exec on all that the epoll set `root` watches, itself or through other sets, and lists it.
pub(super) fn seal_watched(root: RawFd) -> Vec<RawFd> {
    let watched = |set: RawFd| -> Vec<RawFd> {
        let facts = fs::read_to_string(format!("/proc/self/fdinfo/{set}")).unwrap_or_default();
        facts
            .lines()
            .filter_map(|line| line.strip_prefix("tfd:")?.split_whitespace().next()?.parse().ok())
            .collect()
    };
    // A worker's set watches one set for each interface, and those watch the connections.
    watched(root)
        .into_iter()
        .flat_map(|interface| [vec![interface], watched(interface)])
        .flatten()
        .inspect(|&descriptor| seal(descriptor))
        .collect()
}

pub(super) fn open() -> HashSet<RawFd> {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let listed: Vec<RawFd> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    // The listing has its own descriptor in it, whose number is free again by now.
    // SAFETY: the call only reads a flag, or fails.
    listed.into_iter().filter(|&descriptor| unsafe { libc::fcntl(descriptor, libc::F_GETFD) } >= 0).collect()
}

fn seal(descriptor: RawFd) {
    // SAFETY: the call only sets a flag, or fails.
    unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
}
