//! Reductions of integers, which wrap.

use std::cmp::Ordering;

use super::arithmetic::{Arithmetic, Order, Ordered, Reduce};
use super::kernel::{Kernel, scalar, vector_kernel};
use super::{Op, Simd};

/// Vector units have no 128-bit lanes.
macro_rules! scalar_kernel {
    ($type:ty, $op:expr, $simd:expr) => {{
        let _ = $simd;
        scalar::<$type, { $op as usize }>
    }};
}

/// `$bits` is the unsigned type of the same width. Only `Min` and `Max` depend on the sign, so the other
/// operators share its kernels.
macro_rules! integers {
    ($kernel:ident: $($type:ty as $bits:ty),*) => {$(
        impl Reduce for $type {}
        impl Ordered for $type {}

        impl Arithmetic for $type {
            #[inline]
            fn supports(_: Op) -> bool {
                true
            }

            #[inline(always)]
            fn combine(op: Op, left: Self, right: Self) -> Self {
                match op {
                    Op::Sum => left.wrapping_add(right),
                    Op::Prod => left.wrapping_mul(right),
                    Op::Min => left.min(right),
                    Op::Max => left.max(right),
                    Op::And => left & right,
                    Op::Or => left | right,
                    Op::Xor => left ^ right,
                }
            }

            #[inline]
            fn identity(op: Op) -> Self {
                match op {
                    Op::Sum | Op::Or | Op::Xor => 0,
                    Op::Prod => 1,
                    Op::Min => Self::MAX,
                    Op::Max => Self::MIN,
                    Op::And => !0,
                }
            }

            fn kernel(op: Op, simd: Simd) -> Kernel {
                const { assert!(size_of::<$type>() == size_of::<$bits>()) };
                match op {
                    Op::Sum => $kernel!($bits, Op::Sum, simd),
                    Op::Prod => $kernel!($bits, Op::Prod, simd),
                    Op::Min => $kernel!($type, Op::Min, simd),
                    Op::Max => $kernel!($type, Op::Max, simd),
                    Op::And => $kernel!($bits, Op::And, simd),
                    Op::Or => $kernel!($bits, Op::Or, simd),
                    Op::Xor => $kernel!($bits, Op::Xor, simd),
                }
            }
        }

        impl Order for $type {
            #[inline]
            fn is_unordered(self) -> bool {
                false
            }

            #[inline]
            fn order(self, other: Self) -> Ordering {
                self.cmp(&other)
            }
        }
    )*};
}

integers!(vector_kernel: u8 as u8, u16 as u16, u32 as u32, u64 as u64, usize as u64);
integers!(vector_kernel: i8 as u8, i16 as u16, i32 as u32, i64 as u64, isize as u64);
integers!(scalar_kernel: u128 as u128, i128 as u128);
