//! A rank's way to the host of its rendezvous.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::{Duration, Instant};

use comm_core::internal::{Claim, Credentials, Verdict};
use comm_core::{Error, Result};
use rustix::event::{PollFd, PollFlags};

use super::host::describe_claimed;
use super::{IF_LEFT_OVER, list_ports, tune};
use crate::support::{poll_until, report};

/// How long an address gets to answer at first. It doubles while the deadline allows.
const FIRST_PATIENCE: Duration = Duration::from_secs(1);

/// Why one attempt did not get in.
pub(super) enum Miss {
    /// The host is not at this address, for this reason. It may be later.
    Absent(String),
    /// Nothing answered in time.
    Silent,
    /// The connection closed halfway, as when a busy host drops a caller.
    HungUp,
    Claimed,
    /// The host is there, and will never admit this rank.
    Refused(String),
}

impl From<io::Error> for Miss {
    fn from(cause: io::Error) -> Self {
        if cause.kind() == io::ErrorKind::TimedOut { Self::Silent } else { Self::Absent(cause.to_string()) }
    }
}

pub(super) struct Visit<'a> {
    pub(super) credentials: &'a Credentials,
    pub(super) claim: Claim,
    pub(super) since: Instant,
    pub(super) limit: Duration,
}

/// What was last found at each place that was tried.
#[derive(Default)]
struct Attempts {
    found: BTreeMap<String, String>,
    /// Whether the last round met a silence or a dropped connection, as a busy host may cause.
    is_in_doubt: bool,
}

impl Attempts {
    fn describe(&self) -> String {
        Vec::from_iter(self.found.iter().map(|(place, found)| format!("{place}: {found}"))).join("; ")
    }
}

