//! TCP rendezvous: ranks that no launcher connects meet at a store that one process serves.

#[cfg(test)]
pub(crate) mod fuzz;
mod guest;
mod host;
mod slurm;
#[cfg(test)]
mod tests;
mod torchrun;
mod unique_id;

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use comm_core::internal::{Claim, Credentials, Settings};
use comm_core::{Error, Result};

use self::guest::{Miss, Visit};
use self::host::Host;
pub use self::unique_id::{UniqueId, from_unique_id};
use crate::store::{Client, Identity};

/// `key` is a secret that the ranks share besides the user's.
fn credentials(fingerprint: &[u8], key: &[u8], settings: &Settings) -> Credentials {
    Credentials::new(fingerprint, &[key, settings.secret.as_deref().unwrap_or_default().as_bytes()].concat())
}

/// Bounds what a claim can make the host allocate.
const MOST_RANKS: usize = 1 << 20;

/// A shell that is itself a rank, as under `srun --pty`, hands its programs the variables of a whole job.
const IF_LEFT_OVER: &str = ". If the launcher's variables are left over from an outer job, such as an \
                            interactive shell's, set UNICOMM_BOOTSTRAP=local";

/// The variables of a process, by name. An empty one is absent.
type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Joins the job that `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT` describe.
pub(crate) fn from_torchrun(settings: &Settings) -> Result<Client> {
    torchrun::read(&variable, settings)?.attend(settings)
}

/// Joins the job step that Slurm's variables describe.
pub(crate) fn from_slurm(settings: &Settings) -> Result<Client> {
    slurm::read(&variable, settings)?.attend(settings)
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?;
    Some(value.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}

fn required(variables: Variables<'_>, name: &str) -> Result<String> {
    variables(name).ok_or_else(|| {
        Error::startup(format!(
            "TCP rendezvous needs {name}, which is not set; set it, or if the launcher's other variables \
             are left over, set UNICOMM_BOOTSTRAP=local"
        ))
    })
}

fn rank_and_size(variables: Variables<'_>, rank_name: &str, size_name: &str) -> Result<(usize, usize)> {
    let [rank, size] = [rank_name, size_name].map(|name| {
        let text = required(variables, name)?;
        text.parse().map_err(|_| Error::startup(format!("{name} is {text:?}, but must be a whole number")))
    });
    let (rank, size) = (rank?, size?);
    if size > MOST_RANKS {
        return Err(Error::startup(format!(
            "{size_name} is {size}, but a rendezvous takes at most {MOST_RANKS}"
        )));
    }
    if rank >= size {
        return Err(Error::startup(format!(
            "{rank_name} is {rank}, but must be below {size_name}, which is {size}"
        )));
    }
    Ok((rank, size))
}

/// The ports to try for a job that was given none. They lie below both the ports that Linux hands out and
/// torchrun's defaults. There are several, since another job or service may hold any one of them.
fn ports_for(job: &str) -> Vec<u16> {
    let digest = hmac_sha256::Hash::hash(job.as_bytes());
    digest.chunks(2).take(4).map(|pair| 20000 + u16::from_le_bytes([pair[0], pair[1]]) % 9000).collect()
}

/// A rendezvous that a launcher's variables describe. Rank 0 is its host.
#[derive(Debug)]
struct Meeting {
    rank: usize,
    size: usize,
    job_id: String,
    /// What tells this job from others that might try the same ports.
    fingerprint: String,
    host: String,
    ports: Vec<u16>,
}

impl Meeting {
    fn attend(self, settings: &Settings) -> Result<Client> {
        let (since, limit) = (Instant::now(), settings.startup_limit());
        let credentials = credentials(self.fingerprint.as_bytes(), &[], settings);
        let claim = Claim { rank: self.rank, size: self.size, is_host: self.rank == 0 };
        let visit = Visit { credentials: &credentials, claim, since, limit };
        let (host, socket) = if self.rank == 0 {
            let host = self.open(&visit)?;
            let socket = visit.enter_any(&[host.address()])?;
            (Some(host), socket)
        } else {
            (None, visit.enter_when_open(&self.host, &self.ports, settings.warn_after)?)
        };
        let port = socket.peer_addr().map_or(0, |address| address.port());
        let server = format!("the rendezvous on {}, port {port}", self.host);
        let Self { rank, size, job_id, .. } = self;
        let identity = Identity { name: "tcp", rank, size, job_id, server, server_rank: Some(0) };
        meet(socket, identity, host, since, settings, IF_LEFT_OVER)
    }

    /// Listens on the first port that is free.
    fn open(&self, visit: &Visit<'_>) -> Result<Host> {
        // Otherwise on every interface: the name that others use may mean a loopback address here.
        let only = match self.host.parse::<IpAddr>() {
            Ok(address) => Some(address).filter(IpAddr::is_loopback),
            Err(_) => self.host.eq_ignore_ascii_case("localhost").then_some(Ipv4Addr::LOCALHOST.into()),
        };
        for &port in &self.ports {
            match host::listen(only, port) {
                Ok(listener) => return Host::start(listener, visit.credentials.clone(), Some(self.size)),
                Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {
                    // If the holder hosts this very job, two processes are rank 0, and both must learn it.
                    let holder = SocketAddr::new(only.unwrap_or(Ipv4Addr::LOCALHOST.into()), port);
                    let rival = Visit { claim: Claim { is_host: false, ..visit.claim }, ..*visit };
                    if let Err(Miss::Claimed) = rival.knock(holder, Duration::from_millis(500)) {
                        return Err(visit.claimed(holder));
                    }
                }
                Err(cause) => return Err(Error::system(format!("listen on port {port} as rank 0"), cause)),
            }
        }
        Err(Error::startup(format!(
            "rank 0 cannot host the rendezvous: port {} on {} is already in use, perhaps by another job; \
             set UNICOMM_RENDEZVOUS_PORT to a free port",
            list_ports(&self.ports),
            self.host
        )))
    }
}

fn list_ports(ports: &[u16]) -> String {
    Vec::from_iter(ports.iter().map(u16::to_string)).join(" or ")
}

/// Waits, on a connection that has been admitted, until every rank is there. `more_advice` ends the
/// error if some never come.
fn meet(
    socket: TcpStream,
    who: Identity,
    host: Option<Host>,
    since: Instant,
    settings: &Settings,
    more_advice: &str,
) -> Result<Client> {
    let mut client = Client::new(socket.into(), who, settings);
    client.attachment = Some(Box::new(host));
    client.meet(since, settings.startup_limit(), more_advice)?;
    Ok(client)
}

/// Sends small messages at once, and notices within two minutes that the other node has gone silent.
fn tune(socket: &TcpStream) {
    comm_core::internal::withhold_socket(socket);
    use rustix::net::sockopt;
    let _ = socket.set_nodelay(true);
    let _ = sockopt::set_tcp_keepidle(socket, Duration::from_secs(60));
    let _ = sockopt::set_tcp_keepintvl(socket, Duration::from_secs(10));
    let _ = sockopt::set_tcp_keepcnt(socket, 6);
    let _ = sockopt::set_socket_keepalive(socket, true);
}
