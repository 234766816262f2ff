//! The operators of integers, real floats and complex numbers, as a table for each kind.
//!
//! Integers wrap. Processors return the payload of one NaN operand or the other, and the compiler may swap the
//! operands of each loop differently. So every NaN result is replaced by the canonical one: positive, quiet,
//! with no payload. Nothing here branches, which lets the kernels vectorise.

use std::cmp::Ordering;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
use num_complex::Complex;

use super::arithmetic::{Arithmetic, Lanes, Order, Ordered, Reduce, unsupported};
use super::halves::{BF16, F16, Widening, converting_kernel, narrow_bf16, widen_bf16};
use super::kernel::{Kernel, scalar_kernel, vector_kernel};
use super::{Op, Simd};

/// Makes `$type` a [`Reduce`]. A row is an operator, its identity, its kernel with the type that this is
/// compiled for, and one step of its fold.
macro_rules! operators {
    ($type:ty $(, widened by $widening:expr)?, |$left:ident, $right:ident| {
        $($op:ident: $identity:expr, $kernel:ident($lane:ty), $step:expr;)*
    }) => {
        impl Reduce for $type {}

        impl Lanes for $type {
            type ReducedAs = Self;
        }

        impl Arithmetic for $type {
            #[inline]
            fn supports(op: Op) -> bool {
                matches!(op, $(Op::$op)|*)
            }

            #[inline(always)]
            fn combine(op: Op, $left: Self, $right: Self) -> Self {
                match op {
                    $(Op::$op => $step,)*
                    _ => unsupported(op),
                }
            }

            #[inline]
            fn identity(op: Op) -> Self {
                match op {
                    $(Op::$op => $identity,)*
                    _ => unsupported(op),
                }
            }

            fn kernel(op: Op, simd: Simd) -> Kernel {
                $(const { assert!(size_of::<$type>() == size_of::<$lane>()) };)*
                match op {
                    $(Op::$op => $kernel!($lane, Op::$op, simd),)*
                    _ => unsupported(op),
                }
            }

            $(fn widening(op: Op, simd: Simd) -> Option<&'static Widening> {
                $widening(op, simd as usize)
            })?
        }
    };
}

macro_rules! ordered {
    ($($type:ty),* => $is_nan:expr, $compare:ident) => {$(
        impl Ordered for $type {}

        impl Order for $type {
            #[inline]
            fn is_unordered(self) -> bool {
                $is_nan(self)
            }

            #[inline]
            fn order(self, other: Self) -> Ordering {
                self.$compare(&other)
            }
        }
    )*};
}
ordered!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize => |_| false, cmp);
ordered!(f16, bf16, f32, f64 => Self::is_nan, total_cmp);

/// `$bits` is the unsigned type of the same width. Only `Min` and `Max` depend on the sign, so the other
/// operators share its kernels.
macro_rules! integers {
    ($kernel:ident: $($type:ty as $bits:ty),*) => {$(
        operators!($type, |left, right| {
            Sum: 0, $kernel($bits), left.wrapping_add(right);
            Prod: 1, $kernel($bits), left.wrapping_mul(right);
            Min: Self::MAX, $kernel($type), left.min(right);
            Max: Self::MIN, $kernel($type), left.max(right);
            And: !0, $kernel($bits), left & right;
            Or: 0, $kernel($bits), left | right;
            Xor: 0, $kernel($bits), left ^ right;
        });
    )*};
}
integers!(vector_kernel: u8 as u8, u16 as u16, u32 as u32, u64 as u64, usize as u64);
integers!(vector_kernel: i8 as u8, i16 as u16, i32 as u32, i64 as u64, isize as u64);
// Vector units have no 128-bit lanes.
integers!(scalar_kernel: u128 as u128, i128 as u128);

/// A `bool` while it is being reduced: 0 or 1, unless a rank has failed halfway.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(transparent)]
pub struct Flag(u8);

impl Lanes for bool {
    type ReducedAs = Flag;
}

operators!(Flag, |left, right| {
    Min: Self(1), vector_kernel(u8), Self(left.0.min(right.0));
    Max: Self(0), vector_kernel(u8), Self(left.0.max(right.0));
    And: Self(1), vector_kernel(u8), Self(left.0 & right.0);
    Or: Self(0), vector_kernel(u8), Self(left.0 | right.0);
    Xor: Self(0), vector_kernel(u8), Self(left.0 ^ right.0);
});

/// How `$type` is averaged: its partial results are sums, which `$divide` makes results of.
macro_rules! average {
    ($type:ty, $divide:ident) => {
        |op, simd: usize| {
            const fn with(simd: Simd) -> Widening {
                Widening { conversions: None, kernel: vector_kernel!($type, Op::Sum, simd), divide: $divide }
            }
            static ALL: [Widening; 4] =
                [with(Simd::Scalar), with(Simd::Neon), with(Simd::Avx2), with(Simd::Avx512)];
            (op == Op::Avg).then(|| &ALL[simd])
        }
    };
}

