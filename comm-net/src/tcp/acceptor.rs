//! Listens for peers, and keeps callers apart until they have proved the job's secret.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use comm_core::internal::{Answer, Claim, Credentials, Greeting, SignedClaim, Verdict};
use comm_core::{Error, Result};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, sockopt};

use super::address::Listed;
use super::events::{Events, Source, Watched};
use super::interfaces::Interface;
use super::socket::{self, Partial, Socket};

/// The most callers that have proved nothing. More wait in the kernel's queue.
pub(super) const MOST_STRANGERS: usize = 128;

/// How long a caller has to prove itself, unless the timeout is shorter. A peer that was too slow calls again.
const PATIENCE: Duration = Duration::from_secs(10);

/// How long it has while others are waiting for its place.
const PATIENCE_IN_A_CROWD: Duration = Duration::from_millis(200);

struct Stranger {
    number: u32,
    since: Instant,
    socket: Socket,
    greeting: Greeting,
    claim: Partial<{ size_of::<SignedClaim>() }>,
}

/// A caller that knows the secret, and waits for its answer.
pub(super) struct Caller {
    pub(super) claim: Claim,
    socket: Socket,
    greeting: Greeting,
    signed: SignedClaim,
}

pub(super) struct Acceptor {
    listeners: Vec<Watched>,
    credentials: Credentials,
    /// Oldest first.
    strangers: VecDeque<Stranger>,
    next_number: u32,
    patience: Duration,
    /// Given up when descriptors run out, to learn whether the caller is a peer or only a stranger.
    spare: Option<OwnedFd>,
    /// While this is set, the listeners are not watched.
    closed_until: Option<Instant>,
}

/// Listeners, and the addresses at which they can be called.
pub(super) type Listening = (Vec<Watched>, Vec<Listed>);

/// Listens on every address of the node at once, and offers `interfaces`.
pub(super) fn listen_everywhere(interfaces: &[Interface], events: &Events) -> io::Result<Listening> {
    let mut listeners = Vec::new();
    let (bound, second) = on_any_address(|address| listen_twice(address, events, &mut listeners))?;
    let served = interfaces.iter().filter(|one| one.ip.is_ipv4() || bound.is_ipv6());
    Ok((
        listeners,
        served.map(|one| (SocketAddr::new(one.ip, bound.port()), one.standing(), second)).collect(),
    ))
}

/// Listens on `interfaces` alone. An address that is not usable yet is left out, unless all are.
pub(super) fn listen_on(interfaces: &[Interface], events: &Events) -> io::Result<Listening> {
    let (mut listeners, mut addresses) = (Vec::new(), Vec::new());
    for one in interfaces {
        let address = match one.ip {
            IpAddr::V4(ip) => SocketAddr::from((ip, 0)),
            IpAddr::V6(ip) => SocketAddrV6::new(ip, 0, 0, one.scope).into(),
        };
        match listen_twice(address, events, &mut listeners) {
            Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => {}
            listening => addresses.push(listening.map(|(bound, second)| (bound, one.standing(), second))?),
        }
    }
    if listeners.is_empty() { Err(Errno::ADDRNOTAVAIL.into()) } else { Ok((listeners, addresses)) }
}

/// Holds a port of every address without listening at it.
pub(super) fn hold_closed_port() -> io::Result<(OwnedFd, SocketAddr)> {
    on_any_address(bind)
}

fn on_any_address<T>(mut open: impl FnMut(SocketAddr) -> io::Result<T>) -> io::Result<T> {
    open((Ipv6Addr::UNSPECIFIED, 0).into()).or_else(|_| open((Ipv4Addr::UNSPECIFIED, 0).into()))
}

/// Gives the first listener's address, and the second's port or zero.
fn listen_twice(
    address: SocketAddr,
    events: &Events,
    listeners: &mut Vec<Watched>,
) -> io::Result<(SocketAddr, u16)> {
    let mut listen = || {
        let (listener, bound) = bind(address)?;
        net::listen(&listener, i32::MAX)?;
        listeners.push(events.watch(listener, Source::Listener)?);
        io::Result::Ok(bound)
    };
    Ok((listen()?, listen().map_or(0, |second| second.port())))
}

fn bind(address: SocketAddr) -> io::Result<(OwnedFd, SocketAddr)> {
    let socket = socket::open(address)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    net::bind(&socket, &address)?;
    let bound = net::getsockname(&socket)?.try_into()?;
    Ok((socket, bound))
}

impl Acceptor {
    pub(super) fn new(
        listeners: Vec<Watched>,
        credentials: Credentials,
        timeout: Option<Duration>,
        events: &Events,
    ) -> io::Result<Self> {
        let spare = Some(events.as_fd().try_clone_to_owned()?);
        Ok(Self {
            listeners,
            credentials,
            strangers: VecDeque::new(),
            next_number: 0,
            patience: timeout.map_or(PATIENCE, |timeout| timeout.min(PATIENCE)),
            spare,
            closed_until: None,
        })
    }

