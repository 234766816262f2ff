//! The rounds of which every collective is made on a node. Ranks are local ranks here.
//!
//! In a round each rank *posts* a sync slot, a cache line with a header and a few bytes, and with it any amount of data
//! in its staging ring. Once all have posted, each rank *reads* what it needs. Who waits for whom never depends on a
//! call's arguments, so ranks that disagree still meet, and find out. A few ranks read each other's slots. Many arrive
//! along a [`Tree`], and read its root's.
//!
//! A rank posts at most [`DEPTH`] rounds ahead of what it has read. So when it posts round `k`, all have posted round
//! `k - DEPTH`, and all have therefore read round `k - 2 * DEPTH`, whose slot and data can be overwritten. No other
//! acknowledgement is needed.

use std::cell::Cell;
use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use super::staging::{ROUNDS_IN_RING, Staging};
use super::team_segment::{Layout, Ring, TeamSegment};
use super::tree::{self, Branch, MOST_WITHOUT_TREE, PARTIAL, Tree};
use crate::base::copy::{self, Writer};
use crate::base::reduce::Operator;
use crate::base::sync::{self, AtomicU32, Plain};
use crate::base::tiny::{first_count, or_tiny};

pub(crate) const DEPTH: usize = 4;
pub(crate) const SLOTS: usize = 2 * DEPTH;

/// The bytes that travel in the slot itself.
pub(crate) const INLINE: usize = 32;
/// The bytes that travel in the lines after it.
pub(crate) const ANNEX: usize = or_tiny(copy::WORTH_WATCHING, 64);

/// Every slot is posted once before a sequence number wraps to zero.
const FIRST_ROUND: u32 = first_count(SLOTS + 1);
/// About as long as another core takes to switch to its next rank.
const SPINS_PER_SWITCH: usize = 64;

/// While a rank waits for a round, it has time to take the lines of so many bytes for its next. Plain stores to those then
/// beat every other way.
const MOST_PREPARED: usize = 5 << 10;

/// An `at` from here on says how many bytes after the start of its slot's payload the data lies. The annex follows that.
const IN_SLOT: u32 = u32::MAX - INLINE as u32;
const IN_ANNEX: u32 = u32::MAX;

const _: () = assert!(offset_of!(SyncSlot, annex) == offset_of!(SyncSlot, payload) + INLINE);

/// The `at` of a branch's slot. The greatest of its children's stands.
const AGREED: u32 = 0;
const DISAGREED: u32 = 1;
/// A leader may not come back to compare the headers, so each rank does that itself.
const UNCOMPARED: u32 = 2;

thread_local! {
    /// How many sync slots this thread has read in teams with a tree. Tests count them.
    pub(crate) static SLOTS_READ: Cell<u64> = const { Cell::new(0) };
}

/// A round must have room for a table with 48 bytes a rank.
pub(crate) fn smallest_ring(size: usize) -> usize {
    (ROUNDS_IN_RING * 64 * (size + 1)).next_power_of_two()
}

/// The most data that a rank can post in one round.
#[inline]
pub(crate) fn capacity(layout: &Layout) -> usize {
    layout.ring_size / ROUNDS_IN_RING
}

/// What all ranks must have alike in a round.
pub(crate) type Header = [u64; 3];
pub(crate) type Payload = [u64; INLINE / 8];

/// An operator, and the bytes at the start of each payload that the tree folds with it.
pub(crate) type TreeFold<'a> = Option<(&'a Operator, usize)>;

#[repr(C, align(128))]
pub(crate) struct SyncSlot {
    /// One more than the round that the slot was last posted for.
    sequence: AtomicU32,
    /// Where in the rank's staging ring the round's data lies.
    at: Plain<u32>,
    header: Plain<Header>,
    payload: Plain<Payload>,
    /// For data of a few lines. Readers know where this is, so they can watch it beside the first line.
    annex: Plain<[u8; ANNEX]>,
}

