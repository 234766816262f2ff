//! Collective phases, in which an array is out of every rank's reach and can be used in place.
//!
//! A phase begins and ends with a barrier of the allocating team that names the array, and each rank
//! holds its one handle to it by `&mut` in between. So from the first barrier to the second no rank
//! has a place in the array, and all earlier accesses happened before. A rank that does not get
//! through both cannot know who is still inside, so its handle refuses all later access.
//!
//! On one node the collectives read peers' parts in place. On several, each rank runs the ordinary
//! collective on its own part.

use std::ops::Range;

use super::Access;
use super::segment::Segment;
use crate::base::reduce::{Form, Operator};
use crate::collective::{Collectives, Folding, Goal, Moving, Pattern, Signature, Task};
use crate::{Error, Result};

/// The fewest bytes that are worth giving a rank to work on.
const SMALLEST_SHARE: usize = 256;

/// Each collective here is unsafe: the team allocated the segment, which has the bytes or the block for each rank that
/// the call names, in whole elements of its operator.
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
        let (collectives, group) = (self.collectives, self.collectives.group());
        segment.close();
        let result = collectives.all_or_fail(signature.name(), || {
            if group.span.is_some() {
                // Whichever context made them, this rank's writes land before it says that it is here.
                let remote = (0..group.size()).filter(|&rank| group.is_remote(rank));
                self.access.flush_ranks(signature.name(), remote.map(|rank| (group, rank)))?;
            }
            collectives.meet(signature)?;
            let result = work(segment)?;
            collectives.meet(signature.closing()).map(|()| result)
        })?;
        segment.reopen(0);
        Ok(result)
    }

    /// Runs `in_place` on the parts of a team on one node, and otherwise the task for this rank's part.
    ///
    /// # Safety
    /// The task's buffers lie in that part.
    #[inline]
    unsafe fn either(
        self,
        signature: Signature,
        segment: &mut Segment,
        task: impl FnOnce(*mut u8) -> Task,
        in_place: impl FnOnce(&Segment) -> Result<()>,
    ) -> Result<()> {
        let group = self.collectives.group();
        self.run(signature, segment, |parts| match group.span {
            // SAFETY: inside the phase this rank alone touches its part.
            Some(_) => unsafe {
                self.collectives.run_anywhere(signature, task(parts.part(group.local_rank)))
            },
            None => in_place(parts),
        })
    }

    #[inline]
    pub(crate) unsafe fn all_reduce(
        self,
        signature: Signature,
        segment: &mut Segment,
        op: Operator,
        len: usize,
    ) -> Result<()> {
        let (collectives, share) = (self.collectives, || self.share_of(len, op.element));
        // SAFETY: inside the phase this rank alone touches its share of every part.
        let fold = |parts: &Segment| unsafe {
            self.fold_between(|rank| parts.part(rank), |rank| parts.part(rank), op, share(), true)
        };
        if collectives.group().span.is_some() {
            // SAFETY: the caller's promise.
            return unsafe {
                self.either(
                    signature,
                    segment,
                    |part| Task::Fold(Folding::new(op, Goal::All, part, part, len)),
                    fold,
                )
            };
        }
        let touched = segment.close();
        let phase = || fold(segment).and_then(|()| collectives.meet(signature.closing()));
        let settles_at = collectives.all_or_fail(signature.name(), || {
            self.reduce_short_or(signature, (segment, touched), op, len, phase)
        })?;
        segment.reopen(settles_at);
        Ok(())
    }

    pub(crate) unsafe fn reduce_scatter(
        self,
        signature: Signature,
        segment: &mut Segment,
        op: Operator,
        block: usize,
    ) -> Result<()> {
        let (start, len) = (self.collectives.group().rank * block, self.collectives.group().size() * block);
        // SAFETY: the caller's promise, and inside the phase this rank alone touches its block of every part.
        unsafe {
            let task =
                |part: *mut u8| Task::Fold(Folding::new(op, Goal::Scatter, part, part.add(start), len));
            self.either(signature, segment, task, |parts| {
                self.fold_between(
                    |rank| parts.part(rank),
                    |rank| parts.part(rank),
                    op,
                    start..start + block,
                    false,
                )
            })
        }
    }

    pub(crate) unsafe fn broadcast(
        self,
        signature: Signature,
        segment: &mut Segment,
        root: usize,
        len: usize,
    ) -> Result<()> {
        let (me, task) = (self.collectives.group().rank, |part: *mut u8| {
            Task::Move(Moving::new(Pattern::Broadcast { root }, len, part, part))
        });
        // SAFETY: the caller's promise, and inside the phase nobody writes the root's part or touches this rank's.
        unsafe {
            self.either(signature, segment, task, |parts| {
                (me != root).then(|| self.access.copier.copy(parts.part(me), parts.part(root), len));
                Ok(())
            })
        }
    }

    pub(crate) unsafe fn all_gather(
        self,
        signature: Signature,
        segment: &mut Segment,
        block: usize,
    ) -> Result<()> {
        let me = self.collectives.group().rank;
        // SAFETY: the caller's promise, and inside the phase nobody writes a rank's own block or touches its others.
        unsafe {
            let task = |part: *mut u8| {
                Task::Move(Moving::new(Pattern::AllGather, block, part.add(me * block), part))
            };
            self.either(signature, segment, task, |parts| {
                let at = |rank, source| parts.part(rank).add(source * block);
                self.others()
                    .for_each(|source| self.access.copier.copy(at(me, source), at(source, source), block));
                Ok(())
            })
        }
    }

    pub(crate) unsafe fn all_to_all(
        self,
        signature: Signature,
        segment: &mut Segment,
        block: usize,
    ) -> Result<()> {
        let (group, half, mut copy) =
            (self.collectives.group(), block.min((block / 2).next_multiple_of(64)), Vec::new());
        let (me, len) = (group.rank, block * group.size());
        // Between nodes no block can be swapped in place, so the part is copied first.
        if group.span.is_some() {
            let refused =
                |()| Error::out_of_memory(format!("no memory for a copy of the array's {len} bytes"));
            copy = self
                .collectives
                .agree(signature, bytemuck::allocation::try_zeroed_vec::<u8>(len).map_err(refused))?;
        }
        // SAFETY: the caller's promise, and inside the phase each rank of a pair alone touches its half of their two blocks.
        unsafe {
            let task = |part: *mut u8| {
                self.access.copier.copy(copy.as_mut_ptr(), part, len);
                Task::Move(Moving::new(Pattern::AllToAll, block, copy.as_ptr(), part))
            };
            self.either(signature, segment, task, |parts| {
                for peer in self.others() {
                    let (start, len) = if me < peer { (0, half) } else { (half, block - half) };
                    std::ptr::swap_nonoverlapping(
                        parts.part(me).add(peer * block + start),
                        parts.part(peer).add(me * block + start),
                        len,
                    );
                }
                Ok(())
            })
        }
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
        let (group, strip, folder) = (
            self.collectives.group(),
            op.strip(),
            &mut self.collectives.engine("a reduction")?.workspace.folder,
        );
        for at in range.clone().step_by(strip) {
            let (len, result) = (strip.min(range.end - at), output(group.rank).wrapping_add(at));
            // SAFETY: the caller's promise.
            unsafe {
                folder.fold(&op, Form::default(), (result, len), group.size(), |rank| input(rank).add(at));
                self.others()
                    .filter(|_| to_all)
                    .for_each(|peer| folder.copier.copy(output(peer).add(at), result, len));
            }
        }
        Ok(())
    }
}
