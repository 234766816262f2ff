//! Every copy into and out of memory that other ranks can reach.
//!
//! # Why a racing copy is sound
//!
//! A peer may write symmetric memory while this rank copies it. In Rust that would be a data race
//! if the copy were made of ordinary or volatile accesses. So each copy here is inline assembly,
//! whose meaning is that of the machine: every byte is read whole and written whole, as by a relaxed
//! atomic access, and the compiler may assume nothing about the values. A race therefore yields a
//! mixture of old and new bytes and nothing worse, and any bytes are a valid `Pod` value. The blocks
//! are declared to touch memory, so fences and release stores order them like any other access.
//! The stores of `rep movsb` may pass each other, but no later store passes them.
//! Streaming stores escape that order, so each streaming copy lies between two store fences.

/// Defines a function that moves a few bytes through one register.
#[cfg(not(any(loom, unicomm_sanitize)))]
macro_rules! single_move {
    ($name:ident, $class:ident, $load:literal, $store:literal) => {
        /// # Safety
        /// Both pointers are valid for as many bytes as the name says.
        #[inline(always)]
        pub(super) unsafe fn $name(to: *mut u8, from: *const u8) {
            // SAFETY: the caller's promise; these instructions need no alignment in normal memory.
            unsafe {
                asm!($load, $store, to = in(reg) to, from = in(reg) from, value = out($class) _,
                    options(nostack, preserves_flags));
            }
        }
    };
}

#[cfg(any(loom, unicomm_sanitize))]
#[path = "visible.rs"]
mod instructions;
#[cfg(not(any(loom, unicomm_sanitize)))]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod instructions;

mod pages;
mod single;
mod stores;
mod tuner;
mod writer;

pub(crate) use pages::prepare_to_fill;
pub(crate) use single::{SINGLE_COPY_FROM, SingleCopy};
pub(crate) use tuner::{Tuner, Way};
pub(crate) use writer::{STREAM_FROM, Writer};

use crate::base::reduce::Simd;

/// The longest copy that is made in line.
const SHORT: usize = 128;

/// Copies more than [`SHORT`] bytes.
type Bulk = unsafe fn(to: *mut u8, from: *const u8, len: usize);

const LONGEST_PIECE: usize = 32 << 10;
pub(crate) const CROWDED_PIECE: usize = 128 << 10;

/// The bytes that go through a ring at a time, of `total`. The reader starts after the first piece,
/// so pieces should be small; each costs a flag, so they should be few.
#[inline]
pub(crate) fn piece_size(total: usize) -> usize {
    (total / 8).next_power_of_two().clamp(4 << 10, LONGEST_PIECE)
}

/// Starts taking the lines of a range from the caches of those who read them last, so that the next
/// short write there need not wait for that. The range need not be valid.
#[inline(always)]
pub(crate) fn prepare_to_write(start: *const u8, len: usize) {
    (0..len).step_by(64).for_each(|at| instructions::prefetch_for_write(start.wrapping_add(at)));
}

/// The most bytes that a reader fetches again and again while it waits for their flag. More would hold up the
/// writer for longer than they save.
pub(crate) const WORTH_WATCHING: usize = 320;

/// Starts bringing the lines of a range into this core's cache. The range need not be valid.
#[inline(always)]
pub(crate) fn prepare_to_read(start: *const u8, len: usize) {
    (0..len).step_by(64).for_each(|at| instructions::prefetch(start.wrapping_add(at)));
}

/// Comes before a write of `len` bytes to lines that another core holds. On Zen 4, such a write and
/// the loads before it take longer together than in turn. This orders nothing that matters.
#[inline(always)]
pub(crate) fn make_way(len: usize) {
    if len > 8 * 64 {
        instructions::finish_loads();
    }
}

/// The ways in which this processor can store a long range. Where it lacks a loop, another stands in.
#[derive(Clone, Copy, Debug)]
struct Loops {
    cached: Bulk,
    /// Asks for each line a kilobyte before it writes it, and so for as much beyond the range. A store
    /// that misses holds up those behind it, while many such requests can be under way at once.
    claiming: Bulk,
    /// Writes past the caches.
    streaming: Bulk,
    /// The processor's own instruction for a whole copy, which may take a line without fetching what it held.
    string: Option<Bulk>,
}

/// The sizes of a core's own cache and of the one that it shares, in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Caches {
    pub(crate) private: usize,
    pub(crate) shared: usize,
}

/// The copy loops that suit this processor.
#[derive(Clone, Copy, Debug)]
pub struct Copier {
    loops: Loops,
    caches: Caches,
}

impl Copier {
    /// `simd` must be available. Unless it `streams`, it never writes past the caches.
    pub(crate) fn new(simd: Simd, caches: Caches, streams: bool) -> Self {
        let loops = instructions::loops(simd);
        Self { loops: if streams { loops } else { Loops { streaming: loops.claiming, ..loops } }, caches }
    }

