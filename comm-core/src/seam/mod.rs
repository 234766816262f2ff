//! What back ends implement: `Bootstrap`, `Link`, and the handshake that admits a peer.

pub(crate) mod bootstrap;
pub(crate) mod census;
pub(crate) mod closing;
pub(crate) mod handshake;
pub(crate) mod link;
pub(crate) mod roster;
