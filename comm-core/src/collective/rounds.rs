//! The rounds of which every collective is made.
//!
//! In a round each rank *posts* a sync slot, a cache line with a header and a few bytes, and with it any
//! amount of data in its staging ring. Once all have posted, each rank *reads* what it needs. Who
//! waits for whom never depends on a call's arguments, so ranks that disagree still meet, and find out.
//!
//! A rank posts at most [`DEPTH`] rounds ahead of what it has read. So when it posts round `k`, all
//! have posted round `k - DEPTH`, and all have therefore read round `k - 2 * DEPTH`, whose sync slot and
//! data can be overwritten. No other acknowledgement is needed.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::signature::{Signature, mismatch};
use super::staging::{ROUNDS_IN_RING, Staging};
use crate::Result;
use crate::base::copy::{self, Copier, Writer};
use crate::base::sync::{AtomicU32, Plain};
use crate::base::tiny::{first_count, or_tiny};
use crate::group::Group;
use crate::group::team_segment::Ring;
use crate::progress::Awaited;

pub(crate) const DEPTH: usize = 4;
pub(crate) const SLOTS: usize = 2 * DEPTH;

/// The bytes that travel in the sync slot itself.
pub(crate) const INLINE: usize = 32;

/// The bytes that travel in the lines after it.
pub(crate) const ANNEX: usize = or_tiny(copy::WORTH_WATCHING, 64);

/// Up to this many ranks all read each other's sync slots, which takes one hop. Beyond it rank 0 reads
/// them and the rest read its summary: two hops, but traffic in proportion to the ranks.
const MOST_WITHOUT_LEADER: usize = or_tiny(16, 2);

/// Every sync slot is posted once before a sequence number wraps to zero.
const FIRST_ROUND: u32 = first_count(SLOTS + 1);

/// About as long as another core takes to switch to its next rank.
const SPINS_PER_SWITCH: usize = 64;

/// The `at` of a sync slot whose data is in its payload.
const IN_SLOT: u32 = u32::MAX;
/// And of one whose data is in its annex.
const IN_ANNEX: u32 = IN_SLOT - 1;

/// The `at` of a summary.
const AGREED: u32 = 0;
const FOLDED: u32 = 1;
const DISAGREED: u32 = 2;
/// The leader's own call was refused, so it may not come back to judge: each rank does that itself.
const UNJUDGED: u32 = 3;

/// A round must have room for a table with 48 bytes a rank.
pub(crate) fn smallest_ring(size: usize) -> usize {
    (ROUNDS_IN_RING * 64 * (size + 1)).next_power_of_two()
}

pub(crate) type Payload = [u64; INLINE / 8];

#[repr(C, align(128))]
pub(crate) struct SyncSlot {
    /// One more than the round that the sync slot was last posted for.
    sequence: AtomicU32,
    /// Where in the rank's staging ring the round's data lies.
    at: Plain<u32>,
    signature: Plain<Signature>,
    payload: Plain<Payload>,
    /// For data of a few lines. Readers know where this is, so they can watch it beside the first line.
    annex: Plain<[u8; ANNEX]>,
}

impl SyncSlot {
    #[inline]
    fn is_posted(&self, round: u32) -> bool {
        // Pairs with the release in `post`. A summary passes on what its leader acquired.
        self.sequence.load(Acquire) == round.wrapping_add(1)
    }

    /// # Safety
    /// The sync slot is the caller's, and nobody reads it any more for an earlier round.
    #[inline(always)]
    unsafe fn post(&self, round: u32, at: u32, signature: Signature, payload: Payload) {
        // SAFETY: the caller's promise.
        unsafe {
            self.at.write(at);
            self.signature.write(signature);
            self.payload.write(payload);
        }
        self.sequence.store(round.wrapping_add(1), Release);
    }
}

/// One rank's place in the sequence of rounds.
pub(crate) struct RoundBuffer {
    posted: u32,
    read: u32,
    /// How many ranks, from 0, are known to have posted the round that is read next.
    arrived: usize,
    staging: Staging,
    /// How many bytes the others are likely to put in their annexes for the round that was posted last.
    expected: usize,
    is_warm: bool,
    pub(crate) copier: Copier,
    pub(crate) writer: Writer,
}

/// A sync slot being prepared.
pub(crate) struct Draft {
    at: u32,
    expected: usize,
    pub(crate) payload: Payload,
}

impl Draft {
    #[inline]
    pub(crate) fn new() -> Self {
        Self { at: IN_SLOT, expected: 0, payload: [0; _] }
    }

    /// Says that the others will post `len` bytes in this round.
    #[inline]
    pub(crate) fn expect(&mut self, len: usize) {
        self.expected = if len > INLINE && len <= ANNEX { len } else { 0 };
    }
}

