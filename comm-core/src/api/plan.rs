//! Checks a collective's arguments, counts the call, and makes its task.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::team::Team;
use crate::base::reduce::{Element, Op, Operator, Reduce};
use crate::base::statistics::Operation;
use crate::collective::{Call, Folding, Goal, Moving, Pattern, Signature, Task, Ticket};
use crate::{Error, Result};

/// A collective that is ready to start, on buffers that have been checked and are borrowed for `'a`.
pub(super) struct Plan<'a> {
    pub(super) signature: Signature,
    task: Task,
    buffers: PhantomData<&'a mut [u8]>,
}

impl Plan<'_> {
    #[inline(always)]
    fn new(signature: Signature, task: Task) -> Self {
        Self { signature, task, buffers: PhantomData }
    }

    #[inline(always)]
    pub(super) fn run(self, team: &Team) -> Result<()> {
        // SAFETY: the buffers are still borrowed.
        unsafe { team.collectives().run(self.signature, self.task) }
    }

    /// # Safety
    /// The buffers stay borrowed until the ticket is finished or the team has failed, and the operator is built in.
    #[inline(always)]
    pub(super) unsafe fn start(self, team: &Team) -> Result<Ticket> {
        // SAFETY: the caller's promise.
        unsafe { team.collectives().start(self.signature, self.task) }
    }
}

impl Team {
    /// Refuses a collective unless its arguments are valid.
    #[inline(always)]
    pub(super) fn require(&self, is_valid: bool, call: Call, detail: impl FnOnce() -> String) -> Result<()> {
        #[cold]
        #[inline(never)]
        fn refuse(team: &Team, call: Call, detail: impl FnOnce() -> String) -> Error {
            team.collectives().refuse(call, detail())
        }
        if is_valid { Ok(()) } else { Err(refuse(self, call, detail)) }
    }

    #[inline]
    pub(super) fn check_root(&self, call: Call, root: usize) -> Result<()> {
        let detail =
            move || format!("the root is rank {root}, but the team's ranks are 0 to {}", self.size() - 1);
        self.require(root < self.size(), call, detail)
    }

    /// Checks that the buffer called `name` has a block of `block` elements for each rank.
    #[inline]
    fn check_blocks(&self, call: Call, name: &str, len: usize, block: usize) -> Result<()> {
        self.require(block.checked_mul(self.size()) == Some(len), call, move || {
            let (size, needed) = (self.size(), self.size() as u128 * block as u128);
            format!("`{name}` has {len} elements, but {size} ranks with {block} each need {needed}")
        })
    }

    /// The operator for `op`, if `T` has it.
    #[inline(always)]
    pub(super) fn operator<T: Reduce>(&self, call: Call, op: Op) -> Result<Operator> {
        self.require(T::supports(op), call, move || {
            let others = Op::ALL.into_iter().filter(|&op| T::supports(op)).map(|op| op.to_string());
            let (element, others) = (Element::of::<T>(), Vec::from_iter(others).join(", "));
            format!("{element} has no operator {op}; use one of {others}, or a function")
        })?;
        Ok(Operator::new::<T>(op, self.group().job.simd))
    }

