//! Sets of cells in a local array, and the loops that pack and unpack them.

use std::ptr::copy_nonoverlapping;

const LINE: usize = 64;

/// Longer runs are copied by a loop over their cache lines.
const LONGEST_SHORT_RUN: usize = 2 * LINE;

/// A list has about this many bytes, so that the next can be fetched while it is unpacked.
const BYTES_IN_A_LIST: usize = 1024;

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

/// The target and the source of a copy.
type Ends = (*mut u8, *const u8);

impl Cells {
    /// The same cells as `indices`, in the same order. Each has `cell` bytes.
    pub(super) fn from_indices(indices: &[usize], cell: usize) -> Vec<Self> {
        let mut all = Vec::new();
        for run in indices.chunk_by(|before, after| before + 1 == *after) {
            match (all.last_mut(), run.len()) {
                (_, len @ SHORTEST_RUN..) => {
                    all.push(Self::Strided { start: run[0], run: len, stride: len, count: 1 });
                }
                (Some(Self::Listed(list)), _) if list.len() * cell < BYTES_IN_A_LIST => list.extend(run),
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

    /// Whether `later` has short runs in the same rows as these, as the two ends of a block's rows have.
    pub(super) fn shares_rows_with(&self, later: &Self, cell: usize) -> bool {
        match (self, later) {
            (
                &Self::Strided { start, run, stride, count },
                &Self::Strided { start: its_start, run: its_run, stride: its_stride, count: its_count },
            ) => {
                (run, stride, count) == (its_run, its_stride, its_count)
                    && run * cell <= LONGEST_SHORT_RUN
                    && (start..start + stride).contains(&its_start)
            }
            _ => false,
        }
    }

    /// Makes `N` copies for each run of these cells, which have `cell` bytes each. `ends` is given the run's offset in
    /// the array and in the packed form, and returns the target and the source of each copy.
    ///
    /// # Safety
    /// Those are valid for the run's length, and do not overlap.
    #[inline(always)]
    pub(super) unsafe fn copy<const N: usize>(&self, cell: usize, ends: impl Fn(usize, usize) -> [Ends; N]) {
        // SAFETY: the caller's promise.
        unsafe {
            match *self {
                Self::Strided { start, run, stride, count } => {
                    let (start, stride) = (start * cell, stride * cell);
                    copy_runs((0..count).map(move |index| start + index * stride), run * cell, ends);
                }
                Self::Listed(ref list) => copy_runs(list.iter().map(move |index| index * cell), cell, ends),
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
unsafe fn copy_runs<const N: usize>(
    starts: impl Iterator<Item = usize>,
    len: usize,
    ends: impl Fn(usize, usize) -> [Ends; N],
) {
    // Copies the first and the last `$part` bytes of each run, which may overlap or be the same.
    macro_rules! each {
        ($len:expr, $part:expr) => {
            for (index, start) in starts.enumerate() {
                for (to, from) in ends(start, index * $len) {
                    let last = $len - $part;
                    // SAFETY: the caller's promise, and both parts lie in the run.
                    unsafe {
                        copy_nonoverlapping(from, to, $part);
                        if last > 0 {
                            copy_nonoverlapping(from.add(last), to.add(last), $part);
                        }
                    }
                }
            }
        };
    }
    match len {
        0 => {}
        1 => each!(1, 1),
        2..4 => each!(len, 2),
        4 => each!(4, 4),
        5..8 => each!(len, 4),
        8 => each!(8, 8),
        9..=16 => each!(len, 8),
        17..=32 => each!(len, 16),
        33..=64 => each!(len, 32),
        65..=LONGEST_SHORT_RUN => each!(len, 64),
        // Earlier processors with AVX-512 lower their clocks for it.
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the caller's promise, the processor has the feature, and the runs are long enough.
        _ if is_x86_feature_detected!("avx512vbmi2") => unsafe { lines::with_avx512(starts, len, ends) },
        #[cfg(target_arch = "x86_64")]
        // SAFETY: as above.
        _ if is_x86_feature_detected!("avx") => unsafe { lines::with_avx(starts, len, ends) },
        _ => each!(len, len),
    }
}

/// Copies long runs a cache line at a time, from front to back. memcpy begins at a run's end, which stalls if another core
/// has that line, and hides the order from the processor's prefetching.
#[cfg(target_arch = "x86_64")]
mod lines {
    use std::arch::x86_64::{__m256i, __m512i};

    use super::{Ends, LINE, prefetch};

    /// The processor's own prefetching stops at each page.
    const AHEAD: usize = 1024;

    macro_rules! copies {
        ($($name:ident, $feature:literal, $line:ty;)*) => {$(
            /// # Safety
            /// As for `Cells::copy`, and `len` is at least a line.
            #[target_feature(enable = $feature)]
            pub(super) unsafe fn $name<const N: usize>(
                starts: impl Iterator<Item = usize>,
                len: usize,
                ends: impl Fn(usize, usize) -> [Ends; N],
            ) {
                for (index, start) in starts.enumerate() {
                    for (to, from) in ends(start, index * len) {
                        // SAFETY: the caller's promise, and no `at` is greater than `len - LINE`.
                        let copy = |at: usize| unsafe {
                            to.add(at).cast::<$line>().write_unaligned(from.add(at).cast::<$line>().read_unaligned());
                        };
                        copy(0);
                        let mut at = LINE - to.addr() % LINE;
                        while at < len - LINE {
                            prefetch(from.wrapping_add(at + AHEAD), 1);
                            copy(at);
                            at += LINE;
                        }
                        copy(len - LINE);
                    }
                }
            }
        )*};
    }

    copies! {
        with_avx512, "avx512f", __m512i;
        with_avx, "avx", [__m256i; 2];
    }
}

/// Starts bringing `len` bytes into this core's cache. They need not be valid.
#[inline(always)]
pub(super) fn prefetch(start: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in (0..len).step_by(LINE).map(|at| start.wrapping_add(at)) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a hint, which cannot fault.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(line.cast()) };
    }
    let _ = (start, len);
}
