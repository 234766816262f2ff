//! Atomics and the lock: what each call returns, and that contention loses no update.

use std::panic::{AssertUnwindSafe, catch_unwind};

use unicomm::{Cmp, Op, Result, Team};

use crate::support::{dawdle, neighbours, panic_quietly};

cases! {
    each_integer_operation_does_what_it_says,
    floats_can_be_added_stored_and_swapped,
    contended_additions_lose_no_update,
    contended_swaps_and_bit_operations_lose_no_update,
    the_lock_loses_no_update,
    the_lock_serves_waiters_before_it_serves_its_holder_again,
    the_lock_is_released_after_an_error_or_a_panic,
}

const ROUNDS: usize = 1000;

fn each_integer_operation_does_what_it_says(team: &Team) -> Result<()> {
    let (_, right) = neighbours(team);
    macro_rules! check {
        ($($type:ty),*) => {$({
            let cells = team.alloc_atomic::<$type>(3)?;
            let at = cells.at(right, 1);
            // The second has its top bit set, so it is the lesser exactly if the type is signed.
            let (old, operand): ($type, $type) = (0b0110, !0b1010);
            macro_rules! check_pair {
                ($fetching:ident, $plain:ident, $expected:expr) => {
                    team.store(at, old)?;
                    assert_eq!((team.$fetching(at, operand)?, team.load(at)?), (old, $expected));
                    team.store(at, old)?;
                    team.$plain(at, operand)?;
                    team.quiet()?;
                    assert_eq!(team.load(at)?, $expected);
                };
            }
            check_pair!(fetch_add, atomic_add, old.wrapping_add(operand));
            check_pair!(fetch_and, atomic_and, old & operand);
            check_pair!(fetch_or, atomic_or, old | operand);
            check_pair!(fetch_xor, atomic_xor, old ^ operand);
            check_pair!(fetch_min, atomic_min, old.min(operand));
            check_pair!(fetch_max, atomic_max, old.max(operand));

            team.store(at, 1)?;
            assert_eq!(team.swap(at, 2)?, 1);
            assert_eq!(team.compare_exchange(at, 1, 3)?, 2);
            assert_eq!(team.compare_exchange(at, 2, <$type>::MAX)?, 2);
            assert_eq!((team.fetch_add(at, 1)?, team.load(at)?), (<$type>::MAX, <$type>::MIN));
            assert_eq!((team.load(cells.at(right, 0))?, team.load(cells.at(right, 2))?), (0, 0));
        })*};
    }
    check!(u32, i32, u64, i64, usize, isize);
    Ok(())
}

fn floats_can_be_added_stored_and_swapped(team: &Team) -> Result<()> {
    let (_, right) = neighbours(team);
    macro_rules! check {
        ($($type:ty),*) => {$({
            let cells = team.alloc_atomic::<$type>(1)?;
            let at = cells.at(right, 0);
            team.store(at, 1.5)?;
            assert_eq!(team.fetch_add(at, -0.25)?, 1.5);
            assert_eq!(team.swap(at, <$type>::NAN)?, 1.25);
            // A NaN equals nothing, which must not keep an addition retrying.
            assert!(team.fetch_add(at, 1.0)?.is_nan() && team.load(at)?.is_nan());
        })*};
    }
    check!(f32, f64);
    Ok(())
}

fn contended_additions_lose_no_update(team: &Team) -> Result<()> {
    let (tickets, narrow) = (team.alloc_atomic::<usize>(2)?, team.alloc_atomic::<i32>(1)?);
    let (single, double) = (team.alloc_atomic::<f32>(1)?, team.alloc_atomic::<f64>(1)?);
    let total = ROUNDS * team.size();
    let mut drawn = vec![0_u8; total];
    for _ in 0..ROUNDS {
        drawn[team.fetch_add(tickets.at(0, 0), 1)?] += 1;
        team.atomic_add(narrow.at(0, 0), -1)?;
        team.atomic_add(single.at(0, 0), 0.5)?;
        team.fetch_add(double.at(0, 0), 0.25)?;
        let mut guess = 0;
        while let seen = team.compare_exchange(tickets.at(0, 1), guess, guess + 1)?
            && seen != guess
        {
            guess = seen;
        }
    }
    team.barrier()?;
    assert_eq!((team.load(tickets.at(0, 1))?, team.load(narrow.at(0, 0))?), (total, -(total as i32)));
    assert_eq!(team.load(single.at(0, 0))?, total as f32 * 0.5);
    assert_eq!(team.load(double.at(0, 0))?, total as f64 * 0.25);
    team.all_reduce(&mut drawn, Op::Sum)?;
    assert!(drawn == vec![1; total], "a ticket was drawn twice");
    Ok(())
}

