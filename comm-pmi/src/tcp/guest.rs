//! A rank's attempts to be admitted by the host of its rendezvous.

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use comm_backend::tcp::{Claim, Credentials, Partial, Verdict, say};
use comm_core::{Error, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::admission::{Admission, LOCAL_ADDRESS};
use super::host::{Reply, describe_claimed};
use super::tune;
use crate::support::poll_until;

/// How long a place gets to greet at first. It doubles while the deadline allows.
const FIRST_PATIENCE: Duration = Duration::from_secs(1);

/// How long one that has greeted gets to answer a claim. A host may have thousands before it.
const ANSWER_TIME: Duration = Duration::from_secs(10);

/// Where a host may be.
#[derive(Clone, Debug)]
pub(super) enum Place {
    /// The abstract Unix socket of this name.
    Local(String),
    /// With `is_exact`, the host must see itself at this very address.
    Tcp { address: SocketAddr, is_exact: bool },
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(_) => f.write_str("this node"),
            Self::Tcp { address, .. } => address.fmt(f),
        }
    }
}

pub(super) struct Admitted {
    pub(super) socket: OwnedFd,
    pub(super) place: Place,
    /// The rank whose process is the host, if that is known.
    pub(super) host_rank: Option<usize>,
}

/// Why one attempt did not get in.
enum Miss {
    /// The host is not at this place, for this reason. It may be later.
    Absent(String),
    /// Nothing answered in time.
    Silent,
    /// The connection closed halfway, as when a busy host drops a caller.
    HungUp,
    /// Something greets in this job's name, but does not prove that it is the host.
    Unproved(String),
    /// No other attempt can do better.
    Fatal(Error),
}

impl From<io::Error> for Miss {
    fn from(cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock => Self::Silent,
            _ => Self::Absent(cause.to_string()),
        }
    }
}

pub(super) struct Connector<'a> {
    admission: &'a Admission,
    claim: Claim,
    deadline: Instant,
    patience: Duration,
    /// What the last round found at each place.
    found: BTreeMap<String, String>,
    /// Whether the last round met a silence or a dropped connection, as a busy host may cause.
    is_in_doubt: bool,
    /// Since when every round has met a host that proves nothing, and the error for it.
    unproved: Option<(Instant, Error)>,
}

impl<'a> Connector<'a> {
    pub(super) fn new(admission: &'a Admission, claim: Claim, since: Instant, limit: Duration) -> Self {
        let (deadline, patience, found) = (since + limit, FIRST_PATIENCE, BTreeMap::new());
        Self { admission, claim, deadline, patience, found, is_in_doubt: false, unproved: None }
    }

    /// Gets in at a host that was listening before this rank learned of it, unless that has gone.
    pub(super) fn enter_any(&mut self, places: &[Place]) -> Result<Option<Admitted>> {
        loop {
            let admitted = self.round(places, Duration::ZERO)?;
            if admitted.is_some() || !self.is_in_doubt || self.time_left().is_zero() {
                return Ok(admitted);
            }
            thread::sleep(Duration::from_millis(20));
        }
    }

    /// Tries each place once. A host that proves nothing is an error once no other has appeared for `grace`.
    pub(super) fn round(&mut self, places: &[Place], grace: Duration) -> Result<Option<Admitted>> {
        let unproved_since = self.unproved.take().map_or_else(Instant::now, |unproved| unproved.0);
        let mut met_silence = false;
        (self.is_in_doubt, self.found) = Default::default();
        for place in places {
            let found = match self.attempt(place) {
                Ok(admitted) => return Ok(Some(admitted)),
                Err(Miss::Fatal(error)) => return Err(error),
                Err(Miss::Absent(found)) => found,
                Err(Miss::Unproved(reason)) => {
                    self.unproved = Some((unproved_since, self.refusal(place, &reason)));
                    reason
                }
                Err(Miss::Silent) => {
                    (met_silence, self.is_in_doubt) = (true, true);
                    "no answer".into()
                }
                Err(Miss::HungUp) => {
                    self.is_in_doubt = true;
                    "the connection was closed".into()
                }
            };
            self.found.insert(place.to_string(), found);
        }
        if met_silence {
            self.patience = (self.patience * 2).min(8 * FIRST_PATIENCE);
        }
        self.unproved.take_if(|(since, _)| since.elapsed() >= grace).map_or(Ok(None), |(_, error)| Err(error))
    }

