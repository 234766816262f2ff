//! A rank's dealings with ranks on other nodes, which exist only in a job on several.
//!
//! One lock guards the link and all that belongs with it. Whichever thread holds it polls for all: a
//! thread that waits does so itself, and the [`progress`] thread takes over when none does. Messages
//! go to their team's [`channel`], requests for symmetric memory are served from its [`window`]s, and
//! whatever has lent memory is a [`request`]. Short frames that follow each other [`gather`] on their way out.

mod abort;
mod arrival;
mod channel;
mod control;
mod detector;
mod exiting;
mod frame;
mod gather;
mod lifelines;
mod overlay;
mod peers;
mod progress;
mod recovery;
mod request;
#[cfg(test)]
pub(crate) mod scripted;
#[cfg(test)]
mod tests;
mod window;

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;

use rustc_hash::FxHashMap;

use self::arrival::Arrivals;
pub(crate) use self::arrival::{Claim, LONGEST_WHOLE};
use self::channel::Channel;
pub(crate) use self::channel::{Completion, SharedWords};
use self::control::Control;
pub(crate) use self::control::LONGEST_TRACE;
use self::detector::Detector;
pub use self::exiting::send_gathered;
pub(crate) use self::frame::Frame;
use self::gather::Gathering;
use self::lifelines::Lifelines;
use self::overlay::Placement;
use self::peers::Peer;
use self::progress::Shared;
use self::request::{Outgoing, Request, Sending};
pub(crate) use self::request::{Owner, Token};
use self::window::{Turns, Window};
pub(crate) use self::window::{WindowId, fence};
use crate::base::by_rank::ByRank;
use crate::base::label::TeamId;
use crate::seam::link::{Link, Links, Loss};
use crate::seam::roster::{Roster, Sleeper};
use crate::{Error, Result};

/// Memory that is lent to the link. Others may write it, so nothing makes a reference to it.
type Lent = NonNull<[u8]>;

pub(crate) struct Network {
    shared: Arc<Shared>,
    /// The progress thread, while it runs.
    thread: Mutex<Option<JoinHandle<()>>>,
    pub(crate) placement: Arc<Placement>,
    pub(crate) link_name: &'static str,
    rank: usize,
    names_drawn: AtomicU64,
    /// A forked child has a copy of all this, but no thread and no right to the link.
    process: u32,
}

/// The link, and the state that its frames are checked against.
pub(crate) struct LockedLink {
    /// `None` once it has been closed or has failed.
    link: Option<Box<dyn Link>>,
    state: NetworkState,
}

// SAFETY: the pointers in the state are to memory that is lent until it is withdrawn under the lock.
unsafe impl Send for LockedLink {}

/// Everything but the link, which a [`Sink`](crate::seam::link::Sink) may not call.
struct NetworkState {
    rank: usize,
    node: Arc<dyn Roster>,
    peers: ByRank<Peer>,
    channels: BTreeMap<TeamId, Channel>,
    /// The teams that have failed here and been dropped, for those who ask later.
    failed: BTreeMap<TeamId, Frame>,
    /// Whether `init` is over.
    is_initialized: bool,
    /// Whether the last poll found nothing at all.
    is_quiet: bool,
    placement: Arc<Placement>,
    detector: Detector,
    lifelines: Option<Lifelines>,
    control: Control,
    /// The status with which a rank has asked this node to end.
    abort: Option<u8>,
    turns: Turns,
    /// Why the whole link has failed, which is this rank's doing and not its peers'.
    link_failure: Option<Error>,
    windows: BTreeMap<WindowId, Window>,
    requests: FxHashMap<Token, Request>,
    /// What the link has not finished with.
    sending: BTreeMap<Token, Sending>,
    last_token: Token,
    /// Answers that wait for the poll to end.
    outbox: Vec<Outgoing>,
    gathering: Gathering,
    sleepers: Vec<NonNull<dyn Sleeper>>,
    /// Where the bodies go that nobody wants. Its address never changes.
    drain: Vec<u8>,
    /// How many requests for symmetric memory have been served, and how many completions and answers have come.
    served: u64,
    news: u64,
    /// How many polls have moved anything. It is written only under the lock.
    eventful_polls: Arc<AtomicU64>,
}

impl Network {
    pub(crate) fn new(links: Links, node: Arc<dyn Roster>, rank: usize, size: usize) -> Result<Self> {
        let Links { link, lifelines, nodes } = links;
        let placement = Arc::new(Placement::new(size, nodes)?);
        let mut state = NetworkState::new(node, rank, placement.clone());
        state.lifelines = lifelines.map(|link| Lifelines::new(link, rank, &placement.node_of));
        let link_name = link.name();
        Ok(Self {
            shared: Arc::new(Shared::new(LockedLink { link: Some(link), state })?),
            thread: Mutex::new(None),
            placement,
            link_name,
            rank,
            names_drawn: AtomicU64::new(0),
            process: std::process::id(),
        })
    }

