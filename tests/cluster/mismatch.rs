//! Ranks that disagree about a collective all get `Mismatch`, and only that team is spoiled.

use std::sync::Barrier;

use unicomm::{Op, Result, Team};

use crate::support::assert_mentions;
use crate::support::data::{Random, long};
use crate::support::run::{Deadline, Tuning, Way, run};

cases! {
    on_the_kind,
    on_the_length,
    on_the_type,
    on_the_operator,
    on_the_root,
    on_the_counts,
    on_an_allocation,
    on_the_array_of_a_phase,
    in_a_scope,
    when_only_one_rank_is_refused,
    the_error_says_where_each_rank_is,
}

/// Runs `call` on a copy of the team, telling one rank that it is the odd one. Every rank must get a
/// `Mismatch` that holds `words`, and again from any later call.
#[track_caller]
fn disagree(team: &Team, words: &[&str], call: &dyn Fn(&Team, bool) -> Result<()>) -> Result<()> {
    if team.size() == 1 {
        return Ok(());
    }
    for odd in [0, 1 + Random::new(&[words.concat().len()]).below(team.size() - 1)] {
        let copy = team.duplicate()?;
        let message = assert_fails!(call(&copy, copy.rank() == odd), Mismatch { .. });
        assert_mentions(&message, words);
        assert_mentions(&message, &[&format!("rank {odd} ")]);
        assert_fails!(copy.barrier(), Mismatch { .. });
        assert_fails!(copy.recv(&mut [0_u8], None, None), Mismatch { .. });
    }
    team.barrier()
}

pub(crate) fn on_the_kind(team: &Team) -> Result<()> {
    for len in [0, 1, long(team) / 8] {
        disagree(team, &["barrier", "all_reduce"], &|team, odd| match odd {
            true => team.barrier(),
            false => team.all_reduce(&mut vec![0_u64; len], Op::Sum),
        })?;
        disagree(team, &["broadcast", "reduce"], &|team, odd| match odd {
            true => team.broadcast(&mut vec![0_u64; len], 0),
            false => team.reduce(&mut vec![0_u64; len], Op::Sum, 0),
        })?;
    }
    disagree(team, &["scan", "exclusive_scan"], &|team, odd| match odd {
        true => team.scan(&mut [0_u64], Op::Sum),
        false => team.exclusive_scan(&mut [0_u64], Op::Sum),
    })?;
    disagree(team, &["barrier"], &|team, odd| if odd { team.barrier() } else { team.split(0, 0).map(drop) })
}

pub(crate) fn on_the_length(team: &Team) -> Result<()> {
    let long = long(team);
    // The two lengths may call for different algorithms.
    for (usual, other) in [(0, 1), (1, 0), (11, 12), (11, long), (long, 11), (long, long + 1)] {
        let data = |odd| vec![0_u8; if odd { other } else { usual }];
        let words = [usual.to_string(), other.to_string()];
        let words = [words[0].as_str(), words[1].as_str()];
        disagree(team, &words, &|team, odd| team.all_reduce(&mut data(odd), Op::Max))?;
        disagree(team, &words, &|team, odd| team.broadcast(&mut data(odd), 0))?;
    }
    let (size, len) = (team.size(), |odd| if odd { 2 } else { 3 });
    let (one, all) = (|odd| vec![0_u8; len(odd)], |odd| vec![0_u8; len(odd) * size]);
    disagree(team, &["gather"], &|team, odd| team.gather(&one(odd), &mut all(odd), 0))?;
    disagree(team, &["scatter"], &|team, odd| team.scatter(&all(odd), &mut one(odd), 0))?;
    disagree(team, &["all_gather"], &|team, odd| team.all_gather(&one(odd), &mut all(odd)))?;
    disagree(team, &["all_to_all"], &|team, odd| team.all_to_all(&all(odd), &mut all(odd)))?;
    disagree(team, &["reduce_scatter"], &|team, odd| team.reduce_scatter(&all(odd), &mut one(odd), Op::Sum))
}

fn on_the_type(team: &Team) -> Result<()> {
    disagree(team, &["f64", "u64"], &|team, odd| match odd {
        true => team.all_reduce(&mut [0_f64], Op::Sum),
        false => team.all_reduce(&mut [0_u64], Op::Sum),
    })?;
    disagree(team, &["u8", "u64"], &|team, odd| match odd {
        true => team.broadcast(&mut [0_u8; 8], 0),
        false => team.broadcast(&mut [0_u64], 0),
    })
}

fn on_the_operator(team: &Team) -> Result<()> {
    for len in [0, 1, long(team) / 8] {
        disagree(team, &["Min", "Max"], &|team, odd| {
            team.all_reduce(&mut vec![0_u64; len], if odd { Op::Min } else { Op::Max })
        })?;
    }
    disagree(team, &["Sum"], &|team, odd| match odd {
        true => team.all_reduce_with(&mut [0_u64], u64::max),
        false => team.all_reduce(&mut [0_u64], Op::Sum),
    })
}

pub(crate) fn on_the_root(team: &Team) -> Result<()> {
    for len in [0, 1, long(team) / 8] {
        disagree(team, &["root"], &|team, odd| team.broadcast(&mut vec![0_u64; len], usize::from(odd)))?;
        disagree(team, &["root"], &|team, odd| {
            team.reduce(&mut vec![0_u64; len], Op::Sum, usize::from(odd))
        })?;
    }
    Ok(())
}

