//! The loops that convert 16-bit floats to `f32` and back, within one step of a fold or around several.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::mem::transmute;

use half::{bf16, f16};

use super::arithmetic::Arithmetic;
use super::kernel::{Kernel, blocks, scalar, vector_kernel};
use super::numbers::divide_f32;
use super::{Op, Simd};

/// Converts `count` elements, at any alignment, between ranges that do not overlap.
pub(super) type Conversion = unsafe fn(out: *mut u8, from: *const u8, count: usize);

/// Divides `len` bytes of floats, at any alignment, by a number of ranks. The ranges do not overlap.
pub(super) type Division = unsafe fn(out: *mut u8, from: *const u8, len: usize, ranks: u32);

/// The partial results of a fold, where those are not elements: the `f32` of a 16-bit float, or the sums of an average.
#[derive(Clone, Copy, Debug)]
pub struct Widening {
    /// To `f32` and back, for a 16-bit float.
    pub(super) conversions: Option<[Conversion; 2]>,
    pub(super) kernel: Kernel,
    pub(super) divide: Division,
}

/// For each instruction set, the sum and the product.
type Table = [[Widening; 2]; 4];

pub(super) static F16: Table =
    table([widen_f16_scalar, narrow_f16_scalar], [widen_f16_vector, narrow_f16_vector]);
pub(super) static BF16: Table =
    table([widen_bf16_scalar, narrow_bf16_scalar], [widen_bf16_vector, narrow_bf16_vector]);

const fn table(scalar: [Conversion; 2], vector: [Conversion; 2]) -> Table {
    const fn row(conversions: [Conversion; 2], simd: Simd) -> [Widening; 2] {
        let conversions = Some(conversions);
        [
            Widening { conversions, divide: divide_f32, kernel: vector_kernel!(f32, Op::Sum, simd) },
            Widening { conversions, divide: divide_f32, kernel: vector_kernel!(f32, Op::Prod, simd) },
        ]
    }
    [row(scalar, Simd::Scalar), row(vector, Simd::Neon), row(vector, Simd::Avx2), row(vector, Simd::Avx512)]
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

const LANES: usize = if cfg!(target_arch = "x86_64") { 8 } else { 4 };

/// Defines a [`Conversion`] for any processor, and one for those with vector instructions.
macro_rules! conversions {
    ($scalar:ident, $vector:ident: $from:ty => $to:ty, $one:expr, $x86_64:expr, $aarch64:expr) => {
        unsafe fn $scalar(out: *mut u8, from: *const u8, count: usize) {
            let (out, from) = (out.cast::<$to>(), from.cast::<$from>());
            for index in 0..count {
                // SAFETY: the caller's promise, and any bits are a float.
                unsafe { out.add(index).write_unaligned($one(from.add(index).read_unaligned())) };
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

/// Sums and products of `f16` need conversion instructions that the compiler does not find by itself.
macro_rules! converting_kernel {
    ($type:ty, $op:expr, $simd:expr) => {
        super::halves::f16_kernel::<{ $op as usize }>($simd)
    };
}
pub(super) use converting_kernel;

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
