//! Checks a collective's arguments, counts the call, and makes its task.

use std::cell::Cell;
use std::marker::PhantomData;
use std::rc::Rc;

use bytemuck::Pod;

use crate::api::team::Team;
use crate::base::statistics::Operation;
use crate::collective::{Call, Counts, Epilogue, Moving, Pattern, Signature, Task, Ticket};
use crate::{Error, Result};

mod folds;

pub(super) use self::folds::{Operands, kernel_of};

/// A collective that is ready to start, on buffers that have been checked and are borrowed for `'a`.
pub(super) struct Plan<'a> {
    pub(super) signature: Signature,
    task: Task,
    epilogue: Option<Epilogue<'a>>,
    buffers: PhantomData<&'a mut [u8]>,
}

impl<'a> Plan<'a> {
    #[inline(always)]
    fn new(signature: Signature, task: Task) -> Self {
        Self { signature, task, epilogue: None, buffers: PhantomData }
    }

    /// Gives it its one epilogue. That may be dropped after `'a`, so it owns nothing of the user's that has a destructor.
    fn then(self, epilogue: impl Fn() + 'a) -> Self {
        Self { epilogue: Some(Rc::new(epilogue)), ..self }
    }

    #[inline(always)]
    pub(super) fn run(self, team: &Team) -> Result<()> {
        // SAFETY: the buffers are still borrowed.
        unsafe { team.collectives().run(self.signature.shape(team.caller().shape.get()), self.task) }?;
        self.epilogue.inspect(|epilogue| epilogue());
        Ok(())
    }

