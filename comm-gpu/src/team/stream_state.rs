//! What a team keeps for each stream: the pinned memory through which the stream and the host's threads follow
//! each other.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use comm_core::{Cmp, Result};

use super::waits::Wait;
use crate::driver::{Address, Memory};
use crate::heap::Location;
use crate::local::{Activity, Allocation};
use crate::tracker::lock;

/// The pinned words, by their indexes. Those that the stream writes have cache lines of their own.
#[derive(Clone, Copy)]
pub(super) enum Word {
    /// The stream writes `2n - 1` here when it comes to its `n`th marked wait, and `2n` when that is over.
    Mark = 0,
    /// The stream writes the number of each step here, once the step is the host's.
    Ready = 16,
    /// The host writes the number of each step here, in order, once the stream may go on from it.
    Done = 32,
    /// A stream sleeps until this reaches the step that it waits for.
    StepGate,
    /// A stream that waits for a flag sleeps until this reaches the number of its marked wait.
    FlagGate,
}

const WORDS_BYTES: usize = 512;

/// More than any counter reaches, and little enough that a signed difference from it is positive.
const BEYOND: u64 = 1 << 62;

/// The most bytes that a staged step moves each way, and how many steps can be under way.
pub(crate) const PIECE: usize = 1 << 20;
pub(crate) const SLOTS: usize = 4;

/// What a sleeping stream wants of this rank's flags.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Condition {
    Flag {
        flag: Location,
        cmp: Cmp,
        value: u64,
    },
    /// In a row with a flag for each member of the clique, none is below this rank's own.
    Arrivals(Location),
}

/// A wait in which none of our kernels runs, and whose beginning and end the stream therefore reports.
#[derive(Clone, Copy, Debug)]
pub(super) struct Marked {
    pub(super) number: u64,
    pub(super) wait: Wait,
    pub(super) until: Option<Condition>,
}

#[derive(Debug)]
pub(crate) struct StreamState {
    activity: Arc<Activity>,
    /// The words, and then the slots. Each slot has a piece for what leaves the GPU, and one for what comes back.
    memory: Allocation,
    piece: usize,
    /// From the oldest that may not be over.
    marked: Mutex<VecDeque<Marked>>,
    marks: AtomicU64,
    steps: AtomicUsize,
    /// The last step for which a wait has been queued.
    awaited: AtomicUsize,
}

impl StreamState {
    /// With a `piece` of 0, its steps carry no data.
    fn new(activity: &Arc<Activity>, piece: usize) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            activity: activity.clone(),
            memory: Allocation::new(activity.device(), WORDS_BYTES + SLOTS * 2 * piece, Memory::Pinned)?,
            piece,
            marked: Mutex::default(),
            marks: AtomicU64::new(0),
            steps: AtomicUsize::new(0),
            awaited: AtomicUsize::new(0),
        }))
    }

    pub(super) fn address(&self, word: Word) -> Address {
        self.memory.start() + word as u64 * 8
    }

    fn word(&self, word: Word) -> &AtomicU64 {
        self.memory.word(word as usize)
    }

    /// Numbers a wait that is about to be queued.
    pub(super) fn mark(&self, wait: Wait, until: Option<Condition>) -> u64 {
        let number = self.marks.fetch_add(1, Relaxed) + 1;
        lock(&self.marked).push_back(Marked { number, wait, until });
        number
    }

    /// The marked wait that the stream is in.
    pub(super) fn present_call(&self) -> Option<Marked> {
        let (mark, mut marked) = (self.word(Word::Mark).load(Relaxed), lock(&self.marked));
        while marked.pop_front_if(|call| 2 * call.number <= mark).is_some() {}
        marked.front().copied().filter(|call| 2 * call.number - 1 == mark)
    }

    /// Whether the stream sleeps for a flag, or has been told to later.
    pub(super) fn has_closed_flag_gate(&self) -> bool {
        let open = self.word(Word::FlagGate).load(Relaxed);
        lock(&self.marked).iter().any(|call| call.until.is_some() && call.number > open)
    }

    /// The wait in which the stream sleeps for flags.
    pub(super) fn awaited_flag(&self) -> Option<(Marked, Condition)> {
        let call =
            self.present_call().filter(|call| call.number > self.word(Word::FlagGate).load(Relaxed))?;
        Some((call, call.until?))
    }

    /// The gates order nothing, since a kernel looks at the real word after each.
    pub(super) fn open_flag_gate(&self, number: u64) {
        self.word(Word::FlagGate).fetch_max(number, Relaxed);
    }

    /// Has the stream spin in its present wait instead of sleeping.
    pub(super) fn wake(&self) {
        self.word(Word::StepGate).fetch_max(self.ready() as u64, Relaxed);
        self.open_flag_gate(self.word(Word::Mark).load(Relaxed).div_ceil(2));
    }

    /// Ends all sleeps and all waits for steps, those that are queued later too.
    pub(super) fn release(&self) {
        self.finish_step(BEYOND as usize);
        self.open_flag_gate(BEYOND);
    }

    /// It calls the driver.
    pub(crate) fn is_busy(&self) -> bool {
        !self.activity.is_idle() || self.backlog() > 0
    }

    /// How many steps have been queued and are not done.
    pub(super) fn backlog(&self) -> usize {
        self.steps.load(Relaxed).saturating_sub(self.done())
    }

    /// Numbers a step that is about to be queued.
    pub(super) fn next_step(&self) -> usize {
        self.steps.fetch_add(1, Relaxed) + 1
    }

    /// Whether later work on the stream could still run before the host has done a step. If so, the caller
    /// must queue a wait.
    pub(super) fn must_await(&self, step: usize) -> bool {
        self.awaited.fetch_max(step, Relaxed) < step && self.done() < step
    }

    pub(crate) fn outgoing(&self, step: usize) -> Address {
        self.memory.start() + (WORDS_BYTES + step % SLOTS * 2 * self.piece) as u64
    }

    pub(crate) fn incoming(&self, step: usize) -> Address {
        self.outgoing(step) + self.piece as u64
    }

    /// The last step that the stream has handed over. Pairs with the fence of the stream's write.
    pub(crate) fn ready(&self) -> usize {
        self.word(Word::Ready).load(Acquire) as usize
    }

    /// The last step that the host has done. Pairs with `finish_step` on another thread.
    pub(crate) fn done(&self) -> usize {
        self.word(Word::Done).load(Acquire) as usize
    }

    /// Hands a step and all before it back. Pairs with the stream's wait, after which it reads the slot.
    pub(crate) fn finish_step(&self, step: usize) {
        self.word(Word::Done).fetch_max(step as u64, Release);
        self.word(Word::StepGate).fetch_max(step as u64, Relaxed);
    }
}

