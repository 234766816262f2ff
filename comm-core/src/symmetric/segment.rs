//! An allocation with no element type, and the check that every access to one goes through.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::context::Context;
use crate::node::Region;
use crate::statistics::Operation;
use crate::team::Group;
use crate::wait::{Awaited, Waiter};
use crate::{Error, Result};

/// One rank's handle to an allocation: a part for each rank of the team, `stride` bytes apart.
#[derive(Debug)]
pub(crate) struct Segment {
    pub(super) group: Arc<Group>,
    _region: Arc<Region>,
    base: NonNull<u8>,
    stride: usize,
    /// The elements in each part.
    pub(super) len: usize,
    /// The size of the team, or 0 if the next access must take the slow path: the handle refuses all
    /// access, or has had none since its last collective. One test then covers all three.
    reachable: AtomicUsize,
    refusing: bool,
    /// What every rank's `settled` count must have reached before the next access.
    settles_at: u64,
    /// Which of the team's allocations this is, counted from 0.
    pub(super) number: usize,
}

// SAFETY: the pointer is into a region that the segment keeps mapped, and that is only ever accessed
// in ways that allow for other threads and processes.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

/// A place in a segment, not yet checked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place<'a> {
    pub(super) segment: &'a Segment,
    pub(super) rank: usize,
    pub(super) index: usize,
}

/// The call that an access belongs to: its name in errors, and what it counts as, unless
/// it is counted elsewhere.
pub(super) type Caller = (&'static str, Option<Operation>);

impl Segment {
    /// # Safety
    /// From `offset` and then every `stride` bytes, the region has a part of `len` elements for each
    /// rank, aligned for them, that belongs to no other allocation.
    pub(super) unsafe fn new(
        group: &Arc<Group>,
        region: Arc<Region>,
        offset: usize,
        stride: usize,
        len: usize,
        number: usize,
    ) -> Self {
        // SAFETY: the caller's promise.
        let base = unsafe { region.start().add(offset) };
        Self {
            group: group.clone(),
            _region: region,
            base,
            stride,
            len,
            reachable: AtomicUsize::new(0),
            refusing: false,
            settles_at: 0,
            number,
        }
    }

    /// The start of a rank's part. It may be followed only if the rank is in the team.
    #[inline(always)]
    pub(super) fn part(&self, rank: usize) -> *mut u8 {
        self.base.as_ptr().wrapping_add(rank.wrapping_mul(self.stride))
    }

    /// Refuses all access until [`reopen`](Self::reopen), and says whether there has been any since the last.
    #[inline]
    pub(super) fn close(&mut self) -> bool {
        self.refusing = true;
        std::mem::take(self.reachable.get_mut()) != 0
    }

    /// Accepts access again, once every rank's `settled` count has reached `settles_at`.
    #[inline]
    pub(super) fn reopen(&mut self, settles_at: u64) {
        (self.refusing, self.settles_at) = (false, settles_at);
    }

    /// Before the first access after a collective, waits for ranks that are still writing its result.
    /// They are past its only meeting, so they need nothing more from anybody.
    fn settle(&self, context: &Context, operation: &'static str) -> Result<()> {
        let group = &*self.group;
        let behind = || {
            (0..group.size())
                .filter(|&rank| group.commons.member(rank).settled.0.load(Acquire) < self.settles_at)
        };
        if self.settles_at > 0 {
            let look = || behind().next().is_none().then_some(()).into();
            Waiter { group, ..context.waiter(operation) }
                .until(look, || Awaited::Ranks(behind().collect()))?;
        }
        // Pairs with the acquire in `holds`, so that other threads too see what this one has waited for.
        self.reachable.store(group.size(), Release);
        Ok(())
    }

    #[inline]
    pub(super) fn check_usable(&self) -> Result<()> {
        #[cold]
        fn refusal(number: usize) -> Error {
            Error::Unusable {
                detail: format!(
                    "array {number} refuses access: a collective on it failed, and other ranks may still be in it"
                ),
            }
        }
        if self.refusing { Err(refusal(self.number)) } else { self.group.check() }
    }
}

impl Place<'_> {
    #[inline(always)]
    fn holds(self, count: usize) -> bool {
        self.rank < self.segment.reachable.load(Acquire)
            && self.index.checked_add(count).is_some_and(|end| end <= self.segment.len)
    }

    /// The address of `span` elements from here, if `context` may access them; `bytes` are counted.
    /// `T` must be the segment's element type.
    #[inline(always)]
    pub(crate) fn resolve<T>(
        self,
        context: &Context,
        (name, operation): Caller,
        span: usize,
        bytes: usize,
    ) -> Result<*mut T> {
        if context.group.gate() | self.segment.group.gate() != 0 || !self.holds(span) {
            Self::admit(self.segment, self.rank, self.index, context, (name, operation), span, bytes)?;
        }
        Ok(self.address())
    }

    /// The address, unchecked.
    #[inline(always)]
    pub(super) fn address<T>(self) -> *mut T {
        self.segment.part(self.rank).cast::<T>().wrapping_add(self.index)
    }

    /// Takes the place in pieces, which lets the caller keep it in registers.
    #[cold]
    #[inline(never)]
    fn admit(
        segment: &Segment,
        rank: usize,
        index: usize,
        context: &Context,
        (name, operation): Caller,
        span: usize,
        bytes: usize,
    ) -> Result<()> {
        segment.check_usable()?;
        if segment.reachable.load(Acquire) == 0 {
            segment.settle(context, name)?;
        }
        let (size, len) = (segment.group.size(), segment.len);
        if rank >= size {
            let detail = format!("there is no rank {rank} in the team of {size} that allocated the array");
            Err(Error::invalid(name, detail))
        } else if !(Place { segment, rank, index }).holds(span) {
            let detail = format!("{span} elements from index {index} run past the end of an array of {len}");
            Err(Error::invalid(name, detail))
        } else {
            operation
                .map_or_else(|| context.group.check(), |operation| context.enter_slowly(operation, bytes))
        }
    }

    /// Wakes the place's rank, in case it sleeps in a wait for what has just been written.
    #[inline(always)]
    pub(super) fn wake(self) {
        self.segment.group.commons.member(self.rank).desk.wake();
    }
}
