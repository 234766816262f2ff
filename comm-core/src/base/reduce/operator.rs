//! An operator on runs of elements, and the fold of many runs.
//!
//! Ranks are folded in pairs of neighbours, then pairs of those, and so on. A scan folds them from left to right.
//! Between its steps a fold has *partial results*. For sums and products of `f16` and `bf16` those are `f32`, so that the
//! result is rounded once. For an average they are sums.
//! All lengths here are the bytes that the elements have before they are widened.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr;

use super::halves::{Conversion, Widening};
use super::{Arithmetic, Kernel, Op, Operand, Simd};
use crate::base::copy::Copier;
use crate::base::sync::{note_read, note_write};

/// The bytes of an average's elements that are divided at a time.
const RUN: usize = 2 << 10;

/// The user's function, as a [`Kernel`].
type Function<'a> = dyn Fn(*mut u8, *const u8, *const u8, usize) + 'a;

#[derive(Clone, Copy)]
enum Combine {
    BuiltIn(Kernel),
    Function(*const Function<'static>),
}

#[derive(Clone, Copy)]
pub(crate) struct Operator {
    combine: Combine,
    /// The bytes in an element, at least 1.
    pub(crate) element: usize,
    widening: Option<&'static Widening>,
    /// For an average, the number of ranks that go into the results that this rank finishes. Otherwise 0.
    ranks: u32,
}

/// Whether the folds of these two runs of `size` ranks are folded with each other next.
pub(crate) fn are_siblings(left: &Range<usize>, right: &Range<usize>, size: usize) -> bool {
    let width = 2 * left.len();
    left.end == right.start && left.start.is_multiple_of(width) && right.end == size.min(left.start + width)
}

impl Operator {
    /// `T` must support `op`. An average also needs [`over`](Self::over).
    #[inline]
    pub(crate) fn new<T: Operand>(op: Op, simd: Simd) -> Self {
        let (combine, widening) =
            (Combine::BuiltIn(T::ReducedAs::kernel(op, simd)), T::ReducedAs::widening(op, simd));
        Self { combine, element: size_of::<T::ReducedAs>(), widening, ranks: (op == Op::Avg).into() }
    }

    /// The same for a result that `ranks` go into.
    #[inline]
    pub(crate) fn over(self, ranks: usize) -> Self {
        Self { ranks: if self.ranks == 0 { 0 } else { ranks.max(1) as u32 }, ..self }
    }

    /// # Safety
    /// The operator is used only while `function` lives, and on this thread unless that is `Send`.
    pub(crate) unsafe fn of_function(function: &Function<'_>, element: usize) -> Self {
        // SAFETY: only the lifetime changes, for which the caller answers.
        let function =
            unsafe { std::mem::transmute::<*const Function<'_>, *const Function<'static>>(function) };
        Self { combine: Combine::Function(function), element: element.max(1), widening: None, ranks: 0 }
    }

    /// Whether ranks may be folded out of their order.
    pub(crate) fn commutes(&self) -> bool {
        matches!(self.combine, Combine::BuiltIn(_))
    }

    /// Whether its partial results are not yet elements.
    #[inline]
    pub(crate) fn is_widened(&self) -> bool {
        self.widening.is_some()
    }

    /// The bytes of the partial results for `len` bytes of elements.
    #[inline]
    pub(crate) fn widened(&self, len: usize) -> usize {
        len << usize::from(self.conversions().is_some())
    }

    #[inline]
    fn conversions(&self) -> Option<[Conversion; 2]> {
        self.widening?.conversions
    }

    /// Folding this many bytes from all ranks at a time keeps the partial results in the first-level cache.
    #[inline]
    pub(crate) fn strip(&self) -> usize {
        ((8 << 10) / self.widened(self.element)).max(1) * self.element
    }

    /// Combines elements. That rounds and averages, so it may only be the one step of a fold.
    ///
    /// # Safety
    /// All three are valid for `len` bytes of whole elements. `out` may equal either operand and does not otherwise
    /// overlap them.
    #[inline]
    unsafe fn combine(&self, out: *mut u8, left: *const u8, right: *const u8, len: usize) {
        note_read(left, len);
        note_read(right, len);
        note_write(out, len);
        // A short division is several times as fast.
        let count = u32::try_from(len)
            .map_or_else(|_| len / self.element, |len| (len / self.element as u32) as usize);
        // SAFETY: the caller's promise is the kernel's requirement, and `of_function` has its own.
        unsafe {
            match self.combine {
                Combine::BuiltIn(kernel) => kernel(out, left, right, count),
                Combine::Function(function) => (*function)(out, left, right, len / self.element),
            }
        }
    }

    /// # Safety
    /// As for [`combine`](Self::combine), with partial results.
    #[inline]
    pub(crate) unsafe fn combine_partials(
        &self,
        out: *mut u8,
        left: *const u8,
        right: *const u8,
        len: usize,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.widening {
                Some(widening) => (widening.kernel)(out, left, right, len >> self.element.trailing_zeros()),
                None => self.combine(out, left, right, len),
            }
        }
    }

    /// Makes partial results of elements.
    ///
    /// # Safety
    /// Both are valid for their lengths. They do not overlap, or are the same and the operator is not widened.
    pub(crate) unsafe fn widen(&self, out: *mut u8, from: *const u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { Self::convert(self.conversions().map(|[widen, _]| widen), out, from, len) }
    }

