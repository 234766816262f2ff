//! The quick engine: random changes to the seeds, the same in every run.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

const INPUTS: usize = 2000;

/// What numbers and separators are made of.
const TELLING: &[u8] = b"\0\x01\x7f\x80\xf0\xf8\xff\n ,-.:=[]09";

pub(crate) fn run(seeds: &[Vec<u8>], body: &dyn Fn(&[u8])) {
    let mut random = Rng::with_seed(0);
    for seed in seeds.iter().cycle().take(INPUTS) {
        let mut input = seed.clone();
        for _ in 0..random.usize(1..=4) {
            let other = &seeds[random.usize(..seeds.len())];
            change(&mut input, other, &mut random);
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| body(&input)));
        assert!(outcome.is_ok(), "the input was b\"{}\"", input.escape_ascii());
    }
}

/// Leaves the first byte, which chooses the part.
fn change(input: &mut Vec<u8>, other: &[u8], random: &mut Rng) {
    let at = random.usize(1..=input.len());
    let (end, old) = ((at + 1).min(input.len()), input.get(at).copied().unwrap_or(0));
    let (end, new) = match random.u8(..8) {
        0 => (end, vec![random.u8(..)]),
        1 => (end, vec![old ^ 1 << random.u8(..8)]),
        2 => (end, vec![old.wrapping_add_signed(random.i8(-2..=2))]),
        3 => (end, vec![TELLING[random.usize(..TELLING.len())]]),
        4 => (at, vec![TELLING[random.usize(..TELLING.len())]; random.usize(1..=20)]),
        5 => (random.usize(at..=input.len().min(at + 8)), Vec::new()),
        6 => (input.len(), Vec::new()),
        _ => (random.usize(at..=input.len()), other[random.usize(1..=other.len())..].to_vec()),
    };
    input.splice(at..end, new);
}
