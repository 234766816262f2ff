//! The key in the user's home directory, by which ranks on different nodes know each other.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use comm_core::{Error, Result};

use crate::support::random;

pub(super) const NAME: &str = ".unicomm-key";

/// What a key may have. One that is made here is 64 hexadecimal digits.
const KEY_BYTES: std::ops::RangeInclusive<usize> = 32..=4096;

pub(super) struct KeyFile {
    pub(super) home: Option<PathBuf>,
}

impl KeyFile {
    /// Refuses a file that is there and cannot be trusted. It makes none.
    pub(super) fn check(&self) -> Result<()> {
        match self.home.as_ref().is_some_and(|home| home.join(NAME).symlink_metadata().is_ok()) {
            true => self.load().map(drop),
            false => Ok(()),
        }
    }

    /// Reads the key, and makes it first if there is none.
    pub(super) fn load(&self) -> Result<Vec<u8>> {
        let refuse = |problem: String| {
            Error::startup(format!(
                "ranks on different nodes know each other by a key in the user's home directory, but \
                 {problem}. Where nodes share no home, set UNICOMM_SECRET to the same random text on every rank"
            ))
        };
        let home = self.home.as_deref().filter(|home| home.is_absolute());
        let home = home.ok_or_else(|| refuse("HOME names no directory".into()))?;
        let path = home.join(NAME);
        let key = match read(&path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                // NFS may report an error for a link that it has made, so only the file counts.
                let made = make(home, &path);
                read(&path).map_err(|cause| made.err().filter(|_| !path.exists()).unwrap_or(cause))
            }
            other => other,
        };
        key.map_err(|cause| refuse(format!("{} cannot be used: {cause}", path.display())))
    }
}

/// The file gets its name only when it is whole, and never in place of another. So of any number of ranks
/// that race, one wins, and all read its key. Writing in the directory also makes an NFS client forget that
/// it found no such name.
fn make(home: &Path, path: &Path) -> io::Result<()> {
    let key = String::from_iter(random::<32>()?.map(|byte| format!("{byte:02x}")));
    // The mode is 0600 from the start.
    let mut file = tempfile::Builder::new().prefix(NAME).rand_bytes(16).tempfile_in(home)?;
    file.write_all(format!("{key}\n").as_bytes())?;
    file.as_file().sync_all()?;
    Ok(file.persist_noclobber(path).map(drop)?)
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let refuse =
        |problem: &str| Err(io::Error::other(format!("{problem}; remove it, and a new one is made")));
    // A link could lead to some other private file whose contents are known, and a pipe would block.
    let file = match File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path) {
        Err(cause) if cause.raw_os_error() == Some(libc::ELOOP) => return refuse("it is a symbolic link"),
        file => file?,
    };
    let status = file.metadata()?;
    if !status.is_file() {
        return refuse("it is not a plain file");
    } else if status.uid() != rustix::process::geteuid().as_raw() {
        return refuse(&format!("it belongs to another user, whose id is {}", status.uid()));
    } else if status.mode() & 0o077 != 0 {
        return refuse(&format!(
            "its mode is {:04o}, not 0600, so others may know it",
            status.mode() & 0o7777
        ));
    }
    let mut key = Vec::new();
    file.take(*KEY_BYTES.end() as u64 + 1).read_to_end(&mut key)?;
    if key.len() > *KEY_BYTES.end() || !KEY_BYTES.contains(&key.trim_ascii().len()) {
        return refuse("it does not hold a key of 32 to 4096 bytes");
    }
    Ok(key.trim_ascii().into())
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    fn in_home(home: &Path) -> KeyFile {
        KeyFile { home: Some(home.into()) }
    }

    #[test]
    fn ranks_that_race_make_one_private_key() {
        let keys = [(); 4].map(|()| {
            let (home, start) = (tempfile::tempdir().unwrap(), Barrier::new(16));
            let load = || (start.wait(), in_home(home.path()).load().unwrap()).1;
            let keys =
                thread::scope(|scope| [(); 16].map(|()| scope.spawn(load)).map(|rank| rank.join().unwrap()));
            assert!(keys.iter().all(|key| key.len() == 64 && *key == keys[0]));
            assert_eq!(fs::read_dir(&home).unwrap().count(), 1);
            assert_eq!(home.path().join(NAME).metadata().unwrap().mode() & 0o7777, 0o600);
            keys[0].clone()
        });
        assert!(!keys[1..].contains(&keys[0]));
    }

    #[test]
    fn a_key_that_others_may_know_is_refused() {
        type Spoil = fn(&Path) -> io::Result<()>;
        let mut spoils: Vec<(&str, Spoil)> = vec![
            ("mode is 0640", |path| fs::set_permissions(path, Permissions::from_mode(0o640))),
            ("mode is 0602", |path| fs::set_permissions(path, Permissions::from_mode(0o602))),
            ("32 to 4096", |path| fs::write(path, " ".repeat(64))),
            ("32 to 4096", |path| fs::write(path, "x".repeat(5000))),
            ("not a plain file", |path| fs::remove_file(path).and_then(|()| fs::create_dir(path))),
            ("symbolic link", |path| {
                fs::rename(path, path.with_file_name("other"))?;
                std::os::unix::fs::symlink("other", path)
            }),
        ];
        match rustix::process::geteuid().is_root() {
            true => spoils.push(("another user", |path| std::os::unix::fs::chown(path, Some(4242), None))),
            false => eprintln!("skipped a key of another user: only root can make one"),
        }
        for (cause, spoil) in spoils {
            let home = tempfile::tempdir().unwrap();
            let file = in_home(home.path());
            file.load().unwrap();
            spoil(&home.path().join(NAME)).unwrap();
            for error in [file.check().unwrap_err(), file.load().unwrap_err()] {
                assert!(error.to_string().contains(cause) && error.to_string().contains(NAME), "{error}");
            }
        }
    }

    #[test]
    fn with_no_home_the_error_says_to_set_a_secret() {
        let directory = tempfile::tempdir().unwrap();
        for home in [None, Some("relative".into()), Some(directory.path().join("absent"))] {
            let file = KeyFile { home };
            file.check().unwrap();
            assert!(file.load().unwrap_err().to_string().contains("set UNICOMM_SECRET"));
        }
    }
}
