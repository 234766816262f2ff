//! Reductions among ranks that have all mapped each other. Each element is folded in one launch, so no partial result is stored.

use comm_core::{Error, Op, Result};

use super::mapped::{Round, SHORT};
use super::{Agreed, Number};
use crate::heap::Location;
use crate::kernels::{self, FOLD_INPUTS, Fold, Kernel, ONE_SHOT_BYTES, ONE_SHOT_LEVELS, OneShot, TwoShot};
use crate::local::Span;

/// A type and an operator, as kernels number them.
#[derive(Clone, Copy)]
pub(super) struct Arithmetic {
    element: u32,
    op: u32,
}

impl Arithmetic {
    pub(super) fn of<T: Number>(operation: &'static str, op: Op) -> Result<Self> {
        match kernels::operator(op).filter(|_| T::supports(op)) {
            Some(op) => Ok(Self { element: T::ELEMENT as u32, op }),
            None if op == Op::Avg => Err(Error::invalid(operation, "GPUs have no Avg; use Sum, and divide")),
            None => Err(Error::invalid(
                operation,
                format!("{op} does not apply to {}", std::any::type_name::<T>()),
            )),
        }
    }
}

impl Agreed<'_> {
    pub(super) fn reduce_scatter(&self, how: Arithmetic) -> Result<()> {
        self.rounds(self.folds_directly(), |round| {
            self.fold(how, self.target(round, 0), |rank| round.source(rank, self.gpu.rank()))
        })
    }

    pub(super) fn all_reduce(&self, how: Arithmetic) -> Result<()> {
        let (gpu, data) = (self.gpu, self.buffers.input);
        match (gpu.size(), self.spins, self.common_location()) {
            (1, ..) => Ok(()),
            (size, true, _) if data.bytes <= ONE_SHOT_BYTES && size <= 1 << ONE_SHOT_LEVELS => {
                self.one_shot(how)
            }
            (_, true, Some(location)) => self.two_shot(how, location, data.bytes),
            (_, true, None) => self.bounced(|round, location| {
                self.two_shot(how, location, round.bytes)?;
                self.copy(self.target(round, 0), round.source(gpu.rank(), 0))
            }),
            _ if data.bytes <= SHORT => self
                .rounds(false, |round| self.fold(how, self.target(round, 0), |rank| round.source(rank, 0))),
            _ => self.rounds(self.folds_directly(), |round| self.by_slices(how, round)),
        }
    }

    /// Where the input is in the heap, if that is the same on all ranks.
    fn common_location(&self) -> Option<Location> {
        self.calls[0].input().filter(|&first| self.calls.iter().all(|call| call.input() == Some(first)))
    }

    /// Whether to fold the inputs where they are. A large team's operands must be the parts of one array.
    fn folds_directly(&self) -> bool {
        self.is_direct() && (self.gpu.size() <= FOLD_INPUTS || self.common_location().is_some())
    }

    /// Each rank folds one slice, and then reads the others'.
    fn by_slices(&self, how: Arithmetic, round: &Round) -> Result<()> {
        let (me, output) = (self.gpu.rank(), self.target(round, 0));
        let width = round.bytes.div_ceil(self.gpu.size()).next_multiple_of(256);
        let slice = |whole: Span, rank: usize| whole.part((rank * width).min(round.bytes), width);
        self.fold(how, slice(output, me), |rank| slice(round.source(rank, 0), me))?;
        self.copy(slice(round.source(me, 0), me), slice(output, me))?;
        self.barrier()?;
        self.ranks()
            .skip(1)
            .try_for_each(|rank| self.copy(slice(output, rank), slice(round.source(rank, 0), rank)))
    }

    fn fold(
        &self,
        Arithmetic { element, op }: Arithmetic,
        output: Span,
        operand: impl Fn(usize) -> Span,
    ) -> Result<()> {
        let (gpu, Span { start, bytes }) = (self.gpu, output);
        if bytes == 0 {
            return Ok(());
        }
        let count = gpu.size() as u64;
        let mut fold = Fold { count, output: start, bytes: bytes as u64, element, op, ..Fold::default() };
        if let Some(inputs) = fold.inputs.get_mut(..gpu.size()) {
            inputs.iter_mut().enumerate().for_each(|(rank, input)| *input = operand(rank).start);
        } else {
            let location = gpu.heap.borrow().directory().locate(operand(gpu.rank()));
            fold.array = self.array_at(location.expect("peers read only the heap"), bytes);
        }
        // SAFETY: the operands are mapped, and as long as the output. Those of a large team are at one location.
        unsafe { gpu.kernels.run(Kernel::Fold, bytes, &fold, self.call.stream) }
    }

    fn array_at(&self, location: Location, bytes: usize) -> kernels::Array {
        self.gpu.heap.borrow().directory().view(location, bytes).expect("this rank has data there")
    }

    fn one_shot(&self, Arithmetic { element, op }: Arithmetic) -> Result<()> {
        let (gpu, Span { start, bytes }) = (self.gpu, self.buffers.input);
        let (team, epoch) = (self.call.team, gpu.pool.one_shots.next());
        let call = OneShot { team, epoch, input: start, output: start, bytes: bytes as u64, element, op };
        // SAFETY: every rank is mapped and makes the same call, and the data is short enough.
        unsafe { gpu.kernels.run(Kernel::OneShot, bytes, &call, self.call.stream) }
    }

    fn two_shot(
        &self,
        Arithmetic { element, op }: Arithmetic,
        location: Location,
        bytes: usize,
    ) -> Result<()> {
        let (gpu, data) = (self.gpu, self.array_at(location, bytes));
        let (team, epoch) = (self.call.team, gpu.pool.barriers.next());
        let call = TwoShot { team, epoch, input: data, output: data, bytes: bytes as u64, element, op };
        let sized_for = bytes.min(Kernel::two_shot_bytes(gpu.peers.multiprocessors));
        // SAFETY: every rank is mapped and makes the same call, with its data at that location.
        unsafe { gpu.kernels.run(Kernel::TwoShot, sized_for, &call, self.call.stream) }
    }
}
