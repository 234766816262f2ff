//! Making teams, translating ranks between them, and keeping their traffic apart.

use std::thread;

use unicomm::{Op, Result, Team};

use crate::support::data::{Random, long};
use crate::support::neighbours;

cases! {
    all_ranks_agree_on_who_shares_a_node,
    a_split_orders_by_key_and_then_by_rank,
    a_team_can_be_split_again_and_outlive_its_parent,
    a_strided_split_takes_every_nth_rank,
    a_2d_split_gives_rows_and_columns,
    each_team_has_its_own_messages,
    a_new_team_inherits_no_messages,
    a_team_starts_afresh_in_the_memory_of_an_old_one,
    many_teams_can_exist_at_once,
    teams_run_collectives_from_different_threads,
}

/// Asserts that `part` consists of these ranks of `whole`, in this order, and that it works.
#[track_caller]
fn assert_members(part: &Team, whole: &Team, members: &[usize]) -> Result<()> {
    assert_eq!((part.size(), members[part.rank()]), (members.len(), whole.rank()));
    let mut heard = vec![usize::MAX; part.size()];
    part.all_gather(&[whole.rank()], &mut heard)?;
    assert_eq!(heard, members);
    for rank in 0..=whole.size() {
        assert_eq!(part.translate(rank, whole), members.get(rank).copied());
        assert_eq!(whole.translate(rank, part), members.iter().position(|&member| member == rank));
    }
    let ((left, right), mut from) = (neighbours(part), [usize::MAX]);
    assert_eq!(part.send_recv(&[whole.rank()], right, &mut from, None, 0)?.source, left);
    assert_eq!(from, [members[left]]);
    Ok(())
}

/// The node of each of the team's ranks.
fn nodes_of(team: &Team) -> Vec<usize> {
    let topology = team.topology();
    let node_of = |rank| (0..topology.node_count()).find(|&node| topology.ranks_on(node).contains(&rank));
    (0..team.size()).map(|rank| node_of(rank).expect("every rank is on a node")).collect()
}

fn all_ranks_agree_on_who_shares_a_node(team: &Team) -> Result<()> {
    let (topology, mut told) = (team.topology(), vec![0; team.size()]);
    team.all_gather(&[topology.node()], &mut told)?;
    assert_eq!(told, nodes_of(team));
    assert!((0..topology.node_count()).map(|node| topology.ranks_on(node)[0]).is_sorted());
    assert_eq!(topology.link().is_some(), topology.node_count() > 1);
    let near = team.split_node()?;
    assert_eq!((near.topology().node_count(), near.topology().link()), (1, None));
    assert_members(&near, team, topology.ranks_on(topology.node()))?;
    assert_members(&team.duplicate()?, team, &Vec::from_iter(0..team.size()))
}

pub(crate) fn a_split_orders_by_key_and_then_by_rank(team: &Team) -> Result<()> {
    const VALUES: [usize; 3] = [0, 1 << 32, usize::MAX];
    for round in 0..6 {
        let color = |rank| Random::new(&[round, rank]).pick(&VALUES[..1 + round % 3]);
        let key = |rank| Random::new(&[round, rank, 1]).pick(&VALUES);
        let mut members: Vec<_> =
            (0..team.size()).filter(|&rank| color(rank) == color(team.rank())).collect();
        members.sort_by_key(|&rank| (key(rank), rank));
        let part = team.split(color(team.rank()), key(team.rank()))?;
        assert_members(&part, team, &members)?;
        let (old, new) = (nodes_of(team), nodes_of(&part));
        for (rank, &member) in members.iter().enumerate() {
            assert_eq!(new[rank] == new[part.rank()], old[member] == old[team.rank()]);
        }
        part.finalize()?;
    }
    Ok(())
}

fn a_team_can_be_split_again_and_outlive_its_parent(team: &Team) -> Result<()> {
    let (me, size) = (team.rank(), team.size());
    let reversed = team.split(0, size - me)?;
    let part = reversed.split(me % 2, 0)?;
    drop(reversed);
    assert_members(&part, team, &(0..size).rev().filter(|rank| rank % 2 == me % 2).collect::<Vec<_>>())
}

fn a_strided_split_takes_every_nth_rank(team: &Team) -> Result<()> {
    for (start, stride) in [(0, 1), (0, 2), (team.size() / 2, 3), (team.size() - 1, 1)] {
        let members: Vec<_> = (start..team.size()).step_by(stride).take(3).collect();
        match team.split_strided(start, stride, members.len())? {
            Some(part) => assert_members(&part, team, &members)?,
            None => assert!(!members.contains(&team.rank())),
        }
    }
    Ok(())
}

