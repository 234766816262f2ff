//! Blocking messages between two ranks.

use std::ffi::c_int;

use bytemuck::Pod;
use comm_core::internal::status;
use comm_core::{Error, Result, Status};

use crate::Communicator;
use crate::runtime::Access;

impl Communicator {
    /// Sends `data` to the rank `to`. It may wait for the receive.
    pub fn send<T: Pod>(&self, data: &[T], to: usize, tag: u32) -> Result<()> {
        self.scope(|scope| scope.send(data, to, tag)?.wait())
    }

    /// Receives a message into the start of `into`. `None` matches any source or tag.
    ///
    /// A message that is too long is used up, and gives [`Error::Truncated`]. The communicator stays usable.
    pub fn recv<T: Pod>(
        &self,
        into: &mut [T],
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<Status> {
        let message = self.scope(|scope| scope.recv(into, from, tag)?.wait())?;
        Ok(status(message.source, message.tag, message.data.len()))
    }

    /// A peer and a tag as the library numbers them.
    pub(crate) fn envelope(
        &self,
        mpi: &Access,
        operation: &'static str,
        peer: Option<usize>,
        tag: Option<u32>,
    ) -> Result<(c_int, c_int)> {
        let peer = peer.map_or(Ok(mpi.constants.any_source), |peer| self.checked_rank(operation, peer))?;
        match (tag, self.greatest_tag()) {
            (None, _) => Ok((peer, mpi.constants.any_tag)),
            (Some(tag), greatest) if tag <= greatest => Ok((peer, tag as c_int)),
            (Some(tag), greatest) => Err(Error::invalid(
                operation,
                format!("the tag is {tag}, and this library's end at {greatest}"),
            )),
        }
    }
}
