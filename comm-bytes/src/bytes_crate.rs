//! Conversions to and from the `bytes` crate's buffer, neither of which copies.

use crate::{Backing, Bytes, Error, Storage};

struct Foreign(bytes::Bytes);

impl Storage for Foreign {
    fn backing(&self) -> Backing {
        Backing::Other("bytes::Bytes")
    }

    fn as_slice(&self) -> &[u8] {
        &self.0
    }
}

impl From<bytes::Bytes> for Bytes {
    fn from(foreign: bytes::Bytes) -> Self {
        Self::from_storage(Foreign(foreign))
    }
}

/// A buffer whose `read` has succeeded, and so will again.
struct Loaded(Bytes);

impl AsRef<[u8]> for Loaded {
    fn as_ref(&self) -> &[u8] {
        self.0.read().unwrap_or_default()
    }
}

/// Loads a window of a file, which is all that can fail.
impl TryFrom<Bytes> for bytes::Bytes {
    type Error = Error;

    fn try_from(ours: Bytes) -> Result<Self, Error> {
        ours.read()?;
        Ok(match ours.storage::<Foreign>() {
            Some(foreign) => foreign.0.slice(ours.start..ours.start + ours.len),
            None => Self::from_owner(Loaded(ours)),
        })
    }
}
