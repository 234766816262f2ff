//! Seeded data, lengths that are worth trying, and buffers that notice a stray write.

use std::ops::{Deref, DerefMut};
use std::sync::LazyLock;

use comm_core::Team;

pub use super::random::{Random, seed};

/// `period` repeated to `len` bytes. Tests are built without optimisation, so long data is made and checked
/// only by whole copies and comparisons.
pub fn tile(period: &[u8], len: usize) -> Vec<u8> {
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

/// Bytes that depend on `key`. Their period is prime, so a piece that lands in the wrong place shows.
pub fn pattern(key: &[usize], len: usize) -> Vec<u8> {
    const PERIOD: usize = 4093;
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut random = Random::new(&[]);
        bytemuck::cast_slice(&[(); 4096].map(|()| random.next())).to_vec()
    });
    let start = Random::new(key).below(NOISE.len() - PERIOD);
    tile(&NOISE[start..][..PERIOD.min(len.max(1))], len)
}

/// The lengths in bytes at which this team changes algorithm.
pub fn switch_points(team: &Team) -> Vec<usize> {
    let points = comm_core::internal::testing::switch_points(team);
    assert!(!points.is_empty());
    points
}

/// Lengths in bytes: none, a few, and those on both sides of each switch of algorithm.
pub fn lengths(team: &Team) -> Vec<usize> {
    let mut lengths = vec![0, 1, 8, 1000, long(team)];
    lengths.extend(switch_points(team).into_iter().flat_map(|at| [at.saturating_sub(1), at, at + 1]));
    lengths.sort_unstable();
    lengths.dedup();
    lengths
}

/// A length in bytes that lies beyond every switch of algorithm and is no round number.
pub fn long(team: &Team) -> usize {
    switch_points(team).into_iter().max().unwrap() * 2 + 4321
}

/// Compares long data without printing all of it.
#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8], what: impl std::fmt::Display) {
    assert_eq!(found.len(), expected.len(), "the length after {what}");
    if found != expected {
        let at = found.iter().zip(expected).position(|(found, expected)| found != expected).unwrap();
        let shown = at..found.len().min(at + 16);
        let (len, found, expected) = (found.len(), &found[shown.clone()], &expected[shown]);
        panic!("{what}: from byte {at} of {len}, found {found:02x?} and expected {expected:02x?}");
    }
}

/// Bytes at a random place in a cache line, between guards that are checked when it is dropped.
pub struct Buffer {
    storage: Vec<u8>,
    start: usize,
    len: usize,
}

impl Buffer {
    const GUARD: [u8; 64] = [0xa5; 64];

    /// A copy of `data` whose address is a multiple of `align`.
    pub fn new(data: &[u8], align: usize, random: &mut Random) -> Self {
        let mut storage = vec![Self::GUARD[0]; data.len() + 4 * 64];
        let start = storage.as_ptr().align_offset(64) + 64 + random.below(64 / align) * align;
        storage[start..][..data.len()].copy_from_slice(data);
        Self { storage, start, len: data.len() }
    }

    /// Room for a result, filled with something that no result is.
    pub fn blank(len: usize, align: usize, random: &mut Random) -> Self {
        Self::new(&vec![0xdd; len], align, random)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.storage[self.start..][..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.storage[self.start..][..self.len]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_same(&self.storage[self.start - 64..][..64], &Self::GUARD, "the bytes before a buffer");
            assert_same(&self.storage[self.start + self.len..][..64], &Self::GUARD, "the bytes after one");
        }
    }
}
