//! Collective phases, in which an array is out of every rank's reach and can be used in place.
//!
//! A phase begins and ends with a meeting of the allocating team that names the array, and each rank
//! holds its one handle to it by `&mut` in between. So from the first meeting to the second no rank
//! has a place in the array, and all earlier accesses happened before. A rank that does not get
//! through both meetings cannot know who is still inside, so its handle refuses all later access.
//!
//! On one node the collectives read peers' parts in place. On several, each rank runs the ordinary
//! collective on its own part.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;

use super::Symmetric;
use super::segment::Segment;
use crate::api::team::Team;
use crate::base::reduce::{Op, Reduce};
use crate::base::statistics::Operation;
use crate::collective::folding::{self, BuiltIn, Goal};
use crate::collective::{Call, Folding, Pattern, Signature, Task};
use crate::{Error, Result};

/// The fewest bytes that are worth giving a rank to work on.
const SMALLEST_SHARE: usize = 256;

impl Team {
    /// Lends this rank's part of `array` to `body` as a slice. Collective over the team that
    /// allocated the array.
    ///
    /// `body` sees every put that any rank made before the call, and every rank sees what `body`
    /// wrote once the call returns. It may use the team, other arrays too. If the call fails or
    /// `body` panics, the array refuses all later access and the team fails.
    ///
    /// ```
    /// # use comm_core::internal::facade as unicomm;
    /// use unicomm::Op;
    ///
    /// unicomm::threads(3, |team| {
    ///     let mut array = team.alloc::<f32>(1000)?;
    ///     team.with_local(&mut array, |mine| mine.fill(1.0))?;
    ///     team.all_reduce_symmetric(&mut array, Op::Sum)?;
    ///     assert_eq!(team.with_local(&mut array, |mine| mine[999])?, 3.0);
    ///     team.finalize()
    /// })?;
    /// # Ok::<(), unicomm::Error>(())
    /// ```
    #[track_caller]
    pub fn with_local<T: Pod, R>(
        &self,
        array: &mut Symmetric<T>,
        body: impl FnOnce(&mut [T]) -> R,
    ) -> Result<R> {
        let _call = self.context.call("with_local", None);
        let (mine, len) = (array.as_mut_ptr(), array.len());
        let signature = self.begin(Call::WithLocal, Operation::WithLocal, array)?;
        self.phase(signature, &mut array.segment, |_| {
            // SAFETY: inside the phase each rank reaches only its own part, which holds `len` elements.
            let mine = unsafe { std::slice::from_raw_parts_mut(mine, len) };
            Ok(self.context.interlude(|| body(mine)))
        })
    }

    /// [`all_reduce`](Self::all_reduce) on a symmetric array, in place and with no staging, and with
    /// the same bits. Collective over the team that allocated the array, as are its siblings.
    #[track_caller]
    pub fn all_reduce_symmetric<T: Reduce>(&self, data: &mut Symmetric<T>, op: Op) -> Result<()> {
        let _call = self.context.call("all_reduce_symmetric", None);
        self.check_op::<T>(Call::AllReduceSymmetric, op)?;
        let signature = self.begin(Call::AllReduceSymmetric, Operation::AllReduce, data)?.op(Some(op));
        let (len, op) = (data.len() * size_of::<T>(), BuiltIn::new::<T>(op, self.group()));
        if self.spans_nodes() {
            let part = data.as_mut_ptr().cast();
            let folding = Folding { op: &op, goal: Goal::All, input: part, output: part, len };
            // SAFETY: the task is on this rank's part.
            return unsafe { self.phase_across(signature, &mut data.segment, &Task::Fold(folding)) };
        }
        let segment = &mut data.segment;
        let touched = segment.close();
        let settles_at = self.all_or_fail(signature.name(), || {
            self.reduce_short_or(signature, (segment, touched), op, len, || {
                // SAFETY: inside the phase this rank alone touches its share of every part.
                unsafe { self.fold_parts(segment, op, self.share_of(len, size_of::<T>()), true) };
                self.meet(signature.closing())
            })
        })?;
        segment.reopen(settles_at);
        Ok(())
    }

    /// Cuts the array into a block for each rank, and replaces block `r` on rank `r` with the result
    /// of `op` over all ranks' block `r`. The other blocks stay as they are.
    #[track_caller]
    pub fn reduce_scatter_symmetric<T: Reduce>(&self, data: &mut Symmetric<T>, op: Op) -> Result<()> {
        let _call = self.context.call("reduce_scatter_symmetric", None);
        let call = Call::ReduceScatterSymmetric;
        self.check_op::<T>(call, op)?;
        let block = self.block_of(call, data)?;
        let signature = self.begin(call, Operation::ReduceScatter, data)?.op(Some(op));
        let (op, mine) =
            (BuiltIn::new::<T>(op, self.group()), self.rank() * block..(self.rank() + 1) * block);
        if self.spans_nodes() {
            let (part, len) = (data.as_mut_ptr().cast::<u8>(), block * self.size());
            let folding = Folding {
                op: &op,
                goal: Goal::Scatter,
                input: part,
                output: part.wrapping_add(mine.start),
                len,
            };
            // SAFETY: the task is on this rank's part.
            return unsafe { self.phase_across(signature, &mut data.segment, &Task::Fold(folding)) };
        }
        // SAFETY: inside the phase this rank alone touches its block of every part.
        self.phase_in_place(signature, &mut data.segment, |parts| unsafe {
            self.fold_parts(parts, op, mine, false)
        })
    }

