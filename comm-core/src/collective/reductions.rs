//! The blocking collectives that combine data.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::folding::{self, Combine, Goal};
use super::moves::{payload_of, unpack};
use super::plan::Operands;
use super::rounds::{INLINE, Payload, Round};
use super::{Call, Signature};
use crate::base::reduce::{Op, Reduce};

use crate::api::team::Team;
use crate::{Error, Result};

/// The user's function as an operator on runs of elements.
struct Function<T, F>(F, PhantomData<T>);

impl<T: Pod, F: Fn(T, T) -> T> Combine for Function<T, F> {
    fn element(&self) -> usize {
        size_of::<T>().max(1)
    }

    fn commutes(&self) -> bool {
        false
    }

    unsafe fn combine(&self, out: *mut u8, left: *const u8, right: *const u8, len: usize) {
        let (out, left, right) = (out.cast::<T>(), left.cast::<T>(), right.cast::<T>());
        for index in 0..len / self.element() {
            // SAFETY: the caller's promise, and any bytes are a `T`.
            unsafe {
                out.add(index).write_unaligned(self.0(
                    left.add(index).read_unaligned(),
                    right.add(index).read_unaligned(),
                ))
            };
        }
    }
}

/// Folds the first `len` elements of every rank's sync slot into `out`; rank `me` has posted `mine`.
///
/// # Safety
/// `len` elements fit in a payload, and `out` is valid for them.
#[inline(always)]
unsafe fn fold_notes<T: Reduce>(
    round: &Round<'_>,
    (me, ranks): (usize, usize),
    mine: &Payload,
    op: Op,
    out: *mut T,
    len: usize,
) {
    let data = |rank| if rank == me { mine.as_ptr().cast() } else { round.data(rank) };
    for index in 0..len {
        // SAFETY: the caller's promise, and any bytes are a `T`.
        let element = |rank| unsafe { data(rank).cast::<T>().add(index).read_unaligned() };
        let folded = (1..ranks).fold(element(0), |folded, rank| T::combine(op, folded, element(rank)));
        // SAFETY: the caller's promise.
        unsafe { out.add(index).write_unaligned(folded) };
    }
}

