//! Getting a rank's events into the job's file.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use super::Event;
use super::json::Track;
use crate::base::system::lock;
use crate::net::{LONGEST_TRACE, Network};

/// The file, as a rank on the first node has it open. Each write appends whole lines.
pub(crate) struct TraceFile {
    file: File,
    path: PathBuf,
    is_broken: AtomicBool,
}

impl TraceFile {
    /// Rank 0 gives the `opening` with which the file begins anew.
    pub(super) fn open(path: &Path, opening: Option<&str>) -> io::Result<Self> {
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
            let report = format!("unicomm: the trace in {:?} ends here: {cause}\n", self.path);
            let _ = io::stderr().write_all(report.as_bytes());
        }
    }
}

pub(super) enum Way {
    File(Arc<TraceFile>),
    /// The link must end with its job, whoever still holds the trace.
    ToFirstRank(Weak<Network>),
}

pub(super) struct Output {
    pub(super) way: Way,
    track: Track,
    /// Held while events are written, which keeps them in order. It says whether the last have been.
    has_ended: Mutex<bool>,
    /// A forked child has a copy of the events, and must leave them to its parent.
    process: u32,
}

impl Output {
    pub(super) fn new(way: Way, track: Track, clock_error: u64) -> Self {
        let output = Self { way, track, has_ended: Mutex::new(false), process: std::process::id() };
        output.put(output.track.heading(clock_error));
        output
    }

    pub(super) fn is_ours(&self) -> bool {
        self.process == std::process::id()
    }

    /// Whether what was sent before has yet to leave, so that more would only pile up.
    pub(super) fn is_backed_up(&self) -> bool {
        let has_ended = lock(&self.has_ended);
        *has_ended
            || matches!(&self.way, Way::ToFirstRank(network) if network.upgrade().is_some_and(|it| it.lock().is_sending_to(0)))
    }

    pub(super) fn write(&self, take: impl FnOnce() -> Vec<Event>) {
        let Some(has_ended) = self.is_ours().then(|| lock(&self.has_ended)) else { return };
        let mut lines = String::new();
        for event in take().iter().filter(|_| !*has_ended) {
            self.track.write(&mut lines, event).expect("a string takes any text");
            if lines.len() > LONGEST_TRACE / 4 {
                self.put(std::mem::take(&mut lines));
            }
        }
        self.put(lines);
    }

    pub(super) fn end(&self) {
        *lock(&self.has_ended) = true;
    }

    fn put(&self, lines: String) {
        match &self.way {
            _ if lines.is_empty() => {}
            Way::File(file) => file.append(lines.as_bytes()),
            Way::ToFirstRank(network) => {
                network.upgrade().into_iter().for_each(|network| network.lock().send_trace(lines.as_bytes()));
            }
        }
    }
}
