//! Telling from a file's status whether its contents have changed.

use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, SeekFrom, Statx, StatxFlags, StatxTimestamp};
use rustix::io::{Result, retry_on_intr};
use rustix::time::{ClockId, clock_gettime};

/// The longest tick of the clock from which Linux takes a file's times.
const TICK: Duration = Duration::from_millis(10);

/// A single write call is taken to have ended this long after it began.
const LONGEST_WRITE: Duration = Duration::from_secs(600);

/// `AT_STATX_FORCE_SYNC` of linux/fcntl.h, which rustix names only for glibc.
const FORCE_SYNC: AtFlags = AtFlags::from_bits_retain(0x2000);

/// A file's status at one moment.
pub(crate) struct Version(Statx);

fn since_epoch(time: StatxTimestamp) -> Duration {
    Duration::new(time.tv_sec as u64, time.tv_nsec)
}

impl Version {
    /// The status as this machine knows it, which opening a file brings up to date.
    pub(crate) fn at_open(file: BorrowedFd<'_>) -> Result<Self> {
        Self::of(file, Path::new(""), AtFlags::EMPTY_PATH)
    }

    /// The status now. A network file system asks its server.
    pub(crate) fn current(file: BorrowedFd<'_>) -> Result<Self> {
        Self::of(file, Path::new(""), AtFlags::EMPTY_PATH | FORCE_SYNC)
    }

    fn of(base: BorrowedFd<'_>, path: &Path, flags: AtFlags) -> Result<Self> {
        retry_on_intr(|| rustix::fs::statx(base, path, flags, StatxFlags::BASIC_STATS)).map(Self)
    }

    pub(crate) fn len(&self) -> u64 {
        self.0.stx_size
    }

    pub(crate) fn mode(&self) -> u32 {
        self.0.stx_mode.into()
    }

    /// Waits until any change to the contents of `file` must show in its status.
    pub(crate) fn wait_until_distinct(&self, file: BorrowedFd<'_>) {
        let now = || Duration::try_from(clock_gettime(ClockId::RealtimeCoarse)).unwrap_or_default();
        let changed = since_epoch(self.0.stx_ctime);
        // A write in the same tick as the last one gets the same time. Lustre keeps only whole seconds.
        let resolution = if changed.subsec_nanos() == 0 { Duration::from_secs(1) } else { Duration::ZERO };
        // A time that is further ahead comes from another machine's clock, and waiting for it proves nothing.
        while changed
            .saturating_add(resolution)
            .checked_sub(now())
            .is_some_and(|left| left <= resolution + TICK)
        {
            std::thread::sleep(TICK / 20);
        }
        // A write sets the time first and copies afterwards. On ext4 and tmpfs a read does not wait for it,
        // but this seek does. Its answer does not matter.
        if now().saturating_sub(changed) < LONGEST_WRITE {
            let _ = rustix::fs::seek(file, SeekFrom::Data(0));
        }
    }

    /// Whether a file that was opened by `path` still has the contents that it had at `opened`.
    pub(crate) fn has_contents_of(&self, opened: &Self, path: &Path) -> bool {
        let contents = |Self(status): &Self| (status.stx_size, since_epoch(status.stx_mtime));
        let attributes =
            |Self(status): &Self| (status.stx_nlink, status.stx_mode, status.stx_uid, status.stx_gid);
        let identity = |Self(status): &Self| (status.stx_dev_major, status.stx_dev_minor, status.stx_ino);
        let is_at_path =
            || Self::of(CWD, path, AtFlags::empty()).is_ok_and(|it| identity(&it) == identity(self));
        // A writer can set the modification time back, as `cp -p` does, but not the status change time. That
        // one also moves for harmless reasons, so it counts only where none of them is in sight.
        contents(self) == contents(opened)
            && (since_epoch(self.0.stx_ctime) == since_epoch(opened.0.stx_ctime)
                || attributes(self) != attributes(opened)
                || !is_at_path())
    }
}
