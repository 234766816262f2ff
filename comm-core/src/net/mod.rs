//! A rank's dealings with ranks on other nodes, which exist only in a job on several.
//!
//! One lock guards the link and all that belongs with it. Whichever thread holds it polls for all: a
//! thread that waits does so itself, and the [`progress`] thread takes over when none does. Messages
//! go to their team's [`channel`], requests for symmetric memory are served from its [`window`]s, and
//! whatever has lent memory is an [`request`].

mod arrival;
mod channel;
mod control;
mod exiting;
mod frame;
#[cfg(test)]
mod fuzz;
mod progress;
mod request;
#[cfg(test)]
mod tests;
mod window;
mod wire_up;

use std::collections::{BTreeMap, BTreeSet};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};

use self::arrival::{Arrivals, Arriving};
pub(crate) use self::arrival::{Claim, LONGEST_WHOLE};
use self::channel::Channel;
pub(crate) use self::channel::Completion;
use self::control::Control;
pub(crate) use self::control::LONGEST_TRACE;
pub(crate) use self::frame::Frame;
use self::progress::{Progress, Shared};
use self::request::{Outgoing, Request, Sending};
pub(crate) use self::request::{Owner, Token};
use self::window::Window;
pub(crate) use self::window::WindowId;
pub(crate) use self::wire_up::enrol;
use crate::base::exit_state::ExitState;
use crate::base::label::TeamId;
use crate::base::system::lock;
use crate::group::team_segment::RankControl;
use crate::seam::closing::Closing;
use crate::seam::link::{Link, Loss};
use crate::shm::Node;
use crate::{Error, Result};

pub(crate) struct Network {
    shared: Arc<Shared>,
    progress: Mutex<Option<Progress>>,
    /// The node of each rank of the job.
    pub(crate) node_of: Box<[u32]>,
    pub(crate) link_name: &'static str,
    rank: usize,
    names_drawn: AtomicU64,
    /// A forked child has a copy of all this, but no thread and no right to the link.
    process: u32,
}

/// The link, and the books that its frames are checked against.
pub(crate) struct LockedLink {
    /// `None` once it has been closed or has failed.
    link: Option<Box<dyn Link>>,
    state: NetworkState,
}

// SAFETY: the pointers in the books are to memory that is lent until it is withdrawn under the lock.
unsafe impl Send for LockedLink {}

/// Everything but the link, which a [`Sink`](crate::seam::link::Sink) may not call.
struct NetworkState {
    rank: usize,
    node: Arc<Node>,
    /// By rank in the job.
    peers: Box<[Peer]>,
    channels: BTreeMap<TeamId, Channel>,
    /// The teams that have failed here and been dropped, for those who ask later.
    failed: BTreeMap<TeamId, Frame>,
    /// Whether the job's first meeting is over.
    has_met_world: bool,
    /// Whether this rank is out of all its teams.
    is_finished: bool,
    control: Control,
    /// Why the whole link has failed, which is this rank's doing and not its peers'.
    link_failure: Option<Error>,
    windows: BTreeMap<WindowId, Window>,
    requests: BTreeMap<Token, Request>,
    /// What the link has not finished with.
    sending: BTreeMap<Token, Sending>,
    last_token: Token,
    /// Answers that wait for the poll to end.
    outbox: Vec<Outgoing>,
    /// The control blocks of the threads that sleep in a wait.
    sleepers: Vec<NonNull<RankControl>>,
    /// Where the bodies go that nobody wants. Its address never changes.
    drain: Vec<u8>,
    /// How many requests for symmetric memory have been served, and how many completions and answers have come.
    served: u64,
    news: u64,
}

#[derive(Default)]
struct Peer {
    /// Whether a frame has gone either way, and whether one has come from it.
    is_in_contact: bool,
    was_heard: bool,
    /// Whether it was in contact by the end of `init`, and whether it has said since that it is out of the world.
    is_acquainted: bool,
    has_left_world: bool,
    has_said_farewell: bool,
    /// When it was lost, and what a witness has said about it.
    lost_at: Option<Instant>,
    reported_exit: Option<ExitState>,
    loss: Option<Loss>,
    arriving: Option<Arriving>,
    /// How many writes to its symmetric memory have been sent, and how many are known to have landed.
    writes: u64,
    landed: u64,
    /// The native transfers that were given up and may yet land, which no flush covers.
    strays: usize,
    /// Grows as the frames of a long transfer to or from it go by.
    strides: u64,
    /// Its last answer to a survey, when that came, and when it was last asked.
    stuck: Option<(Duration, Instant)>,
    surveyed_at: Option<Instant>,
}

impl Network {
    /// Takes over a link that has been started.
    pub(crate) fn new(
        link: Box<dyn Link>,
        node: &Arc<Node>,
        rank: usize,
        node_of: Box<[u32]>,
    ) -> Result<Self> {
        let state = NetworkState::new(node, rank, node_of.len());
        let link_name = link.name();
        Ok(Self {
            shared: Arc::new(Shared::new(LockedLink { link: Some(link), state })?),
            progress: Mutex::new(None),
            node_of,
            link_name,
            rank,
            names_drawn: AtomicU64::new(0),
            process: std::process::id(),
        })
    }

    /// Starts the progress thread. Until the world has a channel, nothing may be taken from the link.
    pub(crate) fn start_serving(&self) -> Result<()> {
        *lock(&self.progress) = Some(Progress::start(self.shared.clone())?);
        exiting::deliver_at_exit(&self.shared);
        Ok(())
    }

