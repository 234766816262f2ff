//! A rank that exits, is killed, panics, fails or just leaves gives `PeerLost` to those who wait on it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use unicomm::{Cmp, Error, Op, Result, Team};

use crate::support::data::{Random, assert_same, long, pattern};
use crate::support::job::{Job, report};
use crate::support::run::{Deadline, Tuning, Way, full, run};
use crate::support::{assert_mentions, dawdle, panic_quietly};

const WAITS: [&str; 15] = [
    "recv",
    "recv_any",
    "probe",
    "send",
    "scope",
    "barrier",
    "broadcast",
    "all_reduce",
    "halfway",
    "split",
    "alloc",
    "with_local",
    "wait_until",
    "lock",
    "finalize",
];

/// Ends the victim. It returns only for the failures that leave by returning.
fn fail(failure: &str, team: &Team) -> Result<()> {
    match failure {
        "exit" => std::process::exit(3),
        "kill" => {
            // SAFETY: raising a signal touches no memory.
            unsafe { libc::raise(libc::SIGKILL) };
            unreachable!()
        }
        "panic" => panic_quietly(),
        "fail" => team.send(&[0_u8], usize::MAX, 0),
        "return" => Ok(()),
        _ => unreachable!("{failure}"),
    }
}

/// The victim fails while the others wait for it. Each of those calls `tell` with the rank that its
/// error names, and returns that error.
pub(crate) fn lose(
    world: Team,
    victim: usize,
    failure: &str,
    wait: &str,
    tell: &dyn Fn(usize),
) -> Result<()> {
    let (mut array, flag, lock) = (world.alloc::<u8>(8)?, world.alloc_atomic::<u64>(1)?, world.alloc_lock()?);
    let (me, mut data) = (world.rank(), vec![0_u64; long(&world)]);
    // Nobody is still setting up when the victim goes.
    let assemble = || -> Result<()> {
        match me == victim {
            true => world.wait_until(flag.at(me, 0), Cmp::Eq, world.size() as u64 - 1).map(drop),
            false => world.atomic_add(flag.at(victim, 0), 1),
        }
    };
    if me == victim {
        assemble()?;
        return match wait {
            "lock" => world.with_lock(&lock, || {
                (0..world.size()).try_for_each(|rank| world.store(flag.at(rank, 0), 1))?;
                fail(failure, &world)
            }),
            "with_local" => world.with_local(&mut array, |_| fail(failure, &world))?,
            "halfway" => world.scope(|scope| {
                scope.all_reduce(&mut data, Op::Sum)?.test()?;
                fail(failure, &world)
            }),
            _ => fail(failure, &world),
        };
    }
    assemble()?;
    let result = match wait {
        "recv" => world.recv(&mut data, victim, 0).map(drop),
        "recv_any" => world.recv(&mut data, None, None).map(drop),
        "probe" => world.probe::<u8>(victim, None).map(drop),
        "send" => world.send(&data, victim, 0),
        "scope" => world.scope(|scope| scope.recv(&mut data, victim, 0).map(drop)),
        "barrier" => world.barrier(),
        "broadcast" => world.broadcast(&mut data, victim),
        "all_reduce" | "halfway" => world.all_reduce(&mut data, Op::Sum),
        "split" => world.split(0, 0).map(drop),
        "alloc" => world.alloc::<u8>(1).map(drop),
        "with_local" => world.with_local(&mut array, |_| ()),
        "wait_until" => world.wait_until(flag.at(me, 0), Cmp::Eq, 1).map(drop),
        "lock" => {
            world.wait_until(flag.at(me, 0), Cmp::Eq, 1).and_then(|_| world.with_lock(&lock, || Ok(())))
        }
        _ => return world.finalize().inspect_err(|error| tell(named_rank(error))),
    };
    let error = result.expect_err("the wait should have failed");
    assert_eq!(named_rank(&world.barrier().unwrap_err()), named_rank(&error), "the team fails fast");
    tell(named_rank(&error));
    Err(error)
}

#[track_caller]
pub(crate) fn named_rank(error: &Error) -> usize {
    let Error::PeerLost { rank, .. } = *error else { panic!("the wrong error: {error:?}") };
    assert_mentions(&error.to_string(), &[&format!("rank {rank}")]);
    rank
}

/// The waits that this failure must end, each with a number of ranks and a victim among them.
pub(crate) fn scenarios(failure: &'static str) -> impl Iterator<Item = (&'static str, usize, usize)> {
    let mut random = Random::new(&[failure.len()]);
    let applies = move |&wait: &&str| match wait {
        // A closure that ends, in whatever way, releases its lock and ends its phase.
        "lock" => matches!(failure, "exit" | "kill"),
        "with_local" => matches!(failure, "exit" | "kill" | "panic"),
        "halfway" => failure != "return",
        _ => true,
    };
    WAITS.into_iter().filter(applies).flat_map(move |wait| {
        let sizes = if full() { vec![2, 3, 5, 8, 17] } else { vec![random.pick(&[2, 3, 5])] };
        sizes.into_iter().map(|ranks| (wait, ranks, random.below(ranks))).collect::<Vec<_>>()
    })
}

