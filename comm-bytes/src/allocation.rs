//! Heap memory with a chosen alignment, which can come from a `Vec` and become one.

use std::alloc::{self, Layout};
use std::mem::{self, ManuallyDrop, MaybeUninit};
use std::ptr::{self, NonNull};
use std::slice;

use bytemuck::Pod;
use rustix::mm::Advice;

use crate::memory_file::HUGE_PAGE;
use crate::{Backing, Error, Storage, headroom};

/// The alignment of heap memory unless more is asked for: a cache line, and the widest vector.
pub(crate) const ALIGNMENT: usize = 64;

/// A block from the global allocator. Its `len` bytes from `lead` on are initialised.
pub(crate) struct Allocation {
    block: NonNull<u8>,
    /// What `block` was allocated with. Nothing was allocated if its size is zero.
    layout: Layout,
    lead: usize,
    len: usize,
    alignment: usize,
    backing: Backing,
}

// SAFETY: this value owns its block, and lends it only by the rules of references.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Allocation {
    pub(crate) fn zeroed(len: usize, alignment: usize) -> Result<Self, Error> {
        // The system allocator hands out fresh pages untouched only for small alignments, and clears
        // them by hand for others. Aligning within a longer block saves that pass over memory.
        let mut allocation = if len >= HUGE_PAGE && alignment > align_of::<u128>() {
            Self::reserve(len, alignment, 1, alloc::alloc_zeroed)?
        } else {
            Self::reserve(len, 0, alignment, alloc::alloc_zeroed)?
        };
        allocation.lead = allocation.block.addr().get().wrapping_neg() % alignment;
        allocation.alignment = alignment;
        allocation.len = len;
        Ok(allocation)
    }

    /// Allocates `len` bytes and has `fill` write them, without clearing them first.
    ///
    /// # Safety
    ///
    /// If `fill` returns `Ok`, it has initialised the whole slice.
    pub(crate) unsafe fn filled(
        len: usize,
        alignment: usize,
        fill: impl FnOnce(&mut [MaybeUninit<u8>]) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let mut allocation = Self::reserve(len, 0, alignment, alloc::alloc)?;
        // SAFETY: the block has `len` bytes, and nothing else refers to it.
        fill(unsafe { slice::from_raw_parts_mut(allocation.block.as_ptr().cast(), len) })?;
        allocation.len = len;
        Ok(allocation)
    }

    /// A block of `len + padding` bytes, none of which count as initialised yet.
    fn reserve(
        len: usize,
        padding: usize,
        alignment: usize,
        allocate: unsafe fn(Layout) -> *mut u8,
    ) -> Result<Self, Error> {
        let layout = Layout::from_size_align(len.saturating_add(padding), alignment)
            .map_err(|_| Error::out_of_memory(len, "that is more than an address space holds"))?;
        headroom::check(len)?;
        let block = match layout.size() {
            0 => ptr::without_provenance_mut(alignment),
            // SAFETY: the layout's size is not zero.
            _ => unsafe { allocate(layout) },
        };
        let block = NonNull::new(block).ok_or_else(|| {
            Error::out_of_memory(len, format!("the allocator refused them at an alignment of {alignment}"))
        })?;
        if len >= 2 * HUGE_PAGE {
            // Page faults cost more than the copy that causes them, and huge pages take 512 times fewer.
            let skip = block.addr().get().wrapping_neg() % HUGE_PAGE;
            let whole = (len - skip) / HUGE_PAGE * HUGE_PAGE;
            let (start, mut residency) = (block.as_ptr().wrapping_add(skip), 0);
            // SAFETY: the ranges lie in the block, `mincore` writes one byte for its one page, and
            // this advice does not change the block's contents.
            unsafe {
                // Memory that the allocator reuses takes no faults, so there the advice only costs.
                libc::mincore(start.add(whole - HUGE_PAGE).cast(), 1, &raw mut residency);
                if residency & 1 == 0 {
                    let _ = rustix::mm::madvise(start.cast(), whole, Advice::LinuxHugepage);
                }
            }
        }
        Ok(Self { block, layout, lead: 0, len: 0, alignment, backing: Backing::Heap })
    }

    pub(crate) fn from_vec<T: Pod>(vec: Vec<T>) -> Self {
        let mut vec = ManuallyDrop::new(vec);
        // SAFETY: a Vec's pointer is never null, and its capacity was allocated with this very layout.
        let (block, layout) = unsafe {
            let layout = Layout::from_size_align_unchecked(vec.capacity() * size_of::<T>(), align_of::<T>());
            (NonNull::new_unchecked(vec.as_mut_ptr().cast()), layout)
        };
        let len = vec.len() * size_of::<T>();
        Self { block, layout, lead: 0, len, alignment: align_of::<T>(), backing: Backing::Vec }
    }

    /// Gives the block to a `Vec` of its first `count` elements and leaves this value empty, if a
    /// `Vec<T>` would free it with the layout that it was allocated with.
    pub(crate) fn take_vec<T: Pod>(&mut self, count: usize) -> Option<Vec<T>> {
        let capacity = self.layout.size().checked_div(size_of::<T>())?;
        let fits = self.lead == 0 && count <= self.len / size_of::<T>();
        if !fits || Layout::array::<T>(capacity) != Ok(self.layout) {
            return None;
        }
        let taken = ManuallyDrop::new(mem::take(self));
        // SAFETY: the block now has no other owner and has the layout of `capacity` elements. The first
        // `count` are initialised, and any bytes are a valid `T`.
        Some(unsafe { Vec::from_raw_parts(taken.block.as_ptr().cast(), count, capacity) })
    }

    /// The alignment that was asked for.
    pub(crate) fn alignment(&self) -> usize {
        self.alignment
    }
}

impl Default for Allocation {
    fn default() -> Self {
        Self::from_vec(Vec::<u8>::new())
    }
}

impl Storage for Allocation {
    fn backing(&self) -> Backing {
        self.backing
    }

    fn as_slice(&self) -> &[u8] {
        // SAFETY: these bytes lie in the block and are initialised.
        unsafe { slice::from_raw_parts(self.block.as_ptr().add(self.lead), self.len) }
    }

    fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        // SAFETY: as in `as_slice`, and the borrow is exclusive.
        Some(unsafe { slice::from_raw_parts_mut(self.block.as_ptr().add(self.lead), self.len) })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.layout.size() > 0 {
            // SAFETY: this value owns the block, which was allocated with this layout.
            unsafe { alloc::dealloc(self.block.as_ptr(), self.layout) };
        }
    }
}
