//! The communication: ranks share samples of their keys, and then send each key to its owner.

use unicomm::Team;

use crate::keys::{count_runs, sample};

/// Takes this rank's keys, and gives back its part of everybody's, in order.
pub(crate) fn sort(world: &Team, mut keys: Vec<u64>) -> unicomm::Result<Vec<u64>> {
    keys.sort_unstable();

    // A sample of everybody's keys decides which rank gets which.
    let own_samples = sample(&keys);
    let counts = lengths_on_every_rank(world, &own_samples)?;
    let mut samples = vec![0; counts.iter().sum()];
    world.all_gather_varying(&own_samples, &mut samples, &counts)?;
    let send_counts = count_runs(&keys, samples, world.size());

    // Each rank learns how many keys are coming from every other, and then gets them.
    let mut receive_counts = vec![0; world.size()];
    world.all_to_all(&send_counts, &mut receive_counts)?;
    let mut mine = vec![0; receive_counts.iter().sum()];
    world.all_to_all_varying(&keys, &send_counts, &mut mine, &receive_counts)?;

    // The stable sort finds the sorted runs and merges them.
    mine.sort();
    Ok(mine)
}

pub(crate) fn lengths_on_every_rank(world: &Team, keys: &[u64]) -> unicomm::Result<Vec<usize>> {
    let mut lengths = vec![0; world.size()];
    world.all_gather(&[keys.len()], &mut lengths)?;
    Ok(lengths)
}
