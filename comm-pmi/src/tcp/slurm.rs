//! The rendezvous that Slurm's variables describe, for `srun --mpi=none`.

use comm_backend::launchers::{Environment, SLURM};
use comm_core::internal::Settings;
use comm_core::{Error, Result};

use super::{MOST_RANKS, Rendezvous, ports_for, required};
use crate::hostlist;

pub(super) fn read(environment: &Environment, settings: &Settings) -> Result<Rendezvous> {
    let first_node = || {
        let list = required(environment, "SLURM_STEP_NODELIST")?;
        let first = hostlist::expand(list, MOST_RANKS)
            .and_then(|nodes| nodes.into_iter().next().ok_or("it names no node".into()));
        first.map_err(|problem| {
            Error::startup(format!(
                "SLURM_STEP_NODELIST is {list:?}: {problem}; set UNICOMM_RENDEZVOUS_HOST to a node of the step"
            ))
        })
    };
    let mut job = Rendezvous::read(&SLURM, environment, settings, |_| None, first_node)?;
    job.is_with_rank_0 |= environment.get("SLURM_GTIDS").is_some_and(|tasks| tasks.starts_with("0,"));
    let id = required(environment, "SLURM_JOB_ID")?;
    let step = environment.get("SLURM_STEP_ID").or(environment.get("SLURM_STEPID"));
    job.job_id = step.map_or(id.into(), |step| format!("{id}.{step}"));
    job.fingerprint =
        format!("slurm {} {}", job.job_id, environment.get("SLURM_CLUSTER_NAME").unwrap_or_default());
    job.ports = settings.rendezvous_port.map_or_else(|| ports_for(&job.fingerprint), |port| vec![port]);
    Ok(job)
}
