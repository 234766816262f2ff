//! Random operations on random teams, with pauses and kills, checked against a serial model.
//!
//! `cargo xtask soak` starts this program inside `xtask/cluster/nodes`. There it is the [`driver`], which
//! starts jobs whose [`launcher`] and [`rank`]s are this program again. A job's [`plan`] follows from the seed
//! and its number.

mod driver;
mod event;
mod launcher;
mod plan;
mod rank;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use comm_pmi::internal::{is_rank, serve_as_agent};

use self::plan::Plan;

/// Runs random operations on random teams, on one node and on two, with pauses and kills.
///
/// Two jobs last through the whole soak, and their memory and descriptors must stay flat. Beside them,
/// one job after another loses a rank to SIGKILL. With --kills and no --minutes, only those run.
/// With --shrink, each job loses several ranks instead, and its survivors carry on.
#[derive(Debug, Parser)]
#[command(name = "soak", bin_name = "cargo xtask soak [--debug]")]
struct Options {
    /// How long the lasting jobs run [default: 1].
    #[arg(long, value_parser = |text: &str| duration(text, 60.0))]
    minutes: Option<Duration>,

    /// Go on until this many ranks have been killed.
    #[arg(long)]
    kills: Option<usize>,

    /// Run jobs whose survivors shrink their team and carry on, on up to four nodes [default: 100 kills].
    #[arg(long, conflicts_with_all = ["minutes", "round", "within"])]
    shrink: bool,

    /// What every choice follows from [default: drawn from the clock].
    #[arg(long)]
    seed: Option<usize>,

    /// Run only the job with this number; with --kills, that many times.
    #[arg(long, requires = "seed")]
    job: Option<usize>,

    /// The round with which a lasting job begins.
    #[arg(long, default_value_t = 0, requires = "job")]
    round: usize,

    /// What carries data between the nodes.
    #[arg(long, default_value = "tcp", value_parser = ["tcp", "ucx"])]
    link: String,

    /// How soon after a kill every other rank must have its error.
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = |text: &str| duration(text, 1.0))]
    within: Duration,

    /// Launch --job, whose ranks report to the driver at this socket.
    #[arg(long, hide = true, requires = "job")]
    report_to: Option<PathBuf>,
}

fn duration(text: &str, unit: f64) -> Result<Duration, String> {
    let time = text.trim().parse().ok().and_then(|count: f64| Duration::try_from_secs_f64(count * unit).ok());
    time.filter(|time| !time.is_zero()).ok_or_else(|| "give a number above zero, such as 20 or 0.5".into())
}

fn main() -> ExitCode {
    match play_role() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("soak: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn play_role() -> anyhow::Result<()> {
    // How the launcher starts its own program on each node.
    if std::env::args_os().nth(1).is_some_and(|word| word == "agent") {
        // SAFETY: `main` has started no thread.
        return Ok(unsafe { serve_as_agent() }?);
    }
    let options = Options::parse();
    let (Some(socket), Some(seed), Some(job)) = (&options.report_to, options.seed, options.job) else {
        return driver::run(&options);
    };
    let plan = if options.shrink { Plan::recovering(seed, job) } else { Plan::new(seed, job, options.round) };
    if is_rank() { rank::run(&plan, socket) } else { launcher::run(&plan) }
}
