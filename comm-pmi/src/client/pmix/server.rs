//! The PMIx server's addresses, and the descriptors through which the library reaches it.

use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, RawFd};
use std::{env, fs};

use rustix::io::{FdFlags, fcntl_setfd};

/// One for each version of the protocol, such as `17.0;tcp4://127.0.0.1:35011`. Two launchers on a node
/// may pick one name for their jobs, but not one address.
pub(super) fn addresses() -> Vec<String> {
    let variables =
        env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PMIX_SERVER_URI"));
    let mut addresses: Vec<_> =
        variables.map(|(_, address)| address.to_string_lossy().into_owned()).collect();
    addresses.sort();
    addresses
}

/// The library opens its socket, and the server's map of the hardware, without close-on-exec. A child that
/// held the socket would also keep the server from noticing that this rank has died.
pub(super) fn keep_descriptors_from_children() {
    let addresses = addresses();
    let Ok(entries) = fs::read_dir("/proc/self/fd") else { return };
    for number in entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<RawFd>().ok()) {
        // SAFETY: if another thread has closed it since, the calls below fail and change nothing.
        let descriptor = unsafe { BorrowedFd::borrow_raw(number) };
        let peer = rustix::net::getpeername(descriptor)
            .ok()
            .flatten()
            .and_then(|peer| SocketAddr::try_from(peer).ok());
        let is_server = |peer: SocketAddr| {
            let (host, port) = (peer.ip().to_string(), format!(":{}", peer.port()));
            addresses.iter().any(|address| address.contains(&host) && address.ends_with(&port))
        };
        let is_map =
            fs::read_link(format!("/proc/self/fd/{number}")).is_ok_and(|path| path.ends_with("hwloc.sm"));
        if is_map || peer.is_some_and(is_server) {
            _ = fcntl_setfd(descriptor, FdFlags::CLOEXEC);
        }
    }
}
