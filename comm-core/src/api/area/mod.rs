//! Symmetric memory with no type and no phases, for a language whose programs follow pointers into it.
//!
//! An [`Area`] is one allocation seen as bytes and as words at once. Its users answer for races, and no
//! collective may rely on knowing whether it has been accessed.

mod adopt;
mod lock;
mod non_blocking;
mod reduce;

use comm_bytes::internal::first_touch_can_fail;

pub use self::non_blocking::NonBlocking;
use crate::Result;
use crate::api::team::Team;
use crate::base::statistics::Operation;
use crate::collective::{Call, Signature};
use crate::rma::{Atomics, Residence, Segment, Symmetric, footprint};

/// One allocation, under three handles.
#[derive(Debug)]
pub struct Area {
    /// All of it.
    pub bytes: Symmetric<u8>,
    /// Its whole words of 32 bits.
    pub narrow: Atomics<u32>,
    /// Its whole words of 64 bits.
    pub wide: Atomics<u64>,
}

impl Area {
    /// Allocates `len` zeroed bytes on every rank, at a multiple of `align`, a power of two. Collective.
    ///
    /// If it `may_defer`, pages become resident when they are first touched, unless that touch could raise
    /// SIGBUS. The memory check then no longer sees the area, so the caller must count it: `granted` is the
    /// sum of the [footprints](Self::footprint) of the team's live areas.
    pub fn new(team: &Team, len: usize, align: usize, may_defer: bool, granted: usize) -> Result<Self> {
        let residence = Residence { is_deferred: may_defer && !first_touch_can_fail(), granted };
        team.allocator().allocate::<u8>(Call::Alloc, len, align, residence).map(Self::of)
    }

    /// Like [`new`](Self::new) with no alignment, but takes the first `len` bytes of this area. Collective.
    ///
    /// # Safety
    /// All ranks give the same area, which `team` allocated and which has that many bytes. Every access to it has
    /// landed, and none is made again.
    pub unsafe fn reuse(&self, team: &Team, len: usize) -> Result<Self> {
        team.caller().enter(Operation::Alloc, len)?;
        // SAFETY: the caller's promise. No rank has the new area until all have met.
        let segment = unsafe {
            self.bytes.as_mut_ptr().write_bytes(0, len);
            self.bytes.segment.view(len)
        };
        team.collectives().meet(Signature::of::<u8>(Call::Alloc, len).root(0)).map(|()| Self::of(segment))
    }

    /// The memory that a rank's part takes once all of it has been touched.
    pub fn footprint(&self) -> usize {
        footprint(self.bytes.len())
    }

    /// Copies as much of this rank's part as fits to its part of `new`. Pages that were never touched stay so.
    ///
    /// # Safety
    /// Both came from [`new`](Self::new), `new` still holds zeros, and nothing else accesses either part.
    pub unsafe fn copy_to(&self, new: &Self) {
        let (segment, len) = (&self.bytes.segment, self.bytes.len().min(new.bytes.len()));
        let (from, to) = (self.bytes.as_mut_ptr(), new.bytes.as_mut_ptr());
        segment.region().each_used(from.addr() - segment.region().start().addr().get(), len, |used| {
            // SAFETY: the caller's promise, and the range lies in both parts.
            unsafe { to.add(used.start).copy_from_nonoverlapping(from.add(used.start), used.len()) }
        });
    }

    fn of(segment: Segment) -> Self {
        // SAFETY: the heap aligns every allocation for words, and whoever uses an area answers for races.
        let (narrow, wide) = unsafe { (segment.view(segment.len / 4), segment.view(segment.len / 8)) };
        Self { bytes: Symmetric::new(segment), narrow: Atomics::new(narrow), wide: Atomics::new(wide) }
    }

    /// Wakes `rank`, a rank of the team, in case it sleeps in a wait for what has just been put.
    #[inline(always)]
    pub fn wake(&self, rank: usize) {
        if !self.bytes.segment.group.is_remote(rank) {
            self.bytes.at(rank, 0).place.wake();
        }
    }
}
