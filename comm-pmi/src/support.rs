//! Small services of the operating system that the local launcher and TCP rendezvous share.

use std::io;
use std::time::Instant;

pub(crate) use comm_backend::reserve_descriptors;
pub(crate) use comm_core::internal::{random, spawn, without_signals};
use rustix::event::{PollFd, Timespec};
use rustix::io::Errno;

/// Waits until a descriptor is ready, and says whether one was before the deadline.
pub(crate) fn poll_until(watched: &mut [PollFd<'_>], deadline: Option<Instant>) -> io::Result<bool> {
    loop {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        match rustix::event::poll(watched, left.and_then(|left| Timespec::try_from(left).ok()).as_ref()) {
            Err(Errno::INTR) => {}
            ready => return Ok(ready? > 0),
        }
    }
}

/// The earlier of two deadlines, where `None` is never.
pub(crate) fn earliest(first: Option<Instant>, second: Option<Instant>) -> Option<Instant> {
    first.into_iter().chain(second).min()
}

/// The status with which a process exits for `abort(status)`. A failure never wraps round to success.
pub(crate) fn exit_status(status: i32) -> u8 {
    if status != 0 && status as u8 == 0 { 1 } else { status as u8 }
}
