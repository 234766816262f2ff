//! More ways to draw from the cluster tests' generator.

use std::ops::Range;
use std::time::Duration;

pub(crate) use crate::support::data::Random;

impl Random {
    pub(crate) fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    /// A part of a key for another generator, or for a pattern.
    pub(crate) fn key(&mut self) -> usize {
        self.next() as usize
    }

    /// A number for which every order of magnitude in the range is as likely as any other.
    pub(crate) fn any_scale(&mut self, range: Range<usize>) -> usize {
        let fraction = (self.next() >> 11) as f64 / (1_u64 << 53) as f64;
        (range.start as f64 * (range.end as f64 / range.start as f64).powf(fraction)) as usize
    }

    pub(crate) fn microseconds(&mut self, range: Range<usize>) -> Duration {
        Duration::from_micros(self.any_scale(range) as u64)
    }

    pub(crate) fn shuffle<T>(&mut self, items: &mut [T]) {
        (1..items.len()).for_each(|index| items.swap(index, self.below(index + 1)));
    }
}
