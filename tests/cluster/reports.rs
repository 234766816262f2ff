//! What a long wait says: once for the job, where it was called, who is late, and what they do instead.

use std::sync::{Barrier, Mutex};
use std::thread::sleep;
use std::time::Duration;

use unicomm::bytes::Bytes;
use unicomm::{Cmp, Config, Error, Op, Result, Team};

use crate::support::job::{Job, Outcome, report};
use crate::support::run::Deadline;
use crate::support::{assert_mentions, in_time, meet_outside};

const WARN_AFTER: Duration = Duration::from_millis(600);
const STDERR: &str = "CLUSTER_TEST_STDERR";

/// Runs a job whose ranks call [`keep_stderr`], and gives `check` the one report that it must make.
fn only_report(job: &Job, ranks: usize, scenario: &str, check: impl Fn(&Outcome, &str)) {
    in_time(WARN_AFTER, |after| {
        let (file, after) = (tempfile::NamedTempFile::new().unwrap(), format!("{}ms", after.as_millis()));
        let outcome = job.run(
            ranks,
            scenario,
            &[("UNICOMM_WARN_AFTER", &after), (STDERR, file.path().to_str().unwrap())],
        );
        let stderr = std::fs::read_to_string(file).unwrap();
        assert_eq!(
            (outcome.status, stderr.matches("has waited").count()),
            (Some(0), 1),
            "{outcome:#?} {stderr}"
        );
        check(&outcome, &stderr);
    });
}

/// In a rank of such a job.
fn warn_after() -> Duration {
    Duration::from_millis(
        std::env::var("UNICOMM_WARN_AFTER").unwrap().trim_end_matches("ms").parse().unwrap(),
    )
}

fn keep_stderr() {
    let file = std::fs::File::options().append(true).open(std::env::var(STDERR).unwrap()).unwrap();
    // SAFETY: both descriptors are open.
    assert_eq!(unsafe { libc::dup2(std::os::fd::AsRawFd::as_raw_fd(&file), 2) }, 2);
}

fn await_text(path: &str, text: &str) {
    while !std::fs::read_to_string(path).unwrap().contains(text) {
        sleep(Duration::from_millis(10));
    }
}

fn await_report() {
    await_text(&std::env::var(STDERR).unwrap(), "has waited");
}

/// Ranks 5 and 6 are late for an all-reduce, the first because it waits for the second.
fn two_are_late(world: Team) -> Result<()> {
    keep_stderr();
    world.barrier()?;
    match world.rank() {
        5 => {
            // Its own wait must not be the first to last.
            sleep(warn_after() / 2);
            (world.recv(&mut [0_u8], 6, 0)?, report(format_args!("recv {}", here!()))).1
        }
        6 => {
            await_report();
            sleep(warn_after());
            world.send(&[0_u8], 5, 0)?;
        }
        _ => {}
    }
    let (result, line) = (world.all_reduce(&mut [0_u64], Op::Sum), here!());
    if world.rank() == 0 {
        report(format_args!("all_reduce {line}"));
    }
    result.and(world.finalize())
}

#[test]
fn one_report_names_the_late_ranks_on_any_node_and_what_they_do() {
    let job = Job::of(|world, layout| match layout {
        [] => two_are_late(world),
        _ => {
            let layout = Vec::from_iter(layout.iter().map(|node| node.parse().unwrap()));
            Config::new().threads_on_nodes(&layout, two_are_late).map(drop)
        }
    });
    let check = |(ranks, layout)| {
        only_report(&job, ranks, layout, |outcome, stderr| {
            let [all_reduce, recv] = outcome.reports()[..] else { panic!("{outcome:#?}") };
            let doing = format!("rank 5 is in {recv}, waiting for rank 6");
            let words = [
                all_reduce,
                "for ranks 5-6, in the team of all 8 ranks",
                &doing,
                "rank 6 is outside unicomm",
            ];
            assert_mentions(stderr, &words);
            assert!(!stderr.contains("deadlock"), "{stderr}");
        });
    };
    let jobs = [(8, ""), (1, "0 0 1 1 2 2 3 3"), (1, "0 1 2 3 4 5 6 7")];
    std::thread::scope(|threads| jobs.map(|job| drop(threads.spawn(move || check(job)))));
}

