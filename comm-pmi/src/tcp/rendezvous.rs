//! The rendezvous that a launcher's variables describe: which rank hosts it, and how the others wait for that.
//!
//! The variables name a node, on which rank 0 need not run. Of the ranks on that node, the one that binds the
//! job's Unix socket is the host.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self as unix, UnixListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use comm_backend::launchers::{Announcement, Environment, Known};
use comm_backend::tcp::Claim;
use comm_core::internal::{Settings, warn};
use comm_core::{Error, Result};

use super::admission::Admission;
use super::guest::{Admitted, Connector, Place};
use super::host::{self, Host, Owner};
use super::{MOST_RANKS, addresses, meet, required};
use crate::hash;
use crate::store::{Client, Identity};

/// How long another rank leaves it to rank 0 to be the host, since rank 0 is usually the last to end.
const HEAD_START: Duration = Duration::from_millis(500);

/// How long the true host has to appear on another port, while one that proves nothing holds the first.
const IMPOSTOR_GRACE: Duration = Duration::from_secs(5);

pub(super) struct Rendezvous {
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) job_id: String,
    /// What tells this job from others that might try the same ports.
    pub(super) fingerprint: String,
    pub(super) host: String,
    pub(super) ports: Vec<u16>,
    /// The one address to listen on, in a job that is known to be on one node.
    pub(super) only: Option<IpAddr>,
    /// Whether rank 0 is known to be on this node, so that no other rank need be the host.
    pub(super) is_with_rank_0: bool,
    pub(super) launcher_secret: Option<String>,
    pub(super) home: Option<PathBuf>,
    /// The variables that gave the rank and the size, with their values.
    pub(super) origin: String,
}

impl Rendezvous {
    /// Reads what is the same under all launchers. The caller adds the job's name and ports.
    pub(super) fn read(
        launcher: &'static Known,
        environment: &Environment,
        settings: &Settings,
        is_on_one_node: impl FnOnce(usize) -> Option<bool>,
        named_host: impl FnOnce() -> Result<String>,
    ) -> Result<Self> {
        let rank_name = launcher.rank;
        let size_name = launcher.sizes.iter().copied().find(|name| environment.has(name));
        let size_name = size_name.or(launcher.sizes.last().copied()).unwrap_or("a size");
        let (rank, size) = (required(environment, rank_name)?, required(environment, size_name)?);
        let announced = Announcement { launcher, rank: Some(rank), size: Some((size_name, size)) };
        let refuse = |name, text| Error::startup(format!("{name} is {text:?}, but must be a whole number"));
        let rank = rank.parse().map_err(|_| refuse(rank_name, rank))?;
        let size = announced.size().ok_or_else(|| refuse(size_name, size))?;
        if size > MOST_RANKS {
            let limit = format!("a rendezvous takes at most {MOST_RANKS}");
            return Err(Error::startup(format!("{size_name} is {size}, but {limit}")));
        } else if rank >= size {
            let limit = format!("must be below {size_name}, which is {size}");
            return Err(Error::startup(format!("{rank_name} is {rank}, but {limit}")));
        }

        let nodes = launcher.nodes.and_then(|name| environment.get(name));
        let is_on_one_node =
            (size == 1).then_some(true).or(nodes.map(|nodes| nodes == "1")).or(is_on_one_node(size));
        let host = match &settings.rendezvous_host {
            Some(host) => host.clone(),
            None if is_on_one_node == Some(true) => Ipv4Addr::LOCALHOST.to_string(),
            None => named_host()?,
        };
        // A launcher may say `localhost` to the first node alone, while the others call that node by name.
        let loopback = addresses::loopback(&host);
        Ok(Self {
            rank,
            size,
            job_id: String::new(),
            fingerprint: String::new(),
            ports: Vec::new(),
            only: loopback.filter(|_| is_on_one_node.unwrap_or(settings.rendezvous_host.is_some())),
            is_with_rank_0: is_on_one_node.unwrap_or(loopback.is_some()),
            host,
            launcher_secret: environment.get("PMI_SHARED_SECRET").map(Into::into),
            home: std::env::home_dir(),
            origin: announced.to_string(),
        })
    }

    /// Joins the job, and waits for its other ranks.
    pub(super) fn join(self, settings: &Settings) -> Result<Client> {
        let since = Instant::now();
        let admission = Arc::new(Admission::of(&self, settings)?);
        // A shell that is itself a rank, as under `srun --pty`, hands its programs the variables of a whole job.
        let mut advice = format!(
            ". If {} is left over from an outer job, such as an interactive shell's, unset those",
            self.origin
        );
        if self.only.is_none() {
            advice.insert_str(0, &format!(". If one was refused: {}", admission.advice()));
        }
        let (admitted, host) = self.enter(&admission, since, settings, &advice)?;
        let Admitted { socket, place, host_rank } = admitted;
        let host = host.filter(|_| host_rank == Some(self.rank));
        let server = match (place, &host) {
            (_, Some(host)) => format!("the rendezvous on {}, port {}", self.host, host.address().port()),
            (Place::Tcp { address, .. }, _) => {
                format!("the rendezvous on {}, port {}", self.host, address.port())
            }
            (Place::Local(_), _) => format!("the rendezvous on {}", self.host),
        };
        let Self { rank, size, job_id, .. } = self;
        let identity = Identity { name: "tcp", rank, size, job_id, server, server_rank: host_rank };
        meet(socket, identity, host, since, settings, &advice)
    }

