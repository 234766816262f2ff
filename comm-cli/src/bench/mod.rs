//! `unicomm bench`: times the job that it is started as, and reports on rank 0.

mod arguments;
mod describe;
mod job;
mod measure;
mod output;
mod plan;
mod plot;
mod progress;
mod record;
mod rows;
mod table;

use std::path::Path;
use std::process::ExitCode;

pub(crate) use self::arguments::Arguments;
use self::job::{Failure, Job};
use self::output::Outputs;
use self::plan::Plan;
use self::record::Record;
use comm_core::internal::warn;

pub(crate) fn run(arguments: &Arguments) -> ExitCode {
    let outcome = match &arguments.from {
        Some(file) => show_again(file, arguments).map_err(Some),
        None => run_job(arguments),
    };
    outcome.map_or_else(
        |message| {
            message.inspect(|message| warn(message));
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn show_again(file: &Path, arguments: &Arguments) -> Result<(), String> {
    let outputs = Outputs::check(arguments)?;
    let mut record = Record::read(file).map_err(|reason| format!("cannot read {file:?}: {reason}"))?;
    if let Some(chosen) = arguments.chosen_operations() {
        record.results.retain(|result| chosen.iter().any(|operation| operation.name() == result.operation));
    }
    if rows::rows(&record).is_empty() {
        return Err(format!("{file:?} has no results of unicomm for the operations that were asked for"));
    }
    outputs.write(&record)
}

/// The error is what this rank has to say, if anything.
fn run_job(arguments: &Arguments) -> Result<(), Option<String>> {
    let mut job = Job::start(arguments)?;
    let rank = job.world.team.rank();
    let failed = |error| Some(format!("bench failed on rank {rank}: {error}"));
    match time_and_report(&mut job, arguments) {
        Ok(()) => job.finalize().map_err(failed),
        Err(Failure::Here(error)) => Err(failed(error)),
        Err(Failure::Everywhere(message)) => {
            // Said before the ranks meet to finalize, since launchers end a job when its first rank fails.
            if rank == 0 {
                warn(message);
            }
            Err(job.finalize().err().and_then(failed))
        }
    }
}

fn time_and_report(job: &mut Job, arguments: &Arguments) -> Result<(), Failure> {
    job.require_same(arguments)?;
    let is_first = job.world.team.rank() == 0;
    let outputs = job.agree(is_first.then(|| Outputs::check(arguments)).transpose())?;
    let plan = job.agree(Plan::new(arguments, &job.world.team))?;
    job.arrange(&plan)?;
    // Before the timer pins any rank, which would hide the cores that it was given.
    let mut record = describe::describe(job, &plan)?;
    record.results = measure::measure(job, &plan)?;
    job.agree(outputs.map_or(Ok(()), |outputs| outputs.write(&record)))
}
