//! Moving [`Bytes`] between ranks. A window of a file that is not loaded travels a piece at a time
//! and stays unloaded, so its sender needs no memory for it.

mod across;
mod collectives;
mod messages;
mod put;
mod relay;
mod shared;

use comm_bytes::Bytes;

use crate::{Error, Result};

/// What a rank holds of a file at a time on its way to another node.
const REMOTE_PIECE: usize = 1 << 20;

/// Room for `len` bytes that are about to arrive.
fn allocate(len: usize) -> Result<Bytes> {
    Bytes::zeroed(len).map_err(as_allocation)
}

/// Reports a lack of memory as every other call of a team does.
fn as_allocation(error: comm_bytes::Error) -> Error {
    match error {
        comm_bytes::Error::OutOfMemory { .. } => Error::OutOfMemory { detail: error.to_string() },
        _ => error.into(),
    }
}
