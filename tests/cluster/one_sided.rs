//! Puts, gets, signals and waits on flags, and the order in which they take effect.

use unicomm::{Cmp, Result, Signal, Team};

use crate::support::data::{Buffer, Random, assert_same, lengths, pattern};
use crate::support::{dawdle, neighbours};

cases! {
    puts_and_gets_touch_exactly_their_range,
    strided_access_skips_the_elements_between,
    a_signal_never_overtakes_its_data,
    signals_from_many_ranks_add_up,
    a_fence_orders_puts_before_a_flag,
    quiet_makes_a_put_visible_to_a_third_rank,
    the_target_need_not_take_part,
    every_comparison_works_on_signed_and_float_flags,
    a_wait_can_cover_any_or_all_of_many_flags,
    a_part_on_the_node_can_be_written_through_its_address,
}

fn puts_and_gets_touch_exactly_their_range(team: &Team) -> Result<()> {
    let (me, (_, right)) = (team.rank(), neighbours(team));
    let random = &mut Random::new(&[me]);
    let mut lengths = lengths(team);
    let array = team.alloc::<u8>(lengths.last().unwrap() + 200)?;
    lengths.extend(0..=130);
    for len in lengths {
        let (start, mut expected) = (random.below(100), pattern(&[len], len + 200));
        team.put(array.at(right, 0), &expected)?;
        team.fence()?;
        let data = Buffer::new(&pattern(&[me, len], len), 1, random);
        team.put(array.at(right, start), &data)?;
        team.quiet()?;
        expected[start..][..len].copy_from_slice(&data);

        let (mut around, mut exact) = (Buffer::blank(len + 200, 1, random), Buffer::blank(len, 1, random));
        team.get(array.at(right, 0), &mut around)?;
        team.get(array.at(right, start), &mut exact)?;
        assert_same(&around, &expected, "put");
        assert_same(&exact, &data, "get");
    }
    Ok(())
}

fn strided_access_skips_the_elements_between(team: &Team) -> Result<()> {
    let (me, (left, right)) = (team.rank(), neighbours(team));
    let array = team.alloc::<u16>(8)?;
    let data = [1, 2, 3, 4, 5].map(|value| value + 10 * me as u16);
    // Both ranges end on their last element, with no room for another stride.
    team.put_strided(array.at(right, 1), 3, &data, 2, 3)?;
    team.put_strided(array.at(right, 8), 3, &[], 2, 0)?;
    team.barrier()?;
    let [first, second, third] = [1, 3, 5].map(|value| value + 10 * left as u16);
    let mut found = [9; 8];
    team.get(array.at(me, 0), &mut found)?;
    assert_eq!(found, [0, first, 0, 0, second, 0, 0, third]);
    let mut found = [9; 5];
    team.get_strided(array.at(me, 1), 6, &mut found, 4, 2)?;
    assert_eq!(found, [first, 9, 9, 9, third]);
    Ok(())
}

/// Passes data round the ring again and again, each time checking it the moment that its flag is raised.
fn relay(team: &Team, signalled: bool) -> Result<()> {
    let (me, (left, right)) = (team.rank(), neighbours(team));
    let (lengths, mut random) = (lengths(team), Random::new(&[]));
    let inbox = team.alloc::<u8>(*lengths.last().unwrap())?;
    let (filled, emptied) = (team.alloc_atomic::<u64>(1)?, team.alloc_atomic::<u64>(1)?);
    for round in 1..=300 {
        let len = if round % 8 == 0 { random.pick(&lengths) } else { random.below(600) };
        let (data, mut found) = (pattern(&[me, round as usize], len), vec![0; len]);
        team.wait_until(emptied.at(me, 0), Cmp::Eq, round - 1)?;
        if signalled {
            let signal = if round % 2 == 0 { Signal::Add(1) } else { Signal::Set(round) };
            team.put_signal(inbox.at(right, 0), &data, filled.at(right, 0), signal)?;
        } else {
            team.put(inbox.at(right, 0), &data)?;
            team.fence()?;
            team.store(filled.at(right, 0), round)?;
        }
        assert_eq!(team.wait_until(filled.at(me, 0), Cmp::Ge, round)?, round);
        // The end is written last, so it is read first.
        let tail = len.saturating_sub(64);
        team.get(inbox.at(me, tail), &mut found[tail..])?;
        team.get(inbox.at(me, 0), &mut found[..tail])?;
        team.store(emptied.at(left, 0), round)?;
        assert_same(&found, &pattern(&[left, round as usize], len), format_args!("round {round}"));
    }
    Ok(())
}

