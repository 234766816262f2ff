//! Ranks that disagree all get a mismatch with the lines of the calls, and no data.

use unicomm::gpu::{Gpu, Stream};
use unicomm::{Error, Op, Result, Team};

use crate::support::*;

in_every_way!(in_a_collective, in_a_message);

type Call<'a> = &'a dyn Fn(&Gpu) -> Result<()>;

/// Has a new `Gpu` make a call, which must end in a mismatch whose text has these words. A rank that takes no part in
/// a message may not be told the text.
#[track_caller]
fn expect(team: &Team, stream: &Stream, call: Call<'_>, words: &[&str]) -> Result<()> {
    let gpu = Gpu::new(team)?;
    team.barrier()?;
    let first = call(&gpu).err().filter(|error| !matches!(error, Error::InvalidArgument { .. }));
    let errors = [gpu.barrier(stream).and_then(|()| stream.synchronize()), gpu.check(), gpu.barrier(stream)];
    for error in errors.map(Result::unwrap_err).into_iter().chain(first) {
        let has_words =
            words.is_empty() || words.iter().chain(&[file!()]).all(|words| error.to_string().contains(words));
        assert!(matches!(error, Error::Mismatch { .. }) && has_words, "{words:?}: {error:?}");
    }
    _ = stream.synchronize();
    Ok(())
}

pub(crate) fn disagree_in_collectives(team: &Team, outer: &Gpu, stream: &Stream) -> Result<()> {
    let (floats, integers) = (outer.alloc::<f32>(100_000)?, outer.alloc::<i32>(8)?);
    let (few, is_odd) = (floats.slice(..8), team.rank() == team.size() - 1);
    let usual = |gpu: &Gpu| gpu.all_reduce(few, Op::Sum, stream);
    let (odd, line) = (|gpu: &Gpu| gpu.all_reduce(few, Op::Max, stream), format!("{}:{}", file!(), line!()));
    let counts = |gpu: &Gpu, last: usize| {
        let counts = Vec::from_iter((1..gpu.size()).map(|_| 0).chain([last]));
        gpu.all_to_all_varying(floats.slice(..0), &vec![0; gpu.size()], floats.slice(..last), &counts, stream)
    };
    let is_first_or_last = is_odd || team.rank() == 0;
    let cases: [(Call<'_>, Call<'_>, &[&str]); 9] = [
        (&usual, &odd, &["with Max", "with Sum", &line]),
        (&usual, &|gpu| gpu.all_reduce(&floats, Op::Sum, stream), &["all_reduce of 100000 x f32"]),
        (&usual, &|gpu| gpu.all_reduce(&integers, Op::Sum, stream), &["of 8 x i32"]),
        (&usual, &|gpu| gpu.all_reduce(few, Op::Xor, stream), &["all_reduce with a bad argument"]),
        (&usual, &|gpu| counts(gpu, 0), &["all_to_all_varying"]),
        (&usual, &|gpu| gpu.alloc::<u8>(2).map(drop), &["alloc of 2 x u8"]),
        (&|gpu| gpu.broadcast(few, 0, stream), &|gpu| gpu.broadcast(few, 1, stream), &["from root 1"]),
        (&|gpu| gpu.alloc::<u8>(1).map(drop), &|gpu| gpu.alloc::<u8>(2).map(drop), &["alloc of 2 x u8"]),
        (
            &|gpu| counts(gpu, if gpu.rank() == 0 { 3 } else { 0 }),
            &|gpu| counts(gpu, 0),
            if is_first_or_last { &["of 0 x f32", "of 3 x f32"] } else { &[] },
        ),
    ];
    stream.upload(few, &[1.0; 8])?;
    for (usual, odd, words) in cases {
        expect(team, stream, if is_odd { odd } else { usual }, words)?;
    }
    if team.topology().node_count() == 1 && (0..outer.size()).all(|rank| outer.is_mapped(rank)) {
        assert_eq!(read(stream, few)?, [1.0; 8]);
    }
    Ok(())
}

pub(crate) fn disagree_in_messages(team: &Team, outer: &Gpu, stream: &Stream) -> Result<()> {
    let (floats, integers, last) = (outer.alloc::<f32>(100_001)?, outer.alloc::<i32>(8)?, team.size() - 1);
    stream.upload(&floats, &vec![team.rank() as f32; 100_001])?;
    let cases: [(usize, Call<'_>, &str); 4] = [
        (8, &|gpu| gpu.recv(floats.slice(..7), 0, stream), "of 7 x f32"),
        (100_000, &|gpu| gpu.recv(floats.slice(..7), 0, stream), "of 7 x f32"),
        (0, &|gpu| gpu.recv(floats.slice(..7), 0, stream), "of 7 x f32"),
        (8, &|gpu| gpu.recv(&integers, 0, stream), "of 8 x i32"),
    ];
    for (len, receive, words) in cases {
        let call = |gpu: &Gpu| match gpu.rank() {
            0 => gpu.send(floats.slice(..len), last, stream),
            rank if rank == last => receive(gpu),
            _ => Ok(()),
        };
        let words = [&format!("rank 0 sent a message of {len} x f32"), words];
        expect(team, stream, &call, if [0, last].contains(&team.rank()) { &words } else { &[] })?;
    }
    assert!(read(stream, floats.slice(7..))?.iter().all(|&value| value == team.rank() as f32));
    Ok(())
}

fn in_a_collective(way: Way) -> Result<()> {
    on_ranks(way, 3, disagree_in_collectives)
}

fn in_a_message(way: Way) -> Result<()> {
    on_ranks(way, 3, disagree_in_messages)
}
