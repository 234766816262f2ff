//! Opens the connection to a peer.
//!
//! Each end connects, says hello, waits for the other's hello, and only then lets UCX exchange the ends' ids.
//! So that exchange meets a connection that stands both ways and is empty, and need not queue. UCX 1.13
//! aborts if an endpoint fails while it is. Both ends also get an endpoint, without which UCX reports no failure.

use comm_core::internal::Loss;

use super::{Local, Peer, Stage};
use crate::ucx::codec::Label;
use crate::ucx::safe::{Endpoint, Payload, Purpose};

#[derive(Default)]
pub(super) struct Handshake {
    has_said: bool,
    pub(super) has_heard: bool,
    has_greeted: bool,
    pub(super) is_pinged: bool,
}

impl Peer {
    /// Whether the peer's side of the exchange may still be on its way.
    pub(in crate::ucx) fn is_shaking_hands(&self) -> bool {
        self.endpoint.is_some() && self.handshake.has_said && !self.outgoing.is_connected
    }

    pub(super) fn connect(&mut self, local: &Local) {
        if self.endpoint.is_some() {
            return;
        }
        let address = match local.addresses.as_ref().expect("the link has started")(self.rank) {
            Ok(address) => address,
            Err(error) => {
                return self
                    .drain(Loss::Unreachable(format!("its endpoint address is not to be had: {error}")));
            }
        };
        self.devices = address.devices;
        // SAFETY: the address came under the peer's seal.
        match unsafe { Endpoint::new(&local.worker, self.rank, &address.worker) } {
            Ok(endpoint) => {
                self.endpoint = Some(endpoint);
                self.flush(local, Purpose::Connect);
            }
            Err(failure) => self.on_failure(&failure),
        }
    }

    pub(super) fn say_hello(&mut self, local: &Local) {
        local.adopt_sockets();
        let Some(endpoint) = &self.endpoint else { return };
        let (header, words) = local.codec.header(self.rank, 0, &Label::Hello);
        // SAFETY: no memory is lent.
        let has_ended = unsafe { endpoint.send(Purpose::Hello, &header, words, Payload::Owned(Vec::new())) };
        self.handshake.has_said = true;
        self.track(local, Purpose::Hello, has_ended);
    }

    /// Says hello again and waits for UCX to confirm that. Before there is a connection, getting one is the answer.
    pub(in crate::ucx) fn ping(&mut self, local: &Local) {
        match self.stage {
            Stage::Open if self.outgoing.is_connected => {
                self.say_hello(local);
                self.handshake.is_pinged = true;
                self.flush(local, Purpose::Ping);
            }
            Stage::Open => self.connect(local),
            _ => {}
        }
    }

    pub(in crate::ucx) fn has_answered(&self) -> bool {
        self.outgoing.is_connected && !self.handshake.is_pinged
    }

    /// Does it once, when both have said hello.
    pub(super) fn greet(&mut self, local: &Local) {
        if let (Handshake { has_said: true, has_heard: true, has_greeted: false, .. }, Some(endpoint)) =
            (&self.handshake, &self.endpoint)
        {
            let has_ended = endpoint.greet();
            local.adopt_sockets();
            self.handshake.has_greeted = true;
            self.track(local, Purpose::Greet, has_ended);
        }
    }
}
