//! Frees the file that a write has replaced, without making the program wait.
//!
//! The kernel frees a file's pages and blocks when its last name and descriptor are gone, which can take a third as long as
//! writing it did. So a descriptor is kept over the rename, and a thread closes it.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::{mem, process};

use rustix::fs::{Mode, OFlags, fstatfs, open};

/// ext4, XFS, Btrfs and tmpfs. NFS moves an open file aside before a rename, which leaves its path empty for a moment.
const LOCAL_FILE_SYSTEMS: [u32; 4] = [0xef53, 0x5846_5342, 0x9123_683e, 0x0102_1994];

/// The latest thread, and its process, since a forked child does not have it. All earlier ones have ended.
static CLOSER: Mutex<Option<(u32, JoinHandle<()>)>> = Mutex::new(None);

/// A file that is about to lose its name. Dropping this frees it in the background.
pub(super) struct Replaced(Option<OwnedFd>);

impl Replaced {
    pub(super) fn hold(path: &Path) -> Self {
        let is_local =
            |file: &OwnedFd| fstatfs(file).is_ok_and(|it| LOCAL_FILE_SYSTEMS.contains(&(it.f_type as u32)));
        Self(open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok().filter(is_local))
    }
}

impl Drop for Replaced {
    fn drop(&mut self) {
        let Some(file) = self.0.take() else { return };
        let mut closer = CLOSER.lock().unwrap_or_else(PoisonError::into_inner);
        join(closer.take());
        // If there is no thread to be had, the file is closed here.
        let thread = thread::Builder::new().name("unicomm-npy".into()).spawn(|| drop(file));
        *closer = thread.ok().map(|thread| (process::id(), thread));
    }
}

/// Waits until the disk has the room of all files that this process has replaced.
pub(super) fn wait_until_freed() {
    join(CLOSER.lock().unwrap_or_else(PoisonError::into_inner).take());
}

fn join(closer: Option<(u32, JoinHandle<()>)>) {
    match closer {
        Some((owner, thread)) if owner == process::id() => drop(thread.join()),
        foreign => mem::forget(foreign),
    }
}
