//! All that the link knows about one peer, from the first frame to its loss.

mod handshake;
mod incoming;
mod outgoing;

use std::cell::RefCell;
use std::ffi::CStr;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use comm_core::Error;
use comm_core::internal::{Loss, Sink};

use self::handshake::Handshake;
use self::incoming::Incoming;
use self::outgoing::Outgoing;
pub(super) use self::outgoing::{RemoteWindow, Work, payload};
use super::codec::Codec;
use super::safe::{Endpoint, Failure, Purpose, Ticket, Worker};
use super::sockets::Sockets;

/// How long frames are still taken from a peer that has failed, if UCX never runs out of work.
const DRAINING: Duration = Duration::from_millis(100);
/// How long the answer to a farewell gets to arrive.
const ANSWERING: Duration = Duration::from_secs(1);
/// How long UCX gets to end the operations of an endpoint that was cut.
const RELEASING: Duration = Duration::from_secs(5);

/// What a rank tells its peers about itself.
pub(super) struct EndpointAddress {
    devices: String,
    pub(super) heartbeat: Vec<u8>,
    worker: Vec<u8>,
}

impl EndpointAddress {
    /// `contents` are what was under the seal, if that held.
    pub(super) fn read(contents: Option<&[u8]>) -> Option<Self> {
        let devices = CStr::from_bytes_until_nul(contents?).ok()?;
        let (len, rest) = contents?[devices.count_bytes() + 1..].split_first_chunk()?;
        let (heartbeat, worker) = rest.split_at_checked(u16::from_le_bytes(*len).into())?;
        Some(Self {
            devices: devices.to_string_lossy().into(),
            heartbeat: heartbeat.into(),
            worker: worker.into(),
        })
    }
}

type Fetch = dyn Fn(usize) -> Result<EndpointAddress, Error>;

/// What a peer needs of the link.
pub(super) struct Local {
    pub(super) worker: Worker,
    pub(super) codec: Codec,
    /// Set once the link has started.
    pub(super) addresses: Option<Arc<Fetch>>,
    /// Set once the link is ending, to whether it waits for answers.
    pub(super) leaving: Option<bool>,
    pub(super) sockets: RefCell<Sockets>,
}

impl Local {
    /// Call it when UCX may have made a connection.
    fn adopt_sockets(&self) {
        self.sockets.borrow_mut().adopt(&self.worker);
    }
}

pub(super) struct Peer {
    rank: usize,
    /// What is in its address, for messages, once that has been fetched.
    devices: String,
    stage: Stage,
    handshake: Handshake,
    incoming: Incoming,
    outgoing: Outgoing,
    endpoint: Option<Endpoint>,
    /// Operations whose events have not been seen.
    outstanding: usize,
    /// Whether the engine will call [`attend`](Self::attend).
    pub(super) is_listed: bool,
}

/// A peer only moves down this list. Each instant is when its stage ends at the latest.
enum Stage {
    Open,
    /// It has said farewell, and this rank's is on its way.
    Answering(Instant),
    /// It has failed, but UCX may still have frames from it.
    Draining(Loss, Instant),
    /// The endpoint has gone, but its operations may still use lent memory.
    Releasing(Loss, Instant),
    Lost,
}

/// UCX has kept lent memory, which only the end of the worker can now take back.
pub(super) struct Stuck;

impl Peer {
    pub(super) fn new(rank: usize) -> Self {
        let (incoming, outgoing) = (Incoming::default(), Outgoing::default());
        Self {
            rank,
            devices: String::new(),
            stage: Stage::Open,
            handshake: Handshake::default(),
            incoming,
            outgoing,
            endpoint: None,
            outstanding: 0,
            is_listed: false,
        }
    }

    /// Whether there is a connection, or what is left of one.
    pub(super) fn is_active(&self) -> bool {
        match self.stage {
            Stage::Open => self.endpoint.is_some(),
            Stage::Lost => false,
            _ => true,
        }
    }

    /// Whether it is on its way to being lost.
    pub(super) fn is_ending(&self) -> bool {
        !matches!(self.stage, Stage::Open | Stage::Lost)
    }

