//! A rank's dealings with ranks on other nodes, which exist only in a job on several.
//!
//! One lock guards the link and all that belongs with it. Whichever thread holds it polls for all: a
//! thread that waits does so itself, and the [`progress`] thread takes over when none does. Messages
//! go to their team's [`channel`], requests for symmetric memory are served from its [`window`]s, and
//! whatever has lent memory is a [`request`].

mod arrival;
mod channel;
mod control;
mod exiting;
mod frame;
mod peers;
mod progress;
mod request;
#[cfg(test)]
pub(crate) mod scripted;
#[cfg(test)]
mod tests;
mod window;

use std::collections::{BTreeMap, BTreeSet};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};

use self::arrival::Arrivals;
pub(crate) use self::arrival::{Claim, LONGEST_WHOLE};
use self::channel::Channel;
pub(crate) use self::channel::Completion;
use self::control::Control;
pub(crate) use self::control::{LONGEST_TRACE, Roster};
pub(crate) use self::frame::Frame;
use self::peers::Peer;
use self::progress::{Progress, Shared};
use self::request::{Outgoing, Request, Sending};
pub(crate) use self::request::{Owner, Token};
use self::window::Window;
pub(crate) use self::window::WindowId;
use crate::base::by_rank::ByRank;
use crate::base::exit_state::ExitState;
use crate::base::label::TeamId;
use crate::base::system::lock;
use crate::seam::census::{Runs, malformed, ranks_in};
use crate::seam::closing::Closing;
use crate::seam::link::{Link, Loss};
use crate::{Error, Result};

/// A thread that sleeps in a wait, and that any traffic must wake.
pub(crate) trait Sleeper {
    fn wake(&self);
}

pub(crate) struct Network {
    shared: Arc<Shared>,
    progress: Mutex<Option<Progress>>,
    /// The node of each rank of the job.
    pub(crate) node_of: Box<[u32]>,
    nodes: Vec<Runs>,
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
    /// Whether this rank is out of all its teams.
    is_finished: bool,
    control: Control,
    /// Why the whole link has failed, which is this rank's doing and not its peers'.
    link_failure: Option<Error>,
    windows: BTreeMap<WindowId, Window>,
    requests: BTreeMap<Token, Request>,
    /// Those of transfers, by team.
    team_requests: BTreeSet<(TeamId, Token)>,
    /// What the link has not finished with.
    sending: BTreeMap<Token, Sending>,
    last_token: Token,
    /// Answers that wait for the poll to end.
    outbox: Vec<Outgoing>,
    sleepers: Vec<NonNull<dyn Sleeper>>,
    /// Where the bodies go that nobody wants. Its address never changes.
    drain: Vec<u8>,
    /// How many requests for symmetric memory have been served, and how many completions and answers have come.
    served: u64,
    news: u64,
}

impl Network {
    /// Takes over a link that has been started.
    pub(crate) fn new(
        link: Box<dyn Link>,
        node: Arc<dyn Roster>,
        rank: usize,
        size: usize,
        nodes: Vec<Runs>,
    ) -> Result<Self> {
        let mut node_of = vec![u32::MAX; size];
        let mut place = |node, rank: usize| node_of.get_mut(rank).map(|it| std::mem::replace(it, node));
        let is_new = |(node, runs)| ranks_in(runs).all(|rank| place(node, rank) == Some(u32::MAX));
        if !(0..).zip(&nodes).all(is_new) || node_of.contains(&u32::MAX) {
            return Err(malformed("a rank is on no node, or on two"));
        }
        let state = NetworkState::new(node, rank, size);
        let link_name = link.name();
        Ok(Self {
            shared: Arc::new(Shared::new(LockedLink { link: Some(link), state })?),
            progress: Mutex::new(None),
            node_of: node_of.into(),
            nodes,
            link_name,
            rank,
            names_drawn: AtomicU64::new(0),
            process: std::process::id(),
        })
    }

    /// Starts the progress thread. Until the world has a channel, nothing may be taken from the link.
    pub(crate) fn start_serving(&self, closing: Closing) -> Result<()> {
        *lock(&self.progress) = Some(Progress::start(self.shared.clone())?);
        exiting::deliver_at_exit(&self.shared, closing);
        Ok(())
    }

    pub(crate) fn is_remote(&self, rank: usize) -> bool {
        self.node_of[rank] != self.node_of[self.rank]
    }

    /// The ranks on `rank`'s node, in ascending order.
    pub(crate) fn ranks_beside(&self, rank: usize) -> impl Iterator<Item = usize> {
        self.ranks_on(self.node_of[rank] as usize)
    }

    /// Nodes are numbered in the order of their lowest ranks.
    pub(crate) fn ranks_on(&self, node: usize) -> impl Iterator<Item = usize> {
        ranks_in(&self.nodes[node])
    }

    /// A name for a team or a window that no other in the job has: never 0, and below 2^56.
    pub(crate) fn draw_name(&self) -> u64 {
        (self.names_drawn.fetch_add(1, Relaxed) + 1) * self.node_of.len() as u64 + self.rank as u64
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
    pub(crate) fn waking<R>(&self, control: &(dyn Sleeper + 'static), sleep: impl FnOnce() -> R) -> R {
        struct Listed<'a>(&'a Network, NonNull<dyn Sleeper>);
        impl Drop for Listed<'_> {
            fn drop(&mut self) {
                let sleepers = &mut self.0.lock().state.sleepers;
                if let Some(index) = sleepers.iter().position(|control| control.addr() == self.1.addr()) {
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
            if !locked.poll_or_rest() {
                sent = closing
                    .check(began.elapsed(), &locked.state.peers.select(|peer| !peer.sending.is_empty()));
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
            return std::mem::forget((progress, self.shared.clone()));
        }
        drop(progress);
        exiting::linger(&self.shared);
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
    fn new(node: Arc<dyn Roster>, rank: usize, size: usize) -> Self {
        Self {
            rank,
            node,
            peers: ByRank::of_peers(size),
            channels: BTreeMap::new(),
            failed: BTreeMap::new(),
            is_initialized: false,
            is_finished: false,
            control: Control::default(),
            link_failure: None,
            windows: BTreeMap::new(),
            requests: BTreeMap::new(),
            team_requests: BTreeSet::new(),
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
        for token in self.peers[peer].lose(loss) {
            self.give_up(token);
        }
    }

    fn lose_all(&mut self, loss: &Loss) {
        self.peers.values_mut().for_each(|peer| _ = peer.lose(loss.clone()));
        self.sending.clear();
        self.windows.clear();
    }
}

impl Loss {
    pub(crate) fn exit_state(&self) -> ExitState {
        match self {
            Self::Closed => ExitState::Died,
            Self::Unreachable(_) | Self::Refused(_) => ExitState::Unreached,
            Self::Broken(_) => ExitState::CutOff,
        }
    }
}
