//! Compares whole programs: those of `benches/programs`, written with unicomm and with the `mpi` crate.

mod build;
mod scale;
mod solvers;

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::options::{Options, Suite};
use crate::peers::{self, Peer};
use crate::process::{self, Ended};
use crate::program::Program;
use crate::{machine, write_heading};

pub(crate) fn compare(suite: Suite, options: &Options, machine: &str) -> Result<()> {
    let usual: &[Peer] = match suite {
        Suite::Programs => &[Peer::Ompi4, Peer::Ompi5, Peer::Mpich4, Peer::Mpich5, Peer::Ucx],
        // MPICH never yields its core, so many ranks on two take minutes.
        Suite::Scale => &[Peer::Ompi4, Peer::Ompi5],
    };
    let wanted = options.peers.as_deref().unwrap_or(usual);
    ensure!(!wanted.contains(&Peer::Oshmem), "the programs have no version for OpenSHMEM");
    let installed = if wanted.is_empty() { Default::default() } else { peers::find(&options.prefixes) };

    let directory = tempfile::tempdir().context("could not make a directory for the programs")?;
    let (mut programs, mut missing) = (vec![build::with_unicomm(directory.path())?], Vec::new());
    for &peer in wanted {
        match installed.get(&peer) {
            Some(installation) => programs.push(build::with_rsmpi(peer, installation, directory.path())?),
            None => missing.push(peer.name()),
        }
    }
    let is_complete = missing.is_empty() || options.peers.is_none();
    ensure!(is_complete, "{} is missing; run `cargo xtask setup`, or pass --prefix", missing.join(", "));

    let was_busy = machine::is_busy()?;
    let tables = match suite {
        Suite::Programs => solvers::measure(&programs, options)?,
        Suite::Scale => scale::measure(&programs, options)?,
    };
    let mut out = io::stdout().lock();
    write_heading(&mut out, options, machine, 0)?;
    if was_busy || machine::is_busy()? {
        writeln!(out, "WARNING: other work was using the cores at the start or the end.\n")?;
    }
    for program in &programs {
        writeln!(out, "- `{}`: {}", program.name, program.description)?;
    }
    missing.iter().try_for_each(|name| writeln!(out, "- `{name}`: not installed"))?;
    Ok(write!(out, "\n{tables}")?)
}

/// Runs one job to its end.
fn run(program: &Program, ranks: usize, task: &str, options: &Options) -> Result<Ended> {
    let mut command = program.launch(ranks, options);
    let finished = process::run(command.args(task.split(' ')), Duration::from_secs(options.deadline.into()))?;
    let is_one_job = values(&finished, "ranks").eq([ranks.to_string()]);
    ensure!(is_one_job, "{command:?} did not make one job of {ranks} ranks");
    Ok(finished)
}

/// What follows `name` on each line that begins with it.
fn values<'a>(finished: &'a Ended, name: &'a str) -> impl Iterator<Item = &'a str> {
    finished.stdout.lines().filter_map(move |line| line.strip_prefix(name)?.strip_prefix(' '))
}

/// Likewise as numbers, of which there must be `count`.
fn figures(finished: &Ended, name: &str, count: usize) -> Result<Vec<f64>> {
    let figures = Vec::from_iter(values(finished, name).filter_map(|text| text.parse().ok()));
    ensure!(figures.len() == count, "a job should have printed {count} of {name:?}:\n{}", finished.stdout);
    Ok(figures)
}

pub(crate) fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}
