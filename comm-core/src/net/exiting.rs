//! Delivers what a rank has sent, whether it finalizes, drops its teams or just exits.
//!
//! A frame that has left can still be lost with the link: a kernel resets a closed socket that the peer writes to,
//! and UCX drops what it has not read when a write fails. So the link stays open until each peer has sent a
//! receipt or is lost, unless the link itself knows that all has arrived.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError, Weak};
use std::time::{Duration, Instant};

use super::progress::Shared;
use super::{Frame, LockedLink, Network};
use crate::Result;
use crate::base::background;
use crate::base::exit::{at_exit, fail_now};
use crate::base::exit_state::ExitState;
use crate::base::system::lock;
use crate::seam::closing::Closing;
use crate::seam::link::{Link, Loss};

/// How long a process waits that exits with failure, and so has promised nothing. Any process waits this long for
/// a link's lock, which the exiting thread itself may hold if it is in a signal handler.
const PATIENCE: Duration = Duration::from_secs(5);

/// Other ranks learn of an exit when the process ends. If that takes longer than this, they are told.
const ANNOUNCE_AFTER: Duration = Duration::from_millis(250);

static OPEN: Mutex<Vec<(Weak<Shared>, Closing)>> = Mutex::new(Vec::new());

/// Each link's lock orders this with the polls that it has to stop.
static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// The peers that may not have everything yet, each with the flush whose answer is its receipt.
pub(super) struct Receipts(Vec<(usize, u64)>);

impl Receipts {
    pub(super) fn ask(locked: &mut LockedLink) -> Self {
        locked.stop_gathering();
        let peers = locked.state.peers.in_contact().into_iter();
        let ask = |peer| {
            locked.may_lose_frames_to(peer).then(|| locked.state.peers[peer].writes += 1)?;
            Some((peer, locked.flush(peer)?))
        };
        Self(peers.filter_map(ask).collect())
    }

    /// Polls the link once, and says whether anything moved.
    fn poll(&mut self, locked: &mut LockedLink) -> bool {
        let moved = locked.poll_or_rest();
        self.are_in(locked);
        moved
    }

    pub(super) fn are_in(&mut self, locked: &mut LockedLink) -> bool {
        self.0.retain(|&(peer, flush)| locked.may_lose_frames_to(peer) && !locked.has_landed(peer, flush));
        self.0.is_empty()
    }
}

impl LockedLink {
    /// A poll by a thread that sleeps if nothing moved. A link keeps its deadlines only if it hears of sleeps.
    pub(super) fn poll_or_rest(&mut self) -> bool {
        let moved = self.poll(None);
        self.link.iter_mut().filter(|_| !moved).for_each(|link| _ = link.rest());
        moved
    }

    fn may_lose_frames_to(&mut self, peer: usize) -> bool {
        self.state.peers[peer].is_reachable()
            && self.link.as_mut().is_some_and(|link| !link.has_delivered(peer))
    }

    /// Says that this rank has died, to its node and to the peers in contact that have not been `told`. Its teams
    /// stay as they are, since other threads may be using them.
    fn announce_exit(&mut self, told: &mut BTreeSet<usize>) {
        let rank = self.state.rank;
        let open = self.state.channels.iter().filter(|(_, channel)| channel.is_open());
        let departures = Vec::from_iter(open.filter_map(|(&team, channel)| {
            let cause = channel.members.iter().position(|&member| member == rank)? as u64;
            Some(Frame::Depart { team, cause, exit_state: ExitState::Died as u64 })
        }));
        if !departures.is_empty() && told.insert(rank) {
            self.state.node.depart(rank, ExitState::Died);
        }
        for peer in self.state.peers.in_contact() {
            if told.insert(peer) {
                departures.iter().for_each(|&frame| self.tell(peer, frame));
            }
        }
    }
}

fn nap(waited: Duration) {
    std::thread::sleep((waited / 16).clamp(Duration::from_micros(50), Duration::from_millis(10)));
}

impl Network {
    /// Ends the link in good order, once its last frames have gone. All teams have ended.
    pub(crate) fn close(&self, mut closing: Closing) -> Result<()> {
        self.join_thread();
        let (mut locked, began, mut sent) = (self.lock(), Instant::now(), Ok(()));
        locked.stop_gathering();
        for peer in locked.state.peers.select(|peer| peer.is_given_up && peer.loss.is_none()) {
            if locked.link.as_mut().is_some_and(|link| link.abandon(peer)) {
                locked.state.peers[peer]
                    .lose(Loss::Closed)
                    .into_iter()
                    .for_each(|it| locked.state.give_up(it));
            }
        }
        while !locked.state.sending.is_empty() && sent.is_ok() {
            if !locked.poll_or_rest() {
                let missing = locked.state.peers.select(|peer| !peer.sending.is_empty());
                sent = closing.check(began.elapsed(), &missing);
                nap(began.elapsed());
            }
        }
        // A link that still has memory of ours can only be dropped.
        let closed = sent.and_then(|()| locked.link.take().map_or(Ok(()), Link::close));
        locked.end_link(&Loss::Closed);
        closed
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            return std::mem::forget((lock(&self.thread).take(), self.shared.clone()));
        }
        self.join_thread();
        linger(&self.shared);
    }
}

