//! The edges of deciding that a rank is lost: no false alarm, and no hang.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::sleep;
use std::time::Duration;

use unicomm::{Cmp, Config, Result};

use crate::support::meet_outside;

/// Longer than any wait takes to be judged hopeless.
const PAST_JUDGEMENT: Duration = Duration::from_millis(800);

fn config() -> Config {
    Config::new().timeout(Duration::from_secs(60))
}

#[test]
fn a_message_behind_a_stalled_sender_outlives_its_own_sender() -> Result<()> {
    static PAGE: AtomicUsize = AtomicUsize::new(0);
    static STALLED: AtomicBool = AtomicBool::new(false);

    /// A slow page fault, in the middle of the copy into the inbox, stands for a preemption.
    extern "C" fn stall(_: libc::c_int) {
        STALLED.store(true, SeqCst);
        sleep(PAST_JUDGEMENT);
        // SAFETY: the page is the test's own.
        unsafe { libc::mprotect(PAGE.load(SeqCst) as *mut _, 4096, libc::PROT_READ) };
    }

    // The handler gets a process of its own.
    config().processes(1, |_| {
        let job = config().threads(3, |team| match team.rank() {
            0 => team.recv(&mut [0_u8], 1, 0).and_then(|_| team.recv(&mut [0_u8; 1024], 2, 0)).map(drop),
            1 => {
                while !STALLED.load(SeqCst) {
                    sleep(Duration::from_millis(1));
                }
                team.send(&[1_u8], 0, 0)
            }
            // SAFETY: a new page, which the handler makes readable when it is first touched.
            _ => unsafe {
                let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
                let page = libc::mmap(std::ptr::null_mut(), 4096, libc::PROT_NONE, flags, -1, 0);
                PAGE.store(page as usize, SeqCst);
                libc::signal(libc::SIGSEGV, stall as *const () as usize);
                team.send(std::slice::from_raw_parts(page.cast::<u8>(), 1024), 0, 0)
            },
        });
        job.map(drop)
    })
}

#[test]
fn two_ranks_of_one_process_see_each_other_alive() -> Result<()> {
    let config = config().set("rendezvous_host", "127.0.0.1")?;
    let id = config.unique_id()?;
    let rank = |rank: usize| {
        let team = config.init_with_id(&id, rank, 2)?;
        sleep(Duration::from_millis(100) * rank as u32);
        team.finalize()
    };
    std::thread::scope(|threads| {
        let other = threads.spawn(|| rank(1));
        rank(0).and(other.join().unwrap())
    })
}

#[test]
fn a_flag_may_still_come_from_another_thread_when_the_other_ranks_have_left() -> Result<()> {
    let job = config().threads(2, |team| {
        let (flag, context) = (&team.alloc_atomic::<u64>(1)?, team.context()?);
        if team.rank() == 1 {
            return Ok(1);
        }
        std::thread::scope(|threads| {
            threads.spawn(move || {
                sleep(PAST_JUDGEMENT);
                context.store(flag.at(0, 0), 1)
            });
            team.wait_until(flag.at(0, 0), Cmp::Eq, 1)
        })
    });
    job.map(|seen| assert_eq!(seen, [1, 1]))
}

#[test]
fn a_process_that_exits_outside_the_team_does_not_keep_a_wait_alive() -> Result<()> {
    config().processes(3, |world| {
        let pair = world.split(world.rank() / 2, 0)?;
        let flag = pair.alloc_atomic::<u64>(1)?;
        world.barrier()?;
        match world.rank() {
            0 => _ = assert_fails!(pair.wait_until(flag.at(0, 0), Cmp::Eq, 1), PeerLost { rank: 1, .. }),
            1 => {}
            _ => std::process::exit(0),
        }
        Ok(())
    })
}

#[test]
fn a_slow_loop_over_two_probes_notices_the_loss_behind_the_second() -> Result<()> {
    let job = config().threads(3, |team| {
        match team.rank() {
            0 => {
                let probe = |_| {
                    sleep(Duration::from_millis(15));
                    team.try_probe::<u8>(1, 0).and(team.try_probe::<u8>(2, 0)).map(drop)
                };
                assert_fails!((0..2000).try_for_each(probe), PeerLost { rank: 2, .. });
            }
            1 => _ = assert_fails!(team.recv(&mut [0_u8], 0, 0), PeerLost { rank: 2, .. }),
            _ => {}
        }
        Ok(())
    });
    job.map(drop)
}

#[test]
fn draining_the_messages_of_a_rank_that_has_left_is_no_error() -> Result<()> {
    let job = config().threads(2, |team| {
        if team.rank() == 1 {
            return team.send(&[1_u8], 0, 0).map(|()| 0);
        }
        team.probe::<u8>(1, 0)?;
        sleep(Duration::from_millis(100));
        let mut drained = 0;
        while team.try_probe::<u8>(None, None)?.is_some() {
            drained += team.recv(&mut [0_u8], None, None)?.len;
        }
        Ok(drained)
    });
    job.map(|drained| assert_eq!(drained, [1, 0]))
}