    /// Greets some of those who are waiting.
    pub(super) fn accept(&mut self, events: &Events) {
        for index in 0..self.listeners.len() {
            for _ in 0..16 {
                if self.strangers.len() >= MOST_STRANGERS && !self.make_room(events) {
                    return;
                }
                match net::accept_with(&self.listeners[index], socket::FLAGS) {
                    // A caller that cannot be greeted has gone.
                    Ok(socket) => drop(self.greet(socket, events)),
                    Err(Errno::AGAIN) => break,
                    Err(Errno::INTR | Errno::CONNABORTED) => {}
                    Err(Errno::MFILE | Errno::NFILE) if self.spare.take().is_some() => {}
                    Err(_) if self.make_room(events) => {}
                    Err(_) => return,
                }
            }
        }
    }

    /// Drops the oldest stranger if it has had its chance, and otherwise lets nobody in until it has.
    fn make_room(&mut self, events: &Events) -> bool {
        let now = Instant::now();
        let due = self.strangers.front().map_or(now, |oldest| oldest.since) + PATIENCE_IN_A_CROWD;
        if due <= now {
            self.strangers.pop_front();
        } else {
            self.set_closed(Some(due));
            events.wake_at(due);
        }
        due <= now
    }

    fn set_closed(&mut self, until: Option<Instant>) {
        if std::mem::replace(&mut self.closed_until, until).is_some() != until.is_some() {
            let when = if until.is_some() { EventFlags::empty() } else { EventFlags::IN };
            self.listeners.iter().for_each(|listener| listener.report(Source::Listener, when));
        }
    }

    fn greet(&mut self, socket: OwnedFd, events: &Events) -> io::Result<()> {
        let (number, since) = (self.next_number, Instant::now());
        self.next_number = number.wrapping_add(1);
        let greeting = self.credentials.greet(net::getsockname(&socket)?.try_into()?)?;
        let socket = Socket::new(events.watch(socket, Source::Stranger(number))?);
        socket.say(&greeting)?;
        self.strangers.push_back(Stranger { number, since, socket, greeting, claim: Partial::new() });
        events.wake_at(since + self.patience);
        Ok(())
    }

    /// Reads what a stranger has sent, and gives it up if that is its proof.
    pub(super) fn hear(&mut self, number: u32) -> Option<Caller> {
        let index = self.strangers.iter().position(|stranger| stranger.number == number)?;
        let stranger = &mut self.strangers[index];
        let heard = stranger.claim.read(&stranger.socket).transpose()?;
        let Stranger { socket, greeting, .. } = self.strangers.remove(index)?;
        self.set_closed(None);
        let signed = heard.ok()?;
        let Some(claim) = self.credentials.verify(&greeting, &signed) else {
            // An answer without a proof tells a rank that its secret is wrong, and a stranger nothing.
            let _ = socket.say(&[0; size_of::<Answer>()]);
            return None;
        };
        Some(Caller { claim, socket, greeting, signed })
    }

    /// Gives the caller's socket if it was admitted. The error is that there is no descriptor for it.
    pub(super) fn answer(
        &mut self,
        caller: Caller,
        verdict: Verdict,
        events: &Events,
    ) -> Result<Option<Socket>> {
        let Caller { claim, socket, greeting, signed } = caller;
        if verdict == Verdict::Admitted && self.spare.is_none() {
            let spare = events.as_fd().try_clone_to_owned().or_else(|cause| {
                self.strangers.pop_front().ok_or(cause)?;
                events.as_fd().try_clone_to_owned()
            });
            self.spare = Some(spare.map_err(|cause| {
                let action = format!("take a TCP connection from rank {}", claim.rank);
                Error::system(action, io::Error::new(cause.kind(), socket::explain(&cause)))
            })?);
        }
        let is_said = socket.say(&self.credentials.answer(&greeting, &signed, verdict)).is_ok();
        Ok((is_said && verdict == Verdict::Admitted).then(|| {
            socket.watched.report(Source::Peer(claim.rank), EventFlags::IN);
            socket
        }))
    }

    /// Does what is due, and asks to be woken for the rest.
    pub(super) fn tick(&mut self, now: Instant, events: &Events) {
        self.strangers.retain(|stranger| now < stranger.since + self.patience);
        self.set_closed(self.closed_until.filter(|&until| now < until));
        let expiry = self.strangers.front().map(|oldest| oldest.since + self.patience);
        expiry.into_iter().chain(self.closed_until).for_each(|time| events.wake_at(time));
    }
}
