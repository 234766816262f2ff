//! The collectives that combine data.

use bytemuck::Pod;

use super::plan::Buffers;
use crate::api::requests::Output;
use crate::base::copy;
use crate::base::reduce::{Arithmetic, Op, Operand};
use crate::collective::{Call, Goal, Signature};
use crate::shm::rounds::{INLINE, Round};
use crate::shm::tree::MOST_WITHOUT_TREE;
use crate::{Pending, Request, Result, Scope, Team};

collectives! {
    all_reduce<T: Operand>(data, op: Op) via all_reduce_long, start_all_reduce => plan_fold(Goal::All, op);

    /// Like [`all_reduce`](Self::all_reduce), but only the root's `data` changes.
    reduce<T: Operand>(data, op: Op, root: usize), start_reduce => plan_fold(Goal::Root(root), op);

    /// Reduces `all` over the ranks, and gives block `r` of the result to rank `r`'s `mine`.
    reduce_scatter<T: Operand>([all: A] mine, op: Op), start_reduce_scatter => plan_fold(Goal::Scatter, op);

    /// [`reduce_scatter`](Self::reduce_scatter) with `counts[r]` elements for rank `r`, packed one after another.
    /// All ranks pass the same counts. The bits are those of [`all_reduce`](Self::all_reduce).
    ///
    /// ```
    /// # use comm_core::internal::facade as unicomm;
    /// unicomm::threads(2, |team| {
    ///     let (counts, me) = ([1, 2], team.rank());
    ///     let mut mine = vec![0.0; counts[me]];
    ///     team.reduce_scatter_varying(&[me as f32, 2.0, 3.0], &counts, &mut mine, unicomm::Op::Avg)?;
    ///     assert_eq!(mine, [&[0.5][..], &[2.0, 3.0]][me]);
    ///     team.finalize()
    /// })?;
    /// # Ok::<(), unicomm::Error>(())
    /// ```
    reduce_scatter_varying<T: Operand>([all: A, counts] mine, op: Op),
        start_reduce_scatter_varying => plan_fold_varying(Goal::Scatter, counts, op);

    /// Replaces `data` on rank `r` with the result of `op` over ranks 0 to `r`.
    scan<T: Operand>(data, op: Op), start_scan => plan_fold(Goal::Scan, op);

    /// Replaces `data` on rank `r` with the result of `op` over the ranks before `r`. Rank 0 gets the
    /// operator's identity: 0 for a sum or an average, 1 for a product, the largest value for a minimum, and so on.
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
    exclusive_scan<T: Operand>(data, op: Op), start_exclusive_scan => plan_fold(Goal::ExclusiveScan, op);

    /// [`all_reduce`](Self::all_reduce) into a separate output of the same length. Ranks may mix the two calls.
    ///
    /// ```
    /// # use comm_core::internal::facade as unicomm;
    /// unicomm::threads(3, |team| {
    ///     let (position, mut centre) = ([[team.rank() as f64, 0.0, 6.0]], [[0.0; 3]]);
    ///     team.all_reduce_into(&position, &mut centre, unicomm::Op::Avg)?;
    ///     assert_eq!(centre, [[1.0, 0.0, 6.0]]);
    ///     team.finalize()
    /// })?;
    /// # Ok::<(), unicomm::Error>(())
    /// ```
    all_reduce_into<T: Operand>([input: A] output, op: Op), start_all_reduce_into => plan_fold(Goal::All, op);

    /// [`reduce`](Self::reduce) into a separate output. Other ranks' `output` is not used and may be empty.
    reduce_into<T: Operand>([input: A] output, op: Op, root: usize),
        start_reduce_into => plan_fold(Goal::Root(root), op);

    /// [`scan`](Self::scan) into a separate output of the same length.
    scan_into<T: Operand>([input: A] output, op: Op), start_scan_into => plan_fold(Goal::Scan, op);

    /// [`exclusive_scan`](Self::exclusive_scan) into a separate output of the same length.
    exclusive_scan_into<T: Operand>([input: A] output, op: Op),
        start_exclusive_scan_into => plan_fold(Goal::ExclusiveScan, op);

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
    all_reduce_with<T: Pod>(data; combine), start_all_reduce_with => plan_with(Goal::All, combine, None);

    /// [`reduce`](Self::reduce) with a function, as in [`all_reduce_with`](Self::all_reduce_with).
    reduce_with<T: Pod>(data; combine, root), start_reduce_with => plan_with(Goal::Root(root), combine, None);

    /// [`reduce_scatter`](Self::reduce_scatter) with a function, as in [`all_reduce_with`](Self::all_reduce_with).
    reduce_scatter_with<T: Pod>([all: A] mine; combine),
        start_reduce_scatter_with => plan_with(Goal::Scatter, combine, None);

    /// [`scan`](Self::scan) with a function, as in [`all_reduce_with`](Self::all_reduce_with).
    scan_with<T: Pod>(data; combine), start_scan_with => plan_with(Goal::Scan, combine, None);

    /// [`exclusive_scan`](Self::exclusive_scan) with a function, as in
    /// [`all_reduce_with`](Self::all_reduce_with). Rank 0 gets `first`, which goes into no other result.
    exclusive_scan_with<T: Pod>(data, first: T; combine),
        start_exclusive_scan_with => plan_with(Goal::ExclusiveScan, combine, Some(first));
}