fn contended_swaps_and_bit_operations_lose_no_update(team: &Team) -> Result<()> {
    let (me, total) = (team.rank(), (ROUNDS * team.size()) as u64);
    let cells = team.alloc_atomic::<u64>(3)?;
    let [swapped, bits, greatest] = [0, 1, 2].map(|index| cells.at(0, index));
    let mut taken = [0];
    for value in (1..=total).skip(me).step_by(team.size()) {
        taken[0] += team.swap(swapped, value)?;
        team.atomic_max(greatest, value)?;
        assert!(team.load(greatest)? >= value);
        if let Some(bit) = 1_u64.checked_shl(me as u32) {
            assert_eq!(team.fetch_or(bits, bit)? & bit, 0);
            assert_eq!(team.fetch_xor(bits, bit)? & bit, bit);
            assert_eq!(team.fetch_xor(bits, bit)? & bit, 0);
            assert_eq!(team.fetch_and(bits, !bit)? & bit, bit);
        }
    }
    team.barrier()?;
    team.all_reduce(&mut taken, Op::Sum)?;
    // Every value that went in came out once, but for the last.
    assert_eq!(taken[0] + team.load(swapped)?, total * (total + 1) / 2);
    assert_eq!((team.load(bits)?, team.load(greatest)?), (0, total));
    Ok(())
}

pub(crate) fn the_lock_loses_no_update(team: &Team) -> Result<()> {
    let (lock, counters) = (team.alloc_lock()?, team.alloc::<usize>(64)?);
    let (at, rounds) = (counters.at(team.size() - 1, 0), 800 / team.size());
    let mut seen = [0; 64];
    for round in 0..rounds {
        // There is no quiet here: the release must complete the put.
        team.with_lock(&lock, || {
            team.get(at, &mut seen)?;
            assert_eq!(seen, [seen[0]; 64]);
            if round % 16 == 0 {
                std::thread::yield_now();
            }
            team.put(at, &[seen[0] + 1; 64])
        })?;
    }
    team.barrier()?;
    team.get(at, &mut seen)?;
    assert_eq!(seen, [rounds * team.size(); 64]);
    Ok(())
}

/// No call shows that a rank has joined the queue, so rank 0 holds the lock for longer each time until all
/// have. A lock that lets its holder back in first never gets there.
fn the_lock_serves_waiters_before_it_serves_its_holder_again(team: &Team) -> Result<()> {
    let (me, others) = (team.rank(), team.size() as u64 - 1);
    for patience in (0..10).map(|doublings| 1 << doublings) {
        let (lock, cells) = (team.alloc_lock()?, team.alloc_atomic::<u64>(2)?);
        let (coming, served) = (cells.at(0, 0), cells.at(0, 1));
        let mut served_between = [0];
        if me == 0 {
            team.with_lock(&lock, || {
                team.barrier()?;
                team.wait_until(coming, Cmp::Eq, others)?;
                (0..patience).for_each(|_| dawdle());
                Ok(())
            })?;
            served_between[0] = team.with_lock(&lock, || team.load(served))?;
        } else {
            team.barrier()?;
            team.atomic_add(coming, 1)?;
            team.with_lock(&lock, || team.atomic_add(served, 1))?;
        }
        team.broadcast(&mut served_between, 0)?;
        if served_between == [others] {
            return Ok(());
        }
    }
    panic!("the holder always got the lock again before ranks that were waiting");
}

fn the_lock_is_released_after_an_error_or_a_panic(team: &Team) -> Result<()> {
    let (lock, other) = (team.alloc_lock()?, team.alloc_lock()?);
    assert_fails!(team.with_lock(&lock, || team.send(&[0_u8], usize::MAX, 0)), InvalidArgument { .. });
    assert!(catch_unwind(AssertUnwindSafe(|| team.with_lock::<()>(&lock, || panic_quietly()))).is_err());
    // Taking it twice would wait for ever.
    assert_fails!(team.with_lock(&lock, || team.with_lock(&lock, || Ok(()))), InvalidArgument { .. });
    assert_eq!(team.with_lock(&lock, || team.with_lock(&other, || Ok(7)))?, 7);
    Ok(())
}
