//! Anonymous memory that several processes can map.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};

use rustix::fs::{FallocateFlags, MemfdFlags, SeekFrom};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::{Advice, MapFlags, ProtFlags};
use rustix::param::page_size;

/// The size and alignment that a range needs to be backed by one transparent huge page.
pub const HUGE_PAGE: usize = 2 << 20;

/// A sparse file with no name. The kernel frees it when the last process lets go, however that
/// process ends, and the size of `/dev/shm` does not limit it.
#[derive(Debug)]
pub struct MemoryFile(OwnedFd);

impl MemoryFile {
    /// Makes a file of `len` zero bytes, none of them resident. `label` shows in `/proc/*/maps`.
    pub fn create(label: &str, len: u64) -> io::Result<Self> {
        // Growing a file past the limit raises SIGXFSZ, which would end the process.
        if len > Self::largest() {
            return Err(io::Error::new(
                io::ErrorKind::FileTooLarge,
                "the limit on file size (ulimit -f) is too low",
            ));
        }
        let file = rustix::fs::memfd_create(label, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        retry_on_intr(|| rustix::fs::ftruncate(&file, len))?;
        Ok(Self(file))
    }

    /// The longest file that this process may make.
    pub fn largest() -> u64 {
        rustix::process::getrlimit(rustix::process::Resource::Fsize).current.unwrap_or(u64::MAX).min(1 << 62)
    }

    /// The length of the file.
    pub fn size(&self) -> io::Result<u64> {
        Ok(rustix::fs::fstat(&self.0)?.st_size as u64)
    }

    /// How many of its bytes are in memory or in swap.
    pub fn resident(&self) -> io::Result<u64> {
        Ok(rustix::fs::fstat(&self.0)?.st_blocks as u64 * 512)
    }

    /// Makes a range resident now, so that touching it later cannot raise SIGBUS.
    pub fn commit(&self, offset: u64, len: u64) -> io::Result<()> {
        // A signal undoes a whole call, so one long call might never finish under a profiler's timer.
        const STEP: u64 = HUGE_PAGE as u64;
        for done in (0..len).step_by(STEP as usize) {
            let step = STEP.min(len - done);
            retry_on_intr(|| rustix::fs::fallocate(&self.0, FallocateFlags::empty(), offset + done, step))?;
        }
        Ok(())
    }

    /// Gives a range back to the system. It reads as zeros afterwards, in every mapping.
    pub fn discard(&self, offset: u64, len: u64) -> io::Result<()> {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(retry_on_intr(|| rustix::fs::fallocate(&self.0, punch, offset, len))?)
    }

    /// Maps `len` bytes from `offset`, a multiple of the page size, for reading and writing, at an
    /// address that is a multiple of `align`, a power of two.
    pub fn map(&self, offset: u64, len: usize, align: usize) -> io::Result<Mapping> {
        let align = align.max(page_size());
        let len = len.max(1).checked_next_multiple_of(page_size()).ok_or(io::ErrorKind::OutOfMemory)?;
        let padded = len.checked_add(align - page_size()).ok_or(io::ErrorKind::OutOfMemory)?;
        let reserve = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: with a null address the kernel picks a range that nothing uses.
        let reserved =
            unsafe { rustix::mm::mmap_anonymous(ptr::null_mut(), padded, ProtFlags::empty(), reserve)? };
        let lead = reserved.addr().next_multiple_of(align) - reserved.addr();
        let start = reserved.wrapping_byte_add(lead);
        for (slack, slack_len) in [(reserved, lead), (start.wrapping_byte_add(len), padded - lead - len)] {
            if slack_len > 0 {
                // SAFETY: a part of the range reserved above, to which nothing refers.
                let _ = unsafe { rustix::mm::munmap(slack, slack_len) };
            }
        }
        let mapping = Mapping { start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?, len };
        let (access, place) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: this replaces only the reserved range that `mapping` owns.
        unsafe { rustix::mm::mmap(start, len, access, place, &self.0, offset)? };
        Ok(mapping)
    }
}

/// Visits those parts of the `len` bytes at `offset` in a memory file that may hold anything but zeros, as
/// ranges from `offset`. Reading the other parts through a mapping would make them resident.
pub fn each_used(file: BorrowedFd<'_>, offset: u64, len: usize, mut visit: impl FnMut(Range<usize>)) {
    let seek = |to: fn(u64) -> SeekFrom, at: usize| {
        rustix::fs::seek(file, to(offset + at as u64)).map(|found| len.min((found - offset) as usize))
    };
    let mut start = 0;
    while start < len {
        let first = match seek(SeekFrom::Data, start) {
            Err(Errno::NXIO) => return,
            found => found.unwrap_or(start),
        };
        start = if first < len { seek(SeekFrom::Hole, first).unwrap_or(len) } else { len };
        visit(first..start);
    }
}

impl From<OwnedFd> for MemoryFile {
    fn from(descriptor: OwnedFd) -> Self {
        Self(descriptor)
    }
}

impl AsFd for MemoryFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A mapped range of a [`MemoryFile`]. Other processes can write it, so it lends pointers, never slices.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to the process, and this type never reads or writes its contents.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// The first byte.
    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// Takes the page faults of a range now and in one call, with huge pages for the aligned part of
    /// it where the kernel allows. Only speed depends on this, so a refusal is ignored.
    pub fn warm(&self, range: Range<usize>) {
        /// From `asm-generic/mman-common.h`, since Linux 6.1.
        const MADV_COLLAPSE: libc::c_int = 25;
        let (from, to) = (range.start / page_size() * page_size(), range.end.min(self.len));
        if from >= to {
            return;
        }
        let base = self.start.as_ptr();
        let first_huge = (base.addr() + from).next_multiple_of(HUGE_PAGE) - base.addr();
        let huge_len = to.saturating_sub(first_huge) / HUGE_PAGE * HUGE_PAGE;
        // SAFETY: the ranges lie in this mapping, and neither advice changes their contents.
        unsafe {
            // The kernel collapses only ranges that have a page, and zeroes the rest as it does.
            for at in (first_huge..first_huge + huge_len).step_by(HUGE_PAGE) {
                let _ = rustix::mm::madvise(base.add(at).cast(), 1, Advice::LinuxPopulateWrite);
                libc::madvise(base.add(at).cast(), HUGE_PAGE, MADV_COLLAPSE);
            }
            let _ = rustix::mm::madvise(base.add(from).cast(), to - from, Advice::LinuxPopulateWrite);
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this value owns the range, and pointers from `start` may not outlive it.
        let _ = unsafe { rustix::mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
