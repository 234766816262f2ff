//! The copy instructions of x86-64.
//!
//! libc's `memcpy` will not do even where no race is possible: from a few kilobytes up it uses
//! `rep movsb`. That is the fastest way into another core's lines on Zen 5, and on Zen 3 five times slower than
//! a loop for many pairs of addresses.

use std::arch::asm;

use super::{Bulk, Loops};
use crate::base::reduce::Simd;

single_move!(move_1, reg, "movzx {value:e}, byte ptr [{from}]", "mov [{to}], {value:l}");
single_move!(move_4, reg, "mov {value:e}, [{from}]", "mov [{to}], {value:e}");
single_move!(move_8, reg, "mov {value}, [{from}]", "mov [{to}], {value}");
single_move!(move_16, xmm_reg, "movups {value}, [{from}]", "movups [{to}], {value}");

/// A loop that stores whole cache lines, each as `$register`s at the given offsets. The first and
/// the last 64 bytes are moved apart from it, unless they are whole lines too.
macro_rules! bulk_copy {
    ($name:ident, $mov:literal, $store:literal, [$($register:literal at $offset:literal),+], [$($ahead:literal)?], [$($fence:literal)?], [$($finish:literal)?]) => {
        /// # Safety
        /// As for `Copier::copy`, with `len` above 128, on a processor with these registers.
        unsafe fn $name(to: *mut u8, from: *const u8, len: usize) {
            // SAFETY: the caller's promise. `rcx` runs over the lines that lie wholly in the range.
            unsafe {
                asm!(
                    $($fence,)?
                    "mov rcx, rdi",
                    "neg rcx",
                    "and rcx, 63",
                    "jz 2f",
                    $(concat!($mov, " ", $register, ", [rsi + ", $offset, "]"),)+
                    $(concat!($mov, " [rdi + ", $offset, "], ", $register),)+
                    ".p2align 5",
                    "2:",
                    $(concat!("prefetchw [rdi + rcx + ", $ahead, "]"),)?
                    $(concat!($mov, " ", $register, ", [rsi + rcx + ", $offset, "]"),)+
                    $(concat!($store, " [rdi + rcx + ", $offset, "], ", $register),)+
                    "add rcx, 64",
                    "cmp rcx, rdx",
                    "jbe 2b",
                    "sub rcx, 64",
                    "cmp rcx, rdx",
                    "je 3f",
                    $(concat!($mov, " ", $register, ", [rsi + rdx + ", $offset, "]"),)+
                    $(concat!($mov, " [rdi + rdx + ", $offset, "], ", $register),)+
                    "3:",
                    $($fence,)?
                    $($finish,)?
                    in("rdi") to, in("rsi") from, in("rdx") len - 64, clobber_abi("C"), options(nostack),
                );
            }
        }
    };
}

bulk_copy!(cached_sse, "movups", "movups", ["xmm0" at 0, "xmm1" at 16, "xmm2" at 32, "xmm3" at 48], [], [], []);
bulk_copy!(streaming_sse, "movups", "movntps", ["xmm0" at 0, "xmm1" at 16, "xmm2" at 32, "xmm3" at 48], [], ["sfence"], []);
bulk_copy!(cached_avx, "vmovups", "vmovups", ["ymm0" at 0, "ymm1" at 32], [], [], ["vzeroupper"]);
bulk_copy!(claiming_avx, "vmovups", "vmovups", ["ymm0" at 0, "ymm1" at 32], [1024], [], ["vzeroupper"]);
bulk_copy!(streaming_avx, "vmovups", "vmovntps", ["ymm0" at 0, "ymm1" at 32], [], ["sfence"], ["vzeroupper"]);
bulk_copy!(cached_avx512, "vmovups", "vmovups", ["zmm0" at 0], [], [], ["vzeroupper"]);
bulk_copy!(claiming_avx512, "vmovups", "vmovups", ["zmm0" at 0], [1024], [], ["vzeroupper"]);
bulk_copy!(streaming_avx512, "vmovups", "vmovntps", ["zmm0" at 0], [], ["sfence"], ["vzeroupper"]);

/// # Safety
/// As for `Copier::copy`.
unsafe fn string(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: the caller's promise; the direction flag is clear on entry to every block. The stores come in any
    // order among themselves, but keep their place among the others.
    unsafe {
        asm!("rep movsb", inout("rdi") to => _, inout("rsi") from => _, inout("rcx") len => _,
            options(nostack, preserves_flags));
    }
}

pub(super) fn loops(simd: Simd) -> Loops {
    let (cached, claiming, streaming): (Bulk, Bulk, Bulk) = match simd {
        Simd::Avx512 => (cached_avx512, claiming_avx512, streaming_avx512),
        Simd::Avx2 => (cached_avx, claiming_avx, streaming_avx),
        _ => (cached_sse, cached_sse, streaming_sse),
    };
    Loops { cached, claiming, streaming, string: Some(string) }
}

/// Starts taking a line for writing. It cannot fault, whatever the address.
#[inline(always)]
pub(super) fn prefetch_for_write(line: *const u8) {
    // SAFETY: a hint, which processors that lack it skip.
    unsafe { asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags, readonly)) };
}

/// Likewise for reading.
#[inline(always)]
pub(super) fn prefetch(line: *const u8) {
    // SAFETY: a hint.
    unsafe { asm!("prefetcht0 [{}]", in(reg) line, options(nostack, preserves_flags, readonly)) };
}

/// Lets earlier loads finish before anything later begins.
#[inline(always)]
pub(super) fn finish_loads() {
    // SAFETY: it only waits.
    unsafe { asm!("lfence", options(nostack, preserves_flags)) };
}

/// Lets earlier stores, streaming ones too, leave the core before anything later begins.
#[inline(always)]
pub(super) fn finish_stores() {
    // SAFETY: it only waits.
    unsafe { asm!("mfence", options(nostack, preserves_flags)) };
}