impl SyncSlot {
    /// For a segment that is about to serve another team.
    pub(super) fn clear(&self) {
        self.sequence.store(0, Relaxed);
    }

    #[inline]
    fn is_posted(&self, round: u32) -> bool {
        // Pairs with the release in `post`. A branch passes on what its leader acquired.
        self.sequence.load(Acquire) == round.wrapping_add(1)
    }

    /// The place that an `at` of [`IN_SLOT`] or more names.
    #[inline(always)]
    fn data(&self, at: u32) -> *mut u8 {
        let offset = offset_of!(Self, payload) + (at - IN_SLOT) as usize;
        std::ptr::from_ref(self).cast_mut().cast::<u8>().wrapping_add(offset)
    }

    /// Writes the first `words` of the payload, and leaves the others as they are.
    ///
    /// # Safety
    /// The slot is the caller's, and nobody reads it any more for an earlier round.
    #[inline(always)]
    unsafe fn post(&self, round: u32, at: u32, header: Header, (payload, words): (Payload, usize)) {
        // SAFETY: the caller's promise.
        unsafe {
            self.at.write(at);
            self.header.write(header);
            for (index, word) in payload.into_iter().enumerate().filter(|&(index, _)| index < words) {
                self.payload.as_ptr().cast::<u64>().add(index).write(word);
            }
        }
        self.sequence.store(round.wrapping_add(1), Release);
    }

    /// # Safety
    /// The slot is posted.
    #[inline(always)]
    unsafe fn has_header(&self, header: Header) -> bool {
        // SAFETY: the caller's promise.
        let own = unsafe { self.header.read() };
        (own[0] ^ header[0]) | (own[1] ^ header[1]) | (own[2] ^ header[2]) == 0
    }
}

/// A slot being prepared.
pub(crate) struct Draft {
    at: u32,
    expected: usize,
    pub(crate) payload: Payload,
    /// How many words of that are posted. Data lies in place of the others.
    words: usize,
}

impl Draft {
    #[inline]
    pub(crate) fn new(payload: Payload) -> Self {
        Self { at: IN_SLOT, expected: 0, payload, words: INLINE / 8 }
    }

    /// Says that the others will post `len` bytes in this round.
    #[inline]
    pub(crate) fn expect(&mut self, len: usize) {
        self.expected = if len > INLINE && len <= ANNEX { len } else { 0 };
    }
}

/// One rank's place in the sequence of rounds.
pub(crate) struct RoundBuffer {
    posted: u32,
    read: u32,
    /// How many ranks, from 0, are known to have posted the round that is read next.
    arrived: usize,
    climb: Option<Box<Climb>>,
    staging: Staging,
    /// How many bytes the others are likely to put in their annexes for the round that was posted last.
    expected: usize,
    is_warm: bool,
    /// How many bytes of the next room in the ring this core has taken for writing.
    prepared: usize,
    pub(crate) writer: Writer,
}

/// A rank's part in the tree.
struct Climb {
    tree: Tree,
    /// The branches that it leads, from the bottom up.
    led: Vec<usize>,
    /// In the round that is read next: how many of those it has posted, and how many children of the next have.
    branches: usize,
    children: usize,
    results: Vec<Range<usize>>,
    folded: Vec<[u8; PARTIAL]>,
}

impl RoundBuffer {
    pub(crate) fn new(segment: &TeamSegment, tree: Option<Tree>, writer: Writer) -> Self {
        let climb = tree.map(|tree| {
            let leads = |&branch: &usize| tree.branches[branch].leader == segment.me;
            let led = (0..tree.branches.len()).filter(leads).collect();
            Box::new(Climb { tree, led, branches: 0, children: 0, results: Vec::new(), folded: Vec::new() })
        });
        let (posted, staging) = (FIRST_ROUND, Staging::default());
        Self {
            posted,
            read: posted,
            arrived: 0,
            climb,
            staging,
            expected: 0,
            is_warm: false,
            prepared: 0,
            writer,
        }
    }

