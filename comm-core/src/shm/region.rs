//! Ranges of the node's memory file that a group of ranks maps together.

use std::ops::Range;
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8};

use comm_bytes::internal::{HUGE_PAGE, Mapping, each_used};
use rustix::param::page_size;

use super::Node;
use super::ranges::MOST_SLOTS;
use crate::{Error, Result};

/// Keeps a range of the file from being reused. The last to be dropped gives the memory back to the system.
#[derive(Debug)]
pub(crate) struct Claim {
    node: Arc<Node>,
    name: u64,
    /// A forked child has a copy of this value but no hold of its own.
    process: u32,
}

/// One rank's mapping of a range of shared memory, which starts as zeros and is resident only where it has been used.
///
/// One rank [claims](Self::claim) the range, tells the others its name, and keeps the claim until all have
/// [opened](Self::open) it or it has given up.
#[derive(Clone, Debug)]
pub(crate) struct Region {
    start: NonNull<u8>,
    held: Arc<Held>,
}

// SAFETY: the pointer is that of the mapping, which any thread may use.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

#[derive(Debug)]
struct Held {
    #[cfg(not(any(loom, unicomm_sanitize)))]
    mapping: Mapping,
    #[cfg(any(loom, unicomm_sanitize))]
    mapping: Arc<Mapping>,
    claim: Claim,
    offset: u64,
    is_used: AtomicBool,
}

pub(super) fn file_size_limit(limit: u64) -> Error {
    let detail =
        format!("shared memory has reached the limit on file size, {limit} bytes; raise `ulimit -f`");
    Error::OutOfMemory { detail }
}

pub(super) fn cannot_map(len: usize, cause: std::io::Error) -> Error {
    let advice = "check `ulimit -v` and vm.max_map_count";
    Error::out_of_memory(format!("could not map {len} bytes of shared memory: {cause}; {advice}"))
}

/// A huge page must be aligned in the file as well as in the address space.
fn alignment(len: usize) -> usize {
    if len >= HUGE_PAGE { HUGE_PAGE } else { page_size() }
}

/// The length and alignment of a region, in the node's units.
fn in_units(node: &Node, len: usize) -> (u64, u64) {
    ((len.max(1) as u64).div_ceil(node.unit()), (alignment(len) as u64).div_ceil(node.unit()))
}

impl Claim {
    fn new(node: &Arc<Node>, name: u64) -> Self {
        node.holds.get().inspect(|holds| _ = node.count_in(holds, name).fetch_add(1, SeqCst));
        Self { node: node.clone(), name, process: std::process::id() }
    }

    /// Never 0, and no other claim on the node has it or ever will.
    pub(crate) fn name(&self) -> u64 {
        self.name
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            self.node
                .holds
                .get()
                .inspect(|holds| _ = self.node.count_in(holds, self.name).fetch_sub(1, SeqCst));
            self.node.release(self.name);
        }
    }
}

/// A process counts a hold after it has taken it, and stops before it lets go. So if it dies, no hold is let go twice.
impl Node {
    pub(super) fn map_holds(&self, entry: usize) -> Result<Mapping> {
        let len = self.shape.slots;
        self.file.map(self.shape.holds_at(entry), len, 1).map_err(|cause| cannot_map(len, cause))
    }

    fn count_in<'a>(&self, holds: &'a Mapping, name: u64) -> &'a AtomicU8 {
        let slot = (name % MOST_SLOTS) as usize;
        assert!(slot < self.shape.slots);
        // SAFETY: the mapping has a byte for each slot, which is only used as an atomic.
        unsafe { holds.start().add(slot).cast().as_ref() }
    }

    fn release(&self, name: u64) {
        let unit = self.unit();
        // A range that cannot be zeroed is never used again.
        let clear = |it: Range<u64>| self.file.discard(it.start * unit, (it.end - it.start) * unit).is_ok();
        self.ranges().release(name, clear);
    }

    /// Lets go of all that the node's dead processes held. Several ranks may do this at once.
    pub(crate) fn release_for_the_dead(&self) {
        let has_ended = |&rank: &usize| self.process_of(rank).is_none();
        for rank in self.ranks_here().filter(has_ended) {
            let Ok(holds) = self.map_holds(self.index_of(rank)) else { continue };
            for slot in 0..self.ranges().used() {
                while self.count_in(&holds, slot).fetch_update(SeqCst, SeqCst, |it| it.checked_sub(1)).is_ok()
                {
                    self.release(slot);
                }
            }
        }
    }
}

