//! The traits of the types that can be reduced.

use std::cmp::Ordering;

use bytemuck::Pod;

use super::halves::Widening;
use super::kernel::Kernel;
use super::{Op, Simd};

/// A type with built-in reductions. [`Op`] lists the types and the operators of each.
///
/// The trait is sealed. Reduce any other `Pod` type with a function of your own, through `all_reduce_with`
/// and its relatives.
pub trait Reduce: Pod + Send + Sync + Arithmetic {}

/// A [`Reduce`], a `bool`, or an array of `bool`. The trait is sealed.
///
/// `bool` is not `Pod`, since most bytes are no `bool`. So it has reductions, but cannot be sent as it is.
pub trait Operand: Copy + Send + Sync + 'static + Lanes {}

impl<T: Copy + Send + Sync + 'static + Lanes> Operand for T {}

/// A type that is reduced as the numbers that it consists of. Other crates cannot name this trait.
pub trait Lanes {
    /// One of those numbers. Any bytes are valid for the whole type unless this is a `Flag`.
    #[doc(hidden)]
    type ReducedAs: Arithmetic;
}

impl<T: Lanes, const N: usize> Lanes for [T; N] {
    type ReducedAs = T::ReducedAs;
}

impl<T: Reduce, const N: usize> Reduce for [T; N] {}

impl<T: Reduce, const N: usize> Arithmetic for [T; N] {
    #[inline]
    fn supports(op: Op) -> bool {
        T::supports(op)
    }

    #[inline(always)]
    fn combine(op: Op, left: Self, right: Self) -> Self {
        std::array::from_fn(|index| T::combine(op, left[index], right[index]))
    }

    fn identity(op: Op) -> Self {
        [T::identity(op); N]
    }

    fn kernel(op: Op, simd: Simd) -> Kernel {
        T::kernel(op, simd)
    }
}

/// An integer or a real float: a type that [`Indexed`](crate::Indexed) can hold. The trait is sealed.
pub trait Ordered: Reduce + Order {}

/// The operators of one type. Other crates cannot name this trait, which seals [`Reduce`].
///
/// Callers check [`supports`](Self::supports) first: the other functions may panic on any other operator.
pub trait Arithmetic: Pod + Lanes {
    /// Whether the type has the operator.
    #[doc(hidden)]
    fn supports(op: Op) -> bool;

    /// One step of a fold. Every kernel gives these same bits.
    #[doc(hidden)]
    fn combine(op: Op, left: Self, right: Self) -> Self;

    /// The result of a fold over no ranks.
    ///
    /// A fold over some ranks must not start from it: `0.0 + -0.0` loses the sign.
    #[doc(hidden)]
    fn identity(op: Op) -> Self;

    /// The loop that combines whole buffers of its lanes. It may be called only if `simd` is available.
    #[doc(hidden)]
    fn kernel(op: Op, simd: Simd) -> Kernel;

    /// How a fold of several steps avoids rounding or dividing in each, if it must.
    #[doc(hidden)]
    #[inline]
    fn widening(_: Op, _: Simd) -> Option<&'static Widening> {
        None
    }
}

/// The order behind `Min` and `Max`. Other crates cannot name this trait, which seals [`Ordered`].
pub trait Order: Copy {
    /// Whether this is a NaN.
    #[doc(hidden)]
    fn is_unordered(self) -> bool;

    /// Compares two values that are not NaN, with `-0.0` below `0.0`.
    #[doc(hidden)]
    fn order(self, other: Self) -> Ordering;
}

/// Reached only if a caller did not check [`Arithmetic::supports`].
#[cold]
#[track_caller]
pub(super) fn unsupported(op: Op) -> ! {
    unreachable!("{op} was not checked against the element type")
}
