//! Reductions of real floats, with one NaN and an order between the zeros.
//!
//! Processors return the payload of one NaN operand or the other, and the compiler may swap the operands
//! of each loop differently. So every NaN result is replaced by the canonical one: positive, quiet,
//! with no payload. Nothing here branches, which lets the kernels vectorise.

use std::cmp::Ordering;

use half::{bf16, f16};

use super::arithmetic::{Arithmetic, Order, Ordered, Reduce, unsupported};
use super::half_kernels::f16_kernel;
use super::kernel::{Kernel, vector_kernel};
use super::operator::Widening;
use super::widening::{BF16, F16, choose};
use super::{Op, Simd};

/// The four operators of a real float.
pub(super) trait Real: Copy {
    fn sum(self, other: Self) -> Self;
    fn product(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
}

/// The floats that the processor computes in.
macro_rules! native {
    ($($type:ty: $nan:literal),*) => {$(
        impl Real for $type {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                let sum = self + other;
                Self::from_bits(if sum.is_nan() { $nan } else { sum.to_bits() })
            }

            #[inline(always)]
            fn product(self, other: Self) -> Self {
                let product = self * other;
                Self::from_bits(if product.is_nan() { $nan } else { product.to_bits() })
            }

            // Each selection is one x86 instruction. The two differ only for zeros of both signs, where
            // OR keeps the minus sign and AND drops it, and for NaNs.
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                let first = if self < other { self } else { other };
                let second = if other < self { other } else { self };
                let bits = first.to_bits() | second.to_bits();
                Self::from_bits(if self.is_nan() | other.is_nan() { $nan } else { bits })
            }

            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                let first = if self > other { self } else { other };
                let second = if other > self { other } else { self };
                let bits = first.to_bits() & second.to_bits();
                Self::from_bits(if self.is_nan() | other.is_nan() { $nan } else { bits })
            }
        }
    )*};
}
native!(f32: 0x7fc0_0000, f64: 0x7ff8_0000_0000_0000);

/// The 16-bit floats. They are computed in `f32`, which has more than twice their precision, so rounding
/// twice gives what rounding once would. Both conversions keep the canonical NaN canonical.
macro_rules! short {
    ($($type:ty: $nan:literal, $widen:path, $narrow:path);*) => {$(
        impl Real for $type {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                $narrow($widen(self).sum($widen(other)))
            }

            #[inline(always)]
            fn product(self, other: Self) -> Self {
                $narrow($widen(self).product($widen(other)))
            }

            #[inline(always)]
            fn least(self, other: Self) -> Self {
                let bits = extreme(self.to_bits(), other.to_bits(), Self::INFINITY.to_bits(), $nan, i16::min);
                Self::from_bits(bits)
            }

            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                let bits = extreme(self.to_bits(), other.to_bits(), Self::INFINITY.to_bits(), $nan, i16::max);
                Self::from_bits(bits)
            }
        }
    )*};
}
short!(f16: 0x7e00, f16::to_f32, f16::from_f32; bf16: 0x7fc0, widen_bf16, narrow_bf16);

/// Picks one of two 16-bit floats by comparing them as integers, without widening them.
#[inline(always)]
fn extreme(left: u16, right: u16, infinity: u16, nan: u16, pick: impl Fn(i16, i16) -> i16) -> u16 {
    // Turns sign and magnitude into an integer that sorts the same way, and back.
    let flip = |bits: i16| bits ^ ((bits >> 15) & i16::MAX);
    let picked = flip(pick(flip(left as i16), flip(right as i16))) as u16;
    if (left & 0x7fff).max(right & 0x7fff) > infinity { nan } else { picked }
}

/// `bf16::to_f32` without its branch for NaNs.
#[inline(always)]
pub(super) fn widen_bf16(value: bf16) -> f32 {
    f32::from_bits((value.to_bits() as u32) << 16)
}

/// Rounds to nearest, ties to even. A NaN that it is given must be canonical or a widened `bf16`.
#[inline(always)]
pub(super) fn narrow_bf16(value: f32) -> bf16 {
    let bits = value.to_bits();
    bf16::from_bits(((bits + 0x7fff + ((bits >> 16) & 1)) >> 16) as u16)
}

/// `f16` needs conversion instructions that the compiler does not find by itself.
macro_rules! converting_kernel {
    ($type:ty, $op:expr, $simd:expr) => {
        f16_kernel::<{ $op as usize }>($simd)
    };
}

macro_rules! floats {
    ($($type:ty: $zero:expr, $one:expr, $rounding_kernel:ident $(, $widening:path)?);* $(;)?) => {$(
        impl Reduce for $type {}
        impl Ordered for $type {}

        impl Arithmetic for $type {
            #[inline]
            fn supports(op: Op) -> bool {
                matches!(op, Op::Sum | Op::Prod | Op::Min | Op::Max)
            }

            #[inline(always)]
            fn combine(op: Op, left: Self, right: Self) -> Self {
                match op {
                    Op::Sum => left.sum(right),
                    Op::Prod => left.product(right),
                    Op::Min => left.least(right),
                    Op::Max => left.greatest(right),
                    _ => unsupported(op),
                }
            }

            #[inline]
            fn identity(op: Op) -> Self {
                match op {
                    Op::Sum => $zero,
                    Op::Prod => $one,
                    Op::Min => Self::INFINITY,
                    Op::Max => Self::NEG_INFINITY,
                    _ => unsupported(op),
                }
            }

            fn kernel(op: Op, simd: Simd) -> Kernel {
                match op {
                    Op::Sum => $rounding_kernel!($type, Op::Sum, simd),
                    Op::Prod => $rounding_kernel!($type, Op::Prod, simd),
                    Op::Min => vector_kernel!($type, Op::Min, simd),
                    Op::Max => vector_kernel!($type, Op::Max, simd),
                    _ => unsupported(op),
                }
            }

            $(fn widening(op: Op, simd: Simd) -> Option<&'static Widening> {
                choose(&$widening, op, simd)
            })?
        }

        impl Order for $type {
            #[inline]
            fn is_unordered(self) -> bool {
                self.is_nan()
            }

            #[inline]
            fn order(self, other: Self) -> Ordering {
                self.total_cmp(&other)
            }
        }
    )*};
}
floats! {
    f16: f16::ZERO, f16::ONE, converting_kernel, F16;
    bf16: bf16::ZERO, bf16::ONE, vector_kernel, BF16;
    f32: 0.0, 1.0, vector_kernel;
    f64: 0.0, 1.0, vector_kernel;
}