fn a_signal_never_overtakes_its_data(team: &Team) -> Result<()> {
    relay(team, true)
}

fn a_fence_orders_puts_before_a_flag(team: &Team) -> Result<()> {
    relay(team, false)
}

pub(crate) fn signals_from_many_ranks_add_up(team: &Team) -> Result<()> {
    let (me, size) = (team.rank(), team.size());
    let (slots, count) = (team.alloc::<usize>(100 * size)?, team.alloc_atomic::<u64>(1)?);
    for index in 100 * me..100 * (me + 1) {
        team.put_signal(slots.at(0, index), &[index], count.at(0, 0), Signal::Add(3))?;
    }
    if me == 0 {
        team.wait_until(count.at(0, 0), Cmp::Eq, 300 * size as u64)?;
        let mut found = vec![0; 100 * size];
        team.get(slots.at(0, 0), &mut found)?;
        assert!(found.into_iter().eq(0..100 * size));
    }
    Ok(())
}

fn quiet_makes_a_put_visible_to_a_third_rank(team: &Team) -> Result<()> {
    let (me, size, (left, right)) = (team.rank(), team.size(), neighbours(team));
    let (array, ready) = (team.alloc::<usize>(100)?, team.alloc_atomic::<usize>(1)?);
    for round in 0..100 {
        // The data goes to the left and the news of it to the right.
        team.put(array.at(left, round), &[round + me + 1])?;
        team.quiet()?;
        team.store(ready.at(right, 0), round + 1)?;
        team.wait_until(ready.at(me, 0), Cmp::Gt, round)?;
        let mut found = [0];
        team.get(array.at((left + size - 1) % size, round), &mut found)?;
        assert_eq!(found, [round + left + 1]);
    }
    Ok(())
}

fn the_target_need_not_take_part(team: &Team) -> Result<()> {
    let (array, count) = (team.alloc::<u64>(team.size())?, team.alloc_atomic::<usize>(1)?);
    let me = team.rank();
    if me == 0 {
        // Until everyone is through, rank 0 makes no call that could serve a request.
        while team.load(count.at(0, 0))? < team.size() - 1 {
            std::thread::yield_now();
        }
    } else {
        let mut found = [0];
        team.put(array.at(0, me), &[5])?;
        team.quiet()?;
        team.get(array.at(0, me), &mut found)?;
        assert_eq!(found, [5]);
        team.fetch_add(count.at(0, 0), 1)?;
    }
    Ok(())
}

fn every_comparison_works_on_signed_and_float_flags(team: &Team) -> Result<()> {
    let me = team.rank();
    let (signed, float) = (team.alloc_atomic::<i32>(1)?, team.alloc_atomic::<f64>(1)?);
    let unsigned = team.alloc_atomic::<u64>(1)?;
    team.store(signed.at(me, 0), -2)?;
    team.store(float.at(me, 0), -2.0)?;
    team.store(unsigned.at(me, 0), 1 << 63)?;
    // Whether the comparison holds against a value below the flag, equal to it, and above.
    let table = [
        (Cmp::Eq, [false, true, false]),
        (Cmp::Ne, [true, false, true]),
        (Cmp::Lt, [false, false, true]),
        (Cmp::Le, [false, true, true]),
        (Cmp::Gt, [true, false, false]),
        (Cmp::Ge, [true, true, false]),
    ];
    for (cmp, outcomes) in table {
        for (column, holds) in outcomes.into_iter().enumerate() {
            let (value, large) = ([-3, -2, 1][column], [1, 1 << 63, u64::MAX][column]);
            assert_eq!(team.test(signed.at(me, 0), cmp, value)?, holds.then_some(-2));
            assert_eq!(team.test(float.at(me, 0), cmp, value.into())?, holds.then_some(-2.0));
            assert_eq!(team.test(unsigned.at(me, 0), cmp, large)?, holds.then_some(1 << 63));
            if holds {
                assert_eq!(team.wait_until(signed.at(me, 0), cmp, value)?, -2);
            }
        }
    }
    Ok(())
}

