//! Ranges of the node's memory file that a group of ranks maps together.

use std::ops::Range;
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use comm_bytes::internal::{HUGE_PAGE, Mapping, each_used};
use rustix::param::page_size;

use super::Node;
use crate::{Error, Result};

/// One rank's hold on a range of shared memory, which starts as zeros and is resident only where it
/// has been used. The last rank to let go gives the memory back to the system.
///
/// The offset names the region on the whole node. One rank [claims](Self::claim) it and tells the
/// others; all must have [opened](Self::open) it before any of them uses it.
#[derive(Debug)]
pub(crate) struct Region {
    #[cfg(not(any(loom, unicomm_sanitize)))]
    mapping: Mapping,
    #[cfg(any(loom, unicomm_sanitize))]
    mapping: Arc<Mapping>,
    node: Arc<Node>,
    offset: u64,
    /// Whole pages, not counting the one after them that counts the holders.
    len: usize,
    /// A forked child has a copy of this value but no hold of its own.
    process: u32,
}

pub(super) fn file_size_limit(limit: u64) -> Error {
    let detail =
        format!("shared memory has reached the limit on file size, {limit} bytes; raise `ulimit -f`");
    Error::OutOfMemory { detail }
}

/// A huge page must be aligned in the file as well as in the address space.
fn alignment(len: usize) -> usize {
    if len >= HUGE_PAGE { HUGE_PAGE } else { page_size() }
}

/// Where a region of `len` bytes goes if the last one ends at `end`, provided that it fits.
fn place(node: &Node, end: u64, len: usize) -> Option<Range<u64>> {
    let start = end.max(Node::roster_len(node.ranks) as u64).next_multiple_of(alignment(len) as u64);
    let end = start.checked_add((len.next_multiple_of(page_size()) + page_size()) as u64)?;
    (end <= node.file_size).then_some(start..end)
}

impl Region {
    /// Sets aside `len` bytes, at most `isize::MAX`, and returns their offset.
    pub(crate) fn claim(node: &Node, len: usize) -> Result<u64> {
        let grow = |end| place(node, end, len).map(|range| range.end);
        let end = node.header().claimed.fetch_update(Relaxed, Relaxed, grow).ok();
        end.and_then(|end| Some(place(node, end, len)?.start)).ok_or_else(|| file_size_limit(node.file_size))
    }

    /// Opens the region right after the roster, whose place every rank knows without being told.
    pub(crate) fn open_first(node: &Arc<Node>, len: usize) -> Result<Self> {
        let range = place(node, 0, len).ok_or_else(|| file_size_limit(node.file_size))?;
        node.header().claimed.fetch_max(range.end, Relaxed);
        Self::open(node, range.start, len, 1)
    }

    /// Maps what was claimed with the same `len`, at a multiple of `align`.
    pub(crate) fn open(node: &Arc<Node>, offset: u64, len: usize, align: usize) -> Result<Self> {
        let align = align.max(alignment(len));
        let len = len.next_multiple_of(page_size());
        #[cfg(not(any(loom, unicomm_sanitize)))]
        let mapping = node.file.map(offset, len + page_size(), align);
        #[cfg(any(loom, unicomm_sanitize))]
        let mapping = super::one_mapping::map(node, offset, len + page_size(), align);
        let mapping = mapping.map_err(|cause| Error::OutOfMemory {
            detail: format!(
                "could not map {len} bytes of shared memory: {cause}; check `ulimit -v` and vm.max_map_count"
            ),
        })?;
        let region = Self { node: node.clone(), mapping, offset, len, process: std::process::id() };
        region.holders().fetch_add(1, Relaxed);
        Ok(region)
    }

    fn holders(&self) -> &AtomicU32 {
        // SAFETY: the mapping has a page after `len`, which is used only through this atomic.
        unsafe { self.start().add(self.len).cast().as_ref() }
    }

    #[inline]
    pub(crate) fn start(&self) -> NonNull<u8> {
        self.mapping.start()
    }

    pub(crate) fn offset(&self) -> u64 {
        self.offset
    }

    /// Whether the caller runs in the process that opened the region, and not in a fork of it.
    pub(crate) fn is_held_here(&self) -> bool {
        self.process == std::process::id()
    }

    /// Makes a range resident, so that no later touch can fail.
    pub(crate) fn commit(&self, range: Range<usize>) -> Result<()> {
        self.node.file.commit(self.offset + range.start as u64, range.len() as u64).map_err(|cause| {
            Error::OutOfMemory {
                detail: format!("could not get {} bytes of shared memory: {cause}", range.len()),
            }
        })
    }

    /// Visits the parts of `len` bytes from `offset` that may hold anything but zeros, as ranges from there.
    pub(crate) fn each_used(&self, offset: usize, len: usize, visit: impl FnMut(Range<usize>)) {
        each_used(self.node.file.as_fd(), self.offset + offset as u64, len, visit);
    }

    /// Takes a range's page faults now, in huge pages where the kernel allows.
    pub(crate) fn warm(&self, range: Range<usize>) {
        self.mapping.warm(range);
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // Pairs with itself in the other holders: all their accesses come before the discard.
        if self.is_held_here() && self.holders().fetch_sub(1, AcqRel) == 1 {
            // If this fails the memory stays until the job ends, which harms nothing else.
            let _ = self.node.file.discard(self.offset, (self.len + page_size()) as u64);
        }
    }
}
