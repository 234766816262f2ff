//! Checks a collective's arguments, counts the call, and makes its machine.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::engine::{Collective, Machine, Meeting, Ticket, Workspace};
use super::folding::{BuiltIn, Combine, Fold, Goal};
use super::moving::{Move, Pattern};
use super::rounds::{Draft, Round};
use super::{Call, Signature, Task};
use crate::api::team::Team;
use crate::base::reduce::{Element, Op, Reduce};
use crate::base::statistics::Operation;
use crate::group::Group;
use crate::{Error, Result};

/// A collective that is ready to start, on buffers that are borrowed for `'a`.
pub(crate) struct Plan<'a, M> {
    pub(super) signature: Signature,
    pub(super) machine: M,
    buffers: PhantomData<&'a mut [u8]>,
}

impl<M: Collective> Plan<'_, M> {
    #[inline(always)]
    pub(super) fn new(signature: Signature, machine: M) -> Self {
        Self { signature, machine, buffers: PhantomData }
    }

    #[inline(always)]
    pub(super) fn run(self, team: &Team) -> Result<()> {
        team.run(self.signature, self.machine)
    }

    pub(crate) fn name(&self) -> &'static str {
        self.signature.name()
    }

    /// # Safety
    /// The buffers stay borrowed until the ticket is finished or the team has failed.
    pub(crate) unsafe fn start(self, team: &Team) -> Result<Ticket>
    where
        M: 'static,
    {
        team.enqueue(self.signature, self.machine)
    }
}

/// A reduction's goal and its buffers, with no element type.
pub(super) struct Operands<'a> {
    pub(super) signature: Signature,
    pub(super) goal: Goal,
    pub(super) input: *const u8,
    pub(super) output: *mut u8,
    pub(super) len: usize,
    buffers: PhantomData<&'a mut [u8]>,
}

impl<'a> Operands<'a> {
    /// `op` is for the buffers' element type, which is no longer than `folding::longest_element`.
    #[inline(always)]
    pub(super) fn plan<C: Combine>(self, group: &Group, op: C) -> Plan<'a, Fold<C>> {
        // SAFETY: `Team::operands` and `Team::scattered_operands` checked the buffers, and the plan
        // goes on borrowing them.
        Plan::new(self.signature, unsafe {
            Fold::new(group, op, self.goal, self.input, self.output, self.len)
        })
    }
}

/// An exclusive scan, after which rank 0, which has no ranks before it, holds `first` everywhere.
pub(crate) struct StartingFrom<T> {
    scan: Fold<BuiltIn>,
    data: *mut [T],
    first: T,
}

impl<T: Pod> Machine for StartingFrom<T> {
    fn rounds(&self) -> usize {
        self.scan.rounds()
    }

    fn lead(&self) -> usize {
        self.scan.lead()
    }

    fn write(&mut self, index: usize, group: &Group, workspace: &mut Workspace, draft: &mut Draft) {
        self.scan.write(index, group, workspace, draft);
    }

    fn read(
        &mut self,
        index: usize,
        group: &Group,
        workspace: &mut Workspace,
        round: &Round<'_>,
    ) -> Result<()> {
        self.scan.read(index, group, workspace, round)?;
        if index + 1 == self.rounds() {
            self.finish(group);
        }
        Ok(())
    }
}

impl<T: Pod> Collective for StartingFrom<T> {
    fn task(&self) -> Task<'_> {
        self.scan.task()
    }

    fn finish(&mut self, group: &Group) {
        if group.rank == 0 {
            // SAFETY: the plan borrows the buffer, and the scan has finished with it.
            unsafe { &mut *self.data }.fill(self.first);
        }
    }
}

impl Team {
    #[inline]
    pub(crate) fn check_root(&self, call: Call, root: usize) -> Result<()> {
        #[cold]
        fn refuse(team: &Team, call: Call, root: usize) -> Error {
            team.refuse(
                call,
                format!("the root is rank {root}, but the team's ranks are 0 to {}", team.size() - 1),
            )
        }
        if root < self.size() { Ok(()) } else { Err(refuse(self, call, root)) }
    }

