//! An allocation with no element type, and the check that every access to one goes through.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use super::heap::Block;
use super::remote::RemotePlace;
use crate::base::statistics::Operation;
use crate::base::system::lock;
use crate::group::{Group, REMOTE};
use crate::net::WindowId;
use crate::progress::{Awaited, Caller, Waiter};
use crate::shm::Region;
use crate::{Error, Result};

/// One rank's handle to an allocation: a part for each rank of the team on this node, by local rank, `stride`
/// bytes apart.
#[derive(Debug)]
pub(crate) struct Segment {
    pub(crate) group: Arc<Group>,
    block: Arc<Block>,
    base: NonNull<u8>,
    stride: usize,
    /// The elements in each part.
    pub(crate) len: usize,
    /// How many ranks from `first` on are on this node, or 0 if the next access must take the slow path: the handle refuses all
    /// access, or has had none since its last collective. One test covers all.
    reachable: AtomicUsize,
    first: usize,
    refusing: bool,
    /// What every rank's `settled` count must have reached before the next access.
    settles_at: u64,
    /// What ranks on other nodes have been seen to reach. Each is asked only when its part is accessed.
    seen_settled: Mutex<BTreeMap<usize, u64>>,
    /// Which of the team's allocations this is, counted from 0.
    pub(crate) number: usize,
}

// SAFETY: the pointer is into a region that the segment keeps mapped, and that is only ever accessed
// in ways that allow for other threads and processes.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

/// A place in a segment, not yet checked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place<'a> {
    pub(crate) segment: &'a Segment,
    pub(crate) rank: usize,
    pub(crate) index: usize,
}

/// Where a place that has been checked is.
pub(crate) enum Reach<'a, T> {
    OnNode(*mut T),
    Remote(RemotePlace<'a>),
}

impl Segment {
    /// # Safety
    /// From `offset` and then every `stride` bytes, the region has a part of `len` elements for each
    /// local rank, aligned for them, that belongs to no other allocation.
    pub(crate) unsafe fn new(
        group: &Arc<Group>,
        block: Arc<Block>,
        offset: usize,
        stride: usize,
        len: usize,
        number: usize,
    ) -> Self {
        // SAFETY: the caller's promise.
        let base = unsafe { block.region.start().add(offset) };
        let (group, first, reachable) = (group.clone(), group.rank_at(0), AtomicUsize::new(0));
        let (refusing, settles_at, seen_settled) = (false, 0, Mutex::default());
        Self { group, block, base, stride, len, reachable, first, refusing, settles_at, seen_settled, number }
    }

    /// A second handle to the same memory, as `len` elements of another type.
    ///
    /// # Safety
    /// They fit and are aligned, and no phase is ever held on either handle.
    pub(crate) unsafe fn view(&self, len: usize) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::new(&self.group, self.block.clone(), self.window().1, self.stride, len, self.number) }
    }

    pub(crate) fn region(&self) -> &Arc<Region> {
        &self.block.region
    }

    /// The start of a local rank's part. It may be followed only if the team has that local rank.
    #[inline(always)]
    pub(crate) fn part(&self, local_rank: usize) -> *mut u8 {
        self.base.as_ptr().wrapping_add(local_rank.wrapping_mul(self.stride))
    }

    /// The window that each rank's part lies in, and where in it.
    pub(crate) fn window(&self) -> (WindowId, usize) {
        (self.block.window, self.base.addr().get() - self.block.region.start().addr().get())
    }

    /// Where other nodes read this rank's `settled` count. Only the arrays of a slab have one, in a team on several nodes.
    pub(super) fn settled_word(&self) -> Option<&AtomicU64> {
        let (offset, own) = (self.window().1, self.part(self.group.local_rank));
        // SAFETY: only an array in a slab has an offset. In such a team the heap leaves the slab's first word free.
        (self.group.span.is_some() && offset > 0).then(|| unsafe { &*own.sub(offset).cast() })
    }

    /// Refuses all access until [`reopen`](Self::reopen), and says whether there has been any since the last.
    #[inline]
    pub(crate) fn close(&mut self) -> bool {
        self.refusing = true;
        std::mem::take(self.reachable.get_mut()) != 0
    }

    /// Accepts access again, once every rank's `settled` count has reached `settles_at`.
    #[inline]
    pub(crate) fn reopen(&mut self, settles_at: u64) {
        (self.refusing, self.settles_at) = (false, settles_at);
    }

    /// Before the first access after a collective, waits for ranks of this node that are still writing its result.
    /// They are past its only barrier, so they need nothing more from anybody.
    fn settle(&self, caller: &Caller, operation: &'static str) -> Result<()> {
        let group = &*self.group;
        let behind = || {
            let is_behind =
                |&local: &usize| group.segment.member(local).settled.0.load(Acquire) < self.settles_at;
            (0..group.local_size()).filter(is_behind).map(|local| group.rank_at(local))
        };
        if self.settles_at > 0 {
            let look = || behind().next().is_none().then_some(()).into();
            Waiter { group, ..caller.waiter(operation) }
                .until(look, || Awaited::Ranks(behind().collect()))?;
        }
        // Pairs with the acquire in `at_once`, so that other threads too see what this one has waited for.
        let consecutive = (0..group.local_size())
            .take_while(|&local_rank| group.rank_at(local_rank) == self.first + local_rank);
        self.reachable.store(if group.span.is_none() { group.size() } else { consecutive.count() }, Release);
        Ok(())
    }

    #[inline]
    pub(crate) fn check_usable(&self) -> Result<()> {
        #[cold]
        fn refusal(number: usize) -> Error {
            let cause = "a collective on it failed, and other ranks may still be in it";
            Error::Unusable { detail: format!("array {number} refuses access: {cause}") }
        }
        if self.refusing { Err(refusal(self.number)) } else { self.group.check() }
    }
}

