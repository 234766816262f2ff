//! The layout of a team's shared memory on one node: flags for all, and two rings for each member.
//! Members are numbered by their local ranks.

use std::mem::offset_of;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{self, AtomicBool};
use std::time::Duration;

use comm_bytes::internal::HUGE_PAGE;

use super::inbox::{CELLS, Cell};
use super::rounds::{self, SyncSlot};
use super::{Region, tree};
use crate::base::copy::WORTH_WATCHING;
use crate::base::seqlock::{Seqlock, Text};
use crate::base::site::SiteText;
use crate::base::status::{Alarms, Refusal, vote_len};
use crate::base::sync::{self, AtomicU32, AtomicU64, fence, this_core};
use crate::base::tiny::or_tiny;
use crate::seam::roster::Sleeper;

/// Keeps a value out of its neighbours' cache lines, which processors fetch in pairs.
#[repr(C, align(128))]
pub(crate) struct Padded<T>(pub(crate) T);

/// What peers read on every send and a member changes seldom.
#[repr(C, align(128))]
pub(crate) struct RankControl {
    /// Why the member is out of the team, or 0; see `Group::departure_of`.
    pub(crate) departure: AtomicU64,
    /// How much of its inbox the member has emptied.
    pub(crate) head: AtomicU64,
    /// Set by a sender that found the inbox full.
    pub(crate) wanted: AtomicU32,
    /// 1 while a thread of the member sleeps on this word.
    asleep: AtomicU32,
    /// One more than the only rank of the team that its last long wait needed, or 0. Only a hint.
    pub(crate) awaits: atomic::AtomicU32,
    /// Where ranks share cores: one more than the core on which the member last waited, or 0. Only a hint.
    core: atomic::AtomicU32,
}

/// A member's flags, followed in memory by a counter for each sender.
#[repr(C)]
pub(crate) struct Member {
    pub(crate) control: RankControl,
    /// How much of the inbox senders have claimed.
    pub(crate) tail: Padded<AtomicU64>,
    /// The cell of an inbox that the member last tried to claim, for that inbox's owner to read if the member dies.
    pub(crate) claiming: Padded<atomic::AtomicU64>,
    /// How many one-round reductions of symmetric arrays the member has finished.
    pub(crate) settled: Padded<AtomicU64>,
    /// Whether the member is waiting while it has a scope open, and so will soon answer. Only a hint.
    pub(crate) is_waiting: Padded<AtomicBool>,
    pub(crate) cells: [Cell; CELLS],
    pub(crate) record: Record,
}

/// What a member says about its collectives. Only it writes this, and others read it only on slow paths.
#[repr(C, align(128))]
pub(crate) struct Record {
    /// How many it has called, in a team on several nodes.
    pub(crate) called: atomic::AtomicU64,
    /// How many votes it has published, whether it will publish no more, and its claim on the memory of a shrunk team.
    pub(crate) votes: atomic::AtomicU64,
    pub(crate) is_retired: AtomicBool,
    pub(crate) claim: atomic::AtomicU64,
    pub(crate) refusal: Seqlock<Refusal, { size_of::<Refusal>() / 8 }>,
    pub(crate) mismatch_at: Seqlock<SiteText, { size_of::<SiteText>() / 8 }>,
}

/// What the members on a node have in common.
#[repr(C, align(128))]
pub(crate) struct Header {
    sleepers: Padded<AtomicU32>,
    pub(crate) alarms: Padded<Alarms>,
    /// How many symmetric allocations they have dropped, in a team on several nodes.
    pub(crate) drops: atomic::AtomicU64,
    /// Set by a rank before it arrives at a collective between nodes, and taken by the leader once all have.
    pub(crate) veto: atomic::AtomicU64,
    /// The mismatch that their leader has found together with the other nodes.
    pub(crate) mismatch: Seqlock<Text<2048>, 256>,
}

/// Which of a member's two rings.
#[derive(Clone, Copy)]
pub(crate) enum Ring {
    /// Peers write messages into it.
    Inbox,
    /// The member writes its part of collectives into it.
    Staging,
}

/// Where things lie in a team's region, which depends only on the number of members on the node and the ring size.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub(crate) size: usize,
    pub(crate) ring_size: usize,
    /// The sync slots of one round: one for each member, and room for those of the tree.
    slots: usize,
    partials_at: usize,
    members_at: usize,
    member_stride: usize,
    votes_at: usize,
    vote_len: usize,
    rings_at: usize,
}

const SLOTS_AT: usize = size_of::<Header>();

/// Unless the user has chosen their size, the rings of one kind together are no larger than this, down to the
/// smallest size. A rank that touches them all pays 4 KiB of page tables for each 2 MiB that they span.
const ALL_RINGS: usize = 128 << 20;
const SMALLEST_SHARED_RING: usize = 256 << 10;

