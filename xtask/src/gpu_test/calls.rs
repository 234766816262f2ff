//! The row that checks and times each of the GPU's calls with `unicomm bench`.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use super::host::{cell, results};
use super::report::Figures;
use super::rows::Row;
use super::step::Step;

pub(super) const NAME: &str = "bench-calls";
const RECORD: &str = "bench-calls.json";

pub(super) fn row(programs: &Path, is_quick: bool) -> Row {
    let (sizes, seconds) =
        if is_quick { ("--sizes=8,4k", "--time=0") } else { ("--sizes=8,4m", "--time=10") };
    let unicomm = programs.join("unicomm");
    let step = Step::new("unicomm", &unicomm).with(["run", "-n", "2"]).with([&unicomm]);
    let step = step.with(["bench", "--device=gpu", sizes, seconds, "--json", RECORD]);
    Row::new(NAME, "the speed of each call on two ranks, in microseconds", 20, vec![step])
}

/// A table of the record, if the run has written one. That is copied to `out`.
pub(super) fn figures(row: &Row, directory: &Path, out: &Path) -> Result<Figures> {
    let Ok(bytes) = fs::read(directory.join(RECORD)) else { return Ok(Figures::default()) };
    fs::write(out.join(RECORD), &bytes)?;
    let line = |it: &Value| {
        let (name, time) = (it["operation"].as_str().unwrap_or_default(), it["median_seconds"].as_f64());
        format!("| {name} | {} | {} |", it["bytes"], cell((time, None)))
    };
    Ok(Figures {
        title: format!("{}: {}.", row.name, row.about),
        columns: &["Operation", "Bytes", "unicomm"],
        lines: results(&serde_json::from_slice(&bytes).unwrap_or_default()).map(line).collect(),
    })
}
