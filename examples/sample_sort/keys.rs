//! The keys, and what a rank does with them on its own.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

/// More samples share the keys out more evenly.
const SAMPLES_PER_RANK: usize = 64;

/// A hash of the key's number, squared so that keys crowd at the low end and have to be sampled.
pub(crate) fn key(number: usize) -> u64 {
    (BuildHasherDefault::<DefaultHasher>::new().hash_one(number) >> 32).pow(2)
}

pub(crate) fn sample(sorted: &[u64]) -> Vec<u64> {
    sorted.iter().copied().step_by(sorted.len() / SAMPLES_PER_RANK + 1).collect()
}

/// Cuts the keys into a run for each rank, at splitters taken from everybody's samples, and counts each run.
pub(crate) fn count_runs(sorted: &[u64], mut samples: Vec<u64>, ranks: usize) -> Vec<usize> {
    samples.sort_unstable();
    let mut counts = Vec::new();
    let mut rest = sorted;
    for rank in 1..ranks {
        let splitter = samples.get(rank * samples.len() / ranks).copied().unwrap_or(0);
        let count = rest.partition_point(|&key| key < splitter);
        counts.push(count);
        rest = &rest[count..];
    }
    counts.push(rest.len());
    counts
}
