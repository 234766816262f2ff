//! Allocating symmetric memory.
//!
//! A large array gets a region of its own. Small ones are cut, one after another, from a shared
//! slab. All ranks allocate in the same order, so they come to the same offsets without a word.
//! A slab is never handed out twice: a region goes back to the system when the last rank has
//! dropped the last array in it, and new regions are zeros.

use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;
use comm_bytes::internal::{HUGE_PAGE, headroom};
use rustix::param::page_size;

use super::segment::Segment;
use super::windows::{Block, Windows};
use super::{Atomics, Symmetric};
use crate::api::team::Team;
use crate::base::atom::Atom;
use crate::base::statistics::Operation;
use crate::collective::{Call, Signature};
use crate::shm::Region;
use crate::{Error, Result};

/// Each rank's part of a slab.
const SLAB: usize = 256 << 10;
const LARGEST_IN_SLAB: usize = SLAB / 16;

/// Arrays never share a pair of cache lines, so that traffic on one does not slow another.
const SMALLEST_ALIGNMENT: usize = 128;

#[derive(Default)]
pub(crate) struct Heap {
    slab: Option<Arc<Block>>,
    used: usize,
    allocations: usize,
    pub(super) windows: Windows,
    /// Private memory for the partial results of reductions in place.
    pub(super) scratch: Vec<u8>,
}

/// When an allocation gets its pages.
#[derive(Clone, Copy, Default)]
pub(super) struct Residence {
    /// At their first touch, instead of at once.
    pub(super) is_deferred: bool,
    /// The footprint on each rank of the team's live allocations, if any of them may still lack pages.
    pub(super) granted: usize,
}

/// The memory that a rank's part of `bytes` takes once all of it has been touched.
pub(super) fn footprint(bytes: usize) -> usize {
    bytes.next_multiple_of(if bytes <= LARGEST_IN_SLAB { SMALLEST_ALIGNMENT } else { page_size() })
}