    /// The number of the round that is read next.
    pub(crate) fn number(&self) -> u32 {
        self.read
    }

    /// Finds room for `len` bytes of the next round's data: in the slot if they fit, else in the annex or the ring.
    /// The draft's payload is then not posted.
    #[inline(always)]
    pub(crate) fn room(&mut self, segment: &TeamSegment, draft: &mut Draft, len: usize) -> *mut u8 {
        self.room_after(segment, draft, 0, len)
    }

    /// Likewise, but at least the first `words` of the payload are posted.
    ///
    /// Short data goes straight to the slot. By way of the draft it would be loaded in wider pieces than it was stored in,
    /// and such a load waits until all earlier stores have reached the cache.
    #[inline(always)]
    pub(crate) fn room_after(
        &mut self,
        segment: &TeamSegment,
        draft: &mut Draft,
        words: usize,
        len: usize,
    ) -> *mut u8 {
        if len > INLINE - 8 * words {
            return self.room_apart(segment, draft, len);
        }
        (draft.at, draft.words) = (IN_SLOT + 8 * words as u32, words);
        segment.slots(self.posted)[segment.me].data(draft.at)
    }

    /// Likewise, but all of the payload is posted, and the room begins at a line.
    #[inline(always)]
    pub(crate) fn room_apart(&mut self, segment: &TeamSegment, draft: &mut Draft, len: usize) -> *mut u8 {
        if len <= ANNEX {
            draft.at = IN_ANNEX;
            draft.expected = len;
            return segment.slots(self.posted)[segment.me].data(IN_ANNEX);
        }
        assert!(len <= capacity(&segment.layout));
        if !self.is_warm {
            self.warm(segment);
        }
        let ring_size = segment.layout.ring_size;
        // Ranks that share cores keep little in a cache anyway, and every page that they use costs each a fault.
        let lap = if segment.spins { ring_size } else { ring_size.min(SLOTS * len.next_multiple_of(64)) };
        let gap = segment.gap_before(len);
        let at = self.staging.place(self.posted as usize % SLOTS, gap + len, lap) + gap;
        (draft.at, self.prepared) = (at as u32, if len <= self.prepared { len } else { 0 });
        // SAFETY: `at + len` is within the ring.
        unsafe { segment.ring(segment.me, Ring::Staging).add(at).as_ptr() }
    }