impl Team {
    /// Replaces each element of `data`, on every rank, with the result of `op` over all ranks.
    ///
    /// All ranks get the same bits, in every run and at every length. In this version a reduction on one node
    /// folds from left to right in rank order, `(r0 + r1) + r2` and so on. On several, it folds along
    /// a tree that depends only on which ranks share a node.
    ///
    /// ```
    /// # use comm_core::internal::facade as unicomm;
    /// use unicomm::Op;
    ///
    /// unicomm::threads(4, |team| {
    ///     let mut data = [1.0, team.rank() as f64];
    ///     team.all_reduce(&mut data, Op::Sum)?;
    ///     assert_eq!(data, [4.0, 6.0]);
    ///     team.finalize()
    /// })?;
    /// # Ok::<(), unicomm::Error>(())
    /// ```
    #[inline]
    #[track_caller]
    pub fn all_reduce<T: Reduce>(&self, data: &mut [T], op: Op) -> Result<()> {
        if size_of_val(data) > INLINE || !T::supports(op) || self.spans_nodes() || self.group().gate() != 0 {
            return self.all_reduce_long(data, op);
        }
        self.context.note_caller();
        let (ranks, mine, len) = ((self.rank(), self.size()), payload_of(data), data.len());
        let fold_for_all = |round: &Round<'_>| {
            let mut folded: Payload = [0; _];
            // SAFETY: the data fits in a payload.
            unsafe { fold_notes::<T>(round, ranks, &mine, op, folded.as_mut_ptr().cast(), len) };
            Some(folded)
        };
        let signature = Signature::of::<T>(Call::AllReduce, len).op(Some(op));
        self.exchange(signature, mine, fold_for_all, |round| match &round.folded {
            Some(folded) => unpack(folded, data),
            // SAFETY: the data fits in a payload.
            None => unsafe { fold_notes(round, ranks, &mine, op, data.as_mut_ptr(), len) },
        })
    }

    #[track_caller]
    fn all_reduce_long<T: Reduce>(&self, data: &mut [T], op: Op) -> Result<()> {
        let _call = self.context.call("all_reduce", None);
        self.plan_fold(Goal::All, data, op)?.run(self)
    }

    /// Like [`all_reduce`](Self::all_reduce), but only the root's `data` changes.
    #[track_caller]
    pub fn reduce<T: Reduce>(&self, data: &mut [T], op: Op, root: usize) -> Result<()> {
        let _call = self.context.call("reduce", Some(root));
        self.plan_fold(Goal::Root(root), data, op)?.run(self)
    }

    /// Reduces `all` over the ranks, and gives block `r` of the result to rank `r`'s `mine`.
    #[track_caller]
    pub fn reduce_scatter<T: Reduce>(&self, all: &[T], mine: &mut [T], op: Op) -> Result<()> {
        let _call = self.context.call("reduce_scatter", None);
        self.plan_reduce_scatter(all, mine, op)?.run(self)
    }

    /// Replaces `data` on rank `r` with the result of `op` over ranks 0 to `r`.
    #[track_caller]
    pub fn scan<T: Reduce>(&self, data: &mut [T], op: Op) -> Result<()> {
        let _call = self.context.call("scan", None);
        self.plan_fold(Goal::Scan, data, op)?.run(self)
    }

    /// Replaces `data` on rank `r` with the result of `op` over the ranks before `r`. Rank 0 gets the
    /// operator's identity: 0 for a sum, 1 for a product, the largest value for a minimum, and so on.
    ///
    /// ```
    /// # use comm_core::internal::facade as unicomm;
    /// use unicomm::Op;
    ///
    /// unicomm::threads(3, |team| {
    ///     let mut offset = [[5, 3, 4][team.rank()]]; // each rank's count
    ///     team.exclusive_scan(&mut offset, Op::Sum)?;
    ///     assert_eq!(offset, [[0, 5, 8][team.rank()]]);
    ///     team.finalize()
    /// })?;
    /// # Ok::<(), unicomm::Error>(())
    /// ```
    #[track_caller]
    pub fn exclusive_scan<T: Reduce>(&self, data: &mut [T], op: Op) -> Result<()> {
        let _call = self.context.call("exclusive_scan", None);
        self.plan_exclusive_scan(data, op)?.run(self)
    }

    /// [`all_reduce`](Self::all_reduce) with a function of your own, the same on all ranks.
    ///
    /// `combine` should be associative, but need not commute: its first argument comes from lower
    /// ranks than its second. Any rank may run it for any element. If it panics, the team fails.
    ///
    /// ```
    /// # use comm_core::internal::facade as unicomm;
    /// unicomm::threads(3, |team| {
    ///     let mut range = [[team.rank(); 2]];
    ///     team.all_reduce_with(&mut range, |a, b| [a[0].min(b[0]), a[1].max(b[1])])?;
    ///     assert_eq!(range, [[0, 2]]);
    ///     team.finalize()
    /// })?;
    /// # Ok::<(), unicomm::Error>(())
    /// ```
    #[track_caller]
    pub fn all_reduce_with<T: Pod>(&self, data: &mut [T], combine: impl Fn(T, T) -> T) -> Result<()> {
        let _call = self.context.call("all_reduce_with", None);
        self.fold_with(self.operands(Goal::All, data, None)?, combine)
    }

    /// [`reduce`](Self::reduce) with a function, as in [`all_reduce_with`](Self::all_reduce_with).
    #[track_caller]
    pub fn reduce_with<T: Pod>(
        &self,
        data: &mut [T],
        combine: impl Fn(T, T) -> T,
        root: usize,
    ) -> Result<()> {
        let _call = self.context.call("reduce_with", Some(root));
        self.fold_with(self.operands(Goal::Root(root), data, None)?, combine)
    }

    /// [`reduce_scatter`](Self::reduce_scatter) with a function, as in [`all_reduce_with`](Self::all_reduce_with).
    #[track_caller]
    pub fn reduce_scatter_with<T: Pod>(
        &self,
        all: &[T],
        mine: &mut [T],
        combine: impl Fn(T, T) -> T,
    ) -> Result<()> {
        let _call = self.context.call("reduce_scatter_with", None);
        self.fold_with(self.scattered_operands(all, mine, None)?, combine)
    }

    /// [`scan`](Self::scan) with a function, as in [`all_reduce_with`](Self::all_reduce_with).
    #[track_caller]
    pub fn scan_with<T: Pod>(&self, data: &mut [T], combine: impl Fn(T, T) -> T) -> Result<()> {
        let _call = self.context.call("scan_with", None);
        self.fold_with(self.operands(Goal::Scan, data, None)?, combine)
    }

    /// [`exclusive_scan`](Self::exclusive_scan) with a function, as in
    /// [`all_reduce_with`](Self::all_reduce_with). Rank 0 gets `first`, which goes into no other result.
    #[track_caller]
    pub fn exclusive_scan_with<T: Pod>(
        &self,
        data: &mut [T],
        first: T,
        combine: impl Fn(T, T) -> T,
    ) -> Result<()> {
        let _call = self.context.call("exclusive_scan_with", None);
        self.fold_with(self.operands(Goal::ExclusiveScan, data, None)?, combine)?;
        if self.rank() == 0 {
            data.fill(first);
        }
        Ok(())
    }

    fn fold_with<T: Pod>(&self, operands: Operands<'_>, combine: impl Fn(T, T) -> T) -> Result<()> {
        let function = Function(combine, PhantomData);
        if self.spans_nodes() || size_of::<T>() <= folding::longest_element(self.group()) {
            operands.plan(self.group(), function).run(self)
        } else {
            self.fold_bulky(&operands, &function)
        }
    }

    /// Folds elements that are too large for a round, by gathering one at a time.
    #[cold]
    fn fold_bulky(&self, operands: &Operands<'_>, op: &impl Combine) -> Result<()> {
        let (me, size, element) = (self.rank(), self.size(), op.element());
        let gathered = bytemuck::allocation::try_zeroed_vec::<u8>(size.saturating_mul(element));
        let gathered = gathered.map_err(|()| Error::OutOfMemory {
            detail: format!("no memory for {size} elements of {element} bytes"),
        });
        let mut gathered = self.agree(operands.signature, gathered)?;
        let block = operands.len / size;
        let wanted =
            if operands.goal == Goal::Scatter { me * block..(me + 1) * block } else { 0..operands.len };
        let (ranks, mut scratch) = (operands.goal.ranks_for(me, size), Vec::new());
        self.all_or_fail(operands.signature.name(), || {
            for at in (0..operands.len).step_by(element) {
                // SAFETY: the input has `len` bytes, and this slice is gone before the output is written.
                let mine = unsafe { std::slice::from_raw_parts(operands.input.add(at), element) };
                self.gather_bytes(operands.signature, mine, &mut gathered)?;
                if ranks > 0 && wanted.contains(&at) {
                    let (tools, operand) =
                        ((&self.context.copier, &mut scratch), |rank| gathered[rank * element..].as_ptr());
                    // SAFETY: the output has the wanted bytes, and `gathered` an element for each rank.
                    unsafe {
                        folding::fold(
                            op,
                            tools,
                            operands.output.add(at - wanted.start),
                            element,
                            ranks,
                            operand,
                        )
                    };
                }
            }
            Ok(())
        })
    }
}
