//! One worker and its peers: polling, sleeping and leaving.

use std::collections::HashMap;
use std::mem;
use std::ptr::NonNull;
use std::rc::Rc;
use std::time::{Duration, Instant};

use comm_backend::{Heartbeat, Ping};
use comm_core::internal::{ByRank, Head, Loss, Sink};
use comm_core::{BackendErrorKind, Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::peer::{Local, Peer, Stuck, Work};
use super::safe::{Context, Event, Purpose, Registration};

/// The longest sleep with nothing under way.
const IDLE_REST: Duration = Duration::from_secs(1);
/// The longest otherwise. It keeps deadlines, and serves work that UCX has put off without a wake-up.
const BUSY_REST: Duration = Duration::from_millis(10);

/// The order of the fields is that in which UCX wants them gone.
pub(super) struct Engine {
    pub(super) peers: ByRank<Peer>,
    pub(super) local: Local,
    pub(super) windows: HashMap<u64, Registration>,
    pub(super) context: Rc<Context>,
    /// Only where UCX cannot tell a dead peer from a stopped one.
    pub(super) heartbeat: Option<Heartbeat>,
    /// The peers that have something to attend to.
    listed: Vec<usize>,
    /// Whether the last poll found nothing to do, and nothing has been left to do since.
    is_drained: bool,
    /// Whether a thread may be asleep on the descriptor.
    is_armed: bool,
}

impl Engine {
    pub(super) fn new(context: Rc<Context>, local: Local, heartbeat: Option<Heartbeat>, size: usize) -> Self {
        let windows = HashMap::new();
        Self {
            peers: ByRank::new(size, Peer::new(usize::MAX), |rank, _| Peer::new(rank)),
            local,
            windows,
            context,
            heartbeat,
            listed: Vec::new(),
            is_drained: false,
            is_armed: false,
        }
    }

    /// Returns like `Peer::submit`, and has its contract.
    #[inline]
    pub(super) unsafe fn submit(&mut self, to: usize, token: u64, work: Work) -> bool {
        let peer = &mut self.peers[to];
        let was_active = peer.is_active();
        // SAFETY: the caller vouches for the memory.
        let has_left = unsafe { peer.submit(&self.local, token, work) };
        if !has_left {
            self.note_work(to, !was_active);
            self.heartbeat.iter_mut().filter(|_| !was_active).for_each(|heartbeat| heartbeat.watch(to));
        }
        has_left
    }

    /// `to` may have left work for a poll. UCX's descriptor shows only what comes from its transports.
    pub(super) fn note_work(&mut self, to: usize, is_new: bool) {
        self.is_drained = false;
        let peer = &mut self.peers[to];
        if peer.is_ending() {
            list(&mut self.listed, peer, to);
        }
        if (is_new || peer.is_ending() || self.local.worker.has_events()) && mem::take(&mut self.is_armed) {
            self.local.worker.wake();
        }
    }

    pub(super) fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        let Self { peers, local, listed, heartbeat, .. } = self;
        if let Some(heartbeat) = heartbeat
            && let Some((rank, loss)) = heartbeat.poll(&mut Pinger { peers, local, listed })
        {
            peers[rank].drain(loss);
            list(listed, &mut peers[rank], rank);
        }
        if local.sockets.get_mut().is_due() {
            for (address, timeout) in local.sockets.get_mut().look(&local.worker)? {
                for rank in peers.select(Peer::is_active) {
                    if peers[rank].on_silence(address, timeout) {
                        list(listed, &mut peers[rank], rank);
                    }
                }
            }
        }
        let progressed = local.worker.progress(&mut |header, body| {
            // What is not from this job is dropped, and disturbs no peer.
            if let Some((from, number, label)) = local.codec.read(header)
                && peers[from].on_message(sink, number, label, body)
            {
                list(listed, &mut peers[from], from);
            }
        });
        let mut moved = progressed;
        while let Some(event) = local.worker.next_event() {
            moved = true;
            let (rank, needs_attention) = match event {
                Event::Ended(ticket, outcome) => {
                    let is_finished = outcome.is_ok()
                        && matches!(ticket.purpose, Purpose::Send(_) | Purpose::Put(_) | Purpose::Get(_));
                    peers[ticket.peer].on_ended(local, sink, ticket.purpose, outcome);
                    (ticket.peer, !is_finished)
                }
                Event::Failed(rank, failure) => {
                    peers[rank].on_failure(&failure);
                    (rank, true)
                }
            };
            if needs_attention {
                list(listed, &mut peers[rank], rank);
            }
        }
        let (mut stuck, had_listed) = (None, !listed.is_empty());
        listed.retain(|&rank| {
            let peer = &mut peers[rank];
            match peer.attend(local, sink, !progressed) {
                Ok(happened) => moved |= happened,
                Err(Stuck) => stuck = Some(rank),
            }
            peer.is_listed = peer.is_ending();
            peer.is_listed
        });
        if let Some(rank) = stuck {
            let detail =
                format!("UCX did not end its transfers with rank {rank} after losing it, and was shut down");
            return Err(Error::backend("UCX", BackendErrorKind::PeerFailed, 0, detail));
        }
        self.is_drained = !moved;
        // Another thread may sleep through what this poll has started, with no deadline in mind.
        if had_listed
            && moved
            && (!listed.is_empty() || local.worker.has_events())
            && mem::take(&mut self.is_armed)
        {
            local.worker.wake();
        }
        Ok(moved)
    }

    pub(super) fn rest(&mut self) -> Duration {
        // UCX only promises a wake-up if its last progress found nothing.
        if !self.is_drained || self.local.worker.has_events() {
            return Duration::ZERO;
        }
        self.local.sockets.get_mut().note_sleep();
        let armed = self.local.worker.arm();
        self.is_armed = true;
        let longest = self.heartbeat.as_mut().map_or(IDLE_REST, Heartbeat::rest);
        match armed {
            Ok(false) => Duration::ZERO,
            Ok(true) if self.listed.is_empty() && self.local.worker.is_idle() => longest,
            // A transport that cannot be armed is polled.
            Ok(true) | Err(_) => BUSY_REST,
        }
    }

    /// Says farewell to every connected peer, and goes on for at most `limit`. Returns those still connected.
    /// It may be called again, to go on for longer.
    pub(super) fn leave(&mut self, wants_answer: bool, limit: Duration) -> Result<Vec<usize>> {
        self.local.leaving = Some(wants_answer);
        let mut active = self.peers.select(Peer::is_active);
        active.iter().for_each(|&rank| list(&mut self.listed, &mut self.peers[rank], rank));
        let (deadline, mut sink) = (Instant::now() + limit, Bin::default());
        loop {
            self.poll(&mut sink)?;
            active.retain(|&rank| self.peers[rank].is_active());
            let left = deadline.saturating_duration_since(Instant::now());
            if active.is_empty() || left.is_zero() {
                return Ok(active);
            }
            let timeout = Timespec::try_from(self.rest().min(left)).unwrap_or_default();
            // A signal only ends the sleep early.
            _ = poll(
                &mut [PollFd::from_borrowed_fd(self.local.worker.descriptor(), PollFlags::IN)],
                Some(&timeout),
            );
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // UCX would answer a handshake that came after the endpoints' end from a new one, and queue the answer.
        if !self.peers.select(Peer::is_shaking_hands).is_empty() {
            self.local.worker.skip_last_rounds();
        }
    }
}

struct Pinger<'a> {
    peers: &'a mut ByRank<Peer>,
    local: &'a Local,
    listed: &'a mut Vec<usize>,
}

impl Ping for Pinger<'_> {
    fn ping(&mut self, rank: usize) {
        self.peers[rank].ping(self.local);
        list(self.listed, &mut self.peers[rank], rank);
    }

    fn awaits_answer(&self, rank: usize) -> bool {
        !self.peers[rank].has_answered()
    }
}

#[inline]
fn list(listed: &mut Vec<usize>, peer: &mut Peer, rank: usize) {
    if !mem::replace(&mut peer.is_listed, true) {
        listed.push(rank);
    }
}

/// Takes what arrives while the link ends. Those bodies are all copied at once, so they can share the room.
#[derive(Default)]
struct Bin(Vec<u8>);

impl Sink for Bin {
    fn place(&mut self, _: usize, _: &Head, len: usize) -> Option<NonNull<u8>> {
        self.0.reserve(len);
        NonNull::new(self.0.as_mut_ptr())
    }

    fn landed(&mut self, _: usize) {}

    fn done(&mut self, _: u64) {}

    fn lost(&mut self, _: usize, _: Loss) {}
}