impl Visit<'_> {
    /// Gets in at a host that was listening before this rank learned of it.
    pub(super) fn enter_any(&self, addresses: &[SocketAddr]) -> Result<TcpStream> {
        let (mut attempts, mut patience) = (Attempts::default(), FIRST_PATIENCE);
        loop {
            if let Some(socket) = self.round(addresses, &mut patience, &mut attempts)? {
                return Ok(socket);
            }
            if !attempts.is_in_doubt || self.time_left().is_zero() {
                return Err(Error::startup(format!(
                    "rank {} cannot reach the host of its rendezvous ({}); check that the process that made \
                     the id still runs and that the id has not served another job, or set \
                     UNICOMM_RENDEZVOUS_HOST there",
                    self.claim.rank,
                    attempts.describe()
                )));
            }
            thread::sleep(Duration::from_millis(20));
        }
    }

    /// Gets in at rank 0, which may start later than this rank, and whose name may not resolve until then.
    pub(super) fn enter_when_open(
        &self,
        host: &str,
        ports: &[u16],
        mut warn_after: Option<Duration>,
    ) -> Result<TcpStream> {
        let (mut attempts, mut patience, mut addresses) = (Attempts::default(), FIRST_PATIENCE, Vec::new());
        loop {
            if addresses.is_empty() {
                attempts.found.clear();
                match (host, 0).to_socket_addrs() {
                    Ok(found) => {
                        let at_each_port =
                            |at: SocketAddr| ports.iter().map(move |&port| (at.ip(), port).into());
                        addresses.extend::<Vec<SocketAddr>>(found.flat_map(at_each_port).collect());
                    }
                    Err(cause) => _ = attempts.found.insert(host.into(), cause.to_string()),
                }
            }
            if let Some(socket) = self.round(&addresses, &mut patience, &mut attempts)? {
                return Ok(socket);
            }
            let (rank, waited) = (self.claim.rank, self.since.elapsed());
            let story = || {
                let (ports, attempts) = (list_ports(ports), attempts.describe());
                format!("rank {rank} waited {waited:.1?} for rank 0 on {host}, port {ports} ({attempts})")
            };
            if self.time_left().is_zero() {
                let advice =
                    "check that it started and can be reached there, or raise UNICOMM_STARTUP_TIMEOUT";
                return Err(Error::timeout(
                    waited,
                    vec![0],
                    format!("{}, but it did not come; {advice}{IF_LEFT_OVER}", story()),
                ));
            }
            // Every rank sees the same, so one speaks for all.
            if rank == 1 && warn_after.take_if(|after| waited >= *after).is_some() {
                report(&format!("{}, and is still waiting", story()));
            }
            // Nothing announces that a port has opened. Trying again after a fraction of the time waited
            // so far adds little delay, and spares a node that thousands of ranks are waiting for.
            let pause = (waited / 4).clamp(Duration::from_millis(1), Duration::from_millis(500));
            thread::sleep(pause.min(self.time_left()));
        }
    }

    pub(super) fn claimed(&self, address: SocketAddr) -> Error {
        Error::startup(format!("at the rendezvous on {address}, {}", describe_claimed(self.claim.rank)))
    }

    fn time_left(&self) -> Duration {
        self.limit.saturating_sub(self.since.elapsed())
    }

    /// Tries each address once.
    fn round(
        &self,
        addresses: &[SocketAddr],
        patience: &mut Duration,
        attempts: &mut Attempts,
    ) -> Result<Option<TcpStream>> {
        attempts.is_in_doubt = false;
        let mut met_silence = false;
        for &address in addresses {
            let found = match self
                .knock(address, (*patience).min(self.time_left()).max(Duration::from_millis(100)))
            {
                Ok(socket) => return Ok(Some(socket)),
                Err(Miss::Claimed) => return Err(self.claimed(address)),
                Err(Miss::Refused(reason)) => {
                    let rank = self.claim.rank;
                    return Err(Error::startup(format!(
                        "the rendezvous on {address} refused rank {rank}: {reason}"
                    )));
                }
                Err(Miss::Absent(found)) => found,
                Err(Miss::Silent) => {
                    (met_silence, attempts.is_in_doubt) = (true, true);
                    "no answer".into()
                }
                Err(Miss::HungUp) => {
                    attempts.is_in_doubt = true;
                    "the connection was closed".into()
                }
            };
            attempts.found.insert(address.to_string(), found);
        }
        if met_silence {
            *patience = (*patience * 2).min(8 * FIRST_PATIENCE);
        }
        Ok(None)
    }

    /// One attempt. It sends nothing until the other side has shown that it hosts this job.
    pub(super) fn knock(&self, address: SocketAddr, patience: Duration) -> Result<TcpStream, Miss> {
        let mut socket = TcpStream::connect_timeout(&address, patience)?;
        // With nobody listening, a socket whose own port happens to be the same connects to itself.
        if socket.local_addr()? == address {
            return Err(io::Error::from(io::ErrorKind::ConnectionRefused).into());
        }
        tune(&socket);
        let greeting = receive(&mut socket, Instant::now() + patience)?;
        self.credentials.check_greeting(&greeting, address).map_err(|found| Miss::Absent(found.into()))?;
        let claim = self.credentials.sign(&greeting, self.claim)?;
        socket.write_all(&claim).map_err(|_| Miss::HungUp)?;
        // Hanging up now would count as leaving the job, so this waits as long as it may.
        let answer = receive(&mut socket, Instant::now() + self.time_left().max(patience))?;
        match self.credentials.read_answer(&greeting, &claim, &answer) {
            Some(Verdict::Admitted) => Ok(socket),
            Some(Verdict::Claimed) => Err(Miss::Claimed),
            Some(Verdict::Over) => Err(Miss::Absent("this rank has already been in the job there".into())),
            Some(Verdict::OtherSize(size)) => Err(Miss::Refused(format!(
                "the job there has size {size}, not {}; give every rank the same size",
                self.claim.size
            ))),
            None => Err(Miss::Refused("its secret differs; give every rank the same UNICOMM_SECRET".into())),
        }
    }
}

fn receive<const N: usize>(socket: &mut TcpStream, deadline: Instant) -> Result<[u8; N], Miss> {
    let (mut message, mut received) = ([0; N], 0);
    while received < N {
        if !poll_until(&mut [PollFd::new(socket, PollFlags::IN)], Some(deadline))? {
            return Err(Miss::Silent);
        }
        match socket.read(&mut message[received..]) {
            Ok(len @ 1..) => received += len,
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            _ => return Err(Miss::HungUp),
        }
    }
    Ok(message)
}
