//! The blocking collectives that combine data.

use bytemuck::Pod;

use super::moves::payload_of;
use super::plan::Plan;
use super::team::Team;
use crate::Result;
use crate::base::reduce::{Function, Op, Operator, Reduce};
use crate::collective::{Call, Goal, Signature};
use crate::shm::rounds::{INLINE, Round};
use crate::shm::tree::MOST_WITHOUT_TREE;

/// Folds every rank's payload into `data`, which rank `me` has posted, in the order of all folds.
#[inline(always)]
fn fold_payloads<T: Reduce>(round: &Round<'_>, (me, size): (usize, usize), op: Op, data: &mut [T]) {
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
fn fold_in_pairs<T: Reduce>(op: Op, size: usize, element: impl Fn(usize) -> T) -> T {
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
    pub fn all_reduce<T: Reduce>(&self, data: &mut [T], op: Op) -> Result<()> {
        let (group, is_short) = (self.group(), size_of_val(data) <= INLINE && T::supports(op));
        // One step rounds once whatever the type, and only a 16-bit float is ever widened.
        let most = if size_of::<T>() == 2 { 2 } else { MOST_WITHOUT_TREE };
        if !is_short || group.size() > most || self.spans_nodes() || group.gate() != 0 {
            return self.all_reduce_long(data, op);
        }
        self.caller().note_caller();
        let signature = Signature::of::<T>(Call::AllReduce, data.len()).op(Some(op));
        self.collectives().exchange(signature, payload_of(data), |round| {
            fold_payloads(round, (group.rank, group.size()), op, data)
        })
    }

    #[track_caller]
    fn all_reduce_long<T: Reduce>(&self, data: &mut [T], op: Op) -> Result<()> {
        let _call = self.caller().call("all_reduce", None);
        self.plan_fold(Goal::All, data, op)?.run(self)
    }

    /// Like [`all_reduce`](Self::all_reduce), but only the root's `data` changes.
    #[track_caller]
    pub fn reduce<T: Reduce>(&self, data: &mut [T], op: Op, root: usize) -> Result<()> {
        let _call = self.caller().call("reduce", Some(root));
        self.plan_fold(Goal::Root(root), data, op)?.run(self)
    }

    /// Reduces `all` over the ranks, and gives block `r` of the result to rank `r`'s `mine`.
    #[track_caller]
    pub fn reduce_scatter<T: Reduce>(&self, all: &[T], mine: &mut [T], op: Op) -> Result<()> {
        let _call = self.caller().call("reduce_scatter", None);
        self.plan_reduce_scatter(all, mine, op)?.run(self)
    }

    /// Replaces `data` on rank `r` with the result of `op` over ranks 0 to `r`.
    #[track_caller]
    pub fn scan<T: Reduce>(&self, data: &mut [T], op: Op) -> Result<()> {
        let _call = self.caller().call("scan", None);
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
        let _call = self.caller().call("exclusive_scan", None);
        self.plan_fold(Goal::ExclusiveScan, data, op)?.run(self)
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
        self.fold_in_place_with(Goal::All, data, combine)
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
        self.fold_in_place_with(Goal::Root(root), data, combine)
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
        // SAFETY: as in `fold_in_place_with`.
        self.fold_with(combine, |op| unsafe { self.plan_scattered(all, mine, (op, None)) })
    }

    /// [`scan`](Self::scan) with a function, as in [`all_reduce_with`](Self::all_reduce_with).
    #[track_caller]
    pub fn scan_with<T: Pod>(&self, data: &mut [T], combine: impl Fn(T, T) -> T) -> Result<()> {
        let _call = self.caller().call("scan_with", None);
        self.fold_in_place_with(Goal::Scan, data, combine)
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
        self.fold_in_place_with(Goal::ExclusiveScan, data, combine)?;
        if self.rank() == 0 {
            data.fill(first);
        }
        Ok(())
    }

    fn fold_in_place_with<T: Pod>(
        &self,
        goal: Goal,
        data: &mut [T],
        combine: impl Fn(T, T) -> T,
    ) -> Result<()> {
        // SAFETY: the operator is for these elements, and lasts until the plan has run.
        self.fold_with(combine, |op| unsafe { self.plan_in_place(goal, data, (op, None)) })
    }

    fn fold_with<'a, T: Pod>(
        &self,
        combine: impl Fn(T, T) -> T,
        plan: impl FnOnce(Operator) -> Result<Plan<'a>>,
    ) -> Result<()> {
        let function: &Function<'_> = &|out, left, right, count| {
            let (out, left, right) = (out.cast::<T>(), left.cast::<T>(), right.cast::<T>());
            for index in 0..count {
                // SAFETY: a fold gives so many elements at each, and any bytes are a `T`.
                let [left, right] = [left, right].map(|start| unsafe { start.add(index).read_unaligned() });
                // SAFETY: likewise.
                unsafe { out.add(index).write_unaligned(combine(left, right)) };
            }
        };
        // SAFETY: a blocking collective runs on this thread, and is over or has failed the team when it returns.
        plan(unsafe { Operator::of_function(function, size_of::<T>()) })?.run(self)
    }
}
