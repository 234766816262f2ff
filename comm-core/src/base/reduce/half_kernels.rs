//! Sums and products of `f16`, widened and narrowed by the processor's conversion instructions.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::mem::transmute;

use half::f16;

use super::arithmetic::Arithmetic;
use super::kernel::{Kernel, blocks, scalar};
use super::{Op, Simd};

pub(super) fn f16_kernel<const OP: usize>(simd: Simd) -> Kernel {
    match simd {
        #[cfg(target_arch = "x86_64")]
        Simd::Avx512 => avx512::<OP>,
        #[cfg(target_arch = "x86_64")]
        Simd::Avx2 => avx2::<OP>,
        #[cfg(target_arch = "aarch64")]
        Simd::Neon => neon::<OP>,
        _ => scalar::<f16, OP>,
    }
}

/// Defines a [`Kernel`] from the two conversions between `$lanes` values of `f16` and as many of `f32`.
macro_rules! converting {
    ($name:ident, $architecture:literal, $features:literal, $lanes:literal, $widen:expr, $narrow:expr) => {
        #[cfg(target_arch = $architecture)]
        #[target_feature(enable = $features)]
        #[allow(clippy::missing_transmute_annotations, reason = "the conversions name the register types")]
        unsafe fn $name<const OP: usize>(out: *mut u8, left: *const u8, right: *const u8, count: usize) {
            let combine = |left: [f16; $lanes], right: [f16; $lanes]| -> [f16; $lanes] {
                // SAFETY: each transmute is between a register and an array of its size, and any bits are
                // valid for both.
                unsafe {
                    let mut result: [f32; $lanes] = transmute($widen(transmute(left)));
                    let right: [f32; $lanes] = transmute($widen(transmute(right)));
                    for lane in 0..$lanes {
                        result[lane] = f32::combine(const { Op::ALL[OP] }, result[lane], right[lane]);
                    }
                    transmute($narrow(transmute(result)))
                }
            };
            // SAFETY: the caller keeps the contract of `Kernel`.
            unsafe { blocks::<f16, OP, $lanes>(out, left, right, count, combine) }
        }
    };
}
converting!(avx512, "x86_64", "avx512f", 16, _mm512_cvtph_ps, _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>);
converting!(avx2, "x86_64", "avx2,f16c", 8, _mm256_cvtph_ps, _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>);
converting!(neon, "aarch64", "neon", 4, vcvt_f32_f16, vcvt_f16_f32);