    /// Copies into the room that was found last.
    ///
    /// # Safety
    /// Both ranges are valid for `len` bytes.
    #[inline(always)]
    pub(crate) unsafe fn write(&self, to: *mut u8, from: *const u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            if len <= self.prepared {
                self.writer.copier.copy(to, from, len)
            } else {
                self.writer.write(to, from, len)
            }
        }
    }

    #[cold]
    fn warm(&mut self, segment: &TeamSegment) {
        self.is_warm = true;
        let (size, most) = (segment.layout.size, segment.rings_to_warm());
        let count = if size <= most { size } else { most.min(1) };
        (0..count).for_each(|step| segment.warm((segment.me + step) % size, Ring::Staging));
    }

    /// A rank that `may_not_return` to read the round holds up nobody, even if it leads.
    #[inline(always)]
    pub(crate) fn post(
        &mut self,
        segment: &TeamSegment,
        header: Header,
        draft: &Draft,
        may_not_return: bool,
    ) {
        debug_assert!((self.posted.wrapping_sub(self.read) as usize) < DEPTH);
        // SAFETY: it is this rank's slot, and all have read the round `SLOTS` ago, as the module says.
        unsafe {
            segment.slots(self.posted)[segment.me].post(
                self.posted,
                draft.at,
                header,
                (draft.payload, draft.words),
            )
        };
        if let Some(climb) = &self.climb {
            climb.after_post(segment, self.posted, may_not_return);
        }
        (self.posted, self.expected) = (self.posted.wrapping_add(1), draft.expected);
        // Programs repeat themselves, so the next round is likely to be as long as this one.
        if draft.at < IN_SLOT {
            let (len, is_alone) =
                (self.staging.free - draft.at as usize, self.posted.wrapping_sub(self.read) == 1);
            self.prepared = if len < copy::STREAM_FROM || is_alone && len <= MOST_PREPARED { len } else { 0 };
            let next = segment.ring(segment.me, Ring::Staging).as_ptr().wrapping_add(self.staging.free);
            copy::prepare_to_write(next.wrapping_add(segment.gap_before(len)), self.prepared);
        }
    }

    /// Whether the next round, which this rank has posted with `header`, can be read.
    #[inline(always)]
    pub(crate) fn is_complete(&mut self, segment: &TeamSegment, header: Header, fold: TreeFold<'_>) -> bool {
        if let Some(climb) = &mut self.climb {
            match climb.advance(segment, self.read, header, fold) {
                Some(UNCOMPARED) => {}
                outcome => return outcome.is_some(),
            }
        }
        let (slots, size) = (segment.slots(self.read), segment.layout.size);
        // A rank never reads its own slot: the peer that read it last may have taken the line away.
        while self.arrived < size && (self.arrived == segment.me || slots[self.arrived].is_posted(self.read))
        {
            self.arrived += 1;
        }
        if self.arrived < size {
            copy::prepare_to_read(slots[self.arrived].annex.as_ptr().cast(), self.expected);
        }
        self.arrived == size
    }

    /// The other ranks' slots for the next round, if all have posted it. Their headers are not compared, and the round
    /// is still to be opened. Its data stays valid until this rank next posts.
    pub(crate) fn peek<'a>(&mut self, segment: &'a TeamSegment) -> Option<Round<'a>> {
        let slots = &segment.slots(self.read)[..segment.layout.size];
        let has_posted = |&rank: &usize| rank == segment.me || slots[rank].is_posted(self.read);
        self.arrived += (self.arrived..slots.len()).take_while(has_posted).count();
        (self.arrived == slots.len()).then_some(Round { segment, slots, folded: std::ptr::null() })
    }

    /// Fetches the others' slots for the rounds that this rank has posted after the next, which then cross beside that.
    #[inline]
    pub(crate) fn watch_posted(&self, segment: &TeamSegment) {
        for ahead in (1..self.posted.wrapping_sub(self.read)).filter(|_| self.climb.is_none()) {
            let slots = segment.slots(self.read.wrapping_add(ahead));
            for rank in (0..segment.layout.size).filter(|&rank| rank != segment.me) {
                copy::prepare_to_read(std::ptr::from_ref(&slots[rank]).cast(), 1);
            }
        }
    }

    /// Where ranks share cores: how often it is worth looking for the next round before giving up the core. That is
    /// only if all that it waits for are on other cores, since yielding would pass this one round among ranks that wait too.
    pub(crate) fn looks_before_yield(&self, segment: &TeamSegment) -> usize {
        let here = segment.note_core();
        let (slots, mut due) = (segment.slots(self.read), 0);
        let is_due = |rank: usize| self.climb.is_some() && rank == 0 || !slots[rank].is_posted(self.read);
        for rank in (0..segment.layout.size).filter(|&rank| rank != segment.me && is_due(rank)) {
            if [0, here].contains(&segment.core_of(rank)) {
                return 0;
            }
            due += 1;
        }
        SPINS_PER_SWITCH * (due + 1).min(8)
    }

    /// Sleeps until rank 0 has posted the round that this rank posted last, and has then called [`end_naps`](Self::end_naps).
    pub(crate) fn nap(&self, segment: &TeamSegment, limit: Duration) {
        let sequence = &segment.slots(self.posted.wrapping_sub(1))[0].sequence;
        let seen = sequence.load(Relaxed);
        if seen != self.posted {
            sync::sleep_while(sequence, seen, limit);
        }
    }

    /// For rank 0, once it has posted.
    pub(crate) fn end_naps(&self, segment: &TeamSegment) {
        sync::wake(&segment.slots(self.posted.wrapping_sub(1))[0].sequence);
    }

    /// The ranks that have not posted the next round, and from the bottom up the leaders that have yet to pass it on.
    pub(crate) fn awaited(&self, segment: &TeamSegment) -> [Vec<usize>; 2] {
        let (slots, size) = (segment.slots(self.read), segment.layout.size);
        let branches = self.climb.iter().flat_map(|climb| climb.tree.branches.iter().zip(size..));
        let if_due =
            |rank, slot: usize| (rank != segment.me && !slots[slot].is_posted(self.read)).then_some(rank);
        let ranks = (0..size).filter_map(|rank| if_due(rank, rank));
        [ranks.collect(), branches.filter_map(|(branch, slot)| if_due(branch.leader, slot)).collect()]
    }

    /// Opens a round for which [`is_complete`](Self::is_complete) has said yes. Its data stays valid until this rank
    /// next posts. If the ranks' headers differ, it gives them all instead.
    #[inline(always)]
    pub(crate) fn open<'a>(
        &mut self,
        segment: &'a TeamSegment,
        header: Header,
    ) -> Result<Round<'a>, Vec<Header>> {
        let (number, slots) = (self.read, segment.slots(self.read));
        (self.read, self.arrived) = (number.wrapping_add(1), 0);
        let mut round = Round { segment, slots: &slots[..segment.layout.size], folded: std::ptr::null() };
        // SAFETY: every rank's slot of a complete round is posted, and so is the root's.
        unsafe {
            let mut outcome = UNCOMPARED;
            if let Some(climb) = &mut self.climb {
                (climb.branches, climb.children) = (0, 0);
                let root = &slots[climb.tree.root_slot()];
                (outcome, round.folded) = (root.at.read(), root.annex.as_ptr().cast());
            }
            if outcome == UNCOMPARED {
                let agrees = |(rank, slot): (usize, &SyncSlot)| rank == segment.me || slot.has_header(header);
                outcome = if round.slots.iter().enumerate().all(agrees) { AGREED } else { DISAGREED };
                // Whoever posts last sees the round complete, and wakes the others.
                segment.wake_all();
            }
            if outcome == AGREED { Ok(round) } else { Err(round.headers()) }
        }
    }
}

