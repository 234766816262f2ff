//! Times what has no placement: small collectives on more ranks than cores, and matching in long queues.
//!
//! The ranks are not pinned, meet in a barrier, and take the slowest rank's time.

use std::hint::black_box;
use std::time::Instant;

use unicomm::{Op, Result, Team};

/// The sizes of job that share the two cores.
pub(crate) const CROWDS: [usize; 3] = [4, 8, 32];

/// How many messages or receives wait.
pub(crate) const WAITING: usize = 10_000;

const BATCHES: usize = 5;

/// Long enough for a batch to span many of the scheduler's time slices.
const SHORTEST_BATCH_SECONDS: f64 = 0.05;

/// A name in the programs' output, and what the tables call it.
pub(crate) type Names = (&'static str, &'static str);

pub(crate) const CROWDED: [Names; 5] = [
    ("barrier", "barrier"),
    ("allreduce", "allreduce 8 B"),
    ("broadcast", "broadcast 8 B"),
    ("allgather", "allgather 8 B"),
    ("alltoall", "alltoall 8 B"),
];

pub(crate) const MATCHING: [Names; 4] = [
    ("messages-in-order", "messages wait, received in order"),
    ("messages-reversed", "messages wait, received in reverse"),
    ("receives-in-order", "receives wait, sent in order"),
    ("receives-reversed", "receives wait, sent in reverse"),
];

/// A line for each batch of each of [`CROWDED`].
pub(crate) fn crowded(team: &Team) -> Result<Vec<String>> {
    let (mut mine, mut root) = ([1.0f32; 2], 0);
    let (outgoing, mut incoming) = (vec![1.0f32; 2 * team.size()], vec![0.0; 2 * team.size()]);
    let mut broadcast = || {
        root = (root + 1) % team.size();
        team.broadcast(black_box(&mut [1.0f32; 2]), root)
    };
    let lines = [
        time(team, CROWDED[0], 1, || team.barrier())?,
        time(team, CROWDED[1], 1, || {
            mine = [1.0; 2];
            team.all_reduce(black_box(&mut mine), Op::Sum)
        })?,
        time(team, CROWDED[2], 1, &mut broadcast)?,
        time(team, CROWDED[3], 1, || team.all_gather(&mine, black_box(&mut incoming)))?,
        time(team, CROWDED[4], 1, || team.all_to_all(&outgoing, black_box(&mut incoming)))?,
    ];
    Ok(lines.concat())
}

/// A line for each batch of each of [`MATCHING`]. Rank 0 sends 8 bytes with each tag to rank 1.
pub(crate) fn matching(team: &Team) -> Result<Vec<String>> {
    let tags = |reversed| (0..WAITING as u32).map(move |i| if reversed { WAITING as u32 - 1 - i } else { i });
    let send_all = |reversed| tags(reversed).try_for_each(|tag| team.send(&[0u64], 1, tag));
    let messages_wait = |reversed| {
        if team.rank() == 0 {
            send_all(false)?;
            team.barrier()?;
        } else {
            team.barrier()?;
            tags(reversed).try_for_each(|tag| team.recv(&mut [0u64], 0, tag).map(drop))?;
        }
        team.barrier()
    };
    let mut inbox = vec![[0u64]; WAITING];
    let mut receives_wait = |reversed| {
        if team.rank() == 0 {
            return team.barrier().and_then(|()| send_all(reversed));
        }
        team.scope(|scope| {
            inbox
                .iter_mut()
                .zip(tags(false))
                .try_for_each(|(into, tag)| scope.recv(into, 0, tag).map(drop))?;
            team.barrier()
        })
    };
    let lines = [
        time(team, MATCHING[0], WAITING, || messages_wait(false))?,
        time(team, MATCHING[1], WAITING, || messages_wait(true))?,
        time(team, MATCHING[2], WAITING, || receives_wait(false))?,
        time(team, MATCHING[3], WAITING, || receives_wait(true))?,
    ];
    Ok(lines.concat())
}

fn time(
    team: &Team,
    (name, _): Names,
    per_round: usize,
    mut round: impl FnMut() -> Result<()>,
) -> Result<Vec<String>> {
    let mut batch = |rounds: usize| -> Result<f64> {
        team.barrier()?;
        let start = Instant::now();
        (0..rounds).try_for_each(|_| round())?;
        let mut seconds = [start.elapsed().as_secs_f64()];
        team.all_reduce(&mut seconds, Op::Max)?;
        Ok(seconds[0])
    };
    let mut rounds = 1;
    batch(rounds)?;
    while batch(rounds)? < SHORTEST_BATCH_SECONDS {
        rounds *= 2;
    }
    let line = |_| {
        let microseconds = batch(rounds)? * 1e6 / (rounds * per_round) as f64;
        Ok(format!("{name} {} unpinned {microseconds:.4}", team.size()))
    };
    (0..BATCHES).map(line).collect()
}
