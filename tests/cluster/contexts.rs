//! One-sided calls from other threads of a rank, each through a context of its own.

use std::thread;

use unicomm::{Cmp, Context, Result, Signal, Team};

use crate::support::data::{assert_same, pattern};
use crate::support::neighbours;
use crate::support::run::Deadline;

cases! {
    threads_signal_independently,
    threads_share_atomics_and_the_lock,
    with_local_completes_the_puts_of_every_context,
    contexts_can_be_many_and_are_reused,
}

const THREADS: usize = 3;

/// Runs `work` on several threads, while the team's own thread takes part in collectives.
fn on_threads(team: &Team, work: &(dyn Fn(&Context, usize) -> Result<()> + Sync)) -> Result<()> {
    thread::scope(|threads| {
        let mut workers = Vec::new();
        for number in 0..THREADS {
            let context = team.context()?;
            assert_eq!((context.rank(), context.size()), (team.rank(), team.size()));
            workers.push(threads.spawn(move || work(&context, number)));
        }
        (0..5).try_for_each(|_| team.barrier())?;
        workers.into_iter().try_for_each(|worker| worker.join().unwrap())
    })?;
    team.barrier()
}

fn threads_signal_independently(team: &Team) -> Result<()> {
    const LEN: usize = 500;
    const ROUNDS: usize = 20;
    let (me, (left, right)) = (team.rank(), neighbours(team));
    let (inbox, filled) = (team.alloc::<u8>(THREADS * ROUNDS * LEN)?, team.alloc_atomic::<u64>(THREADS)?);
    on_threads(team, &|context, number| {
        for round in 0..ROUNDS {
            let start = (number * ROUNDS + round) * LEN;
            let data = pattern(&[me, start], LEN);
            if round % 2 == 0 {
                context.put_signal(
                    inbox.at(right, start),
                    &data,
                    filled.at(right, number),
                    Signal::Add(1),
                )?;
            } else {
                context.put(inbox.at(right, start), &data)?;
                context.fence()?;
                context.atomic_add(filled.at(right, number), 1)?;
            }
            context.wait_until(filled.at(me, number), Cmp::Gt, round as u64)?;
            let mut found = [0; LEN];
            context.get(inbox.at(me, start), &mut found)?;
            assert_same(&found, &pattern(&[left, start], LEN), "a put through a context");
        }
        context.quiet()
    })
}

fn threads_share_atomics_and_the_lock(team: &Team) -> Result<()> {
    let (lock, guarded, atomic) =
        (team.alloc_lock()?, team.alloc::<usize>(1)?, team.alloc_atomic::<usize>(1)?);
    on_threads(team, &|context, _| {
        for _ in 0..25 {
            context.fetch_add(atomic.at(0, 0), 1)?;
            context.with_lock(&lock, || {
                let mut count = [0];
                context.get(guarded.at(0, 0), &mut count)?;
                context.put(guarded.at(0, 0), &[count[0] + 1])
            })?;
        }
        context.quiet()
    })?;
    let mut count = [0];
    team.get(guarded.at(0, 0), &mut count)?;
    assert_eq!([count[0], team.load(atomic.at(0, 0))?], [25 * THREADS * team.size(); 2]);
    Ok(())
}

fn with_local_completes_the_puts_of_every_context(team: &Team) -> Result<()> {
    const LEN: usize = 1 << 20;
    let (me, (left, right)) = (team.rank(), neighbours(team));
    let (mut array, context) = (team.alloc::<u8>(LEN)?, team.context()?);
    let target = array.at(right, 0);
    // The context comes back alive, and with no call of quiet.
    let worker = move || context.put(target, &pattern(&[me], LEN)).map(|()| context);
    let _context = thread::scope(|threads| threads.spawn(worker).join().unwrap())?;
    team.with_local(&mut array, |mine| assert_same(mine, &pattern(&[left], LEN), "with_local"))
}

fn contexts_can_be_many_and_are_reused(team: &Team) -> Result<()> {
    let count = team.alloc_atomic::<u64>(1)?;
    for _ in 0..3 {
        let contexts = (0..300).map(|_| team.context()).collect::<Result<Vec<_>>>()?;
        contexts.iter().try_for_each(|context| context.fetch_add(count.at(team.rank(), 0), 1).map(drop))?;
    }
    assert_eq!(team.load(count.at(team.rank(), 0))?, 900);
    Ok(())
}

#[test]
fn quiet_vouches_for_no_put_to_an_array_of_a_failed_team() {
    let (has_failed, _deadline) = (std::sync::Barrier::new(2), Deadline::new("a quiet after a failure"));
    let job = unicomm::Config::new().threads_on_nodes(&[0, 1], |world| {
        let team = world.duplicate()?;
        let array = team.alloc::<u8>(1)?;
        // The revocation would fail a rank that is still allocating.
        world.barrier()?;
        if world.rank() == 0 {
            (0..2).try_for_each(|_| world.put(array.at(1, 0), &[1]))?;
            team.revoke();
            assert_fails!(world.quiet(), Revoked { .. });
            world.quiet()?;
        }
        has_failed.wait();
        world.finalize()
    });
    job.unwrap();
}

#[test]
fn quiet_completes_puts_to_an_array_whose_team_this_rank_has_dropped() {
    let (is_quiet, _deadline) = (std::sync::Barrier::new(2), Deadline::new("a quiet after a drop"));
    let job = unicomm::Config::new().threads_on_nodes(&[0, 1], |world| {
        let (team, len) = (world.duplicate()?, 3 << 20);
        let (array, mut last) = (team.alloc::<u8>(len)?, [0]);
        if world.rank() == 0 {
            world.put(array.at(1, 0), &vec![1; len])?;
            drop(team);
            world.quiet()?;
            is_quiet.wait();
        } else {
            is_quiet.wait();
            team.get(array.at(1, len - 1), &mut last)?;
            assert_eq!(last, [1]);
        }
        world.finalize()
    });
    job.unwrap();
}
