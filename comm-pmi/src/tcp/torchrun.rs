//! The rendezvous that torchrun's variables describe.

use comm_core::internal::Settings;
use comm_core::{Error, Result};

use super::{Meeting, Variables, ports_for, rank_and_size, required};

pub(super) fn read(variables: Variables<'_>, settings: &Settings) -> Result<Meeting> {
    let (rank, size) = rank_and_size(variables, "RANK", "WORLD_SIZE")?;
    let is_one_node = size == 1 || variables("LOCAL_WORLD_SIZE") == Some(size.to_string());
    let host = match &settings.rendezvous_host {
        Some(host) => host.clone(),
        None if is_one_node => "127.0.0.1".into(),
        None => {
            let text = required(variables, "MASTER_ADDR")?;
            let refuse =
                || Error::startup(format!("MASTER_ADDR is {text:?}, but must name the host of rank 0"));
            Some(text.trim_matches(['[', ']'])).filter(|host| !host.is_empty()).ok_or_else(refuse)?.into()
        }
    };
    let given_port = match settings.rendezvous_port {
        Some(port) if variables("MASTER_PORT").is_none() => port,
        _ => {
            let text = required(variables, "MASTER_PORT")?;
            let refuse = || Error::startup(format!("MASTER_PORT is {text:?}, but must be from 1 to 65535"));
            text.parse().ok().filter(|&port| port != 0).ok_or_else(refuse)?
        }
    };
    // Nodes may differ in MASTER_ADDR and in the count of restarts, so neither names the job.
    let run_id = variables("TORCHELASTIC_RUN_ID").filter(|id| id != "none");
    let fingerprint = format!("torchrun {given_port} {}", run_id.as_deref().unwrap_or_default());
    let agent_holds_port =
        variables("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|text| text.eq_ignore_ascii_case("true"));
    let ports = match settings.rendezvous_port {
        Some(port) => vec![port],
        None if agent_holds_port => ports_for(&fingerprint),
        None => vec![given_port],
    };
    let job_id = run_id.unwrap_or_else(|| format!("torchrun-{given_port}"));
    Ok(Meeting { rank, size, job_id, fingerprint, host, ports })
}
