//! The host's side of the ring through which a GPU's kernels carry out other ranks' requests.
//!
//! Posting is only stores to pinned memory. `include/unicomm/requests.h` has the other side.

use std::mem::offset_of;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use comm_core::Result;

use crate::Stream;
use crate::driver::{Address, Memory};
use crate::kernels::{PutSignal, REQUEST_SLOTS, Requests};
use crate::local::{Allocation, Span};
use crate::tracker::lock;

const POSTED: usize = offset_of!(Requests, posted) / 8;
const SERVED: usize = offset_of!(Requests, served) / 8;
const LOCK: usize = offset_of!(Requests, lock) / 8;

#[derive(Debug)]
pub(crate) struct RequestRing {
    memory: Allocation,
    _lock: Allocation,
    posting: Mutex<()>,
}

impl RequestRing {
    pub(crate) fn new(stream: &Stream) -> Result<Self> {
        let bytes = size_of::<Requests>() + REQUEST_SLOTS * size_of::<PutSignal>();
        let memory = Allocation::new(stream.device(), bytes, Memory::Pinned)?;
        let lock = Allocation::new(stream.device(), 16, Memory::FineGrained)?;
        stream.zero(Span { start: lock.start(), bytes: lock.bytes() })?;
        memory.word(LOCK).store(lock.start(), Relaxed);
        Ok(Self { memory, _lock: lock, posting: Mutex::new(()) })
    }

    pub(crate) fn address(&self) -> Address {
        self.memory.start()
    }

    /// How many requests have been carried out. Pairs with the fence before a kernel counts one.
    pub(super) fn served(&self) -> u64 {
        self.memory.word(SERVED).load(Acquire)
    }

    pub(crate) fn is_pending(&self) -> bool {
        self.served() < self.memory.word(POSTED).load(Relaxed)
    }

    /// Gives the count at which the request is served, or `None` if the ring is full.
    ///
    /// # Safety
    ///
    /// The request is sound as the arguments of its kernel until it has been served.
    pub(super) unsafe fn post(&self, request: &PutSignal) -> Option<u64> {
        let _turn = lock(&self.posting);
        let posted = self.memory.word(POSTED).load(Relaxed);
        if posted - self.served() == REQUEST_SLOTS as u64 {
            return None;
        }
        let slots = (self.address() as usize + size_of::<Requests>()) as *mut PutSignal;
        // SAFETY: the slot is in the allocation, and no kernel reads it between its last request and this one.
        unsafe { slots.add(posted as usize % REQUEST_SLOTS).write(*request) };
        // Pairs with the acquire in `take_request`.
        self.memory.word(POSTED).store(posted + 1, Release);
        Some(posted + 1)
    }
}
