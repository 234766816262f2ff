//! The blocking collectives that combine data.

use bytemuck::Pod;

use super::moves::payload_of;
use super::plan::{Operands, kernel_of};
use super::team::Team;
use crate::Result;
use crate::base::reduce::{Arithmetic, Op, Operand};
use crate::collective::{Call, Goal, Signature};
use crate::shm::rounds::{INLINE, Round};
use crate::shm::tree::MOST_WITHOUT_TREE;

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
        let lanes = size_of_val(data) / size_of::<T::ReducedAs>();
        // SAFETY: it consists of those, and gets only what `op` makes of other ranks' values of the same type.
        let data = unsafe { std::slice::from_raw_parts_mut(data.as_mut_ptr().cast::<T::ReducedAs>(), lanes) };
        self.collectives().exchange(signature, payload_of(data), |round, _| {
            fold_payloads(round, (group.rank, group.size()), op, data)
        })
    }

    #[track_caller]
    fn all_reduce_long<T: Operand>(&self, data: &mut [T], op: Op) -> Result<()> {
        let _call = self.caller().call("all_reduce", None);
        self.plan_fold(Goal::All, Operands::in_place(data), op)?.run(self)
    }

    /// Like [`all_reduce`](Self::all_reduce), but only the root's `data` changes.
    #[track_caller]
    pub fn reduce<T: Operand>(&self, data: &mut [T], op: Op, root: usize) -> Result<()> {
        let _call = self.caller().call("reduce", Some(root));
        self.plan_fold(Goal::Root(root), Operands::in_place(data), op)?.run(self)
    }

    /// Reduces `all` over the ranks, and gives block `r` of the result to rank `r`'s `mine`.
    #[track_caller]
    pub fn reduce_scatter<T: Operand>(&self, all: &[T], mine: &mut [T], op: Op) -> Result<()> {
        let _call = self.caller().call("reduce_scatter", None);
        self.plan_fold(Goal::Scatter, Operands::apart(all, mine), op)?.run(self)
    }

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
    #[track_caller]
    pub fn reduce_scatter_varying<T: Operand>(
        &self,
        all: &[T],
        counts: &[usize],
        mine: &mut [T],
        op: Op,
    ) -> Result<()> {
        let _call = self.caller().call("reduce_scatter_varying", None);
        self.plan_reduce_scatter_varying(all, counts, mine, op)?.run(self)
    }

    /// Replaces `data` on rank `r` with the result of `op` over ranks 0 to `r`.
    #[track_caller]
    pub fn scan<T: Operand>(&self, data: &mut [T], op: Op) -> Result<()> {
        let _call = self.caller().call("scan", None);
        self.plan_fold(Goal::Scan, Operands::in_place(data), op)?.run(self)
    }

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
    #[track_caller]
    pub fn exclusive_scan<T: Operand>(&self, data: &mut [T], op: Op) -> Result<()> {
        let _call = self.caller().call("exclusive_scan", None);
        self.plan_fold(Goal::ExclusiveScan, Operands::in_place(data), op)?.run(self)
    }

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
    #[track_caller]
    pub fn all_reduce_into<T: Operand>(&self, input: &[T], output: &mut [T], op: Op) -> Result<()> {
        let _call = self.caller().call("all_reduce_into", None);
        self.plan_fold(Goal::All, Operands::apart(input, output), op)?.run(self)
    }

    /// [`reduce`](Self::reduce) into a separate output. Other ranks' `output` is not used and may be empty.
    #[track_caller]
    pub fn reduce_into<T: Operand>(&self, input: &[T], output: &mut [T], op: Op, root: usize) -> Result<()> {
        let _call = self.caller().call("reduce_into", Some(root));
        self.plan_fold(Goal::Root(root), Operands::apart(input, output), op)?.run(self)
    }

    /// [`scan`](Self::scan) into a separate output of the same length.
    #[track_caller]
    pub fn scan_into<T: Operand>(&self, input: &[T], output: &mut [T], op: Op) -> Result<()> {
        let _call = self.caller().call("scan_into", None);
        self.plan_fold(Goal::Scan, Operands::apart(input, output), op)?.run(self)
    }

    /// [`exclusive_scan`](Self::exclusive_scan) into a separate output of the same length.
    #[track_caller]
    pub fn exclusive_scan_into<T: Operand>(&self, input: &[T], output: &mut [T], op: Op) -> Result<()> {
        let _call = self.caller().call("exclusive_scan_into", None);
        self.plan_fold(Goal::ExclusiveScan, Operands::apart(input, output), op)?.run(self)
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
        let _call = self.caller().call("all_reduce_with", None);
        self.fold_with(Goal::All, Operands::in_place(data), combine)
    }

    /// [`reduce`](Self::reduce) with a function, as in [`all_reduce_with`](Self::all_reduce_with).
    #[track_caller]
    pub fn reduce_with<T: Pod>(
        &self,
        data: &mut [T],
        combine: impl Fn(T, T) -> T,
        root: usize,
    ) -> Result<()> {
        let _call = self.caller().call("reduce_with", Some(root));
        self.fold_with(Goal::Root(root), Operands::in_place(data), combine)
    }

    /// [`reduce_scatter`](Self::reduce_scatter) with a function, as in [`all_reduce_with`](Self::all_reduce_with).
    #[track_caller]
    pub fn reduce_scatter_with<T: Pod>(
        &self,
        all: &[T],
        mine: &mut [T],
        combine: impl Fn(T, T) -> T,
    ) -> Result<()> {
        let _call = self.caller().call("reduce_scatter_with", None);
        self.fold_with(Goal::Scatter, Operands::apart(all, mine), combine)
    }

    /// [`scan`](Self::scan) with a function, as in [`all_reduce_with`](Self::all_reduce_with).
    #[track_caller]
    pub fn scan_with<T: Pod>(&self, data: &mut [T], combine: impl Fn(T, T) -> T) -> Result<()> {
        let _call = self.caller().call("scan_with", None);
        self.fold_with(Goal::Scan, Operands::in_place(data), combine)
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
        let _call = self.caller().call("exclusive_scan_with", None);
        self.fold_with(Goal::ExclusiveScan, Operands::in_place(data), combine)?;
        if self.rank() == 0 {
            data.fill(first);
        }
        Ok(())
    }

    fn fold_with<T: Pod>(
        &self,
        goal: Goal,
        data: Operands<'_, T>,
        combine: impl Fn(T, T) -> T,
    ) -> Result<()> {
        let function = kernel_of(combine);
        // SAFETY: a blocking collective runs on this thread, and is over or has failed the team when it returns.
        unsafe { self.plan_with(goal, data, &function) }?.run(self)
    }
}
