//! The collectives that use a symmetric array in place.

use std::sync::Arc;

use bytemuck::Pod;

use super::team::Team;
use crate::Result;
use crate::base::reduce::{Op, Reduce};
use crate::base::statistics::Operation;
use crate::collective::{Call, Folding, Goal, Moving, Pattern, Signature, Task};
use crate::rma::{Phases, Symmetric};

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
        let _call = self.caller().call("with_local", None);
        let (mine, len) = (array.as_mut_ptr(), array.len());
        let signature = self.begin(Call::WithLocal, Operation::WithLocal, array)?;
        self.phases().run(signature, &mut array.segment, |_| {
            // SAFETY: inside the phase each rank reaches only its own part, which holds `len` elements.
            let mine = unsafe { std::slice::from_raw_parts_mut(mine, len) };
            Ok(self.caller().interlude(|| body(mine)))
        })
    }

    /// [`all_reduce`](Self::all_reduce) on a symmetric array, in place and with no staging, and with
    /// the same bits. Collective over the team that allocated the array, as are its siblings.
    #[track_caller]
    pub fn all_reduce_symmetric<T: Reduce>(&self, data: &mut Symmetric<T>, op: Op) -> Result<()> {
        let _call = self.caller().call("all_reduce_symmetric", None);
        let operator = self.operator::<T>(Call::AllReduceSymmetric, op)?;
        let signature = self.begin(Call::AllReduceSymmetric, Operation::AllReduce, data)?.op(Some(op));
        let len = data.len() * size_of::<T>();
        let task = |part: *mut u8| Task::Fold(Folding::new(operator, Goal::All, part, part, len));
        // SAFETY: the array has that many bytes of the operator's elements.
        unsafe { self.phases().run_task(signature, (&mut data.segment, len), task) }
    }

    /// Cuts the array into a block for each rank, and replaces block `r` on rank `r` with the result
    /// of `op` over all ranks' block `r`. The other blocks stay as they are.
    #[track_caller]
    pub fn reduce_scatter_symmetric<T: Reduce>(&self, data: &mut Symmetric<T>, op: Op) -> Result<()> {
        let _call = self.caller().call("reduce_scatter_symmetric", None);
        let call = Call::ReduceScatterSymmetric;
        let operator = self.operator::<T>(call, op)?;
        let block = self.block_of(call, data)?;
        let signature = self.begin(call, Operation::ReduceScatter, data)?.op(Some(op));
        let len = block * self.size();
        let own = |part: *mut u8| part.wrapping_add(block * self.rank());
        let task = |part: *mut u8| Task::Fold(Folding::new(operator, Goal::Scatter, part, own(part), len));
        // SAFETY: the array has such a block of the operator's elements for each rank.
        unsafe { self.phases().run_task(signature, (&mut data.segment, len), task) }
    }

    /// Copies the root's part of the array to every other rank's.
    #[track_caller]
    pub fn broadcast_symmetric<T: Pod>(&self, data: &mut Symmetric<T>, root: usize) -> Result<()> {
        let _call = self.caller().call("broadcast_symmetric", Some(root));
        self.move_in_place(Call::BroadcastSymmetric, Operation::Broadcast, Pattern::Broadcast { root }, data)
    }

    /// Cuts the array into a block for each rank, and copies block `r` from rank `r` to all others.
    #[track_caller]
    pub fn all_gather_symmetric<T: Pod>(&self, data: &mut Symmetric<T>) -> Result<()> {
        let _call = self.caller().call("all_gather_symmetric", None);
        self.move_in_place(Call::AllGatherSymmetric, Operation::AllGather, Pattern::AllGather, data)
    }

    /// Cuts the array into a block for each rank, and swaps block `j` of rank `i` with block `i` of rank `j`.
    #[track_caller]
    pub fn all_to_all_symmetric<T: Pod>(&self, data: &mut Symmetric<T>) -> Result<()> {
        let _call = self.caller().call("all_to_all_symmetric", None);
        self.move_in_place(Call::AllToAllSymmetric, Operation::AllToAll, Pattern::AllToAll, data)
    }

    fn move_in_place<T: Pod>(
        &self,
        call: Call,
        operation: Operation,
        pattern: Pattern,
        data: &mut Symmetric<T>,
    ) -> Result<()> {
        let len = data.len() * size_of::<T>();
        let (root, block) = match pattern {
            Pattern::Broadcast { root } => self.check_root(call, root).map(|()| (root, len))?,
            _ => (0, self.block_of(call, data)?),
        };
        let signature = self.begin(call, operation, data)?.root(root);
        let own = if pattern == Pattern::AllGather { block * self.rank() } else { 0 };
        let task = |part: *mut u8| Task::Move(Moving::new(pattern, block, part.wrapping_add(own), part));
        // SAFETY: the array is this team's and has those blocks, and the root is a rank.
        unsafe { self.phases().run_task(signature, (&mut data.segment, len), task) }
    }

    #[inline]
    pub(crate) fn phases(&self) -> Phases<'_> {
        Phases { collectives: self.collectives(), access: &self.context.access }
    }

    /// The bytes in each rank's block.
    fn block_of<T: Pod>(&self, call: Call, array: &Symmetric<T>) -> Result<usize> {
        let (len, size) = (array.len(), self.size());
        let detail = || format!("the array has {len} elements, which {size} ranks cannot share equally");
        self.require(len.is_multiple_of(size), call, detail)?;
        Ok(len / size * size_of::<T>())
    }

    #[inline]
    fn begin<T: Pod>(&self, call: Call, operation: Operation, array: &Symmetric<T>) -> Result<Signature> {
        array.segment.check_usable()?;
        let is_own = Arc::ptr_eq(&array.segment.group, &self.caller().group);
        self.require(is_own, call, || "another team allocated the array; call this on that team".into())?;
        self.caller().enter(operation, array.len() * size_of::<T>())?;
        Ok(Signature::new(call).len(array.segment.number))
    }
}
