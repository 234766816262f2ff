//! `with_local` and the in-place collectives, during which no other rank can reach the array.

use unicomm::{Op, Result, Team};

use crate::support::data::{Random, assert_same, lengths, pattern};
use crate::support::{dawdle, neighbours};

cases! {
    with_local_sees_earlier_puts_and_no_later_ones,
    with_local_can_nest_and_communicate,
    in_place_collectives_move_their_blocks,
    an_in_place_collective_is_ordered_with_puts_around_it,
    short_reductions_in_a_row_are_ordered_with_any_access_between_them,
    short_collectives_on_an_untouched_array_are_ordered_with_the_next_access,
}

pub(crate) fn with_local_sees_earlier_puts_and_no_later_ones(team: &Team) -> Result<()> {
    let (me, (left, right)) = (team.rank(), neighbours(team));
    let mut array = team.alloc::<usize>(100)?;
    for round in 0..4 {
        let slow = round % team.size() == me;
        if slow && round % 2 == 0 {
            dawdle();
        }
        team.put(array.at(right, 0), &[10 * round + me; 50])?;
        let answer = team.with_local(&mut array, |mine| {
            if slow {
                dawdle();
            }
            assert_eq!(mine[..50], [10 * round + left; 50]);
            mine[50..].fill(round + me);
            mine.len()
        })?;
        assert_eq!(answer, 100);
        let mut found = [0; 50];
        team.get(array.at(right, 50), &mut found)?;
        assert_eq!(found, [round + right; 50]);
    }
    team.with_local(&mut team.alloc::<usize>(0)?, |mine| assert!(mine.is_empty()))
}

fn with_local_can_nest_and_communicate(team: &Team) -> Result<()> {
    let (mut source, mut target) = (team.alloc::<u64>(3)?, team.alloc::<u64>(3)?);
    team.with_local(&mut source, |source| {
        source.fill(1);
        team.all_reduce(source, Op::Sum)?;
        team.with_local(&mut target, |target| target.copy_from_slice(source))
    })??;
    let mut found = [0; 3];
    team.get(target.at(neighbours(team).1, 0), &mut found)?;
    assert_eq!(found, [team.size() as u64; 3]);
    Ok(())
}

pub(crate) fn in_place_collectives_move_their_blocks(team: &Team) -> Result<()> {
    let (me, size) = (team.rank(), team.size());
    let mut random = Random::new(&[]);
    let mut blocks: Vec<_> = lengths(team).into_iter().map(|len| len.div_ceil(size)).collect();
    blocks.dedup();
    for len in blocks {
        let joined = |key: &dyn Fn(usize) -> [usize; 2]| {
            (0..size).map(|index| pattern(&key(index), len)).collect::<Vec<_>>().concat()
        };
        let (mut array, root) = (team.alloc::<u8>(len * size)?, random.below(size));
        let (mine, mut found) = (joined(&|index| [me, index]), vec![0; len * size]);

        team.put(array.at(me, 0), &mine)?;
        team.broadcast_symmetric(&mut array, root)?;
        team.get(array.at(me, 0), &mut found)?;
        assert_same(&found, &joined(&|index| [root, index]), "broadcast_symmetric");

        team.put(array.at(me, 0), &mine)?;
        team.all_gather_symmetric(&mut array)?;
        team.get(array.at(me, 0), &mut found)?;
        assert_same(&found, &joined(&|index| [index, index]), "all_gather_symmetric");

        team.put(array.at(me, 0), &mine)?;
        team.all_to_all_symmetric(&mut array)?;
        team.get(array.at(me, 0), &mut found)?;
        assert_same(&found, &joined(&|index| [index, me]), "all_to_all_symmetric");
    }
    Ok(())
}

pub(crate) fn an_in_place_collective_is_ordered_with_puts_around_it(team: &Team) -> Result<()> {
    let (size, (_, right)) = (team.size(), neighbours(team));
    for len in [1, 7, 3000] {
        let mut array = team.alloc::<u64>(len)?;
        let mut found = vec![0; len];
        for round in 1..=20 {
            // Only a neighbour writes and reads each part, with no barrier on either side.
            team.put(array.at(right, 0), &vec![round; len])?;
            team.all_reduce_symmetric(&mut array, Op::Sum)?;
            team.get(array.at(right, 0), &mut found)?;
            assert!(found == vec![round * size as u64; len], "round {round} of {len} elements");
        }
    }
    Ok(())
}

/// With no access in between, a short reduction has no closing barrier; one access by one rank brings it back.
fn short_reductions_in_a_row_are_ordered_with_any_access_between_them(team: &Team) -> Result<()> {
    let (me, size) = (team.rank(), team.size());
    for len in [1, 3, 4, 256, 257] {
        let mut array = team.alloc::<u64>(len)?;
        team.with_local(&mut array, |mine| mine.fill(1))?;
        let (mut expected, mut seen) = (1_u64, vec![0; len]);
        for round in 0..60 {
            team.all_reduce_symmetric(&mut array, Op::Sum)?;
            expected = expected.wrapping_mul(size as u64);
            let (is_my_turn, target) = (round / 6 % size == me, (me + 1) % size);
            if round % 6 == 2 && is_my_turn {
                team.get(array.at(target, 0), &mut seen)?;
                assert_eq!(seen, vec![expected; len], "a get overtook the reduction");
            } else if round % 6 == 4 {
                if is_my_turn {
                    team.put(array.at(target, 0), &vec![expected.wrapping_add(7); len])?;
                }
                team.all_reduce_symmetric(&mut array, Op::Sum)?;
                expected = expected.wrapping_mul(size as u64).wrapping_add(7);
            }
        }
        team.with_local(&mut array, |mine| assert_eq!(mine, vec![expected; len]))?;
    }
    Ok(())
}

/// Nothing accesses the array between `with_local` and the collective, which between nodes is then a single exchange.
fn short_collectives_on_an_untouched_array_are_ordered_with_the_next_access(team: &Team) -> Result<()> {
    let (me, size, (_, right)) = (team.rank(), team.size(), neighbours(team));
    let value = |rank: usize, block: usize| 1000 * rank + block;
    let sum = |block| (0..size).map(|rank| value(rank, block)).sum();
    let (mut array, mut found) = (team.alloc::<usize>(size)?, vec![0; size]);
    for round in 0..20 {
        let (kind, root) = (round % 5, round % size);
        team.with_local(&mut array, |mine| (0..size).for_each(|block| mine[block] = value(me, block)))?;
        match kind {
            0 => team.all_reduce_symmetric(&mut array, Op::Sum)?,
            1 => team.reduce_scatter_symmetric(&mut array, Op::Sum)?,
            2 => team.broadcast_symmetric(&mut array, root)?,
            3 => team.all_gather_symmetric(&mut array)?,
            _ => team.all_to_all_symmetric(&mut array)?,
        }
        let expected = |block| match kind {
            1 if block != right => value(right, block),
            0 | 1 => sum(block),
            2 => value(root, block),
            3 => value(block, block),
            _ => value(block, right),
        };
        team.get(array.at(right, 0), &mut found)?;
        assert_eq!(found, Vec::from_iter((0..size).map(expected)), "round {round}");
    }
    Ok(())
}