    /// What the last round found.
    pub(super) fn findings(&self) -> String {
        Vec::from_iter(self.found.iter().map(|(place, found)| format!("{place}: {found}"))).join("; ")
    }

    pub(super) fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    fn within_deadline(&self, wait: Duration) -> Duration {
        wait.min(self.time_left()).max(Duration::from_millis(100))
    }

    fn refusal(&self, place: &Place, reason: &str) -> Error {
        Error::startup(format!("the rendezvous on {place} refused rank {}: {reason}", self.claim.rank))
    }

    /// It sends nothing until the other side has greeted in this job's name.
    fn attempt(&self, place: &Place) -> Result<Admitted, Miss> {
        let patience = self.within_deadline(self.patience);
        let (socket, called) = match place {
            Place::Local(name) => (self.connect_locally(name)?, LOCAL_ADDRESS),
            Place::Tcp { address, .. } => (connect(*address, patience)?, *address),
        };
        tune(&socket);
        let greeting = receive(&socket, patience)?;
        let local = self.admission.local();
        local.check_greeting(&greeting, called).map_err(|found| Miss::Absent(found.into()))?;
        let credentials = match place {
            Place::Local(_) => local,
            Place::Tcp { is_exact: true, .. } if !Credentials::is_from(&greeting, called) => {
                let reason = "that address is forwarded to the host; call the host's own address, or to \
                              allow translation between nodes, give every rank the same UNICOMM_SECRET";
                return Err(Miss::Unproved(reason.into()));
            }
            Place::Tcp { .. } => self.admission.remote().map_err(Miss::Fatal)?,
        };
        let claim = credentials.sign(&greeting, self.claim)?;
        say(&socket, &claim).map_err(|_| Miss::HungUp)?;
        let reply: Reply = receive(&socket, self.within_deadline(ANSWER_TIME))?;
        let [answer @ .., a, b, c, d] = reply;
        let Claim { rank, size, .. } = self.claim;
        match credentials.read_answer(&greeting, &claim, &answer) {
            Some(Verdict::Admitted) => {
                let host_rank = Some(u32::from_le_bytes([a, b, c, d]) as usize).filter(|&host| host < size);
                Ok(Admitted { socket, place: place.clone(), host_rank })
            }
            Some(Verdict::Claimed) => Err(Miss::Fatal(self.refusal(place, &describe_claimed(rank)))),
            Some(Verdict::Over) => Err(Miss::Absent("this rank has already been in the job there".into())),
            Some(Verdict::OtherSize(other)) => {
                let reason =
                    format!("the job there has size {other}, not {size}; give every rank the same size");
                Err(Miss::Fatal(self.refusal(place, &reason)))
            }
            None => Err(Miss::Unproved(format!("its secret differs; {}", self.admission.advice()))),
        }
    }

    /// It does not block, as it would on a listener that accepts nothing.
    fn connect_locally(&self, name: &str) -> Result<OwnedFd, Miss> {
        let connect = || {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
            rustix::net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
            io::Result::Ok(socket)
        };
        match connect() {
            Ok(socket) if self.admission.is_own_user(&socket) => Ok(socket),
            Ok(_) => Err(Miss::Absent("another user holds the job's Unix socket".into())),
            Err(cause) if cause.kind() == io::ErrorKind::ConnectionRefused => {
                Err(Miss::Absent("no process of this user hosts it".into()))
            }
            Err(cause) => Err(cause.into()),
        }
    }
}

fn connect(address: SocketAddr, patience: Duration) -> io::Result<OwnedFd> {
    let socket = TcpStream::connect_timeout(&address, patience)?;
    // With nobody listening, a socket whose own port happens to be the same connects to itself.
    if socket.local_addr()? == address {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    Ok(socket.into())
}

fn receive<const N: usize>(socket: &OwnedFd, patience: Duration) -> Result<[u8; N], Miss> {
    let (mut partial, deadline) = (Partial::default(), Instant::now() + patience);
    while poll_until(&mut [PollFd::new(socket, PollFlags::IN)], Some(deadline))? {
        if let Some(message) = partial.read(socket).map_err(|_| Miss::HungUp)? {
            return Ok(message);
        }
    }
    Err(Miss::Silent)
}
