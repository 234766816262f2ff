//! The collectives that move data, blocking and in a scope, at the lengths around each switch of algorithm.

use unicomm::{Op, Result, Team};

use crate::support::data::{Buffer, Random, assert_same, lengths, long, pattern, switch_points};
use crate::support::dawdle;
use crate::support::run::full;

cases! {
    nobody_leaves_a_barrier_before_everyone_came,
    broadcast_reaches_everyone,
    gather_and_scatter_keep_rank_order,
    all_gather_keeps_rank_order,
    all_to_all_transposes,
    counts_may_vary_by_rank,
    counts_are_in_elements,
    back_to_back_collectives_do_not_overrun_a_slow_rank,
}

fn nobody_leaves_a_barrier_before_everyone_came(team: &Team) -> Result<()> {
    let arrivals = team.alloc_atomic::<u64>(1)?;
    for round in 1..=100 {
        if round % 40 == 0 && team.rank() == round % team.size() {
            dawdle();
        }
        team.atomic_add(arrivals.at(0, 0), 1)?;
        match round % 3 {
            0 => team.scope(|scope| scope.barrier()?.wait())?,
            1 if team.rank().is_multiple_of(2) => team.scope(|scope| scope.barrier().map(drop))?,
            _ => team.barrier()?,
        }
        assert!(team.load(arrivals.at(0, 0))? >= (round * team.size()) as u64);
    }
    Ok(())
}

/// One call of a collective.
#[derive(Clone, Copy, Debug)]
struct Trial {
    /// The bytes of one rank's block.
    len: usize,
    root: usize,
    in_scope: bool,
}

/// Block lengths that put the block, or all blocks together, on each side of a switch.
fn block_lengths(team: &Team) -> Vec<usize> {
    let mut blocks = lengths(team);
    blocks.extend(switch_points(team).into_iter().flat_map(|at| [at / team.size(), at / team.size() + 1]));
    // Every rank holds a block of every other, so big teams get only the shorter ones.
    let most = (if full() { 64 << 20 } else { 16 << 20 }) / team.size().pow(2);
    blocks.retain(|&len| len <= most);
    blocks
}

fn trials(team: &Team, lengths: Vec<usize>) -> Vec<Trial> {
    let mut random = Random::new(&[team.size()]);
    // A blocking call on one rank may meet a non-blocking one on another.
    let mixed = |len| Random::new(&[len, team.rank()]).below(3) != 0;
    let forms = lengths.into_iter().flat_map(|len| [(len, false), (len, mixed(len))]);
    forms.map(|(len, in_scope)| Trial { len, root: random.below(team.size()), in_scope }).collect()
}

/// One block for each rank, end to end.
fn joined(team: &Team, block: impl Fn(usize) -> Vec<u8>) -> Vec<u8> {
    (0..team.size()).map(block).collect::<Vec<_>>().concat()
}

pub(crate) fn broadcast_reaches_everyone(team: &Team) -> Result<()> {
    let random = &mut Random::new(&[team.rank()]);
    for trial @ Trial { len, root, in_scope } in trials(team, lengths(team)) {
        let mut data = Buffer::new(&pattern(&[team.rank(), len], len), 1, random);
        match in_scope {
            false => team.broadcast(&mut data, root)?,
            true => team.scope(|scope| scope.broadcast(&mut data, root).map(drop))?,
        }
        assert_same(&data, &pattern(&[root, len], len), format_args!("broadcast, {trial:?}"));
    }
    Ok(())
}

pub(crate) fn gather_and_scatter_keep_rank_order(team: &Team) -> Result<()> {
    let (me, random) = (team.rank(), &mut Random::new(&[team.rank()]));
    for trial @ Trial { len, root, in_scope } in trials(team, block_lengths(team)) {
        let mine = Buffer::new(&pattern(&[me, len], len), 1, random);
        let mut all = Buffer::blank(if me == root { len * team.size() } else { 0 }, 1, random);
        match in_scope {
            false => team.gather(&mine, &mut all, root)?,
            true => team.scope(|scope| scope.gather(&mine, &mut all, root).map(drop))?,
        }
        if me == root {
            assert_same(&all, &joined(team, |rank| pattern(&[rank, len], len)), format_args!("{trial:?}"));
        }
        let mut back = Buffer::blank(len, 1, random);
        match in_scope {
            false => team.scatter(&all, &mut back, root)?,
            true => team.scope(|scope| scope.scatter(&all, &mut back, root).map(drop))?,
        }
        assert_same(&back, &mine, format_args!("scatter, {trial:?}"));
    }
    Ok(())
}

pub(crate) fn all_gather_keeps_rank_order(team: &Team) -> Result<()> {
    let random = &mut Random::new(&[team.rank()]);
    for trial @ Trial { len, in_scope, .. } in trials(team, block_lengths(team)) {
        let mine = Buffer::new(&pattern(&[team.rank(), len], len), 1, random);
        let mut all = Buffer::blank(len * team.size(), 1, random);
        match in_scope {
            false => team.all_gather(&mine, &mut all)?,
            true => team.scope(|scope| scope.all_gather(&mine, &mut all).map(drop))?,
        }
        assert_same(&all, &joined(team, |rank| pattern(&[rank, len], len)), format_args!("{trial:?}"));
    }
    Ok(())
}