    /// Checks that the buffer called `name` has a block of `block` elements for each rank.
    #[inline]
    fn check_blocks(&self, call: Call, name: &str, len: usize, block: usize) -> Result<()> {
        #[cold]
        fn refuse(team: &Team, call: Call, name: &str, len: usize, block: usize) -> Error {
            let (size, needed) = (team.size(), team.size() as u128 * block as u128);
            team.refuse(
                call,
                format!("`{name}` has {len} elements, but {size} ranks with {block} each need {needed}"),
            )
        }
        if block.checked_mul(self.size()) == Some(len) {
            Ok(())
        } else {
            Err(refuse(self, call, name, len, block))
        }
    }

    #[inline]
    pub(crate) fn check_op<T: Reduce>(&self, call: Call, op: Op) -> Result<()> {
        #[cold]
        fn refuse(team: &Team, call: Call, element: Element, op: Op, supports: fn(Op) -> bool) -> Error {
            let others: Vec<String> =
                Op::ALL.into_iter().filter(|&op| supports(op)).map(|op| op.to_string()).collect();
            team.refuse(
                call,
                format!("{element} has no operator {op}; use one of {}, or a function", others.join(", ")),
            )
        }
        if T::supports(op) { Ok(()) } else { Err(refuse(self, call, Element::of::<T>(), op, T::supports)) }
    }

