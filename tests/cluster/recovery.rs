//! Survivors that carry on: `shrink`, `agree`, `revoke`, and receives from any source after a loss.

use std::sync::Barrier;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use comm_core::internal::testing;
use unicomm::{Cmp, Config, Error, Op, Result, Team};

use crate::support::data::Random;
use crate::support::job::{Job, report};
use crate::support::run::Deadline;
use crate::support::{assert_mentions, dawdle, meet_outside, neighbours};

const LAYOUTS: [&[usize]; 4] = [&[0; 6], &[0, 0, 1, 1, 2, 2], &[0, 1, 2, 3, 4, 5], &[0, 1, 0, 1, 1, 2]];

fn on_each_layout(body: impl Fn(Team) -> Result<()> + Sync) {
    for layout in LAYOUTS {
        let _deadline = Deadline::new(format!("a recovery on {layout:?}"));
        Config::new().timeout(Duration::from_secs(60)).threads_on_nodes(layout, &body).unwrap();
    }
}

fn die() -> ! {
    // SAFETY: raising a signal touches no memory.
    unsafe { libc::raise(libc::SIGKILL) };
    unreachable!()
}

fn die_after(delay: Duration) {
    std::thread::spawn(move || {
        std::thread::sleep(delay);
        die()
    });
}

/// Uses every family of calls, and returns the `name` of each member.
fn exercise(team: &Team, name: usize) -> Result<Vec<usize>> {
    let ((before, after), mut names) = (neighbours(team), vec![0; team.size()]);
    team.all_gather(&[name], &mut names)?;
    let (array, mut got) = (team.alloc::<usize>(1)?, [0]);
    team.put(array.at(after, 0), &[name])?;
    team.barrier()?;
    team.get(array.at(team.rank(), 0), &mut got)?;
    assert_eq!(got, [names[before]]);
    team.send_recv(&[name], before, &mut got, after, 0)?;
    assert_eq!(got, [names[after]]);
    team.duplicate()?.finalize().map(|()| names)
}

#[test]
fn survivors_keep_their_order_and_lose_more_later() {
    on_each_layout(|mut team| {
        let (name, mut left) = (team.rank(), Vec::from_iter(0..6));
        for leaving in [&[0, 1][..], &[], &[4], &[2, 5]] {
            if leaving.contains(&name) {
                return Ok(());
            }
            let lost = Vec::from_iter((0..left.len()).filter(|&rank| leaving.contains(&left[rank])));
            left.retain(|name| !leaving.contains(name));
            assert_eq!(team.barrier().is_ok(), lost.is_empty());
            assert_eq!((team.agree(true)?, team.agree(name != 3)?), (true, false));
            let shrunk = team.shrink()?;
            assert_eq!((exercise(&shrunk, name)?, team.lost()), (left.clone(), lost));
            team = shrunk;
        }
        team.finalize()
    });
}

/// Most of those that end have never talked to the survivor, and their ports refuse it as a firewall would.
#[test]
fn one_rank_goes_on_alone_once_whole_nodes_are_known_to_have_ended() {
    for layout in [&[0, 0, 0, 0, 1][..], &[0, 0, 1, 1, 2, 2, 3]] {
        let _deadline = Deadline::new(format!("the end of whole nodes on {layout:?}"));
        let job = Config::new().keep_going(true).threads_on_nodes(layout, |team| {
            if team.rank() == layout.len() - 1 {
                assert_fails!(team.barrier(), PeerLost { .. });
                assert_eq!(team.shrink()?.size(), 1);
            }
            Ok(())
        });
        job.unwrap();
    }
}

#[test]
fn agreements_leave_a_healthy_team_as_it_was() {
    on_each_layout(|team| {
        let message = team.start_recv::<usize>(neighbours(&team).0, 7)?;
        for round in 0..40 {
            assert_eq!(team.agree(round % 8 != team.rank())?, round % 8 >= team.size());
        }
        let copy = team.shrink()?;
        assert_eq!(exercise(&copy, team.rank())?, [0, 1, 2, 3, 4, 5]);
        copy.finalize()?;
        team.send(&[team.rank()], neighbours(&team).1, 7)?;
        assert_eq!((message.wait()?.0, team.lost()), (vec![neighbours(&team).0], vec![]));
        team.finalize()
    });
}