/// The most data that a rank can post in one round.
#[inline]
pub(crate) fn capacity(group: &Group) -> usize {
    group.segment.layout.ring_size / ROUNDS_IN_RING
}

#[inline]
fn has_leader(group: &Group) -> bool {
    group.size() > MOST_WITHOUT_LEADER
}

impl RoundBuffer {
    pub(crate) fn new(group: &Group) -> Self {
        let (copier, writer) = (group.job.copier, group.job.writer());
        Self {
            posted: FIRST_ROUND,
            read: FIRST_ROUND,
            arrived: 0,
            staging: Staging::default(),
            expected: 0,
            is_warm: false,
            copier,
            writer,
        }
    }

    /// Finds room for `len` bytes of the next round's data: in the draft if they fit, else in the annex or the ring.
    #[inline]
    pub(crate) fn room(&mut self, group: &Group, draft: &mut Draft, len: usize) -> *mut u8 {
        if len <= INLINE { draft.payload.as_mut_ptr().cast() } else { self.room_apart(group, draft, len) }
    }

    /// Like [`room`](Self::room), but leaves the draft's payload free for another use.
    #[inline]
    pub(crate) fn room_apart(&mut self, group: &Group, draft: &mut Draft, len: usize) -> *mut u8 {
        if len <= ANNEX {
            draft.at = IN_ANNEX;
            draft.expect(len);
            return group.segment.slots(self.posted)[group.rank].annex.as_ptr().cast();
        }
        assert!(len <= capacity(group));
        if !self.is_warm {
            self.warm(group);
        }
        let ring_size = group.segment.layout.ring_size;
        // Ranks that share cores keep little in a cache anyway, and every page that they use costs each a fault.
        let lap = if group.job.spins { ring_size } else { ring_size.min(SLOTS * len.next_multiple_of(64)) };
        let gap = group.gap_before(len);
        let at = self.staging.place(self.posted as usize % SLOTS, gap + len, lap) + gap;
        draft.at = at as u32;
        // SAFETY: `at + len` is within the ring.
        unsafe { group.segment.ring(group.rank, Ring::Staging).add(at).as_ptr() }
    }

    #[cold]
    fn warm(&mut self, group: &Group) {
        self.is_warm = true;
        // This rank's own ring first, so that its pages are near it.
        let ranks = (0..group.size()).map(|step| (group.rank + step) % group.size());
        let count =
            if group.size() <= group.rings_to_warm() { group.size() } else { group.rings_to_warm().min(1) };
        ranks.take(count).for_each(|rank| group.segment.warm(rank, Ring::Staging));
    }

    #[inline(always)]
    pub(crate) fn post(&mut self, group: &Group, signature: Signature, draft: &Draft) {
        debug_assert!((self.posted.wrapping_sub(self.read) as usize) < DEPTH);
        // SAFETY: it is this rank's sync slot, and all have read the round `SLOTS` ago, as the module says.
        unsafe {
            group.segment.slots(self.posted)[group.rank].post(self.posted, draft.at, signature, draft.payload)
        };
        if has_leader(group) && group.rank == 0 && signature.is_refused() {
            // SAFETY: likewise for the summary, which is the leader's.
            unsafe {
                group.segment.slots(self.posted)[group.size()].post(self.posted, UNJUDGED, signature, [0; _])
            };
        }
        (self.posted, self.expected) = (self.posted.wrapping_add(1), draft.expected);

        // Programs repeat themselves, so the next round is likely to be as long as this one.
        if draft.at < IN_ANNEX && self.staging.free - (draft.at as usize) < copy::STREAM_FROM {
            let ring = group.segment.ring(group.rank, Ring::Staging).as_ptr();
            let len = self.staging.free - draft.at as usize;
            copy::prepare_to_write(ring.wrapping_add(self.staging.free + group.gap_before(len)), len);
        }
        // Without a leader, whoever posts last sees the round complete and wakes the others.
        if has_leader(group) {
            group.segment.member(0).control.wake();
        }
    }

    /// Whether the next round, which this rank has posted, can be read.
    #[inline(always)]
    pub(crate) fn is_complete(&mut self, group: &Group) -> bool {
        let slots = group.segment.slots(self.read);
        if has_leader(group) && group.rank != 0 {
            let summary = &slots[group.size()];
            if !summary.is_posted(self.read) {
                return false;
            }
            // SAFETY: the summary is posted.
            if unsafe { summary.at.read() } != UNJUDGED {
                return true;
            }
        }
        // A rank never reads its own sync slot: the peer that read it last may have taken the line away.
        while self.arrived < group.size()
            && (self.arrived == group.rank || slots[self.arrived].is_posted(self.read))
        {
            self.arrived += 1;
        }
        if self.arrived < group.size() {
            copy::prepare_to_read(slots[self.arrived].annex.as_ptr().cast(), self.expected);
        }
        self.arrived == group.size()
    }

