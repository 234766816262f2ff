//! What the two programs share: their command line, and what they report to the comparison.

pub(crate) mod footprint;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

const USAGE: &str = "usage: heat SIZE STEPS | sort KEYS TIMES | footprint STARTED_AT STARTED_BY";

#[derive(Clone, Copy)]
pub(crate) enum Task {
    Heat {
        size: usize,
        steps: usize,
    },
    /// Sorts that many different sets of keys, so that no branch predictor learns one.
    Sort {
        total: usize,
        times: usize,
    },
    Footprint(footprint::Start),
}

impl Task {
    pub(crate) fn from_arguments() -> Result<Self, &'static str> {
        let arguments =
            Vec::from_iter(std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()));
        let [name, first, second] = &arguments[..] else { return Err(USAGE) };
        match (name.as_str(), first.parse(), second.parse()) {
            ("heat", Ok(size @ 1..), Ok(steps @ 1..)) => Ok(Self::Heat { size, steps }),
            ("sort", Ok(total), Ok(times @ 1..)) => Ok(Self::Sort { total, times }),
            ("footprint", Ok(at), Ok(by)) => Ok(Self::Footprint(footprint::Start { at, by })),
            _ => Err(USAGE),
        }
    }
}

/// Gives this rank a core of its own, unless there are too few or its launcher has done so.
pub(crate) fn bind(rank: usize, ranks: usize) -> std::io::Result<()> {
    let allowed = sched_getaffinity(None)?;
    let cores = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)));
    if cores.len() >= ranks {
        let mut own = CpuSet::new();
        own.set(cores[rank]);
        sched_setaffinity(None, &own)?;
    }
    Ok(())
}

/// This rank's keys for each of the sorts.
pub(crate) fn keys_of(rank: usize, ranks: usize, total: usize, times: usize) -> Vec<Vec<u64>> {
    let keys =
        |time| (time * total + rank..(time + 1) * total).step_by(ranks).map(crate::keys::key).collect();
    (0..times).map(keys).collect()
}

/// Rank 0 prints the time, and a hash of the whole result by which the programs are compared.
pub(crate) fn report(solving: Duration, result: impl Iterator<Item = u64>) {
    let mut hasher = DefaultHasher::new();
    result.for_each(|word| word.hash(&mut hasher));
    println!("solve {}\nresult {:016x}", solving.as_secs_f64(), hasher.finish());
}
