//! A deadlock that is proved is an error on its ranks. A wait that something could still end is none.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Barrier, Mutex};
use std::thread::sleep;
use std::time::Duration;

use unicomm::{Cmp, Config, Error, Op, Result, Team, wait_any};

use crate::support::job::Job;
use crate::support::run::Deadline;
use crate::support::{assert_mentions, meet_outside, neighbours};

const WARN_AFTER: Duration = Duration::from_millis(200);

/// Longer than the proof of a deadlock takes.
const PAST_PROOF: Duration = Duration::from_millis(1200);

/// Runs `body` on each layout at once, and returns each rank's outcome.
fn on_layouts(layouts: &[&[usize]], body: impl Fn(&Team) -> Result<()> + Sync) -> Vec<Vec<Result<()>>> {
    let _deadline = Deadline::new("waits that may be a deadlock");
    let run = |layout: &[usize]| {
        // No rank leaves before all have their error, so none has it from another's leaving.
        let have_ended = Barrier::new(layout.len());
        let body = |world: Team| Ok((body(&world), have_ended.wait()).0);
        Config::new().warn_after(WARN_AFTER).threads_on_nodes(layout, body).unwrap()
    };
    std::thread::scope(|threads| {
        let jobs = Vec::from_iter(layouts.iter().map(|&layout| threads.spawn(move || run(layout))));
        jobs.into_iter().map(|job| job.join().unwrap()).collect()
    })
}

const FOUR: [&[usize]; 3] = [&[0, 0, 0, 0], &[0, 0, 1, 1], &[0, 1, 2, 3]];

#[test]
fn each_rank_of_a_ring_gets_the_cycle_and_the_lines() {
    let line = Mutex::new(String::new());
    let ring = |world: &Team| {
        (world.recv(&mut [0_u8], neighbours(world).1, 0).map(drop), *line.lock().unwrap() = here!()).0
    };
    for outcome in on_layouts(&[&[0, 0, 0], &[0, 1, 2], &[0, 1, 1]], ring).into_iter().flatten() {
        let (message, line) = (assert_fails!(outcome, Deadlock { .. }), line.lock().unwrap());
        for rank in 0..3 {
            assert_mentions(&message, &[&format!("is in recv {line} and waits for rank {rank}")]);
        }
    }
}

#[test]
fn every_kind_of_wait_can_be_in_a_deadlock() {
    type Wait = fn(&Team) -> Result<()>;
    let waits: [(&str, Wait); 5] = [
        ("barrier", |world| world.barrier()),
        ("all_reduce", |world| world.all_reduce(&mut vec![0_u64; 1 << 18], Op::Sum)),
        ("send", |world| world.send(&vec![0_u8; 4 << 20], 3, 1)),
        ("probe", |world| world.probe::<u8>(None, None).map(drop)),
        ("end of scope", |world| world.scope(|scope| scope.recv::<u8>(&mut [], 3, 0).map(drop))),
    ];
    let check = |(name, wait): (&str, Wait)| {
        let body = |world: &Team| {
            if world.rank() == 3 { world.recv(&mut [0_u8], 0, 0).map(drop) } else { wait(world) }
        };
        for outcomes in on_layouts(&FOUR[..2], body) {
            let messages = Vec::from_iter(outcomes.into_iter().map(|it| assert_fails!(it, Deadlock { .. })));
            assert_mentions(&messages.concat(), &[&format!("is in {name} at"), "is in recv at"]);
        }
    };
    std::thread::scope(|threads| waits.map(|wait| drop(threads.spawn(move || check(wait)))));
}

#[test]
fn pairs_in_a_deadlock_all_end_while_other_ranks_work() {
    for layout in [[0; 8], [0, 1, 2, 3, 4, 5, 6, 7]] {
        let (have_ended, is_over) = (Barrier::new(6), AtomicBool::new(false));
        let body = |world: &Team| {
            let mut stop = [0_u8];
            match world.rank() {
                0 => {
                    while stop == [0] {
                        sleep(Duration::from_millis(2));
                        stop = [is_over.load(SeqCst).into()];
                        world.send(&stop, 1, 0)?;
                    }
                }
                1 => {
                    while stop == [0] {
                        world.recv(&mut stop, 0, 0)?;
                    }
                }
                me => {
                    let message = assert_fails!(world.recv(&mut stop, me ^ 1, 0), Deadlock { .. });
                    assert_mentions(
                        &message,
                        &[&format!("waits for rank {me}"), &format!("waits for rank {}", me ^ 1)],
                    );
                    meet_outside(&have_ended)?;
                    is_over.store(true, SeqCst);
                }
            }
            Ok(())
        };
        on_layouts(&[&layout], body).into_iter().flatten().for_each(Result::unwrap);
    }
}

