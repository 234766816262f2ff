//! The rendezvous at `MASTER_ADDR`, under torchrun or any launcher that gives a rank and a size.

use comm_backend::launchers::{Environment, Known, TORCHRUN};
use comm_core::internal::Settings;
use comm_core::{Error, Result};

use super::{Rendezvous, ports_for, required};

pub(super) fn read(
    launcher: &'static Known,
    environment: &Environment,
    settings: &Settings,
) -> Result<Rendezvous> {
    // A PyTorchJob gives these as torchrun's options.
    let master = |name| environment.get(&format!("PET_{name}")).filter(|_| !environment.has(name));
    let master = |name| master(name).map_or_else(|| required(environment, name), Ok);
    let torchs = |name| environment.get(name).filter(|_| *launcher == TORCHRUN);
    let is_on_one_node = |size| Some(torchs("LOCAL_WORLD_SIZE")?.parse() == Ok(size));
    let mut job = Rendezvous::read(launcher, environment, settings, is_on_one_node, || {
        let text = master("MASTER_ADDR")?;
        let refuse = || Error::startup(format!("MASTER_ADDR is {text:?}, but must name a node of the job"));
        Ok(Some(text.trim_matches(['[', ']'])).filter(|host| !host.is_empty()).ok_or_else(refuse)?.into())
    })?;
    job.is_with_rank_0 |= torchs("GROUP_RANK") == Some("0") && torchs("LOCAL_RANK") == torchs("RANK");

    // Nodes may differ in MASTER_ADDR and in the count of restarts, so neither names the job.
    let run_id = torchs("TORCHELASTIC_RUN_ID").filter(|&id| id != "none");
    let run_id = run_id.or(launcher.job.and_then(|name| environment.get(name)));
    let given_port = match master("MASTER_PORT") {
        Ok(text) => {
            let refuse = || Error::startup(format!("MASTER_PORT is {text:?}, but must be from 1 to 65535"));
            Some(text.parse().ok().filter(|&port| port != 0).ok_or_else(refuse)?)
        }
        Err(_) if settings.rendezvous_port.is_some() || run_id.is_some() => settings.rendezvous_port,
        Err(error) => return Err(error),
    };
    let (name, number) = (launcher.name, given_port.unwrap_or(0));
    job.fingerprint = format!("{name} {number} {}", run_id.unwrap_or_default());
    job.job_id = run_id.map_or_else(|| format!("{name}-{number}"), Into::into);
    let agent_holds_port =
        torchs("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|text| text.eq_ignore_ascii_case("true"));
    let port = settings.rendezvous_port.or(given_port.filter(|_| !agent_holds_port));
    job.ports = port.map_or_else(|| ports_for(&job.fingerprint), |port| vec![port]);
    Ok(job)
}
