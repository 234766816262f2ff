//! The copy instructions of aarch64, whose cores detect streams of stores by themselves.

use std::arch::asm;

use super::Loops;
use crate::base::reduce::Simd;

single_move!(move_1, reg, "ldrb {value:w}, [{from}]", "strb {value:w}, [{to}]");
single_move!(move_4, reg, "ldr {value:w}, [{from}]", "str {value:w}, [{to}]");
single_move!(move_8, reg, "ldr {value:x}, [{from}]", "str {value:x}, [{to}]");
single_move!(move_16, vreg, "ldr {value:q}, [{from}]", "str {value:q}, [{to}]");

/// # Safety
/// As for `Copier::copy`, with `len` above 128.
unsafe fn cached(to: *mut u8, from: *const u8, len: usize) {
    let move_64 = |at: usize| {
        // SAFETY: the caller's promise, and `at` is at most `len - 64`.
        unsafe {
            asm!(
                "ldp {a:q}, {b:q}, [{from}]",
                "ldp {c:q}, {d:q}, [{from}, #32]",
                "stp {a:q}, {b:q}, [{to}]",
                "stp {c:q}, {d:q}, [{to}, #32]",
                to = in(reg) to.add(at), from = in(reg) from.add(at),
                a = out(vreg) _, b = out(vreg) _, c = out(vreg) _, d = out(vreg) _,
                options(nostack, preserves_flags),
            );
        }
    };
    move_64(0);
    (64 - to.addr() % 64..len - 64).step_by(64).for_each(move_64);
    move_64(len - 64);
}

pub(super) fn loops(_: Simd) -> Loops {
    Loops { cached, claiming: cached, streaming: cached, string: None }
}

/// Starts taking a line for writing. It cannot fault, whatever the address.
#[inline(always)]
pub(super) fn prefetch_for_write(line: *const u8) {
    // SAFETY: a hint.
    unsafe { asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack, preserves_flags, readonly)) };
}

/// Likewise for reading.
#[inline(always)]
pub(super) fn prefetch(line: *const u8) {
    // SAFETY: a hint.
    unsafe { asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, preserves_flags, readonly)) };
}

#[inline(always)]
pub(super) fn finish_loads() {}

/// Lets earlier stores, streaming ones too, leave the core before anything later begins.
#[inline(always)]
pub(super) fn finish_stores() {
    // SAFETY: it only waits.
    unsafe { asm!("dsb ishst", options(nostack, preserves_flags)) };
}