pub(crate) fn all_to_all_transposes(team: &Team) -> Result<()> {
    let (me, random) = (team.rank(), &mut Random::new(&[team.rank()]));
    for trial @ Trial { len, in_scope, .. } in trials(team, block_lengths(team)) {
        let outgoing = Buffer::new(&joined(team, |to| pattern(&[me, to], len)), 1, random);
        let mut incoming = Buffer::blank(outgoing.len(), 1, random);
        match in_scope {
            false => team.all_to_all(&outgoing, &mut incoming)?,
            true => team.scope(|scope| scope.all_to_all(&outgoing, &mut incoming).map(drop))?,
        }
        assert_same(&incoming, &joined(team, |from| pattern(&[from, me], len)), format_args!("{trial:?}"));
    }
    Ok(())
}

pub(crate) fn counts_may_vary_by_rank(team: &Team) -> Result<()> {
    let (me, size) = (team.rank(), team.size());
    let (lengths, long, random) = (block_lengths(team), long(team), &mut Random::new(&[me]));
    for round in 0..if size > 8 { 5 } else { 12 } {
        let count = |from: usize, to: usize| match (round, Random::new(&[round, from, to])) {
            (0, _) => 0,
            (1, mut random) => random.below(4),
            (2, _) => usize::from(from == size - 1 && to == 0) * long,
            (_, mut random) => random.pick(&lengths) * random.below(3).min(1),
        };
        let block = |from, to| pattern(&[round, from, to], count(from, to));
        let root = round % size;

        let counts: Vec<_> = (0..size).map(|from| count(from, 0)).collect();
        let (mine, everyones) = (Buffer::new(&block(me, 0), 1, random), joined(team, |from| block(from, 0)));
        let mut all = Buffer::blank(everyones.len(), 1, random);
        team.all_gather_varying(&mine, &mut all, &counts)?;
        assert_same(&all, &everyones, format_args!("all_gather_varying of {counts:?}"));

        let (expected, known) = if me == root { (&everyones[..], &counts[..]) } else { (&[][..], &[][..]) };
        let mut all = Buffer::blank(expected.len(), 1, random);
        team.gather_varying(&mine, &mut all, known, root)?;
        assert_same(&all, expected, format_args!("gather_varying of {counts:?} to {root}"));

        let mut back = Buffer::blank(mine.len(), 1, random);
        team.scatter_varying(&all, known, &mut back, root)?;
        assert_same(&back, &mine, format_args!("scatter_varying of {counts:?} from {root}"));

        let send_counts: Vec<_> = (0..size).map(|to| count(me, to)).collect();
        let recv_counts: Vec<_> = (0..size).map(|from| count(from, me)).collect();
        let outgoing = Buffer::new(&joined(team, |to| block(me, to)), 1, random);
        let mut incoming = Buffer::blank(recv_counts.iter().sum(), 1, random);
        team.all_to_all_varying(&outgoing, &send_counts, &mut incoming, &recv_counts)?;
        let expected = joined(team, |from| block(from, me));
        assert_same(&incoming, &expected, format_args!("all_to_all_varying of {recv_counts:?}"));
    }
    Ok(())
}

fn counts_are_in_elements(team: &Team) -> Result<()> {
    let (me, size) = (team.rank(), team.size());
    let block = |rank: usize| vec![[rank as u32; 3]; rank];
    let counts: Vec<_> = (0..size).collect();
    let expected: Vec<_> = (0..size).flat_map(block).collect();

    let mut all = vec![[9; 3]; expected.len()];
    team.all_gather_varying(&block(me), &mut all, &counts)?;
    assert_eq!(all, expected);

    // Off the root, a buffer for the result is left alone.
    all.fill([9; 3]);
    team.gather_varying(&block(me), &mut all, &counts, 0)?;
    assert_eq!(all, if me == 0 { expected.clone() } else { vec![[9; 3]; expected.len()] });

    let mut mine = vec![[9; 3]; me];
    team.scatter_varying(&all, &counts, &mut mine, 0)?;
    assert_eq!(mine, block(me));

    let mut incoming = vec![[9; 3]; me * size];
    team.all_to_all_varying(&expected, &counts, &mut incoming, &vec![me; size])?;
    assert_eq!(incoming, block(me).repeat(size));
    Ok(())
}

/// A rank that has its result may start the next collective while others still read its last one.
pub(crate) fn back_to_back_collectives_do_not_overrun_a_slow_rank(team: &Team) -> Result<()> {
    let (me, size) = (team.rank(), team.size());
    let mut random = Random::new(&[]);
    for round in 0..if size > 8 { 60 } else { 400 } {
        let (root, len) = (random.below(size), 1 << random.below(12));
        if random.below(4 * size) == me {
            std::thread::yield_now();
        }
        let mut data = vec![round + me; len];
        let total = round * size + size * (size - 1) / 2;
        let expected = match random.below(4) {
            0 => team.broadcast(&mut data, root).map(|()| round + root),
            1 => team.all_reduce(&mut data, Op::Sum).map(|()| total),
            2 => team.reduce(&mut data, Op::Sum, root).map(|()| if me == root { total } else { round + me }),
            _ => team.scan(&mut data, Op::Min).map(|()| round),
        }?;
        assert!(data == vec![expected; len], "round {round}");
    }
    Ok(())
}
