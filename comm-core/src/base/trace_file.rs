//! The one file that holds a job's trace.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::report::warn;

/// The file, as a rank on the first node has it open. Each write appends whole lines.
pub(crate) struct TraceFile {
    file: File,
    path: PathBuf,
    is_broken: AtomicBool,
}

impl TraceFile {
    /// Rank 0 gives the `opening` with which the file begins anew.
    pub(crate) fn open(path: &Path, opening: Option<&str>) -> io::Result<Self> {
        // Opening a pipe with no reader would wait.
        let mut file = File::options()
            .append(true)
            .create(opening.is_some())
            .custom_flags(libc::O_NONBLOCK)
            .open(path)?;
        if !file.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        if let Some(opening) = opening {
            file.set_len(0).and_then(|()| file.write_all(opening.as_bytes()))?;
        }
        Ok(Self { file, path: path.into(), is_broken: AtomicBool::new(false) })
    }

    /// A trace that cannot be written is no reason to end a job that is under way.
    pub(crate) fn append(&self, lines: &[u8]) {
        if !self.is_broken.load(Relaxed)
            && let Err(cause) = (&self.file).write_all(lines)
            && !self.is_broken.swap(true, Relaxed)
        {
            warn(format_args!("the trace in {:?} ends here: {cause}", self.path));
        }
    }
}
