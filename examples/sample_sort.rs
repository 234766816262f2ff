//! Sorts keys that are spread over the ranks: rank 0 ends with the lowest, rank 1 the next, and so on.
//!
//!     UNICOMM_RANKS=4 cargo run --release --example sample_sort -- [KEYS]

use std::env;
use std::error::Error;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::process::ExitCode;
use std::time::Instant;

use unicomm::Team;

/// More samples share the keys out more evenly.
const SAMPLES_PER_RANK: usize = 64;

/// Rank 0 holds every key twice for the check.
const MOST_KEYS: usize = 200_000_000;

fn main() -> ExitCode {
    if let Err(error) = run() {
        eprintln!("sample_sort: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run() -> Result<(), Box<dyn Error>> {
    let total = total_from_arguments()?;
    let world = unicomm::init()?;
    let (me, ranks) = (world.rank(), world.size());
    let keys = (me..total).step_by(ranks).map(key).collect();

    world.barrier()?;
    let start = Instant::now();
    let sorted = sort(&world, keys)?;
    let counts = lengths_on_every_rank(&world, &sorted)?;
    let elapsed = start.elapsed();

    let mut all = vec![0; if me == 0 { total } else { 0 }];
    world.gather_varying(&sorted, &mut all, &counts, 0)?;
    world.finalize()?;

    if me == 0 {
        println!("Sorted {total} keys in {elapsed:.2?}; the ranks hold {counts:?}");
        let mut expected: Vec<_> = (0..total).map(key).collect();
        expected.sort_unstable();
        if all != expected {
            return Err("the order differs from a serial run".into());
        }
        println!("Every key matches a serial run");
    }
    Ok(())
}

/// Takes this rank's keys, and gives back its part of everybody's, in order.
fn sort(world: &Team, mut keys: Vec<u64>) -> unicomm::Result<Vec<u64>> {
    keys.sort_unstable();

    // The splitters cut the keys into a run for each rank.
    let mut send_counts = Vec::new();
    let mut rest = &keys[..];
    for splitter in choose_splitters(world, &keys)? {
        let count = rest.partition_point(|&key| key < splitter);
        send_counts.push(count);
        rest = &rest[count..];
    }
    send_counts.push(rest.len());

    // Each rank learns how many keys are coming from every other, and then gets them.
    let mut receive_counts = vec![0; world.size()];
    world.all_to_all(&send_counts, &mut receive_counts)?;
    let mut mine = vec![0; receive_counts.iter().sum()];
    world.all_to_all_varying(&keys, &send_counts, &mut mine, &receive_counts)?;

    // The stable sort finds the sorted runs and merges them.
    mine.sort();
    Ok(mine)
}

/// The lowest key that each rank but the first will hold, judged from a sample of everybody's keys.
fn choose_splitters(world: &Team, sorted: &[u64]) -> unicomm::Result<Vec<u64>> {
    let mine: Vec<_> = sorted.iter().copied().step_by(sorted.len() / SAMPLES_PER_RANK + 1).collect();
    let counts = lengths_on_every_rank(world, &mine)?;
    let mut samples = vec![0; counts.iter().sum()];
    world.all_gather_varying(&mine, &mut samples, &counts)?;
    samples.sort_unstable();

    let splitter = |rank| samples.get(rank * samples.len() / world.size()).copied().unwrap_or(0);
    Ok((1..world.size()).map(splitter).collect())
}

fn lengths_on_every_rank(world: &Team, keys: &[u64]) -> unicomm::Result<Vec<usize>> {
    let mut lengths = vec![0; world.size()];
    world.all_gather(&[keys.len()], &mut lengths)?;
    Ok(lengths)
}

/// A hash of the key's number, squared so that keys crowd at the low end and have to be sampled.
fn key(number: usize) -> u64 {
    (BuildHasherDefault::<DefaultHasher>::new().hash_one(number) >> 32).pow(2)
}

fn total_from_arguments() -> Result<usize, String> {
    match &env::args_os().skip(1).collect::<Vec<_>>()[..] {
        [] => Ok(10_000_000),
        [text] => match text.to_string_lossy().parse() {
            Ok(total @ ..=MOST_KEYS) => Ok(total),
            _ => Err(format!("KEYS must be a whole number up to {MOST_KEYS}, not {text:?}")),
        },
        _ => Err("too many arguments; usage: sample_sort [KEYS]".into()),
    }
}
