//! A put from `Bytes`, which reads a file straight into symmetric memory.

use bytemuck::Pod;
use comm_bytes::Bytes;
use comm_bytes::internal::{count_of, read_unloaded};

use super::REMOTE_PIECE;
use crate::Result;
use crate::api::context::Context;
use crate::api::team::Team;
use crate::base::statistics::Operation;
use crate::rma::{Reach, Remote};

impl Context {
    /// [`put`](Self::put) for `Bytes`, which must be a whole number of `T` and need not be aligned.
    ///
    /// A window that is not loaded is read straight into the array, and stays unloaded. If that read
    /// fails, a part of the range may have been written.
    #[track_caller]
    pub fn put_bytes<T: Pod>(&self, to: Remote<'_, T>, data: &Bytes) -> Result<()> {
        let _call = self.access.call("put_bytes", Some(to.place.rank));
        let (caller, count) = (("put_bytes", Some(Operation::Put)), count_of::<T>(data)?);
        let reach = to.place.resolve::<T>(&self.access, caller, count, data.len())?;
        match reach {
            // SAFETY: just resolved for that many bytes. The kernel writes them, so a race with a peer
            // mixes bytes and does nothing worse, as with the copies of `base::copy`.
            Reach::OnNode(address) if let Some(read) = unsafe { read_unloaded(data, address.cast()) } => {
                Ok(read?)
            }
            Reach::Remote(remote) if !data.is_loaded() => {
                let mut buffer = vec![0; REMOTE_PIECE.min(data.len())];
                (0..data.len()).step_by(REMOTE_PIECE).try_for_each(|at| {
                    let piece = &mut buffer[..REMOTE_PIECE.min(data.len() - at)];
                    data.slice(at..at + piece.len())?.copy_into(piece)?;
                    self.access.put_remote(caller.0, remote.skip(at), piece)
                })
            }
            // SAFETY: just resolved for that many bytes, and any bytes are a `T`.
            _ => unsafe { self.access.write_anywhere(caller.0, to.place, &reach, data.read()?) },
        }
    }
}

impl Team {
    /// [`put`](Self::put) for `Bytes`, which must be a whole number of `T` and need not be aligned.
    ///
    /// A window that is not loaded is read straight into the array, and stays unloaded. If that read
    /// fails, a part of the range may have been written.
    #[track_caller]
    pub fn put_bytes<T: Pod>(&self, to: Remote<'_, T>, data: &Bytes) -> Result<()> {
        self.context.put_bytes(to, data)
    }
}
