//! Collective phases, in which an array is out of every rank's reach and can be used in place.
//!
//! A phase begins and ends with a barrier of the allocating team that names the array, and each rank
//! holds its one handle to it by `&mut` in between. So from the first barrier to the second no rank
//! has a place in the array, and all earlier accesses happened before. A rank that does not get
//! through both cannot know who is still inside, so its handle refuses all later access.
//!
//! On one node the collectives read peers' parts in place. On several, each rank runs the ordinary
//! collective on its own part. A [short](super::short) one may need neither barrier.

use std::ops::Range;

use bytemuck::allocation::try_zeroed_vec;

use super::Access;
use super::segment::Segment;
use crate::base::reduce::{Form, Operator};
use crate::collective::{Collectives, Folding, Goal, Moving, Pattern, Signature, Task};
use crate::{Error, Result};

/// The fewest bytes that are worth giving a rank to work on.
const SMALLEST_SHARE: usize = 256;

#[derive(Clone, Copy)]
pub(crate) struct Phases<'a> {
    pub(crate) collectives: Collectives<'a>,
    pub(crate) access: &'a Access,
}

impl Phases<'_> {
    #[inline]
    pub(crate) fn run<R>(
        self,
        signature: Signature,
        segment: &mut Segment,
        work: impl FnOnce(&Segment) -> Result<R>,
    ) -> Result<R> {
        let collectives = self.collectives;
        segment.close();
        let result = collectives.all_or_fail(signature.name(), || {
            // Whichever context made them, this rank's writes land before it says that it is here.
            self.access.flush_team(signature.name())?;
            collectives.meet(signature)?;
            let result = work(segment)?;
            collectives.meet(signature.closing()).map(|()| result)
        })?;
        segment.reopen(0);
        Ok(result)
    }

    /// Runs a collective on the `len` bytes of each part. `task` makes its task for a rank whose part is at an address.
    ///
    /// # Safety
    /// The team allocated the segment. The task's buffers are as its kind requires them, except that an all-to-all
    /// has the same for both, and they lie in those bytes.
    #[inline]
    pub(crate) unsafe fn run_task(
        self,
        signature: Signature,
        (segment, len): (&mut Segment, usize),
        task: impl Fn(*mut u8) -> Task,
    ) -> Result<()> {
        let (collectives, group) = (self.collectives, self.collectives.group());
        let own = task(segment.part(group.local_rank));
        // SAFETY: the caller's promise, and it runs inside the phase.
        let in_place = |parts: &Segment| unsafe { self.in_place(parts, own) };
        match own {
            // SAFETY: the caller's promise.
            _ if group.span.is_some() => unsafe { self.run_across(signature, (segment, len), task) },
            Task::Fold(Folding { op, goal: Goal::All, .. }) => {
                let touched = segment.close();
                let phase = || in_place(segment).and_then(|()| collectives.meet(signature.closing()));
                let reduce = || self.reduce_short_or(signature, (segment, touched), op, len, phase);
                collectives.all_or_fail(signature.name(), reduce).map(|settles_at| segment.reopen(settles_at))
            }
            _ => self.run(signature, segment, in_place),
        }
    }

    /// # Safety
    /// As for [`run_task`](Self::run_task), in a team on several nodes.
    unsafe fn run_across(
        self,
        signature: Signature,
        (segment, len): (&mut Segment, usize),
        task: impl Fn(*mut u8) -> Task,
    ) -> Result<()> {
        let (collectives, name) = (self.collectives, signature.name());
        let (part, is_short) =
            (segment.part(collectives.group().local_rank), segment.settled_word().is_some());
        // Between nodes no block can be swapped in place, so an all-to-all sends from a copy of the part.
        let is_swap = matches!(task(part), Task::Move(Moving { pattern: Pattern::AllToAll, .. }));
        let refused = |()| Error::out_of_memory(format!("no memory for a copy of the array's {len} bytes"));
        let mut copy = match is_swap {
            true if !is_short => collectives.agree(signature, try_zeroed_vec(len).map_err(refused))?,
            _ => vec![0; if is_swap { len } else { 0 }],
        };
        let mut task_at = |at: *mut u8| match task(at) {
            // SAFETY: both have `len` bytes.
            Task::Move(moving) if is_swap => unsafe {
                self.access.copier.copy(copy.as_mut_ptr(), at, len);
                Task::Move(Moving { outgoing: copy.as_ptr(), ..moving })
            },
            task => task,
        };
        let touched = segment.close();
        let settles_at = collectives.all_or_fail(name, || {
            self.access.flush_team(name)?;
            if !is_short {
                collectives.meet(signature)?;
            // SAFETY: the caller's promise, and the array is closed.
            } else if unsafe { self.attempt_across(signature, (part, len), touched, &mut task_at)? } {
                return Ok(self.count_settled(segment));
            }
            // SAFETY: the caller's promise, and inside the phase this rank alone touches its part.
            unsafe { collectives.run(signature, task_at(part))? };
            collectives.meet(signature.closing()).map(|()| 0)
        })?;
        segment.reopen(settles_at);
        Ok(())
    }

    /// Does this rank's share of a task on the parts of a team on one node.
    ///
    /// # Safety
    /// As for [`run_task`](Self::run_task), and all ranks are inside the phase.
    #[inline]
    unsafe fn in_place(self, parts: &Segment, task: Task) -> Result<()> {
        let (group, copier, part) = (self.collectives.group(), self.access.copier, |rank| parts.part(rank));
        let (me, size) = (group.rank, group.size());
        match task {
            Task::Fold(Folding { op, goal, len, .. }) => {
                let own_block = || len / size * me..len / size * (me + 1);
                let share = if goal == Goal::All { self.share_of(len, op.element) } else { own_block() };
                // SAFETY: this rank alone touches its share of every part.
                return unsafe { self.fold_between(part, part, op, share, goal == Goal::All) };
            }
            Task::Move(Moving { pattern: Pattern::Broadcast { root }, block, .. }) if root != me => {
                // SAFETY: nobody writes the root's part or touches this rank's.
                unsafe { copier.copy(part(me), part(root), block) }
            }
            Task::Move(Moving { pattern: Pattern::AllGather, block, .. }) => {
                for peer in self.others() {
                    // SAFETY: nobody writes a rank's own block or touches its others.
                    unsafe { copier.copy(part(me).add(peer * block), part(peer).add(peer * block), block) };
                }
            }
            Task::Move(Moving { pattern: Pattern::AllToAll, block, .. }) => {
                let half = block.min((block / 2).next_multiple_of(64));
                for peer in self.others() {
                    let (start, len) = if me < peer { (0, half) } else { (half, block - half) };
                    let at = |rank, index| part(rank).wrapping_add(index * block + start);
                    // SAFETY: each rank of a pair alone touches its half of their two blocks.
                    unsafe { std::ptr::swap_nonoverlapping(at(me, peer), at(peer, me), len) };
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// The other ranks, starting after this one, so that all do not turn to the same rank at once.
    fn others(self) -> impl Iterator<Item = usize> + use<> {
        let group = self.collectives.group();
        (group.rank + 1..group.size()).chain(0..group.rank)
    }

    /// Which of `len` bytes this rank folds for all.
    #[inline]
    pub(crate) fn share_of(self, len: usize, element: usize) -> Range<usize> {
        // Whole cache lines of whole elements, so that no two ranks write the same line.
        let (group, unit) =
            (self.collectives.group(), if element.is_power_of_two() { 64 } else { 64 * element });
        let share = len.div_ceil(group.size()).max(SMALLEST_SHARE).next_multiple_of(unit);
        len.min(group.rank * share)..len.min((group.rank + 1) * share)
    }

    /// Folds a range of every rank's `input` into this rank's `output`, and then, if `to_all`, into the others'. A rank's
    /// two are the same or apart.
    ///
    /// # Safety
    /// The range is whole elements within all of those, and no other rank touches it in any.
    #[inline]
    pub(crate) unsafe fn fold_between(
        self,
        input: impl Fn(usize) -> *mut u8,
        output: impl Fn(usize) -> *mut u8,
        op: Operator,
        range: Range<usize>,
        to_all: bool,
    ) -> Result<()> {
        let (group, strip) = (self.collectives.group(), op.strip());
        let folder = &mut self.collectives.engine("a reduction")?.workspace.folder;
        for at in range.clone().step_by(strip) {
            let (len, result) = (strip.min(range.end - at), output(group.rank).wrapping_add(at));
            // SAFETY: the caller's promise.
            unsafe {
                folder.fold(&op, Form::default(), (result, len), group.size(), |rank| input(rank).add(at));
                let peers = self.others().filter(|_| to_all);
                peers.for_each(|peer| folder.copier.copy(output(peer).add(at), result, len));
            }
        }
        Ok(())
    }
}
