//! The file that a team writes, until it takes the place of the old one.
//!
//! On one node it has no name until it is whole, so nothing is left of it however the job ends. Ranks on other nodes can
//! open it only by name. Then any rank that sees the write fail removes it. For the case that none is left to do so,
//! rank 0 locks it, and each write removes the unlocked temporaries of the same path.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use comm_core::{Error, Result, Team};
use rustix::fs::{AtFlags, CWD, FallocateFlags, OFlags, fallocate, linkat};
use rustix::io::Errno;

use super::replaced::{self, Replaced};
use super::{WRITE, identity, not_regular};
use crate::agreement::{agree, on_all};

const SUFFIX: &str = ".tmp";
const TOKEN_DIGITS: usize = 16;

pub(super) struct Temporary<'a> {
    team: &'a Team,
    place: Place<'a>,
    pub(super) file: File,
    is_named: bool,
}

/// The names of one write. Dropping it removes the temporary, if that has its name.
struct Place<'a> {
    /// As the caller gave it.
    path: &'a Path,
    len: usize,
    /// The path, past any symbolic links.
    target: PathBuf,
    directory: PathBuf,
    /// How the names of all the target's temporaries begin.
    prefix: OsString,
    temporary: PathBuf,
    old_permissions: Option<Permissions>,
}

impl<'a> Temporary<'a> {
    /// Makes a file for `len` bytes that all ranks have open, if all have `checked` their arguments. Collective.
    pub(super) fn create(team: &'a Team, path: &'a Path, len: usize, checked: Result<()>) -> Result<Self> {
        let mut token = [RandomState::new().hash_one(std::process::id())];
        team.broadcast(&mut token, 0)?;
        let place = checked.and_then(|()| Place::new(path, len, token[0]).map_err(unwritable(path)));
        let place = agree(team, WRITE, place)?;
        let is_first = team.rank() == 0;
        if is_first {
            place.remove_abandoned();
        }
        if let Some(file) = place.share_unnamed(team)? {
            return Ok(Self { team, place, file, is_named: false });
        }
        let created = agree_on(team, path, is_first.then(|| place.create(false)).transpose())?;
        let opened = created.map_or_else(|| OpenOptions::new().write(true).open(&place.temporary), Ok);
        let action = format!("write {path:?}, whose directory all ranks must share");
        let file = agree(team, WRITE, opened.map_err(|cause| Error::system(action, cause)))?;
        Ok(Self { team, place, file, is_named: true })
    }

    /// Puts the file on the disk and in its place, if all ranks have `written` their part. Collective.
    pub(super) fn commit(self, written: io::Result<()>) -> Result<()> {
        let Self { team, place, file, is_named } = &self;
        let step = |rank: usize, work: &dyn Fn() -> io::Result<()>| {
            agree_on(team, place.path, if team.rank() == rank { work() } else { Ok(()) })
        };
        let restricted = || match &place.old_permissions {
            Some(old) if team.rank() == 0 && file.metadata()?.mode() & 0o777 != old.mode() => {
                file.set_permissions(old.clone())
            }
            _ => Ok(()),
        };
        agree_on(team, place.path, written.and_then(|()| restricted()))?;
        // The ranks of a node have one page cache.
        step(team.topology().ranks_on(team.topology().node())[0], &|| file.sync_all())?;
        step(0, &|| {
            let directory = File::open(&place.directory)?;
            if !is_named {
                let link = format!("/proc/self/fd/{}", file.as_raw_fd());
                linkat(CWD, link, CWD, &place.temporary, AtFlags::SYMLINK_FOLLOW)?;
            }
            let _old = Replaced::hold(&place.target);
            fs::rename(&place.temporary, &place.target)?;
            match directory.sync_all() {
                // Some network file systems have nothing to do for a directory, and refuse the call.
                Err(cause) if cause.kind() == io::ErrorKind::InvalidInput => Ok(()),
                synced => synced,
            }
        })
    }
}

fn agree_on<R>(team: &Team, path: &Path, mine: io::Result<R>) -> Result<R> {
    agree(team, WRITE, mine.map_err(unwritable(path)))
}

