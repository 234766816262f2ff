//! Times batches on any team: with the harness where that can be had, and otherwise between barriers.

use std::thread;
use std::time::{Duration, Instant};

use comm_mpi::internal::Direct;
use unicomm::{Error, Op, Result, Team};

use super::harness::SHORTEST_BATCH;
use super::{Harness, Placement, Rounds};

/// Ranks leave a barrier up to a latency of the network apart, which this hides.
const SHORTEST_BATCH_BETWEEN_BARRIERS: Duration = Duration::from_millis(5);

/// How many batches in a row may lose their placement before one is timed without.
const MOST_DROPPED: usize = 20;

/// The time of one round, as the mean over a batch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sample {
    /// How the cores lay, if that is known.
    pub placement: Option<Placement>,
    /// The time.
    pub seconds: f64,
}

/// One rank's end of the timer. Every method is collective, and gives all ranks the same.
#[derive(Debug)]
pub struct Timer<'a> {
    team: &'a Team,
    harness: Option<Harness>,
    mpi: Option<Direct<'a>>,
}

impl<'a> Timer<'a> {
    /// A timer that takes the slowest rank's time after a barrier. `mpi` is the library of some rounds, if any.
    pub fn new(team: &'a Team, mpi: Option<Direct<'a>>) -> Self {
        Self { team, harness: None, mpi }
    }

    /// Changes to the [`Harness`], if the team is two ranks on one node that can have a core each.
    pub fn pin(&mut self) -> Result<()> {
        match Harness::start(self.team) {
            Err(Error::InvalidArgument { .. }) => Ok(()),
            outcome => outcome.map(|harness| self.harness = Some(harness)),
        }
    }

    /// Times one batch of `rounds` rounds, and first raises that number until a batch is long enough.
    pub fn sample(&mut self, work: &mut Rounds<'_>, rounds: &mut u64) -> Result<Sample> {
        let mut dropped = 0;
        loop {
            // Whatever ran before has filled the caches with its own buffers.
            work.run(*rounds / 8)?;
            self.settle()?;
            let (placement, elapsed, shortest) =
                match self.harness.as_mut().filter(|_| dropped < MOST_DROPPED) {
                    None => (None, self.between_barriers(work, *rounds)?, SHORTEST_BATCH_BETWEEN_BARRIERS),
                    Some(harness) => match harness.batch(work, *rounds)? {
                        Some(batch) => (Some(batch.placement), batch.elapsed, SHORTEST_BATCH),
                        None => {
                            dropped += 1;
                            continue;
                        }
                    },
                };
            if elapsed >= shortest {
                return Ok(Sample { placement, seconds: elapsed.as_secs_f64() / *rounds as f64 });
            }
            // With a margin, so that the quicker of later batches are not the ones to be thrown away.
            let factor = (1.5 * shortest.div_duration_f64(elapsed)).min(64.0);
            *rounds = (*rounds as f64 * factor).ceil() as u64;
        }
    }

    /// Drives MPI until every rank has left its calls, because it may hold data back that a peer waits for.
    pub fn settle(&self) -> Result<()> {
        let Some(mpi) = &self.mpi else { return Ok(()) };
        self.team.scope(|scope| {
            let meeting = scope.barrier()?;
            while !meeting.test()? {
                mpi.progress()?;
                thread::yield_now();
            }
            meeting.wait()
        })
    }

    fn between_barriers(&self, work: &mut Rounds<'_>, rounds: u64) -> Result<Duration> {
        self.team.barrier()?;
        let start = Instant::now();
        work.run(rounds)?;
        let mut nanoseconds = [start.elapsed().as_nanos() as u64];
        self.settle()?;
        self.team.all_reduce(&mut nanoseconds, Op::Max)?;
        Ok(Duration::from_nanos(nanoseconds[0]))
    }
}
