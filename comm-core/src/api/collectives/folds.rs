//! The plans of reductions.

use std::any::TypeId;
use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ptr;

use bytemuck::Pod;

use super::plan::{Buffers, Plan};
use crate::base::reduce::{Arithmetic, Element, Flag, Op, Operand, Operator};
use crate::base::statistics::Operation;
use crate::collective::{Attachment, Call, Folding, Goal, Signature, Task};
use crate::{Error, Result, Team};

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
    fn folding<T>(&self, goal: Goal, Buffers { input, output }: Buffers<T>, op: Operator) -> Result<Folding> {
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
    pub(super) fn plan_fold<T: Operand>(
        &self,
        goal: Goal,
        data: Buffers<T>,
        op: Op,
    ) -> Result<Plan<Scratch<T>>> {
        /// # Safety
        /// There are `len` bytes of elements at `data`.
        unsafe fn fill<T: Arithmetic>(data: *mut u8, len: usize, op: Op) {
            // SAFETY: the caller's promise.
            unsafe { std::slice::from_raw_parts_mut(data.cast(), len / size_of::<T>()) }
                .fill(T::identity(op));
        }
        let (call, _, root) = goal.describe();
        let mut folding = self.folding(goal, data, self.operator::<T>(call, op)?)?;
        if goal == Goal::ExclusiveScan {
            folding.identity = Some((fill::<T::ReducedAs>, op));
        }
        let len = if goal == Goal::Scatter { data.output.len() } else { data.input.len() };
        let signature = Signature::reducing::<T>(call, len, op).root(root);
        let mut attachment = None;
        // A call that fails may leave any bytes in its output.
        if is_bool::<T>() && goal.root().is_none_or(|root| root == self.rank()) {
            let mut bytes = self.scratch(call, len * size_of::<T>())?;
            folding.output = bytes.as_mut_ptr();
            attachment = Some(Scratch { bytes, start: 0, output: data.output, pad: RefCell::default() });
        }
        Ok(Plan { signature, task: Task::Fold(folding), attachment })
    }

    /// A reduction with a function. Rank 0 gets `first`, if there is one.
    #[inline(always)]
    pub(super) fn plan_with<T: Pod>(
        &self,
        goal: Goal,
        data: Buffers<T>,
        combine: impl Fn(T, T) -> T,
        first: Option<T>,
    ) -> Result<Plan<impl Attachment>> {
        let kernel = move |out: *mut u8, left: *const u8, right: *const u8, count| {
            let (out, left, right) = (out.cast::<T>(), left.cast::<T>(), right.cast::<T>());
            for index in 0..count {
                // SAFETY: a fold gives so many elements at each, and any bytes are a `T`.
                let [left, right] = [left, right].map(|start| unsafe { start.add(index).read_unaligned() });
                // SAFETY: likewise.
                unsafe { out.add(index).write_unaligned(combine(left, right)) };
            }
        };
        let function = Function { kernel, first: first.filter(|_| self.rank() == 0), output: data.output };
        let (task, (call, _, root)) =
            (Task::Fold(self.folding(goal, data, function.operator())?), goal.describe());
        let signature = Signature::of::<T>(call, data.output.len()).root(root).op(None);
        Ok(Plan { signature, task, attachment: Some(function) })
    }

    /// Blocks that are as even as they can be are padded and scattered. Otherwise padding could multiply the traffic by the
    /// number of ranks, so each rank takes its block out of an all-reduce, which at most doubles it.
    pub(super) fn plan_fold_varying<T: Operand>(
        &self,
        goal: Goal,
        Buffers { input: all, output: mine }: Buffers<T>,
        counts: &[usize],
        op: Op,
    ) -> Result<Plan<Scratch<T>>> {
        let (call, len, size) = (Call::ReduceScatterVarying, all.len() * size_of::<T>(), self.size());
        let operator = self.operator::<T>(call, op)?;
        self.check_all_and_mine(call, counts, all.len(), mine.len())?;
        self.caller().enter(Operation::ReduceScatter, len)?;
        let (longest, mut hasher) = (all.len().div_ceil(size), DefaultHasher::new());
        let (is_even, block) = (counts.iter().all(|&count| count <= longest), longest * size_of::<T>());
        counts.iter().for_each(|count| (count * size_of::<T>()).hash(&mut hasher));
        // Ranks that agree on the length and the lowest bit lay out their rounds alike, whatever their counts.
        let signature =
            Signature::reducing::<T>(call, all.len(), op).digest(hasher.finish() << 1 | u64::from(is_even));
        let mut folding = Folding::new(operator, Goal::All, all.cast(), ptr::null_mut(), len);
        let start_of = |rank| counts[..rank].iter().sum::<usize>() * size_of::<T>();
        let is_padded = is_even && block * size != len;
        let mut scratch =
            self.scratch(call, if is_even { block + usize::from(is_padded) * block * size } else { len })?;
        if is_even {
            (folding.goal, folding.len) = (goal, block * size);
        }
        let pad = is_padded.then(|| {
            let (padded, mut from) = (scratch.as_mut_ptr().wrapping_add(block), folding.input);
            let lengths = Vec::from_iter(counts.iter().map(|count| count * size_of::<T>()));
            folding.input = padded;
            Box::new(move || {
                for (rank, bytes) in lengths.into_iter().enumerate() {
                    // SAFETY: the counts add up to `all`, which is still borrowed, and none is longer than a block.
                    unsafe { padded.add(rank * block).copy_from_nonoverlapping(from, bytes) };
                    from = from.wrapping_add(bytes);
                }
            }) as Box<dyn FnOnce()>
        });
        let start = if is_even { 0 } else { start_of(self.rank()) };
        folding.output = scratch.as_mut_ptr();
        let attachment = Some(Scratch { bytes: scratch, start, output: mine, pad: RefCell::new(pad) });
        Ok(Plan { signature, task: Task::Fold(folding), attachment })
    }

    fn scratch(&self, call: Call, len: usize) -> Result<Vec<u8>> {
        bytemuck::allocation::try_zeroed_vec(len).map_err(|()| {
            let refusal =
                self.collectives().refuse(call, format!("no memory for {len} bytes of partial results"));
            Error::out_of_memory(refusal.to_string())
        })
    }
}

