//! The command line.

use std::collections::BTreeSet;
use std::path::PathBuf;

use comm_cli::timing::Case;
use comm_cli::timing::Operation::{AllReduce, Barrier, PingPong};

use crate::layouts::Layout;
use crate::peers::Peer;

/// The peers' programs count twice this many bytes in a C `int`.
const LARGEST: usize = 256 << 20;

/// Times unicomm beside the installed MPI and OpenSHMEM libraries, and prints Markdown.
///
/// Everything runs on this machine, on two of the allowed cores; choose them with taskset.
/// UNICOMM_* variables reach unicomm's ranks.
#[derive(Debug, clap::Parser)]
#[command(name = "compare", bin_name = "cargo xtask compare")]
pub(crate) struct Options {
    /// Compare whole programs instead of single calls. Their MPI versions need libclang to build.
    #[arg(long, conflicts_with_all = ["nodes", "sizes", "parts", "links", "congestion", "sweep"])]
    pub(crate) suite: Option<Suite>,

    /// Compare `unicomm::patterns` instead of single calls: all cases, or those with any of these words. WORD:SIZE picks a size.
    #[arg(long, value_name = "WORDS", value_delimiter = ',', num_args = 0..)]
    #[arg(conflicts_with_all = ["suite", "sizes", "parts", "sweep", "shmem"])]
    pub(crate) patterns: Option<Vec<String>>,

    /// Time nearly every call on these numbers of nodes and of ranks on each, such as 1x2,2x4. Then come the --parts that are named.
    #[arg(long, value_name = "NODESxRANKS", value_delimiter = ',', conflicts_with_all = ["suite", "patterns", "nodes", "sweep", "shmem"])]
    pub(crate) layouts: Vec<Layout>,

    /// How many times each program runs, in turn with the others.
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) rounds: u32,

    /// With 2, each rank is on a node made of namespaces, and all traffic is TCP.
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=2))]
    pub(crate) nodes: u32,

    /// unicomm's links to time on two nodes.
    #[arg(long, value_delimiter = ',', default_value = "tcp,ucx,mpi")]
    pub(crate) links: Vec<Link>,

    /// The TCP congestion control that the nodes default to, such as cubic [default: this machine's].
    #[arg(long, value_name = "NAME")]
    pub(crate) congestion: Option<String>,

    /// Message sizes [default: 8,1k,64k,1m,16m, on two nodes 8,64k,1m, and on layouts 8,4k,1m].
    #[arg(long, value_delimiter = ',', value_parser = size)]
    pub(crate) sizes: Vec<usize>,

    /// Time lengths from 1 byte to 64 MiB that are no round numbers, in buffers that are not aligned.
    #[arg(long, conflicts_with_all = ["sizes", "nodes"])]
    pub(crate) sweep: bool,

    /// Do not tell near cores from far ones, on a machine whose cores all lie alike.
    #[arg(long, conflicts_with = "nodes")]
    pub(crate) one_placement: bool,

    /// What to measure [default: everything].
    #[arg(long, value_delimiter = ',')]
    pub(crate) parts: Vec<Part>,

    /// Run only these peers, and fail if one is missing; with no name, run none [default: those installed].
    #[arg(long, value_delimiter = ',', num_args = 0..)]
    pub(crate) peers: Option<Vec<Peer>>,

    /// Look for peers in DIRECTORY/bin before PATH. May be repeated; the first to have a peer wins.
    #[arg(long = "prefix", value_name = "DIRECTORY", value_parser = prefix)]
    pub(crate) prefixes: Vec<PathBuf>,

    /// Time the OpenSHMEM library that `cargo xtask dist` has put in DIRECTORY, in place of the Rust calls.
    #[arg(long, value_name = "DIRECTORY", value_parser = prefix, conflicts_with_all = ["suite", "nodes"])]
    pub(crate) shmem: Option<PathBuf>,

    /// How long one run of one program may take.
    #[arg(long, value_name = "SECONDS", default_value_t = 120, value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) deadline: u32,
}

/// A comparison of whole programs.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(crate) enum Suite {
    /// Heat and the sample sort, beside the same written with the `mpi` crate.
    Programs,
    /// The time to start and each rank's memory, at 2, 16 and 128 ranks.
    Scale,
}

/// Something that can be measured alone.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(crate) enum Part {
    /// Messages and collectives on two ranks.
    TwoSided,
    /// put_signal and allreduce_sym on two ranks.
    OneSided,
    /// Messages on two ranks, with 10,000 waiting.
    Matching,
    /// A two-rank job, from start to exit.
    Start,
    /// The processor time of an idle rank, on two nodes.
    Idle,
}

/// What carries unicomm's data between two nodes.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(crate) enum Link {
    Tcp,
    Ucx,
    /// The library of each peer.
    Mpi,
}

impl Options {
    pub(crate) fn wants(&self, part: Part) -> bool {
        let is_usual = !self.sweep || matches!(part, Part::TwoSided | Part::OneSided);
        if self.parts.is_empty() { is_usual } else { self.parts.contains(&part) }
    }

    /// In ascending order.
    pub(crate) fn sizes(&self) -> Vec<usize> {
        if self.sweep {
            return sweep();
        }
        let usual: &[usize] = if self.nodes == 1 { &Case::SIZES } else { &[8, 64 << 10, 1 << 20] };
        let sizes = if self.sizes.is_empty() { usual } else { &self.sizes };
        sizes.iter().copied().collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The cases to time on two ranks.
    pub(crate) fn cases(&self) -> Vec<Case> {
        let runs = |case: &Case| {
            (self.nodes == 1 || matches!(case.operation, PingPong | AllReduce))
                && (case.operation == Barrier || case.bytes >= case.operation.element_bytes())
        };
        let part = |case: &Case| if case.operation.is_one_sided() { Part::OneSided } else { Part::TwoSided };
        Case::compared(&self.sizes())
            .into_iter()
            .filter(|case| runs(case) && self.wants(part(case)))
            .collect()
    }
}

/// Odd lengths in steps of about two, each a little above a power of two. Libraries change their ways at
/// powers of two, so a change for the worse shows most just after one.
fn sweep() -> Vec<usize> {
    let just_above = |power: u32| (1usize << power) + (1 << power >> 6) + 5;
    [1, 3, 7].into_iter().chain((3..=25).map(just_above)).chain([(64 << 20) - 3]).collect()
}

fn size(text: &str) -> Result<usize, String> {
    comm_backend::read_size(text.trim())
        .filter(|bytes| (1..=LARGEST).contains(bytes))
        .ok_or_else(|| format!("give a number of bytes from 1 to {}m, such as 8 or 64k", LARGEST >> 20))
}

fn prefix(text: &str) -> Result<PathBuf, String> {
    let prefix = std::path::absolute(text).map_err(|cause| cause.to_string())?;
    if !prefix.join("bin").is_dir() {
        return Err("it has no directory `bin`; give the prefix under which the library is installed".into());
    }
    Ok(prefix)
}

#[cfg(test)]
mod tests {
    use super::size;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        assert_eq!(["8", "64k", " 1 MiB"].map(size), [Ok(8), Ok(65_536), Ok(1_048_576)]);
        for bad in ["", "0", "-8", "257m", "1g", "18446744073709551615k", "é"] {
            assert!(size(bad).is_err(), "{bad}");
        }
    }
}
