//! Times heat and the sample sort on two ranks.

use std::iter::once;

use anyhow::{Context, Result, ensure};
use comm_cli::table::Table;

use super::{figures, median, run, values};
use crate::options::Options;
use crate::program::Program;

/// Each has a size at which communication takes much of the time, and one at which it takes little.
const CASES: [(&str, &str); 4] = [
    ("heat, 32 x 32, 100,000 steps", "heat 32 100000"),
    ("heat, 1024 x 1024, 200 steps", "heat 1024 200"),
    ("sort, 256 keys, 10,000 times", "sort 256 10000"),
    ("sort, 8,000,000 keys", "sort 8000000 1"),
];

const TITLES: [&str; 2] = ["Solving", "The whole run, from the launcher's start to its exit"];

pub(super) fn measure(programs: &[Program], options: &Options) -> Result<String> {
    let names = programs.iter().map(|program| program.name);
    let heading =
        Vec::from_iter(once("case").chain(names).chain(once("best peer / unicomm")).map(String::from));
    let mut tables = TITLES.map(|_| vec![heading.clone()]);
    for (label, task) in CASES {
        eprintln!("compare: {label}");
        let times = time(programs, task, options).with_context(|| format!("{label} failed"))?;
        for (index, rows) in tables.iter_mut().enumerate() {
            let medians =
                Vec::from_iter(times.iter().map(|runs| 1e3 * median(runs.iter().map(|run| run[index]))));
            let best = medians[1..].iter().copied().reduce(f64::min);
            let ratio = best.map_or("-".into(), |best| format!("{:.2}", best / medians[0]));
            let cells = medians.iter().map(|time| format!("{time:.1}"));
            rows.push(once(label.into()).chain(cells).chain(once(ratio)).collect());
        }
    }
    let titled =
        TITLES.iter().zip(tables).map(|(title, rows)| format!("{title}, in ms:\n\n{}\n", Table(rows)));
    Ok(String::from_iter(titled) + "Every run gave the same result, bit for bit, as one rank alone.\n")
}

/// The seconds that each run of each program took, in the order of [`TITLES`].
fn time(programs: &[Program], task: &str, options: &Options) -> Result<Vec<Vec<[f64; 2]>>> {
    let alone = run(&programs[0], 1, task, options)?;
    let expected = values(&alone, "result").next().context("one rank alone printed no result")?;
    let mut times = vec![Vec::new(); programs.len()];
    for _ in 0..options.rounds {
        for (program, times) in programs.iter().zip(&mut times) {
            let finished = run(program, 2, task, options)?;
            let is_right = values(&finished, "result").eq([expected]);
            ensure!(is_right, "the result of {} differs from that of one rank alone", program.name);
            times.push([figures(&finished, "solve", 1)?[0], finished.elapsed.as_secs_f64()]);
        }
    }
    Ok(times)
}
