//! Seeded random numbers.

use std::env;
use std::ops::Range;
use std::sync::LazyLock;
use std::time::Duration;

pub fn seed() -> u64 {
    static SEED: LazyLock<u64> = LazyLock::new(|| match env::var("CLUSTER_TEST_SEED") {
        Ok(text) => text.parse().expect("CLUSTER_TEST_SEED is a whole number"),
        Err(_) => 1,
    });
    *SEED
}

/// A SplitMix64 generator. Ranks that start from the same key make the same choices without talking.
pub struct Random(u64);

impl Random {
    pub fn new(key: &[usize]) -> Self {
        key.iter().fold(Self(seed()), |mut random, &part| Self(random.next() ^ part as u64))
    }

    #[expect(clippy::should_implement_trait, reason = "it never ends")]
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.next() as usize % limit
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    /// A part of a key for another generator, or for a pattern.
    pub fn key(&mut self) -> usize {
        self.next() as usize
    }

    /// A number for which every order of magnitude in the range is as likely as any other.
    pub fn any_scale(&mut self, range: Range<usize>) -> usize {
        let fraction = (self.next() >> 11) as f64 / (1_u64 << 53) as f64;
        (range.start as f64 * (range.end as f64 / range.start as f64).powf(fraction)) as usize
    }

    pub fn microseconds(&mut self, range: Range<usize>) -> Duration {
        Duration::from_micros(self.any_scale(range) as u64)
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        (1..items.len()).for_each(|index| items.swap(index, self.below(index + 1)));
    }
}
