//! `unicomm run`, which starts a job under the local launcher.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::process::ExitCode;

use comm_core::internal::{MOST_LOCAL_RANKS, Settings};
use comm_core::{Error, Result};
use comm_pmi::internal::{Launch, report};

#[derive(clap::Args)]
#[command(after_help = "\
Rank 0 gets the standard input. The exit status is that of the first rank to fail, or 128 plus the signal
that killed it. Each rank finds its number in UNICOMM_JOB_RANK, and the count in UNICOMM_JOB_SIZE.")]
pub(crate) struct Arguments {
    /// How many ranks to start [default: UNICOMM_RANKS]
    #[arg(short = 'n', long, value_name = "N", value_parser = read_ranks, allow_negative_numbers = true)]
    ranks: Option<usize>,

    /// Start each line of output with its rank, like UNICOMM_PREFIX_OUTPUT=on
    #[arg(short, long)]
    prefix: bool,

    /// Let every rank run on any allowed core, like UNICOMM_BIND=off
    #[arg(long)]
    no_bind: bool,

    /// The program, then its arguments, which are passed on exactly
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

fn read_ranks(text: &str) -> Result<usize, String> {
    let ranks = text.trim().parse().ok().filter(|ranks| (1..=MOST_LOCAL_RANKS).contains(ranks));
    ranks.ok_or(format!("give a number of ranks from 1 to {MOST_LOCAL_RANKS}"))
}

/// Returns only if the job cannot be run. The statuses are a shell's.
pub(crate) fn run(arguments: Arguments) -> ExitCode {
    let (error, status) = match prepare(arguments).map(Launch::run_and_exit) {
        Err(error) => (error, 2),
        Ok(error) => {
            let status = match &error {
                Error::System { cause, .. } if cause.kind() == ErrorKind::NotFound => 127,
                Error::System { .. } => 126,
                _ => 1,
            };
            (error, status)
        }
    };
    report(&error.to_string());
    ExitCode::from(status)
}

fn prepare(Arguments { ranks, prefix, no_bind, command }: Arguments) -> Result<Launch> {
    let mut settings = Settings::from_env()?;
    settings.prefix_output |= prefix;
    settings.bind &= !no_bind;
    let ranks = (ranks.or(settings.ranks))
        .ok_or_else(|| Error::invalid("run", "say how many ranks to start, with -n N or UNICOMM_RANKS"))?;
    Ok(Launch { program: command[0].clone(), arguments: command, ranks, variables: Vec::new(), settings })
}
