//! The rendezvous that one process opens, and names by an id that the program hands round.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use comm_backend::ReadSettings;
use comm_backend::tcp::Claim;
use comm_core::internal::{Bootstrap, Origin, Settings};
use comm_core::{Error, Result};
use hmac_sha256::Hash;

use super::addresses::{is_own, own_addresses};
use super::admission::Admission;
use super::guest::{Connector, Place};
use super::host::{self, Host};
use super::{MOST_RANKS, meet};
use crate::store::Identity;
use crate::support::random;

// An id is a version, a count of addresses, a port, a key, the addresses, and a checksum of all that.
const VERSION: u8 = 1;
const KEY: std::ops::Range<usize> = 4..28;
const ADDRESSES: std::ops::Range<usize> = 28..124;

/// The hosts of the ids that this process has made, until one of its ranks joins and takes one over.
static HOSTS: Mutex<Vec<(UniqueId, Host)>> = Mutex::new(Vec::new());

/// Names one job for ranks that no launcher connects: where they meet, and the secret that admits them.
///
/// One process makes it, and must keep running until the job ends. The program hands it to the ranks in
/// its own way, as [bytes](Self::to_bytes) or as text (`to_string` and `parse`). Whoever has it can join,
/// so treat it as a password.
#[derive(Clone, PartialEq, Eq)]
pub struct UniqueId([u8; Self::LEN]);

impl UniqueId {
    /// The length of an id in bytes.
    pub const LEN: usize = 128;

    /// Opens a rendezvous in this process, with the settings of the environment.
    pub fn new() -> Result<Self> {
        Self::with_settings(&Settings::from_env()?)
    }

    #[doc(hidden)]
    pub fn with_settings(settings: &Settings) -> Result<Self> {
        let mut addresses = match &settings.rendezvous_host {
            Some(name) => {
                let unknown = |cause| Error::setting("UNICOMM_RENDEZVOUS_HOST", format!("{name}: {cause}"));
                (name.as_str(), 0).to_socket_addrs().map_err(unknown)?.map(|found| found.ip()).collect()
            }
            None => own_addresses(),
        };
        addresses.truncate(ADDRESSES.len() / 16);
        let only = addresses.first().filter(|_| addresses.iter().all(IpAddr::is_loopback));
        let port = settings.rendezvous_port.unwrap_or(0);
        let listener = host::listen(only.copied(), port).map_err(|cause| {
            Error::startup(format!(
                "cannot host a rendezvous on port {port}: {cause}; set UNICOMM_RENDEZVOUS_PORT to a free port"
            ))
        })?;
        let port = listener.local_addr().map_err(|cause| Error::system("find the port", cause))?.port();

        let mut bytes = [0; Self::LEN];
        bytes[..4].copy_from_slice(&[[VERSION, addresses.len() as u8], port.to_le_bytes()].concat());
        let key =
            random::<{ KEY.end - KEY.start }>().map_err(|cause| Error::system("make a secret", cause))?;
        bytes[KEY].copy_from_slice(&key);
        for (place, address) in bytes[ADDRESSES].chunks_mut(16).zip(addresses) {
            place.copy_from_slice(&match address {
                IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
                IpAddr::V6(address) => address.octets(),
            });
        }
        let checksum = Hash::hash(&bytes[..ADDRESSES.end]);
        bytes[ADDRESSES.end..].copy_from_slice(&checksum[..Self::LEN - ADDRESSES.end]);

        let id = Self(bytes);
        let host = Host::start(listener, Arc::new(id.admission(settings)), None)?;
        let mut hosts = HOSTS.lock().unwrap_or_else(PoisonError::into_inner);
        hosts.retain(|(_, host)| !host.has_ended());
        hosts.push((id.clone(), host));
        Ok(id)
    }

