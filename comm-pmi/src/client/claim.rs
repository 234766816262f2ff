//! Keeps two processes from using one rank's connection to the launcher.
//!
//! A child inherits its parent's variables and would pass for the same rank. The claim is a name among
//! the abstract Unix sockets, which the kernel gives to one process and frees when that one ends.

use std::io::ErrorKind;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use comm_core::{Error, Result};

use crate::hash;

pub(super) struct Claim {
    _name: UnixDatagram,
}

impl Claim {
    /// `connection` is text that differs between any two ranks on this node, of this job or another.
    pub(super) fn take(connection: &str, rank: usize) -> Result<Self> {
        let name = format!("unicomm-rank-{:032x}", hash::wide(connection.as_bytes()));
        match SocketAddr::from_abstract_name(name).and_then(|address| UnixDatagram::bind_addr(&address)) {
            Ok(name) => Ok(Self { _name: name }),
            Err(error) if error.kind() == ErrorKind::AddrInUse => Err(taken(rank)),
            Err(error) => Err(Error::system(format!("claim rank {rank} with a Unix socket"), error)),
        }
    }
}

pub(super) fn taken(rank: usize) -> Error {
    Error::startup(format!(
        "two processes claim rank {rank} of this job; start one program for each rank. If this one has \
         inherited the variables of an outer job, start it with `unicomm run`, or without PMI_* and PMIX_*"
    ))
}
