//! The plans of reductions.

use std::any::TypeId;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::marker::PhantomData;
use std::ptr;
use std::rc::Rc;

use bytemuck::Pod;

use super::Plan;
use crate::api::team::Team;
use crate::base::reduce::{Arithmetic, Element, Flag, Function, Op, Operand, Operator};
use crate::base::statistics::Operation;
use crate::collective::{Call, Folding, Goal, Signature, Task};
use crate::{Error, Result};

/// A reduction's input and output, which are the same or apart, and are borrowed for `'a`.
pub(in crate::api) struct Operands<'a, T> {
    input: *const [T],
    output: *mut [T],
    borrows: PhantomData<&'a mut [T]>,
}

impl<'a, T> Operands<'a, T> {
    #[inline(always)]
    pub(in crate::api) fn in_place(data: &'a mut [T]) -> Self {
        let output = ptr::from_mut(data);
        Self { input: output, output, borrows: PhantomData }
    }

    #[inline(always)]
    pub(in crate::api) fn apart(input: &'a [T], output: &'a mut [T]) -> Self {
        Self { input, output, borrows: PhantomData }
    }
}

/// The user's function as a [`Function`].
pub(in crate::api) fn kernel_of<T: Pod>(
    combine: impl Fn(T, T) -> T,
) -> impl Fn(*mut u8, *const u8, *const u8, usize) {
    move |out, left, right, count| {
        let (out, left, right) = (out.cast::<T>(), left.cast::<T>(), right.cast::<T>());
        for index in 0..count {
            // SAFETY: a fold gives so many elements at each, and any bytes are a `T`.
            let [left, right] = [left, right].map(|start| unsafe { start.add(index).read_unaligned() });
            // SAFETY: likewise.
            unsafe { out.add(index).write_unaligned(combine(left, right)) };
        }
    }
}

#[inline(always)]
fn is_bool<T: Operand>() -> bool {
    TypeId::of::<T::ReducedAs>() == TypeId::of::<Flag>()
}

impl Team {
    /// The operator for `op` over all ranks, if `T` has it.
    #[inline(always)]
    pub(in crate::api) fn operator<T: Operand>(&self, call: Call, op: Op) -> Result<Operator> {
        self.require(T::ReducedAs::supports(op), call, move || {
            let others =
                Op::ALL.into_iter().filter(|&op| T::ReducedAs::supports(op)).map(|op| op.to_string());
            let (element, others) = (Element::of::<T::ReducedAs>(), Vec::from_iter(others).join(", "));
            format!("{element} has no operator {op}; use one of {others}, or a function")
        })?;
        Ok(Operator::new::<T>(op, self.group().job.simd).over(self.size()))
    }

    /// Checks and counts a reduction, and lays it out.
    #[inline(always)]
    fn folding<T>(
        &self,
        goal: Goal,
        Operands { input, output, .. }: &Operands<'_, T>,
        op: Operator,
    ) -> Result<Folding> {
        let ((call, operation, root), len) = (goal.describe(), input.len() * size_of::<T>());
        self.check_root(call, root)?;
        let has_output = !matches!(goal, Goal::Root(_)) || root == self.rank();
        if goal == Goal::Scatter {
            self.check_blocks(call, "all", input.len(), output.len())?;
        } else if has_output {
            let detail =
                || format!("`output` has {} elements, but `input` has {}", output.len(), input.len());
            self.require(input.len() == output.len(), call, detail)?;
        }
        self.caller().enter(operation, len)?;
        // An output that is never written need only be as long as the input.
        let output = if has_output { output.cast() } else { input.cast_mut().cast() };
        let op = if goal.is_scan() { op.over(goal.ranks_for(self.rank(), self.size())) } else { op };
        Ok(Folding::new(op, goal, input.cast(), output, len))
    }

