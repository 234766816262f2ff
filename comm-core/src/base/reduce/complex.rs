//! Sums and products of complex numbers.

use num_complex::Complex;

use super::arithmetic::{Arithmetic, Reduce, unsupported};
use super::float::Real;
use super::kernel::{Kernel, vector_kernel};
use super::{Op, Simd};

macro_rules! complex {
    ($($part:ty),*) => {$(
        impl Reduce for Complex<$part> {}

        impl Arithmetic for Complex<$part> {
            #[inline]
            fn supports(op: Op) -> bool {
                matches!(op, Op::Sum | Op::Prod)
            }

            #[inline(always)]
            fn combine(op: Op, left: Self, right: Self) -> Self {
                match op {
                    Op::Sum => Self::new(left.re.sum(right.re), left.im.sum(right.im)),
                    // Rust never fuses a multiplication into an addition, so every kernel rounds alike.
                    Op::Prod => Self::new(
                        (left.re * right.re).sum(-(left.im * right.im)),
                        (left.re * right.im).sum(left.im * right.re),
                    ),
                    _ => unsupported(op),
                }
            }

            #[inline]
            fn identity(op: Op) -> Self {
                Self::new(<$part>::identity(op), 0.0)
            }

            fn kernel(op: Op, simd: Simd) -> Kernel {
                match op {
                    Op::Sum => vector_kernel!(Complex<$part>, Op::Sum, simd),
                    Op::Prod => vector_kernel!(Complex<$part>, Op::Prod, simd),
                    _ => unsupported(op),
                }
            }
        }
    )*};
}
complex!(f32, f64);
