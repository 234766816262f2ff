//! Runs the GPU tests, examples and benchmarks on real GPUs, here or from a packed folder.
//!
//! A GPU may be at hand for only a few minutes. So the run has a limit, the most important rows come first, and
//! all that is known is on the disk when a row ends.

mod budget;
mod calls;
mod host;
pub(crate) mod pack;
mod report;
pub(crate) mod rows;
mod runner;
mod step;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use self::budget::Budget;
use self::report::Report;
use self::rows::Row;
use self::runner::Runner;
use crate::workspace;

/// What the results say if the devices are those of the tests' own driver.
pub(crate) const STAND_IN_NOTICE: &str = "The driver was a stand-in: this shows nothing about a real GPU.";

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// Print the rows in the order in which they run, and run none.
    #[arg(long)]
    list: bool,
    /// Add the results, figures and logs to the files in this folder [default: target/gpu-test, or
    /// gpu-test-results for a packed folder]
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
    /// Run nothing, but put all that a machine with no cargo or network needs in this folder.
    #[arg(long, value_name = "FOLDER", conflicts_with_all = ["packed", "words", "list", "out"])]
    pack: Option<PathBuf>,
    /// Also pack MPICH from PyPI, for the host rows to compare with.
    #[arg(long, requires = "pack")]
    with_mpi: bool,
    /// Run the programs in a folder that --pack has made.
    #[arg(long, value_name = "FOLDER", hide = true)]
    packed: Option<PathBuf>,
    /// Build without optimization and take few samples. That shows that all runs, but not how fast.
    #[arg(long)]
    quick: bool,
    /// The most seconds that a row may take. All rows together get 7.5 times as long.
    #[arg(long, value_name = "SECONDS", default_value_t = budget::DEADLINE_SECONDS)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=86400))]
    deadline: u64,
    /// Run only the rows with these names, or with one of these words in their names.
    words: Vec<String>,
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    if let Some(folder) = &arguments.pack {
        return pack::into(folder, arguments.quick, arguments.with_mpi);
    }
    let scratch = tempfile::tempdir()?;
    let (programs, usual_out) = match &arguments.packed {
        Some(folder) => (std::path::absolute(folder)?, "gpu-test-results".into()),
        None => {
            pack::programs(scratch.path(), arguments.quick)?;
            (scratch.path().to_owned(), workspace::root().join("target/gpu-test"))
        }
    };
    let rows = rows::choose(rows::all(&programs, arguments.quick)?, &arguments.words)?;
    if arguments.list {
        rows.iter().for_each(|row| println!("{:<24}{}", row.name, row.about));
        return Ok(());
    }
    let report = Report::open(arguments.out.as_ref().unwrap_or(&usual_out))?;
    run_rows(&rows, &programs, scratch.path(), report, arguments)
}

fn run_rows(
    rows: &[Row],
    programs: &Path,
    scratch: &Path,
    mut report: Report,
    arguments: &Arguments,
) -> Result<()> {
    let (mut runner, deadline) = (Runner::new(scratch), Duration::from_secs(arguments.deadline));
    let needs_gpu = rows.iter().any(Row::needs_gpu);
    let machine = needs_gpu.then(|| runner.hold_driver(programs, budget::for_driver(deadline))).transpose();
    report.begin(&machine, arguments.quick)?;

    let budget = Budget::new(deadline, rows.iter().map(|row| row.reserve));
    let (start, mut all_passed) = (Instant::now(), machine.is_ok());
    // Without a GPU each of its rows would fail in the same way.
    for (number, row) in rows.iter().enumerate().filter(|(_, row)| machine.is_ok() || !row.needs_gpu()) {
        let (began, limit) = (Instant::now(), budget.limit(number, start.elapsed()));
        let outcomes = runner.run(row, began + limit)?;
        all_passed &= report.add_row(row, &outcomes, began.elapsed(), limit)?;
        report.add_figures(&match row.host_ranks {
            Some(ranks) => host::figures(ranks, scratch, report.folder())?,
            None if row.name == calls::NAME => calls::figures(row, scratch, report.folder())?,
            None => report::gpu_figures(row, &outcomes),
        })?;
    }
    report.finish();
    ensure!(machine.is_ok(), "there is no GPU to test");
    ensure!(all_passed, "a row failed");
    Ok(())
}
