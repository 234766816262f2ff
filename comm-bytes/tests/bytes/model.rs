//! Random sequences of calls on every backing, against plain `Vec`s.

use std::fs;
use std::path::Path;

use comm_bytes::{Backing, Bytes, Pool, SharedMemory, Storage};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::support::file_of;

/// Where the window lies in its file: across a page boundary, and at no round offset.
const LEAD: usize = 4001;

#[derive(Clone, Debug)]
enum Step {
    Clone,
    Drop,
    Split(Index),
    Slice(Index, Index),
    Shard(Index, usize),
    Chunks(usize),
    Modify(Index, u8),
    Read,
    View,
    ThroughVec,
    ThroughWideVec,
    Compare(Index),
}

fn step() -> impl Strategy<Value = Step> {
    let index = any::<Index>;
    prop_oneof![
        3 => Just(Step::Clone),
        3 => Just(Step::Drop),
        3 => index().prop_map(Step::Split),
        3 => (index(), index()).prop_map(|(from, to)| Step::Slice(from, to)),
        1 => (index(), 1..5usize).prop_map(|(part, count)| Step::Shard(part, count)),
        1 => (1..100usize).prop_map(Step::Chunks),
        3 => (index(), 1..=255u8).prop_map(|(from, change)| Step::Modify(from, change)),
        3 => Just(Step::Read),
        1 => Just(Step::View),
        1 => Just(Step::ThroughVec),
        1 => Just(Step::ThroughWideVec),
        1 => index().prop_map(Step::Compare),
    ]
}

type Pair = (Bytes, Vec<u8>);

/// Uses up one buffer, and gives the buffers that come of it, each with what it must hold.
fn apply(step: &Step, (mut bytes, mut model): Pair, others: &[Pair]) -> Vec<Pair> {
    let len = model.len();
    match *step {
        Step::Clone => return vec![(bytes.clone(), model.clone()), (bytes, model)],
        Step::Drop if !others.is_empty() => return vec![],
        Step::Drop => {}
        Step::Split(at) => {
            let at = at.index(len + 1);
            let (left, right) = bytes.split_at(at).unwrap();
            return vec![(left, model[..at].to_vec()), (right, model[at..].to_vec())];
        }
        Step::Slice(from, to) => {
            let range = from.index(len + 2)..to.index(len + 2);
            match (bytes.slice(range.clone()), model.get(range).map(<[u8]>::to_vec)) {
                (Ok(part), Some(expected)) => return vec![(part, expected), (bytes, model)],
                (Err(_), None) => {}
                (part, expected) => panic!("the slice is {part:?}, and the model's is {expected:?}"),
            }
        }
        Step::Shard(part, count) => {
            let lengths: Vec<_> = (0..count).map(|part| (part..len).step_by(count).len()).collect();
            let part = part.index(count);
            let expected = &model[lengths[..part].iter().sum()..][..lengths[part]];
            return vec![(bytes.shard(part, count, 1).unwrap(), expected.to_vec())];
        }
        Step::Chunks(size) => {
            let chunks = bytes.chunks(size).unwrap();
            assert_eq!(chunks.len(), model.chunks(size).len());
            let chunks: Vec<_> = chunks.map(|chunk| chunk.read().unwrap().to_vec()).collect();
            assert_eq!(chunks, model.chunks(size).collect::<Vec<_>>());
        }
        Step::Modify(from, change) => {
            for contents in [bytes.modify().unwrap(), &mut model] {
                contents[from.index(len + 1)..].iter_mut().for_each(|byte| *byte ^= change);
            }
        }
        Step::Read => assert_eq!(bytes.read().unwrap(), model),
        Step::View => {
            let suits = len % 2 == 0 && (len == 0 || bytes.alignment() >= 2);
            let view = bytes.view::<u16>().ok().map(bytemuck::cast_slice);
            assert_eq!(view, suits.then_some(&model[..]));
        }
        Step::ThroughVec => bytes = bytes.into_vec::<u8>().unwrap().into(),
        Step::ThroughWideVec if len % 4 == 0 => bytes = bytes.into_vec::<u32>().unwrap().into(),
        Step::ThroughWideVec => assert!(bytes.clone().into_vec::<u32>().is_err()),
        Step::Compare(other) if !others.is_empty() => {
            let (other, other_model) = other.get(others);
            assert_eq!(bytes == *other, model == *other_model);
            assert_eq!(bytes == *other_model, model == *other_model);
        }
        Step::Compare(_) => assert_eq!(bytes, model),
    }
    vec![(bytes, model)]
}