#[test]
fn a_team_is_shrunk_after_a_mismatch_and_agree_is_not_shrink() {
    on_each_layout(|team| {
        assert_fails!(team.all_reduce(&mut [0], [Op::Min, Op::Max][team.rank() % 2]), Mismatch { .. });
        assert_fails!(
            if team.rank() == 4 { team.agree(true).map(drop) } else { team.shrink().map(drop) },
            Mismatch { .. }
        );
        let team = { team }.shrink()?;
        assert_eq!(exercise(&team, team.rank())?.len(), 6);
        team.finalize()
    });
}

#[test]
fn revoking_ends_waits_for_ranks_that_are_well() {
    // A revocation would fail the ranks that are still in a collective.
    let have_allocated = Barrier::new(6);
    on_each_layout(|team| {
        let (me, flag) = (team.rank(), team.alloc_atomic::<u64>(1)?);
        have_allocated.wait();
        let outcome = match me {
            0 => team.recv(&mut [0_u8], 1, 0).map(drop),
            1 => team.recv(&mut [0_u8], 0, 0).map(drop),
            2 => team.wait_until(flag.at(me, 0), Cmp::Eq, 1).map(drop),
            3 => team.probe::<u8>(None, None).map(drop),
            4 => std::iter::repeat_with(|| team.try_probe::<u8>(0, 0)).try_for_each(|probe| probe.map(drop)),
            _ => {
                (0..5).for_each(|_| dawdle());
                team.revoke();
                team.send(&[0_u8], 0, 0)
            }
        };
        assert_mentions(&assert_fails!(outcome, Revoked { .. }), &["rank 5"]);
        let shrunk = team.shrink()?;
        assert_eq!((exercise(&shrunk, me)?.len(), team.lost()), (6, vec![]));
        shrunk.finalize()
    });
}

/// The chain of waits is broken by ranks that are busy elsewhere, or have dropped the team.
#[test]
fn a_revocation_goes_round_members_that_do_not_wait() {
    let _deadline = Deadline::new("a revocation on eight nodes");
    let (have_dropped, has_heard) = (Barrier::new(8), Barrier::new(8));
    let job = Config::new().threads_on_nodes(&[0, 1, 2, 3, 4, 5, 6, 7], |world| {
        let (me, team) = (world.rank(), world.duplicate()?);
        let team = Some(team).filter(|_| ![1, 2, 4].contains(&me));
        have_dropped.wait();
        match (me, &team) {
            (0, Some(team)) => team.revoke(),
            (7, Some(team)) => _ = assert_fails!(team.recv(&mut [0_u8], 6, 0), Revoked { .. }),
            _ => {}
        }
        meet_outside(&has_heard)
    });
    job.unwrap();
}

#[test]
fn killed_ranks_are_left_out_and_their_memory_is_given_back() {
    let job = Job::of(|mut team, words| {
        let (name, dead) = (team.rank(), Vec::from_iter(words.iter().map(|word| word.parse().unwrap())));
        let resident = || {
            let files = std::fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
            let is_ours = |path: &_| {
                std::fs::read_link(path).is_ok_and(|it| it.to_string_lossy().contains("memfd:unicomm"))
            };
            files
                .filter(is_ours)
                .map(|path| std::os::unix::fs::MetadataExt::blocks(&path.metadata().unwrap()) * 512)
                .sum::<u64>()
        };
        let (mut array, early) = (team.alloc::<u8>(8 << 20)?, team.alloc::<u8>(8 << 20)?);
        team.with_local(&mut array, |mine| mine.fill(1))?;
        assert!(resident() > 80 << 20);
        if dead.contains(&name) {
            die();
        }
        drop(early);
        assert_fails!(team.barrier(), PeerLost { .. });
        assert!(team.lost().iter().all(|rank| dead.contains(rank)) && !team.lost().is_empty());
        team = team.shrink()?;
        drop(array);
        team.barrier()?;
        assert!(resident() < 16 << 20, "{} bytes are still in use", resident());
        report(format_args!("{:?}", exercise(&team, name)?));
        team.finalize()
    });
    for (dead, left) in [("0", "[1, 2, 3, 4]"), ("1 2 4", "[0, 3]")] {
        let outcome = job.run(5, dead, &[("UNICOMM_KEEP_GOING", "on"), ("UNICOMM_RING_SIZE", "64k")]);
        let survivors = 5 - dead.split(' ').count();
        assert_eq!((outcome.status, outcome.reports()), (Some(0), vec![left; survivors]), "{outcome:#?}");
    }
}

