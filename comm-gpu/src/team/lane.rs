//! What a team keeps for each stream that it uses: the words through which the stream and the host's
//! threads follow each other.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};

use comm_core::Result;

use crate::Stream;
use crate::driver::{Address, Memory, Until};
use crate::local::{Activity, Allocation};
use crate::tracker::lock;

/// The stream writes `2n - 1` here when it comes to its `n`th marked wait, and `2n` when that is over.
const MARK: usize = 0;
/// The stream writes the number of each staged step here, once its slot is the host's.
const READY: usize = 16;
/// The host writes the number of each staged step here, in order, once its slot is the stream's again.
const DONE: usize = 32;
const WORDS: usize = 48;

/// More than any counter reaches, and little enough that a signed difference from it is positive.
pub(crate) const BEYOND: u64 = 1 << 62;

/// The most bytes that a staged step moves each way, and how many steps can be under way.
pub(crate) const PIECE: usize = 1 << 20;
pub(crate) const SLOTS: usize = 4;

/// A wait whose beginning and end the stream reports.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wait {
    pub(crate) operation: &'static str,
    /// For a wait without a kernel on a flag of the program's: that flag, and a value that ends it.
    pub(crate) release: Option<(Address, u64)>,
    pub(crate) on: Awaited,
}

/// Who can end a wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Awaited {
    Anyone,
    Rank(usize),
    /// The ranks that are not mapped here.
    Unmapped,
    /// The ranks whose streams have yet to come to the team's present collective.
    Latecomers,
}

#[derive(Debug)]
pub(crate) struct Lane {
    pub(crate) activity: Arc<Activity>,
    words: Allocation,
    /// Marked waits by their number, from the oldest that may not be over.
    waits: Mutex<VecDeque<(u64, Wait)>>,
    marks: AtomicU64,
    steps: AtomicUsize,
    /// Each slot has a piece for what leaves the GPU, and one for what comes back.
    slots: OnceLock<Allocation>,
}

impl Lane {
    pub(super) fn new(stream: &Stream) -> Result<Self> {
        Ok(Self {
            activity: stream.activity().clone(),
            words: Allocation::new(stream.device(), WORDS * 8, Memory::Pinned)?,
            waits: Mutex::default(),
            marks: AtomicU64::new(0),
            steps: AtomicUsize::new(0),
            slots: OnceLock::new(),
        })
    }

    fn report(&self, word: usize, value: u64, stream: &Stream) -> Result<()> {
        // SAFETY: the word is pinned, and is not freed while the stream is busy.
        unsafe {
            stream.device().enter()?.write_value(self.words.start() + word as u64 * 8, value, stream.raw())
        }
    }

    /// Brackets what `body` queues with marks, so that the watcher can time it and end it.
    pub(crate) fn mark(&self, wait: Wait, stream: &Stream, body: impl FnOnce() -> Result<()>) -> Result<()> {
        let number = self.marks.fetch_add(1, Relaxed) + 1;
        lock(&self.waits).push_back((number, wait));
        self.report(MARK, 2 * number - 1, stream)?;
        body()?;
        self.report(MARK, 2 * number, stream)
    }

    /// The marked wait that the stream is in, with its number.
    pub(super) fn present_wait(&self) -> Option<(u64, Wait)> {
        let (mark, mut waits) = (self.words.word(MARK).load(Relaxed), lock(&self.waits));
        while waits.pop_front_if(|(number, _)| 2 * *number <= mark).is_some() {}
        waits.front().copied().filter(|(number, _)| 2 * number - 1 == mark)
    }

    pub(crate) fn is_busy(&self) -> bool {
        !self.activity.is_idle() || self.backlog() > 0
    }

    /// How many steps have been queued and are not done.
    pub(crate) fn backlog(&self) -> usize {
        self.steps.load(Relaxed).saturating_sub(self.done())
    }

    /// Queues a step: `fill` queues copies to its slot, which is then handed to the host.
    pub(crate) fn begin_step(
        &self,
        stream: &Stream,
        fill: impl FnOnce(Address) -> Result<()>,
    ) -> Result<usize> {
        if self.slots.get().is_none() {
            _ = self.slots.set(Allocation::new(stream.device(), SLOTS * 2 * PIECE, Memory::Pinned)?);
        }
        let step = self.steps.fetch_add(1, Relaxed) + 1;
        self.await_step(step.saturating_sub(SLOTS), stream)?;
        fill(self.outgoing(step))?;
        self.report(READY, step as u64, stream).map(|()| step)
    }

    /// Holds the stream until the host has done a step.
    pub(crate) fn await_step(&self, step: usize, stream: &Stream) -> Result<()> {
        if self.done() >= step {
            return Ok(());
        }
        let done = self.words.start() + DONE as u64 * 8;
        // SAFETY: as in `report`.
        unsafe { stream.device().enter()?.wait_value(done, Until::AtLeast, step as u64, stream.raw()) }
    }

    pub(crate) fn outgoing(&self, step: usize) -> Address {
        self.slots.get().expect("a step has begun").start() + (step % SLOTS * 2 * PIECE) as u64
    }

    pub(crate) fn incoming(&self, step: usize) -> Address {
        self.outgoing(step) + PIECE as u64
    }

    /// The last step that the stream has handed over. Pairs with the fence of the stream's write.
    pub(crate) fn ready(&self) -> usize {
        self.words.word(READY).load(Acquire) as usize
    }

    /// The last step that the host has done. Pairs with `finish_step` on another thread.
    pub(crate) fn done(&self) -> usize {
        self.words.word(DONE).load(Acquire) as usize
    }

    /// Hands a step and all before it back. Pairs with the stream's wait, after which it reads the slot.
    pub(crate) fn finish_step(&self, step: usize) {
        self.words.word(DONE).fetch_max(step as u64, Release);
    }
}
