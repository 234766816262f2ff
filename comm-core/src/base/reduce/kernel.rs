//! The loops that combine two buffers, compiled once for each instruction set.

use super::arithmetic::Arithmetic;
use super::{Op, Simd};

/// Sets `out[i]` to `left[i]` combined with `right[i]`, for `count` elements.
///
/// # Safety
///
/// The processor has the instruction set that the kernel was chosen for. Each pointer is valid for `count`
/// elements, at any alignment. `out` is exactly `left`, exactly `right`, or overlaps neither.
pub(crate) type Kernel = unsafe fn(out: *mut u8, left: *const u8, right: *const u8, count: usize);

/// The bytes that one turn of a vector loop combines: a cache line, and the widest register.
pub(super) const BLOCK_BYTES: usize = 64;

/// The kernel of type `$type` for the constant operator `$op` and the instruction set `$simd`.
macro_rules! vector_kernel {
    ($type:ty, $op:expr, $simd:expr) => {{
        use $crate::base::reduce::kernel::{BLOCK_BYTES, choose};
        choose::<$type, { $op as usize }, { BLOCK_BYTES / size_of::<$type>() }>($simd)
    }};
}

/// Likewise, for a type that does not fit vector lanes.
macro_rules! scalar_kernel {
    ($type:ty, $op:expr, $simd:expr) => {{
        let _ = $simd;
        $crate::base::reduce::kernel::scalar::<$type, { $op as usize }>
    }};
}
pub(super) use {scalar_kernel, vector_kernel};

pub(super) const fn choose<T: Arithmetic, const OP: usize, const LANES: usize>(simd: Simd) -> Kernel {
    match simd {
        #[cfg(target_arch = "x86_64")]
        Simd::Avx512 => avx512::<T, OP, LANES>,
        #[cfg(target_arch = "x86_64")]
        Simd::Avx2 => avx2::<T, OP, LANES>,
        #[cfg(target_arch = "aarch64")]
        Simd::Neon => neon::<T, OP, LANES>,
        _ => scalar::<T, OP>,
    }
}

/// Defines a [`Kernel`] that is [`blocks`] compiled with more instructions.
macro_rules! compiled_for {
    ($name:ident, $architecture:literal, $features:literal) => {
        #[cfg(target_arch = $architecture)]
        #[target_feature(enable = $features)]
        unsafe fn $name<T: Arithmetic, const OP: usize, const LANES: usize>(
            out: *mut u8,
            left: *const u8,
            right: *const u8,
            count: usize,
        ) {
            let combine = |left: [T; LANES], right: [T; LANES]| {
                let mut result = left;
                let mut lane = 0;
                while lane < LANES {
                    result[lane] = T::combine(const { Op::ALL[OP] }, left[lane], right[lane]);
                    lane += 1;
                }
                result
            };
            // SAFETY: the caller keeps the contract of `Kernel`.
            unsafe { blocks::<T, OP, LANES>(out, left, right, count, combine) }
        }
    };
}
compiled_for!(avx512, "x86_64", "avx512f,avx512bw,avx512dq,avx512vl");
compiled_for!(avx2, "x86_64", "avx2,f16c");
compiled_for!(neon, "aarch64", "neon");

/// Combines whole blocks with `combine`, and what is left one element at a time.
///
/// Both blocks are read before the result is written. Given a plain loop over elements, the compiler would
/// test for overlap at run time and send every in-place call down its scalar path.
///
/// # Safety
///
/// As for [`Kernel`].
#[inline(always)]
pub(super) unsafe fn blocks<T: Arithmetic, const OP: usize, const LANES: usize>(
    out: *mut u8,
    left: *const u8,
    right: *const u8,
    count: usize,
    combine: impl Fn([T; LANES], [T; LANES]) -> [T; LANES],
) {
    let block_bytes = size_of::<[T; LANES]>();
    let end = count / LANES * block_bytes;
    let mut at = 0;
    // SAFETY: the blocks and the tail together are `count` elements, no access needs alignment, and any
    // bits are a valid `Pod`.
    unsafe {
        while at < end {
            let result = combine(
                left.add(at).cast::<[T; LANES]>().read_unaligned(),
                right.add(at).cast::<[T; LANES]>().read_unaligned(),
            );
            out.add(at).cast::<[T; LANES]>().write_unaligned(result);
            at += block_bytes;
            // Emits nothing. Without it the compiler vectorises across blocks, with gathers and scatters,
            // instead of within each block.
            std::arch::asm!("", options(nomem, nostack, preserves_flags));
        }
        if !count.is_multiple_of(LANES) {
            scalar::<T, OP>(out.add(end), left.add(end), right.add(end), count % LANES);
        }
    }
}

/// The [`Kernel`] that any processor can run. Never inlined, so that all vector loops share it for their tails.
#[inline(never)]
pub(super) unsafe fn scalar<T: Arithmetic, const OP: usize>(
    out: *mut u8,
    left: *const u8,
    right: *const u8,
    count: usize,
) {
    let (out, left, right) = (out.cast::<T>(), left.cast::<T>(), right.cast::<T>());
    for index in 0..count {
        // SAFETY: `index` is below `count`, no access needs alignment, and any bits are a valid `Pod`.
        unsafe {
            let (left, right) = (left.add(index).read_unaligned(), right.add(index).read_unaligned());
            out.add(index).write_unaligned(T::combine(const { Op::ALL[OP] }, left, right));
        }
    }
}