fn a_2d_split_gives_rows_and_columns(team: &Team) -> Result<()> {
    let (me, size) = (team.rank(), team.size());
    for columns in (1..=size).filter(|&columns| size.is_multiple_of(columns)) {
        let (row, column) = team.split_2d(columns)?;
        assert_members(&row, team, &(0..size).filter(|r| r / columns == me / columns).collect::<Vec<_>>())?;
        assert_members(
            &column,
            team,
            &(0..size).filter(|r| r % columns == me % columns).collect::<Vec<_>>(),
        )?;
    }
    Ok(())
}

fn each_team_has_its_own_messages(team: &Team) -> Result<()> {
    let (copy, (left, right)) = (team.duplicate()?, neighbours(team));
    for len in [1, long(team)] {
        let data = vec![1_u8; len];
        team.scope(|scope| {
            scope.send(&data, right, 0)?;
            team.probe::<u8>(left, 0)?;
            assert!(copy.try_probe::<u8>(None, None)?.is_none());
            team.barrier()?;
            let mut into = [0_u8];
            copy.send_recv(&[2], right, &mut into, None, 0)?;
            assert_eq!(into, [2]);
            assert!(team.recv_vec::<u8>(None, None)?.0 == data);
            Ok(())
        })?;
    }
    Ok(())
}

/// Teams draw their memory from a pool, so each of these gets what an earlier one left behind.
fn a_new_team_inherits_no_messages(team: &Team) -> Result<()> {
    for round in 0..40 {
        let part = team.split(team.rank() % (1 + round % 2), round % 3 * team.rank() % 2)?;
        assert!(part.try_probe::<u8>(None, None)?.is_none());
        let mut total = vec![round; 1 + round * 20];
        part.all_reduce(&mut total, Op::Sum)?;
        assert!(total.iter().all(|&total| total == round * part.size()));
        // Nobody receives this one.
        part.send(&[round], neighbours(&part).1, 0)?;
        part.barrier()?;
    }
    Ok(())
}

fn many_teams_can_exist_at_once(team: &Team) -> Result<()> {
    let copies = (0..70).map(|_| team.duplicate()).collect::<Result<Vec<_>>>()?;
    for (number, copy) in copies.iter().enumerate().rev() {
        let mut total = [number];
        copy.all_reduce(&mut total, Op::Sum)?;
        assert_eq!(total, [number * team.size()]);
    }
    Ok(())
}

fn teams_run_collectives_from_different_threads(team: &Team) -> Result<()> {
    let parts = [team.duplicate()?, team.split(team.rank() % 2, 0)?, team.split(team.rank() / 2, 0)?];
    let work = |part: Team, salt: usize| {
        for round in 0..30 {
            let mut total = vec![salt + round; 1 + round * round * 4];
            part.all_reduce(&mut total, Op::Sum)?;
            assert!(total == vec![(salt + round) * part.size(); total.len()]);
            if round % 10 == 0 {
                // Allocating and splitting draw on what the rank's threads share.
                let counter = part.alloc_atomic::<u64>(1)?;
                part.atomic_add(counter.at(0, 0), 1)?;
                part.duplicate()?.barrier()?;
                part.barrier()?;
                assert_eq!(part.load(counter.at(0, 0))?, part.size() as u64);
            }
        }
        part.finalize()
    };
    thread::scope(|threads| {
        let mut salts = (1000..).step_by(1000);
        let workers = parts.map(|part| {
            let salt = salts.next().unwrap();
            threads.spawn(move || work(part, salt))
        });
        workers.into_iter().try_for_each(|worker| worker.join().unwrap())
    })
}

fn a_team_starts_afresh_in_the_memory_of_an_old_one(team: &Team) -> Result<()> {
    let (me, size, mut kept) = (team.rank(), team.size(), None);
    for round in 0..24_usize {
        // Mostly the same ranks in the same order, which is when the memory is used again.
        let is_reversed = round % 7 == 6;
        let part = team.split(0, if is_reversed { size - me } else { me })?;
        let members = Vec::from_iter((0..size).map(|rank| if is_reversed { size - 1 - rank } else { rank }));
        assert_eq!(part.try_probe::<u8>(None, None)?, None, "round {round}");
        part.barrier()?;
        assert_members(&part, team, &members)?;
        for step in 0..round % 11 {
            let mut sum = [round * step];
            part.all_reduce(&mut sum, Op::Sum)?;
            assert_eq!(sum, [size * round * step]);
        }
        (0..round % 3 * 150).try_for_each(|_| part.send(&[round; 9], neighbours(&part).1, 0))?;
        part.barrier()?;
        if round % 4 == 1 && size > 1 {
            assert!(part.broadcast(&mut [round], part.rank()).is_err());
        }
        // One rank that still holds an old team must keep all from using its memory.
        kept.take().map_or(Ok(()), |old: Team| old.send(&[round], old.rank(), 0))?;
        kept = Some(part).filter(|_| round % 8 == 2 && me == round % size);
    }
    Ok(())
}
