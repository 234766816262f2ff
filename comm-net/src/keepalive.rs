//! What the kernel knows about the far end of a TCP socket, be it the TCP link's or one of UCX.

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use rustix::net::sockopt;

/// A socket is looked at this often in each `UNICOMM_LINK_TIMEOUT`.
pub(crate) const LOOKS: u32 = 5;

/// The seconds between keepalive probes, within what the kernel accepts.
pub(crate) fn probe_interval_for(timeout: Duration) -> u16 {
    (timeout / LOOKS).as_secs().clamp(1, i16::MAX as u64) as u16
}

/// Makes the kernel send something every `probe_interval` seconds, even while this process is stopped.
pub(crate) fn keep_alive(socket: impl AsFd, probe_interval: u16) {
    let (socket, probe_interval) = (socket.as_fd(), Duration::from_secs(probe_interval.into()));
    // A kernel without these options cannot count segments either, so a `SilenceDetector` is never misled.
    let _ = sockopt::set_tcp_keepidle(socket, probe_interval)
        .and_then(|()| sockopt::set_tcp_keepintvl(socket, probe_interval))
        .and_then(|()| sockopt::set_tcp_keepcnt(socket, 2 * LOOKS))
        .and_then(|()| sockopt::set_socket_keepalive(socket, true));
}

/// Where fields of `struct tcp_info` lie, in words of 32 bits. A kernel that lacks one leaves it zero.
const STATE: usize = 0;
const SEGMENTS_IN: usize = 35;

const ESTABLISHED: u8 = 1;
const SYN_SENT: u8 = 2;

fn tcp_info(socket: impl AsFd) -> [u32; 36] {
    let (socket, mut info) = (socket.as_fd().as_raw_fd(), [0; 36]);
    let mut len = size_of_val(&info) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes.
    unsafe { libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len) };
    info
}

/// Tells a silent network from a stopped peer.
///
/// `TCP_USER_TIMEOUT` would also end a connection whose peer is stopped with its window full, and keepalive
/// alone does nothing while data is waiting. But a peer that is only stopped has a kernel that sends data,
/// acknowledgements or probes of its own.
#[derive(Default)]
pub(crate) struct SilenceDetector {
    /// The segments that had arrived at the last look.
    segments: Option<u32>,
    /// The looks in a row that found no new one.
    quiet_looks: u32,
}

impl SilenceDetector {
    /// Takes a look, and says whether nothing at all has arrived for a whole timeout.
    pub(crate) fn is_silent(&mut self, socket: impl AsFd) -> bool {
        let (info, socket) = (tcp_info(&socket), socket.as_fd().as_raw_fd());
        let is_due = match (info[STATE].to_ne_bytes()[0], info[SEGMENTS_IN]) {
            (ESTABLISHED, 0) => false,
            (state, _) => matches!(state, ESTABLISHED | SYN_SENT) || unacknowledged_on(socket) > 0,
        };
        let is_quiet = self.segments.replace(info[SEGMENTS_IN]) == Some(info[SEGMENTS_IN]) && is_due;
        self.quiet_looks = if is_quiet { self.quiet_looks + 1 } else { 0 };
        self.quiet_looks >= LOOKS - 1
    }
}

/// The bytes that the peer's kernel has not acknowledged. The end of the stream counts as one.
pub(crate) fn unacknowledged(socket: impl AsFd) -> usize {
    unacknowledged_on(socket.as_fd().as_raw_fd())
}

fn unacknowledged_on(socket: libc::c_int) -> usize {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one `int`.
    unsafe { libc::ioctl(socket, libc::TIOCOUTQ, &mut bytes) };
    bytes as usize
}

pub(crate) fn discard_unread(socket: impl AsFd) {
    let flags = libc::MSG_TRUNC | libc::MSG_DONTWAIT;
    // SAFETY: with `MSG_TRUNC`, TCP drops the bytes and writes nowhere.
    unsafe { libc::recv(socket.as_fd().as_raw_fd(), std::ptr::null_mut(), 1 << 30, flags) };
}
