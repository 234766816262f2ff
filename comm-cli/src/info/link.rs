//! What the report says about the link between nodes, and about the UCX library.

use comm_core::internal::{Settings, WireUp};
use comm_core::{Error, LinkChoice, Result};
use comm_net::internal::{Decision, Finding};
use comm_pmi::Job;

use super::report::{Attempt, Library, Link};

const KEY: &str = "info-link";

/// Every rank of `job` calls it. Only rank 0's answer takes the other ranks into account.
pub(super) fn choose(
    settings: &Settings,
    through_mpi: bool,
    job: Option<&mut Job>,
    problems: &mut Vec<Error>,
) -> (Link, Option<String>) {
    let (rank, size) = job.as_ref().map_or((0, 1), |job| (job.rank(), job.size()));
    let needed = job.as_ref().is_some_and(|job| job.node_count() > 1);
    // A link that is opened here is never given a peer, so it needs no secret.
    let wire_up = WireUp { rank, size, secret: &[0; 32], settings };
    let asked = |name| Some((name, "UNICOMM_LINK asks for it"));
    let fixed = match settings.link {
        LinkChoice::Tcp => asked("tcp"),
        LinkChoice::Mpi => asked("mpi"),
        LinkChoice::Ucx => {
            let usable = if needed {
                comm_net::internal::open_ucx(&wire_up).map(drop)
            } else {
                comm_net::internal::require_ucx(settings)
            };
            problems.extend(usable.err());
            asked("ucx")
        }
        _ => through_mpi
            .then_some(("mpi", "the job starts through MPI; below MPI_THREAD_MULTIPLE it takes UCX or TCP")),
    };
    // Ranks whose settings differ must still meet in the fence.
    let mine = if fixed.is_none() { Finding::here(&wire_up) } else { Finding::NoCard };
    let all = job.and_then(|job| gather(job, &mine).map_err(|error| problems.push(error)).ok());
    let (name, reason, warning) = match fixed {
        Some((name, reason)) => (name, reason.to_owned(), None),
        None => {
            let Decision { link, reason, warning } = Decision::of(&all.unwrap_or_else(|| vec![mine]));
            (if link == LinkChoice::Ucx { "ucx" } else { "tcp" }, reason, warning)
        }
    };
    (Link { name, reason, needed }, warning.filter(|_| needed))
}

fn gather(job: &mut Job, mine: &Finding) -> Result<Vec<Finding>> {
    job.put(KEY, &mine.to_bytes())?;
    job.fence(true)?;
    let readers = if job.rank() == 0 { job.size() } else { 0 };
    (0..readers).map(|rank| Ok(Finding::from_bytes(&job.get(rank, KEY)?))).collect()
}

pub(super) fn library(settings: &Settings) -> Library {
    let survey = comm_net::internal::survey_ucx(settings);
    Library {
        name: "UCX",
        path: survey.path.map(|path| path.display().to_string()),
        version: survey.version,
        attempts: (survey.attempts.into_iter())
            .map(|attempt| Attempt { candidate: attempt.candidate, reason: attempt.reason })
            .collect(),
    }
}