/// The floats that the processor computes in, and their complex numbers.
macro_rules! native {
    ($type:ty, $canonical:ident, $divide:ident, $nan:literal) => {
        /// A [`Division`](super::halves::Division).
        pub(super) unsafe fn $divide(out: *mut u8, from: *const u8, len: usize, ranks: u32) {
            let (out, from) = (out.cast::<$type>(), from.cast::<$type>());
            for index in 0..len / size_of::<$type>() {
                // SAFETY: the caller's promise, and any bits are a float.
                unsafe { out.add(index).write_unaligned($canonical(from.add(index).read_unaligned() / ranks as $type)) };
            }
        }

        #[inline(always)]
        fn $canonical(value: $type) -> $type {
            <$type>::from_bits(if value.is_nan() { $nan } else { value.to_bits() })
        }

        operators!($type, widened by average!($type, $divide), |left, right| {
            Sum: 0.0, vector_kernel($type), $canonical(left + right);
            Avg: 0.0, vector_kernel($type), $canonical((left + right) / 2.0);
            Prod: 1.0, vector_kernel($type), $canonical(left * right);
            // Each selection is one x86 instruction. The two differ only for zeros of both signs, where
            // OR keeps the minus sign and AND drops it, and for NaNs.
            Min: Self::INFINITY, vector_kernel($type), {
                let first = if left < right { left } else { right };
                let second = if right < left { right } else { left };
                let bits = first.to_bits() | second.to_bits();
                Self::from_bits(if left.is_nan() | right.is_nan() { $nan } else { bits })
            };
            Max: Self::NEG_INFINITY, vector_kernel($type), {
                let first = if left > right { left } else { right };
                let second = if right > left { right } else { left };
                let bits = first.to_bits() & second.to_bits();
                Self::from_bits(if left.is_nan() | right.is_nan() { $nan } else { bits })
            };
        });

        operators!(Complex<$type>, widened by average!(Complex<$type>, $divide), |left, right| {
            Avg: Self::new(0.0, 0.0), vector_kernel(Complex<$type>),
                Self::new($canonical((left.re + right.re) / 2.0), $canonical((left.im + right.im) / 2.0));
            Sum: Self::new(0.0, 0.0), vector_kernel(Complex<$type>),
                Self::new($canonical(left.re + right.re), $canonical(left.im + right.im));
            // Rust never fuses a multiplication into an addition, so every kernel rounds alike.
            Prod: Self::new(1.0, 0.0), vector_kernel(Complex<$type>), Self::new(
                $canonical(left.re * right.re - left.im * right.im),
                $canonical(left.re * right.im + left.im * right.re),
            );
        });
    };
}
native!(f32, canonical_f32, divide_f32, 0x7fc0_0000);
native!(f64, canonical_f64, divide_f64, 0x7ff8_0000_0000_0000);

/// The 16-bit floats. They are computed in `f32`, which has more than twice their precision, so rounding
/// twice gives what rounding once would. Both conversions keep the canonical NaN canonical.
macro_rules! short {
    ($type:ty, $nan:literal, $widen:path, $narrow:path, $kernel:ident, $widenings:path) => {
        operators!($type, widened by |op, simd: usize| match op {
            Op::Sum | Op::Avg => Some(&$widenings[simd][0]),
            Op::Prod => Some(&$widenings[simd][1]),
            _ => None,
        }, |left, right| {
            Avg: Self::ZERO, $kernel($type), $narrow(canonical_f32(($widen(left) + $widen(right)) / 2.0));
            Sum: Self::ZERO, $kernel($type), $narrow(canonical_f32($widen(left) + $widen(right)));
            Prod: Self::ONE, $kernel($type), $narrow(canonical_f32($widen(left) * $widen(right)));
            Min: Self::INFINITY, vector_kernel($type),
                Self::from_bits(extreme(left.to_bits(), right.to_bits(), Self::INFINITY.to_bits(), $nan, i16::min));
            Max: Self::NEG_INFINITY, vector_kernel($type),
                Self::from_bits(extreme(left.to_bits(), right.to_bits(), Self::INFINITY.to_bits(), $nan, i16::max));
        });
    };
}
short!(f16, 0x7e00, f16::to_f32, f16::from_f32, converting_kernel, F16);
short!(bf16, 0x7fc0, widen_bf16, narrow_bf16, vector_kernel, BF16);

/// Picks one of two 16-bit floats by comparing them as integers, without widening them.
#[inline(always)]
fn extreme(left: u16, right: u16, infinity: u16, nan: u16, pick: impl Fn(i16, i16) -> i16) -> u16 {
    // Turns sign and magnitude into an integer that sorts the same way, and back.
    let flip = |bits: i16| bits ^ ((bits >> 15) & i16::MAX);
    let picked = flip(pick(flip(left as i16), flip(right as i16))) as u16;
    if (left & 0x7fff).max(right & 0x7fff) > infinity { nan } else { picked }
}
