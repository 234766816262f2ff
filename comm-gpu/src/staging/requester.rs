//! Has this rank's GPU copy between its memory and pinned buffers, without calling the driver.

use std::sync::Arc;
use std::thread::Thread;

use comm_core::Result;

use crate::Device;
use crate::driver::{Address, Memory};
use crate::kernels::{self, PutSignal, VECTOR};
use crate::local::{Allocation, Span};
use crate::pause::Pause;
use crate::team::stream_state::{PIECE, SLOTS};
use crate::team::{Health, PerDevice};

const BUFFER: usize = PIECE + 256;

pub(crate) struct Requester {
    pub(crate) health: Arc<Health>,
    pub(crate) per_device: Arc<PerDevice>,
    pub(crate) team: kernels::Team,
    /// From [`Requester::allocate`]. It must outlast the launcher thread.
    pub(crate) buffers: Arc<Allocation>,
    pub(crate) launcher: Thread,
}

impl Requester {
    /// [`SLOTS`] buffers of a piece each.
    pub(crate) fn allocate(device: &Device) -> Result<Arc<Allocation>> {
        Allocation::new(device, SLOTS * BUFFER, Memory::Pinned).map(Arc::new)
    }

    /// The place in a buffer that is aligned like `other`, so that kernels copy whole vectors between them.
    pub(super) fn buffer(&self, index: usize, other: Span) -> Address {
        self.buffers.start() + (index * BUFFER) as u64 + other.start % VECTOR as u64
    }

    /// Gives the count at which the request has been served.
    ///
    /// # Safety
    ///
    /// It names the buffers, and memory of this device that lasts until it has been served or the team has failed.
    pub(super) unsafe fn post(&self, request: PutSignal) -> Result<u64> {
        let request = PutSignal { team: self.team, ..request };
        // SAFETY: the caller's promise. Kernels skip the requests of a team that has failed.
        let count = self.wait(|| unsafe { self.per_device.requests.post(&request) })?;
        self.launcher.unpark();
        Ok(count)
    }

    pub(super) fn is_served(&self, count: u64) -> bool {
        self.per_device.requests.served() >= count
    }

    pub(super) fn await_count(&self, count: u64) -> Result<()> {
        self.wait(|| self.is_served(count).then_some(()))
    }

    fn wait<R>(&self, look: impl Fn() -> Option<R>) -> Result<R> {
        let mut pause = Pause::new();
        loop {
            // A request that was skipped counts as served, so the health is read second.
            let found = look();
            self.health.check()?;
            if let Some(found) = found {
                return Ok(found);
            }
            self.launcher.unpark();
            pause.rest();
        }
    }
}
