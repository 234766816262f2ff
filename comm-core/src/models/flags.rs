//! One-sided calls: whoever sees a word change sees what was put before.

use std::any::type_name;
use std::sync::atomic::Ordering::Relaxed;

use super::harness::{Begin, Model};
use crate::api::team::Team;
use crate::base::sync::AtomicU64;
use crate::shm::team_segment::Ring;
use crate::{Atom, Cmp, IntegerAtom, Op, RemoteAtomic, Result, Signal, Symmetric};

pub(super) fn read(team: &Team, data: &Symmetric<u64>, rank: usize) -> Result<u64> {
    let mut value = [0];
    team.get(data.at(rank, 0), &mut value).map(|()| value[0])
}

/// Does something to a word with an operand, and gives what it was.
type Access<T> = fn(&Team, RemoteAtomic<'_, T>, T) -> Result<T>;

/// Rank 0 puts, and has `write` change a word from `old` with `new`. Rank 1 looks once, with an operand
/// that changes nothing.
fn handover<T: Atom>(
    name: &str,
    [old, new]: [T; 2],
    write: Access<T>,
    (look, idle): (Access<T>, T),
) -> Model {
    Model::new(format!("{name} of {}", type_name::<T>()), 2, move |team, begin| {
        let (data, words) = (team.alloc(1)?, team.alloc_atomic::<T>(1)?);
        // A handle's first access takes the slow way, on which one type stands in for another of its width.
        team.store(words.at(team.rank(), 0), old)?;
        team.barrier()?;
        begin();
        if team.rank() == 0 {
            team.put(data.at(1, 0), &[7])?;
            write(team, words.at(1, 0), new)?;
        } else if look(team, words.at(1, 0), idle)? != old {
            assert_eq!(read(team, &data, 1)?, 7);
        }
        Ok(())
    })
}

fn of_any<T: Atom>(zero: T, one: T) -> Vec<Model> {
    let store: Access<T> = |team, word, value| team.store(word, value).map(|()| value);
    let both = |name, access: Access<T>| handover(name, [zero, one], access, (access, zero));
    vec![
        handover("store and load", [zero, one], store, (|team, word, _| team.load(word), zero)),
        both("swap", Team::swap),
        both("fetch_add", Team::fetch_add),
    ]
}

fn of_integer<T: IntegerAtom>([zero, one, two]: [T; 3]) -> Vec<Model> {
    let from_zero: Access<T> = |team, word, new| team.compare_exchange(word, T::zeroed(), new);
    let to_zero: Access<T> = |team, word, expected| team.compare_exchange(word, expected, T::zeroed());
    let both =
        |name, [old, new]: [T; 2], access: Access<T>| handover(name, [old, new], access, (access, old));
    let own = vec![
        handover("compare_exchange", [zero, one], from_zero, (to_zero, one)),
        handover("a failing compare_exchange", [zero, one], from_zero, (to_zero, two)),
        both("fetch_and", [one, zero], Team::fetch_and),
        both("fetch_or", [zero, one], Team::fetch_or),
        both("fetch_xor", [zero, one], Team::fetch_xor),
        both("fetch_min", [one, zero], Team::fetch_min),
        both("fetch_max", [zero, one], Team::fetch_max),
    ];
    [of_any(zero, one), own].concat()
}

/// There and back, so that the answer overwrites what has been read.
fn signals(team: &Team, begin: Begin<'_>) -> Result<()> {
    let (data, flags, me) = (team.alloc(1)?, team.alloc_atomic(1)?, team.rank());
    begin();
    if me == 0 {
        team.put_signal(data.at(1, 0), &[7], flags.at(1, 0), Signal::Set(1))?;
    }
    team.wait_until(flags.at(me, 0), Cmp::Ge, 1)?;
    assert_eq!(read(team, &data, 1)?, 8 - me as u64);
    if me == 1 {
        team.put_signal(data.at(1, 0), &[8], flags.at(0, 0), Signal::Add(1))?;
    }
    Ok(())
}

fn lock(team: &Team, begin: Begin<'_>) -> Result<()> {
    let (data, lock) = (team.alloc(1)?, team.alloc_lock()?);
    begin();
    team.with_lock(&lock, || team.put(data.at(0, 0), &[read(team, &data, 0)? + 1]))?;
    team.barrier()?;
    assert_eq!(read(team, &data, 0)?, 2);
    Ok(())
}

/// A word that stands for data whose accesses race, which are as relaxed atomic ones. No model that uses it
/// sends a long message.
pub(super) fn racing(team: &Team) -> &AtomicU64 {
    // SAFETY: the ring is aligned, and otherwise unused.
    unsafe { team.group().segment.ring(0, Ring::Inbox).cast().as_ref() }
}

/// A put after the fence is seen only with the put before it.
fn fence(team: &Team, begin: Begin<'_>) -> Result<()> {
    let data = team.alloc(1)?;
    begin();
    if team.rank() == 0 {
        team.put(data.at(1, 0), &[7]).and_then(|()| team.fence())?;
        racing(team).store(1, Relaxed);
    } else if racing(team).load(Relaxed) == 1 {
        team.quiet()?;
        assert_eq!(read(team, &data, 1)?, 7);
    }
    Ok(())
}

/// Of two ranks that store, quiet and load, one sees the other's store.
fn quiet(team: &Team, begin: Begin<'_>) -> Result<()> {
    let (words, me) = (team.alloc_atomic::<u64>(1)?, team.rank());
    begin();
    team.store(words.at(me, 0), 1).and_then(|()| team.quiet())?;
    let mut seen = [team.load(words.at(1 - me, 0))?];
    team.all_reduce(&mut seen, Op::Sum)?;
    assert_ne!(seen, [0]);
    Ok(())
}

/// It has no closing barrier, so a get must wait for the owner to have written the result.
fn reduction_in_one_round(team: &Team, begin: Begin<'_>) -> Result<()> {
    let mut data = team.alloc::<u64>(1)?;
    team.with_local(&mut data, |mine| mine[0] = 1 << team.rank())?;
    begin();
    team.all_reduce_symmetric(&mut data, Op::Sum)?;
    assert_eq!(read(team, &data, 1 - team.rank())?, 3);
    Ok(())
}

pub(super) fn models() -> Vec<Model> {
    let calls = vec![
        Model::new("signals", 2, signals),
        Model::new("a lock", 2, lock),
        Model::new("fence", 2, fence),
        Model::new("quiet", 2, quiet),
        Model::new("a reduction in one round", 2, reduction_in_one_round),
    ];
    [
        calls,
        of_integer::<u32>([0, 1, 2]),
        of_integer::<i32>([0, 1, 2]),
        of_integer::<u64>([0, 1, 2]),
        of_integer::<i64>([0, 1, 2]),
        of_integer::<usize>([0, 1, 2]),
        of_integer::<isize>([0, 1, 2]),
        of_any::<f32>(0.0, 1.0),
        of_any::<f64>(0.0, 1.0),
    ]
    .concat()
}