    /// Copies the root's part of the array to every other rank's.
    #[track_caller]
    pub fn broadcast_symmetric<T: Pod>(&self, data: &mut Symmetric<T>, root: usize) -> Result<()> {
        let _call = self.context.call("broadcast_symmetric", Some(root));
        self.check_root(Call::BroadcastSymmetric, root)?;
        let signature = self.begin(Call::BroadcastSymmetric, Operation::Broadcast, data)?.root(root);
        let (me, len) = (self.rank(), data.len() * size_of::<T>());
        if self.spans_nodes() {
            let (pattern, part) = (Pattern::Broadcast { root }, data.as_mut_ptr().cast());
            let task = Task::Move { pattern, block: len, outgoing: part, incoming: part };
            // SAFETY: the task is on this rank's part.
            return unsafe { self.phase_across(signature, &mut data.segment, &task) };
        }
        self.phase_in_place(signature, &mut data.segment, |parts| {
            if me != root {
                // SAFETY: inside the phase nobody writes the root's part or touches this rank's.
                unsafe { self.context.copier.copy(parts.part(me), parts.part(root), len) };
            }
        })
    }

    /// Cuts the array into a block for each rank, and copies block `r` from rank `r` to all others.
    #[track_caller]
    pub fn all_gather_symmetric<T: Pod>(&self, data: &mut Symmetric<T>) -> Result<()> {
        let _call = self.context.call("all_gather_symmetric", None);
        let block = self.block_of(Call::AllGatherSymmetric, data)?;
        let signature = self.begin(Call::AllGatherSymmetric, Operation::AllGather, data)?;
        if self.spans_nodes() {
            let incoming = data.as_mut_ptr().cast::<u8>();
            let outgoing = incoming.wrapping_add(self.rank() * block);
            let task = Task::Move { pattern: Pattern::AllGather, block, outgoing, incoming };
            // SAFETY: the task is on this rank's part, and its own block may be where it belongs already.
            return unsafe { self.phase_across(signature, &mut data.segment, &task) };
        }
        self.phase_in_place(signature, &mut data.segment, |parts| {
            for source in self.others() {
                let at = |rank| parts.part(rank).wrapping_add(source * block);
                // SAFETY: inside the phase nobody writes a rank's own block or touches its others.
                unsafe { self.context.copier.copy(at(self.rank()), at(source), block) };
            }
        })
    }

    /// Cuts the array into a block for each rank, and swaps block `j` of rank `i` with block `i` of rank `j`.
    #[track_caller]
    pub fn all_to_all_symmetric<T: Pod>(&self, data: &mut Symmetric<T>) -> Result<()> {
        let _call = self.context.call("all_to_all_symmetric", None);
        let (me, block) = (self.rank(), self.block_of(Call::AllToAllSymmetric, data)?);
        let signature = self.begin(Call::AllToAllSymmetric, Operation::AllToAll, data)?;
        if self.spans_nodes() {
            return self.all_to_all_across(signature, &mut data.segment, block);
        }
        let half = block.min((block / 2).next_multiple_of(64));
        self.phase_in_place(signature, &mut data.segment, |parts| {
            for peer in self.others() {
                let (start, len) = if me < peer { (0, half) } else { (half, block - half) };
                // SAFETY: inside the phase each rank of a pair alone touches its half of their two blocks.
                unsafe {
                    std::ptr::swap_nonoverlapping(
                        parts.part(me).add(peer * block + start),
                        parts.part(peer).add(me * block + start),
                        len,
                    );
                }
            }
        })
    }

    /// Between nodes no block can be swapped in place, so the part is copied first.
    fn all_to_all_across(&self, signature: Signature, segment: &mut Segment, block: usize) -> Result<()> {
        let (incoming, len) = (segment.part(self.group().local_rank), block * self.size());
        let copy = bytemuck::allocation::try_zeroed_vec::<u8>(len).map_err(|()| Error::OutOfMemory {
            detail: format!("no memory for a copy of the array's {len} bytes"),
        });
        let mut copy = self.agree(signature, copy)?;
        // SAFETY: inside the phase this rank alone touches its part, and both have a block for each rank.
        self.phase(signature, segment, |_| unsafe {
            self.context.copier.copy(copy.as_mut_ptr(), incoming, len);
            self.run_across(
                signature,
                &Task::Move { pattern: Pattern::AllToAll, block, outgoing: copy.as_ptr(), incoming },
            )
        })
    }