    /// The best loops that write through the caches.
    pub fn cached() -> Self {
        Self::new(Simd::best(), Caches { private: usize::MAX, shared: usize::MAX }, false)
    }

    /// [`copy`](Self::copy) for a piece of a buffer of `total` bytes, all of which is being filled.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    pub(crate) unsafe fn fill(&self, to: *mut u8, from: *const u8, len: usize, total: usize) {
        // SAFETY: the caller's promise, and each branch gets the lengths that it is for.
        unsafe {
            if len <= SHORT {
                short(to, from, len)
            } else if total < self.caches.private / 2 {
                (self.loops.cached)(to, from, len)
            } else if total < self.caches.shared / 2 {
                (self.loops.claiming)(to, from, len)
            } else {
                // The buffer would leave the caches anyway, so reading its lines to overwrite them is waste.
                (self.loops.streaming)(to, from, len)
            }
        }
    }

    /// [`copy`](Self::copy) into a buffer that the caller reads next, from its start. If source and target do not fit the
    /// cache together, it goes from the end, so that the start is what stays there.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    pub(crate) unsafe fn fetch(&self, to: *mut u8, from: *const u8, len: usize) {
        #[inline(never)]
        unsafe fn from_end(copier: &Copier, to: *mut u8, from: *const u8, len: usize) {
            for at in (0..len).step_by(LONGEST_PIECE).rev() {
                // SAFETY: the caller's promise, for a part of the range.
                unsafe { copier.fill(to.add(at), from.add(at), LONGEST_PIECE.min(len - at), len) };
            }
        }
        // SAFETY: the caller's promise.
        unsafe {
            if len <= SHORT || len < self.caches.private / 2 {
                self.copy(to, from, len)
            } else {
                from_end(self, to, from, len)
            }
        }
    }

    /// Copies bytes that others may be writing.
    ///
    /// # Safety
    /// Both ranges are valid for `len` bytes and do not overlap.
    #[inline(always)]
    pub unsafe fn copy(&self, to: *mut u8, from: *const u8, len: usize) {
        // SAFETY: the caller's promise, and each branch gets the lengths that it is for.
        unsafe { if len <= SHORT { short(to, from, len) } else { (self.loops.cached)(to, from, len) } }
    }
}

/// Copies a few bytes with no call: a length between two sizes takes two moves that overlap.
///
/// # Safety
/// As for [`Copier::copy`].
#[inline(always)]
pub(crate) unsafe fn short(to: *mut u8, from: *const u8, len: usize) {
    use instructions::{move_1, move_4, move_8, move_16};
    // SAFETY: every move lies within the first `len` bytes of both ranges.
    unsafe {
        if len > 16 {
            let mut at = 0;
            while at + 16 < len {
                move_16(to.add(at), from.add(at));
                at += 16;
            }
            move_16(to.add(len - 16), from.add(len - 16));
        } else if len >= 8 {
            move_8(to, from);
            if len > 8 {
                move_8(to.add(len - 8), from.add(len - 8));
            }
        } else if len >= 4 {
            move_4(to, from);
            if len > 4 {
                move_4(to.add(len - 4), from.add(len - 4));
            }
        } else {
            for at in 0..len {
                move_1(to.add(at), from.add(at));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_loop_copies_exactly_its_range() {
        let source: Vec<u8> = (0..6000u32).map(|i| (i % 251) as u8).collect();
        for simd in [Simd::Scalar, Simd::Neon, Simd::Avx2, Simd::Avx512] {
            if !simd.is_available() {
                eprintln!("skipped the {simd} copy: this processor lacks it");
                continue;
            }
            let plain = Copier::new(simd, Caches { private: 2, shared: 4 }, true);
            let with = |cached| Copier { loops: Loops { cached, ..plain.loops }, ..plain };
            for (copier, total) in [(plain, 0), (plain, 1), (plain, 2)]
                .into_iter()
                .chain(plain.loops.string.map(with).zip(Some(0)))
            {
                for len in (0..700).chain([4095, 4096, 4097]) {
                    for (to, from) in [(0, 0), (1, 0), (16, 5), (33, 64), (63, 1)] {
                        let mut target = vec![255u8; to + len + 70];
                        // SAFETY: both ranges lie in their vectors.
                        unsafe {
                            copier.fill(target.as_mut_ptr().add(to), source.as_ptr().add(from), len, total)
                        };
                        let expected = [&[255; 70][..to], &source[from..from + len], &[255; 70]].concat();
                        assert_eq!(target, expected, "{simd}, {len} bytes from {from} to {to}");
                    }
                }
            }
        }
    }
}
