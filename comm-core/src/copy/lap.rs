//! Choosing how much of a ring long transfers use.
//!
//! On some processors a line costs twice as much to write while its reader's cache still holds it. There
//! the whole ring is best, because it is longer than that cache. On others that costs nothing extra, and a
//! short lap is best, because it pushes less of the program's own data out of both caches.

use std::cell::Cell;

use super::{LONGEST_PIECE, Race, Way};
use crate::tiny::or_tiny;

/// Enough for the pieces that can be under way.
pub(crate) const SHORT_LAP: usize = or_tiny(8 * LONGEST_PIECE, 1 << 10);

/// A turn is this many timed writes, of which the first few bring the caches into the state of its lap.
const SETTLING: u32 = 8;
const COUNTED: u32 = 16;

/// A write's time does not show what a short lap saves the program afterwards.
const SHORT_LAP_HANDICAP: f32 = 0.85;

/// A race in which [`Way::Rival`] is the short lap.
#[derive(Debug, Default)]
pub(super) struct Lap {
    race: Race,
    way: Cell<Way>,
    writes: Cell<u32>,
    /// A mean of logarithms makes little of a write that was interrupted.
    sum_of_logarithms: Cell<f32>,
}

impl Lap {
    #[inline]
    pub(super) fn is_short(&self) -> bool {
        or_tiny(self.way.get() == Way::Rival, true)
    }

    /// Notes the cost of a write, in nanoseconds per byte.
    pub(super) fn record(&self, cost: f32) {
        self.writes.update(|writes| writes + 1);
        if self.writes.get() > SETTLING {
            self.sum_of_logarithms.update(|sum| sum + cost.ln());
        }
        if self.writes.get() == SETTLING + COUNTED {
            let (way, cost) = (self.way.get(), (self.sum_of_logarithms.take() / COUNTED as f32).exp());
            self.race.update(way, if way == Way::Rival { cost * SHORT_LAP_HANDICAP } else { cost });
            self.way.set(self.race.pick());
            self.writes.set(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The percentage of writes that take the short lap, if they cost this much more there.
    fn short_share(penalty: f32) -> usize {
        let lap = Lap::default();
        let write = |index: &usize| {
            let is_short = lap.way.get() == Way::Rival;
            let interruption = if index.is_multiple_of(97) { 5.0 } else { 1.0 };
            lap.record(interruption * if is_short { penalty } else { 1.0 });
            is_short
        };
        (0..100_000).filter(write).count() / 1000
    }

    #[test]
    fn the_short_lap_is_taken_unless_its_writes_cost_more() {
        assert!(short_share(1.0) >= 90);
        assert!(short_share(2.0) <= 2);
    }
}