/// The user's function, and what the output is filled with afterwards.
struct Function<T, K> {
    kernel: K,
    first: Option<T>,
    output: *mut [T],
}

impl<T, K: Fn(*mut u8, *const u8, *const u8, usize)> Function<T, K> {
    #[inline(always)]
    fn operator(&self) -> Operator {
        // SAFETY: a task runs with the operator that it was attached to last, and ends before its attachment.
        unsafe { Operator::of_function(&self.kernel, size_of::<T>()) }
    }
}

impl<T: Pod, K: Fn(*mut u8, *const u8, *const u8, usize)> Attachment for Function<T, K> {
    #[inline(always)]
    fn attach(&self, task: &mut Task) {
        if let Task::Fold(folding) = task {
            folding.op = self.operator();
        }
    }

    fn finish(&self) {
        // SAFETY: the output is still borrowed, and the task is over.
        self.first.inspect(|&first| unsafe { &mut *self.output }.fill(first));
    }
}

/// Memory that a fold writes to the beginning of. Its output is then filled from the bytes at `start`.
pub(super) struct Scratch<T> {
    bytes: Vec<u8>,
    start: usize,
    output: *mut [T],
    /// Copies the input to later bytes, if the fold reads it there.
    pad: RefCell<Option<Box<dyn FnOnce()>>>,
}

impl<T: Operand> Attachment for Scratch<T> {
    fn must_begin(&self) -> bool {
        self.pad.borrow().is_some()
    }

    fn begin(&self) {
        self.pad.take().into_iter().for_each(|pad| pad());
    }

    fn finish(&self) {
        let (result, to) =
            (&self.bytes[self.start..][..self.output.len() * size_of::<T>()], self.output.cast::<u8>());
        // SAFETY: the output is still borrowed. Any bytes are a `T`, or else 0 and 1 are.
        unsafe {
            match is_bool::<T>() {
                true => result.iter().enumerate().for_each(|(index, byte)| to.add(index).write(byte & 1)),
                false => to.copy_from_nonoverlapping(result.as_ptr(), result.len()),
            }
        }
    }
}

impl Goal {
    #[inline(always)]
    pub(super) fn root(self) -> Option<usize> {
        if let Self::Root(root) = self { Some(root) } else { None }
    }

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