/// `make` is given the contents, and a file that has them at `LEAD`. Set PROPTEST_RNG_SEED and
/// PROPTEST_CASES to explore further.
fn behaves_like_a_vec(backing: Backing, make: impl Fn(&[u8], &Path) -> Bytes) {
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(0x5eed);
    }
    let cases = (vec(any::<u8>(), 0..200), vec((any::<Index>(), step()), 0..30));
    let outcome = TestRunner::new(config).run(&cases, |(contents, steps)| {
        let on_disk = [&[0xee; LEAD][..], &contents, &[0xee; 9]].concat();
        let file = file_of(&on_disk);
        let mut live = vec![(make(&contents, file.path()), contents)];
        assert_eq!(live[0].0.backing(), backing);
        for (which, step) in steps {
            let chosen = live.swap_remove(which.index(live.len()));
            let results = apply(&step, chosen, &live);
            live.extend(results);
            // By copy, so that checking does not load the windows that the steps have left unloaded.
            for (bytes, model) in &live {
                let mut copy = vec![0u8; bytes.len()];
                bytes.copy_into(&mut copy).unwrap();
                assert_eq!(copy, *model, "after {step:?}");
            }
        }
        assert_eq!(fs::read(&file).unwrap(), on_disk);
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

fn filled(mut bytes: Bytes, contents: &[u8]) -> Bytes {
    bytes.modify().unwrap().copy_from_slice(contents);
    bytes
}

#[test]
fn heap() {
    behaves_like_a_vec(Backing::Heap, |contents, _| filled(Bytes::zeroed(contents.len()).unwrap(), contents));
}

#[test]
fn taken_vec() {
    behaves_like_a_vec(Backing::Vec, |contents, _| contents.to_vec().into());
}

#[test]
fn static_data() {
    behaves_like_a_vec(Backing::Static, |contents, _| Bytes::from_static(contents.to_vec().leak()));
}

#[test]
fn file_window() {
    behaves_like_a_vec(Backing::File, |contents, path| {
        Bytes::from_file(path, LEAD as u64, contents.len() as u64).unwrap()
    });
}

#[test]
fn mapped_file() {
    behaves_like_a_vec(Backing::Mapped, |contents, path| {
        // SAFETY: the file belongs to this case, which does not write it again.
        unsafe { Bytes::map_file(path, LEAD as u64, contents.len() as u64) }.unwrap()
    });
}

#[test]
fn shared_memory() {
    behaves_like_a_vec(Backing::Shared, |contents, path| {
        let window = Bytes::from_file(path, LEAD as u64, contents.len() as u64).unwrap();
        SharedMemory::copy_of(&window).unwrap().map().unwrap()
    });
}

#[test]
fn pooled() {
    let pool = Pool::new(1 << 16);
    behaves_like_a_vec(Backing::Pool, |contents, _| filled(pool.take(contents.len()).unwrap(), contents));
}

#[test]
fn storage_of_another_crate() {
    struct Boxed(Box<[u8]>);
    impl Storage for Boxed {
        fn backing(&self) -> Backing {
            Backing::Other("boxed")
        }
        fn as_slice(&self) -> &[u8] {
            &self.0
        }
        fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
            Some(&mut self.0)
        }
    }
    behaves_like_a_vec(Backing::Other("boxed"), |contents, _| Bytes::from_storage(Boxed(contents.into())));
}

#[cfg(feature = "bytes")]
#[test]
fn bytes_crate() {
    behaves_like_a_vec(Backing::Other("bytes::Bytes"), |contents, _| {
        bytes::Bytes::copy_from_slice(contents).into()
    });
}