impl Region {
    /// Sets aside `len` bytes, at most `isize::MAX`.
    pub(crate) fn claim(node: &Arc<Node>, len: usize) -> Result<Claim> {
        let (units, align) = in_units(node, len);
        let name = node.ranges().claim(units, align).ok_or_else(|| file_size_limit(node.file_size))?;
        Ok(Claim::new(node, name))
    }

    /// Opens the region right after the roster, whose place every rank knows without being told.
    pub(crate) fn open_first(node: &Arc<Node>, len: usize) -> Result<Self> {
        let (units, align) = in_units(node, len);
        let range = node.ranges().hold_first(units, align).ok_or_else(|| file_size_limit(node.file_size))?;
        Self::map(Claim::new(node, 0), range, len, 1)
    }

    /// Maps what was claimed with the same `len`, at a multiple of `align`. A name of 0 stands for a claim that failed.
    pub(crate) fn open(node: &Arc<Node>, name: u64, len: usize, align: usize) -> Result<Self> {
        let detail = "the rank that was to find the node's shared memory has failed; see its own error";
        let range = node.ranges().hold(name).ok_or_else(|| Error::OutOfMemory { detail: detail.into() })?;
        Self::map(Claim::new(node, name), range, len, align)
    }

    fn map(claim: Claim, range: Range<u64>, len: usize, align: usize) -> Result<Self> {
        let (offset, align) = (range.start * claim.node.unit(), align.max(alignment(len)));
        #[cfg(not(any(loom, unicomm_sanitize)))]
        let mapping = claim.node.file.map(offset, len, align);
        #[cfg(any(loom, unicomm_sanitize))]
        let mapping = super::one_mapping::map(&claim.node, claim.name, offset, len, align);
        let mapping = mapping.map_err(|cause| cannot_map(len, cause))?;
        Ok(Self {
            start: mapping.start(),
            held: Arc::new(Held { mapping, claim, offset, is_used: false.into() }),
        })
    }

    #[inline]
    pub(crate) fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// That of its claim.
    pub(crate) fn name(&self) -> u64 {
        self.held.claim.name
    }

    /// True once for a region and its clones.
    pub(crate) fn is_first_use(&self) -> bool {
        !self.held.is_used.swap(true, Relaxed)
    }

    /// Whether it has no clone left. All that was done through those then happens before what follows.
    pub(crate) fn is_unique(&mut self) -> bool {
        Arc::get_mut(&mut self.held).is_some()
    }

    /// Whether `ulimit -f` leaves room for many of `len` bytes.
    pub(crate) fn is_small_part(&self, len: usize) -> bool {
        len as u64 <= self.held.claim.node.file_size / 64
    }

    /// Whether the caller runs in the process that opened the region, and not in a fork of it.
    pub(crate) fn is_held_here(&self) -> bool {
        self.held.claim.process == std::process::id()
    }

    /// Makes a range resident, so that no later touch can fail.
    pub(crate) fn commit(&self, range: Range<usize>) -> Result<()> {
        let len = range.len() as u64;
        let failed =
            |cause| Error::out_of_memory(format!("could not get {len} bytes of shared memory: {cause}"));
        self.held.claim.node.file.commit(self.held.offset + range.start as u64, len).map_err(failed)
    }

    /// Visits the parts of `len` bytes from `offset` that may hold anything but zeros, as ranges from there.
    pub(crate) fn each_used(&self, offset: usize, len: usize, visit: impl FnMut(Range<usize>)) {
        each_used(self.held.claim.node.file.as_fd(), self.held.offset + offset as u64, len, visit);
    }

    /// Takes a range's page faults now, in huge pages where the kernel allows.
    pub(crate) fn warm(&self, range: Range<usize>) {
        self.held.mapping.warm(range);
    }
}
