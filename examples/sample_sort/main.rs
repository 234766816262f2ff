//! Sorts keys that are spread over the ranks: rank 0 ends with the lowest, rank 1 the next, and so on.
//!
//!     UNICOMM_RANKS=4 cargo run --release --example sample_sort -- [KEYS]

mod keys;
mod sort;

use std::env;
use std::error::Error;
use std::process::ExitCode;
use std::time::Instant;

use keys::key;
use sort::{lengths_on_every_rank, sort};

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
