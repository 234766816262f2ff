//! Carrying the root's `Bytes` to a team on several nodes.
//!
//! Each function returns, inside the team's result, how the root's reading went.

use comm_bytes::Bytes;

use super::REMOTE_PIECE;
use crate::api::team::Team;
use crate::base::label::Lane;
use crate::collective::{Call, Signature};
use crate::p2p::Filter;
use crate::{Error, Result};

/// Long enough for the halves of a broadcast to be worth their messages.
const BROADCAST_PIECE: usize = 4 * REMOTE_PIECE;

impl Team {
    /// Broadcasts the `len` bytes of the root's `data`. A rank whose `into` is empty only passes them on.
    pub(super) fn broadcast_across(
        &self,
        signature: Signature,
        (root, len): (usize, usize),
        data: Option<&Bytes>,
        into: &mut [u8],
    ) -> Result<Result<()>> {
        let mut spare = vec![0; if into.is_empty() { BROADCAST_PIECE.min(len) } else { 0 }];
        self.collectives().all_or_fail(signature.name(), || {
            for at in (0..len).step_by(BROADCAST_PIECE) {
                let range = at..len.min(at + BROADCAST_PIECE);
                let piece =
                    if into.is_empty() { &mut spare[..range.len()] } else { &mut into[range.clone()] };
                let read = data.map_or(Ok(()), |data| data.slice(range)?.copy_into(piece));
                let mut has_failed = [u8::from(read.is_err())];
                self.collectives().announce(signature, &mut has_failed, root)?;
                if has_failed != [0] {
                    return Ok(read.map_err(Error::from));
                }
                self.collectives().announce(signature, piece, root)?;
            }
            Ok(Ok(()))
        })
    }

    /// Sends each of the root's `parts` to its rank on another node.
    pub(super) fn scatter_across(
        &self,
        root: usize,
        parts: &[(usize, &Bytes)],
        into: &mut [u8],
    ) -> Result<Result<()>> {
        let name = Call::ScatterBytes.name();
        self.collectives().all_or_fail(name, || {
            // A part that the root cannot read costs nobody the team.
            let set_apart = |result| match result {
                Ok(()) | Err(Error::Bytes(_)) => Ok(result),
                Err(error) => Err(error),
            };
            if self.group().is_remote(root) && !into.is_empty() {
                let filter = Filter { from: Some(root), tag: None, lane: Lane::Collective };
                // If the root could not read the part, it knows why, and will say.
                return set_apart(self.recv_into(name, into, 1, filter).map(drop)).map(|_| Ok(()));
            }
            parts.iter().filter(|(_, part)| !part.is_empty()).try_fold(Ok(()), |outcome, &(rank, part)| {
                Ok(outcome.and(set_apart(self.send_window(part, rank, (0, Lane::Collective)))?))
            })
        })
    }
}