fn a_wait_can_cover_any_or_all_of_many_flags(team: &Team) -> Result<()> {
    let (me, (_, right)) = (team.rank(), neighbours(team));
    let flags = team.alloc_atomic::<u64>(4)?;
    let mine = [0, 1, 2, 3].map(|index| flags.at(me, index));
    assert_eq!(team.test_any(&mine, Cmp::Ne, 0)?, None);
    assert_eq!(team.test_any::<u64>(&[], Cmp::Ne, 0)?, None);
    team.wait_until_all::<u64>(&[], Cmp::Ne, 0)?;
    team.barrier()?;

    if me == 0 {
        dawdle();
    }
    team.store(flags.at(right, 2), 7)?;
    assert_eq!(team.wait_until_any(&mine, Cmp::Ne, 0)?, (2, 7));
    assert_eq!(team.test_any(&mine, Cmp::Ne, 0)?, Some((2, 7)));
    assert!(!team.test_all(&mine, Cmp::Ne, 0)?);
    team.barrier()?;

    for index in [3, 0, 1] {
        if me == 0 && index == 1 {
            dawdle();
        }
        team.store(flags.at(right, index), 7)?;
    }
    team.wait_until_all(&mine, Cmp::Eq, 7)?;
    assert!(team.test_all(&mine, Cmp::Eq, 7)?);
    Ok(())
}

/// `cargo xtask sanitize` needs this to be reported, which shows that the ranks' memory is being watched.
#[test]
#[cfg(unicomm_sanitize)]
#[ignore = "it races on purpose"]
fn a_planted_race() -> Result<()> {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    // A rank that is slow to leave `alloc` could see the other's barrier there, which would order the puts.
    // This count keeps each to its step, and orders nothing.
    let steps = AtomicUsize::new(0);
    let reach = |step: usize| {
        steps.fetch_add(1, Relaxed);
        while steps.load(Relaxed) < step {
            std::thread::yield_now();
        }
    };
    let job = unicomm::threads(2, |team| {
        let array = team.alloc::<usize>(1)?;
        reach(2 + team.rank());
        let put = team.put(array.at(0, 0), &[team.rank()]);
        reach(4);
        put.and_then(|()| team.barrier())
    });
    job.map(drop)
}

fn a_part_on_the_node_can_be_written_through_its_address(team: &Team) -> Result<()> {
    let (me, (left, right), topology) = (team.rank(), neighbours(team), team.topology());
    let (array, flag, mut got) = (team.alloc::<usize>(1)?, team.alloc_atomic::<u64>(1)?, [0]);
    for rank in 0..=team.size() {
        assert_eq!(array.as_mut_ptr_on(rank).is_some(), topology.ranks_on(topology.node()).contains(&rank));
    }
    match array.as_mut_ptr_on(right) {
        // SAFETY: only this rank writes that part, and its owner reads it after the flag.
        Some(part) => unsafe { part.write(me + 1) },
        None => team.put(array.at(right, 0), &[me + 1])?,
    }
    team.fence()?;
    team.store(flag.at(right, 0), 7)?;
    let refused = team.wait_until_from(flag.at(me, 0), Cmp::Eq, 7, team.size());
    assert!(matches!(refused, Err(unicomm::Error::InvalidArgument { .. })), "{refused:?}");
    assert_eq!(team.wait_until_from(flag.at(me, 0), Cmp::Ge, 1, left)?, 7);
    team.get(array.at(me, 0), &mut got)?;
    assert_eq!(got, [left + 1]);
    Ok(())
}
