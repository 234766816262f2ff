//! Finding room in a rank's staging ring for the data of its next round.

use super::rounds::SLOTS;

/// The most data in one round is this part of the ring. The rounds that may still be read leave at most
/// `SLOTS` gaps, and so always one that is as long.
pub(super) const ROUNDS_IN_RING: usize = 2 * SLOTS;

/// Where the data of the latest round in each slot lies.
#[derive(Default)]
pub(super) struct Staging {
    starts: [u32; SLOTS],
    ends: [u32; SLOTS],
    /// The end of the latest data of all.
    pub(super) free: usize,
}

impl Staging {
    /// Gives the round in `slot` the offset of `len` bytes, in place of the round that was there before.
    /// It goes back to the start of the ring after `lap` bytes, if there is room there.
    #[inline]
    pub(super) fn place(&mut self, slot: usize, len: usize, lap: usize) -> usize {
        let len = len.next_multiple_of(64);
        self.ends[slot] = 0;
        let mut at = self.free;
        if at + len > lap || self.end_of_obstacles(at, len) != 0 {
            at = self.first_gap(len);
        }
        self.free = at + len;
        (self.starts[slot], self.ends[slot]) = (at as u32, self.free as u32);
        at
    }

    #[cold]
    fn first_gap(&self, len: usize) -> usize {
        let mut at = 0;
        while let end @ 1.. = self.end_of_obstacles(at, len) {
            at = end;
        }
        at
    }

    /// The end of the last data that overlaps a range, or 0.
    #[inline]
    fn end_of_obstacles(&self, at: usize, len: usize) -> usize {
        let (from, to) = (at as u32, (at + len) as u32);
        let obstacle = |(&start, &end): (&u32, &u32)| if (start < to) & (from < end) { end } else { 0 };
        self.starts.iter().zip(&self.ends).map(obstacle).fold(0, u32::max) as usize
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const RING: usize = 64 << 10;

    proptest! {
        #[test]
        fn data_lies_in_the_ring_and_clear_of_all_that_may_still_be_read(
            rounds in prop::collection::vec(
                (prop_oneof![0..=RING / ROUNDS_IN_RING, Just(RING / ROUNDS_IN_RING), 0..100usize], 0..=2 * RING),
                0..300,
            ),
        ) {
            let (mut staging, mut placed) = (Staging::default(), Vec::<(usize, usize)>::new());
            for (round, (len, lap)) in rounds.into_iter().enumerate() {
                let at = if len <= 32 { 0 } else { staging.place(round % SLOTS, len, lap.min(RING)) };
                let end = if len <= 32 { 0 } else { at + len };
                prop_assert!(end <= RING);
                prop_assert!(placed.iter().rev().take(SLOTS - 1).all(|old| old.1 <= at || end <= old.0));
                placed.push((at, end));
            }
        }
    }
}