#[test]
fn ranks_that_die_inside_agreements_leave_the_rest_of_one_mind() {
    let job = Job::of(|mut team, words| {
        let (name, mut history) = (team.rank(), Vec::new());
        team.barrier()?;
        if name % 3 != 2 {
            let delay = Random::new(&[name, words[0].parse().unwrap()]).below(60_000) as u64;
            die_after(Duration::from_micros(delay));
        }
        while team.size() > 3 {
            history.push((team.agree(history.len() % 11 != name)?, team.size()));
            team = team.shrink()?;
        }
        report(format_args!("{:?} {history:?}", exercise(&team, name)?));
        team.finalize()
    });
    for seed in 0..3 {
        let outcome = job.run(9, &seed.to_string(), &[("UNICOMM_KEEP_GOING", "on")]);
        let reports = outcome.reports();
        assert!(
            reports.len() == 3 && reports.iter().all(|it| *it == reports[0] && it.starts_with("[2, 5, 8]")),
            "{outcome:#?}"
        );
    }
}

/// Workers 1 and 2 die at any moment, which is often inside the manager's inbox or halfway through a message.
#[test]
fn a_manager_goes_on_receiving_from_the_workers_that_are_left() {
    let job = Job::of(|team, words| {
        let (me, mut data) = (team.rank(), vec![team.rank() as u8; words[0].parse().unwrap()]);
        team.barrier()?;
        if me == 1 || me == 2 {
            die_after(Duration::from_millis(20 * me as u64));
        }
        while me > 0 && team.try_probe::<u8>(0, 0)?.is_none() {
            team.send(&data, 0, 0)?;
        }
        if me > 0 {
            return team.send::<u8>(&[], 0, 1);
        }
        let mut lost = Vec::new();
        while lost != [1, 2] {
            *data.last_mut().unwrap() = 0;
            let outcome = match words[1] {
                "scope" => team.scope(|scope| scope.recv(&mut data, None, 0).map(drop)),
                _ => team.recv(&mut data, None, 0).map(drop),
            };
            match outcome {
                Ok(()) => assert!(data[0] > 0 && data.ends_with(&data[..1])),
                Err(Error::PeerLost { rank: 1 | 2, .. }) => lost = team.acknowledge_lost()?,
                Err(error) => return Err(error),
            }
            // Rank 3 keeps it busy, so it has to look.
            lost = if team.lost() == [1, 2] { team.acknowledge_lost()? } else { lost };
        }
        team.send::<u8>(&[], 3, 0)?;
        while !matches!(team.recv(&mut data, None, None), Ok(status) if status.tag == 1) {
            team.send::<u8>(&[], 0, 9).and_then(|()| team.recv::<u8>(&mut [], 0, 9))?;
        }
        report("done");
        Ok(())
    });
    for len in ["8 recv", "16000 recv", "30000000 recv", "30000000 scope"] {
        let outcome = job.run(4, len, &[("UNICOMM_KEEP_GOING", "on"), ("UNICOMM_SINGLE_COPY", "off")]);
        assert_eq!((outcome.status, outcome.reports()), (Some(0), vec!["done"]), "{len}: {outcome:#?}");
    }
}

