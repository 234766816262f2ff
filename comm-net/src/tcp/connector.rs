//! How two ranks come to have exactly one connection, whichever of them calls and on however many addresses.
//!
//! No frame travels before both ends know that a connection is the one. The lower rank decides: it
//! takes the first that passes the handshake. If it was called, its answer says so. If it called, it
//! sends one more byte. Until then the higher rank holds on to every connection that has passed.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use comm_backend::tcp::{Answer, Claim, Credentials, Events, Greeting, Partial, SignedClaim, Verdict, say};
use comm_core::internal::Loss;

use super::address::Ways;
use super::mute::{Listener, MuteCheck, Ports};
use super::socket::{self, Socket};

/// The head start of each address over the next, as in RFC 8305.
const STAGGER: Duration = Duration::from_millis(250);

/// The same once something has picked up, which is most likely the peer, with other things to do.
const STAGGER_WHEN_CONNECTED: Duration = Duration::from_secs(2);

/// How often a peer may hang up in the handshake, as it does on a caller that is slow in a crowd.
const MOST_REDIALS: u32 = 20;

const CHOSEN: [u8; 1] = [1];

enum Stage {
    Greeting(Partial<{ size_of::<Greeting>() }>),
    Answer(Greeting, SignedClaim, Partial<{ size_of::<Answer>() }>),
    /// The peer called, and has yet to say whether this is the one.
    Choice,
}

struct Attempt {
    socket: Socket,
    address: SocketAddr,
    /// The peer's other ports there, and the check that uses them until it has an answer.
    ports: Option<Ports>,
    mute_check: Option<MuteCheck>,
    stage: Stage,
}

/// Why an attempt has ended.
struct Miss {
    why: String,
    is_worth_repeating: bool,
    is_refusal: bool,
}

impl<T: Into<String>> From<T> for Miss {
    fn from(why: T) -> Self {
        Self { why: why.into(), is_worth_repeating: false, is_refusal: false }
    }
}

impl Miss {
    fn of(error: io::Error) -> Self {
        Self {
            is_refusal: error.kind() == io::ErrorKind::ConnectionRefused,
            ..socket::explain(&error).into()
        }
    }
}

pub(super) struct Connector {
    me: Claim,
    peer: usize,
    credentials: Credentials,
    /// The seconds between keepalive probes, if any.
    pub(super) probe_interval: Option<u16>,
    /// Why there is nothing to try, if the peer's endpoint address could not be had.
    pub(super) missing_address: Option<String>,
    untried: VecDeque<(SocketAddr, Option<Ports>)>,
    attempts: Vec<Attempt>,
    misses: Vec<(SocketAddr, String)>,
    last_dial: Instant,
    redials: u32,
    /// Whether something had picked up, and then fell silent.
    was_cut: bool,
    /// Whether a node has said that nothing listens at the peer's port.
    was_refused: bool,
}

impl Connector {
    pub(super) fn new(
        me: Claim,
        peer: usize,
        credentials: Credentials,
        ways: Ways,
        probe_interval: Option<u16>,
    ) -> Self {
        let (untried, misses, last_dial) = (ways.to_try.into(), ways.hopeless, Instant::now());
        let attempts = Vec::new();
        Self {
            me,
            peer,
            credentials,
            probe_interval,
            missing_address: None,
            untried,
            attempts,
            misses,
            last_dial,
            redials: 0,
            was_cut: false,
            was_refused: false,
        }
    }

    /// Holds a call from a lower rank that was admitted.
    pub(super) fn await_choice(&mut self, socket: Socket) {
        if let Some(address) = socket.far_end() {
            self.add(socket, (address, None), Stage::Choice);
        }
    }

    fn add(&mut self, socket: Socket, (address, ports): (SocketAddr, Option<Ports>), stage: Stage) {
        self.probe_interval.inspect(|&probe_interval| crate::keepalive::keep_alive(&socket, probe_interval));
        let mute_check = ports.map(|ports| MuteCheck::new(address, ports));
        self.attempts.push(Attempt { socket, address, ports, mute_check, stage });
    }

    /// Reads what has come, and gives the connection once there is one.
    pub(super) fn hear(&mut self) -> Option<Socket> {
        let mut index = 0;
        while let Some(attempt) = self.attempts.get_mut(index) {
            match attempt.advance(&self.credentials, self.me, self.peer) {
                Ok(false) => index += 1,
                Ok(true) => return Some(self.attempts.remove(index).socket),
                Err(miss) => self.give_up(index, miss),
            }
        }
        None
    }

    fn give_up(&mut self, index: usize, miss: Miss) {
        let Attempt { address, ports, stage, .. } = self.attempts.remove(index);
        if miss.is_worth_repeating && self.redials < MOST_REDIALS {
            self.redials += 1;
            self.untried.push_front((address, ports));
        } else if !matches!(stage, Stage::Choice) {
            self.note_miss(address, miss);
        }
    }