impl Climb {
    fn after_post(&self, segment: &TeamSegment, round: u32, may_not_return: bool) {
        segment.member(self.tree.readers[segment.me]).control.wake();
        if may_not_return {
            for &branch in &self.led {
                // SAFETY: as for the rank's own slot.
                unsafe {
                    segment.slots(round)[self.tree.size + branch].post(round, UNCOMPARED, [0; _], ([0; _], 0))
                };
            }
            segment.wake_all();
        }
    }

    /// Posts each branch of this rank whose children have posted. Returns the root's outcome, once there is one.
    fn advance(&mut self, segment: &TeamSegment, round: u32, header: Header, fold: TreeFold) -> Option<u32> {
        let (slots, size) = (segment.slots(round), self.tree.size);
        while let Some(&number) = self.led.get(self.branches) {
            let (branch, own) = (&self.tree.branches[number], &slots[size + number]);
            if !own.is_posted(round) {
                let due = branch.children[self.children..].iter();
                self.children += due.take_while(|&&child| slots[child].is_posted(round)).count();
                if self.children < branch.children.len() {
                    break;
                }
                SLOTS_READ.set(SLOTS_READ.get() + branch.children.len() as u64);
                // SAFETY: the children are posted, and the branch's slot and results are its leader's, as in `post`.
                unsafe {
                    let outcome_of = |&child: &usize| {
                        let below = if child < size { AGREED } else { slots[child].at.read() };
                        below.max(if slots[child].has_header(header) { AGREED } else { DISAGREED })
                    };
                    let outcome = branch.children.iter().map(outcome_of).fold(AGREED, u32::max);
                    if let (AGREED, Some((op, len))) = (outcome, fold) {
                        self.fold(segment, round, number, op, len);
                    }
                    own.post(round, outcome, header, ([0; _], 0));
                }
                match size + number == self.tree.root_slot() {
                    true => segment.wake_all(),
                    false => segment.member(self.tree.readers[size + number]).control.wake(),
                }
            }
            (self.branches, self.children) = (self.branches + 1, 0);
        }
        let root = &slots[self.tree.root_slot()];
        // SAFETY: it is posted.
        root.is_posted(round).then(|| unsafe { root.at.read() })
    }

