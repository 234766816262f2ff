//! Sending and receiving `Bytes`, as ordinary messages.

use comm_bytes::Bytes;

use super::{REMOTE_PIECE, allocate, as_allocation};
use crate::Result;
use crate::api::messages::Status;
use crate::api::team::Team;
use crate::base::label::Lane;
use crate::base::statistics::Operation;
use crate::p2p::EAGER;

/// What a sender holds of a file at a time: enough to hide the system call, and still in its cache.
const PIECE: usize = 128 << 10;

impl Team {
    /// [`send`](Self::send) for `Bytes`. It is one ordinary message, which any kind of receive can take.
    ///
    /// A window that is not loaded is read a piece at a time, while the receiver takes in the piece
    /// before, and stays unloaded. If a read fails, this call and the receive both give
    /// [`Error::Bytes`](crate::Error::Bytes), and the team is still usable.
    #[track_caller]
    pub fn send_bytes(&self, data: &Bytes, to: usize, tag: u32) -> Result<()> {
        let _call = self.caller().call("send_bytes", Some(to));
        self.group().check_rank("send_bytes", "destination", to)?;
        if data.is_loaded() {
            return self.send(data.read()?, to, tag);
        }
        // Where `send` would not wait for the receive, this must not either.
        if data.len() <= EAGER || to == self.rank() {
            match data.clone().into_vec::<u8>() {
                Ok(whole) => return self.send(&whole, to, tag),
                Err(error) if to == self.rank() => return Err(as_allocation(error)),
                // The receiver must hear of it, which only a message in pieces can bring about.
                Err(_) => {}
            }
        }
        self.caller().enter(Operation::Send, data.len())?;
        self.send_window(data, to, (tag, Lane::User))
    }

    /// Sends to another rank a piece at a time.
    pub(super) fn send_window(&self, data: &Bytes, to: usize, tag: (u32, Lane)) -> Result<()> {
        let mut fill =
            |at: usize, piece: &mut [u8]| Ok(data.slice(at..at + piece.len())?.copy_into(piece)?);
        let piece = if self.group().is_remote(to) { REMOTE_PIECE } else { PIECE };
        self.send_in_pieces(data.len(), to, tag, &mut vec![0; piece], &mut fill)
    }

    /// Receives a message of any length, from any kind of send, into new memory aligned to 64.
    ///
    /// If there is not enough memory, the message stays where it is for another receive.
    #[track_caller]
    pub fn recv_bytes(
        &self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<(Bytes, Status)> {
        let (from, tag) = (from.into(), tag.into());
        let label = self.probe_label("recv_bytes", from, tag)?;
        let mut data = allocate(label.bytes)?;
        let status = self.recv(data.modify()?, from, tag)?;
        Ok((data, status))
    }
}