#[test]
fn a_large_team_learns_that_its_first_rank_was_refused() -> Result<()> {
    let job = config().threads(17, |team| {
        assert_fails!(team.broadcast(&mut [0_u8], 99), InvalidArgument { .. });
        team.barrier()?;
        match team.rank() {
            0 => assert_fails!(team.broadcast(&mut [0_u8], 99), InvalidArgument { .. }),
            _ => assert_fails!(team.broadcast(&mut [0_u8], 0), Mismatch { .. }),
        };
        Ok(())
    });
    job.map(drop)
}

#[test]
fn wait_any_refuses_what_it_could_never_see_finish() -> Result<()> {
    let job = config().threads(2, |team| {
        let other = team.duplicate()?;
        team.scope(|scope| {
            let requests = std::cell::RefCell::new(vec![scope.barrier()?]);
            assert_fails!(
                other.scope(|inner| inner.wait_any(&mut requests.borrow_mut())),
                InvalidArgument { .. }
            );
            team.all_reduce_with(&mut [1_u8], |left, right| {
                assert_fails!(scope.wait_any(&mut requests.borrow_mut()), InvalidArgument { .. });
                left + right
            })
        })
    });
    job.map(drop)
}

#[test]
fn a_team_ends_with_the_thread_that_was_its_rank() -> Result<()> {
    for team in config().threads(2, Ok)? {
        assert_fails!(team.barrier(), Unusable { .. });
    }
    Ok(())
}

#[test]
fn a_loop_of_tests_ends_when_no_writer_is_left_even_if_another_test_succeeds() -> Result<()> {
    let job = config().threads(2, |team| {
        let flag = team.alloc_atomic::<u64>(1)?;
        let test = |_| {
            sleep(Duration::from_millis(15));
            team.test(flag.at(0, 0), Cmp::Eq, 0).and(team.test(flag.at(0, 0), Cmp::Eq, 1)).map(drop)
        };
        if team.rank() == 0 {
            assert_fails!((0..2000).try_for_each(test), PeerLost { rank: 1, .. });
        }
        Ok(())
    });
    job.map(drop)
}

#[test]
fn a_team_that_has_moved_to_another_thread_still_learns_that_no_writer_is_left() -> Result<()> {
    let job = config().threads(3, |team| {
        let flag = team.alloc_atomic::<u64>(1)?;
        if team.rank() < 2 {
            let wait = move || team.wait_until(flag.at(team.rank(), 0), Cmp::Eq, 1);
            assert_fails!(std::thread::spawn(wait).join().unwrap(), PeerLost { rank: 2, .. });
        }
        Ok(())
    });
    job.map(drop)
}

/// The harness runs a test beside its main thread, so rank 0 is a fork.
#[test]
fn a_context_does_not_keep_a_wait_alive_in_a_process_with_one_thread() -> Result<()> {
    config().processes(1, |_| {
        let config = config().set("rendezvous_host", "127.0.0.1")?;
        let id = config.unique_id()?;
        let rank = |rank| -> Result<()> {
            let world = config.init_with_id(&id, rank, 2)?;
            let (flag, context) = (world.alloc_atomic::<u64>(1)?, world.context()?);
            if rank == 0 { context.wait_until(flag.at(0, 0), Cmp::Eq, 1).map(drop) } else { Ok(()) }
        };
        // SAFETY: no other thread holds a lock that the child needs, and the child never returns.
        let (child, mut status) = (unsafe { libc::fork() }, -1);
        if child == 0 {
            let is_lost = matches!(rank(0), Err(unicomm::Error::PeerLost { rank: 1, .. }));
            // SAFETY: it has no preconditions.
            unsafe { libc::_exit((!is_lost).into()) };
        }
        rank(1)?;
        // SAFETY: the child is this process's own.
        unsafe { libc::waitpid(child, &raw mut status, 0) };
        assert_eq!(status, 0, "rank 0 did not lose rank 1");
        Ok(())
    })
}

#[test]
fn a_rank_that_has_lost_another_and_stays_does_not_keep_a_wait_alive() -> Result<()> {
    let have_failed = std::sync::Barrier::new(2);
    let job = config().threads(3, |team| {
        let flag = team.alloc_atomic::<u64>(1)?;
        match team.rank() {
            0 => assert_fails!(team.wait_until(flag.at(0, 0), Cmp::Eq, 1), PeerLost { rank: 2, .. }),
            1 => assert_fails!(team.recv(&mut [0_u8], 2, 0), PeerLost { rank: 2, .. }),
            _ => return Ok(()),
        };
        meet_outside(&have_failed)
    });
    job.map(drop)
}