    /// # Safety
    /// The branch is this rank's, and its children have posted the round for the same call.
    unsafe fn fold(&mut self, segment: &TeamSegment, round: u32, number: usize, op: &Operator, len: usize) {
        let (slots, stride) = (segment.slots(round), op.widened(len));
        let Tree { size, branches, .. } = &self.tree;
        // A single result lies beside its slot.
        let results_of = |number: usize| match &branches[number] {
            Branch { results: 1, .. } => slots[size + number].annex.as_ptr().cast::<u8>(),
            branch => segment.partials(round).wrapping_add(branch.first_result * PARTIAL),
        };
        self.results.clear();
        self.folded.resize(branches[number].operands.len(), [0; _]);
        let folded = self.folded.as_mut_ptr();
        // SAFETY: the caller's promise. There are never more results than operands, and each fits its room.
        unsafe {
            for operand in &branches[number].operands {
                let into = folded.add(self.results.len()).cast();
                match operand.slot.checked_sub(*size) {
                    None => op.widen(into, slots[operand.slot].payload.as_ptr().cast(), len),
                    Some(child) => copy::short(into, results_of(child).add(operand.index * stride), stride),
                }
                tree::push(&mut self.results, operand.ranks.clone(), *size, |left| {
                    let (left, right) = (folded.add(left), folded.add(left + 1));
                    op.combine_partials(left.cast(), left.cast(), right.cast(), len);
                });
            }
            for index in 0..self.results.len() {
                copy::short(results_of(number).add(index * stride), folded.add(index).cast(), stride);
            }
        }
    }
}

/// What all ranks posted in one round.
pub(crate) struct Round<'a> {
    segment: &'a TeamSegment,
    slots: &'a [SyncSlot],
    /// The partial result of all ranks, if the tree was given an operator.
    pub(crate) folded: *const u8,
}

impl Round<'_> {
    #[inline(always)]
    fn slot(&self, rank: usize) -> &SyncSlot {
        if self.slots.len() > MOST_WITHOUT_TREE {
            SLOTS_READ.set(SLOTS_READ.get() + 1);
        }
        &self.slots[rank]
    }

    #[cold]
    fn headers(&self) -> Vec<Header> {
        // SAFETY: as in `payload`.
        self.slots.iter().map(|slot| unsafe { slot.header.read() }).collect()
    }

    #[inline]
    pub(crate) fn payload(&self, rank: usize) -> Payload {
        // SAFETY: the slot is posted, and its rank cannot reuse it before this rank posts again.
        unsafe { self.slot(rank).payload.read() }
    }

    /// The data for which `rank` asked for room.
    #[inline]
    pub(crate) fn data(&self, rank: usize) -> *const u8 {
        let slot = self.slot(rank);
        // SAFETY: as in `payload`; an offset from `room_apart` lies in the ring.
        unsafe {
            match slot.at.read() {
                at @ IN_SLOT.. => slot.data(at),
                at => self.segment.ring(rank, Ring::Staging).add(at as usize).as_ptr(),
            }
        }
    }
}
