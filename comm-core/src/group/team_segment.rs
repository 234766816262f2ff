//! The layout of a team's shared memory on one node: flags for all, and two rings for each member.
//! Members are numbered by their local ranks.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use comm_bytes::internal::HUGE_PAGE;

use super::mismatch::Record;
use crate::base::sync::{self, AtomicU32, AtomicU64, fence};
use crate::base::tiny::or_tiny;
use crate::collective::rounds::{self, SyncSlot};
use crate::p2p::inbox::{CELLS, Cell};
use crate::shm::Region;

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
    /// Where ranks share cores: one more than the core on which the member last waited, or 0. Only a hint.
    pub(crate) core: std::sync::atomic::AtomicU32,
}

/// A member's flags, followed in memory by a counter for each sender.
#[repr(C)]
pub(crate) struct Member {
    pub(crate) control: RankControl,
    /// How much of the inbox senders have claimed.
    pub(crate) tail: Padded<AtomicU64>,
    /// How many one-round reductions of symmetric arrays the member has finished.
    pub(crate) settled: Padded<AtomicU64>,
    pub(crate) cells: [Cell; CELLS],
    pub(crate) record: Record,
}

/// Which of a member's two rings.
#[derive(Clone, Copy)]
pub(crate) enum Ring {
    /// Peers write messages into it.
    Inbox,
    /// The member writes its part of collectives into it.
    Staging,
}

/// Where things lie in a team's region, which depends only on the team's size and the ring size.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    size: usize,
    pub(crate) ring_size: usize,
    members_at: usize,
    member_stride: usize,
    rings_at: usize,
}

const SLOTS_AT: usize = size_of::<Padded<AtomicU32>>();

impl Layout {
    pub(crate) fn new(size: usize, ring_size: usize) -> Self {
        let ring_size = or_tiny(ring_size, 4 << 10).max(rounds::smallest_ring(size));
        let members_at = SLOTS_AT + rounds::SLOTS * (size + 1) * size_of::<SyncSlot>();
        let member_stride = (size_of::<Member>() + size * size_of::<AtomicU64>()).next_multiple_of(128);
        let rings_at = (members_at + size * member_stride).next_multiple_of(ring_size.min(HUGE_PAGE));
        Self { size, ring_size, members_at, member_stride, rings_at }
    }

    pub(crate) fn len(&self) -> usize {
        self.rings_at + 2 * self.size * self.ring_size
    }

    #[inline]
    fn ring(&self, local_rank: usize, ring: Ring) -> Range<usize> {
        let start = self.rings_at + (2 * local_rank + ring as usize) * self.ring_size;
        start..start + self.ring_size
    }
}

/// A team's region, seen through its layout. Everything in it is valid as zeros.
#[derive(Debug)]
pub(crate) struct TeamSegment {
    pub(crate) region: Region,
    pub(crate) layout: Layout,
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

    /// The sync slots of one round: one for each rank, then the leader's summary.
    #[inline]
    pub(crate) fn slots(&self, round: u32) -> &[SyncSlot] {
        let count = self.layout.size + 1;
        let offset = SLOTS_AT + round as usize % rounds::SLOTS * count * size_of::<SyncSlot>();
        // SAFETY: `SLOTS` such rows lie at `SLOTS_AT`, and a sync slot's fields are atomics and cells.
        unsafe { std::slice::from_raw_parts(self.region.start().add(offset).cast().as_ptr(), count) }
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
    fn sleepers(&self) -> &AtomicU32 {
        // SAFETY: the region begins with this counter.
        unsafe { self.at(0) }
    }

    /// Sleeps until a peer wakes `local_rank` or `limit` passes, unless `has_work` finds a reason not to.
    ///
    /// Those who publish work look for sleepers without a fence, to keep their path short, so a
    /// wake-up can be lost in a narrow race. The limit bounds what that costs.
    pub(crate) fn sleep(&self, local_rank: usize, limit: Duration, has_work: impl FnOnce() -> bool) {
        let asleep = &self.member(local_rank).control.asleep;
        asleep.store(1, Relaxed);
        self.sleepers().fetch_add(1, Relaxed);
        // Pairs with the fence of a rank that leaves: the announcement is visible before the last look for work.
        fence(SeqCst);
        if !has_work() {
            sync::sleep_while(asleep, 1, limit);
        }
        self.sleepers().fetch_sub(1, Relaxed);
        asleep.store(0, Relaxed);
    }

    #[inline]
    pub(crate) fn wake_all(&self) {
        if self.sleepers().load(Relaxed) != 0 {
            self.wake_each();
        }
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
