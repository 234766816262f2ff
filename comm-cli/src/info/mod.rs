//! `unicomm info`: what unicomm sees on this machine, for a bug report.

mod blas;
mod gpu;
mod link;
mod mpi;
mod report;
mod text;

use std::io::{self, Write};
use std::process::ExitCode;

use comm_backend::ReadSettings;
use comm_core::internal::{Settings, warn};
use comm_pmi::Job;
use comm_pmi::internal::{Launcher, job_over};

use self::report::Report;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// Print JSON instead of text.
    #[arg(long)]
    json: bool,
    /// Do not join the launcher's job, for when the other ranks are not running this command.
    #[arg(long)]
    alone: bool,
    /// Only look for the MPI library, on behalf of the report.
    #[arg(long, hide = true)]
    find_mpi: bool,
}

/// Rank 0 reports for its job. The status is 1 if something would keep a program from starting.
pub(crate) fn run(arguments: &Arguments) -> ExitCode {
    let (settings, mut problems) = Settings::survey(std::env::vars_os());
    if arguments.find_mpi {
        return mpi::find(&settings);
    }
    let through_mpi =
        comm_mpi::internal::is_chosen(&settings).map_err(|error| problems.push(error)) == Ok(true);
    let launcher = (!through_mpi).then(|| Launcher::detect(&settings));
    let launcher = launcher.and_then(|launcher| launcher.map_err(|error| problems.push(error)).ok());
    let mut job =
        launcher.filter(|&launcher| launcher != Launcher::None && !arguments.alone).and_then(|launcher| {
            let job = launcher.connect(&settings).and_then(|bootstrap| job_over(bootstrap, &settings));
            job.map_err(|error| problems.push(error)).ok()
        });
    if through_mpi && !arguments.alone {
        let joined =
            comm_mpi::internal::connect(&settings).and_then(|bootstrap| job_over(bootstrap, &settings));
        job = joined.map_err(|error| problems.push(error)).ok();
    }

    let (link, warning) = link::choose(&settings, through_mpi, job.as_mut(), &mut problems);

    let reports = job.as_ref().is_none_or(|job| job.rank() == 0);
    let blas = if reports { blas::libraries(&settings, &mut problems) } else { Vec::new() };

    let mut failed = !problems.is_empty();
    if reports {
        let mut found = Report::gather(&settings, launcher, job.as_ref(), link, &problems);
        found.libraries.push(mpi::library());
        found.libraries.push(link::library(&settings));
        found.libraries.extend(blas);
        found.warnings.extend(warning);
        if through_mpi {
            found.launcher = Some("mpi".to_owned());
        }
        failed |= !found.errors.is_empty();
        let page = if arguments.json { found.json() } else { text::render(&found) };
        if let Err(error) = io::stdout().write_all(page.as_bytes())
            && error.kind() != io::ErrorKind::BrokenPipe
        {
            warn(format!("could not write the report: {error}"));
            failed = true;
        }
    } else if let Some(job) = &job {
        problems.iter().for_each(|problem| warn(format!("on rank {}: {problem}", job.rank())));
    }
    // This waits for rank 0, so that a failing rank does not end the job before the report is out.
    if let Some(Err(error)) = job.map(Job::finalize) {
        warn(&error);
        failed = true;
    }
    if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