    /// Becomes the host or gets in at it. It may start later than this rank, and its name may not resolve
    /// until then.
    fn enter(
        &self,
        admission: &Arc<Admission>,
        since: Instant,
        settings: &Settings,
        more_advice: &str,
    ) -> Result<(Admitted, Option<Host>)> {
        let (rank, mut warn_after) = (self.rank, settings.warn_after);
        let claim = Claim { rank, size: self.size, is_host: false };
        let mut connector = Connector::new(admission, claim, since, settings.startup_limit());
        let grace = if self.ports.len() > 1 { IMPOSTOR_GRACE } else { Duration::ZERO };
        let own = [Place::Local(self.socket_name())];
        let (mut located, mut host) = (Err(io::ErrorKind::NotFound.into()), None);
        loop {
            located = located.or_else(|_| self.locate(admission));
            let (is_here, places) = located.as_ref().map_or((false, &[][..]), |found| (found.0, &found.1));
            // Rank 0 listens wherever it is: the name may lead to it through a translation that it cannot see.
            let may_host = rank == 0 || is_here && !self.is_with_rank_0 && since.elapsed() >= HEAD_START;
            if host.is_none() && may_host {
                host = self.open(admission, claim, rank == 0 && is_here)?;
            }
            let is_host = host.as_ref().is_some_and(|host| is_here || host.has_callers());
            if let Some(admitted) = connector.round(if is_host { &own } else { places }, grace)? {
                return Ok((admitted, host));
            }

            let waited = since.elapsed();
            let story = || {
                let found = located.as_ref().map_or_else(io::Error::to_string, |_| connector.findings());
                let (host, ports) = (&self.host, self.list_ports());
                format!(
                    "rank {rank} waited {waited:.1?} for the job's host on {host}, port {ports} ({found})"
                )
            };
            if connector.time_left().is_zero() {
                let advice = "check that a rank, usually rank 0, has started there and can be reached, or \
                              raise UNICOMM_STARTUP_TIMEOUT";
                let detail = format!("{}, but it did not come; {advice}{more_advice}", story());
                return Err(Error::timeout(waited, Vec::from_iter((rank != 0).then_some(0)), detail));
            }
            // Every rank sees the same, so one speaks for all.
            if rank == 1 && warn_after.take_if(|after| waited >= *after).is_some() {
                warn(format!("{}, and is still waiting", story()));
            }
            // Nothing announces that a port has opened. Trying again after a fraction of the time waited
            // so far adds little delay, and spares a node that thousands of ranks are waiting for.
            let pause = (waited / 4).clamp(Duration::from_millis(1), Duration::from_millis(500));
            thread::sleep(pause.min(connector.time_left()));
        }
    }

    /// Whether the named node is this one, and the places at which to look for the host.
    pub(super) fn locate(&self, admission: &Admission) -> io::Result<(bool, Vec<Place>)> {
        let callable = |ip: IpAddr| if ip.is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { ip };
        let found = Vec::from_iter((self.host.as_str(), 0).to_socket_addrs()?.map(|at| callable(at.ip())));
        let is_here = found.iter().copied().any(addresses::is_own);
        if is_here && admission.goes_by_user() {
            return Ok((true, vec![Place::Local(self.socket_name())]));
        }
        let is_exact = is_here || !admission.allows_translation();
        let at_each_port = |ip| self.ports.iter().map(move |&port| SocketAddr::new(ip, port));
        let addresses = found.into_iter().flat_map(at_each_port);
        Ok((is_here, addresses.map(|address| Place::Tcp { address, is_exact }).collect()))
    }

    /// Listens on the first port that is free, unless another rank of this node is the host.
    fn open(&self, admission: &Arc<Admission>, claim: Claim, needs_port: bool) -> Result<Option<Host>> {
        let bound = unix::SocketAddr::from_abstract_name(self.socket_name())
            .and_then(|name| UnixListener::bind_addr(&name))
            .and_then(|local| local.set_nonblocking(true).map(|()| local));
        let local = match bound {
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => return Ok(None),
            bound => bound.map_err(|cause| Error::system("open the rendezvous's Unix socket", cause))?,
        };
        comm_core::internal::withhold_socket(&local);
        for &port in &self.ports {
            match host::listen(self.only, port) {
                Ok(listener) => {
                    return Host::start(listener, admission.clone(), Some(Owner { claim, local })).map(Some);
                }
                Err(cause) if cause.kind() == io::ErrorKind::AddrInUse || !needs_port => {}
                Err(cause) => return Err(Error::system(format!("listen on port {port} as rank 0"), cause)),
            }
        }
        if !needs_port {
            return Ok(None);
        }
        Err(Error::startup(format!(
            "rank 0 cannot host the rendezvous: port {} on {} is already in use, perhaps by another job; \
             set UNICOMM_RENDEZVOUS_PORT to a free port",
            self.list_ports(),
            self.host
        )))
    }

    /// The user is in it so that the same variables in another user's job do not stand in the way.
    pub(super) fn socket_name(&self) -> String {
        let job = format!("{} {} {:?}", rustix::process::geteuid().as_raw(), self.fingerprint, self.ports);
        format!("unicomm-rendezvous-{:032x}", hash::wide(job.as_bytes()))
    }

    fn list_ports(&self) -> String {
        Vec::from_iter(self.ports.iter().map(u16::to_string)).join(" or ")
    }
}
