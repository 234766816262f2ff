//! The loops that convert 16-bit floats to `f32` and back, for folds of several steps.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::mem::transmute;

use half::{bf16, f16};

use super::float::{narrow_bf16, widen_bf16};
use super::kernel::vector_kernel;
use super::operator::{Conversion, Widening};
use super::{Op, Simd};

/// For each instruction set, the sum and the product.
type Table = [[Widening; 2]; 4];

pub(super) static F16: Table =
    table([widen_f16_scalar, narrow_f16_scalar], [widen_f16_vector, narrow_f16_vector]);
pub(super) static BF16: Table =
    table([widen_bf16_scalar, narrow_bf16_scalar], [widen_bf16_vector, narrow_bf16_vector]);

#[inline]
pub(super) fn choose(table: &'static Table, op: Op, simd: Simd) -> Option<&'static Widening> {
    table[simd as usize].get(op as usize)
}

const fn table(scalar: [Conversion; 2], vector: [Conversion; 2]) -> Table {
    const fn row([widen, narrow]: [Conversion; 2], simd: Simd) -> [Widening; 2] {
        [
            Widening { widen, narrow, kernel: vector_kernel!(f32, Op::Sum, simd) },
            Widening { widen, narrow, kernel: vector_kernel!(f32, Op::Prod, simd) },
        ]
    }
    [row(scalar, Simd::Scalar), row(vector, Simd::Neon), row(vector, Simd::Avx2), row(vector, Simd::Avx512)]
}

const LANES: usize = if cfg!(target_arch = "x86_64") { 8 } else { 4 };

/// Defines a [`Conversion`] for any processor, and one for those with vector instructions.
macro_rules! conversions {
    ($scalar:ident, $vector:ident: $from:ty => $to:ty, $one:expr, $x86_64:expr, $aarch64:expr) => {
        unsafe fn $scalar(out: *mut u8, from: *const u8, count: usize) {
            for index in 0..count {
                // SAFETY: the caller's promise, and any bits are a float.
                unsafe {
                    out.cast::<$to>()
                        .add(index)
                        .write_unaligned($one(from.cast::<$from>().add(index).read_unaligned()))
                };
            }
        }

        #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,f16c"))]
        #[allow(clippy::missing_transmute_annotations, reason = "the instructions name the register types")]
        unsafe fn $vector(out: *mut u8, from: *const u8, count: usize) {
            let (out, from, whole) = (out.cast::<$to>(), from.cast::<$from>(), count / LANES * LANES);
            // SAFETY: as above. Each transmute is between a register and an array of its size.
            unsafe {
                for index in (0..whole).step_by(LANES) {
                    let block = from.add(index).cast::<[$from; LANES]>().read_unaligned();
                    #[cfg(target_arch = "x86_64")]
                    let block = $x86_64(block);
                    #[cfg(target_arch = "aarch64")]
                    let block = $aarch64(block);
                    out.add(index).cast::<[$to; LANES]>().write_unaligned(block);
                }
                $scalar(out.add(whole).cast(), from.add(whole).cast(), count - whole);
            }
        }
    };
}

conversions!(widen_f16_scalar, widen_f16_vector: f16 => f32, f16::to_f32,
    |block| transmute(_mm256_cvtph_ps(transmute(block))), |block| transmute(vcvt_f32_f16(transmute(block))));
conversions!(narrow_f16_scalar, narrow_f16_vector: f32 => f16, f16::from_f32,
    |block| transmute(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(transmute(block))),
    |block| transmute(vcvt_f16_f32(transmute(block))));
conversions!(widen_bf16_scalar, widen_bf16_vector: bf16 => f32, widen_bf16,
    |block: [_; LANES]| block.map(widen_bf16), |block: [_; LANES]| block.map(widen_bf16));
conversions!(narrow_bf16_scalar, narrow_bf16_vector: f32 => bf16, narrow_bf16,
    |block: [_; LANES]| block.map(narrow_bf16), |block: [_; LANES]| block.map(narrow_bf16));
