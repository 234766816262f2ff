//! Times a small all-reduce on more ranks than there are cores.

use std::time::Instant;

use unicomm::{Op, Result, Team};

use super::BATCHES;
use super::data::{Data, Fresh};

/// Long enough for a batch to span many of the scheduler's time slices.
const SHORTEST_BATCH_SECONDS: f64 = 0.05;

/// The seconds that an all-reduce of 8 bytes takes, in each of a few batches. Collective.
///
/// Ranks that share a core cannot meet by spinning and have no placement, so they are not pinned,
/// meet in a barrier, and take the slowest rank's time.
pub fn crowded_all_reduce(team: &Team) -> Result<Vec<f64>> {
    let mut data = [1.0; 2];
    let mut batch = |rounds: u32| -> Result<f64> {
        team.barrier()?;
        let start = Instant::now();
        for _ in 0..rounds {
            team.all_reduce(Fresh.write_terms(&mut data), Op::Sum)?;
            Fresh.read_sums(&data);
        }
        let mut seconds = [start.elapsed().as_secs_f64()];
        team.all_reduce(&mut seconds, Op::Max)?;
        Ok(seconds[0])
    };
    let mut rounds = 2;
    batch(rounds)?;
    while batch(rounds)? < SHORTEST_BATCH_SECONDS {
        rounds *= 2;
    }
    (0..BATCHES).map(|_| Ok(batch(rounds)? / f64::from(rounds))).collect()
}
