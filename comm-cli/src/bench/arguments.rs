//! The command line, and how its values are read.

use std::path::PathBuf;
use std::time::Duration;

use comm_backend::{read_size, read_time};
use comm_cli::timing::Operation::{self, *};

/// In the order of the report.
pub(super) const GROUPS: [(&str, &[Operation]); 3] = [
    ("messages", &[PingPong, Stream, Halo, Burst]),
    (
        "one-sided",
        &[Put, Get, PutSignal, FetchAdd, PutQuiet, RingGet, RingFetchAdd, PutBurst, GetBurst, AddBurst],
    ),
    (
        "collectives",
        &[
            Barrier,
            Broadcast,
            AllReduce,
            AllReduceSymmetric,
            AllGather,
            AllToAll,
            AllReduceOverlapped,
            Reduce,
            ReduceScatter,
            Scan,
            Gather,
            Scatter,
            AllGatherVarying,
            AllToAllVarying,
            Duplicate,
        ],
    ),
];

/// Far above any memory, and far enough below overflow for any number of ranks.
const LARGEST_SIZE: usize = 1 << 40;

#[derive(Debug, clap::Args)]
#[command(after_help = after_help())]
pub(crate) struct Arguments {
    /// What to time: operations, or groups of them [default: all]
    #[arg(value_name = "OPERATION", value_parser = operations)]
    operations: Vec<List<Operation>>,
    /// Sizes in bytes, such as 8,1000,64k. A range such as 1k..16m doubles.
    #[arg(long, value_name = "LIST", value_parser = sizes, allow_hyphen_values = true)]
    sizes: Vec<List<usize>>,
    /// Also time this library, in turn with unicomm. Start the ranks with its launcher.
    #[arg(long, value_name = "LIBRARY", ignore_case = true)]
    pub(super) against: Option<Peer>,
    /// Where the data lies.
    #[arg(long, default_value = "host", ignore_case = true)]
    pub(super) device: Device,
    /// The two ranks of the operations that take a pair [default: 0, and the first on another node or else 1]
    #[arg(long, value_name = "RANK,RANK", value_parser = pair)]
    pub(super) pair: Option<[usize; 2]>,
    /// About how long to run, such as 10s or 2min [default: 0.4s for each case]
    #[arg(long, value_parser = time)]
    pub(super) time: Option<Duration>,
    /// Write the results as JSON. With - they take the place of the table.
    #[arg(long, value_name = "FILE")]
    pub(super) json: Option<PathBuf>,
    /// Write a plot. With - it takes the place of the table.
    #[arg(long, value_name = "FILE")]
    pub(super) svg: Option<PathBuf>,
    /// Time nothing, and show the results that --json wrote to this file.
    #[arg(long, value_name = "FILE", conflicts_with_all = ["sizes", "against", "device", "pair", "time", "json"])]
    pub(super) from: Option<PathBuf>,
}

