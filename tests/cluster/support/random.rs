//! Seeded random numbers.

use std::env;
use std::sync::LazyLock;

pub(crate) fn seed() -> u64 {
    static SEED: LazyLock<u64> = LazyLock::new(|| match env::var("CLUSTER_TEST_SEED") {
        Ok(text) => text.parse().expect("CLUSTER_TEST_SEED is a whole number"),
        Err(_) => 1,
    });
    *SEED
}

/// A SplitMix64 generator. Ranks that start from the same key make the same choices without talking.
pub(crate) struct Random(u64);

impl Random {
    pub(crate) fn new(key: &[usize]) -> Self {
        key.iter().fold(Self(seed()), |mut random, &part| Self(random.next() ^ part as u64))
    }

    pub(crate) fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub(crate) fn below(&mut self, limit: usize) -> usize {
        self.next() as usize % limit
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}
