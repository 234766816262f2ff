//! A team takes in new processes. The table of faults has the same on two nodes.

use std::time::Duration;
use std::{env, fs, thread};

use unicomm::{Config, Error, Result, Team, UniqueId};

use crate::again::{is_again, start};

fn config() -> Config {
    Config::new().rendezvous_host("127.0.0.1").timeout(Duration::from_secs(60))
}

/// Each member's `name`, by rank. It goes through symmetric memory.
fn names(team: &Team, name: usize) -> Result<Vec<usize>> {
    let (array, mut names) = (team.alloc::<usize>(team.size())?, vec![0; team.size()]);
    (0..team.size()).try_for_each(|rank| team.put(array.at(rank, team.rank()), &[name]))?;
    team.barrier()?;
    team.get(array.at(team.rank(), 0), &mut names)?;
    Ok(names)
}

#[test]
fn a_new_process_takes_the_place_of_a_killed_rank_0() -> Result<()> {
    if is_again() {
        let team = config().init_with_id(&env::var("ID").unwrap().parse()?, 0, 3)?;
        assert_eq!(names(&team, 9)?, [9, 1, 2]);
        return team.finalize();
    }
    config().keep_going(true).processes(3, |world| {
        let name = world.rank();
        if name == 0 {
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).unwrap();
        }
        assert!(matches!(world.barrier(), Err(Error::PeerLost { rank: 0, .. })));
        let refused = config().grow(&world, &[3], |_| unreachable!("the team has lost a member"));
        assert!(matches!(refused, Err(Error::PeerLost { rank: 0, .. })), "{refused:?}");

        let (survivors, mut newcomer) = (world.shrink()?, None);
        let team = config().grow(&survivors, &world.lost(), |id| {
            newcomer = Some(start(&[("ID", &id.to_string())]));
            Ok(())
        })?;
        drop((world, survivors));
        assert_eq!(names(&team, name)?, [9, 1, 2]);
        team.finalize()?;
        newcomer.into_iter().for_each(|newcomer| newcomer.finish().check(0, &[("1 passed", 1)]));
        Ok(())
    })
}

#[test]
fn every_member_gets_an_error_and_can_try_again() -> Result<()> {
    let outcomes = config().threads_on_nodes(&[0, 1], |team| {
        let grow = |places: &[usize]| config().grow(&team, places, |_| unreachable!("the places are bad"));
        for places in [&[3][..], &[1, 1], &[usize::MAX]] {
            assert!(matches!(grow(places), Err(Error::InvalidArgument { .. })), "{places:?}");
        }
        let differing = grow(&[team.rank()]).unwrap_err().to_string();
        assert!(differing.contains(["another member", "the same"][team.rank()]), "{differing}");

        let mut kept = None;
        let refuse = |id: &UniqueId| {
            kept = Some(id.clone());
            Err(Error::other("no spare"))
        };
        let unstarted = config().grow(&team, &[2], refuse).unwrap_err().to_string();
        assert!(
            unstarted.contains(["no spare", "could not start the newcomers"][team.rank()]),
            "{unstarted}"
        );
        // A newcomer that was started after all must not wait for the others.
        let late = kept.map(|id| config().init_with_id(&id, 2, 3));
        assert!(matches!(late, None | Some(Err(Error::Startup { .. }))), "{late:?}");

        let absent = config().startup_timeout(Duration::from_millis(300)).grow(&team, &[1], |_| Ok(()));
        assert!(matches!(&absent, Err(Error::Timeout { missing, .. }) if missing.contains(&1)), "{absent:?}");

        let mut newcomers = Vec::new();
        let grown = config().grow(&team, &[3, 1], |id| {
            newcomers.extend([1, 3].map(|place| join_on_a_thread(id, place, 4)));
            Ok(())
        })?;
        assert_eq!(names(&grown, team.rank())?, [0, 9, 1, 9]);
        grown.finalize()?;
        newcomers.into_iter().try_for_each(|thread| thread.join().unwrap())?;
        team.finalize()
    });
    outcomes.map(drop)
}

fn join_on_a_thread(id: &UniqueId, place: usize, size: usize) -> thread::JoinHandle<Result<()>> {
    let id = id.clone();
    thread::spawn(move || {
        let team = config().init_with_id(&id, place, size)?;
        names(&team, 9)?;
        if size == 2 { Ok(()) } else { team.finalize() }
    })
}

#[test]
fn replacing_a_rank_again_and_again_leaks_nothing() -> Result<()> {
    let held = || {
        let count = |directory| fs::read_dir(directory).unwrap().count();
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        [count("/proc/self/fd"), count("/proc/self/task"), maps.matches("/memfd:").count()]
    };
    // In a process of its own, so that other tests do not count.
    config().processes(1, |mut team| {
        // A rendezvous opens and closes some sockets on its own threads, so one reading can be too low.
        let mut first = [0; 3];
        for round in 0..20 {
            assert!(config().grow(&team, &[0], |_| Err(Error::other("no spare"))).is_err());
            let mut newcomer = None;
            team = config().grow(&team, &[0], |id| {
                newcomer = Some(join_on_a_thread(id, 0, 2));
                Ok(())
            })?;
            assert_eq!(names(&team, 1)?, [9, 1]);
            newcomer.unwrap().join().unwrap()?;
            team = team.shrink()?;
            if round < 5 {
                std::iter::zip(&mut first, held()).for_each(|(most, now)| *most = now.max(*most));
            }
        }
        // The threads of a rendezvous end a moment after it.
        let is_no_more = || std::iter::zip(held(), first).all(|(now, first)| now <= first);
        let is_flat = (0..2000).any(|_| is_no_more() || (thread::sleep(Duration::from_millis(10)), false).1);
        assert!(is_flat, "descriptors, threads and mappings: {first:?} at first, and {:?} now", held());
        team.finalize()
    })
}
