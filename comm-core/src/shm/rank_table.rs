//! A small map in shared memory from ranks of the job to values of four bits. Entries are never changed or removed.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

/// Room for [`MOST_RANKS`](super::MOST_RANKS). It is prime, so that ranks at any even spacing do not collide.
pub(super) const CAPACITY: usize = 4099;

/// Each word is 0, or one more than a rank above its value. No other data hangs on them.
pub(super) struct RankTable<'a>(pub(super) &'a [AtomicU32]);

fn decode(word: u32) -> Option<(usize, u32)> {
    Some(((word >> 4).checked_sub(1)? as usize, word & 15))
}

impl RankTable<'_> {
    fn places_for(&self, rank: usize) -> impl Iterator<Item = usize> {
        (rank..rank + self.0.len()).map(|index| index % self.0.len())
    }

    /// Returns the rank's place, or `None` if the table is full. The first value stands.
    pub(super) fn insert(&self, rank: usize, value: u32) -> Option<usize> {
        self.places_for(rank).find(|&index| {
            let taken =
                self.0[index].compare_exchange(0, (rank as u32 + 1) << 4 | value, Relaxed, Relaxed).err();
            taken.and_then(decode).is_none_or(|(other, _)| other == rank)
        })
    }

    /// The rank's place and value.
    pub(super) fn find(&self, rank: usize) -> Option<(usize, u32)> {
        let mut entries =
            self.places_for(rank).map_while(|index| Some((index, decode(self.0[index].load(Relaxed))?)));
        entries.find_map(|(index, (other, value))| (other == rank).then_some((index, value)))
    }

    pub(super) fn ranks(&self) -> impl Iterator<Item = usize> {
        self.0.iter().filter_map(|word| Some(decode(word.load(Relaxed))?.0))
    }
}
