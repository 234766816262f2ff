//! Allocating symmetric memory.
//!
//! A large array gets a region of its own. Small ones are cut, one after another, from a shared
//! slab. All ranks allocate in the same order, so they come to the same offsets without a word.
//! A slab is never handed out twice: a region goes back to the system when the last rank has
//! dropped the last array in it, and new regions are zeros.

use std::cell::RefCell;
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;
use comm_bytes::internal::{HUGE_PAGE, headroom};
use rustix::param::page_size;

use super::segment::Segment;
use crate::base::reduce::Op;
use crate::base::statistics::Operation;
use crate::collective::{Call, Collectives, Signature};
use crate::group::Group;
use crate::net::WindowId;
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
}

/// A region as the handles to its arrays hold it.
#[derive(Debug)]
pub(crate) struct Block {
    pub(crate) region: Arc<Region>,
    /// Its name on other nodes, and its key in the team, if the team has any other nodes.
    pub(crate) window: WindowId,
    listed: Option<(Arc<Group>, usize)>,
}

impl Drop for Block {
    fn drop(&mut self) {
        self.listed.iter().for_each(|(group, key)| group.drop_window(*key));
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Allocator<'a> {
    pub(crate) collectives: Collectives<'a>,
    pub(crate) heap: &'a RefCell<Heap>,
}

/// When an allocation gets its pages.
#[derive(Clone, Copy, Default)]
pub(crate) struct Residence {
    /// At their first touch, instead of at once.
    pub(crate) is_deferred: bool,
    /// The footprint on each rank of the team's live allocations, if any of them may still lack pages.
    pub(crate) granted: usize,
}

/// The memory that a rank's part of `bytes` takes once all of it has been touched.
pub(crate) fn footprint(bytes: usize) -> usize {
    bytes.next_multiple_of(if bytes <= LARGEST_IN_SLAB { SMALLEST_ALIGNMENT } else { page_size() })
}

impl Allocator<'_> {
    pub(crate) fn allocate<T: Pod>(
        &self,
        call: Call,
        len: usize,
        align: usize,
        residence: Residence,
    ) -> Result<Segment> {
        let align = align.max(align_of::<T>());
        let signature = Signature::of::<T>(call, len).root(align.ilog2() as usize);
        let (bytes, align) = (len.saturating_mul(size_of::<T>()), align.max(SMALLEST_ALIGNMENT));
        self.collectives.caller.enter(Operation::Alloc, 0)?;
        let (block, offset, stride) = if bytes <= LARGEST_IN_SLAB && align <= page_size() {
            // Between nodes a slab begins with the word of `Segment::settled_word`.
            let first = if self.collectives.group().span.is_some() { align } else { 0 };
            let offset = self.heap.borrow().used.next_multiple_of(align);
            let current = self.heap.borrow().slab.clone().filter(|_| offset + bytes <= SLAB);
            let (slab, offset) = match current {
                Some(slab) => self.collectives.meet(signature).map(|()| (slab, offset))?,
                None => (self.new_region(signature, (SLAB, SLAB), SLAB, 1, residence)?, first),
            };
            let mut heap = self.heap.borrow_mut();
            (heap.slab, heap.used) = (Some(slab.clone()), offset + bytes);
            (slab, offset, SLAB)
        } else {
            let unit = align.max(if bytes >= HUGE_PAGE { HUGE_PAGE } else { page_size() });
            let stride = bytes.checked_next_multiple_of(unit).unwrap_or(usize::MAX);
            (self.new_region(signature, (bytes, bytes), stride, align, residence)?, 0, stride)
        };
        self.collectives.caller.count_bytes(Operation::Alloc, bytes);
        // SAFETY: each rank's part is `bytes` long from `offset`, is aligned, and is handed out once.
        Ok(unsafe { Segment::new(&self.collectives.caller.group, block, offset, stride, len, self.count()) })
    }