#[test]
fn a_stopped_rank_is_named_and_ranks_that_come_later_add_no_report() {
    let job = Job::of(|world, _| {
        keep_stderr();
        let mut process = [std::process::id() as i32];
        let team = world.split(usize::from(world.rank() == 0), 9 - world.rank())?;
        world.broadcast(&mut process, 3)?;
        // SAFETY: signals touch no memory, and the process is one of this job's.
        let signal = |signal| assert_eq!(unsafe { libc::kill(process[0], signal) }, 0);
        match world.rank() {
            0 => {
                await_report();
                sleep(warn_after() * 3 / 2);
                signal(libc::SIGCONT);
            }
            1 => await_text(&format!("/proc/{}/stat", process[0]), ") T "),
            2 => await_report(),
            _ => {
                report(process[0]);
                // SAFETY: as above. Sent to the process, it would let this thread run on for a moment.
                unsafe { libc::raise(libc::SIGSTOP) };
            }
        }
        team.barrier()
    });
    only_report(&job, 4, "", |outcome, stderr| {
        let stopped = format!("rank 3 is stopped (rank 3 is process {} on ", outcome.reports()[0]);
        assert_mentions(stderr, &["on rank 1", "in a team of the job's ranks 1-3", &stopped]);
    });
}

#[test]
fn a_timeout_names_the_late_rank_and_not_a_neighbour_in_the_tree() {
    let _deadline = Deadline::new("a timeout on several nodes");
    in_time(Duration::from_millis(700), |limit| {
        let (begin, end, missing) = (Barrier::new(8), Barrier::new(8), Mutex::new(Vec::new()));
        let job = |world: Team| {
            begin.wait();
            let error = (world.rank() != 5).then(|| world.barrier().unwrap_err());
            end.wait();
            match error {
                Some(Error::Timeout { missing: ranks, .. }) => missing.lock().unwrap().push(ranks),
                // A neighbour's time ran out first.
                Some(error @ Error::PeerLost { .. }) => assert_mentions(&error.to_string(), &["for rank 5,"]),
                other => assert!(other.is_none(), "{other:?}"),
            }
            Ok(())
        };
        let config = Config::new().timeout(limit);
        config.threads_on_nodes(&[0, 0, 1, 1, 2, 2, 3, 3], job).unwrap();
        let missing = missing.into_inner().unwrap();
        assert!(missing.len() > 1 && missing.iter().all(|ranks| ranks == &[5]), "{missing:?}");
    });
}

/// In both, ranks 0 and 2 name each other, but all goes on once rank 1 acts.
#[test]
fn a_wait_that_a_slow_rank_will_end_is_not_called_a_deadlock() {
    fn waits(world: Team, in_scope: bool) -> Result<()> {
        keep_stderr();
        world.barrier()?;
        let (mut first, mut second) = ([0_u8], [0_u8]);
        if world.rank() == 1 {
            await_report();
        }
        match (world.rank(), in_scope) {
            (0, true) => {
                world.scope(|scope| scope.barrier().and_then(|_| world.recv(&mut first, 2, 0).map(drop)))?
            }
            (2, true) => world.barrier().and_then(|()| world.send(&first, 0, 0))?,
            (_, true) => world.barrier()?,
            (0, false) => world.scope(|scope| {
                let mut requests = vec![scope.recv(&mut first, 2, 0)?, scope.recv(&mut second, 1, 0)?];
                scope.wait_any(&mut requests)?;
                world.send(&[0_u8], 2, 0)
            })?,
            (2, false) => world.recv(&mut first, 0, 0).and_then(|_| world.send(&first, 0, 0))?,
            (_, false) => world.send(&first, 0, 0)?,
        }
        world.finalize()
    }
    let job = Job::of(|_, scenario| {
        Config::new().threads_on_nodes(&[0, 1, 2], |world| waits(world, scenario == ["scope"])).map(drop)
    });
    for scenario in ["scope", "any"] {
        only_report(&job, 1, scenario, |_, stderr| assert!(!stderr.contains("deadlock"), "{stderr}"));
    }
}

