//! Memory that processes share, sealed so that none of them can change it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::SealFlags;
use rustix::io::retry_on_intr;

use crate::memory_file::MemoryFile;
use crate::{Backing, Bytes, Error, headroom, mapped};

/// With these seals the kernel refuses every write, writable mapping, hole and truncation, for good.
/// `FUTURE_WRITE` would not do: it leaves earlier mappings writable.
const UNCHANGING: SealFlags = SealFlags::WRITE.union(SealFlags::SHRINK);

/// A descriptor of anonymous memory that is sealed against writes.
///
/// Hand the descriptor to other processes, and each can [`map`](Self::map) the same pages. The kernel
/// frees them when the last descriptor and the last mapping are gone.
///
/// ```
/// use std::os::fd::OwnedFd;
/// use comm_bytes::{Bytes, SharedMemory};
///
/// let descriptor = OwnedFd::from(SharedMemory::copy_of(&Bytes::from_static(b"table"))?);
/// // In the process that received the descriptor:
/// assert_eq!(SharedMemory::try_from(descriptor)?.map()?, b"table");
/// # Ok::<(), comm_bytes::Error>(())
/// ```
#[derive(Debug)]
pub struct SharedMemory {
    descriptor: OwnedFd,
    len: usize,
}

impl SharedMemory {
    /// Copies `contents` to new memory and seals it. A window that is not loaded goes there a piece at
    /// a time, and stays unloaded.
    pub fn copy_of(contents: &Bytes) -> Result<Self, Error> {
        let len = contents.len();
        headroom::check(len).map_err(|error| error.loading(contents.path()))?;
        let failed = |cause: io::Error| match cause.kind() {
            io::ErrorKind::OutOfMemory | io::ErrorKind::StorageFull | io::ErrorKind::FileTooLarge => {
                Error::out_of_memory(len, cause.to_string()).loading(contents.path())
            }
            _ => Error::system(format!("make {len} bytes of shared memory"), cause),
        };
        let memory = MemoryFile::create("unicomm-bytes", len as u64).map_err(failed)?;
        // Written through the descriptor. A writable mapping would block the seal if another thread
        // forked meanwhile, and would raise SIGBUS where this returns an error.
        let (mut done, mut scratch) = (0, Vec::new());
        while done < len {
            let piece = contents.piece(done, &mut scratch)?;
            done += retry_on_intr(|| rustix::io::pwrite(&memory, piece, done as u64))
                .map_err(|cause| failed(cause.into()))?;
        }
        let seals = UNCHANGING | SealFlags::GROW | SealFlags::SEAL;
        rustix::fs::fcntl_add_seals(&memory, seals).map_err(|cause| failed(cause.into()))?;
        Ok(Self { descriptor: memory.as_fd().try_clone_to_owned().map_err(failed)?, len })
    }

    /// The memory as a buffer, without a copy. The buffer outlives this value and holds no descriptor.
    pub fn map(&self) -> Result<Bytes, Error> {
        // SAFETY: the memory had `len` bytes after it was sealed, and the seals keep them as they are.
        unsafe { mapped::map(self.descriptor.as_fd(), 0, self.len, Backing::Shared) }
            .map_err(|cause| Error::system(format!("map {} bytes of shared memory", self.len), cause))
    }
}

/// Accepts a memfd from anywhere, if it is sealed against writing and shrinking.
impl TryFrom<OwnedFd> for SharedMemory {
    type Error = Error;

    fn try_from(descriptor: OwnedFd) -> Result<Self, Error> {
        match rustix::fs::fcntl_get_seals(&descriptor) {
            Ok(seals) if seals.contains(UNCHANGING) => {}
            Ok(seals) => {
                let lacks = if seals.contains(SealFlags::WRITE) { "shrunk" } else { "written" };
                return Err(Error::NotSealed { found: format!("it can still be {lacks}") });
            }
            Err(cause) => return Err(Error::NotSealed { found: format!("it is no memfd ({cause})") }),
        }
        // Only now: a length read before the seals could be out of date.
        let status =
            rustix::fs::fstat(&descriptor).map_err(|cause| Error::system("measure shared memory", cause))?;
        Ok(Self { descriptor, len: status.st_size as usize })
    }
}

impl AsFd for SharedMemory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl From<SharedMemory> for OwnedFd {
    fn from(memory: SharedMemory) -> Self {
        memory.descriptor
    }
}
