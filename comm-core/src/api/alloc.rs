//! Allocating symmetric memory and locks.

use bytemuck::Pod;

use super::team::Team;
use crate::Result;
use crate::base::atom::Atom;
use crate::collective::Call;
use crate::rma::{Allocator, Atomics, Lock, Residence, Symmetric};

impl Team {
    /// Allocates `len` zeroed elements on every rank. Collective.
    ///
    /// There is no heap size to set. If the ranks of a node together ask for more than the machine or
    /// the cgroup has left, all get [`OutOfMemory`](crate::Error::OutOfMemory), and the team stays usable.
    #[track_caller]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Symmetric<T>> {
        self.alloc_aligned(len, 1)
    }

    /// Like [`alloc`](Self::alloc), with each part at a multiple of `align` bytes, a power of two
    /// up to 1 GiB.
    #[track_caller]
    pub fn alloc_aligned<T: Pod>(&self, len: usize, align: usize) -> Result<Symmetric<T>> {
        let _call = self.caller().call("alloc", None);
        let detail = || format!("the alignment must be a power of two up to 1 GiB, not {align}");
        self.require(align.is_power_of_two() && align <= 1 << 30, Call::Alloc, detail)?;
        self.allocator().allocate::<T>(Call::Alloc, len, align, Residence::default()).map(Symmetric::new)
    }

    /// Allocates `len` atomic words on every rank, all zero. Collective.
    #[track_caller]
    pub fn alloc_atomic<T: Atom>(&self, len: usize) -> Result<Atomics<T>> {
        let _call = self.caller().call("alloc_atomic", None);
        self.allocator().allocate::<T>(Call::AllocAtomic, len, 1, Residence::default()).map(Atomics::new)
    }

    /// Makes a lock for this team's ranks. Collective.
    #[track_caller]
    pub fn alloc_lock(&self) -> Result<Lock> {
        let _call = self.caller().call("alloc_lock", None);
        self.allocator().allocate::<u64>(Call::AllocLock, 2, 1, Default::default()).map(Lock)
    }

    pub(crate) fn allocator(&self) -> Allocator<'_> {
        Allocator { collectives: self.collectives(), heap: &self.heap }
    }
}