/// A timeout says what a report does, and is easier to catch.
#[test]
fn every_kind_of_wait_gives_the_line_of_its_call() {
    type Wait = fn(Team) -> Result<(Result<()>, String)>;
    #[rustfmt::skip]
    let waits: [(&str, Wait); 14] = [
        ("recv", |team| Ok((team.recv(&mut [0_u8], None, None).map(drop), here!()))),
        ("send", |team| Ok((team.send(&vec![0_u8; 1 << 20], 1, 0), here!()))),
        ("send_recv", |team| Ok((team.send_recv(&[0_u8], 1, &mut [0], 1, 0).map(drop), here!()))),
        ("recv_bytes", |team| Ok((team.recv_bytes(1, 0).map(drop), here!()))),
        ("broadcast_bytes", |team| Ok((team.broadcast_bytes(&Bytes::zeroed(1)?, 0).map(drop), here!()))),
        ("broadcast", |team| Ok((team.broadcast(&mut [0_u8], 1), here!()))),
        ("all_gather", |team| Ok((team.all_gather(&[0_u8], &mut [0; 2]), here!()))),
        ("split", |team| Ok((team.split(0, 0).map(drop), here!()))),
        ("alloc", |team| Ok((team.alloc::<u8>(1).map(drop), here!()))),
        ("finalize", |team| Ok((team.finalize(), here!()))),
        ("end of scope", |team| Ok((team.scope(|s| s.recv::<u8>(&mut [], 1, 0).map(drop)), here!()))),
        ("barrier", |team| {
            let mut line = String::new();
            let result = team.scope(|scope| {
                let request = (scope.barrier()?, line = here!()).0;
                request.wait()
            });
            Ok((result, line))
        }),
        ("wait_until", |team| {
            let (flag, context) = (team.alloc_atomic::<u64>(1)?, team.context()?);
            Ok((context.wait_until(flag.at(0, 0), Cmp::Eq, 1).map(drop), here!()))
        }),
        ("with_lock", |team| {
            let lock = team.alloc_lock()?;
            team.barrier()?;
            Ok((team.with_lock(&lock, || Ok(())), here!()))
        }),
    ];
    let _deadline = Deadline::new("waits that time out");
    let check = |(name, wait): (&str, Wait), limit| {
        let (given_up, seen) = (Barrier::new(2), Mutex::new(None));
        let body = |team: Team| {
            if team.rank() == 0 {
                *seen.lock().unwrap() = Some(wait(team));
                return meet_outside(&given_up);
            }
            // Also if its own calls time out, or rank 0 would wait for ever.
            let has_stayed = std::cell::OnceCell::new();
            let stay = || has_stayed.get_or_init(|| meet_outside(&given_up)).clone();
            let stayed = match name {
                "wait_until" => team.alloc_atomic::<u64>(1).and_then(|_flag| stay()),
                "with_lock" => team
                    .alloc_lock()
                    .and_then(|lock| team.with_lock(&lock, || team.barrier().and_then(|()| stay()))),
                _ => stay(),
            };
            stayed.or_else(|_| stay())
        };
        _ = Config::new().timeout(limit).threads(2, body);
        let (result, line) = seen.into_inner().unwrap().unwrap().unwrap();
        assert_mentions(&assert_fails!(result, Timeout { .. }), &[&format!("{name} {line} on rank 0")]);
    };
    std::thread::scope(|threads| {
        waits.map(|wait| {
            drop(threads.spawn(move || in_time(Duration::from_millis(500), |limit| check(wait, limit))))
        })
    });
}