    pub(crate) fn is_remote(&self, rank: usize) -> bool {
        self.node_of[rank] != self.node_of[self.rank]
    }

    /// A name for a team or a window that no other in the job has: never 0, and below 2^56.
    pub(crate) fn draw_name(&self) -> u64 {
        (self.rank as u64) << 40 | (self.names_drawn.fetch_add(1, Relaxed) + 1)
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, LockedLink> {
        lock(&self.shared.locked)
    }

    /// The lock for a thread that is about to poll, unless another is doing that now.
    #[inline]
    pub(crate) fn attend(&self) -> Option<MutexGuard<'_, LockedLink>> {
        self.shared.is_attended.store(true, Relaxed);
        match self.shared.locked.try_lock() {
            Ok(locked) => Some(locked),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Runs `sleep`, during which any traffic wakes `control`.
    pub(crate) fn waking<R>(&self, control: &RankControl, sleep: impl FnOnce() -> R) -> R {
        struct Listed<'a>(&'a Network, NonNull<RankControl>);
        impl Drop for Listed<'_> {
            fn drop(&mut self) {
                let sleepers = &mut self.0.lock().state.sleepers;
                if let Some(index) = sleepers.iter().position(|&control| control == self.1) {
                    sleepers.swap_remove(index);
                }
            }
        }
        self.lock().state.sleepers.push(control.into());
        let _listed = Listed(self, control.into());
        sleep()
    }

    /// Tells the progress thread that this one has stopped polling.
    pub(crate) fn hand_over(&self) {
        self.shared.is_attended.store(false, Relaxed);
        lock(&self.progress).iter().for_each(Progress::rouse);
    }

    /// Ends the link in good order, once its last frames have gone. All teams have ended.
    pub(crate) fn close(&self, mut closing: Closing) -> Result<()> {
        drop(lock(&self.progress).take());
        let (mut locked, began, mut sent) = (self.lock(), Instant::now(), Ok(()));
        while !locked.state.sending.is_empty() && sent.is_ok() {
            if !locked.poll(None) {
                let slow = BTreeSet::from_iter(locked.state.sending.values().map(|sending| sending.peer));
                sent = closing.check(began.elapsed(), &Vec::from_iter(slow));
                std::thread::sleep((began.elapsed() / 16).min(Duration::from_millis(10)));
            }
        }
        // A link that still has memory of ours can only be dropped.
        let link = locked.link.take();
        let closed = sent.and_then(|()| link.map_or(Ok(()), Link::close));
        locked.state.lose_all(&Loss::Closed);
        closed
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let progress = lock(&self.progress).take();
        if self.process != std::process::id() {
            std::mem::forget((progress, self.shared.clone()));
        }
    }
}

impl LockedLink {
    /// Takes in what has arrived and sends what is due. Returns whether any call's work moved, which
    /// watches and surveys do not count as.
    ///
    /// With `claim`, messages for that team can go straight into the receives that wait for them.
    pub(crate) fn poll(&mut self, claim: Option<Claim<'_>>) -> bool {
        let Some(link) = &mut self.link else { return false };
        let before = self.state.served + self.state.news;
        let moved = link.poll(&mut Arrivals { state: &mut self.state, claim }).unwrap_or_else(|error| {
            self.link = None;
            self.state.lose_all(&Loss::Broken(error.to_string()));
            self.state.link_failure = Some(error);
            true
        });
        if moved {
            self.empty_outbox();
            // SAFETY: a control block is listed only while `waking` borrows it.
            self.state.sleepers.iter().for_each(|control| unsafe { control.as_ref() }.wake());
        }
        moved && (self.state.served + self.state.news != before || !self.state.requests.is_empty())
    }

    /// A number that grows while a long transfer with `peer` moves.
    pub(crate) fn strides_with(&self, peer: usize) -> u64 {
        self.state.peers[peer].strides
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
    fn new(node: &Arc<Node>, rank: usize, size: usize) -> Self {
        Self {
            rank,
            node: node.clone(),
            peers: (0..size).map(|_| Peer::default()).collect(),
            channels: BTreeMap::new(),
            failed: BTreeMap::new(),
            has_met_world: false,
            is_finished: false,
            control: Control::default(),
            link_failure: None,
            windows: BTreeMap::new(),
            requests: BTreeMap::new(),
            sending: BTreeMap::new(),
            last_token: 0,
            outbox: Vec::new(),
            sleepers: Vec::new(),
            drain: Vec::new(),
            served: 0,
            news: 0,
        }
    }

    fn lose(&mut self, peer: usize, loss: Loss) {
        self.peers[peer].loss.get_or_insert(loss);
        self.peers[peer].lost_at.get_or_insert_with(Instant::now);
        self.peers[peer].arriving = None;
        // Its requests stay unfinished, and those who wait for them find out why.
        self.sending.retain(|_, sending| sending.peer != peer);
    }

    fn lose_all(&mut self, loss: &Loss) {
        self.sending.clear();
        (0..self.peers.len()).for_each(|peer| self.lose(peer, loss.clone()));
        self.windows.clear();
    }
}

impl Loss {
    pub(crate) fn exit_state(&self) -> ExitState {
        match self {
            Self::Closed => ExitState::Died,
            Self::Unreachable(_) => ExitState::Unreached,
            Self::Broken(_) => ExitState::CutOff,
        }
    }
}