    /// A region of its own with `len` bytes for each rank, whole pages that become resident only on use.
    pub(crate) fn reserve(&self, signature: Signature, len: usize) -> Result<Segment> {
        let block = self.new_region(signature, (0, len), len, 1, Residence::default())?;
        // SAFETY: each rank's part is `len` long, starts at a page, and is handed out once.
        Ok(unsafe { Segment::new(&self.collectives.caller.group, block, 0, len, len, self.count()) })
    }

    /// Counts an allocation, and returns its number.
    fn count(&self) -> usize {
        let mut heap = self.heap.borrow_mut();
        heap.allocations += 1;
        heap.allocations - 1
    }

    /// The memory of this node that looks free, but that earlier allocations will need when they are touched.
    /// It includes the page tables for those, and for a deferred one of `total` bytes.
    fn owed(&self, Residence { is_deferred, granted }: Residence, total: u64) -> u64 {
        let group = self.collectives.group();
        let touched = group.job.node.resident().saturating_sub(group.segment.layout.len() as u64);
        let untouched = (granted as u64 * group.local_size() as u64).saturating_sub(touched);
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
        let (collectives, group) = (self.collectives, self.collectives.group());
        let (node, me, size) = (&group.job.node, group.local_rank, group.local_size());
        // Memory that all have dropped must not count as used. Between nodes, the ranks let go of that as they meet.
        collectives.meet(signature)?;
        if group.span.is_some() {
            collectives.value_of(signature, 0, 0)?;
        }
        let total = (bytes as u64).saturating_mul(size as u64);
        let too_much = |reason: &str| {
            let call = format!("{} of {bytes} bytes on each of {size} ranks", signature.name());
            Err(Error::out_of_memory(format!("{call} cannot be met: {reason}")))
        };
        // Other teams may be allocating now, and what they have not touched yet still looks free.
        let promise = node.promise(if me == 0 { total } else { 0 });
        let len = stride.checked_mul(size).filter(|&len| isize::try_from(len).is_ok());
        let owed = self.owed(residence, total) + if me == 0 { *promise } else { 0 };
        let checked = match headroom().map(|left| left.saturating_sub(owed)) {
            Some(left) if total > left => {
                too_much(&format!("the machine and the cgroup have {left} bytes left"))
            }
            _ => len.map_or_else(|| too_much("that is more than an address space"), Ok),
        };
        let len = self.collectives.agree(signature, checked)?;
        let claimed = (me == 0).then(|| Region::claim(node, len)).transpose();
        let claim = claimed.iter().flatten().next().map_or(0, |claim| claim.name());
        let name = collectives.value_of(signature, 0, claim)?;
        let mut window = [0];
        if let Some(span) = &group.span {
            window = [if group.rank == 0 { span.network.draw_name() } else { 0 }];
            collectives.all_reduce(signature, &mut window, Op::Max)?;
        }
        let open_region = |_| Region::open(node, name, len, align).map(Arc::new);
        let region = claimed.as_ref().map_err(Error::clone).and_then(open_region);
        // The region is held until all have opened it, or a peer could find it gone.
        let committed = region.clone().and_then(|region| {
            // Each rank touches its own part first, which puts the pages in the memory nearest to it.
            let part = me * stride..me * stride + if residence.is_deferred { 0 } else { bytes };
            region.warm(part.clone());
            if let Some(span) = &group.span {
                // SAFETY: the part lies in the region.
                let memory = NonNull::slice_from_raw_parts(unsafe { region.start().add(part.start) }, open);
                span.network.lock().open_window(span.id, window[0], region.clone(), memory, group.job.copier);
            }
            region.commit(part)
        });
        let ([window], span) = (window, group.span.as_ref());
        let region = collectives.agree(signature, committed).and(region);
        let region =
            region.inspect_err(|_| span.iter().for_each(|span| span.network.lock().remove_window(window)))?;
        let listed = span.map(|_| (collectives.caller.group.clone(), group.list_window(window)));
        Ok(Arc::new(Block { region, window, listed }))
    }
}
