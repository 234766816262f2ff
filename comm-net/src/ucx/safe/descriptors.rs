//! Keeps UCX's descriptors from child programs.
//!
//! UCX opens its sockets without close-on-exec. A child that held one would hide this rank's death from
//! its peers. They are found through the epoll sets that watch them.

use std::collections::HashSet;
use std::fs;
use std::os::fd::RawFd;

/// Runs `body`, and sets close-on-exec on the descriptors that were opened meanwhile.
pub(super) fn sealing_new<R>(body: impl FnOnce() -> R) -> R {
    let before = open();
    let result = body();
    open().difference(&before).for_each(|&descriptor| seal(descriptor));
    result
}

/// Sets close-on-exec on all that the epoll set `root` watches, itself or through other sets.
pub(super) fn seal_watched(root: RawFd) {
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
        .for_each(seal);
}

fn open() -> HashSet<RawFd> {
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