/// For a network that is being dropped, which must not wait: a thread keeps its link for as long as it is needed.
fn linger(shared: &Arc<Shared>) {
    let mut receipts = Receipts::ask(&mut lock(&shared.locked));
    if receipts.0.is_empty() {
        return;
    }
    let (theirs, began) = (shared.clone(), Instant::now());
    let thread = background::spawn("unicomm linger", move || {
        loop {
            let mut locked = lock(&theirs.locked);
            if IS_EXITING.load(Relaxed) {
                // The link's library is about to be torn down.
                return std::mem::forget(theirs.clone());
            }
            let moved = receipts.poll(&mut locked);
            if receipts.0.is_empty() {
                // Under the lock, so that an exit waits for this.
                return locked.link = None;
            }
            drop(locked);
            if !moved {
                nap(began.elapsed());
            }
        }
    });
    if thread.is_err() {
        // That leaves the work to the exit.
        std::mem::forget(shared.clone());
    }
}

pub(super) fn deliver_at_exit(shared: &Arc<Shared>, closing: Closing) {
    /// The process that has the handler. The list's lock guards it.
    static OWNER: AtomicU32 = AtomicU32::new(0);
    let mut open = lock(&OPEN);
    if OWNER.swap(std::process::id(), Relaxed) != std::process::id() {
        // A forked child runs none of its parent's handlers, and has no right to its links.
        open.clear();
        at_exit(deliver_all);
    }
    open.retain(|(shared, _)| shared.strong_count() > 0);
    open.push((Arc::downgrade(shared), closing));
}

/// Hands every link what has been gathered for it. A back end calls this before it ends a link by itself.
pub fn send_gathered() {
    let open = Vec::from_iter(lock(&OPEN).iter().filter_map(|(shared, _)| shared.upgrade()));
    let gathered = open.iter().filter(|shared| shared.timer.has_batches());
    gathered.filter_map(|shared| lock_at_exit(shared)).for_each(|mut locked| locked.end_burst());
}

/// The links move together, since they may be each other's peers. They stay open for a later handler that finalizes.
fn deliver_all(status: i32) {
    IS_EXITING.store(true, Relaxed);
    let open = Vec::from_iter(lock(&OPEN).iter().filter_map(|(it, closing)| Some((it.upgrade()?, *closing))));
    let began = Instant::now();
    let mut links = Vec::from_iter(open.iter().filter_map(|(shared, closing)| {
        shared.stop_serving();
        let locked = lock_at_exit(shared);
        if locked.is_none() && status == 0 {
            fail_now(
                "a rank fails: it called exit inside a call between nodes, so its last data may be lost; have \
                 signal handlers set a flag instead",
            );
        }
        let mut locked = locked?;
        Some((Receipts::ask(&mut locked), locked, *closing, BTreeSet::new()))
    }));
    while links.iter().any(|(receipts, ..)| !receipts.0.is_empty())
        && (status == 0 || began.elapsed() < PATIENCE)
    {
        let (waited, mut moved) = (began.elapsed(), false);
        for (receipts, locked, closing, told) in &mut links {
            moved |= receipts.poll(locked);
            if waited > ANNOUNCE_AFTER {
                locked.announce_exit(told);
            }
            let missing = Vec::from_iter(receipts.0.iter().map(|&(peer, _)| peer));
            if status == 0
                && !missing.is_empty()
                && let Err(error) = closing.check(waited, &missing)
            {
                // Status 0 would say that all was delivered.
                fail_now(&format!("rank {} fails: {error}", locked.state.rank));
            }
        }
        if !moved {
            nap(waited);
        }
    }
}

/// It counts tries instead of reading the clock, which runs on while the process is stopped.
fn lock_at_exit(shared: &Shared) -> Option<MutexGuard<'_, LockedLink>> {
    for _ in 0..PATIENCE.as_millis() {
        match shared.locked.try_lock() {
            Ok(locked) => return Some(locked),
            Err(TryLockError::Poisoned(poisoned)) => return Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(1)),
        }
    }
    None
}
