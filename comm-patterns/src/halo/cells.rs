//! Sets of cells in a local array, and the loops that pack and unpack them.

/// A run of indices that is this long is copied whole.
const SHORTEST_RUN: usize = 16;

/// Cells of a local array, in the order in which they are packed.
#[derive(Debug)]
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

impl Cells {
    /// The same cells as `indices`, in the same order.
    pub(super) fn from_indices(indices: &[usize]) -> Vec<Self> {
        let mut all = Vec::new();
        for run in indices.chunk_by(|before, after| before + 1 == *after) {
            match (all.last_mut(), run.len()) {
                (_, len @ SHORTEST_RUN..) => {
                    all.push(Self::Strided { start: run[0], run: len, stride: len, count: 1 });
                }
                (Some(Self::Listed(list)), _) => list.extend(run),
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

    pub(super) fn len(&self) -> usize {
        match self {
            Self::Strided { run, count, .. } => run * count,
            Self::Listed(list) => list.len(),
        }
    }

    /// Copies between these cells of an array, each of `cell` bytes, and their packed form.
    #[inline]
    pub(super) fn copy(&self, cell: usize, ends: impl Ends) {
        match *self {
            Self::Strided { start, run, stride, count } => {
                let (start, stride) = (start * cell, stride * cell);
                copy_runs((0..count).map(|index| start + index * stride), run * cell, ends);
            }
            Self::Listed(ref list) => copy_runs(list.iter().map(|index| index * cell), cell, ends),
        }
    }
}

/// An array and a packed buffer, one of which is copied to the other.
pub(super) trait Ends {
    /// Calls `copy` with the target and the source of each run of `len` bytes, given their `starts` in the array.
    fn each(self, starts: impl Iterator<Item = usize>, len: usize, copy: impl Fn(&mut [u8], &[u8]));
}

pub(super) struct Pack<'a> {
    pub(super) array: &'a [u8],
    pub(super) packed: &'a mut [u8],
}

impl Ends for Pack<'_> {
    #[inline(always)]
    fn each(self, starts: impl Iterator<Item = usize>, len: usize, copy: impl Fn(&mut [u8], &[u8])) {
        for (index, start) in starts.enumerate() {
            copy(&mut self.packed[index * len..][..len], &self.array[start..][..len]);
        }
    }
}

pub(super) struct Unpack<'a> {
    pub(super) array: &'a mut [u8],
    pub(super) packed: &'a [u8],
}

impl Ends for Unpack<'_> {
    #[inline(always)]
    fn each(self, starts: impl Iterator<Item = usize>, len: usize, copy: impl Fn(&mut [u8], &[u8])) {
        for (index, start) in starts.enumerate() {
            copy(&mut self.array[start..][..len], &self.packed[index * len..][..len]);
        }
    }
}

/// A call of memcpy takes longer than a short run, so each range of short lengths has a loop of its own.
#[inline(always)]
fn copy_runs(starts: impl Iterator<Item = usize>, len: usize, ends: impl Ends) {
    match len {
        1 => ends.each(starts, 1, <[u8]>::copy_from_slice),
        2..4 => ends.each(starts, len, copy_both_ends::<2>),
        4 => ends.each(starts, 4, <[u8]>::copy_from_slice),
        5..8 => ends.each(starts, len, copy_both_ends::<4>),
        8 => ends.each(starts, 8, <[u8]>::copy_from_slice),
        9..=16 => ends.each(starts, len, copy_both_ends::<8>),
        17..=32 => ends.each(starts, len, copy_both_ends::<16>),
        33..=64 => ends.each(starts, len, copy_both_ends::<32>),
        65..=128 => ends.each(starts, len, copy_both_ends::<64>),
        _ => ends.each(starts, len, <[u8]>::copy_from_slice),
    }
}

/// Copies `N` to `2 * N` bytes, as two parts that may overlap.
#[inline(always)]
fn copy_both_ends<const N: usize>(to: &mut [u8], from: &[u8]) {
    let last = from.len() - N;
    to[..N].copy_from_slice(&from[..N]);
    to[last..][..N].copy_from_slice(&from[last..][..N]);
}
