//! The public face of this crate: one rank's view of its job.

use std::fmt;
use std::io::Write;

use comm_backend::ReadSettings;
use comm_core::internal::{Bootstrap, Settings, warn};
use comm_core::{Error, Result};

use crate::detect::Launcher;
use crate::layout::Layout;
use crate::{UniqueId, hash, tcp};

/// A rank's membership of a job, and the store through which ranks swap values.
///
/// Dropping it never waits for another rank. The launcher then judges the rank by its exit status.
pub struct Job {
    bootstrap: Box<dyn Bootstrap>,
    layout: Layout,
}

impl Job {
    /// Joins the job of whichever launcher started this process. Every rank calls it, once.
    ///
    /// With no launcher this is a job of one rank, unless `UNICOMM_RANKS` asks for more: then this
    /// process runs that many copies of the program and exits with their status.
    pub fn join() -> Result<Self> {
        let settings = Settings::from_env()?;
        let launcher = Launcher::detect(&settings)?;
        if let (Launcher::None, Some(ranks @ 2..)) = (launcher, settings.ranks) {
            return Err(crate::internal::relaunch(ranks, &settings));
        }
        over(launcher.connect(&settings)?, &settings).inspect(Self::warn)
    }

    /// Joins as `rank` of `size` with no launcher. Every rank passes the `id` that one of them made.
    pub fn join_with_id(id: &UniqueId, rank: usize, size: usize) -> Result<Self> {
        let settings = Settings::from_env()?;
        over(Box::new(tcp::from_unique_id(id, rank, size, &settings)?), &settings).inspect(Self::warn)
    }

    /// One rank speaks for the job about misspelt settings.
    fn warn(&self) {
        if self.rank() == 0 {
            Settings::warnings().iter().for_each(warn);
        }
    }

    /// This process's number, below [`size`](Self::size).
    pub fn rank(&self) -> usize {
        self.bootstrap.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.bootstrap.size()
    }

    /// The launcher's name for the job, the same on every rank.
    pub fn id(&self) -> &str {
        self.bootstrap.job_id()
    }

    /// The [`id`](Self::id) itself if it is a decimal number that fits, and otherwise its 64-bit FNV-1a
    /// hash, which is the same in every build.
    pub fn number(&self) -> u64 {
        number_of(self.id())
    }

    /// The node of this rank. Nodes count from 0 without gaps, in the order of their lowest ranks.
    ///
    /// Ranks share a node when they can reach each other through a Unix socket, whatever their host names.
    pub fn node(&self) -> usize {
        self.layout.here
    }

    /// The number of nodes.
    pub fn node_count(&self) -> usize {
        self.layout.nodes.len()
    }

    /// The ranks on `node`, in rising order. A node that does not exist has none.
    pub fn ranks_on(&self, node: usize) -> &[usize] {
        self.layout.nodes.get(node).map_or(&[], |node| &node.ranks)
    }

    /// The host name of `node`, if there is such a node.
    pub fn host_name(&self, node: usize) -> Option<&str> {
        self.layout.nodes.get(node).map(|node| node.host_name.as_str())
    }

    /// Publishes a value of any length under any key. Each rank has keys of its own, and puts each once.
    pub fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        self.bootstrap.put(&program_key(key), value).map_err(|error| match error {
            Error::InvalidArgument { .. } => {
                Error::invalid("put", format!("the key {key:?} already has a value; use a new key"))
            }
            other => other,
        })
    }

    /// Fetches what `rank` put before an earlier [`fence`](Self::fence) that collected. Gives
    /// [`Error::KeyNotFound`], without waiting, if it never put that key.
    pub fn get(&mut self, rank: usize, key: &str) -> Result<Vec<u8>> {
        self.bootstrap.get(rank, &program_key(key)).map_err(|error| match error {
            Error::KeyNotFound { .. } => Error::key_not_found(rank, key),
            other => other,
        })
    }

    /// Waits for every rank. With `collect`, all earlier puts become visible to all ranks. Every rank
    /// passes the same `collect`.
    pub fn fence(&mut self, collect: bool) -> Result<()> {
        self.bootstrap.fence(collect)
    }

    /// Prints `reason` and ends every rank with a failing status: `status` if that is from 1 to 255, and
    /// otherwise 1.
    pub fn abort(&mut self, status: i32, reason: &str) -> ! {
        let status = if (1..=255).contains(&status) { status } else { 1 };
        _ = std::io::stdout().flush();
        self.bootstrap.abort(status, reason);
        std::process::exit(status)
    }

    /// Waits for every rank, and leaves the job in good order.
    pub fn finalize(mut self) -> Result<()> {
        self.bootstrap.fence(false)?;
        self.bootstrap.finalize()
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job")
            .field("bootstrap", &self.bootstrap.name())
            .field("id", &self.id())
            .field("rank", &self.rank())
            .field("size", &self.size())
            .field("node", &self.node())
            .finish_non_exhaustive()
    }
}

/// Makes a [`Job`] of a bootstrap that no rank has used yet. Collective.
pub fn over(mut bootstrap: Box<dyn Bootstrap>, settings: &Settings) -> Result<Job> {
    let layout = Layout::discover(&mut *bootstrap, settings)?;
    Ok(Job { bootstrap, layout })
}

/// Keeps the program's keys apart from the layout's.
fn program_key(key: &str) -> String {
    format!("program/{key}")
}

fn number_of(id: &str) -> u64 {
    let number = id.parse().ok().filter(|_| id.bytes().all(|byte| byte.is_ascii_digit()));
    number.unwrap_or_else(|| hash::narrow(id.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_its_own_number_only_if_it_is_one() {
        assert_eq!(number_of("1937702913"), 1_937_702_913);
        for id in ["", "+5", "12.0", "18446744073709551616"] {
            assert_eq!(number_of(id), hash::narrow(id.as_bytes()));
        }
    }
}