#[test]
fn a_rank_with_another_thread_that_could_act_is_in_no_deadlock() {
    let body = |world: &Team| {
        let (other, flag, context) = (world.duplicate()?, world.alloc_atomic::<u64>(1)?, world.context()?);
        std::thread::scope(|threads| match world.rank() {
            // Neither the team nor the context has been used on its thread so far.
            0 => {
                threads.spawn(move || (sleep(PAST_PROOF), other.send(&[0_u8], 1, 0)));
                world.recv(&mut [0_u8], 1, 0).map(drop)
            }
            1 => other.recv(&mut [0_u8], 0, 0).and_then(|_| world.send(&[0_u8], 0, 0)),
            2 => {
                let place = flag.at(3, 0);
                threads.spawn(move || (sleep(PAST_PROOF), context.store(place, 1), context.quiet()));
                world.recv(&mut [0_u8], 3, 0).map(drop)
            }
            _ => world.wait_until(flag.at(3, 0), Cmp::Eq, 1).and_then(|_| world.send(&[0_u8], 2, 0)),
        })
    };
    on_layouts(&FOUR, body).into_iter().flatten().for_each(Result::unwrap);
}

/// Runs a job of threads in a fork, where the harness's threads, which might do anything, are not.
fn in_a_process_with_no_other_thread(job: impl FnOnce()) -> Result<()> {
    // SAFETY: no other thread holds a lock that the child needs, and the child never returns.
    let (child, mut status) = (unsafe { libc::fork() }, -1);
    if child == 0 {
        let outcome = catch_unwind(AssertUnwindSafe(job));
        // SAFETY: it has no preconditions.
        unsafe { libc::_exit(outcome.is_err().into()) };
    }
    // SAFETY: the child is this process's own.
    unsafe { libc::waitpid(child, &raw mut status, 0) };
    assert_eq!(status, 0);
    Ok(())
}

#[test]
fn ranks_with_one_thread_are_proved_stuck_across_teams_and_on_flags() -> Result<()> {
    let body = |world: Team| {
        let (other, flag, _context) = (world.duplicate()?, world.alloc_atomic::<u64>(1)?, world.context()?);
        let wait = || match world.rank() {
            0 => other.recv(&mut [0_u8], 1, 0).map(drop),
            1 => world.start_recv::<u8>(2, 0)?.wait().map(drop),
            2 => world.wait_until(flag.at(2, 0), Cmp::Eq, 1).map(drop),
            _ => other.barrier(),
        };
        if world.rank() == 1 {
            // While it has a deadline, none of them is stuck.
            assert_eq!(wait_any(&[&world.start_recv::<u8>(0, 0)?], PAST_PROOF * 2 / 3)?, None);
        }
        Ok(matches!(wait(), Err(Error::Deadlock { .. })))
    };
    let config = Config::new().warn_after(WARN_AFTER).timeout(Duration::from_secs(30));
    Config::new().processes(1, |_| {
        in_a_process_with_no_other_thread(|| {
            assert!(config.threads_on_nodes(FOUR[1], body).unwrap().contains(&true));
        })
    })
}

/// The third rank has left in good order, and the first is stopped before it has seen what the second has written.
#[test]
fn data_that_is_held_up_is_no_standstill() {
    let job = Job::of(|world, _| {
        let (me, flag, mut process) =
            (world.rank(), world.alloc_atomic::<u64>(1)?, [std::process::id() as i32]);
        world.broadcast(&mut process, 0)?;
        // SAFETY: signals touch no memory, and the process is one of this job's.
        let signal = move |signal| assert_eq!(unsafe { libc::kill(process[0], signal) }, 0);
        match me {
            0 => world.wait_until(flag.at(0, 0), Cmp::Eq, 1).and_then(|_| world.store(flag.at(1, 0), 1)),
            1 => {
                sleep(WARN_AFTER / 2);
                signal(libc::SIGSTOP);
                std::thread::spawn(move || (sleep(PAST_PROOF), signal(libc::SIGCONT)));
                sleep(WARN_AFTER / 4);
                world
                    .store(flag.at(0, 0), 1)
                    .and_then(|()| world.wait_until(flag.at(1, 0), Cmp::Eq, 1).map(drop))
            }
            _ => Ok(()),
        }
    });
    let outcome = job.run(3, "", &[("UNICOMM_WARN_AFTER", "200ms")]);
    assert_eq!(outcome.status, Some(0), "{outcome:#?}");
}