impl Layout {
    /// The team has `size` members on this node, and at most `all` on all nodes.
    pub(crate) fn new([size, all]: [usize; 2], ring_size: usize, is_chosen: bool) -> Self {
        let share = (ALL_RINGS / size.next_power_of_two()).max(SMALLEST_SHARED_RING);
        let ring_size = if is_chosen { ring_size } else { ring_size.min(share) };
        let ring_size = or_tiny(ring_size, 4 << 10).max(rounds::smallest_ring(size));
        let slots = size + tree::most_branches(size);
        let partials_at = SLOTS_AT + rounds::SLOTS * slots * size_of::<SyncSlot>();
        let members_at = partials_at + rounds::SLOTS * tree::partials_len(size);
        let member_stride = (size_of::<Member>() + size * size_of::<AtomicU64>()).next_multiple_of(128);
        let (votes_at, vote_len) = (members_at + size * member_stride, vote_len(all));
        let rings_at =
            (votes_at + size * 2 * vote_len * size_of::<u64>()).next_multiple_of(ring_size.min(HUGE_PAGE));
        Self { size, ring_size, slots, partials_at, members_at, member_stride, votes_at, vote_len, rings_at }
    }

    pub(crate) fn len(&self) -> usize {
        self.rings_at + 2 * self.size * self.ring_size
    }

    #[inline]
    fn ring(&self, local_rank: usize, ring: Ring) -> Range<usize> {
        let start = self.rings_at + (ring as usize * self.size + local_rank) * self.ring_size;
        start..start + self.ring_size
    }
}

/// A team's region, seen through its layout. Everything in it is valid as zeros.
#[derive(Clone, Debug)]
pub(crate) struct TeamSegment {
    pub(crate) region: Region,
    pub(crate) layout: Layout,
    /// The local rank of the member that holds this.
    pub(crate) me: usize,
    /// Whether a waiting rank may hold on to its core.
    pub(crate) spins: bool,
}

impl TeamSegment {
    /// # Safety
    /// The layout has a `T` at `offset`, and `T` can be changed through a shared reference.
    #[inline]
    unsafe fn at<T>(&self, offset: usize) -> &T {
        // SAFETY: the caller's promise; the region stays mapped for as long as `self` lives.
        unsafe { self.region.start().add(offset).cast().as_ref() }
    }

    #[inline]
    pub(crate) fn member(&self, local_rank: usize) -> &Member {
        assert!(local_rank < self.layout.size);
        // SAFETY: members lie `member_stride` apart from `members_at`.
        unsafe { self.at(self.layout.members_at + local_rank * self.layout.member_stride) }
    }

    /// The cost of all messages from `sender` that `receiver` has matched. Only the receiver writes it.
    #[inline]
    pub(crate) fn matched(&self, receiver: usize, sender: usize) -> &AtomicU64 {
        assert!(receiver < self.layout.size && sender < self.layout.size);
        let counters = self.layout.members_at + receiver * self.layout.member_stride + size_of::<Member>();
        // SAFETY: a counter for each rank follows each member.
        unsafe { self.at(counters + sender * size_of::<AtomicU64>()) }
    }

    /// The room for a member's vote of this number. Two rooms take turns.
    pub(crate) fn vote(&self, local_rank: usize, number: u64) -> &[atomic::AtomicU64] {
        assert!(local_rank < self.layout.size);
        let Layout { votes_at, vote_len, .. } = self.layout;
        let offset = votes_at + (2 * local_rank + number as usize % 2) * vote_len * size_of::<u64>();
        // SAFETY: two rooms for each member lie at `votes_at`, and their words are only used as atomics.
        unsafe { std::slice::from_raw_parts(self.region.start().add(offset).cast().as_ptr(), vote_len) }
    }

    /// The sync slots of one round: one for each member, then those of the tree's branches.
    #[inline]
    pub(crate) fn slots(&self, round: u32) -> &[SyncSlot] {
        let count = self.layout.slots;
        let offset = SLOTS_AT + round as usize % rounds::SLOTS * count * size_of::<SyncSlot>();
        // SAFETY: `SLOTS` such rows lie at `SLOTS_AT`, and a slot's fields are atomics and cells.
        unsafe { std::slice::from_raw_parts(self.region.start().add(offset).cast().as_ptr(), count) }
    }

    /// Where the tree's branches put their partial results of one round.
    pub(crate) fn partials(&self, round: u32) -> *mut u8 {
        let offset = round as usize % rounds::SLOTS * tree::partials_len(self.layout.size);
        self.region.start().as_ptr().wrapping_add(self.layout.partials_at + offset)
    }

    #[inline(always)]
    pub(crate) fn own(&self) -> &Member {
        self.member(self.me)
    }

    /// Says on which core this member runs, and returns that as [`core_of`](Self::core_of) does.
    pub(crate) fn note_core(&self) -> u32 {
        let here = this_core() + 1;
        if self.core_of(self.me) != here {
            self.own().control.core.store(here, Relaxed);
        }
        here
    }

    /// One more than the core on which a member last waited, or 0.
    pub(crate) fn core_of(&self, local_rank: usize) -> u32 {
        self.member(local_rank).control.core.load(Relaxed)
    }

