//! A task farm under tokio. Rank 0 hands out ranges of numbers, and each rank, itself too, finds the primes in one
//! range after another. Later ranges take longer, so a rank gets its next only when it has answered.
//!
//!     UNICOMM_RANKS=4 cargo run --release --example farm -- [LIMIT]

use std::env;
use std::error::Error;
use std::process::ExitCode;
use std::time::Instant;

use tokio::task::{JoinSet, spawn_blocking};
use unicomm::Team;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The tags. A task is the two ends of a range, or nothing when all have been handed out.
const TASK: u32 = 0;
const ANSWER: u32 = 1;

const TASKS: u64 = 200;

fn main() -> ExitCode {
    if let Err(error) = run() {
        eprintln!("farm: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run() -> Result<()> {
    let limit = limit_from_arguments()?;
    // This comes before the runtime's threads, since it may start the other ranks.
    let world = unicomm::init()?;
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;

    let start = Instant::now();
    let (found, ()) = runtime.block_on(async { tokio::try_join!(hand_out(&world, limit), work(&world)) })?;
    let elapsed = start.elapsed();
    world.finalize()?;

    if let Some(Found { primes, tasks }) = found {
        println!("{} primes below {limit} (ranks: {}, time: {elapsed:.2?})", primes.len(), tasks.len());
        println!("Tasks on each rank: {tasks:?}");
        if primes != sieve(limit) {
            return Err("the primes differ from a serial run".into());
        }
        println!("The list matches a serial run");
    }
    Ok(())
}

struct Found {
    primes: Vec<u64>,
    /// How many each rank has done.
    tasks: Vec<usize>,
}

/// On rank 0, keeps every rank busy until all ranges are done.
async fn hand_out(world: &Team, limit: u64) -> Result<Option<Found>> {
    if world.rank() != 0 {
        return Ok(None);
    }
    let mut ranges = (0..TASKS).map(|task| vec![limit * task / TASKS, limit * (task + 1) / TASKS]);
    let mut assign = |rank: usize, answers: &mut JoinSet<_>| -> Result<()> {
        let task = ranges.next().unwrap_or_default();
        if !task.is_empty() {
            // A request is a future of its own, which borrows nothing.
            answers.spawn(world.start_recv::<u64>(rank, ANSWER)?);
        }
        // The send goes on without its request.
        world.start_send(task, rank, TASK)?;
        Ok(())
    };

    let (mut answers, mut found) =
        (JoinSet::new(), Found { primes: Vec::new(), tasks: vec![0; world.size()] });
    (0..world.size()).try_for_each(|rank| assign(rank, &mut answers))?;
    while let Some(answer) = answers.join_next().await {
        let (primes, status) = answer??;
        assign(status.source, &mut answers)?;
        found.primes.extend(primes);
        found.tasks[status.source] += 1;
    }
    found.primes.sort_unstable();
    Ok(Some(found))
}

/// Does tasks until there are none. They run on another thread, so that rank 0 can hand out more meanwhile.
async fn work(world: &Team) -> Result<()> {
    while let [from, to] = world.start_recv::<u64>(0, TASK)?.await?.0[..] {
        let primes =
            spawn_blocking(move || Vec::from_iter((from..to).filter(|&number| is_prime(number)))).await?;
        world.start_send(primes, 0, ANSWER)?.await?;
    }
    Ok(())
}

fn is_prime(number: u64) -> bool {
    number >= 2 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}

fn sieve(limit: u64) -> Vec<u64> {
    let (mut is_multiple, mut primes) = (vec![false; limit as usize], Vec::new());
    for number in 2..is_multiple.len() {
        if !is_multiple[number] {
            primes.push(number as u64);
            is_multiple.iter_mut().step_by(number).for_each(|flag| *flag = true);
        }
    }
    primes
}

fn limit_from_arguments() -> Result<u64> {
    match &env::args_os().skip(1).collect::<Vec<_>>()[..] {
        [] => Ok(1_000_000),
        [text] => match text.to_string_lossy().parse::<u32>() {
            Ok(limit) => Ok(limit.into()),
            Err(_) => Err(format!("LIMIT must be a whole number below 2^32, not {text:?}").into()),
        },
        _ => Err("too many arguments; usage: farm [LIMIT]".into()),
    }
}
