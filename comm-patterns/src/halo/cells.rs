//! Sets of cells in a local array, and the loops that pack and unpack them.

use std::ptr::copy_nonoverlapping;

/// Cells are listed about this many bytes at a time. An exchange takes its lists in the order of memory, so
/// opposite faces take turns, and the second finds the cache lines that it shares with the first.
const BYTES_AT_A_TIME: usize = 1024;

/// A run of indices that is this long is copied whole.
const SHORTEST_RUN: usize = 16;

/// Some cells of a local array, at least one, in the order in which they are packed.
#[derive(Clone, Debug)]
pub(super) enum Cells {
    /// `count` runs of `run` cells, which begin `stride` apart.
    Strided {
        start: usize,
        run: usize,
        stride: usize,
        count: usize,
    },
    Listed(Vec<usize>),
}

/// How many runs of so many bytes are listed together.
pub(super) fn runs_at_a_time(bytes: usize) -> usize {
    BYTES_AT_A_TIME.div_ceil(bytes.max(1))
}

impl Cells {
    /// The same cells as `indices`, in the same order. Each has `cell` bytes.
    pub(super) fn from_indices(indices: &[usize], cell: usize) -> Vec<Self> {
        let mut all = Vec::new();
        for run in indices.chunk_by(|before, after| before + 1 == *after) {
            match (all.last_mut(), run.len()) {
                (_, len @ SHORTEST_RUN..) => {
                    all.push(Self::Strided { start: run[0], run: len, stride: len, count: 1 });
                }
                (Some(Self::Listed(list)), _) if list.len() < runs_at_a_time(cell) => list.extend(run),
                _ => all.push(Self::Listed(run.into())),
            }
        }
        all
    }

    pub(super) fn first(&self) -> usize {
        match self {
            Self::Strided { start, .. } => *start,
            Self::Listed(list) => list[0],
        }
    }

    /// One more than the highest index.
    pub(super) fn end(&self) -> usize {
        match self {
            Self::Strided { start, run, stride, count } => start + (count - 1) * stride + run,
            Self::Listed(list) => list.iter().max().map_or(0, |last| last + 1),
        }
    }

    pub(super) fn len(&self) -> usize {
        match self {
            Self::Strided { run, count, .. } => run * count,
            Self::Listed(list) => list.len(),
        }
    }

    /// Copies each run of these cells, which have `cell` bytes each. `ends` is given the run's offset in the array
    /// and in the packed form, and returns its target and its source.
    ///
    /// # Safety
    /// Those are valid for the run's length, and do not overlap.
    #[inline(always)]
    pub(super) unsafe fn copy(&self, cell: usize, ends: impl Fn(usize, usize) -> (*mut u8, *const u8)) {
        // SAFETY: the caller's promise.
        unsafe {
            match *self {
                Self::Strided { start, run, stride, count } => {
                    let (start, stride) = (start * cell, stride * cell);
                    copy_runs((0..count).map(|index| start + index * stride), run * cell, ends);
                }
                Self::Listed(ref list) => copy_runs(list.iter().map(|index| index * cell), cell, ends),
            }
        }
    }
}

/// A call of memcpy takes longer than a short run, so each range of short lengths has a loop of its own. Those
/// loops are also short enough for many cache misses to be under way at once.
///
/// # Safety
/// As for [`Cells::copy`].
#[inline(always)]
unsafe fn copy_runs(
    starts: impl Iterator<Item = usize>,
    len: usize,
    ends: impl Fn(usize, usize) -> (*mut u8, *const u8),
) {
    // Copies the first and the last `$part` bytes of each run, which may overlap or be the same.
    macro_rules! each {
        ($len:expr, $part:expr) => {
            for (index, start) in starts.enumerate() {
                let ((to, from), last) = (ends(start, index * $len), $len - $part);
                // SAFETY: the caller's promise, and both parts lie in the run.
                unsafe {
                    copy_nonoverlapping(from, to, $part);
                    if last > 0 {
                        copy_nonoverlapping(from.add(last), to.add(last), $part);
                    }
                }
            }
        };
    }
    match len {
        1 => each!(1, 1),
        2..4 => each!(len, 2),
        4 => each!(4, 4),
        5..8 => each!(len, 4),
        8 => each!(8, 8),
        9..=16 => each!(len, 8),
        17..=32 => each!(len, 16),
        33..=64 => each!(len, 32),
        65..=128 => each!(len, 64),
        _ => each!(len, len),
    }
}

/// Starts bringing `len` bytes into this core's cache. They need not be valid.
#[inline(always)]
pub(super) fn prefetch(start: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in (0..len).step_by(64).map(|at| start.wrapping_add(at)) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a hint, which cannot fault.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(line.cast()) };
    }
    let _ = (start, len);
}
