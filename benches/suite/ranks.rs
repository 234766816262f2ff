//! The ranks' side of a `Job`: answers questions from stdin on stdout, a line each.
//!
//! | Question | Answer |
//! |---|---|
//! | `placement` | `near` or `far` |
//! | `time OPERATION BYTES COUNT PLACEMENT` | the nanoseconds, and whether placements were mixed |

use std::io;
use std::time::Duration;

use anyhow::{Context, Result};
use comm_cli::timing::{Buffers, Case, Harness, Operation, Placement, Rounds};
use unicomm::Team;

/// The first argument with which this executable is a rank of a job, and not criterion.
pub(crate) const FLAG: &str = "--as-rank";

/// How many batches of one case may be dropped before those of the other placement are taken too.
const MOST_DROPPED: u32 = 500;

pub(crate) fn run() -> Result<()> {
    let world = unicomm::init()?;
    serve(&world)?;
    Ok(world.finalize()?)
}

fn serve(world: &Team) -> Result<()> {
    let mut harness = Harness::start(world)?;
    let mut buffers = Buffers::new(Case::SIZES.into_iter().fold(0, usize::max));
    let mut question = next_question(world)?;
    while !question.is_empty() {
        if question == "placement" {
            question = answer(world, harness.placement()?.name())?;
            continue;
        }
        // A case is set up once for all its samples, so that none pays for fresh pages.
        let (case, ..) = parse(&question).with_context(|| format!("`{question}` is no question"))?;
        let mut work = buffers.prepare(world, case)?;
        let batch_rounds = harness.calibrate(&mut work)?;
        let mut sampler = Sampler { harness: &mut harness, work, batch_rounds, dropped: 0 };
        while let Some((_, operations, placement)) = parse(&question).filter(|asked| asked.0 == case) {
            let rounds = operations.div_ceil(case.operation.per_round() as u64);
            let (elapsed, is_mixed) = sampler.time(rounds, placement)?;
            let share = operations as f64 / (rounds as f64 * case.operation.per_round() as f64);
            question = answer(world, &format!("{} {is_mixed}", elapsed.mul_f64(share).as_nanos()))?;
        }
    }
    Ok(())
}

/// Makes criterion's samples out of the engine's batches.
struct Sampler<'a> {
    harness: &'a mut Harness,
    work: Rounds<'a>,
    batch_rounds: u64,
    dropped: u32,
}

impl Sampler<'_> {
    /// The time of `rounds` rounds, and whether any of it was measured under another placement.
    ///
    /// Only whole batches are run, since the barriers would show in a shorter one.
    fn time(&mut self, rounds: u64, placement: Placement) -> Result<(Duration, bool)> {
        let (mut done, mut elapsed, mut is_mixed) = (0, Duration::ZERO, false);
        while done < rounds {
            match self.harness.batch(&mut self.work, self.batch_rounds)? {
                Some(batch) if batch.placement == placement || self.dropped >= MOST_DROPPED => {
                    done += batch.rounds;
                    elapsed += batch.elapsed;
                    is_mixed |= batch.placement != placement;
                }
                _ => self.dropped += 1,
            }
        }
        Ok((elapsed.mul_f64(rounds as f64 / done as f64), is_mixed))
    }
}

fn parse(question: &str) -> Option<(Case, u64, Placement)> {
    let ["time", operation, bytes, count, placement] = question.split(' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    let case = Operation::named(operation)?.of(bytes.parse().ok()?);
    Some((case, count.parse().ok().filter(|&count| count > 0)?, Placement::named(placement)?))
}

/// Answers a question and waits for the next.
fn answer(world: &Team, answer: &str) -> Result<String> {
    if world.rank() == 0 {
        println!("{answer}");
    }
    next_question(world)
}

/// The next line of rank 0's input, on both ranks. It is empty at the end.
fn next_question(world: &Team) -> Result<String> {
    if world.rank() == 1 {
        return Ok(String::from_utf8(world.recv_vec(0, 0)?.0)?);
    }
    let question = io::stdin().lines().next().transpose()?.unwrap_or_default();
    world.send(question.as_bytes(), 1, 0)?;
    Ok(question)
}
