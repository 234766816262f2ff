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

/// Keeps the worker's listeners from forked children. They are those whose port is in its `address`, among
/// what was not open `before`.
pub(super) fn withhold_listeners(before: &HashSet<RawFd>, address: &[u8]) {
    for &descriptor in open().difference(before) {
        // SAFETY: the calls below only ask about it, or fail.
        let socket = unsafe { BorrowedFd::borrow_raw(descriptor) };
        if net::sockopt::socket_acceptconn(socket) == Ok(true)
            && let Ok(own) = net::getsockname(socket).and_then(SocketAddr::try_from)
            && address.array_windows().any(|&port| port == own.port().to_be_bytes())
        {
            comm_core::internal::withhold_socket(socket);
        }
    }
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