    /// Does what events and messages have left to do. `is_drained` says that UCX has nothing more to hand
    /// over. Returns whether anything happened.
    pub(super) fn attend(
        &mut self,
        local: &Local,
        sink: &mut dyn Sink,
        is_drained: bool,
    ) -> Result<bool, Stuck> {
        let mut moved = self.deliver_early(local, sink);
        if matches!(self.stage, Stage::Open) {
            self.connect(local);
            self.greet(local);
            if let Some(wants_answer) = local.leaving {
                self.say_farewell(local, wants_answer);
            }
        }
        if matches!(self.stage, Stage::Answering(_)) {
            self.answer_farewell(local);
        }
        match &self.stage {
            Stage::Answering(until) if self.outgoing.has_left() || Instant::now() > *until => {
                self.cut(Loss::Closed)
            }
            Stage::Draining(loss, until) if is_drained || Instant::now() > *until => self.cut(loss.clone()),
            _ => {}
        }
        if let Stage::Releasing(loss, until) = &self.stage {
            moved |= self.endpoint.is_some();
            (self.incoming, self.outgoing) = Default::default();
            self.endpoint = None;
            if self.outstanding == 0 {
                sink.lost(self.rank, loss.clone());
                (self.stage, moved) = (Stage::Lost, true);
            } else if Instant::now() > *until {
                return Err(Stuck);
            }
        }
        Ok(moved)
    }

    pub(super) fn on_ended(
        &mut self,
        local: &Local,
        sink: &mut dyn Sink,
        purpose: Purpose,
        outcome: Result<(), Failure>,
    ) {
        self.outstanding -= 1;
        self.outgoing.give_back(purpose);
        match (outcome, purpose) {
            (Err(failure), _) => self.on_failure(&failure),
            (Ok(()), Purpose::Receive) => self.incoming.finish_landing(self.rank, sink),
            (Ok(()), purpose) => self.follow_up(local, sink, purpose),
        }
    }

    pub(super) fn on_failure(&mut self, failure: &Failure) {
        let loss = match self.stage {
            Stage::Answering(_) => Loss::Closed,
            Stage::Open if !self.handshake.has_heard => {
                Loss::Unreachable(format!("it has {}, and UCX says: {failure}", self.devices))
            }
            // Over TCP, silence is noticed before UCX does. Its status for a socket that has ended depends on its version.
            Stage::Open
                if failure.is_reset() || self.devices.split(", ").all(|it| it.starts_with("tcp/")) =>
            {
                Loss::Reset
            }
            // Some transports give the same status for a process that has ended as for a cut cable.
            Stage::Open => Loss::Broken(format!(
                "its process has ended, its network has failed or `ulimit -l` is too low; UCX says: {failure}"
            )),
            _ => return,
        };
        self.drain(loss);
    }

    /// Gives the peer up, once UCX has handed over what it has from it.
    pub(super) fn drain(&mut self, loss: Loss) {
        if matches!(self.stage, Stage::Open) {
            self.stage = Stage::Draining(loss, Instant::now() + DRAINING);
        }
    }

    /// Nothing has come from `address` for `timeout`. Returns whether that is this peer's.
    pub(super) fn on_silence(&mut self, address: IpAddr, timeout: Duration) -> bool {
        let is_its = matches!(self.stage, Stage::Open)
            && self.is_active()
            && self.devices.contains(&format!("({address})"));
        if is_its {
            let how = format!("its node at {address} went silent for {timeout:?} (UNICOMM_LINK_TIMEOUT)");
            self.drain(Loss::Broken(how));
        }
        is_its
    }

    /// Everything before its farewell has been delivered.
    fn on_farewell(&mut self, wants_answer: bool) {
        if wants_answer && matches!(self.stage, Stage::Open) {
            self.stage = Stage::Answering(Instant::now() + ANSWERING);
        } else {
            self.cut(Loss::Closed);
        }
    }

    /// It may be called from inside UCX, so it leaves the endpoint to `attend`.
    fn cut(&mut self, loss: Loss) {
        if !matches!(self.stage, Stage::Releasing(..) | Stage::Lost) {
            self.stage = Stage::Releasing(loss, Instant::now() + RELEASING);
        }
    }

    fn flush(&mut self, local: &Local, purpose: Purpose) {
        if let Some(has_ended) = self.endpoint.as_ref().map(|endpoint| endpoint.flush(purpose)) {
            self.track(local, purpose, has_ended);
        }
    }

    /// Counts an operation that was started, and sees to it that it has an event.
    fn track(&mut self, local: &Local, purpose: Purpose, has_ended: bool) {
        self.outstanding += 1;
        if has_ended {
            local.worker.report_success(Ticket { peer: self.rank, purpose });
        }
    }
}
