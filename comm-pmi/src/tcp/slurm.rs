//! The rendezvous that Slurm's variables describe, for `srun --mpi=none`.

use comm_core::internal::Settings;
use comm_core::{Error, Result};

use super::{Meeting, Variables, ports_for, rank_and_size, required};

pub(super) fn read(variables: Variables<'_>, settings: &Settings) -> Result<Meeting> {
    let (rank, size) = rank_and_size(variables, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")?;
    let host = match &settings.rendezvous_host {
        Some(host) => host.clone(),
        None if variables("SLURM_STEP_NUM_NODES").is_some_and(|nodes| nodes == "1") => "127.0.0.1".into(),
        None => {
            let list = required(variables, "SLURM_STEP_NODELIST")?;
            let advice = "set UNICOMM_RENDEZVOUS_HOST to the node of task 0";
            if rank == 0 && variables("SLURM_NODEID").is_some_and(|node| node != "0") {
                let found =
                    format!("task 0 is not on the first node of {list}, where the others look for it");
                return Err(Error::startup(format!("{found}; {advice}")));
            }
            first_node(&list).ok_or_else(|| {
                Error::startup(format!(
                    "SLURM_STEP_NODELIST is {list:?}, which is no list of nodes; {advice}"
                ))
            })?
        }
    };
    let job = required(variables, "SLURM_JOB_ID")?;
    let step = variables("SLURM_STEP_ID").or_else(|| variables("SLURM_STEPID"));
    let job_id = step.map_or(job.clone(), |step| format!("{job}.{step}"));
    let fingerprint = format!("slurm {job_id} {}", variables("SLURM_CLUSTER_NAME").unwrap_or_default());
    let ports = settings.rendezvous_port.map_or_else(|| ports_for(&fingerprint), |port| vec![port]);
    Ok(Meeting { rank, size, job_id, fingerprint, host, ports })
}

/// The first name in a list such as `gpu[007-012,20],cpu1` or `rack[1-2]node[3,5]`.
pub(super) fn first_node(mut list: &str) -> Option<String> {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    let is_range = |text: &str| text.splitn(2, '-').all(is_number);
    let mut name = String::new();
    loop {
        let plain =
            list.find(|c: char| !c.is_ascii_alphanumeric() && !"-._".contains(c)).unwrap_or(list.len());
        name += &list[..plain];
        list = &list[plain..];
        if list.is_empty() || list.starts_with(',') {
            return Some(name).filter(|name| !name.is_empty());
        }
        let ranges;
        (ranges, list) = list.strip_prefix('[')?.split_once(']')?;
        name += ranges.split([',', '-']).next().filter(|_| ranges.split(',').all(is_range))?;
    }
}
