//! A small set in shared memory, which gives each rank of a node a place. Entries are never changed or removed.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

/// Room for [`MOST_RANKS`](super::MOST_RANKS). It is prime, so that ranks at any even spacing do not collide.
pub(super) const CAPACITY: usize = 4099;

/// Each word is 0, or one more than a rank of the job. No other data hangs on them.
pub(super) struct RankTable<'a>(pub(super) &'a [AtomicU32]);

impl RankTable<'_> {
    fn places_for(&self, rank: usize) -> impl Iterator<Item = usize> {
        (rank..rank + self.0.len()).map(|index| index % self.0.len())
    }

    fn rank_at(&self, index: usize) -> Option<usize> {
        (self.0[index].load(Relaxed) as usize).checked_sub(1)
    }

    /// Returns the rank's place, or `None` if the table is full.
    pub(super) fn insert(&self, rank: usize) -> Option<usize> {
        self.places_for(rank).find(|&index| {
            let _ = self.0[index].compare_exchange(0, rank as u32 + 1, Relaxed, Relaxed);
            self.rank_at(index) == Some(rank)
        })
    }

    pub(super) fn find(&self, rank: usize) -> Option<usize> {
        let mut entries = self.places_for(rank).map_while(|index| Some((index, self.rank_at(index)?)));
        entries.find_map(|(index, other)| (other == rank).then_some(index))
    }

    pub(super) fn ranks(&self) -> impl Iterator<Item = usize> {
        (0..self.0.len()).filter_map(|index| self.rank_at(index))
    }
}