    /// The other ranks, starting after this one, so that all do not turn to the same rank at once.
    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        (self.rank() + 1..self.size()).chain(0..self.rank())
    }

    /// The bytes in each rank's block.
    fn block_of<T: Pod>(&self, call: Call, array: &Symmetric<T>) -> Result<usize> {
        let (len, size) = (array.len(), self.size());
        if !len.is_multiple_of(size) {
            return Err(self.refuse(
                call,
                format!("the array has {len} elements, which {size} ranks cannot share equally"),
            ));
        }
        Ok(len / size * size_of::<T>())
    }

    #[inline]
    fn begin<T: Pod>(&self, call: Call, operation: Operation, array: &Symmetric<T>) -> Result<Signature> {
        array.segment.check_usable()?;
        if !Arc::ptr_eq(&array.segment.group, &self.context.group) {
            return Err(self.refuse(call, "another team allocated the array; call this on that team".into()));
        }
        self.context.enter(operation, array.len() * size_of::<T>())?;
        Ok(Signature::new(call).len(array.segment.number))
    }

    #[inline]
    fn phase<R>(
        &self,
        signature: Signature,
        segment: &mut Segment,
        work: impl FnOnce(&Segment) -> Result<R>,
    ) -> Result<R> {
        segment.close();
        let result = self.all_or_fail(signature.name(), || {
            if self.spans_nodes() {
                // Whichever context made them, this rank's writes land before it says that it is here.
                let remote = (0..self.size()).filter(|&rank| self.group().is_remote(rank));
                self.context.flush_ranks(signature.name(), remote.map(|rank| (self.group(), rank)))?;
            }
            self.meet(signature)?;
            let result = work(segment)?;
            self.meet(signature.closing()).map(|()| result)
        })?;
        segment.reopen(0);
        Ok(result)
    }

    #[inline]
    fn phase_in_place(
        &self,
        signature: Signature,
        segment: &mut Segment,
        work: impl FnOnce(&Segment),
    ) -> Result<()> {
        self.phase(signature, segment, |parts| {
            work(parts);
            Ok(())
        })
    }

    /// # Safety
    /// The task's buffers lie in this rank's part of the segment.
    #[cold]
    unsafe fn phase_across(
        &self,
        signature: Signature,
        segment: &mut Segment,
        task: &Task<'_>,
    ) -> Result<()> {
        // SAFETY: inside the phase this rank alone touches its part.
        self.phase(signature, segment, |_| unsafe { self.run_across(signature, task) })
    }

    /// Folds a range of bytes of all parts into this rank's, and then, if `to_all`, into the others.
    ///
    /// # Safety
    /// The range is whole elements within the array, and no other rank touches it in any part.
    unsafe fn fold_parts(&self, parts: &Segment, op: BuiltIn, range: Range<usize>, to_all: bool) {
        // SAFETY: the caller's promise.
        unsafe { self.fold_between(|rank| parts.part(rank), |rank| parts.part(rank), op, range, to_all) }
    }

    /// Which of `len` bytes this rank folds for all.
    #[inline]
    pub(super) fn share_of(&self, len: usize, element: usize) -> Range<usize> {
        // Whole cache lines of whole elements, so that no two ranks write the same line.
        let unit = if element.is_power_of_two() { 64 } else { 64 * element };
        let share = len.div_ceil(self.size()).max(SMALLEST_SHARE).next_multiple_of(unit);
        len.min(self.rank() * share)..len.min((self.rank() + 1) * share)
    }

    /// [`fold_parts`](Self::fold_parts), from each rank's `input` to its `output`, which is the same or apart.
    ///
    /// # Safety
    /// The range is whole elements within all of those, and no other rank touches it in any.
    #[inline]
    pub(super) unsafe fn fold_between(
        &self,
        input: impl Fn(usize) -> *mut u8,
        output: impl Fn(usize) -> *mut u8,
        op: BuiltIn,
        range: Range<usize>,
        to_all: bool,
    ) {
        let (copier, strip) = (&self.context.copier, folding::strip(&op));
        let mut heap = self.heap.borrow_mut();
        for at in range.clone().step_by(strip) {
            let (len, result) = (strip.min(range.end - at), output(self.rank()).wrapping_add(at));
            let operand = |rank| input(rank).wrapping_add(at).cast_const();
            // SAFETY: the caller's promise.
            unsafe {
                folding::fold(&op, (copier, &mut heap.scratch), result, len, self.size(), operand);
                for peer in self.others().filter(|_| to_all) {
                    copier.copy(output(peer).add(at), result, len);
                }
            }
        }
    }
}
