//! TCP rendezvous: ranks that no launcher connects meet at a store that one process serves.

mod addresses;
mod admission;
#[cfg(test)]
pub(crate) mod fuzz;
mod guest;
mod host;
mod key_file;
mod master_addr;
mod rendezvous;
mod slurm;
#[cfg(test)]
mod tests;
mod unique_id;

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use comm_backend::launchers::{Environment, Known, SLURM};
use comm_core::internal::Settings;
use comm_core::{Error, Result};

use self::host::Host;
use self::rendezvous::Rendezvous;
pub use self::unique_id::{UniqueId, from_unique_id, open_rendezvous_here, withdraw_unique_id};
use crate::store::{Client, Identity};

/// Bounds what a claim can make the host allocate.
const MOST_RANKS: usize = 1 << 20;

/// Joins the job that the variables of `launcher` describe.
pub(crate) fn join(launcher: &'static Known, settings: &Settings) -> Result<Client> {
    read(launcher, &Environment::current(), settings)?.join(settings)
}

/// Whether those variables say enough for that.
pub(crate) fn can_join(launcher: &'static Known, environment: &Environment, settings: &Settings) -> bool {
    read(launcher, environment, settings).is_ok()
}

fn read(launcher: &'static Known, environment: &Environment, settings: &Settings) -> Result<Rendezvous> {
    match *launcher {
        SLURM => slurm::read(environment, settings),
        _ => master_addr::read(launcher, environment, settings),
    }
}

fn required<'a>(environment: &'a Environment, name: &str) -> Result<&'a str> {
    environment.get(name).ok_or_else(|| {
        Error::startup(format!(
            "TCP rendezvous needs {name}, which is not set; set it, or if the launcher's other variables \
             are left over, unset them"
        ))
    })
}

/// The ports to try for a job that was given none. They lie below both the ports that Linux hands out and
/// torchrun's defaults. There are several, since another job or service may hold any one of them.
fn ports_for(job: &str) -> Vec<u16> {
    let digest = hmac_sha256::Hash::hash(job.as_bytes());
    digest.chunks(2).take(4).map(|pair| 20000 + u16::from_le_bytes([pair[0], pair[1]]) % 9000).collect()
}

/// Waits, on a connection that has been admitted, until every rank is there. `more_advice` ends the
/// error if some never come.
fn meet(
    socket: OwnedFd,
    who: Identity,
    host: Option<Host>,
    since: Instant,
    settings: &Settings,
    more_advice: &str,
) -> Result<Client> {
    let mut client = Client::new(socket, who, settings);
    client.attachment = Some(Box::new(host));
    client.meet(since, settings.startup_limit(), more_advice)?;
    Ok(client)
}

/// Sends small messages at once, and notices within two minutes that the other node has gone silent.
/// A Unix socket refuses the options, and needs none.
fn tune(socket: &OwnedFd) {
    comm_core::internal::withhold_socket(socket);
    use rustix::net::sockopt;
    let _ = sockopt::set_tcp_nodelay(socket, true);
    let _ = sockopt::set_tcp_keepidle(socket, Duration::from_secs(60));
    let _ = sockopt::set_tcp_keepintvl(socket, Duration::from_secs(10));
    let _ = sockopt::set_tcp_keepcnt(socket, 6);
    let _ = sockopt::set_socket_keepalive(socket, true);
}