fn unwritable(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::system(format!("write {path:?}"), cause)
}

impl<'a> Place<'a> {
    fn new(path: &'a Path, len: usize, token: u64) -> io::Result<Self> {
        // This also refuses a loop of links.
        let old_permissions = match fs::metadata(path) {
            Ok(old) if old.is_file() => Some(Permissions::from_mode(old.mode() & 0o777)),
            Ok(_) => return Err(not_regular()),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => None,
            Err(cause) => return Err(cause),
        };
        let mut target = Path::new(".").join(path);
        while let Ok(link) = fs::read_link(&target) {
            target.set_file_name(link);
        }
        let name = target.file_name().filter(|name| target.as_os_str().as_bytes().ends_with(name.as_bytes()));
        let (name, directory) = name.zip(target.parent()).ok_or(Errno::NOENT)?;
        // A name has at most 255 bytes.
        let prefix =
            OsStr::from_bytes(&[b".", &name.as_bytes()[..name.len().min(200)], b"."].concat()).to_owned();
        let mut temporary = prefix.clone();
        temporary.push(format!("{token:0TOKEN_DIGITS$x}{SUFFIX}"));
        let (directory, temporary) = (directory.to_owned(), directory.join(temporary));
        Ok(Self { path, len, target, directory, prefix, temporary, old_permissions })
    }

    fn create(&self, is_unnamed: bool) -> io::Result<File> {
        let mut options = OpenOptions::new();
        // The other ranks must be able to open it, and nobody else may who could not open the old file.
        options.write(true).mode(self.old_permissions.as_ref().map_or(0o666, |old| old.mode() | 0o600));
        let file = match is_unnamed {
            true => options.custom_flags(OFlags::TMPFILE.bits() as i32).open(&self.directory)?,
            false => options.create_new(true).open(&self.temporary)?,
        };
        // On a file system without locks, no later write can lock it either, and so none removes it.
        let _ = file.try_lock();
        // This keeps the file in one piece on the disk. If there is no room, the writes say so.
        if fallocate(&file, FallocateFlags::empty(), 0, self.len as u64).is_err() {
            replaced::wait_until_freed();
        }
        Ok(file)
    }

    /// Makes a file with no name, if the file system has those and all ranks can open it through `/proc`. Collective.
    fn share_unnamed(&self, team: &Team) -> Result<Option<File>> {
        if team.topology().node_count() > 1 {
            return Ok(None);
        }
        let created = (team.rank() == 0).then(|| self.create(true).ok()).flatten();
        let describe = |file: &File| {
            let [device, inode] = identity(&file.metadata().ok()?);
            Some([std::process::id().into(), file.as_raw_fd() as u64, device, inode])
        };
        let mut description = created.as_ref().and_then(describe).unwrap_or_default();
        team.broadcast(&mut description, 0)?;
        let [process, descriptor, device, inode] = description;
        let link = format!("/proc/{process}/fd/{descriptor}");
        // In another PID namespace, that is some other process's file.
        let is_it =
            |found: io::Result<Metadata>| found.is_ok_and(|found| identity(&found) == [device, inode]);
        let opened = is_it(fs::metadata(&link))
            .then(|| created.or_else(|| OpenOptions::new().write(true).open(link).ok()));
        let file = opened.flatten().filter(|file| is_it(file.metadata()));
        Ok(if on_all(team, file.is_some())? { file } else { None })
    }

    /// A temporary that cannot be removed is no reason to fail.
    fn remove_abandoned(&self) {
        for entry in fs::read_dir(&self.directory).into_iter().flatten().flatten() {
            let name = entry.file_name();
            let token = name
                .as_bytes()
                .strip_prefix(self.prefix.as_bytes())
                .and_then(|rest| rest.strip_suffix(SUFFIX.as_bytes()));
            if token
                .is_some_and(|token| token.len() == TOKEN_DIGITS && token.iter().all(u8::is_ascii_hexdigit))
                && entry.file_type().is_ok_and(|kind| kind.is_file())
                && OpenOptions::new().write(true).open(entry.path()).is_ok_and(|file| file.try_lock().is_ok())
            {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.temporary);
    }
}