    /// Makes this member's flags zeros again, and for the first member also those that all have in common. Nothing reads a
    /// ring or a payload before it is written.
    ///
    /// # Safety
    /// Whatever any member has done with the segment happens before this, and whatever it will do after.
    pub(crate) unsafe fn clear_own_flags(&self) {
        let (Layout { size, members_at, member_stride, .. }, me) = (self.layout, self.me);
        // SAFETY: the caller's promise; each range lies in the region and is valid as zeros.
        let clear =
            |range: Range<usize>| unsafe { self.region.start().add(range.start).write_bytes(0, range.len()) };
        let own = members_at + me * member_stride;
        let cells = own + offset_of!(Member, cells);
        let skipped = if self.own().tail.0.load(Relaxed) == 0 { CELLS * size_of::<Cell>() } else { 0 };
        clear(own..cells);
        clear(cells + skipped..own + member_stride);
        if me == 0 {
            clear(0..SLOTS_AT);
        }
        for round in 0..rounds::SLOTS as u32 {
            let (ranks, branches) = self.slots(round).split_at(size);
            branches.iter().filter(|_| me == 0).chain([&ranks[me]]).for_each(SyncSlot::clear);
        }
    }

    /// Has the pages of this member's rings lie in `numa_node`, whichever rank touches them first.
    pub(crate) fn place_own_rings(&self, numa_node: u32) {
        for ring in self.region.is_first_use().then_some([Ring::Inbox, Ring::Staging]).into_iter().flatten() {
            super::domains::prefer(self.ring(self.me, ring), self.layout.ring_size, numa_node);
        }
    }

    /// How many peers' rings of each kind a rank maps ahead of use. The limit keeps page tables linear
    /// in the ranks; where ranks share cores, the memory is worth more than the speed.
    pub(crate) fn rings_to_warm(&self) -> usize {
        if self.spins { 8 } else { 0 }
    }

    /// The bytes of a ring to leave unused before a payload of `len`.
    ///
    /// A reader's processor fetches on past the end of a payload, and so takes back the lines that the writer has
    /// got ready for the next. A reader watches the very place of a short payload, and long ones follow each
    /// other too closely for that to matter.
    #[inline(always)]
    pub(crate) fn gap_before(&self, len: usize) -> usize {
        let is_middling = (WORTH_WATCHING + 1..=16 << 10).contains(&len);
        if is_middling && self.spins && self.layout.ring_size >= 1 << 20 { 2 << 10 } else { 0 }
    }

    #[inline]
    pub(crate) fn ring(&self, local_rank: usize, ring: Ring) -> NonNull<u8> {
        assert!(local_rank < self.layout.size);
        // SAFETY: the offset lies in the region.
        unsafe { self.region.start().add(self.layout.ring(local_rank, ring).start) }
    }

    /// Takes all of a ring's page faults at once, which is far cheaper than one by one.
    pub(crate) fn warm(&self, local_rank: usize, ring: Ring) {
        self.region.warm(self.layout.ring(local_rank, ring));
    }

    #[inline]
    pub(crate) fn header(&self) -> &Header {
        // SAFETY: the region begins with it.
        unsafe { self.at(0) }
    }

    /// Sleeps until a peer wakes `local_rank` or `limit` passes, unless `has_work` finds a reason not to.
    ///
    /// Those who publish work look for sleepers without a fence, to keep their path short, so a
    /// wake-up can be lost in a narrow race. The limit bounds what that costs.
    pub(crate) fn sleep(&self, local_rank: usize, limit: Duration, has_work: impl FnOnce() -> bool) {
        let asleep = &self.member(local_rank).control.asleep;
        asleep.store(1, Relaxed);
        self.header().sleepers.0.fetch_add(1, Relaxed);
        // Pairs with the fence of a rank that leaves: the announcement is visible before the last look for work.
        fence(SeqCst);
        if !has_work() {
            sync::sleep_while(asleep, 1, limit);
        }
        self.header().sleepers.0.fetch_sub(1, Relaxed);
        asleep.store(0, Relaxed);
    }

    #[inline]
    pub(crate) fn wake_all(&self) {
        if self.header().sleepers.0.load(Relaxed) != 0 {
            self.wake_each();
        }
    }

    /// Wakes those that may be waiting for `rank` of the team. In a chain of waits that is one member, and not all.
    pub(crate) fn wake_waiters_for(&self, rank: usize) {
        let sleepers = if self.header().sleepers.0.load(Relaxed) == 0 { 0 } else { self.layout.size };
        let may_wait = |control: &&RankControl| [0, rank as u32 + 1].contains(&control.awaits.load(Relaxed));
        (0..sleepers).map(|it| &self.member(it).control).filter(may_wait).for_each(RankControl::wake);
    }

    #[cold]
    fn wake_each(&self) {
        (0..self.layout.size).for_each(|local_rank| self.member(local_rank).control.wake());
    }
}

impl RankControl {
    #[inline]
    pub(crate) fn wake(&self) {
        #[cold]
        fn ring(asleep: &AtomicU32) {
            if asleep.swap(0, Relaxed) != 0 {
                sync::wake(asleep);
            }
        }
        if self.asleep.load(Relaxed) != 0 {
            ring(&self.asleep);
        }
    }
}

impl Sleeper for RankControl {
    fn wake(&self) {
        RankControl::wake(self);
    }
}