    pub(super) fn plan_barrier(&self) -> Result<Plan<'static>> {
        self.caller().enter(Operation::Barrier, 0)?;
        self.access().flush_for_barrier().map(|()| Plan::new(Signature::new(Call::Barrier), Task::Barrier))
    }

    /// # Safety
    /// The buffers have the blocks of `len` elements that the pattern gives this rank, for as long as `'a`.
    #[inline(always)]
    unsafe fn plan_move<'a, T: Pod>(
        &self,
        pattern: Pattern,
        len: usize,
        outgoing: *const T,
        incoming: *mut T,
    ) -> Result<Plan<'a>> {
        let block = len * size_of::<T>();
        let (call, operation, root, counted) = match pattern {
            Pattern::Broadcast { root } => (Call::Broadcast, Operation::Broadcast, root, block),
            Pattern::Gather { root } => (Call::Gather, Operation::Gather, root, block),
            Pattern::Scatter { root } => (Call::Scatter, Operation::Scatter, root, block),
            Pattern::AllGather => (Call::AllGather, Operation::AllGather, 0, block),
            Pattern::AllToAll => (Call::AllToAll, Operation::AllToAll, 0, block * self.size()),
        };
        self.caller().enter(operation, counted)?;
        let task = Task::Move(Moving::new(pattern, block, outgoing.cast(), incoming.cast()));
        Ok(Plan::new(Signature::of::<T>(call, len).root(root), task))
    }

    #[inline(always)]
    pub(super) fn plan_broadcast<'a, T: Pod>(&self, data: &'a mut [T], root: usize) -> Result<Plan<'a>> {
        self.check_root(Call::Broadcast, root)?;
        let (len, data) = (data.len(), data.as_mut_ptr());
        // SAFETY: `data` is one block.
        unsafe { self.plan_move(Pattern::Broadcast { root }, len, data, data) }
    }

    #[inline(always)]
    pub(super) fn plan_gather<'a, T: Pod>(
        &self,
        mine: &'a [T],
        all: &'a mut [T],
        root: usize,
    ) -> Result<Plan<'a>> {
        self.check_root(Call::Gather, root)?;
        if root == self.rank() {
            self.check_blocks(Call::Gather, "all", all.len(), mine.len())?;
        }
        // SAFETY: only the root writes `all`, and there it has a block for each rank.
        unsafe { self.plan_move(Pattern::Gather { root }, mine.len(), mine.as_ptr(), all.as_mut_ptr()) }
    }

    #[inline(always)]
    pub(super) fn plan_scatter<'a, T: Pod>(
        &self,
        all: &'a [T],
        mine: &'a mut [T],
        root: usize,
    ) -> Result<Plan<'a>> {
        self.check_root(Call::Scatter, root)?;
        if root == self.rank() {
            self.check_blocks(Call::Scatter, "all", all.len(), mine.len())?;
        }
        // SAFETY: only the root reads `all`, and there it has a block for each rank.
        unsafe { self.plan_move(Pattern::Scatter { root }, mine.len(), all.as_ptr(), mine.as_mut_ptr()) }
    }

    #[inline(always)]
    pub(super) fn plan_all_gather<'a, T: Pod>(&self, mine: &'a [T], all: &'a mut [T]) -> Result<Plan<'a>> {
        self.check_blocks(Call::AllGather, "all", all.len(), mine.len())?;
        // SAFETY: `all` has a block for each rank.
        unsafe { self.plan_move(Pattern::AllGather, mine.len(), mine.as_ptr(), all.as_mut_ptr()) }
    }

    #[inline(always)]
    pub(super) fn plan_all_to_all<'a, T: Pod>(
        &self,
        outgoing: &'a [T],
        incoming: &'a mut [T],
    ) -> Result<Plan<'a>> {
        let block = outgoing.len().div_ceil(self.size());
        self.check_blocks(Call::AllToAll, "outgoing", outgoing.len(), block)?;
        self.check_blocks(Call::AllToAll, "incoming", incoming.len(), block)?;
        // SAFETY: both have a block for each rank.
        unsafe { self.plan_move(Pattern::AllToAll, block, outgoing.as_ptr(), incoming.as_mut_ptr()) }
    }

    /// A reduction in place, whose goal is not `Scatter`.
    #[inline(always)]
    pub(super) fn plan_fold<'a, T: Reduce>(&self, goal: Goal, data: &'a mut [T], op: Op) -> Result<Plan<'a>> {
        /// # Safety
        /// There are `len` bytes of elements at `data`.
        unsafe fn fill<T: Reduce>(data: *mut u8, len: usize, op: Op) {
            // SAFETY: the caller's promise.
            unsafe { std::slice::from_raw_parts_mut(data.cast(), len / size_of::<T>()) }
                .fill(T::identity(op));
        }
        let operator = self.operator::<T>(goal.describe().0, op)?;
        // SAFETY: the operator is for these elements.
        let mut plan = unsafe { self.plan_in_place(goal, data, (operator, Some(op)))? };
        if let (Goal::ExclusiveScan, Task::Fold(folding)) = (goal, &mut plan.task) {
            folding.identity = Some((fill::<T>, op));
        }
        Ok(plan)
    }

    /// # Safety
    /// The operator is for elements of `T`, and lasts for `'a`.
    #[inline(always)]
    pub(super) unsafe fn plan_in_place<'a, T: Pod>(
        &self,
        goal: Goal,
        data: &'a mut [T],
        (op, name): (Operator, Option<Op>),
    ) -> Result<Plan<'a>> {
        let (call, operation, root) = goal.describe();
        self.check_root(call, root)?;
        self.caller().enter(operation, size_of_val(data))?;
        let signature = Signature::of::<T>(call, data.len()).root(root).op(name);
        let (len, data) = (size_of_val(data), data.as_mut_ptr().cast());
        Ok(Plan::new(signature, Task::Fold(Folding::new(op, goal, data, data, len))))
    }

    #[inline(always)]
    pub(super) fn plan_reduce_scatter<'a, T: Reduce>(
        &self,
        all: &'a [T],
        mine: &'a mut [T],
        op: Op,
    ) -> Result<Plan<'a>> {
        // SAFETY: the operator is for these elements.
        unsafe { self.plan_scattered(all, mine, (self.operator::<T>(Call::ReduceScatter, op)?, Some(op))) }
    }

    /// # Safety
    /// As for [`plan_in_place`](Self::plan_in_place).
    #[inline(always)]
    pub(super) unsafe fn plan_scattered<'a, T: Pod>(
        &self,
        all: &'a [T],
        mine: &'a mut [T],
        (op, name): (Operator, Option<Op>),
    ) -> Result<Plan<'a>> {
        self.check_blocks(Call::ReduceScatter, "all", all.len(), mine.len())?;
        self.caller().enter(Operation::ReduceScatter, size_of_val(all))?;
        let folding =
            Folding::new(op, Goal::Scatter, all.as_ptr().cast(), mine.as_mut_ptr().cast(), size_of_val(all));
        Ok(Plan::new(Signature::of::<T>(Call::ReduceScatter, mine.len()).op(name), Task::Fold(folding)))
    }
}

impl Goal {
    /// Its call, what that counts as, and its root or 0.
    #[inline]
    fn describe(self) -> (Call, Operation, usize) {
        match self {
            Self::All => (Call::AllReduce, Operation::AllReduce, 0),
            Self::Root(root) => (Call::Reduce, Operation::Reduce, root),
            Self::Scatter => (Call::ReduceScatter, Operation::ReduceScatter, 0),
            Self::Scan => (Call::Scan, Operation::Scan, 0),
            Self::ExclusiveScan => (Call::ExclusiveScan, Operation::Scan, 0),
        }
    }
}
