//! Open files, and windows of them that load once.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::{Errno, retry_on_intr};

use crate::allocation::{ALIGNMENT, Allocation};
use crate::version::Version;
use crate::{Error, Storage};

/// A regular file. Every read names its offset, so any number of windows and threads can share it.
pub(crate) struct OpenFile {
    descriptor: OwnedFd,
    /// The file may have been renamed or deleted since.
    path: PathBuf,
    /// Every read gives this version's bytes, or fails.
    opened: Version,
}

impl OpenFile {
    pub(crate) fn open(path: &Path) -> Result<Self, Error> {
        let refused = |cause: Errno| file_error("open".into(), path, cause.into());
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOCTTY;
        let open = |flags| retry_on_intr(|| rustix::fs::open(path, flags, Mode::empty()));
        // Opening a pipe waits for a writer unless it is told not to. Reads of a regular file ignore that.
        let descriptor = match open(flags | OFlags::NONBLOCK) {
            Ok(descriptor) => descriptor,
            Err(cause) => {
                // A socket cannot be opened at all, and the system's word for that does not say so.
                require_regular(path, rustix::fs::stat(path).map_err(|_| refused(cause))?.st_mode)?;
                if cause != Errno::WOULDBLOCK {
                    return Err(refused(cause));
                }
                // A file server holds a lease on the file, and gives it up if we wait.
                open(flags).map_err(refused)?
            }
        };
        let opened = Version::at_open(descriptor.as_fd()).map_err(refused)?;
        require_regular(path, opened.mode())?;
        opened.wait_until_distinct(descriptor.as_fd());
        Ok(Self { descriptor, path: path.to_owned(), opened })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// The length that the file had when it was opened, if that covers its contents. Files that are
    /// made up as they are read, like those of `/proc`, claim to be empty.
    pub(crate) fn whole_len(&self) -> Result<u64, Error> {
        let has_contents = || retry_on_intr(|| rustix::io::pread(self, &mut [0], 0)) == Ok(1);
        // An ordinary file may have been written since it was opened.
        let claims_none = || rustix::fs::fstat(self).is_ok_and(|status| status.st_size == 0);
        if self.opened.len() == 0 && has_contents() && claims_none() {
            return Err(Error::NotAFile { path: self.path.clone(), found: "a stream of unknown length" });
        }
        Ok(self.opened.len())
    }

    pub(crate) fn check_window(&self, offset: u64, len: u64) -> Result<(), Error> {
        match offset.checked_add(len) {
            Some(end) if end <= self.opened.len() => Ok(()),
            _ => Err(Error::PastEnd { path: self.path.clone(), offset, len, file_len: self.opened.len() }),
        }
    }

    /// Reads `len` bytes at `offset` as they were when the file was opened, all of them or an error.
    ///
    /// # Safety
    ///
    /// `to` is valid for writes of `len` bytes. Only the kernel writes them, and no reference is made.
    pub(crate) unsafe fn read_to(&self, offset: u64, to: *mut u8, len: usize) -> Result<(), Error> {
        let mut done = 0;
        while done < len {
            let at = offset + done as u64;
            // SAFETY: the rest of the caller's range. rustix would need a reference to it.
            let count = unsafe {
                libc::pread(self.descriptor.as_raw_fd(), to.add(done).cast(), len - done, at as i64)
            };
            match count {
                1.. => done += count as usize,
                0 => return Err(self.shrunk(offset, len, at)),
                _ => match io::Error::last_os_error() {
                    cause if cause.kind() == io::ErrorKind::Interrupted => {}
                    cause => return Err(self.failed("read", offset, len, cause)),
                },
            }
        }
        if len == 0 { Ok(()) } else { self.check_unchanged(offset, len) }
    }

    /// Follows a read. A write shows in the status before it shows in the contents, so none is missed.
    fn check_unchanged(&self, offset: u64, len: usize) -> Result<(), Error> {
        match Version::current(self.as_fd()) {
            Ok(now) if now.has_contents_of(&self.opened, &self.path) => Ok(()),
            Ok(now) if now.len() < self.opened.len() => Err(self.shrunk(offset, len, now.len())),
            Ok(_) => Err(Error::Changed { path: self.path.clone(), offset, len: len as u64 }),
            Err(cause) => Err(self.failed("read", offset, len, cause.into())),
        }
    }

    #[cold]
    fn shrunk(&self, offset: u64, len: usize, nothing_at: u64) -> Error {
        // The file may be growing again by now, as it does when it is being rewritten.
        let now = rustix::fs::fstat(&self.descriptor).map_or(nothing_at, |status| status.st_size as u64);
        let (path, file_len) = (self.path.clone(), now.min(nothing_at));
        Error::Shrunk { path, offset, len: len as u64, opened_len: self.opened.len(), file_len }
    }

    #[cold]
    pub(crate) fn failed(&self, verb: &str, offset: u64, len: usize, cause: io::Error) -> Error {
        file_error(format!("{verb} {len} bytes at offset {offset} of"), &self.path, cause)
    }
}

impl AsFd for OpenFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

fn file_error(action: String, path: &Path, cause: io::Error) -> Error {
    Error::File { action, path: path.to_owned(), cause: Arc::new(cause) }
}

fn require_regular(path: &Path, mode: u32) -> Result<(), Error> {
    let found = match FileType::from_raw_mode(mode) {
        FileType::RegularFile => return Ok(()),
        FileType::Directory => "a directory",
        FileType::Fifo => "a pipe",
        FileType::Socket => "a socket",
        FileType::CharacterDevice | FileType::BlockDevice => "a device",
        FileType::Symlink | FileType::Unknown => "a special file",
    };
    Err(Error::NotAFile { path: path.to_owned(), found })
}

/// A range of a file, and its contents once somebody has asked for them. Clones of a buffer share one.
pub(crate) struct FileWindow {
    pub(crate) file: Arc<OpenFile>,
    pub(crate) offset: u64,
    len: usize,
    contents: OnceLock<Allocation>,
    /// Held during a load. `OnceLock` alone would have to remember a failure, or let two threads read.
    loading: Mutex<()>,
}

impl FileWindow {
    pub(crate) fn new(file: Arc<OpenFile>, offset: u64, len: usize) -> Self {
        Self { file, offset, len, contents: OnceLock::new(), loading: Mutex::new(()) }
    }

    pub(crate) fn loaded(&self) -> Option<&[u8]> {
        self.contents.get().map(Allocation::as_slice)
    }

    pub(crate) fn load(&self) -> Result<&[u8], Error> {
        if let Some(contents) = self.loaded() {
            return Ok(contents);
        }
        let _turn = self.loading.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(contents) = self.loaded() {
            return Ok(contents);
        }
        // SAFETY: the pointer and the length come from one exclusive slice.
        let fill = |into: &mut [MaybeUninit<u8>]| unsafe {
            self.file.read_to(self.offset, into.as_mut_ptr().cast(), into.len())
        };
        // SAFETY: `read_to` writes every byte or fails.
        let contents = unsafe { Allocation::filled(self.len, ALIGNMENT, fill) }
            .map_err(|error| error.loading(Some(self.file.path.clone())))?;
        Ok(self.contents.get_or_init(|| contents).as_slice())
    }

    /// Takes the contents away, if they were loaded.
    pub(crate) fn unload(&mut self) -> Option<Allocation> {
        self.contents.take()
    }
}