#[test]
fn a_rank_that_dies_while_it_writes_to_an_inbox_holds_up_no_other() {
    let job = Job::of(|team, _| {
        let flag = team.alloc_atomic::<u64>(1)?;
        match team.rank() {
            // SAFETY: a new page that cannot be read, so the process ends in the middle of the copy.
            1 => unsafe {
                let page =
                    libc::mmap(std::ptr::null_mut(), 4096, 0, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0);
                libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
                team.send(std::slice::from_raw_parts(page.cast::<u8>(), 1000), 0, 0)?;
            },
            2 => {
                assert_fails!(team.probe::<u8>(None, None), PeerLost { rank: 1, .. });
                (0..200).try_for_each(|number| team.send(&[number as u64; 1000], 0, 0))?;
            }
            _ => {
                assert_fails!(team.recv(&mut [0_u8], None, 5), PeerLost { rank: 1, .. });
                assert_fails!(team.try_probe::<u8>(None, 5), PeerLost { rank: 1, .. });
                assert_eq!(team.acknowledge_lost()?, [1]);
                for number in 0..200_u64 {
                    assert_eq!(team.recv_vec::<u64>(None, None)?.0, [number; 1000]);
                }
                // Only receives go on without it.
                assert_fails!(team.wait_until(flag.at(0, 0), Cmp::Eq, 1), PeerLost { rank: 1, .. });
            }
        }
        report({ team }.shrink()?.size());
        Ok(())
    });
    let outcome = job.run(3, "", &[("UNICOMM_KEEP_GOING", "on"), ("UNICOMM_RING_SIZE", "64k")]);
    assert_eq!((outcome.status, outcome.reports()), (Some(0), vec!["2"; 2]), "{outcome:#?}");
}

#[test]
fn a_worker_that_waits_for_its_manager_is_brought_to_shrink() {
    let shrunk = AtomicUsize::new(0);
    on_each_layout(|world| {
        let team = world.duplicate()?;
        match team.rank() {
            0 => _ = assert_fails!(team.recv(&mut [0_u8], None, None), PeerLost { rank: 5, .. }),
            // It fails for a reason of its own, and stays.
            5 => {
                _ = assert_fails!(
                    team.scope(|scope| scope.barrier().and(Err::<(), _>(Error::other("no")))),
                    Other { .. }
                )
            }
            _ => _ = assert_fails!(team.recv(&mut [0_u8], 0, 0), PeerLost { rank: 5, .. }),
        }
        let team = Some(team).filter(|team| team.rank() != 5).map(|team| team.shrink()).transpose()?;
        shrunk.fetch_add(team.map_or(0, |team| team.size()), SeqCst);
        world.finalize()
    });
    assert_eq!(shrunk.into_inner(), 5 * 5 * LAYOUTS.len());
}

/// Waits for flags, a report, a lost node and a shrink each reach every node, without a connection to each.
#[test]
fn watching_and_recovering_take_few_connections() {
    const NODES: usize = 48;
    let _deadline = Deadline::new("a loss among many nodes");
    let (layout, is_reported) = (Vec::from_iter(0..NODES), Barrier::new(NODES));
    let job = Config::new().warn_after(Duration::from_millis(300)).threads_on_nodes(&layout, |mut team| {
        let (me, flag) = (team.rank(), team.alloc_atomic::<u64>(1)?);
        is_reported.wait();
        if me == 17 {
            std::thread::sleep(Duration::from_millis(600));
            return Err(Error::other("the end of rank 17"));
        }
        assert_fails!(team.wait_until(flag.at(me, 0), Cmp::Eq, 1), PeerLost { rank: 17, .. });
        team = team.shrink()?;
        // On a busy machine a direct answer can overtake another, and a rank that reports then asks all nodes directly.
        let mut have_many = [usize::from(testing::counts(&team).contacts > NODES / 2)];
        team.all_reduce(&mut have_many, Op::Sum)?;
        assert!(team.size() == NODES - 1 && have_many[0] <= 4, "{have_many:?} ranks have many contacts");
        team.finalize()
    });
    assert_mentions(&assert_fails!(job, Other { .. }), &["the end of rank 17"]);
}