    /// Makes elements of partial results.
    ///
    /// # Safety
    /// As for [`widen`](Self::widen).
    pub(crate) unsafe fn narrow(&self, out: *mut u8, from: *const u8, len: usize) {
        let narrow = self.conversions().map(|[_, narrow]| narrow);
        // SAFETY: the caller's promise, and the quotients have room for the partial results of a run.
        unsafe {
            let Some(widening) = self.widening.filter(|_| self.ranks > 1) else {
                return Self::convert(narrow, out, from, len);
            };
            let mut quotients = MaybeUninit::<[u8; 2 * RUN]>::uninit();
            for at in (0..len).step_by(RUN) {
                let (quotients, len) = (quotients.as_mut_ptr().cast(), RUN.min(len - at));
                (widening.divide)(quotients, from.add(self.widened(at)), self.widened(len), self.ranks);
                Self::convert(narrow, out.add(at), quotients, len);
            }
        }
    }

    /// Sets row `r` of `rows`, which lie `stride` bytes apart, to the partial result of the operands up to `r`.
    ///
    /// # Safety
    /// There are `count` rows, apart from the operands, and all are valid for their lengths.
    pub(crate) unsafe fn scan(
        &self,
        (rows, stride): (*mut u8, usize),
        len: usize,
        count: usize,
        operand: impl Fn(usize) -> *const u8,
    ) {
        for index in 0..count {
            // SAFETY: the caller's promise.
            unsafe {
                let (row, mut right) = (rows.add(index * stride), operand(index));
                if index == 0 || self.is_widened() {
                    self.widen(row, right, len);
                    right = row;
                }
                if index > 0 {
                    self.combine_partials(row, row.sub(stride), right, len);
                }
            }
        }
    }

    /// # Safety
    /// As for [`widen`](Self::widen).
    unsafe fn convert(conversion: Option<Conversion>, out: *mut u8, from: *const u8, len: usize) {
        note_read(from, len);
        // SAFETY: the caller's promise.
        unsafe {
            match conversion {
                Some(conversion) => conversion(out, from, len / 2),
                None if out.cast_const() == from => {}
                None => ptr::copy_nonoverlapping(from, out, len),
            }
        }
    }
}

/// What a fold takes and gives, where that is not elements that are folded in pairs.
#[derive(Clone, Copy, Default)]
pub(crate) struct Form {
    pub(crate) is_left_to_right: bool,
    pub(crate) takes_partials: bool,
    pub(crate) gives_partials: bool,
}

/// What folds work with.
pub(crate) struct Folder {
    pub(crate) copier: Copier,
    scratch: Vec<u8>,
}

impl Folder {
    pub(crate) fn new(copier: Copier) -> Self {
        Self { copier, scratch: Vec::new() }
    }

    /// Sets `out` to the fold of `count` operands, at least one.
    ///
    /// # Safety
    /// `out` and each operand are valid for `len` bytes of whole elements, or for their partial results. `out` overlaps
    /// no operand, except that it may be one if both are of the same kind.
    #[inline(always)]
    pub(crate) unsafe fn fold(
        &mut self,
        op: &Operator,
        form: Form,
        (out, len): (*mut u8, usize),
        count: usize,
        operand: impl Fn(usize) -> *const u8,
    ) {
        let is_plain = !op.is_widened() || !(form.takes_partials || form.gives_partials);
        // SAFETY: the caller's promise.
        unsafe {
            match count {
                1 if is_plain && out.cast_const() == operand(0) => {}
                1 if is_plain => self.copier.copy(out, operand(0), len),
                2 if is_plain => op.combine(out, operand(0), operand(1), len),
                _ => self.fold_strips(op, form, (out, len), count, &operand),
            }
        }
    }

    /// # Safety
    /// As for [`fold`](Self::fold).
    unsafe fn fold_strips(
        &mut self,
        op: &Operator,
        form: Form,
        (out, len): (*mut u8, usize),
        count: usize,
        operand: &dyn Fn(usize) -> *const u8,
    ) {
        let strip = op.strip().min(len).max(1);
        let room = op.widened(strip);
        let scratch = reserve(&mut self.scratch, (count.ilog2() as usize + 2) * room);
        let offset = |is_partial, at| if is_partial { op.widened(at) } else { at };
        for at in (0..len).step_by(strip) {
            let (len, out) = (strip.min(len - at), out.wrapping_add(offset(form.gives_partials, at)));
            let last = if op.is_widened() && !form.gives_partials { scratch } else { out };
            // A stack of partial results. Each lies in its own room of the scratch memory, or is still an operand.
            let (mut stack, mut depth) = ([ptr::null(); 32], 0);
            // SAFETY: the caller's promise. `out` may be an operand, so it is written last.
            unsafe {
                for index in 0..count {
                    stack[depth] = operand(index).add(offset(form.takes_partials, at));
                    if op.conversions().is_some() && !form.takes_partials {
                        op.widen(scratch.add(depth * room), stack[depth], len);
                        stack[depth] = scratch.add(depth * room);
                    }
                    let is_last = index + 1 == count;
                    let steps =
                        if is_last || form.is_left_to_right { depth } else { index.trailing_ones() as usize };
                    for _ in 0..steps {
                        depth -= 1;
                        let into = if is_last && depth == 0 { last } else { scratch.add(depth * room) };
                        op.combine_partials(into, stack[depth], stack[depth + 1], len);
                        stack[depth] = into;
                    }
                    depth += 1;
                }
                if !form.gives_partials {
                    op.narrow(out, stack[0], len);
                } else if stack[0] != out {
                    self.copier.copy(out, stack[0], op.widened(len));
                }
            }
        }
    }
}

/// A pointer to at least `len` bytes of `buffer`.
#[inline]
pub(crate) fn reserve(buffer: &mut Vec<u8>, len: usize) -> *mut u8 {
    if buffer.len() < len {
        buffer.resize(len, 0);
    }
    buffer.as_mut_ptr()
}
