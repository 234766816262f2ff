//! The file in memory through which a test and its ranks tell each other what happened.
//!
//! An entry is a line of fields, each in hexadecimal. One build writes and reads it.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsFd, AsRawFd};

use comm_bytes::internal::MemoryFile;

use crate::{Error, Result};

/// How a call of `processes`, or one rank of it, ended.
#[derive(Clone)]
pub(super) enum Verdict {
    Passed,
    Failed(Error),
    Panicked(String),
}

pub(super) enum Entry {
    /// From the test: what one of its earlier calls gave.
    Earlier(Verdict),
    /// From the test, after those: the call that this job is for.
    Call(String),
    /// From a rank that has come to that call.
    Arrived,
    /// From a rank that has failed.
    Ended(usize, Verdict),
}

pub(super) struct Journal(File);

impl Journal {
    pub(super) fn create() -> Result<Self> {
        let memory = MemoryFile::create("unicomm-test", 0).map_err(refusal)?;
        Self::open(format!("/proc/self/fd/{}", memory.as_fd().as_raw_fd()).as_ref())
    }

    pub(super) fn open(path: &OsStr) -> Result<Self> {
        File::options().read(true).append(true).open(path).map(Self).map_err(refusal)
    }

    /// The name by which the ranks open it. So they inherit nothing, and no file is left after a crash.
    pub(super) fn path(&self) -> String {
        // In a namespace of its own, a process has another id than the one by which /proc knows it.
        let process = std::fs::read_link("/proc/self").unwrap_or_default();
        format!("/proc/{}/fd/{}", process.display(), self.0.as_raw_fd())
    }

    /// One write, so that the entries of different ranks do not mix.
    pub(super) fn append(&mut self, entry: &Entry) -> Result<()> {
        let fields = match entry {
            Entry::Earlier(verdict) => [vec!["earlier".into()], verdict.to_fields()].concat(),
            Entry::Call(call) => vec!["call".into(), call.clone()],
            Entry::Arrived => vec!["arrived".into()],
            Entry::Ended(rank, verdict) => {
                [vec!["ended".into(), rank.to_string()], verdict.to_fields()].concat()
            }
        };
        let encode = |field: &String| String::from_iter(field.bytes().map(|byte| format!("{byte:02x}")));
        let line = Vec::from_iter(fields.iter().map(encode)).join(" ") + "\n";
        self.0.write_all(line.as_bytes()).map_err(refusal)
    }

    pub(super) fn entries(&mut self) -> Result<Vec<Entry>> {
        let mut text = String::new();
        self.0.rewind().and_then(|()| self.0.read_to_string(&mut text)).map_err(refusal)?;
        Ok(text.lines().filter_map(read_entry).collect())
    }
}

fn read_entry(line: &str) -> Option<Entry> {
    let decode = |field: &str| {
        let bytes = (0..field.len()).step_by(2).map(|at| u8::from_str_radix(field.get(at..at + 2)?, 16).ok());
        String::from_utf8(bytes.collect::<Option<_>>()?).ok()
    };
    let fields = line.split(' ').map(decode).collect::<Option<Vec<_>>>()?;
    Some(match (fields[0].as_str(), &fields[1..]) {
        ("earlier", verdict) => Entry::Earlier(Verdict::from_fields(verdict)?),
        ("call", [call]) => Entry::Call(call.clone()),
        ("arrived", []) => Entry::Arrived,
        ("ended", [rank, verdict @ ..]) => Entry::Ended(rank.parse().ok()?, Verdict::from_fields(verdict)?),
        _ => return None,
    })
}

impl Verdict {
    fn to_fields(&self) -> Vec<String> {
        match self {
            Self::Passed => Vec::new(),
            Self::Failed(error) => error.to_fields(),
            Self::Panicked(message) => vec![message.clone()],
        }
    }

    /// An error has two fields or more.
    fn from_fields(fields: &[String]) -> Option<Self> {
        match fields {
            [] => Some(Self::Passed),
            [message] => Some(Self::Panicked(message.clone())),
            error => Error::from_fields(error).map(Self::Failed),
        }
    }
}

fn refusal(cause: io::Error) -> Error {
    Error::system("use the journal that a test shares with its ranks through /proc", cause)
}
