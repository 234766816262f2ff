//! Accepts calls, and keeps the callers apart until they have proved the job's secret.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use super::{Answer, Claim, Credentials, Greeting, SignedClaim, Verdict};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SocketFlags};

use super::events::{Events, Source, Watched};
use super::partial::{Partial, say};

/// The most callers that have proved nothing. More wait in the kernel's queue.
pub const MOST_STRANGERS: usize = 128;

/// How long a caller has to prove itself, unless the timeout is shorter. A peer that was too slow calls again.
const PATIENCE: Duration = Duration::from_secs(10);

/// How long it has while others are waiting for its place.
const PATIENCE_IN_A_CROWD: Duration = Duration::from_millis(200);

/// Whom an acceptor greets, and what they must prove. [`Credentials`] alone ask the same of every TCP caller.
pub trait Policy {
    /// For greetings, which prove nothing.
    fn greeter(&self) -> &Credentials;

    /// The address that a new connection has called, or `None` to hang up without a word.
    fn called(&self, socket: &OwnedFd) -> Option<SocketAddr> {
        local_address(socket)
    }

    /// What a caller of that address must prove, or `None` if nobody is admitted there.
    fn credentials(&self, _called: SocketAddr) -> Option<&Credentials> {
        Some(self.greeter())
    }

    /// Whether a claim that is proved deserves a verdict. If not, it counts as unproved.
    fn is_valid(&self, _claim: Claim) -> bool {
        true
    }

    /// Bytes that follow every answer.
    fn trailer(&self) -> &[u8] {
        &[]
    }
}

impl Policy for Credentials {
    fn greeter(&self) -> &Credentials {
        self
    }
}

/// This end of a TCP connection.
pub fn local_address(socket: &OwnedFd) -> Option<SocketAddr> {
    net::getsockname(socket).ok()?.try_into().ok()
}

/// A connection that has proved nothing yet. It costs a fixed amount, whatever it sends.
#[derive(Debug)]
struct Stranger {
    number: u32,
    since: Instant,
    socket: Watched,
    called: SocketAddr,
    greeting: Greeting,
    claim: Partial<{ size_of::<SignedClaim>() }>,
}

/// A caller that knows the secret, and waits for its answer.
#[derive(Debug)]
pub struct Caller {
    /// Who it is.
    pub claim: Claim,
    socket: Watched,
    credentials: Credentials,
    greeting: Greeting,
    signed: SignedClaim,
}

/// Its owner passes the [`Source`]s of its events on to `accept`, `hear` and `tick`.
#[derive(Debug)]
pub struct Acceptor<P = Credentials> {
    listeners: Vec<Watched>,
    policy: P,
    /// Oldest first.
    strangers: VecDeque<Stranger>,
    next_number: u32,
    patience: Duration,
    /// Given up when descriptors run out, to learn whether the caller is a peer or only a stranger.
    spare: Option<OwnedFd>,
    /// While this is set, the listeners are not watched.
    closed_until: Option<Instant>,
}

impl<P: Policy> Acceptor<P> {
    /// The `listeners` never block, and `events` watches them.
    pub fn new(
        listeners: Vec<Watched>,
        policy: P,
        timeout: Option<Duration>,
        events: &Events,
    ) -> io::Result<Self> {
        let spare = Some(events.as_fd().try_clone_to_owned()?);
        Ok(Self {
            listeners,
            policy,
            strangers: VecDeque::new(),
            next_number: 0,
            patience: timeout.map_or(PATIENCE, |timeout| timeout.min(PATIENCE)),
            spare,
            closed_until: None,
        })
    }

    /// Whether it still takes calls. It closes for good when a listener is shut down.
    pub fn is_open(&self) -> bool {
        !self.listeners.is_empty()
    }

    /// Greets only some of those who are waiting, so that a flood cannot hold up those that are answering.
    pub fn accept(&mut self, events: &Events) {
        for index in 0..self.listeners.len() {
            for _ in 0..16 {
                if self.strangers.len() >= MOST_STRANGERS && !self.make_room(events) {
                    return;
                }
                match net::accept_with(&self.listeners[index], SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
                    // A caller that cannot be greeted has gone.
                    Ok(socket) => drop(self.greet(socket, events)),
                    Err(Errno::AGAIN) => break,
                    Err(Errno::INVAL) => return (self.listeners, self.strangers) = Default::default(),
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
        let called = self.policy.called(&socket).ok_or(io::ErrorKind::PermissionDenied)?;
        let greeting = self.policy.greeter().greet(called)?;
        let socket = events.watch(socket, Source::Stranger(number))?;
        say(&socket, &greeting)?;
        self.strangers.push_back(Stranger {
            number,
            since,
            socket,
            called,
            greeting,
            claim: Partial::default(),
        });
        events.wake_at(since + self.patience);
        Ok(())
    }

    /// Reads what a stranger has sent, and gives it up if that is its proof.
    pub fn hear(&mut self, number: u32) -> Option<Caller> {
        let index = self.strangers.iter().position(|stranger| stranger.number == number)?;
        let stranger = &mut self.strangers[index];
        let heard = stranger.claim.read(&stranger.socket).transpose()?;
        let Stranger { socket, called, greeting, .. } = self.strangers.remove(index)?;
        self.set_closed(None);
        let (signed, credentials) = (heard.ok()?, self.policy.credentials(called));
        let claim = credentials.and_then(|credentials| credentials.verify(&greeting, &signed));
        let Some((credentials, claim)) = credentials.zip(claim.filter(|&claim| self.policy.is_valid(claim)))
        else {
            // An answer without a proof tells a rank that its secret is wrong, and a stranger nothing.
            let _ = say(&socket, &vec![0; size_of::<Answer>() + self.policy.trailer().len()]);
            return None;
        };
        // A rank that has tired of waiting for the answer calls again, and must not count as gone.
        let is_waiting = net::recv(&socket, &mut [0], RecvFlags::PEEK) == Err(Errno::AGAIN);
        is_waiting.then(|| Caller { claim, socket, credentials: credentials.clone(), greeting, signed })
    }

    /// Gives the caller's socket if it was admitted. The error is that there is no descriptor for it.
    pub fn answer(
        &mut self,
        caller: Caller,
        verdict: Verdict,
        events: &Events,
    ) -> io::Result<Option<Watched>> {
        let Caller { claim, socket, credentials, greeting, signed } = caller;
        if verdict == Verdict::Admitted && self.spare.is_none() {
            self.spare = Some(events.as_fd().try_clone_to_owned().or_else(|cause| {
                self.strangers.pop_front().ok_or(cause)?;
                events.as_fd().try_clone_to_owned()
            })?);
        }
        let answer = credentials.answer(&greeting, &signed, verdict);
        let is_said = say(&socket, &[&answer, self.policy.trailer()].concat()).is_ok();
        Ok((is_said && verdict == Verdict::Admitted).then(|| {
            socket.report(Source::Peer(claim.rank), EventFlags::IN);
            socket
        }))
    }

    /// Does what is due, and asks to be woken for the rest.
    pub fn tick(&mut self, now: Instant, events: &Events) {
        self.strangers.retain(|stranger| now < stranger.since + self.patience);
        self.set_closed(self.closed_until.filter(|&until| now < until));
        let expiry = self.strangers.front().map(|oldest| oldest.since + self.patience);
        expiry.into_iter().chain(self.closed_until).for_each(|time| events.wake_at(time));
    }
}