    /// A name for a team or a window that no other in the job has: never 0, and below 2^56.
    pub(crate) fn draw_name(&self) -> u64 {
        (self.names_drawn.fetch_add(1, Relaxed) + 1) * self.placement.node_of.len() as u64 + self.rank as u64
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, LockedLink> {
        self.shared.try_lock().unwrap_or_else(|| self.shared.wait_for_lock())
    }

    /// The lock for a wait's look at its request. While another thread has it, that is only worth waiting for if a poll
    /// has moved anything since the look that left `seen`.
    #[inline]
    pub(crate) fn lock_to_look(&self, seen: &mut Option<u64>) -> Option<MutexGuard<'_, LockedLink>> {
        // The lock of a sleep's `waking` orders this load after any poll that would not wake the sleeper.
        let has_news = || *seen != Some(self.shared.eventful_polls.load(Relaxed));
        let locked = self.shared.try_lock().or_else(|| has_news().then(|| self.shared.wait_for_lock()))?;
        *seen = Some(self.shared.eventful_polls.load(Relaxed));
        Some(locked)
    }

    /// The lock for a thread that is about to poll, unless another has it or waits for it.
    #[inline]
    pub(crate) fn attend(&self) -> Option<MutexGuard<'_, LockedLink>> {
        self.shared.is_attended.store(true, Relaxed);
        (self.shared.contenders.load(Relaxed) == 0).then(|| self.shared.try_lock())?
    }

    /// Runs `sleep`, during which any traffic wakes `control`.
    pub(crate) fn waking<R>(&self, control: &(dyn Sleeper + 'static), sleep: impl FnOnce() -> R) -> R {
        self.lock().state.sleepers.push(control.into());
        scopeguard::defer! {
            let sleepers = &mut self.lock().state.sleepers;
            let index = sleepers.iter().position(|listed| std::ptr::addr_eq(listed.as_ptr(), control));
            sleepers.swap_remove(index.expect("only this call takes it off the list"));
        }
        sleep()
    }
}

impl LockedLink {
    /// Takes in what has arrived and sends what is due. Returns whether any call's work moved, which
    /// watches and inquiries do not count as.
    ///
    /// With `claim`, messages for that team can go straight into the receives that wait for them.
    pub(crate) fn poll(&mut self, claim: Option<Claim<'_>>) -> bool {
        self.end_burst();
        let (served, moved) = (self.state.served, self.poll_link(claim));
        if self.state.served != served {
            self.state.gathering.note_served();
        }
        moved
    }

    /// The same, but a burst goes on.
    fn poll_link(&mut self, claim: Option<Claim<'_>>) -> bool {
        let Some(link) = &mut self.link else { return false };
        let before = self.state.served + self.state.news;
        let moved = link.poll(&mut Arrivals { state: &mut self.state, claim }).unwrap_or_else(|error| {
            self.end_link(&Loss::Broken(error.to_string()));
            self.state.link_failure = Some(error);
            true
        });
        self.state.is_quiet = !moved;
        self.spread_any_news();
        self.call_any_turns();
        if moved {
            self.empty_outbox();
            let polls = &self.state.eventful_polls;
            polls.store(polls.load(Relaxed) + 1, Relaxed);
            // SAFETY: a control block is listed only while `waking` borrows it.
            self.state.sleepers.iter().for_each(|control| unsafe { control.as_ref() }.wake());
        }
        moved && (self.state.served + self.state.news != before || !self.state.requests.is_empty())
    }

    /// Drops the link, which gives back all memory, and loses every peer.
    fn end_link(&mut self, loss: &Loss) {
        self.link = None;
        self.state.peers.values_mut().for_each(|peer| _ = peer.lose(loss.clone()));
        self.state.sending.clear();
        self.state.windows.clear();
        self.state.node.advance_epoch();
    }

    /// A number that grows while a long transfer with `peer` moves.
    pub(crate) fn progress_with(&self, peer: usize) -> u64 {
        self.state.peers[peer].full_bodies
    }

    pub(crate) fn link_failure(&self) -> Option<Error> {
        self.state.link_failure.clone()
    }

    /// How `peer` was lost, if it was.
    pub(crate) fn loss_of(&self, peer: usize) -> Option<&Loss> {
        self.state.peers[peer].loss.as_ref()
    }
}

impl NetworkState {
    fn new(node: Arc<dyn Roster>, rank: usize, placement: Arc<Placement>) -> Self {
        Self {
            rank,
            node,
            peers: ByRank::of_peers(placement.node_of.len()),
            channels: BTreeMap::new(),
            failed: BTreeMap::new(),
            is_initialized: false,
            is_quiet: false,
            placement,
            detector: Detector::default(),
            lifelines: None,
            control: Control::default(),
            abort: None,
            turns: Turns::default(),
            link_failure: None,
            windows: BTreeMap::new(),
            requests: FxHashMap::default(),
            sending: BTreeMap::new(),
            last_token: 0,
            outbox: Vec::new(),
            gathering: Gathering::new(),
            sleepers: Vec::new(),
            drain: Vec::new(),
            served: 0,
            news: 0,
            eventful_polls: Arc::default(),
        }
    }
}