impl<'a> Place<'a> {
    #[inline(always)]
    fn holds(self, count: usize) -> bool {
        self.index.checked_add(count).is_some_and(|end| end <= self.segment.len)
    }

    /// The address of `span` elements from here, if nothing is in the way of the shortest path. `T` must be the
    /// segment's element type, here and below.
    #[inline(always)]
    pub(crate) fn at_once<T>(self, caller: &Caller, span: usize) -> Option<*mut T> {
        let (segment, mut local_rank) = (self.segment, self.rank.wrapping_sub(self.segment.first));
        let is_open = caller.group.gate() | segment.group.gate() == 0 && self.holds(span);
        let reachable = segment.reachable.load(Acquire);
        // Ranks that were dealt out to the nodes in turn are looked up.
        if local_rank >= reachable {
            std::hint::cold_path();
            local_rank = (reachable > 0 && self.rank < segment.group.size())
                .then(|| segment.group.local_rank_of(self.rank))
                .filter(|&rank| rank != REMOTE)?;
        }
        is_open.then(|| self.address(local_rank))
    }

    /// Where `span` elements from here are, if `caller` may access them in the call of that `name`. With an
    /// `operation`, the call and its `bytes` are counted.
    pub(crate) fn resolve<T>(
        self,
        caller: &Caller,
        (name, operation): (&'static str, Option<Operation>),
        span: usize,
        bytes: usize,
    ) -> Result<Reach<'a, T>> {
        let Self { segment, rank, index } = self;
        segment.check_usable()?;
        if segment.reachable.load(Acquire) == 0 {
            segment.settle(caller, name)?;
        }
        let (size, len) = (segment.group.size(), segment.len);
        if rank >= size {
            let detail = format!("there is no rank {rank} in the team of {size} that allocated the array");
            return Err(Error::invalid(name, detail));
        } else if !self.holds(span) {
            let detail = format!("{span} elements from index {index} run past the end of an array of {len}");
            return Err(Error::invalid(name, detail));
        }
        operation.map_or_else(|| caller.group.check(), |operation| caller.enter(operation, bytes))?;
        let Some(remote) = self.remote::<T>() else {
            return Ok(Reach::OnNode(self.address(segment.group.local_rank_of(rank))));
        };
        if segment.settles_at > 0 && lock(&segment.seen_settled).get(&rank) != Some(&segment.settles_at) {
            caller.await_settled(name, remote, segment.settles_at)?;
            lock(&segment.seen_settled).insert(rank, segment.settles_at);
        }
        Ok(Reach::Remote(remote))
    }

    /// The address in a local rank's part, unchecked.
    #[inline(always)]
    pub(crate) fn address<T>(self, local_rank: usize) -> *mut T {
        self.segment.part(local_rank).cast::<T>().wrapping_add(self.index)
    }

    /// Wakes the place's rank, which is on this node, in case it sleeps in a wait for what has just been written.
    #[inline(always)]
    pub(crate) fn wake(self) {
        let group = &self.segment.group;
        group.segment.member(group.local_rank_of(self.rank)).control.wake();
    }
}
