//! What it costs a rank to be in a job: the time until it can begin, and its memory.

use std::io::{self, Write};
use std::time::{Duration, SystemTime};
use std::{fs, process};

/// The work between the two readings is this many steps. Each has an all-reduce of one number and a message
/// to each neighbour on a ring, and every tenth a long all-reduce and a long broadcast as well.
pub(crate) const STEPS: usize = 50;

/// Lengths in `f64`: 8 KiB and 64 KiB.
pub(crate) const HALO: usize = 1 << 10;
pub(crate) const LONG: usize = 8 << 10;

#[derive(Clone, Copy)]
pub(crate) struct Start {
    /// When the launcher was started, in microseconds since 1970.
    pub(crate) at: usize,
    /// The process that started it.
    pub(crate) by: usize,
}

impl Start {
    pub(crate) fn elapsed(self) -> Duration {
        (SystemTime::UNIX_EPOCH + Duration::from_micros(self.at as u64)).elapsed().unwrap_or_default()
    }

    /// The proportional set size of the processes between that one and this, which are the launcher.
    fn launcher_memory(self) -> io::Result<u64> {
        let (mut process, mut sum) = (process::id().into(), 0);
        loop {
            process = field(process, "status", &["PPid:"])?;
            if process == self.by as u64 {
                return Ok(sum);
            }
            sum += field(process, "smaps_rollup", &["Pss:"])?;
        }
    }

    /// Prints a rank's figures, one to a line.
    pub(crate) fn report(self, rank: usize, ready: Duration, memory: [Memory; 2]) -> io::Result<()> {
        let mut lines = format!("ready {}\n", ready.as_secs_f64());
        for (moment, Memory { proportional, private, tables }) in ["idle", "used"].iter().zip(memory) {
            lines += &format!(
                "{moment}-pss {proportional}\n{moment}-private {private}\n{moment}-tables {tables}\n"
            );
        }
        if rank == 0 {
            lines += &format!("launcher {}\n", self.launcher_memory()?);
        }
        io::stdout().write_all(lines.as_bytes())
    }
}

/// In KiB.
pub(crate) struct Memory {
    proportional: u64,
    private: u64,
    tables: u64,
}

impl Memory {
    pub(crate) fn read() -> io::Result<Self> {
        let me = process::id().into();
        Ok(Self {
            proportional: field(me, "smaps_rollup", &["Pss:"])?,
            private: field(me, "smaps_rollup", &["Private_Clean:", "Private_Dirty:"])?,
            tables: field(me, "status", &["VmPTE:"])?,
        })
    }
}

/// The sum of some figures in a file of `/proc`.
fn field(process: u64, file: &str, names: &[&str]) -> io::Result<u64> {
    let text = fs::read_to_string(format!("/proc/{process}/{file}"))?;
    let figure = |name: &&str| {
        let line = text.lines().find_map(|line| line.strip_prefix(name));
        let figure = line.and_then(|line| line.trim_end_matches("kB").trim().parse::<u64>().ok());
        figure.ok_or_else(|| io::Error::other(format!("/proc/{process}/{file} has no {name}")))
    };
    names.iter().map(figure).sum()
}