    pub(crate) fn plan_barrier(&self) -> Result<Plan<'static, Meeting>> {
        self.context.enter(Operation::Barrier, 0)?;
        self.context.flush_for_barrier().map(|()| Plan::new(Signature::new(Call::Barrier), Meeting))
    }

    /// # Safety
    /// As for [`Move::new`], with blocks of `len` elements, for as long as `'a`.
    #[inline(always)]
    unsafe fn plan_move<'a, T: Pod>(
        &self,
        pattern: Pattern,
        len: usize,
        outgoing: *const T,
        incoming: *mut T,
    ) -> Result<Plan<'a, Move>> {
        let block = len * size_of::<T>();
        let (call, operation, root, counted) = match pattern {
            Pattern::Broadcast { root } => (Call::Broadcast, Operation::Broadcast, root, block),
            Pattern::Gather { root } => (Call::Gather, Operation::Gather, root, block),
            Pattern::Scatter { root } => (Call::Scatter, Operation::Scatter, root, block),
            Pattern::AllGather => (Call::AllGather, Operation::AllGather, 0, block),
            Pattern::AllToAll => (Call::AllToAll, Operation::AllToAll, 0, block * self.size()),
        };
        self.context.enter(operation, counted)?;
        // SAFETY: the caller's promise.
        let machine = unsafe { Move::new(self.group(), pattern, block, outgoing.cast(), incoming.cast()) };
        Ok(Plan::new(Signature::of::<T>(call, len).root(root), machine))
    }

    #[inline(always)]
    pub(crate) fn plan_broadcast<'a, T: Pod>(
        &self,
        data: &'a mut [T],
        root: usize,
    ) -> Result<Plan<'a, Move>> {
        self.check_root(Call::Broadcast, root)?;
        let (len, data) = (data.len(), data.as_mut_ptr());
        // SAFETY: `data` is one block.
        unsafe { self.plan_move(Pattern::Broadcast { root }, len, data, data) }
    }

    #[inline(always)]
    pub(crate) fn plan_gather<'a, T: Pod>(
        &self,
        mine: &'a [T],
        all: &'a mut [T],
        root: usize,
    ) -> Result<Plan<'a, Move>> {
        self.check_root(Call::Gather, root)?;
        if root == self.rank() {
            self.check_blocks(Call::Gather, "all", all.len(), mine.len())?;
        }
        // SAFETY: only the root writes `all`, and there it has a block for each rank.
        unsafe { self.plan_move(Pattern::Gather { root }, mine.len(), mine.as_ptr(), all.as_mut_ptr()) }
    }

    #[inline(always)]
    pub(crate) fn plan_scatter<'a, T: Pod>(
        &self,
        all: &'a [T],
        mine: &'a mut [T],
        root: usize,
    ) -> Result<Plan<'a, Move>> {
        self.check_root(Call::Scatter, root)?;
        if root == self.rank() {
            self.check_blocks(Call::Scatter, "all", all.len(), mine.len())?;
        }
        // SAFETY: only the root reads `all`, and there it has a block for each rank.
        unsafe { self.plan_move(Pattern::Scatter { root }, mine.len(), all.as_ptr(), mine.as_mut_ptr()) }
    }

    #[inline(always)]
    pub(crate) fn plan_all_gather<'a, T: Pod>(
        &self,
        mine: &'a [T],
        all: &'a mut [T],
    ) -> Result<Plan<'a, Move>> {
        self.check_blocks(Call::AllGather, "all", all.len(), mine.len())?;
        // SAFETY: `all` has a block for each rank.
        unsafe { self.plan_move(Pattern::AllGather, mine.len(), mine.as_ptr(), all.as_mut_ptr()) }
    }

    #[inline(always)]
    pub(crate) fn plan_all_to_all<'a, T: Pod>(
        &self,
        outgoing: &'a [T],
        incoming: &'a mut [T],
    ) -> Result<Plan<'a, Move>> {
        let block = outgoing.len().div_ceil(self.size());
        self.check_blocks(Call::AllToAll, "outgoing", outgoing.len(), block)?;
        self.check_blocks(Call::AllToAll, "incoming", incoming.len(), block)?;
        // SAFETY: both have a block for each rank.
        unsafe { self.plan_move(Pattern::AllToAll, block, outgoing.as_ptr(), incoming.as_mut_ptr()) }
    }

    /// For a reduction in place; `op` is `None` for the user's function.
    #[inline(always)]
    pub(super) fn operands<'a, T: Pod>(
        &self,
        goal: Goal,
        data: &'a mut [T],
        op: Option<Op>,
    ) -> Result<Operands<'a>> {
        let (call, operation, root) = goal.describe();
        self.check_root(call, root)?;
        self.context.enter(operation, size_of_val(data))?;
        let signature = Signature::of::<T>(call, data.len()).root(root).op(op);
        let (len, data) = (size_of_val(data), data.as_mut_ptr().cast::<u8>());
        Ok(Operands { signature, goal, input: data, output: data, len, buffers: PhantomData })
    }

    #[inline(always)]
    pub(super) fn scattered_operands<'a, T: Pod>(
        &self,
        all: &'a [T],
        mine: &'a mut [T],
        op: Option<Op>,
    ) -> Result<Operands<'a>> {
        self.check_blocks(Call::ReduceScatter, "all", all.len(), mine.len())?;
        self.context.enter(Operation::ReduceScatter, size_of_val(all))?;
        let signature = Signature::of::<T>(Call::ReduceScatter, mine.len()).op(op);
        let (input, output) = (all.as_ptr().cast(), mine.as_mut_ptr().cast());
        Ok(Operands {
            signature,
            goal: Goal::Scatter,
            input,
            output,
            len: size_of_val(all),
            buffers: PhantomData,
        })
    }

    /// A reduction in place, whose goal is not `Scatter`.
    #[inline(always)]
    pub(crate) fn plan_fold<'a, T: Reduce>(
        &self,
        goal: Goal,
        data: &'a mut [T],
        op: Op,
    ) -> Result<Plan<'a, Fold<BuiltIn>>> {
        self.check_op::<T>(goal.describe().0, op)?;
        Ok(self.operands(goal, data, Some(op))?.plan(self.group(), BuiltIn::new::<T>(op, self.group())))
    }

    pub(crate) fn plan_exclusive_scan<'a, T: Reduce>(
        &self,
        data: &'a mut [T],
        op: Op,
    ) -> Result<Plan<'a, StartingFrom<T>>> {
        let data = std::ptr::from_mut(data);
        // SAFETY: it came from a reference; the machine uses `data` itself only after the scan.
        let Plan { signature, machine: scan, .. } =
            self.plan_fold(Goal::ExclusiveScan, unsafe { &mut *data }, op)?;
        Ok(Plan::new(signature, StartingFrom { scan, data, first: T::identity(op) }))
    }

    pub(crate) fn plan_reduce_scatter<'a, T: Reduce>(
        &self,
        all: &'a [T],
        mine: &'a mut [T],
        op: Op,
    ) -> Result<Plan<'a, Fold<BuiltIn>>> {
        self.check_op::<T>(Call::ReduceScatter, op)?;
        Ok(self
            .scattered_operands(all, mine, Some(op))?
            .plan(self.group(), BuiltIn::new::<T>(op, self.group())))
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