impl Team {
    /// Replaces each element of `data`, on every rank, with the result of `op` over all ranks.
    ///
    /// All ranks get the same bits, in every run and at every length, however they are bound to cores. In this version
    /// the ranks of a node are folded in pairs, `(r0 + r1) + (r2 + r3)` and so on, and then the nodes' results likewise.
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
    pub fn all_reduce<T: Operand>(&self, data: &mut [T], op: Op) -> Result<()> {
        let (group, is_short) = (self.group(), size_of_val(data) <= INLINE && T::ReducedAs::supports(op));
        // A single step needs no partial results, which only 16-bit floats and averages have.
        let most = if size_of::<T::ReducedAs>() == 2 || op == Op::Avg { 2 } else { MOST_WITHOUT_TREE };
        if !is_short || group.size() > most || self.spans_nodes() || group.gate() != 0 {
            return self.all_reduce_long(data, op);
        }
        self.caller().note_caller();
        let signature =
            Signature::reducing::<T>(Call::AllReduce, data.len(), op).shape(self.caller().shape.get());
        let (len, data) = (size_of_val(data), data.as_mut_ptr().cast::<T::ReducedAs>());
        // SAFETY: the data fits a payload.
        let write = |room| unsafe { copy::short(room, data.cast(), len) };
        self.collectives().exchange(signature, write, |round, _| {
            // SAFETY: it consists of those, and gets only what `op` makes of other ranks' values of the same type.
            let data = unsafe { std::slice::from_raw_parts_mut(data, len / size_of::<T::ReducedAs>()) };
            fold_payloads(round, (group.rank, group.size()), op, data)
        })
    }
}

/// Folds every rank's payload into `data`, which rank `me` has posted, in the order of all folds.
#[inline(always)]
fn fold_payloads<T: Arithmetic>(round: &Round<'_>, (me, size): (usize, usize), op: Op, data: &mut [T]) {
    for (index, own) in data.iter_mut().enumerate() {
        let element = |rank| {
            if rank == me {
                *own
            } else {
                // SAFETY: every payload has as many elements as `data`, and any bytes are a `T`.
                unsafe { round.data(rank).cast::<T>().add(index).read_unaligned() }
            }
        };
        *own =
            if size == 2 { T::combine(op, element(0), element(1)) } else { fold_in_pairs(op, size, element) };
    }
}

#[inline(never)]
fn fold_in_pairs<T: Arithmetic>(op: Op, size: usize, element: impl Fn(usize) -> T) -> T {
    let mut values = [T::zeroed(); MOST_WITHOUT_TREE];
    (0..size).for_each(|rank| values[rank] = element(rank));
    for step in (0..size.next_power_of_two().ilog2()).map(|level| 1 << level) {
        for left in (0..size - step).step_by(2 * step) {
            values[left] = T::combine(op, values[left], values[left + step]);
        }
    }
    values[0]
}
