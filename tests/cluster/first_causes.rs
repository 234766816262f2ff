//! A rank that fails because another did points to that one, whatever teams and nodes lie between.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Barrier, Mutex};
use std::time::Duration;

use unicomm::{Cmp, Config, Error, Op, Result, Team};

use crate::lost_ranks::named_rank;
use crate::support::job::{Job, report};
use crate::support::run::{Deadline, Tuning};
use crate::support::{assert_mentions, meet_outside, panic_quietly};

const LAYOUTS: [[usize; 4]; 3] = [[0, 0, 0, 0], [0, 1, 2, 3], [0, 1, 1, 0]];

/// Each rank's error, unless it panicked or had none.
fn errors(config: Config, layout: &[usize], body: impl Fn(Team) -> Result<()> + Sync) -> Vec<Option<Error>> {
    let _deadline = Deadline::new(format!("a chain of failures on {layout:?}"));
    let errors = Mutex::new(vec![None; layout.len()]);
    let body = |world: Team| {
        let rank = world.rank();
        body(world).inspect_err(|error| errors.lock().unwrap()[rank] = Some(error.clone()))
    };
    _ = catch_unwind(AssertUnwindSafe(|| config.threads_on_nodes(layout, body)));
    errors.into_inner().unwrap()
}

/// Ranks 0 and 1 run `trouble` in a team of their own. Rank 2 waits for rank 1 in a team without rank 0, and
/// rank 3 for rank 2 in the world.
fn chain(world: Team, trouble: &dyn Fn(&Team) -> Result<()>) -> Result<()> {
    let me = world.rank();
    let (pair, rest) = (world.split(me / 2, 0)?, world.split(me.min(1), 0)?);
    world.barrier()?;
    match me {
        0 | 1 => trouble(&pair),
        2 => rest.recv(&mut [0_u8], 0, 0).map(drop),
        _ => world.recv(&mut [0_u8], 2, 0).map(drop),
    }
}

#[track_caller]
fn assert_lost(error: &Option<Error>, rank: usize, words: &[&str]) {
    let error = error.as_ref().expect("the wait should have failed");
    assert_eq!(named_rank(error), rank, "{error}");
    assert_mentions(&error.to_string(), words);
}

#[test]
fn a_panic_is_traced_through_ranks_that_return_their_error_or_unwrap_it() {
    for (layout, unwraps) in LAYOUTS.into_iter().zip([true, false, true]) {
        let trouble = |pair: &Team| match pair.rank() {
            0 => panic_quietly(),
            _ if unwraps => pair.barrier().map_err(|_| panic_quietly()),
            _ => pair.barrier(),
        };
        let errors = errors(Tuning::PLAIN.config(), &layout, |world| chain(world, &trouble));
        assert_lost(&errors[2], 0, &["(rank 1 of the job)", "rank 0 of the job has panicked"]);
        assert_lost(&errors[3], 0, &["rank 0 has panicked", file!()]);
    }
}

#[test]
fn a_mismatch_is_told_to_those_who_lose_its_ranks() {
    for layout in LAYOUTS {
        let trouble = |pair: &Team| pair.all_reduce(&mut [0_u8], [Op::Min, Op::Max][pair.rank()]);
        let errors = errors(Tuning::PLAIN.config(), &layout, |world| chain(world, &trouble));
        // Either of the two is a first cause.
        let first = errors[3].as_ref().map_or(0, named_rank).min(1);
        assert_lost(&errors[3], first, &["the ranks disagree", "with Min", "with Max"]);
    }
}

#[test]
fn a_timeout_is_told_to_those_who_lose_its_rank() {
    for layout in [[0, 0, 0], [0, 1, 2]] {
        let (given_up, is_over) = (Barrier::new(2), Barrier::new(2));
        let config = Tuning::PLAIN.config().timeout(Duration::from_millis(500));
        let errors = errors(config, &layout, |world| match world.rank() {
            0 => meet_outside(&is_over),
            1 => world.barrier().inspect_err(|_| _ = given_up.wait()),
            _ => {
                given_up.wait();
                world.recv(&mut [0_u8], 1, 0).map(drop).inspect_err(|_| _ = is_over.wait())
            }
        });
        assert_lost(&errors[2], 1, &["rank 1 has failed: barrier", "for ranks 0, 2", "UNICOMM_TIMEOUT"]);
    }
}

