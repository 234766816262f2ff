//! How a link ends: closed, dropped, or overtaken by `MPI_Finalize` or the end of the process.
//!
//! The first three go one way. A rank exchanges farewells with each peer that it has met, and then enters
//! a barrier, throwing away what comes in. Once that is passed no message is under way, so none can be left
//! for a later communicator to receive, and no peer is left with a send that it cannot take back.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};
use std::time::{Duration, Instant};

use comm_backend::Heartbeat;
use comm_core::internal::{
    Head, Loss, PAUSE_BEFORE_FAILING, Sink, announce_exit, fail_now, send_gathered, warn,
};
use comm_core::{Error, Result};

use super::channel::Channel;
use super::nap;
use crate::raw::{Api, Handle};
use crate::runtime::Runtime;

/// How long an exit waits for a thread that is in a link. That may be the exiting thread itself.
const PATIENCE_AT_EXIT: Duration = Duration::from_secs(1);

/// The links that still use MPI.
static LINKS: Mutex<Vec<Arc<Shared>>> = Mutex::new(Vec::new());

/// Whether the process is exiting. Each link's lock orders this with the calls that it has to stop.
static IS_HALTED: AtomicBool = AtomicBool::new(false);

/// In `MPI_Finalize`, MPICH 4 over UCX waits for an answer from each rank that it has sent to, and then
/// blocks without giving any more. So it hangs unless every such pair has sent both ways, which farewells
/// to all see to, and no rank answers from an earlier call, which a pause does.
pub(crate) fn hangs_in_finalize(api: &Api) -> bool {
    api.version.starts_with("MPICH Version: 4.")
}

const PAUSE_BEFORE_FINALIZING: Duration = Duration::from_millis(100);

/// Whether data has crossed nodes through such a library. It guards no other memory.
static NEEDS_PAUSE: AtomicBool = AtomicBool::new(false);

pub(crate) fn pause_before_finalizing() {
    NEEDS_PAUSE.store(true, Relaxed);
}

/// Why MPI cannot be finalized, which takes every rank: the first loss of one.
static LOSS: OnceLock<String> = OnceLock::new();

pub(super) fn forbid_finalizing(rank: usize, peer: usize, loss: &Loss) {
    LOSS.get_or_init(|| {
        format!("rank {rank} aborts, because MPI cannot be finalized: {}", describe(peer, loss))
    });
}

/// What has become of a peer that was abandoned.
pub(super) fn describe(peer: usize, loss: &Loss) -> String {
    match loss {
        Loss::Broken(how) => format!("rank {peer} is cut off: {how}"),
        _ => format!("rank {peer} has died"),
    }
}

/// A link's state. Whoever holds the lock may call MPI, unless the stage is `Over`.
pub(super) struct Shared(Mutex<State>);

pub(super) struct State {
    /// It is dropped only when the library is known to have none of its buffers.
    pub(super) channel: ManuallyDrop<Channel>,
    pub(super) stage: Stage,
    /// MPI notices neither a dead peer nor a silent network.
    pub(super) heartbeat: Option<Heartbeat>,
}

pub(super) enum Stage {
    Open,
    Parting,
    Barrier(Handle),
    /// It holds the failure, if that is how the link ended.
    Over(Result<()>),
}

/// Refuses every frame, which makes the channel part from its sender.
struct Nobody;

impl Sink for Nobody {
    fn place(&mut self, _: usize, _: &Head, _: usize) -> Option<NonNull<u8>> {
        None
    }

    fn landed(&mut self, _: usize) {}

    fn done(&mut self, _: u64) {}

    fn lost(&mut self, _: usize, _: Loss) {}
}

fn links() -> MutexGuard<'static, Vec<Arc<Shared>>> {
    LINKS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn is_halted() -> bool {
    IS_HALTED.load(Relaxed)
}

