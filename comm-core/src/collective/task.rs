//! What a collective is to do, apart from how.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

use super::Call;
use crate::Error;
use crate::base::reduce::{Op, Operator};
use crate::group::Group;

/// Whoever makes one keeps its buffers valid, and otherwise unused, until it is finished or the team has failed.
#[derive(Clone, Copy, Default)]
pub(crate) enum Task {
    #[default]
    Barrier,
    Move(Moving),
    Fold(Folding),
}

/// What a task points to besides its buffers. A blocking call has it on the stack, and a started one in the queue.
pub(crate) trait Attachment {
    /// Points the task at this, which will not move any more.
    fn attach(&self, _: &mut Task) {}

    /// Whether [`begin`](Self::begin) has yet to read the call's input.
    fn must_begin(&self) -> bool {
        false
    }

    /// Runs before the task, once the team's earlier collectives have finished. Only the first call counts.
    fn begin(&self) {}

    /// Runs once the task is finished.
    fn finish(&self) {}
}

impl Attachment for () {}

pub(crate) type Epilogue<'a> = Rc<dyn Attachment + 'a>;

/// Who sends which blocks to whom.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pattern {
    Broadcast { root: usize },
    Gather { root: usize },
    Scatter { root: usize },
    AllGather,
    AllToAll,
}

impl Pattern {
    #[inline]
    pub(super) fn is_rooted(self) -> bool {
        !matches!(self, Self::AllGather | Self::AllToAll)
    }

    /// Whether a stream has a block for each other rank, rather than one for all.
    #[inline]
    pub(super) fn is_personal(self) -> bool {
        matches!(self, Self::Scatter { .. } | Self::AllToAll)
    }
}

/// The buffers have the blocks that the pattern gives the rank. They overlap only in a broadcast or in its own block.
#[derive(Clone, Copy)]
pub(crate) struct Moving {
    pub(crate) pattern: Pattern,
    pub(crate) outgoing: *const u8,
    pub(crate) incoming: *mut u8,
    pub(crate) block: usize,
    /// In place of equal blocks.
    pub(crate) counts: Option<*const Counts>,
}

/// The blocks of a move with a count for each rank.
pub(crate) struct Counts {
    call: Call,
    element: usize,
    /// For each rank, the bytes of the outgoing buffer that are for it and those of the incoming one that come from it.
    pub(super) blocks: Vec<[Range<usize>; 2]>,
    /// Set where ranks on several nodes have found that theirs disagree, and so have moved nothing.
    pub(crate) is_mismatched: Cell<bool>,
}

impl Moving {
    #[inline]
    pub(crate) fn new(pattern: Pattern, block: usize, outgoing: *const u8, incoming: *mut u8) -> Self {
        Self { pattern, outgoing, incoming, block, counts: None }
    }

    #[inline]
    pub(super) fn counts(&self) -> Option<&Counts> {
        // SAFETY: they are one of the task's buffers.
        self.counts.map(|counts| unsafe { &*counts })
    }

    /// The ranks that `rank` of `size` has a block for, and those that it gets one from.
    #[inline]
    pub(super) fn partners(&self, rank: usize, size: usize) -> [Range<usize>; 2] {
        let of_root = |root: usize| [0..if rank == root { size } else { 0 }, root..root + 1];
        match self.pattern {
            Pattern::Broadcast { root } | Pattern::Scatter { root } => of_root(root),
            Pattern::Gather { root } => [root..root + 1, of_root(root)[0].clone()],
            Pattern::AllGather | Pattern::AllToAll => [0..size, 0..size],
        }
    }

    /// The bytes for one of those, and likewise from one.
    #[inline]
    pub(super) fn sends(&self, to: usize) -> Range<usize> {
        let start = if self.pattern.is_personal() { to * self.block } else { 0 };
        self.counts().map_or(start..start + self.block, |counts| counts.blocks[to][0].clone())
    }

    #[inline]
    pub(super) fn expects(&self, from: usize) -> Range<usize> {
        let has_one_source = matches!(self.pattern, Pattern::Broadcast { .. } | Pattern::Scatter { .. });
        let start = if has_one_source { 0 } else { from * self.block };
        self.counts().map_or(start..start + self.block, |counts| counts.blocks[from][1].clone())
    }
}

