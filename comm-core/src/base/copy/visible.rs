//! The copies of the builds for loom and the sanitizers, none of which can see into assembly.
//!
//! They are ordinary accesses, so a put that races is reported there as the race that it is.

use super::Loops;
use crate::base::reduce::Simd;
use crate::base::sync::{note_read, note_write};

/// # Safety
/// As for `Copier::copy`.
unsafe fn copy(to: *mut u8, from: *const u8, len: usize) {
    note_read(from, len);
    note_write(to, len);
    // SAFETY: the caller's promise.
    unsafe { std::ptr::copy_nonoverlapping(from, to, len) };
}

macro_rules! moves {
    ($($name:ident = $len:literal),*) => {$(
        /// # Safety
        /// Both pointers are valid for as many bytes as the name says.
        pub(super) unsafe fn $name(to: *mut u8, from: *const u8) {
            // SAFETY: the caller's promise.
            unsafe { copy(to, from, $len) }
        }
    )*};
}

moves!(move_1 = 1, move_4 = 4, move_8 = 8, move_16 = 16);

pub(super) fn loops(_: Simd) -> Loops {
    Loops { cached: copy, claiming: copy, streaming: copy, string: None }
}

pub(super) fn prefetch_for_write(_: *const u8) {}

pub(super) fn prefetch(_: *const u8) {}

#[inline(always)]
pub(super) fn finish_loads() {}

#[inline(always)]
pub(super) fn finish_stores() {}