fn lose_a_process(failure: &'static str, status: i32) {
    let job = Job::of(|world, words| lose(world, words[0].parse().unwrap(), words[1], words[2], &report));
    for (wait, ranks, victim) in scenarios(failure) {
        let outcome = job.run(ranks, &format!("{victim} {failure} {wait}"), &[("UNICOMM_RING_SIZE", "64k")]);
        assert_eq!(outcome.reports(), vec![victim.to_string(); ranks - 1], "{wait}: {outcome:#?}");
        // A survivor exits with 1, and may do so before a victim that unwinds.
        let unwinds = failure == "panic" && outcome.status == Some(1);
        assert!(outcome.status == Some(status) || unwinds, "{wait}: {outcome:#?}");
    }
}

#[test]
fn a_process_exits() {
    lose_a_process("exit", 3);
}

#[test]
fn a_process_is_killed() {
    lose_a_process("kill", 128 + libc::SIGKILL);
}

#[test]
fn a_process_panics() {
    lose_a_process("panic", 101);
}

#[test]
fn a_process_returns_early() {
    lose_a_process("return", 1);
}

#[test]
fn a_thread_panics_fails_or_returns_early() {
    for failure in ["panic", "fail", "return"] {
        for (wait, ranks, victim) in scenarios(failure) {
            let _deadline = Deadline::new(format!("{failure} of thread {victim} of {ranks} during {wait}"));
            let named = Mutex::new(Vec::new());
            let body = |world| lose(world, victim, failure, wait, &|rank| named.lock().unwrap().push(rank));
            let ending = catch_unwind(AssertUnwindSafe(|| Tuning::PLAIN.config().threads(ranks, body)));
            assert_eq!(named.into_inner().unwrap(), vec![victim; ranks - 1]);
            // The caller hears of the cause, not of what followed from it.
            match failure {
                "panic" => assert!(ending.is_err()),
                "fail" => drop(assert_fails!(ending.unwrap(), InvalidArgument { .. })),
                _ => assert_eq!(named_rank(&ending.unwrap().unwrap_err()), victim),
            }
        }
    }
}

#[test]
fn what_a_process_sent_before_it_died_still_arrives() {
    let job = Job::of(|world, _| {
        if world.rank() == 1 {
            (0..3).try_for_each(|number| world.send(&pattern(&[number], 20 * number), 0, 0))?;
            return fail("kill", &world);
        }
        (0..5).for_each(|_| dawdle());
        for number in 0..3 {
            assert_same(&world.recv_vec::<u8>(1, 0)?.0, &pattern(&[number], 20 * number), "a last message");
        }
        report(named_rank(&world.recv_vec::<u8>(1, 0).unwrap_err()));
        Ok(())
    });
    let outcome = job.run(2, "", &[]);
    assert_eq!(outcome.reports(), ["1"], "{outcome:#?}");
}

#[test]
fn a_chain_of_waits_names_the_rank_that_was_lost_first() {
    let job = Job::of(|world, _| {
        world.barrier()?;
        let Some(before) = world.rank().checked_sub(1) else { return fail("kill", &world) };
        world.recv(&mut [0_u8], before, 0).map(drop).inspect_err(|error| report(named_rank(error)))
    });
    let outcome = job.run(4, "", &[]);
    assert_eq!(outcome.reports(), ["0"; 3], "{outcome:#?}");
}

#[test]
fn a_team_without_the_lost_rank_goes_on() {
    let job = Job::of(|world, _| {
        // In the reversed team the victim, rank 0 of the world, is the last.
        let (reversed, rest) = (world.split(0, 9 - world.rank())?, world.split(world.rank().min(1), 0)?);
        world.barrier()?;
        if world.rank() == 0 {
            return fail("kill", &world);
        }
        let lost = named_rank(&reversed.barrier().unwrap_err());
        let mut array = rest.alloc::<u64>(1)?;
        rest.with_local(&mut array, |mine| mine[0] = 1)?;
        rest.all_reduce_symmetric(&mut array, Op::Sum)?;
        report(format_args!("{lost} {}", rest.with_local(&mut array, |mine| mine[0])?));
        rest.finalize()
    });
    let outcome = job.run(4, "", &[]);
    assert_eq!(outcome.reports(), ["3 3"; 3], "{outcome:#?}");
}

#[test]
fn a_rank_that_is_done_does_not_fail_those_that_still_talk() {
    let _deadline = Deadline::new("a rank that leaves early");
    run(Way::Threads, 3, Tuning::PLAIN.config(), &|world| {
        let team = world.duplicate()?;
        match team.rank() {
            0 => assert_eq!(team.recv(&mut [0_u8], None, None)?.source, 1),
            1 => {
                (0..20).for_each(|_| dawdle());
                team.send(&[1_u8], 0, 0)?;
            }
            _ => drop(team),
        }
        Ok(())
    });
}

#[test]
fn abort_ends_the_whole_job_with_its_status() {
    let job = Job::of(|world, words| {
        let part = world.split(world.rank(), 0)?;
        world.barrier()?;
        match world.rank() {
            0 => drop(world.recv(&mut [0_u8], None, None)),
            1 => part.abort(words[0].parse().unwrap()),
            _ => {}
        }
        // These ranks would never notice by themselves.
        loop {
            dawdle();
        }
    });
    for (status, expected) in [(42, 42), (0, 1)] {
        let outcome = job.run(3, &status.to_string(), &[]);
        assert_eq!(outcome.status, Some(expected), "{outcome:#?}");
    }
}