/// What each item of one argument stands for.
#[derive(Clone, Debug)]
struct List<T>(Vec<Vec<T>>);

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(super) enum Peer {
    Mpi,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(super) enum Device {
    Host,
    Gpu,
}

impl Arguments {
    pub(super) fn chosen_operations(&self) -> Option<Vec<Operation>> {
        flatten(&self.operations)
    }

    /// Whether the operation was asked for by its own name, and not only with a group.
    pub(super) fn names(&self, operation: Operation) -> bool {
        self.operations.iter().any(|List(items)| items.iter().any(|item| *item == [operation]))
    }

    pub(super) fn chosen_sizes(&self) -> Option<Vec<usize>> {
        flatten(&self.sizes)
    }

    /// What all ranks must be given alike. Only rank 0 uses the paths.
    pub(super) fn shared(&self) -> String {
        format!("{:?}", (&self.operations, &self.sizes, self.against, self.device, self.pair, self.time))
    }
}

fn flatten<T: Copy>(lists: &[List<T>]) -> Option<Vec<T>> {
    (!lists.is_empty()).then(|| lists.iter().flat_map(|list| list.0.concat()).collect())
}

fn choices() -> String {
    let line = |(name, group): (&str, &[Operation])| {
        let names = Vec::from_iter(group.iter().map(|operation| operation.name()));
        let lines = Vec::from_iter(names.chunks(7).map(|names| names.join(" ")));
        format!("  {name:<13}{}", lines.join(&format!("\n{:15}", "")))
    };
    GROUPS.map(line).join("\n")
}

fn after_help() -> String {
    format!(
        "Groups and their operations:\n{}\n\nExamples:\n  unicomm run -n 2 unicomm bench\n  \
         mpiexec -n 2 unicomm bench --against mpi --json run.json --svg run.svg\n  \
         srun -N 4 unicomm bench allreduce --sizes 8..1m --device gpu",
        choices()
    )
}

/// Reads each of the items between commas.
fn list<T>(text: &str, read: fn(&str) -> Result<Vec<T>, String>) -> Result<List<T>, String> {
    let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
    let all = items.map(read).collect::<Result<Vec<_>, _>>()?;
    if all.is_empty() { Err("the list is empty".to_owned()) } else { Ok(List(all)) }
}

fn operations(text: &str) -> Result<List<Operation>, String> {
    list(text, |item| {
        let plain = |name: &str| name.replace(['-', '_', ' '], "").to_lowercase();
        let wanted = match plain(item).as_str() {
            "all" => return Ok(GROUPS.iter().flat_map(|(_, group)| group.iter().copied()).collect()),
            "bcast" => return Ok(vec![Broadcast]),
            "allreducesymmetric" => return Ok(vec![AllReduceSymmetric]),
            other => other.to_owned(),
        };
        let group = GROUPS.iter().find(|(name, _)| plain(name) == wanted).map(|(_, group)| group.to_vec());
        let one = Operation::ALL.into_iter().find(|operation| plain(operation.name()) == wanted);
        (group.or(one.map(|one| vec![one])))
            .ok_or_else(|| format!("{item:?} is none of these groups and operations:\n{}", choices()))
    })
}

fn sizes(text: &str) -> Result<List<usize>, String> {
    list(text, |item| {
        let (first, last) = item.split_once("..").or(item.split_once([':', '-'])).unwrap_or((item, item));
        let (Some(first), Some(last)) = (size(first), size(last)) else {
            return Err(format!(
                "{item:?} is not a size from 1 byte to 1024 GiB, such as 1000, 64k or 1.5MiB, nor a range such \
                 as 8..1m; commas go only between sizes"
            ));
        };
        if first > last {
            return Err(format!("the range {item:?} runs backwards"));
        }
        let doublings = std::iter::successors(Some(first), |size| Some(size * 2));
        Ok(doublings.take_while(|&size| size < last).chain([last]).collect())
    })
}

fn size(text: &str) -> Option<usize> {
    let text = text.trim();
    // A leading zero is what is left of `1,024`, and a leading point of `1...4m`.
    let is_remnant = text.starts_with('.') || text.starts_with('0') && !text.starts_with("0.");
    read_size(text).filter(|size| (1..=LARGEST_SIZE).contains(size) && !is_remnant)
}

fn pair(text: &str) -> Result<[usize; 2], String> {
    match text.split_once(',').map(|(first, second)| (first.trim().parse(), second.trim().parse())) {
        Some((Ok(first), Ok(second))) if first != second => Ok([first, second]),
        _ => Err("give two different ranks, such as 0,3".to_owned()),
    }
}

fn time(text: &str) -> Result<Duration, String> {
    read_time(text.trim()).ok_or("give a time such as 500ms, 30s or 2min".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        let read = |text| sizes(text).map(|list| list.0.concat()).ok();
        assert_eq!(read(" 1, 1001 ,64K,1.5 MiB,0.5k,"), Some(vec![1, 1001, 65536, 3 << 19, 512]));
        for range in ["3..20", "3:20", "3 - 20"] {
            assert_eq!(read(range), Some(vec![3, 6, 12, 20]));
        }
        assert_eq!(read("1k..4k"), Some(vec![1024, 2048, 4096]));
        for bad in ["", ",", "0", "-8", "1,024", "1...4m", "8..", "4k..1k", "8x", "1e30", "nan", "8 16"] {
            assert_eq!(read(bad), None, "{bad}");
        }
    }

    #[test]
    fn operations_are_read_as_people_type_them() {
        let read = |text| operations(text).map(|list| list.0.concat()).ok();
        assert_eq!(read("All_Reduce, ping-pong,bcast"), Some(vec![AllReduce, PingPong, Broadcast]));
        assert_eq!(read("one_sided"), Some(GROUPS[1].1.to_vec()));
        assert_eq!(read("shuffle"), None);
        let mut all = read("all").unwrap();
        all.sort();
        assert_eq!(all, Operation::ALL);
    }
}