    /// Where ranks share cores: spins a little for the next round, if all that it waits for are on other
    /// cores. Yielding would only pass this core round among ranks that wait too. Says whether it is complete.
    pub(crate) fn linger(&mut self, group: &Group) -> bool {
        let here = crate::base::sync::this_core() + 1;
        let core_of = |rank| &group.segment.member(rank).control.core;
        if core_of(group.rank).load(Relaxed) != here {
            core_of(group.rank).store(here, Relaxed);
        }
        let slots = group.segment.slots(self.read);
        let is_due = |rank: usize| has_leader(group) && rank == 0 || !slots[rank].is_posted(self.read);
        let mut due = 0;
        for rank in (0..group.size()).filter(|&rank| rank != group.rank && is_due(rank)) {
            if [0, here].contains(&core_of(rank).load(Relaxed)) {
                return false;
            }
            due += 1;
        }
        (0..SPINS_PER_SWITCH * (due + 1).min(8)).any(|_| {
            std::hint::spin_loop();
            self.is_complete(group)
        })
    }

    /// The ranks that the next round waits for.
    pub(crate) fn awaited(&self, group: &Group) -> Awaited {
        let slots = group.segment.slots(self.read);
        let missing =
            (0..group.size()).filter(|&rank| rank != group.rank && !slots[rank].is_posted(self.read));
        let mut missing: Vec<usize> = missing.collect();
        // A leader that has gone is missed at once, since it will never pass on the others' sync slots.
        if has_leader(group)
            && group.rank != 0
            && missing.first() != Some(&0)
            && !slots[group.size()].is_posted(self.read)
            && (missing.is_empty() || group.departure_of(0).is_some())
        {
            missing.insert(0, 0);
        }
        Awaited::Collective(missing, self.read.into())
    }

    /// Opens a round for which [`is_complete`](Self::is_complete) has said yes, and checks that all
    /// ranks posted it for the same call. Its data stays valid until this rank next posts.
    ///
    /// Where the team has a leader, it runs `fold` and hands any result to all with its summary.
    /// The caller fails the team with an error.
    #[inline(always)]
    pub(crate) fn open<'a>(
        &mut self,
        group: &'a Group,
        signature: Signature,
        fold: impl FnOnce(&Round<'a>) -> Option<Payload>,
    ) -> Result<Round<'a>> {
        let (number, (summary, slots)) =
            (self.read, group.segment.slots(self.read).split_last().expect("never empty"));
        (self.read, self.arrived) = (number.wrapping_add(1), 0);
        let mut round = Round { group, slots, folded: None };
        // SAFETY: every sync slot of a complete round is posted, and so is the summary if this rank is led.
        unsafe {
            let agreed = if has_leader(group) && group.rank != 0 && summary.at.read() != UNJUDGED {
                let verdict = summary.at.read();
                round.folded = (verdict == FOLDED).then(|| summary.payload.read());
                verdict != DISAGREED
            } else {
                let agrees = |(rank, slot): (usize, &SyncSlot)| {
                    rank == group.rank || slot.signature.read() == signature
                };
                let agreed = slots.iter().enumerate().all(agrees);
                if has_leader(group) && group.rank == 0 && !signature.is_refused() {
                    round.folded = if agreed { fold(&round) } else { None };
                    let verdict = if !agreed {
                        DISAGREED
                    } else if round.folded.is_some() {
                        FOLDED
                    } else {
                        AGREED
                    };
                    summary.post(number, verdict, signature, round.folded.unwrap_or_default());
                }
                agreed
            };
            if !has_leader(group) || group.rank == 0 {
                group.segment.wake_all();
            }
            if agreed { Ok(round) } else { Err(mismatch(slots.iter().map(|slot| slot.signature.read()))) }
        }
    }
}

/// What all ranks posted in one round.
pub(crate) struct Round<'a> {
    group: &'a Group,
    slots: &'a [SyncSlot],
    /// The result that the leader has folded for all, if it has.
    pub(crate) folded: Option<Payload>,
}

impl Round<'_> {
    #[inline]
    pub(crate) fn payload(&self, rank: usize) -> Payload {
        // SAFETY: the sync slot is posted, and its rank cannot reuse it before this rank posts again.
        unsafe { self.slots[rank].payload.read() }
    }

    /// The data for which `rank` asked for room.
    #[inline]
    pub(crate) fn data(&self, rank: usize) -> *const u8 {
        let slot = &self.slots[rank];
        // SAFETY: as in `payload`; an offset from `room_apart` lies in the ring.
        unsafe {
            match slot.at.read() {
                IN_SLOT => slot.payload.as_ptr().cast(),
                IN_ANNEX => slot.annex.as_ptr().cast(),
                at => self.group.segment.ring(rank, Ring::Staging).add(at as usize).as_ptr(),
            }
        }
    }
}