    #[inline(always)]
    pub(in crate::api) fn plan_fold<'a, T: Operand>(
        &self,
        goal: Goal,
        data: Operands<'a, T>,
        op: Op,
    ) -> Result<Plan<'a>> {
        /// # Safety
        /// There are `len` bytes of elements at `data`.
        unsafe fn fill<T: Arithmetic>(data: *mut u8, len: usize, op: Op) {
            // SAFETY: the caller's promise.
            unsafe { std::slice::from_raw_parts_mut(data.cast(), len / size_of::<T>()) }
                .fill(T::identity(op));
        }
        let (call, _, root) = goal.describe();
        let mut folding = self.folding(goal, &data, self.operator::<T>(call, op)?)?;
        if goal == Goal::ExclusiveScan {
            folding.identity = Some((fill::<T::ReducedAs>, op));
        }
        let len = if goal == Goal::Scatter { data.output.len() } else { data.input.len() };
        let signature = Signature::reducing::<T>(call, len, op).root(root);
        if !is_bool::<T>() || matches!(goal, Goal::Root(_)) && root != self.rank() {
            return Ok(Plan::new(signature, Task::Fold(folding)));
        }
        // A call that fails may leave any bytes in its output.
        let scratch = self.scratch(call, len * size_of::<T>())?;
        // SAFETY: the scratch memory is as long as the output, which is borrowed for `'a`.
        Ok(unsafe { plan_through((scratch, 0), (signature, folding), data.output) })
    }

    /// A reduction with a function. An exclusive scan gives rank 0 nothing.
    ///
    /// # Safety
    /// The function is for elements of `T`, and lasts until the plan has run.
    #[inline(always)]
    pub(in crate::api) unsafe fn plan_with<'a, T: Pod>(
        &self,
        goal: Goal,
        data: Operands<'a, T>,
        function: &Function<'_>,
    ) -> Result<Plan<'a>> {
        // SAFETY: the caller's promise.
        let folding =
            self.folding(goal, &data, unsafe { Operator::of_function(function, size_of::<T>()) })?;
        let (call, _, root) = goal.describe();
        Ok(Plan::new(Signature::of::<T>(call, data.output.len()).root(root).op(None), Task::Fold(folding)))
    }

    /// A reduction that keeps its function, so that it can be started. Rank 0 gets `first`, if there is one.
    pub(in crate::api) fn plan_keeping<'a, T: Pod>(
        &self,
        goal: Goal,
        data: Operands<'a, T>,
        first: Option<T>,
        combine: impl Fn(T, T) -> T + Copy + Send + 'a,
    ) -> Result<Plan<'a>> {
        let (function, output, first) =
            (Rc::new(kernel_of(combine)), data.output, first.filter(|_| self.rank() == 0));
        // SAFETY: the epilogue keeps the function.
        Ok(unsafe { self.plan_with(goal, data, &*function) }?.then(move || {
            let _kept = &function;
            // SAFETY: the output is borrowed for `'a`, and the task is over.
            first.inspect(|&first| unsafe { &mut *output }.fill(first));
        }))
    }

    /// Blocks that are as even as they can be are padded and scattered. Otherwise padding could multiply the traffic by the
    /// number of ranks, so each rank takes its block out of an all-reduce, which at most doubles it.
    pub(in crate::api) fn plan_reduce_scatter_varying<'a, T: Operand>(
        &self,
        all: &'a [T],
        counts: &[usize],
        mine: &'a mut [T],
        op: Op,
    ) -> Result<Plan<'a>> {
        let (call, len, size) = (Call::ReduceScatterVarying, size_of_val(all), self.size());
        let operator = self.operator::<T>(call, op)?;
        self.check_all_and_mine(call, counts, all.len(), mine.len())?;
        self.caller().enter(Operation::ReduceScatter, len)?;
        let (longest, mut hasher) = (all.len().div_ceil(size), DefaultHasher::new());
        let (is_even, block) = (counts.iter().all(|&count| count <= longest), longest * size_of::<T>());
        counts.iter().for_each(|count| (count * size_of::<T>()).hash(&mut hasher));
        // Ranks that agree on the length and the lowest bit lay out their rounds alike, whatever their counts.
        let signature =
            Signature::reducing::<T>(call, all.len(), op).digest(hasher.finish() << 1 | u64::from(is_even));
        let mut folding = Folding::new(operator, Goal::All, all.as_ptr().cast(), ptr::null_mut(), len);
        let start_of = |rank| counts[..rank].iter().sum::<usize>() * size_of::<T>();
        let is_padded = is_even && block * size != len;
        let mut scratch =
            self.scratch(call, if is_even { block + usize::from(is_padded) * block * size } else { len })?;
        if is_even {
            (folding.goal, folding.len) = (Goal::Scatter, block * size);
        }
        if is_padded {
            let (padded, mut from) = (scratch.as_mut_ptr().wrapping_add(block), folding.input);
            for (rank, bytes) in counts.iter().map(|count| count * size_of::<T>()).enumerate() {
                // SAFETY: the counts add up to `all`, and none is longer than a block.
                unsafe { padded.add(rank * block).copy_from_nonoverlapping(from, bytes) };
                from = from.wrapping_add(bytes);
            }
            folding.input = padded;
        }
        let start = if is_even { 0 } else { start_of(self.rank()) };
        // SAFETY: the scratch memory begins with room for the fold's output, and `mine` lies in that from `start`.
        Ok(unsafe { plan_through((scratch, start), (signature, folding), mine) })
    }

    fn scratch(&self, call: Call, len: usize) -> Result<Vec<u8>> {
        bytemuck::allocation::try_zeroed_vec(len).map_err(|()| {
            let refusal =
                self.collectives().refuse(call, format!("no memory for {len} bytes of partial results"));
            Error::out_of_memory(refusal.to_string())
        })
    }
}

/// Has a fold write to the start of `scratch`, and then fills `output` from the bytes at `start`.
///
/// # Safety
/// The scratch memory has room for both, and `output` is borrowed for `'a`.
unsafe fn plan_through<'a, T: Operand>(
    (mut scratch, start): (Vec<u8>, usize),
    (signature, folding): (Signature, Folding),
    output: *mut [T],
) -> Plan<'a> {
    Plan::new(signature, Task::Fold(Folding { output: scratch.as_mut_ptr(), ..folding })).then(move || {
        let (result, to) = (&scratch[start..][..output.len() * size_of::<T>()], output.cast::<u8>());
        // SAFETY: the caller's promise. Any bytes are a `T`, or else 0 and 1 are.
        unsafe {
            match is_bool::<T>() {
                true => result.iter().enumerate().for_each(|(index, byte)| to.add(index).write(byte & 1)),
                false => to.copy_from_nonoverlapping(result.as_ptr(), result.len()),
            }
        }
    })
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