/// A rank's share of a sum that is zero if all ranks' counts agree, from the bytes that it sends to and expects from each.
/// So all learn of a mismatch without each reading every other's counts.
#[inline(always)]
pub(super) fn checksum(me: usize, lengths: impl Iterator<Item = [usize; 2]>) -> u64 {
    /// Mixes a pair of ranks and a length into 64 bits. For one pair, no two lengths give the same.
    #[inline(always)]
    fn fingerprint(sender: usize, receiver: usize, len: usize) -> u64 {
        let pair = ((sender as u64) << 32 | receiver as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mix = |word: u64, odd| (word ^ word >> 31).wrapping_mul(odd);
        let word = mix(mix(pair.wrapping_add(len as u64), 0xbf58_476d_1ce4_e5b9), 0x94d0_49bb_1331_11eb);
        word ^ word >> 31
    }
    lengths.enumerate().fold(0, |sum, (rank, [sends, expects])| {
        sum.wrapping_add(fingerprint(me, rank, sends)).wrapping_sub(fingerprint(rank, me, expects))
    })
}

thread_local! {
    /// The room of the last counts that this thread has dropped, so that a short call allocates nothing.
    static SPARE_BLOCKS: Cell<Vec<[Range<usize>; 2]>> = const { Cell::new(Vec::new()) };
}

impl Drop for Counts {
    #[inline]
    fn drop(&mut self) {
        let _ = SPARE_BLOCKS.try_with(|spare| spare.set(std::mem::take(&mut self.blocks)));
    }
}

impl Counts {
    #[inline(always)]
    pub(crate) fn new(call: Call, element: usize, each: impl Iterator<Item = [Range<usize>; 2]>) -> Self {
        let mut blocks = SPARE_BLOCKS.try_with(Cell::take).unwrap_or_default();
        blocks.clear();
        blocks.extend(each);
        Self { call, element, blocks, is_mismatched: Cell::new(false) }
    }

    #[cold]
    pub(super) fn differ(&self, [sender, receiver, sends, expects]: [usize; 4]) -> Error {
        let (call, sends, expects) = (self.call.name(), sends / self.element, expects / self.element);
        Error::mismatch(format!(
            "the ranks disagree about the counts of {call}: rank {sender} sends {sends} elements to rank {receiver}, \
             which expects {expects}"
        ))
    }
}

/// Who gets which fold.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Goal {
    /// Every rank gets the fold of all.
    All,
    Root(usize),
    /// Rank `r` gets block `r` of the fold of all.
    Scatter,
    /// Rank `r` gets the fold of the ranks up to `r`.
    Scan,
    /// Rank `r` gets the fold of the ranks before `r`, and rank 0 nothing.
    ExclusiveScan,
}

impl Goal {
    /// How many ranks go into the result of `rank`; 0 if it gets none.
    #[inline]
    pub(crate) fn ranks_for(self, rank: usize, size: usize) -> usize {
        match self {
            Self::Root(root) if root != rank => 0,
            Self::All | Self::Root(_) | Self::Scatter => size,
            Self::Scan => rank + 1,
            Self::ExclusiveScan => rank,
        }
    }

    pub(crate) fn is_scan(self) -> bool {
        matches!(self, Self::Scan | Self::ExclusiveScan)
    }
}

/// Sets bytes to the identity of an operator.
pub(crate) type Identity = (unsafe fn(*mut u8, usize, Op), Op);

#[derive(Clone, Copy)]
pub(crate) struct Folding {
    pub(crate) op: Operator,
    pub(crate) goal: Goal,
    pub(crate) input: *const u8,
    /// It is the input, or has as many bytes apart from it. For `Goal::Scatter` it has one block, which may be the rank's own.
    pub(crate) output: *mut u8,
    pub(crate) len: usize,
    /// What rank 0 of an exclusive scan gets.
    pub(crate) identity: Option<Identity>,
}

impl Folding {
    #[inline]
    pub(crate) fn new(op: Operator, goal: Goal, input: *const u8, output: *mut u8, len: usize) -> Self {
        Self { op, goal, input, output, len, identity: None }
    }
}

/// The addresses that a call reads and writes. Bindings let a call use the result of one that is still in flight.
#[derive(Default)]
pub(super) struct Footprint {
    pub(super) reads: Range<usize>,
    pub(super) writes: Range<usize>,
}

impl Footprint {
    #[inline]
    pub(super) fn of(group: &Group, task: &Task) -> Self {
        let span = |start: *const u8, len| start.addr()..start.addr() + len;
        match *task {
            Task::Barrier => Self::default(),
            Task::Fold(Folding { goal, input, output, len, .. }) => {
                let blocks = if goal == Goal::Scatter { group.size() } else { 1 };
                Self { reads: span(input, len), writes: span(output, len / blocks) }
            }
            Task::Move(moving) => {
                let [to, from] = moving.partners(group.rank, group.size()).map(|mut ranks| ranks.next_back());
                let reads = span(moving.outgoing, to.map_or(0, |last| moving.sends(last).end));
                Self { reads, writes: span(moving.incoming, from.map_or(0, |last| moving.expects(last).end)) }
            }
        }
    }

    #[inline]
    pub(super) fn conflicts_with(&self, other: &Self) -> bool {
        let meet = |one: &Range<usize>, two: &Range<usize>| one.start.max(two.start) < one.end.min(two.end);
        meet(&self.writes, &other.reads)
            || meet(&self.writes, &other.writes)
            || meet(&self.reads, &other.writes)
    }
}

impl Task {
    /// What is left to do once all ranks have done their part.
    #[inline]
    pub(super) fn finish(&self, rank: usize) {
        if let (0, &Self::Fold(Folding { identity: Some((fill, op)), output, len, .. })) = (rank, self) {
            // SAFETY: the output is valid, and the function is for its elements.
            unsafe { fill(output, len, op) };
        }
    }
}
