//! Collects the times that the programs report, and reduces them to medians.

use std::collections::BTreeMap;

use comm_cli::timing::{Case, Operation, Placement};

use crate::matching::MATCHING;

/// With fewer samples than this, a median says too little to be shown.
pub(crate) const FEWEST: usize = 3;

/// What a time is the time of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Measurement {
    Pair(Placement, Case),
    /// One of the names in [`MATCHING`].
    Matching(&'static str),
    Start,
    /// No time, but the percent of a core that a rank uses.
    Idle {
        is_waiting: bool,
    },
}

/// Microseconds, by measurement and program.
#[derive(Debug, Default)]
pub(crate) struct Samples {
    times: BTreeMap<(Measurement, &'static str), Vec<f64>>,
    /// Whether all batches count as near.
    pub(crate) has_one_placement: bool,
}

impl Samples {
    pub(crate) fn add(&mut self, program: &'static str, measurement: Measurement, microseconds: f64) {
        self.times.entry((measurement, program)).or_default().push(microseconds);
    }

    /// Takes the batches from a program's output, where a library may have put lines of its own.
    pub(crate) fn read(&mut self, program: &'static str, output: &str) {
        for (measurement, microseconds) in output.lines().filter_map(parse) {
            self.add(program, measurement, microseconds);
        }
    }

    pub(crate) fn median(&self, program: &'static str, measurement: Measurement) -> Option<f64> {
        let mut times =
            self.times.get(&(measurement, program)).filter(|times| times.len() >= FEWEST)?.clone();
        times.sort_by(f64::total_cmp);
        Some(times[(times.len() - 1) / 2].midpoint(times[times.len() / 2]))
    }
}

fn parse(line: &str) -> Option<(Measurement, f64)> {
    if let Some((state, percent)) = line.strip_prefix("idle ").and_then(|rest| rest.split_once(' ')) {
        return Some((Measurement::Idle { is_waiting: state == "waiting" }, percent.parse().ok()?));
    }
    let [operation, count, placement, time] = line.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    let count = count.parse().ok()?;
    let measurement = if placement == "unpinned" {
        Measurement::Matching(MATCHING.iter().find(|names| names.0 == operation)?.0)
    } else {
        Measurement::Pair(Placement::named(placement)?, Operation::named(operation)?.of(count))
    };
    Some((measurement, time.parse().ok()?))
}