    /// # Safety
    /// The borrows of `'a` last until the ticket is finished or the team has failed, and a function in it is `Send`.
    #[inline(always)]
    pub(super) unsafe fn start(self, team: &Team) -> Result<Ticket> {
        // SAFETY: the caller's promise, and an epilogue does not run once the team has failed.
        unsafe {
            let epilogue =
                std::mem::transmute::<Option<Epilogue<'a>>, Option<Epilogue<'static>>>(self.epilogue);
            team.collectives().start(self.signature.shape(team.caller().shape.get()), (self.task, epilogue))
        }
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

    pub(super) fn plan_gather_varying<'a, T: Pod>(
        &self,
        mine: &'a [T],
        all: &'a mut [T],
        counts: &[usize],
        root: usize,
    ) -> Result<Plan<'a>> {
        let (call, is_root) = (Call::GatherVarying, root == self.rank());
        self.check_root(call, root)?;
        if is_root {
            self.check_all_and_mine(call, counts, all.len(), mine.len())?;
        }
        self.caller().enter(Operation::Gather, size_of_val(mine))?;
        let (sends, expects) =
            (|rank| if rank == root { mine.len() } else { 0 }, |rank| if is_root { counts[rank] } else { 0 });
        Ok(self.plan_varying(call, Pattern::Gather { root }, (mine, sends), (all, expects)))
    }

    pub(super) fn plan_scatter_varying<'a, T: Pod>(
        &self,
        all: &'a [T],
        counts: &[usize],
        mine: &'a mut [T],
        root: usize,
    ) -> Result<Plan<'a>> {
        let (call, is_root, len) = (Call::ScatterVarying, root == self.rank(), mine.len());
        self.check_root(call, root)?;
        if is_root {
            self.check_all_and_mine(call, counts, all.len(), len)?;
        }
        self.caller().enter(Operation::Scatter, size_of_val(mine))?;
        let (sends, expects) =
            (|rank| if is_root { counts[rank] } else { 0 }, |rank| if rank == root { len } else { 0 });
        Ok(self.plan_varying(call, Pattern::Scatter { root }, (all, sends), (mine, expects)))
    }

    pub(super) fn plan_all_gather_varying<'a, T: Pod>(
        &self,
        mine: &'a [T],
        all: &'a mut [T],
        counts: &[usize],
    ) -> Result<Plan<'a>> {
        let call = Call::AllGatherVarying;
        self.check_all_and_mine(call, counts, all.len(), mine.len())?;
        self.caller().enter(Operation::AllGather, size_of_val(mine))?;
        Ok(self.plan_varying(call, Pattern::AllGather, (mine, |_| mine.len()), (all, |rank| counts[rank])))
    }

    pub(super) fn plan_all_to_all_varying<'a, T: Pod>(
        &self,
        outgoing: &'a [T],
        send_counts: &[usize],
        incoming: &'a mut [T],
        recv_counts: &[usize],
    ) -> Result<Plan<'a>> {
        let call = Call::AllToAllVarying;
        self.check_counts(call, ("send_counts", send_counts), ("outgoing", outgoing.len()))?;
        self.check_counts(call, ("recv_counts", recv_counts), ("incoming", incoming.len()))?;
        let own = [recv_counts[self.rank()], send_counts[self.rank()]];
        self.check_own_count(call, ["recv_counts", "`send_counts` gives it"], own)?;
        self.caller().enter(Operation::AllToAll, size_of_val(outgoing))?;
        let (sends, expects) = (|rank| send_counts[rank], |rank| recv_counts[rank]);
        Ok(self.plan_varying(call, Pattern::AllToAll, (outgoing, sends), (incoming, expects)))
    }

    #[inline]
    fn check_all_and_mine(&self, call: Call, counts: &[usize], all: usize, mine: usize) -> Result<()> {
        self.check_counts(call, ("counts", counts), ("all", all))?;
        self.check_own_count(call, ["counts", "`mine` has"], [counts[self.rank()], mine])
    }

    /// A rank that contradicts itself has made a bad call, which need not cost the team as a mismatch does.
    #[inline]
    fn check_own_count(&self, call: Call, [name, other]: [&str; 2], [count, len]: [usize; 2]) -> Result<()> {
        self.require(count == len, call, || {
            format!(
                "`{name}` gives this rank, {}, {count} elements, but {other} {len}; make them equal",
                self.rank()
            )
        })
    }

    #[inline]
    fn check_counts(
        &self,
        call: Call,
        (name, counts): (&str, &[usize]),
        (buffer, len): (&str, usize),
    ) -> Result<()> {
        self.check_entries(call, name, counts.len())?;
        let total = counts.iter().map(|&count| count as u128).sum::<u128>();
        let detail = || format!("`{name}` adds up to {total}, but `{buffer}` has {len} elements");
        self.require(total == len as u128, call, detail)
    }

    #[inline]
    pub(super) fn check_entries(&self, call: Call, name: &str, len: usize) -> Result<()> {
        let detail =
            || format!("`{name}` has {len} entries, but needs one for each of {} ranks", self.size());
        self.require(len == self.size(), call, detail)
    }

    /// Each buffer comes with its elements for, or from, each rank. Those lie one after another, except that an
    /// all-gather sends the same to all.
    fn plan_varying<'a, T: Pod>(
        &self,
        call: Call,
        pattern: Pattern,
        (outgoing, sends): (&'a [T], impl Fn(usize) -> usize),
        (incoming, expects): (&'a mut [T], impl Fn(usize) -> usize),
    ) -> Plan<'a> {
        let (element, mut ends) = (size_of::<T>(), [0; 2]);
        let blocks = |rank| {
            let starts = [if pattern == Pattern::AllGather { 0 } else { ends[0] }, ends[1]];
            ends = [starts[0] + sends(rank) * element, starts[1] + expects(rank) * element];
            [starts[0]..ends[0], starts[1]..ends[1]]
        };
        let blocks = (0..self.size()).map(blocks).collect();
        let counts = Rc::new(Counts { call, element, blocks, is_mismatched: Cell::new(false) });
        assert!(
            ends[0] <= size_of_val(outgoing) && ends[1] <= size_of_val(incoming),
            "the counts are checked"
        );
        let root = if let Pattern::Gather { root } | Pattern::Scatter { root } = pattern { root } else { 0 };
        let moving = Moving::new(pattern, 0, outgoing.as_ptr().cast(), incoming.as_mut_ptr().cast());
        let task = Task::Move(Moving { counts: Some(Rc::as_ptr(&counts)), ..moving });
        Plan::new(Signature::of::<T>(call, 0).root(root), task).then(move || drop(counts.clone()))
    }
}