/// A team's states for all of the program's streams on its device.
///
/// Pinning memory can wait for the device. So each is made with its stream or with the team, whichever is later,
/// and not when the two first come together.
#[derive(Debug)]
pub(crate) struct StreamStates {
    piece: usize,
    spare: Mutex<Vec<Arc<StreamState>>>,
    used: Mutex<Vec<Arc<StreamState>>>,
}

impl StreamStates {
    pub(super) fn new(is_staged: bool) -> Self {
        Self { piece: if is_staged { PIECE } else { 0 }, spare: Mutex::default(), used: Mutex::default() }
    }

    /// Makes the state for one of the program's streams, and drops those of streams that are gone.
    pub(super) fn prepare(&self, activity: &Arc<Activity>) -> Result<()> {
        for list in [&self.spare, &self.used] {
            // The team's threads must not call the driver, nor wait for a thread that does. So the driver is asked
            // outside the lock, and the last reference to a state is never left to them.
            let states = lock(list).clone();
            for state in states.iter().filter(|state| state.activity.is_over() && state.backlog() == 0) {
                lock(list).retain(|other| !Arc::ptr_eq(other, state) || Arc::strong_count(other) > 2);
            }
        }
        let state = StreamState::new(activity, self.piece)?;
        lock(&self.spare).push(state);
        Ok(())
    }

    /// Likewise for one of the team's own streams, which move no data.
    pub(super) fn prepare_own(&self, activity: &Arc<Activity>) -> Result<()> {
        StreamState::new(activity, 0).map(|state| lock(&self.spare).push(state))
    }

    /// A stream's state, and whether this is its first use.
    pub(super) fn take(&self, activity: &Arc<Activity>) -> Result<(Arc<StreamState>, bool)> {
        let is_its = |state: &Arc<StreamState>| Arc::ptr_eq(&state.activity, activity);
        if let Some(state) = lock(&self.used).iter().find(|state| is_its(state)) {
            return Ok((state.clone(), false));
        }
        // A stream that was made while the team was being set up on another thread may have been missed.
        let spare = lock(&self.spare).extract_if(.., |state| is_its(state)).next();
        let state = spare.map_or_else(|| StreamState::new(activity, self.piece), Ok)?;
        lock(&self.used).push(state.clone());
        Ok((state, true))
    }

    /// The states of the streams on which the team has queued work.
    pub(super) fn used(&self) -> Vec<Arc<StreamState>> {
        lock(&self.used).clone()
    }

    /// It calls the driver.
    pub(super) fn is_any_busy(&self) -> bool {
        self.used().iter().any(|state| state.is_busy())
    }
}
