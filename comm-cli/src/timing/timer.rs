//! Times batches on any team: with the harness where that can be had, and otherwise between barriers.

use std::thread;
use std::time::{Duration, Instant};

use comm_mpi::internal::Direct;
use unicomm::{Error, Op, Result, Team};

use super::harness::SHORTEST_BATCH;
use super::{BATCHES, Harness, Placement, Rounds};

/// Ranks leave a barrier up to a latency of the network apart, which this hides.
const SHORTEST_BATCH_BETWEEN_BARRIERS: Duration = Duration::from_millis(5);

/// Crossings that differ by more than this factor during a turn show that the cores were moved.
const MOVED: f64 = 1.6;

/// How many such turns in a row are dropped before one is kept all the same.
const MOST_DROPPED: usize = 10;

/// A run has seen two placements if its crossings are this factor apart. Noise alone stays well below it.
const APART: f64 = 2.5;

/// One batch of each contender, one after the other and under one placement.
#[derive(Clone, Debug, PartialEq)]
pub struct Turn {
    /// The seconds that a flag took between the two cores meanwhile, if the ranks are pinned.
    pub crossing: Option<f64>,
    /// The seconds of each contender's round, as the mean over its batch.
    pub seconds: Vec<f64>,
}

/// Tells near from far by the crossings of a whole run, since no fixed limit suits every processor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Boundary(f64);

impl Boundary {
    /// `None` if the cores kept one placement. The lowest and highest twentieth do not count.
    pub fn among(mut crossings: Vec<f64>) -> Option<Self> {
        crossings.sort_by(f64::total_cmp);
        let outliers = crossings.len().div_ceil(20);
        let (low, high) = (crossings.get(outliers)?, crossings.iter().nth_back(outliers)?);
        (high / low >= APART).then(|| Self((low * high).sqrt()))
    }

    /// The placement under which a flag takes this many seconds.
    pub fn placement(self, crossing: f64) -> Placement {
        if crossing > self.0 { Placement::Far } else { Placement::Near }
    }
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

    /// Times a batch of each contender. Its number of `rounds` is first raised until that is long enough.
    pub fn turn(&mut self, contenders: &mut [Rounds<'_>], rounds: &mut [u64]) -> Result<Turn> {
        let mut dropped = 0;
        loop {
            let (mut crossings, mut seconds) = (Vec::from_iter(self.crossing()?), Vec::new());
            for (work, rounds) in contenders.iter_mut().zip(&mut *rounds) {
                seconds.push(self.batch(work, rounds)?);
                crossings.extend(self.crossing()?);
            }
            crossings.sort_by(f64::total_cmp);
            match crossings[..] {
                [least, .., most] if most > MOVED * least && dropped < MOST_DROPPED => dropped += 1,
                _ => return Ok(Turn { crossing: crossings.get(crossings.len() / 2).copied(), seconds }),
            }
        }
    }

    /// Warms up, and gives the seconds of a round in each of a few batches.
    pub fn measure(&mut self, work: &mut Rounds<'_>) -> Result<Vec<f64>> {
        let mut rounds = 1;
        work.run(rounds)?;
        (0..BATCHES).map(|_| self.batch(work, &mut rounds)).collect()
    }

    /// Drives MPI until every rank has left its calls, because it may hold data back that a peer waits for.
    pub fn settle(&self) -> Result<()> {
        let Some(mpi) = &self.mpi else { return Ok(()) };
        self.team.scope(|scope| {
            let barrier = scope.barrier()?;
            while !barrier.test()? {
                mpi.progress()?;
                thread::yield_now();
            }
            barrier.wait()
        })
    }

    fn crossing(&mut self) -> Result<Option<f64>> {
        self.harness.as_mut().map(Harness::crossing).transpose()
    }

    fn batch(&mut self, work: &mut Rounds<'_>, rounds: &mut u64) -> Result<f64> {
        loop {
            // Whatever ran before has filled the caches with its own buffers.
            work.run(*rounds / 8)?;
            self.settle()?;
            let (elapsed, shortest) = match &mut self.harness {
                Some(harness) => (harness.elapsed(work, *rounds)?, SHORTEST_BATCH),
                None => (self.between_barriers(work, *rounds)?, SHORTEST_BATCH_BETWEEN_BARRIERS),
            };
            if elapsed >= shortest {
                return Ok(elapsed.as_secs_f64() / *rounds as f64);
            }
            // With a margin, so that the quicker of later batches are not the ones to be thrown away.
            let factor = (1.5 * shortest.div_duration_f64(elapsed)).min(64.0);
            *rounds = (*rounds as f64 * factor).ceil() as u64;
        }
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
