//! Read-only mappings, of files and of sealed memory.

use std::ffi::c_void;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::{ptr, slice};

use rustix::mm::{MapFlags, ProtFlags};

use crate::file::OpenFile;
use crate::{Backing, Bytes, Error, Storage};

impl Bytes {
    /// Maps the window of `len` bytes at `offset` in a regular file. The kernel reads each page when it
    /// is first touched, and processes that map the same file share its pages. No descriptor is kept.
    ///
    /// # Safety
    ///
    /// No process may change or shorten this range of the file while the buffer, or any clone or part
    /// of it, exists. A change would alter memory behind a `&[u8]`, and touching a page that the file
    /// has lost raises SIGBUS. [`from_file`](Self::from_file) has neither hazard.
    pub unsafe fn map_file(path: impl AsRef<Path>, offset: u64, len: u64) -> Result<Bytes, Error> {
        let file = OpenFile::open(path.as_ref())?;
        file.check_window(offset, len)?;
        // SAFETY: the range is in the file, and the caller keeps it as it is.
        unsafe { map(file.as_fd(), offset, len as usize, Backing::Mapped) }
            .map_err(|cause| file.failed("map", offset, len as usize, cause))
    }
}

/// # Safety
///
/// The range lies in the file, and neither changes nor leaves the file while any buffer refers to it.
pub(crate) unsafe fn map(
    file: BorrowedFd<'_>,
    offset: u64,
    len: usize,
    backing: Backing,
) -> io::Result<Bytes> {
    let lead = offset as usize % rustix::param::page_size();
    // The kernel maps no empty range. The extra byte is never touched.
    let mapped = (lead + len).max(1);
    // Private, because before Linux 6.7 sealed memory refuses even a read-only shared mapping. Pages that
    // are never written stay shared all the same.
    // SAFETY: with a null address the kernel picks a range that nothing uses.
    let base = unsafe {
        rustix::mm::mmap(
            ptr::null_mut(),
            mapped,
            ProtFlags::READ,
            MapFlags::PRIVATE,
            file,
            offset - lead as u64,
        )?
    };
    Ok(Bytes::from_storage(ReadOnly { base, mapped, lead, len, backing }))
}

struct ReadOnly {
    base: *mut c_void,
    mapped: usize,
    lead: usize,
    len: usize,
    backing: Backing,
}

// SAFETY: a mapping belongs to the process, and nothing writes this one.
unsafe impl Send for ReadOnly {}
// SAFETY: as above.
unsafe impl Sync for ReadOnly {}

impl Storage for ReadOnly {
    fn backing(&self) -> Backing {
        self.backing
    }

    fn as_slice(&self) -> &[u8] {
        // SAFETY: the range is mapped until drop, and the caller of `map` vouched that it stays the same.
        unsafe { slice::from_raw_parts(self.base.cast::<u8>().add(self.lead), self.len) }
    }
}

impl Drop for ReadOnly {
    fn drop(&mut self) {
        // SAFETY: this value owns the range, and every slice of it borrowed from this value.
        let _ = unsafe { rustix::mm::munmap(self.base, self.mapped) };
    }
}
