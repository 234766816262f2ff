//! A slow rank is no error: a long wait is reported, and fails only if a timeout is set.

use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use unicomm::{Choice, Cmp, Config, Error, Op, Result, Team};

use crate::support::data::{assert_same, long, pattern};
use crate::support::job::Job;
use crate::support::run::{Deadline, Tuning, Way, run};
use crate::support::{assert_mentions, dawdle, in_time, neighbours};

#[test]
fn a_timeout_names_the_ranks_that_are_missing() {
    const LIMIT: Duration = Duration::from_millis(400);
    type Wait = fn(&Team) -> Result<()>;
    let waits: [(&str, Wait); 5] = [
        ("recv", |team| team.recv(&mut [0_u8], 1, 0).map(drop)),
        ("send", |team| team.send(&vec![0_u8; 4 * long(team)], 1, 0)),
        ("scope", |team| team.scope(|scope| scope.recv::<u8>(&mut [], 1, 0).map(drop))),
        ("barrier", |team| team.barrier()),
        ("all_reduce", |team| team.all_reduce(&mut [0_u64], Op::Sum)),
    ];
    let _deadline = Deadline::new("waits that time out");
    let check = |(name, wait): (&str, Wait)| {
        // Rank 1 stays alive, outside the library, until rank 0 has given up.
        let given_up = Barrier::new(2);
        let body = |team: Team| {
            let start = Instant::now();
            let error = (team.rank() == 0).then(|| wait(&team).err());
            given_up.wait();
            Ok((error, start.elapsed()))
        };
        let (error, elapsed) = Config::new().timeout(LIMIT).threads(2, body).unwrap().remove(0);
        let error = error.flatten().expect("the wait should have failed");
        let Error::Timeout { waited, missing, .. } = &error else { panic!("the wrong error: {error:?}") };
        assert!(LIMIT <= *waited && *waited <= elapsed, "{waited:?} of {elapsed:?}");
        assert_eq!(missing, &[1]);
        assert_mentions(&error.to_string(), &[name, "rank 1", "UNICOMM_TIMEOUT"]);
    };
    std::thread::scope(|threads| waits.map(|wait| drop(threads.spawn(move || check(wait)))));
}

#[test]
fn a_wait_on_a_flag_can_be_tried_again_after_a_timeout() {
    let _deadline = Deadline::new("waits after a timeout");
    run(Way::Threads, 1, Config::new().timeout(Duration::from_millis(50)), &|team| {
        let flag = team.alloc_atomic::<u64>(1)?;
        let context = team.context()?;
        assert_fails!(context.wait_until(flag.at(0, 0), Cmp::Eq, 1), Timeout { .. });
        team.store(flag.at(0, 0), 1)?;
        assert_eq!(team.wait_until(flag.at(0, 0), Cmp::Eq, 1)?, 1);
        Ok(())
    });
}

#[test]
fn a_long_wait_is_reported_and_then_succeeds() {
    let job = Job::of(|world, words| {
        world.barrier()?;
        if world.rank() == 2 {
            std::thread::sleep(Duration::from_millis(words[0].parse().unwrap()));
        }
        world.all_reduce(&mut [0_u64], Op::Sum)?;
        world.finalize()
    });
    in_time(Duration::from_millis(800), |delay| {
        let outcome = job.run(
            3,
            &delay.as_millis().to_string(),
            &[("UNICOMM_WARN_AFTER", "100ms"), ("UNICOMM_TIMEOUT", "")],
        );
        assert_eq!(outcome.status, Some(0), "{outcome:#?}");
        let names_the_rank = |line: &str| line.contains("all_reduce") && line.contains("rank 2");
        assert!(outcome.stderr.lines().any(names_the_rank), "{outcome:#?}");
    });

    let outcome = job.run(3, "800", &[]);
    assert_eq!((outcome.status, outcome.stderr.as_str()), (Some(0), ""), "a healthy job prints nothing");
}

#[test]
fn waits_work_whether_or_not_they_spin() {
    let _deadline = Deadline::new("waits with spinning forced");
    for spin in [Choice::On, Choice::Off] {
        run(Way::Threads, 3, Tuning::PLAIN.config().spin(spin), &|team| {
            crate::messages::every_length_arrives_intact(team)?;
            crate::phases::with_local_sees_earlier_puts_and_no_later_ones(team)
        });
    }
}

/// Without `SA_RESTART`, each signal makes whatever system call the rank is in fail with `EINTR`.
#[test]
fn the_signals_of_the_program_disturb_no_wait() {
    static HANDLED: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: libc::c_int) {
        HANDLED.fetch_add(1, Ordering::Relaxed);
    }
    let _deadline = Deadline::new("waits under signals");
    run(Way::Processes, 3, Tuning::FORCED.config(), &|team| {
        // SAFETY: the structure is valid when zeroed, and the handler only touches an atomic.
        let waiter = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = count as extern "C" fn(libc::c_int) as usize;
            assert_eq!(libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut()), 0);
            libc::pthread_self()
        };
        let (alive, ended) = std::sync::mpsc::channel::<()>();
        std::thread::scope(|threads| {
            threads.spawn(move || {
                let pause = Duration::from_micros(200);
                while ended.recv_timeout(pause) == Err(std::sync::mpsc::RecvTimeoutError::Timeout) {
                    // SAFETY: the waiter outlives this scoped thread.
                    unsafe { libc::pthread_kill(waiter, libc::SIGUSR1) };
                }
            });
            let _alive = alive;
            let (me, (left, right), len) = (team.rank(), neighbours(team), long(team));
            let (mut into, mut fewest) = (vec![0; len], [0]);
            while fewest[0] < 200 {
                if me == 0 {
                    dawdle();
                }
                let copy = team.duplicate()?;
                copy.alloc::<u8>(1 << 20)?;
                copy.send_recv(&pattern(&[me], len), right, &mut into, left, 0)?;
                assert_same(&into, &pattern(&[left], len), "send_recv");
                fewest = [HANDLED.load(Ordering::Relaxed)];
                team.all_reduce(&mut fewest, Op::Min)?;
            }
            Ok(())
        })
    });
}
