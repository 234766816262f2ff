//! A put from `Bytes`, which reads a file straight into symmetric memory.

use bytemuck::Pod;
use comm_bytes::Bytes;
use comm_bytes::internal::{count_of, read_unloaded};

use crate::Result;
use crate::context::Context;
use crate::statistics::Operation;
use crate::symmetric::Remote;
use crate::team::Team;

impl Context {
    /// [`put`](Self::put) for `Bytes`, which must be a whole number of `T` and need not be aligned.
    ///
    /// A window that is not loaded is read straight into the array, and stays unloaded. If that read
    /// fails, a part of the range may have been written.
    pub fn put_bytes<T: Pod>(&self, to: Remote<'_, T>, data: &Bytes) -> Result<()> {
        let (caller, count) = (("put_bytes", Some(Operation::Put)), count_of::<T>(data)?);
        let address = to.place.resolve::<T>(self, caller, count, data.len())?.cast::<u8>();
        // SAFETY: just resolved for that many bytes. The kernel writes them, so a race with a peer
        // mixes bytes and does nothing worse, as with the copies of `crate::copy`.
        match unsafe { read_unloaded(data, address) } {
            Some(read) => read?,
            // SAFETY: just resolved for that many bytes, and any bytes are a `T`.
            None => unsafe { self.write(to.place, address, data.read()?) },
        }
        Ok(())
    }
}

impl Team {
    /// [`put`](Self::put) for `Bytes`, which must be a whole number of `T` and need not be aligned.
    ///
    /// A window that is not loaded is read straight into the array, and stays unloaded. If that read
    /// fails, a part of the range may have been written.
    pub fn put_bytes<T: Pod>(&self, to: Remote<'_, T>, data: &Bytes) -> Result<()> {
        self.context.put_bytes(to, data)
    }
}
