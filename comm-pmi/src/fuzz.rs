//! The fuzz targets `rendezvous`, for what ranks say to each other as they meet, and `launchers`, for
//! what launchers and their users say. Neither opens a port.

use std::io::Write;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use crate::{client, local, store, tcp};

/// A socket from which `bytes` and then the end can be read, and its peer, which takes what is written.
pub(crate) fn socket_with(bytes: &[u8]) -> (OwnedFd, UnixStream) {
    let (own, mut peer) = UnixStream::pair().unwrap();
    peer.write_all(bytes).and_then(|()| peer.shutdown(Shutdown::Write)).unwrap();
    (own.into(), peer)
}

#[test]
fn rendezvous() {
    comm_fuzz::run(&[
        tcp::fuzz::handshake(),
        tcp::fuzz::unique_id(),
        store::fuzz::requests(),
        store::fuzz::replies(),
    ]);
}

#[test]
fn launchers() {
    comm_fuzz::run(&[
        client::wire::fuzz::replies(),
        tcp::fuzz::variables(),
        local::fuzz::host_list(),
        local::fuzz::agent_stream(),
        local::fuzz::order(),
    ]);
}
