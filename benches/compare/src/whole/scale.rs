//! Measures how the time to start and a rank's memory grow with the number of ranks.

use std::iter::once;
use std::process;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use comm_cli::table::Table;

use super::{figures, median, run};
use crate::options::Options;
use crate::program::Program;

const RANKS: [usize; 3] = [2, 16, 128];

/// A program gets no further round at one size once it has taken this long.
const ENOUGH: Duration = Duration::from_secs(3);

/// What each rank prints, and its column.
const MEMORY: [(&str, &str); 6] = [
    ("idle-pss", "PSS after init"),
    ("idle-private", "private"),
    ("idle-tables", "page tables"),
    ("used-pss", "PSS after work"),
    ("used-private", "private"),
    ("used-tables", "page tables"),
];

pub(super) fn measure(programs: &[Program], options: &Options) -> Result<String> {
    let columns = ["program", "ranks", "runs", "start, ms", "for each rank"].into_iter();
    let mut rows = vec![
        columns.chain(MEMORY.map(|(_, title)| title)).chain(once("launcher")).map(String::from).collect(),
    ];
    for program in programs {
        for ranks in RANKS {
            eprintln!("compare: {} on {ranks} ranks", program.name);
            let (began, mut runs) = (Instant::now(), Vec::new());
            while runs.len() < options.rounds as usize && began.elapsed() < ENOUGH {
                runs.push(
                    sample(program, ranks, options).with_context(|| format!("{} failed", program.name))?,
                );
            }
            let column = |index: usize| median(runs.iter().map(|run| run[index]));
            let mut row = vec![program.name.into(), ranks.to_string(), runs.len().to_string()];
            row.extend([format!("{:.1}", column(0)), format!("{:.2}", column(0) / ranks as f64)]);
            row.extend((1..runs[0].len()).map(|index| format!("{:.0}", column(index))));
            rows.push(row);
        }
    }
    Ok(Table(rows).to_string()
        + "\nMemory is in KiB: the mean over the ranks, and the PSS of the whole launcher.\n")
}

/// The milliseconds until the last rank was ready, each of [`MEMORY`], and the launcher's memory.
fn sample(program: &Program, ranks: usize, options: &Options) -> Result<Vec<f64>> {
    let task = format!("footprint {} {}", SystemTime::UNIX_EPOCH.elapsed()?.as_micros(), process::id());
    let finished = run(program, ranks, &task, options)?;
    let mut row = vec![1e3 * figures(&finished, "ready", ranks)?.into_iter().fold(0.0, f64::max)];
    for (name, _) in MEMORY {
        row.push(figures(&finished, name, ranks)?.iter().sum::<f64>() / ranks as f64);
    }
    row.extend(figures(&finished, "launcher", 1)?);
    Ok(row)
}