impl Team {
    /// Allocates `len` zeroed elements on every rank. Collective.
    ///
    /// There is no heap size to set. If the ranks of a node together ask for more than the machine or
    /// the cgroup has left, all get [`Error::OutOfMemory`], and the team stays usable.
    #[track_caller]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Symmetric<T>> {
        self.alloc_aligned(len, 1)
    }

    /// Like [`alloc`](Self::alloc), with each part at a multiple of `align` bytes, a power of two
    /// up to 1 GiB.
    #[track_caller]
    pub fn alloc_aligned<T: Pod>(&self, len: usize, align: usize) -> Result<Symmetric<T>> {
        let _call = self.context.call("alloc", None);
        if !align.is_power_of_two() || align > 1 << 30 {
            return Err(self.refuse(
                Call::Alloc,
                format!("the alignment must be a power of two up to 1 GiB, not {align}"),
            ));
        }
        self.allocate::<T>(Call::Alloc, len, align, Residence::default()).map(Symmetric::new)
    }

    /// Allocates `len` atomic words on every rank, all zero. Collective.
    #[track_caller]
    pub fn alloc_atomic<T: Atom>(&self, len: usize) -> Result<Atomics<T>> {
        let _call = self.context.call("alloc_atomic", None);
        self.allocate::<T>(Call::AllocAtomic, len, 1, Residence::default()).map(Atomics::new)
    }

    pub(super) fn allocate<T: Pod>(
        &self,
        call: Call,
        len: usize,
        align: usize,
        residence: Residence,
    ) -> Result<Segment> {
        let align = align.max(align_of::<T>());
        let signature = Signature::of::<T>(call, len).root(align.ilog2() as usize);
        self.place(
            signature,
            len,
            len.saturating_mul(size_of::<T>()),
            align.max(SMALLEST_ALIGNMENT),
            residence,
        )
    }

    fn place(
        &self,
        signature: Signature,
        len: usize,
        bytes: usize,
        align: usize,
        residence: Residence,
    ) -> Result<Segment> {
        self.context.enter(Operation::Alloc, 0)?;
        let (region, offset, stride) = if bytes <= LARGEST_IN_SLAB && align <= page_size() {
            let (slab, offset) = self.place_in_slab(signature, bytes, align, residence)?;
            (slab, offset, SLAB)
        } else {
            let unit = align.max(if bytes >= HUGE_PAGE { HUGE_PAGE } else { page_size() });
            let stride = bytes.checked_next_multiple_of(unit).unwrap_or(usize::MAX);
            (self.new_region(signature, (bytes, bytes), stride, align, residence)?, 0, stride)
        };
        self.context.count_bytes(Operation::Alloc, bytes);
        let mut heap = self.heap.borrow_mut();
        heap.allocations += 1;
        // SAFETY: each rank's part is `bytes` long from `offset`, is aligned, and is handed out once.
        Ok(unsafe { Segment::new(&self.context.group, region, offset, stride, len, heap.allocations - 1) })
    }

    /// A region of its own with `len` bytes for each rank, whole pages that become resident only on use.
    pub(super) fn reserve(&self, len: usize) -> Result<Segment> {
        let region =
            self.new_region(Signature::of::<u8>(Call::Alloc, len), (0, len), len, 1, Residence::default())?;
        let mut heap = self.heap.borrow_mut();
        heap.allocations += 1;
        // SAFETY: each rank's part is `len` long, starts at a page, and is handed out once.
        Ok(unsafe { Segment::new(&self.context.group, region, 0, len, len, heap.allocations - 1) })
    }

    fn place_in_slab(
        &self,
        signature: Signature,
        bytes: usize,
        align: usize,
        residence: Residence,
    ) -> Result<(Arc<Block>, usize)> {
        let offset = self.heap.borrow().used.next_multiple_of(align);
        let current = self.heap.borrow().slab.clone().filter(|_| offset + bytes <= SLAB);
        let (slab, offset) = match current {
            Some(slab) => self.meet(signature).map(|()| (slab, offset))?,
            None => (self.new_region(signature, (SLAB, SLAB), SLAB, 1, residence)?, 0),
        };
        let mut heap = self.heap.borrow_mut();
        (heap.slab, heap.used) = (Some(slab.clone()), offset + bytes);
        Ok((slab, offset))
    }

    /// The memory of this node that looks free, but that earlier allocations will need when they are touched.
    /// It includes the page tables for those, and for a deferred one of `total` bytes.
    fn owed(&self, Residence { is_deferred, granted }: Residence, total: u64) -> u64 {
        let group = self.group();
        let touched = group.job.node.resident().saturating_sub(group.segment.layout.len() as u64);
        let untouched = (granted as u64 * self.topology().neighbours().len() as u64).saturating_sub(touched);
        // Each process that maps a page needs 1/512 of it for that. This allows for four.
        untouched + untouched / 128 + if is_deferred { total / 128 } else { 0 }
    }

    /// A region with `open` bytes for each rank of this node, `stride` apart, with memory for the first
    /// `bytes`; or an error on every rank.
    fn new_region(
        &self,
        signature: Signature,
        (bytes, open): (usize, usize),
        stride: usize,
        align: usize,
        residence: Residence,
    ) -> Result<Arc<Block>> {
        let (job, on_node) = (&self.group().job, self.topology().neighbours());
        let (node, me, size) = (&job.node, self.group().local_rank, on_node.len());
        // Memory that all have dropped must not count as used, on any rank of the node.
        if self.spans_nodes() {
            self.sweep_windows(signature)?;
        }
        self.meet(signature)?;
        let total = (bytes as u64).saturating_mul(size as u64);
        let too_much = |reason: String| Error::OutOfMemory {
            detail: format!(
                "{} of {bytes} bytes on each of {size} ranks cannot be met: {reason}",
                signature.name()
            ),
        };
        // Other teams may be allocating now, and what they have not touched yet still looks free.
        let promise = node.promise(if me == 0 { total } else { 0 });
        let len = stride.checked_mul(size).filter(|&len| isize::try_from(len).is_ok());
        let owed = self.owed(residence, total) + if me == 0 { promise.to_others } else { 0 };
        let left = headroom().map(|left| left.saturating_sub(owed));
        let checked = match (len, left) {
            (_, Some(left)) if total > left => {
                Err(too_much(format!("the machine and the cgroup have {left} bytes left")))
            }
            (None, _) => Err(too_much("that is more than an address space".into())),
            (Some(len), _) => Ok(len),
        };
        let len = self.agree(signature, checked)?;
        let claimed = (me == 0).then(|| Region::claim(node, len)).transpose();
        let claim = claimed.iter().flatten().next().map_or(0, |claim| claim.name());
        let found =
            self.tell_all(signature, [claim, job.network.as_ref().map_or(0, |network| network.draw_name())])?;
        let (name, window) = (found[on_node[0]][0], found[0][1]);
        let block = (claimed.as_ref().map_err(Error::clone))
            .and_then(|_| Region::open(node, name, len, align))
            .map(|region| Arc::new(Block { region: Arc::new(region), window }));
        // The region is held until all have opened it, or a peer could find it gone.
        let committed = block.clone().and_then(|block| {
            // Each rank touches its own part first, which puts the pages in the memory nearest to it.
            let part = me * stride..me * stride + if residence.is_deferred { 0 } else { bytes };
            block.region.warm(part.clone());
            // SAFETY: the part lies in the region.
            unsafe {
                self.open_window(
                    &block,
                    NonNull::slice_from_raw_parts(block.region.start().add(part.start), open),
                )
            };
            block.region.commit(part)
        });
        let block = self.agree(signature, committed).and(block);
        self.settle_window(window, block.as_ref().ok());
        block
    }
}
