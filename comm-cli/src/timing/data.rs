//! What a round does with its buffers: it touches them when it is timed, and fills and compares them
//! when it is checked.

use std::cell::{Cell, OnceCell};
use std::sync::LazyLock;

use bytemuck::{cast_slice, cast_slice_mut};

const LINE_BYTES: usize = 64;

/// Whose input an output should hold.
#[derive(Clone, Copy)]
pub(super) enum Source {
    Rank(usize),
    /// That of a rank, from an offset on.
    Part(usize, usize),
    /// A block from each rank in turn: the one with this number in its input.
    EachRank {
        block: usize,
    },
}

pub(super) trait Data: Copy {
    /// Whether results are compared, for which some rounds must also meet.
    const IS_CHECKED: bool;

    /// Moves on to other contents. Every rank calls it equally often.
    fn advance(self) {}
    fn write(self, input: &mut [u8]) -> &mut [u8];
    fn read(self, output: &[u8], source: Source);
    /// Reads a block from each rank in turn, which lay at some offset in that rank's input.
    #[inline]
    fn read_blocks(self, mut output: &[u8], lengths: &[usize], offset: impl Fn(usize) -> usize) {
        if !Self::IS_CHECKED {
            return self.read(output, Source::Rank(0));
        }
        for (rank, &len) in lengths.iter().enumerate() {
            self.read(output.split_off(..len).unwrap_or_default(), Source::Part(rank, offset(rank)));
        }
    }
    fn write_terms(self, terms: &mut [f32]) -> &mut [f32];
    /// The sums of the first `ranks` ranks' terms, from number `first` on.
    fn read_sums(self, sums: &[f32], ranks: usize, first: usize);
    fn read_count(self, _found: u64, _expected: u64) {}
}

/// Writes or reads one word in every cache line.
#[derive(Clone, Copy)]
pub(super) struct Fresh;

impl Data for Fresh {
    const IS_CHECKED: bool = false;

    #[inline]
    fn write(self, input: &mut [u8]) -> &mut [u8] {
        let (start, len) = (input.as_mut_ptr(), input.len());
        debug_assert!(len == 0 || start.cast::<f32>().is_aligned());
        // SAFETY: each write is inside the slice, and the engine's buffers begin at a float.
        unsafe {
            for at in (0..len.saturating_sub(3)).step_by(LINE_BYTES) {
                start.add(at).cast::<f32>().write_volatile(1.0);
            }
            if (1..4).contains(&(len % LINE_BYTES)) {
                start.add(len - 1).write_volatile(1);
            }
        }
        input
    }

    #[inline]
    fn read(self, output: &[u8], _: Source) {
        for at in (0..output.len()).step_by(LINE_BYTES) {
            // SAFETY: it is inside the slice.
            unsafe { output.as_ptr().add(at).read_volatile() };
        }
    }

    #[inline]
    fn write_terms(self, terms: &mut [f32]) -> &mut [f32] {
        self.write(cast_slice_mut(terms));
        terms
    }

    #[inline]
    fn read_sums(self, sums: &[f32], _: usize, _: usize) {
        self.read(cast_slice(sums), Source::Rank(0));
    }
}

/// Contents repeat with these periods. They are primes, so that data in the wrong place is seen.
const BYTE_PERIOD: usize = 65_521;
const TERM_PERIOD: usize = 1021;

/// Two periods, so that one can be read from any start.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let step = |state: &u64| Some(state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407));
    let states = std::iter::successors(Some(1), step).take(BYTE_PERIOD);
    states.map(|state| (state >> 33) as u8).collect::<Vec<_>>().repeat(2)
});

/// Gives each rank and round contents of its own, and compares every byte that arrives.
///
/// A fault is kept for later, since a rank that stopped at it would leave the others waiting.
pub(super) struct Checker {
    me: usize,
    ranks: usize,
    round: Cell<usize>,
    fault: OnceCell<String>,
}

impl Checker {
    /// Enough for a second root, and for data that is left from the round before.
    pub(super) const ROUNDS: u64 = 2;

    pub(super) fn new((me, ranks): (usize, usize)) -> Self {
        Self { me, ranks, round: Cell::new(0), fault: OnceCell::new() }
    }

    /// The first wrong result, in words.
    pub(super) fn fault(self) -> Option<String> {
        self.fault.into_inner()
    }

    /// One period of the input of `rank`, from `offset` on.
    fn bytes(&self, rank: usize, offset: usize) -> &'static [u8] {
        &NOISE[(rank * 7919 + self.round.get() * 104_729 + offset) % BYTE_PERIOD..][..BYTE_PERIOD]
    }

    /// One period of small whole numbers, whose sums are exact in any order.
    fn terms(&self, weight: usize) -> Vec<f32> {
        self.bytes(0, 0)[..TERM_PERIOD]
            .iter()
            .map(|&byte| (weight * usize::from(1 + byte % 16)) as f32)
            .collect()
    }

    fn compare<T: PartialEq + std::fmt::Display>(
        &self,
        found: &[T],
        period: &[T],
        name: impl Fn(usize) -> String,
    ) {
        let mut pieces = found.chunks(period.len()).enumerate();
        if let Some((number, piece)) = pieces.find(|(_, piece)| **piece != period[..piece.len()]) {
            let at = piece.iter().zip(period).take_while(|(found, expected)| found == expected).count();
            let name = name(number * period.len() + at);
            self.fault.get_or_init(|| format!("{name} is {}, not {}", piece[at], period[at]));
        }
    }
}

fn weight(rank: usize) -> usize {
    1 + rank % 3
}

fn repeat<'a, T: Copy>(period: &[T], into: &'a mut [T]) -> &'a mut [T] {
    into.chunks_mut(period.len()).for_each(|piece| piece.copy_from_slice(&period[..piece.len()]));
    into
}

impl Data for &Checker {
    const IS_CHECKED: bool = true;

    fn advance(self) {
        self.round.update(|round| round + 1);
    }

    fn write(self, input: &mut [u8]) -> &mut [u8] {
        repeat(self.bytes(self.me, 0), input)
    }

    fn read(self, output: &[u8], source: Source) {
        let (ranks, offset) = match source {
            Source::Rank(rank) => (rank..rank + 1, 0),
            Source::Part(rank, offset) => (rank..rank + 1, offset),
            Source::EachRank { block } => (0..self.ranks, block * (output.len() / self.ranks)),
        };
        let len = output.len() / ranks.len();
        for (rank, found) in ranks.zip(output.chunks(len.max(1))) {
            self.compare(found, self.bytes(rank, offset), |at| format!("byte {at} from rank {rank}"));
        }
    }

    fn write_terms(self, terms: &mut [f32]) -> &mut [f32] {
        repeat(&self.terms(weight(self.me)), terms)
    }

    fn read_sums(self, sums: &[f32], ranks: usize, first: usize) {
        let mut expected = self.terms((0..ranks).map(weight).sum());
        expected.rotate_left(first % TERM_PERIOD);
        self.compare(sums, &expected, |at| format!("element {at} of the sum"));
    }

    fn read_count(self, found: u64, expected: u64) {
        self.compare(&[found], &[expected], |_| "a word".to_owned());
    }
}
