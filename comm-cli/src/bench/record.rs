//! The stored form of a run, which docs/bench.md describes. Files of every version must open for good.
//!
//! So a field is never renamed, and one that is added needs a default. Names are text and not enums, which
//! lets this version open files with the operations and libraries of later ones.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::Read;
use std::path::Path;

use comm_cli::timing::{Case, Placement, Turn};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(super) const FORMAT: &str = "unicomm-bench";
/// Rises only when a field is removed or changes its meaning.
pub(super) const VERSION: u32 = 1;

pub(super) const UNICOMM: &str = "unicomm";
pub(super) const MPI: &str = "mpi";

/// Beyond any real run. It keeps a wrong path, such as a device, from filling the memory.
const LONGEST_FILE: u64 = 256 << 20;

#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Record {
    pub(super) format: String,
    pub(super) version: u32,
    pub(super) start_unix_seconds: u64,
    pub(super) device: String,
    pub(super) optimized: bool,
    pub(super) libraries: Vec<Library>,
    pub(super) nodes: Vec<Node>,
    pub(super) link: Option<Library>,
    pub(super) pair: Option<[usize; 2]>,
    pub(super) settings: BTreeMap<String, String>,
    pub(super) results: Vec<Measurement>,
}

#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Library {
    pub(super) name: String,
    pub(super) version: Option<String>,
    pub(super) path: Option<String>,
}

#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Node {
    pub(super) host: String,
    pub(super) system: String,
    pub(super) cpu: Option<String>,
    /// The CPUs that any of its ranks may run on.
    pub(super) allowed_cpus: usize,
    pub(super) ranks: Vec<usize>,
    pub(super) gpus: Vec<Gpu>,
}

#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Gpu {
    pub(super) rank: usize,
    pub(super) name: String,
    pub(super) uuid: String,
    pub(super) driver: String,
}

/// The batches of one library in one case, under one placement. Times are per operation.
#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Measurement {
    pub(super) operation: String,
    pub(super) bytes: usize,
    pub(super) library: String,
    pub(super) placement: Option<String>,
    pub(super) crossing_seconds: Option<f64>,
    pub(super) batches: usize,
    pub(super) median_seconds: f64,
    pub(super) min_seconds: f64,
    pub(super) lower_quartile_seconds: f64,
    pub(super) upper_quartile_seconds: f64,
    pub(super) max_seconds: f64,
    /// This and the next follow from the median, and are written for other programs.
    bytes_per_second: f64,
    operations_per_second: f64,
}

impl Measurement {
    /// The contenders are unicomm and then MPI. There is at least one turn.
    pub(super) fn of(case: Case, contender: usize, placement: Option<Placement>, turns: &[Turn]) -> Self {
        let seconds: Vec<_> =
            turns.iter().map(|turn| turn.seconds[contender] / case.operation.per_round() as f64).collect();
        let crossings: Option<Vec<_>> = turns.iter().map(|turn| turn.crossing).collect();
        let crossing_seconds = crossings.map(|crossings| quantile(&crossings, 0.5));
        let quantile = |share| quantile(&seconds, share);
        Self {
            operation: case.operation.name().to_owned(),
            bytes: case.bytes,
            library: [UNICOMM, MPI][contender].to_owned(),
            placement: placement.map(|placement| placement.name().to_owned()),
            crossing_seconds,
            batches: seconds.len(),
            median_seconds: quantile(0.5),
            min_seconds: quantile(0.0),
            lower_quartile_seconds: quantile(0.25),
            upper_quartile_seconds: quantile(0.75),
            max_seconds: quantile(1.0),
            bytes_per_second: rounded(case.bytes as f64 / quantile(0.5)),
            operations_per_second: rounded(1.0 / quantile(0.5)),
        }
    }
}

/// `values` is not empty.
pub(super) fn quantile(values: &[f64], share: f64) -> f64 {
    let (mut sorted, at) = (values.to_vec(), share * (values.len() - 1) as f64);
    sorted.sort_by(f64::total_cmp);
    let (below, above) = (sorted[at as usize], sorted[at.ceil() as usize]);
    rounded(below + (above - below) * at.fract())
}

/// To six digits, which is more than any run repeats.
fn rounded(value: f64) -> f64 {
    format!("{value:.5e}").parse().unwrap_or(value)
}

impl Record {
    pub(super) fn json(&self) -> String {
        serde_json::to_string_pretty(self).expect("it holds only text, numbers and lists") + "\n"
    }

    pub(super) fn read(path: &Path) -> Result<Self, String> {
        let mut text = String::new();
        let read = File::open(path).and_then(|file| file.take(LONGEST_FILE).read_to_string(&mut text));
        read.map_err(|error| error.to_string())?;
        let text = text.trim_start_matches('\u{feff}');

        let value: Value = serde_json::from_str(text).map_err(|error| format!("it is not JSON: {error}"))?;
        if value["format"] != FORMAT {
            return Err(format!(
                "it was not written by `unicomm bench --json`: its \"format\" is not {FORMAT:?}"
            ));
        }
        if let Some(version) = value["version"].as_u64().filter(|&version| version != u64::from(VERSION)) {
            return Err(format!(
                "it has version {version}, and this unicomm reads version {VERSION}; use a newer one"
            ));
        }
        // From the text again, so that an error has its line.
        let record: Self = serde_json::from_str(text).map_err(|error| error.to_string())?;
        let mut seen = HashSet::new();
        for (number, result) in record.results.iter().enumerate() {
            let times = [result.lower_quartile_seconds, result.median_seconds, result.upper_quartile_seconds];
            if !times.is_sorted() || times.iter().any(|time| !(1e-15..1e9).contains(time)) {
                return Err(format!(
                    "in results[{number}], the median and quartiles are not rising times above zero"
                ));
            }
            if record.libraries.iter().all(|library| library.name != result.library) {
                return Err(format!(
                    "results[{number}] is of {:?}, which is not in \"libraries\"",
                    result.library
                ));
            }
            if !seen.insert((&result.operation, result.bytes, &result.library, &result.placement)) {
                return Err(format!(
                    "results[{number}] repeats the case, library and placement of an earlier one"
                ));
            }
        }
        Ok(record)
    }
}

#[cfg(test)]
mod tests {
    use comm_cli::timing::Operation;

    use super::*;

    #[test]
    fn batches_give_their_quartiles_and_rates() {
        let turns =
            [14.0, 2.0, 6.0, 4.0].map(|round| Turn { crossing: Some(round), seconds: vec![0.5, round] });
        let it = Measurement::of(Operation::PingPong.of(100), 1, None, &turns);
        assert_eq!((it.library.as_str(), it.crossing_seconds), (MPI, Some(5.0)));
        assert_eq!((it.batches, it.min_seconds, it.median_seconds, it.max_seconds), (4, 1.0, 2.5, 7.0));
        assert_eq!((it.lower_quartile_seconds, it.upper_quartile_seconds), (1.75, 4.0));
        assert_eq!((it.bytes_per_second, it.operations_per_second), (40.0, 0.4));
    }
}
