//! Keeps compiled kernels between runs. A cache that cannot be used only costs time.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{env, process};

use comm_core::Result;
use hmac_sha256::Hash;

pub(super) fn directory() -> Option<PathBuf> {
    let named = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(named.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("unicomm/kernels"))
}

/// What `make` gives, which depends on nothing but the `key`.
pub(super) fn get_or_make(
    directory: Option<&Path>,
    key: &[&str],
    make: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let Some(directory) = directory else { return make() };
    let mut hash = Hash::new();
    for part in key {
        hash.update((part.len() as u64).to_le_bytes());
        hash.update(part);
    }
    let path = directory.join(hash.finalize().map(|byte| format!("{byte:02x}")).concat());
    if let Some(code) = read(&path) {
        return Ok(code);
    }
    let code = make()?;
    _ = write(directory, &path, &code);
    Ok(code)
}

/// A file ends with the digest of its code, since a driver may crash on code that is cut short or damaged.
fn read(path: &Path) -> Option<Vec<u8>> {
    let file = fs::read(path).ok()?;
    let (code, digest) = file.split_last_chunk()?;
    (Hash::hash(code) == *digest).then(|| code.to_vec())
}

/// The ranks of a job may all do this at once, so each renames a whole file into place.
fn write(directory: &Path, path: &Path, code: &[u8]) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let draft = path.with_extension(process::id().to_string());
    let mut file = File::create_new(&draft)?;
    let written = file.write_all(&[code, &Hash::hash(code)].concat()).and_then(|()| fs::rename(&draft, path));
    written.inspect_err(|_| _ = fs::remove_file(&draft))
}
