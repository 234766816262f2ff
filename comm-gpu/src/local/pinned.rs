//! Page-locked host memory as a backing of `Bytes`.

use comm_bytes::{Backing, Bytes, Storage};
use comm_core::Result;

use super::Allocation;
use crate::Device;
use crate::driver::Memory;

pub(super) struct Pinned(Allocation);

impl Device {
    /// Makes `len` zero bytes of page-locked host memory, whose backing is `Other("pinned")`.
    /// [`Stream::upload_bytes`](crate::Stream::upload_bytes) reads them with no copy on the host.
    #[track_caller]
    pub fn pinned(&self, len: usize) -> Result<Bytes> {
        Ok(Bytes::from_storage(Pinned(Allocation::new(self, len, Memory::Pinned)?)))
    }
}

impl Storage for Pinned {
    fn backing(&self) -> Backing {
        Backing::Other("pinned")
    }

    fn as_slice(&self) -> &[u8] {
        // SAFETY: it is initialized host memory of that length, which GPUs only read.
        unsafe { std::slice::from_raw_parts(self.0.start() as *const u8, self.0.bytes()) }
    }

    fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        // SAFETY: likewise, and a queued copy holds a clone of the buffer, so there is none now.
        Some(unsafe { std::slice::from_raw_parts_mut(self.0.start() as *mut u8, self.0.bytes()) })
    }
}