    fn note_miss(&mut self, address: SocketAddr, miss: Miss) {
        self.was_refused |= miss.is_refusal;
        self.misses.push((address, miss.why));
    }

    /// Ends the attempts from which nothing has come for `timeout`, and those that a stranger has accepted.
    pub(super) fn look(&mut self, timeout: Duration) {
        for index in (0..self.attempts.len()).rev() {
            let attempt = &mut self.attempts[index];
            let is_accepted = attempt.socket.far_end().is_some();
            if attempt.socket.is_silent() {
                self.was_cut |= is_accepted;
                self.give_up(index, format!("no answer within {timeout:?}").into());
                continue;
            }
            match attempt.mute_check.as_mut().filter(|_| is_accepted).map(MuteCheck::look) {
                None | Some(Listener::Unknown) => {}
                // The peer may be running, with only its first port taken over on the way.
                Some(Listener::Peer(second)) => {
                    attempt.mute_check = None;
                    self.untried.push_back((second, None));
                }
                Some(Listener::Stranger) => {
                    let why = format!("something else accepted the call, and stayed mute for {timeout:?}");
                    self.give_up(index, why.into());
                }
            }
        }
    }

    /// Calls the next address if its turn has come. The error is that nothing is left to hope for.
    pub(super) fn dial(&mut self, events: &Events) -> Result<(), Loss> {
        let is_called = self.attempts.iter().any(|attempt| matches!(attempt.stage, Stage::Choice));
        while let (Some(&way @ (address, _)), false) = (self.untried.front(), is_called) {
            let (now, is_connected) =
                (Instant::now(), |attempt: &Attempt| attempt.socket.far_end().is_some());
            let stagger = self.attempts.last().map_or(Duration::ZERO, |latest| {
                if is_connected(latest) { STAGGER_WHEN_CONNECTED } else { STAGGER }
            });
            if now < self.last_dial + stagger {
                events.wake_at(self.last_dial + stagger);
                break;
            }
            self.untried.pop_front();
            match Socket::dial(address, events, self.peer) {
                Ok(socket) => {
                    self.add(socket, way, Stage::Greeting(Partial::default()));
                    self.last_dial = now;
                }
                Err(error) => self.note_miss(address, Miss::of(error)),
            }
        }
        if !self.attempts.is_empty() {
            return Ok(());
        } else if let Some(why) = &self.missing_address {
            return Err(Loss::Unreachable(format!("its endpoint address is not to be had: {why}")));
        }
        let tried: Vec<_> = self.misses.iter().map(|(address, why)| format!("{address}: {why}")).collect();
        if self.was_cut {
            return Err(Loss::Broken(format!("a TCP call to it went silent ({})", tried.join("; "))));
        }
        let loss = if self.was_refused { Loss::Refused } else { Loss::Unreachable };
        Err(loss(format!(
            "no TCP address led to it ({}); if it is running, check the firewall, or name a network that \
             joins the nodes in UNICOMM_INTERFACE",
            tried.join("; ")
        )))
    }
}

impl Attempt {
    /// Says whether this is now the connection.
    fn advance(&mut self, credentials: &Credentials, me: Claim, peer: usize) -> Result<bool, Miss> {
        let (failed, hung_up) = (Miss::of, |error| Miss { is_worth_repeating: true, ..Miss::of(error) });
        match &mut self.stage {
            Stage::Greeting(partial) => {
                let Some(greeting) = partial.read(&self.socket).map_err(failed)? else { return Ok(false) };
                // Each rank's link has a name of its own, where a rendezvous has one for the job.
                let checked = credentials.check_greeting(&greeting, self.address);
                checked.map_err(|found| found.replace("another job", "another job or rank"))?;
                if !Credentials::is_from(&greeting, self.address) {
                    return Err("something there forwards to another address, which is not allowed".into());
                }
                let signed = credentials.sign(&greeting, me).map_err(failed)?;
                say(&self.socket, &signed).map_err(hung_up)?;
                self.stage = Stage::Answer(greeting, signed, Partial::default());
                Ok(false)
            }
            Stage::Answer(greeting, signed, partial) => {
                let Some(answer) = partial.read(&self.socket).map_err(hung_up)? else { return Ok(false) };
                match credentials.read_answer(greeting, signed, &answer) {
                    Some(Verdict::Admitted) if me.rank < peer => {
                        say(&self.socket, &CHOSEN).map(|()| true).map_err(hung_up)
                    }
                    Some(Verdict::Admitted) => Ok(true),
                    Some(Verdict::Claimed) => Err("it has another connection to this rank".into()),
                    Some(Verdict::OtherSize(size)) => Err(format!("its job has {size} ranks").into()),
                    Some(Verdict::Over) => Err("it has given this rank up".into()),
                    None => Err("what listens there has another secret".into()),
                }
            }
            Stage::Choice => Ok(Partial::default().read(&self.socket).map_err(failed)? == Some(CHOSEN)),
        }
    }
}
