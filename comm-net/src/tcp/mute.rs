//! Tells a peer that is stopped from a stranger that accepts a call and stays mute.
//!
//! Neither process says anything, so the answer must come from the kernel. Each rank listens at a second port, and
//! holds a third at which it does not listen. A stopped rank's kernel accepts calls to the second and refuses
//! those to the third. Another program's node refuses the second, and a proxy that takes every call accepts the third.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use rustix::net;

use super::socket;
use crate::keepalive::LOOKS;

/// A rank's two other ports at one of its addresses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Ports {
    pub(super) open: u16,
    pub(super) closed: u16,
}

/// The test of one call that has been accepted and not answered.
pub(super) struct MuteCheck {
    open: SocketAddr,
    closed: SocketAddr,
    looks: u32,
    /// The calls to both since the last look.
    probes: [Option<OwnedFd>; 2],
}

pub(super) enum Listener {
    Unknown,
    /// The peer's kernel answers as it should, and the peer listens at this address too.
    Peer(SocketAddr),
    Stranger,
}

impl MuteCheck {
    pub(super) fn new(address: SocketAddr, ports: Ports) -> Self {
        let (mut open, mut closed) = (address, address);
        open.set_port(ports.open);
        closed.set_port(ports.closed);
        Self { open, closed, looks: 0, probes: [None, None] }
    }

    /// Call it [`LOOKS`] times in each timeout. The calls are repeated, so that a short outage proves nothing.
    pub(super) fn look(&mut self) -> Listener {
        self.looks += 1;
        let is_accepted = |probe: OwnedFd| net::getpeername(probe).is_ok();
        match std::mem::take(&mut self.probes).map(|probe| probe.is_some_and(is_accepted)) {
            [true, false] => return Listener::Peer(self.open),
            _ if self.looks >= LOOKS => return Listener::Stranger,
            // At the first look the call may be only a moment old.
            _ if self.looks == 1 => {}
            _ => self.probes = [self.open, self.closed].map(|address| socket::connect(address).ok()),
        }
        Listener::Unknown
    }
}