impl Shared {
    /// The caller keeps MPI from being finalized meanwhile.
    pub(super) fn register(channel: Channel) -> Arc<Self> {
        if hangs_in_finalize(channel.api) {
            pause_before_finalizing();
        }
        let state = State { channel: ManuallyDrop::new(channel), stage: Stage::Open, heartbeat: None };
        let shared = Arc::new(Self(Mutex::new(state)));
        links().push(shared.clone());
        shared
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes steps towards the end until `is_enough` says so, or the link is over.
    pub(super) fn wind_down(&self, mut is_enough: impl FnMut(&mut State) -> bool) {
        let mut since = Instant::now();
        loop {
            let mut state = self.lock();
            if is_halted() {
                return;
            }
            let has_moved = state.step();
            if state.is_over() {
                drop(state);
                return links().retain(|other| !std::ptr::eq(&**other, self));
            } else if !has_moved && is_enough(&mut state) {
                return;
            }
            drop(state);
            if has_moved { since = Instant::now() } else { std::thread::sleep(nap(since.elapsed())) }
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        if matches!(self.stage, Stage::Over(Ok(()))) {
            // SAFETY: this is its last use, and it ended with no request pending.
            unsafe { ManuallyDrop::drop(&mut self.channel) };
        }
    }
}

impl State {
    pub(super) fn is_over(&self) -> bool {
        matches!(self.stage, Stage::Over(_))
    }

    pub(super) fn holds_lent_memory(&self) -> bool {
        self.channel.pending.borrowers().next().is_some()
    }

    /// Passes on what the channel gave, or ends the link with its error.
    pub(super) fn settle(&mut self, outcome: Result<bool>) -> bool {
        outcome.unwrap_or_else(|error| {
            self.stage = Stage::Over(Err(error));
            false
        })
    }

    /// Why a link that is not open cannot be used.
    pub(super) fn failure(&self) -> Error {
        match &self.stage {
            Stage::Over(Err(error)) => error.clone(),
            _ => Error::unusable(
                "MPI was finalized while it carried this team's data between nodes; finalize the team first",
            ),
        }
    }

    /// Gives a peer that the heartbeat has just found dead or cut off.
    #[inline]
    pub(super) fn poll_heartbeat(&mut self) -> Option<(usize, Loss)> {
        let heartbeat = self.heartbeat.as_mut()?;
        while let Some(peer) = self.channel.newly_met.pop() {
            // Farewells may go to every rank.
            if matches!(self.stage, Stage::Open) {
                heartbeat.watch(peer);
            }
        }
        heartbeat.poll(&mut *self.channel)
    }

    fn step(&mut self) -> bool {
        let outcome = if self.is_over() { Ok(false) } else { self.advance() };
        self.settle(outcome)
    }

    fn advance(&mut self) -> Result<bool> {
        self.heartbeat.iter_mut().for_each(|heartbeat| _ = heartbeat.rest());
        if let Some((peer, loss)) = self.poll_heartbeat() {
            self.channel.abandon(peer, loss, &mut Nobody);
        }
        let (api, channel) = (self.channel.api, &mut *self.channel);
        if matches!(self.stage, Stage::Open) {
            self.stage = Stage::Parting;
            channel.dismiss_all(hangs_in_finalize(channel.api));
        }
        channel.sweep_next();
        let has_moved = channel.poll(&mut Nobody)?;
        if has_moved || !channel.has_parted() {
            return Ok(has_moved);
        }
        // SAFETY: the communicator and the requests are this link's, and its lock is held.
        unsafe {
            let Stage::Barrier(request) = &mut self.stage else {
                let mut request = Handle::default();
                api.check("MPI_Ibarrier", api.functions.ibarrier(channel.communicator, &mut request))?;
                self.stage = Stage::Barrier(request);
                self.heartbeat.iter_mut().for_each(Heartbeat::expect_ends);
                return Ok(true);
            };
            if !api.test(request)? {
                return Ok(false);
            }
            // A rank that sends to this one waits for its farewell, so none has anything under way.
            api.check("MPI_Comm_free", api.functions.comm_free(&mut channel.communicator))?;
        }
        self.heartbeat.take().into_iter().for_each(Heartbeat::end);
        self.stage = Stage::Over(Ok(()));
        Ok(true)
    }
}

/// Ends every link, at the start of `MPI_Finalize`. Like that, it waits for the other ranks.
pub(crate) fn end_all() {
    abort_after_loss();
    send_gathered();
    advance_all(|_| false, abort_after_loss);
    links().clear();
    if NEEDS_PAUSE.swap(false, Relaxed) {
        std::thread::sleep(PAUSE_BEFORE_FINALIZING);
    }
}

/// For an exit that does not finalize MPI: waits until every live peer has taken what was sent to it.
pub(crate) fn part_all() {
    if !links().is_empty() {
        announce_exit();
    }
    advance_all(|State { channel, .. }| channel.has_parted_from(|peer| !channel.has_abandoned(peer)), || {});
}

/// Ranks may have opened their links in different orders, so all move together.
fn advance_all(is_far_enough: impl Fn(&State) -> bool, between_steps: impl Fn()) {
    let (mut remaining, mut since) = (links().clone(), Instant::now());
    while !remaining.is_empty() {
        between_steps();
        let mut has_moved = false;
        remaining.retain(|shared| {
            let mut state = shared.lock();
            has_moved |= state.step();
            !state.is_over() && !is_far_enough(&state)
        });
        if has_moved { since = Instant::now() } else { std::thread::sleep(nap(since.elapsed())) }
    }
}

/// The wait for a lost rank would never end, here or on the ranks that know nothing of it.
fn abort_after_loss() {
    let (Some(loss), Some(runtime)) = (LOSS.get(), Runtime::get()) else { return };
    warn(loss);
    std::thread::sleep(PAUSE_BEFORE_FAILING);
    // SAFETY: a link needs `MPI_THREAD_MULTIPLE`, and `MPI_Finalize` has at most begun to delete attributes.
    unsafe { runtime.abort_unchecked(1) };
    fail_now("MPI_Abort has returned")
}

/// Keeps every link out of MPI from now on, except through [`end_all`] and [`part_all`].
pub(crate) fn halt_all() {
    send_gathered();
    IS_HALTED.store(true, Relaxed);
    let start = Instant::now();
    for shared in links().clone() {
        while matches!(shared.0.try_lock(), Err(TryLockError::WouldBlock))
            && start.elapsed() < PATIENCE_AT_EXIT
        {
            std::thread::yield_now();
        }
    }
}
