//! A value with its index, for finding where a minimum or a maximum lies.

use std::cmp::Ordering;
use std::fmt;

use bytemuck::{Pod, Zeroable};

use super::arithmetic::{Arithmetic, Lanes, Ordered, Reduce, unsupported};
use super::kernel::{Kernel, scalar};
use super::{Op, Simd};

/// A value and an index of your choice, such as a rank or a position in a distributed array.
///
/// Reduced with [`Op::Min`] or [`Op::Max`], it gives the extreme value and the lowest index that came with
/// that value. A NaN beats every number, and again the lowest index wins.
///
/// ```
/// use comm_core::Indexed;
///
/// let hottest = Indexed::new(451.0_f32, 7);
/// assert_eq!((hottest.value(), hottest.index()), (451.0, 7));
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C, packed)]
pub struct Indexed<T: Ordered> {
    value: T,
    index: u64,
}

// SAFETY: both fields are `Zeroable`.
unsafe impl<T: Ordered> Zeroable for Indexed<T> {}
// SAFETY: both fields are `Pod`, and `repr(C, packed)` leaves no padding.
unsafe impl<T: Ordered> Pod for Indexed<T> {}

impl<T: Ordered> Indexed<T> {
    /// Pairs a value with its index.
    pub const fn new(value: T, index: usize) -> Self {
        Self { value, index: index as u64 }
    }

    /// The value.
    pub const fn value(self) -> T {
        self.value
    }

    /// The index.
    pub const fn index(self) -> usize {
        self.index as usize
    }
}

impl<T: Ordered + fmt::Debug> fmt::Debug for Indexed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Indexed").field("value", &self.value()).field("index", &self.index()).finish()
    }
}

impl<T: Ordered> Reduce for Indexed<T> {}

impl<T: Ordered> Lanes for Indexed<T> {
    type ReducedAs = Self;
}

impl<T: Ordered> Arithmetic for Indexed<T> {
    #[inline]
    fn supports(op: Op) -> bool {
        matches!(op, Op::Min | Op::Max)
    }

    #[inline]
    fn combine(op: Op, left: Self, right: Self) -> Self {
        // `Less` means that the left value wins.
        let winner = match (left.value().is_unordered(), right.value().is_unordered()) {
            (false, false) if op == Op::Min => left.value().order(right.value()),
            (false, false) => right.value().order(left.value()),
            (left_is_nan, right_is_nan) => right_is_nan.cmp(&left_is_nan),
        };
        let index = match winner {
            Ordering::Less => left.index(),
            Ordering::Equal => left.index().min(right.index()),
            Ordering::Greater => right.index(),
        };
        Self::new(T::combine(op, left.value, right.value), index)
    }

    #[inline]
    fn identity(op: Op) -> Self {
        Self::new(T::identity(op), usize::MAX)
    }

    fn kernel(op: Op, _: Simd) -> Kernel {
        // Packed pairs of unequal widths do not fit vector lanes.
        match op {
            Op::Min => scalar::<Self, { Op::Min as usize }>,
            Op::Max => scalar::<Self, { Op::Max as usize }>,
            _ => unsupported(op),
        }
    }
}