/// Each rank's own arguments are consistent, but the last sends or expects more than the others think.
pub(crate) fn on_the_counts(team: &Team) -> Result<()> {
    let (me, size) = (team.rank(), team.size());
    if size == 1 {
        return Ok(());
    }
    for extra in [1, long(team)] {
        let mut counts = vec![2; size];
        if me == size - 1 {
            counts[me] += extra;
        }
        let (mut mine, mut all) = (vec![0_u8; counts[me]], vec![0_u8; counts.iter().sum()]);
        assert_fails!(team.duplicate()?.all_gather_varying(&mine, &mut all, &counts), Mismatch { .. });
        assert_fails!(team.duplicate()?.gather_varying(&mine, &mut all, &counts, 0), Mismatch { .. });
        assert_fails!(team.duplicate()?.scatter_varying(&all, &counts, &mut mine, 0), Mismatch { .. });
        counts.reverse();
        let result =
            team.duplicate()?.all_to_all_varying(&all, &counts, &mut vec![0; 2 * size], &vec![2; size]);
        assert_fails!(result, Mismatch { .. });
    }
    Ok(())
}

fn on_an_allocation(team: &Team) -> Result<()> {
    disagree(team, &["100", "101"], &|team, odd| team.alloc::<u64>(100 + usize::from(odd)).map(drop))?;
    disagree(team, &["f64", "u64"], &|team, odd| match odd {
        true => team.alloc::<f64>(4).map(drop),
        false => team.alloc::<u64>(4).map(drop),
    })?;
    disagree(team, &["alloc_atomic"], &|team, odd| match odd {
        true => team.alloc_atomic::<u64>(4).map(drop),
        false => team.alloc::<u64>(4).map(drop),
    })?;
    disagree(team, &[], &|team, odd| team.alloc_aligned::<u64>(4, if odd { 1 << 16 } else { 64 }).map(drop))
}

/// Were this let through, one rank would hold a slice of an array that the others can still write.
fn on_the_array_of_a_phase(team: &Team) -> Result<()> {
    disagree(team, &["with_local"], &|team, odd| {
        let mut arrays = [team.alloc::<u64>(4)?, team.alloc::<u64>(4)?];
        team.with_local(&mut arrays[usize::from(odd)], |_| panic!("the slice was lent"))
    })?;
    disagree(team, &["all_reduce_symmetric"], &|team, odd| {
        let mut arrays = [team.alloc::<u64>(4)?, team.alloc::<u64>(4)?];
        team.all_reduce_symmetric(&mut arrays[usize::from(odd)], Op::Sum)
    })
}

fn in_a_scope(team: &Team) -> Result<()> {
    disagree(team, &["Min", "Max"], &|team, odd| {
        let [mut first, mut second, mut third] = [[0_u64]; 3];
        team.scope(|scope| {
            scope.all_reduce(&mut first, Op::Sum)?;
            scope.all_reduce(&mut second, if odd { Op::Min } else { Op::Max })?;
            scope.all_reduce(&mut third, Op::Sum)?;
            Ok(())
        })
    })
}

/// The refused rank's next call must not be taken for the one that it missed.
pub(crate) fn when_only_one_rank_is_refused(team: &Team) -> Result<()> {
    disagree(team, &[], &|team, odd| {
        if odd {
            assert_fails!(team.broadcast(&mut [0_u8], team.size()), InvalidArgument { .. });
        }
        team.broadcast(&mut [0_u8], 0)
    })
}

fn the_error_says_where_each_rank_is(team: &Team) -> Result<()> {
    let (me, size) = (team.rank(), team.size());
    if size == 1 {
        return Ok(());
    }
    let first = |team: &Team| (team.barrier(), here!());
    let second =
        |team: &Team| (team.scope(|scope| scope.all_reduce::<u8>(&mut [], Op::Sum).map(drop)), here!());
    let alone = team.split(me, 0)?;
    let lines = [format!("rank 0 is {}", first(&alone).1), second(&alone).1];
    let (result, _) = if me == 0 { first(&team.duplicate()?) } else { second(&team.duplicate()?) };
    assert_mentions(&assert_fails!(result, Mismatch { .. }), &[&lines[0], &lines[1]]);

    let counts = vec![1 + usize::from(me == 0); size];
    let (mine, mut all) = (vec![0_u8; counts[me]], vec![0; counts[me] * size]);
    let (result, line) = (team.duplicate()?.all_gather_varying(&mine, &mut all, &counts), here!());
    assert_mentions(&assert_fails!(result, Mismatch { .. }), &[&line]);
    Ok(())
}

/// No rank can get past a barrier outside unicomm while another waits for it inside.
#[test]
fn a_refusal_waits_for_nobody_and_nobody_waits_for_it() {
    let _deadline = Deadline::new("a refusal");
    let ways = [Way::Threads, Way::Nodes(&[0, 0, 1, 1, 2]), Way::Nodes(&[0, 1, 2, 3, 4])];
    for (way, odd) in ways.into_iter().zip([2, 1, 3]) {
        let outside = Barrier::new(5);
        run(way, 5, Tuning::PLAIN.config(), &|world| {
            let team = world.duplicate()?;
            // If all are refused, the team goes on.
            assert_fails!(team.broadcast(&mut [0_u8], 99), InvalidArgument { .. });
            team.barrier()?;
            if way != Way::Threads {
                assert_fails!(team.broadcast(&mut [0_u8], 99), InvalidArgument { .. });
            }
            if team.rank() == odd {
                assert_fails!(team.broadcast(&mut [0_u8], 99), InvalidArgument { .. });
                _ = (outside.wait(), outside.wait());
                assert_fails!(team.barrier(), Mismatch { .. });
            } else {
                outside.wait();
                // Long enough that a send of it waits for its receive.
                let message = assert_fails!(team.all_reduce(&mut [0_u8; 20_000], Op::Sum), Mismatch { .. });
                assert_mentions(&message, &[&format!("rank {odd} called broadcast with a bad argument")]);
                outside.wait();
            }
            Ok(())
        });
    }
}