    /// The id as bytes, which mean the same on every machine.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        self.0
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave. Bytes that were cut short or changed are an error.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let refuse = |detail: String| Error::invalid("read a unique id", detail);
        let bytes: [u8; Self::LEN] = (bytes.try_into()).map_err(|_| {
            refuse(format!("it has {} bytes, not {}; pass all of it", bytes.len(), Self::LEN))
        })?;
        if !Hash::hash(&bytes[..ADDRESSES.end]).starts_with(&bytes[ADDRESSES.end..]) {
            return Err(refuse("its checksum is wrong; pass it exactly as it was made".into()));
        }
        if bytes[0] != VERSION {
            return Err(refuse("another version of unicomm made it; run one build on every rank".into()));
        }
        Ok(Self(bytes))
    }

    fn admission(&self, settings: &Settings) -> Admission {
        Admission::by_secret(
            &self.0,
            &[&self.0[KEY], settings.secret.as_deref().unwrap_or_default().as_bytes()].concat(),
        )
    }

    /// A name that gives nothing away.
    fn job_id(&self) -> String {
        Hash::hash(&self.0)[8..16].iter().fold("id-".into(), |text, byte| format!("{text}{byte:02x}"))
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        let port = u16::from_le_bytes([self.0[2], self.0[3]]);
        let addresses = self.0[ADDRESSES].as_chunks::<16>().0.iter().take(self.0[1].into());
        addresses.map(|&octets| SocketAddr::new(Ipv6Addr::from(octets).to_canonical(), port)).collect()
    }
}

impl fmt::Display for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("UniqueId");
        fields.field("job", &self.job_id()).field("addresses", &self.addresses()).finish_non_exhaustive()
    }
}

impl FromStr for UniqueId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digits: Option<Vec<u32>> = text.trim().chars().map(|digit| digit.to_digit(16)).collect();
        let digits = digits.filter(|digits| digits.len() == 2 * Self::LEN).ok_or_else(|| {
            let detail =
                format!("it must be {} hexadecimal digits; pass all of it, and no more", 2 * Self::LEN);
            Error::invalid("read a unique id", detail)
        })?;
        Self::from_bytes(&Vec::from_iter(digits.chunks(2).map(|pair| (pair[0] * 16 + pair[1]) as u8)))
    }
}

/// Opens a rendezvous in a process that is already a rank. The variables may name the port that its own job holds, and a
/// host that is another node or has been lost.
pub fn open_rendezvous_here(settings: &Settings) -> Result<UniqueId> {
    let is_here = |name: &String| {
        (name.as_str(), 0).to_socket_addrs().is_ok_and(|mut found| found.any(|at| is_own(at.ip())))
    };
    let origins = &settings.origins;
    UniqueId::with_settings(&Settings {
        rendezvous_host: (settings.rendezvous_host.clone())
            .filter(|name| origins.rendezvous_host == Origin::Code || is_here(name)),
        rendezvous_port: settings.rendezvous_port.filter(|_| origins.rendezvous_port == Origin::Code),
        ..settings.clone()
    })
}

/// Closes the rendezvous of an id that this process has made, unless it has joined that job.
pub fn withdraw_unique_id(id: &UniqueId) {
    drop(take_host(id));
}

fn take_host(id: &UniqueId) -> Option<Host> {
    let mut hosts = HOSTS.lock().unwrap_or_else(PoisonError::into_inner);
    hosts.iter().position(|(made, _)| made == id).map(|index| hosts.swap_remove(index).1)
}

/// Joins the job that `id` names, and waits for its other ranks.
pub fn from_unique_id(
    id: &UniqueId,
    rank: usize,
    size: usize,
    settings: &Settings,
) -> Result<impl Bootstrap + use<>> {
    if rank >= size || size > MOST_RANKS {
        let detail = format!("found rank {rank} and size {size}, but need rank < size <= {MOST_RANKS}");
        return Err(Error::invalid("join by unique id", detail));
    }
    let host = take_host(id);
    let (since, limit) = (Instant::now(), settings.startup_limit());
    let claim = Claim { rank, size, is_host: host.is_some() };
    let addresses = host.as_ref().map_or_else(|| id.addresses(), |host| vec![host.address()]);
    let places = Vec::from_iter(addresses.into_iter().map(|address| Place::Tcp { address, is_exact: false }));
    let admission = id.admission(settings);
    let mut connector = Connector::new(&admission, claim, since, limit);
    let admitted = connector.enter_any(&places)?.ok_or_else(|| {
        Error::startup(format!(
            "rank {rank} cannot reach the host of its rendezvous ({}); check that the process that made the \
             id still runs and that the id has not served another job, or set UNICOMM_RENDEZVOUS_HOST there",
            connector.findings()
        ))
    })?;
    let (socket, server) = (admitted.socket, format!("the rendezvous on {}", admitted.place));
    let identity = Identity { name: "tcp", rank, size, job_id: id.job_id(), server, server_rank: None };
    meet(socket, identity, host, since, settings, "")
}
