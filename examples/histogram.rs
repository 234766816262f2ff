//! A histogram whose bins are spread over the ranks, and which every rank fills by atomic adds.
//!
//!     UNICOMM_RANKS=4 cargo run --release --example histogram -- [THROWS]

use std::env;
use std::error::Error;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::process::ExitCode;
use std::time::Instant;

use unicomm::Team;

/// A throw is of this many coins, and its bin is the number of heads.
const COINS: usize = 16;
const BINS: usize = COINS + 1;

fn main() -> ExitCode {
    if let Err(error) = run() {
        eprintln!("histogram: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run() -> Result<(), Box<dyn Error>> {
    let throws = throws_from_arguments()?;
    let world = unicomm::init()?;
    let (me, ranks) = (world.rank(), world.size());

    let start = Instant::now();
    let counts = count(&world, throws)?;
    let elapsed = start.elapsed();
    world.finalize()?;

    if me == 0 {
        println!("Heads in {throws} throws of {COINS} coins (ranks: {ranks}, time: {elapsed:.2?})");
        let tallest = counts.iter().copied().fold(1, u64::max);
        for (heads, count) in counts.iter().enumerate() {
            println!("{heads:>2} {count:>10} {}", "#".repeat((50 * count / tallest) as usize));
        }
        if counts != count_serially(throws) {
            return Err("the counts differ from a serial run".into());
        }
        println!("Every bin matches a serial run");
    }
    Ok(())
}

/// Shares the throws out, and gives every rank the whole histogram.
fn count(world: &Team, throws: usize) -> unicomm::Result<Vec<u64>> {
    let (me, ranks) = (world.rank(), world.size());

    // Bins are dealt out like cards. A bin's owner takes no part when another rank adds to it.
    let bins = world.alloc_atomic::<u64>(BINS.div_ceil(ranks))?;
    let bin = |heads: usize| bins.at(heads % ranks, heads / ranks);

    for throw in (me..throws).step_by(ranks) {
        world.atomic_add(bin(heads_in(throw)), 1)?;
    }

    // After the barrier, every rank's adds have landed.
    world.barrier()?;
    (0..BINS).map(|heads| world.load(bin(heads))).collect()
}

fn count_serially(throws: usize) -> Vec<u64> {
    let mut counts = vec![0; BINS];
    for throw in 0..throws {
        counts[heads_in(throw)] += 1;
    }
    counts
}

/// The coins are the bits of a hash of the throw's number, so it does not matter who makes it.
fn heads_in(throw: usize) -> usize {
    let bits = BuildHasherDefault::<DefaultHasher>::new().hash_one(throw);
    (bits % (1 << COINS)).count_ones() as usize
}

fn throws_from_arguments() -> Result<usize, String> {
    match &env::args_os().skip(1).collect::<Vec<_>>()[..] {
        [] => Ok(10_000_000),
        [text] => {
            text.to_string_lossy().parse().map_err(|_| format!("THROWS must be a whole number, not {text:?}"))
        }
        _ => Err("too many arguments; usage: histogram [THROWS]".into()),
    }
}