#[test]
fn a_rank_that_has_got_over_an_error_is_blamed_for_leaving() {
    for layout in LAYOUTS {
        let errors = errors(Tuning::PLAIN.config(), &layout, |world| {
            let (me, spoiled) = (world.rank(), world.duplicate()?);
            match me {
                0 => assert_fails!(spoiled.barrier(), Mismatch { .. }),
                _ => assert_fails!(spoiled.duplicate(), Mismatch { .. }),
            };
            let team = world.duplicate()?;
            match me {
                1 => team.send(&[0_u8], 3, 0),
                3 => (0..2).try_for_each(|_| team.recv(&mut [0_u8], 1, 0).map(drop)),
                _ => Ok(()),
            }
        });
        assert_lost(&errors[3], 1, &["rank 1 has left the team; it may have returned early"]);
    }
}

#[test]
fn a_kill_is_traced_through_processes_that_return_their_error_from_main() {
    let job = Job::of(|world, _| {
        let trouble = |pair: &Team| {
            // SAFETY: raising a signal touches no memory.
            assert!(pair.rank() == 1 || unsafe { libc::raise(libc::SIGKILL) } == 0);
            pair.barrier()
        };
        let me = world.rank();
        chain(world, &trouble).inspect_err(|error| report(format_args!("{me} {} {error}", named_rank(error))))
    });
    let outcome = job.run(4, "", &[]);
    let [_, second, third] = outcome.reports()[..] else { panic!("{outcome:#?}") };
    assert_mentions(second, &["rank 0 of the job has died"]);
    assert_mentions(third, &["3 0 recv", "rank 0 has died"]);
    assert_eq!(outcome.status, Some(128 + libc::SIGKILL));
}

/// Rank 0 has never talked to rank 3, and finds its port closed. The others are busy, so it is no standstill.
#[test]
fn a_wait_for_anybody_hears_of_a_rank_that_it_was_never_in_contact_with() {
    for layout in [[0, 1, 2, 3], [0, 0, 1, 1]] {
        let (has_heard, config) = (Barrier::new(3), Tuning::PLAIN.config());
        let errors = errors(config, &layout, |world| {
            let flag = world.alloc_atomic::<u64>(1)?;
            match world.rank() {
                0 => {
                    std::thread::sleep(Duration::from_millis(200));
                    world
                        .wait_until(flag.at(0, 0), Cmp::Eq, 1)
                        .map(drop)
                        .inspect_err(|_| _ = has_heard.wait())
                }
                3 => panic_quietly(),
                _ => meet_outside(&has_heard),
            }
        });
        assert_lost(&errors[0], 3, &["rank 3 has panicked"]);
    }
}

#[test]
fn a_rank_that_lives_on_is_not_blamed_for_an_old_error() {
    let has_heard = Barrier::new(2);
    let errors = errors(Tuning::PLAIN.config(), &[0, 1, 2], |world| {
        let pair = world.split(world.rank() / 2, 0)?;
        match world.rank() {
            0 => {
                let give_up = |_: &mut [u8]| panic_quietly();
                let mut array = pair.alloc::<u8>(1)?;
                _ = catch_unwind(AssertUnwindSafe(|| pair.with_local(&mut array, give_up)));
                meet_outside(&has_heard)
            }
            1 => {
                assert_fails!(pair.with_local(&mut pair.alloc::<u8>(1)?, |_| ()), PeerLost { rank: 0, .. });
                world.send(&[0_u8], 2, 0)?;
                std::thread::sleep(Duration::from_millis(2100));
                Ok(())
            }
            _ => (0..2)
                .try_for_each(|_| world.recv(&mut [0_u8], 1, 0).map(drop))
                .inspect_err(|_| _ = has_heard.wait()),
        }
    });
    assert_lost(&errors[2], 1, &["rank 1 has left the team", "earlier it had found that rank 0"]);
}

/// Rank 3 is first in contact with rank 0 when it has already left the team, so it never tells it of that.
#[test]
fn a_rank_that_ends_in_good_order_has_not_died() {
    let errors = errors(Tuning::PLAIN.config(), &[0, 1, 2, 3], |world| {
        let team = world.duplicate()?;
        match world.rank() {
            0 => {
                world.recv(&mut [0_u8], 3, 0)?;
                std::thread::sleep(Duration::from_millis(200));
                team.recv(&mut [0_u8], None, None).map(drop)
            }
            1 => {
                std::thread::sleep(Duration::from_millis(500));
                team.send(&[0_u8], 0, 0)
            }
            2 => Ok(()),
            _ => {
                drop(team);
                world.send(&[0_u8], 0, 0)
            }
        }
    });
    assert!(errors.iter().all(Option::is_none), "{errors:?}");
}
