//! A value for each rank of a job, of which only those that have been written to take memory.

use std::ops::{Index, IndexMut};

use rustc_hash::FxHashMap;

/// Indexed by rank. Writing to a rank makes it known.
#[derive(Debug)]
pub struct ByRank<T> {
    /// The number of ranks in the job.
    pub size: usize,
    /// What all other ranks read as.
    pub unknown: T,
    known: FxHashMap<usize, T>,
    make: fn(usize, &T) -> T,
}

impl<T> ByRank<T> {
    /// `make` gives a rank's first value, from what it has read as so far.
    pub fn new(size: usize, unknown: T, make: fn(usize, &T) -> T) -> Self {
        Self { size, unknown, known: FxHashMap::default(), make }
    }

    /// The known ranks that pass `test`, in ascending order.
    pub fn select(&self, test: impl Fn(&T) -> bool) -> Vec<usize> {
        let mut ranks = Vec::from_iter(self.known.iter().filter(|(_, it)| test(it)).map(|(&rank, _)| rank));
        ranks.sort_unstable();
        ranks
    }

    /// Every value, with [`unknown`](Self::unknown).
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.known.values_mut().chain([&mut self.unknown])
    }
}

impl<T> Index<usize> for ByRank<T> {
    type Output = T;

    #[inline]
    fn index(&self, rank: usize) -> &T {
        self.known.get(&rank).unwrap_or(&self.unknown)
    }
}

impl<T> IndexMut<usize> for ByRank<T> {
    #[inline]
    fn index_mut(&mut self, rank: usize) -> &mut T {
        self.known.entry(rank).or_insert_with(|| (self.make)(rank, &self.unknown))
    }
}
