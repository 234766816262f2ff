//! Time and memory follow the work.
//!
//! Nothing is timed. The counts are such that a cost which grew with their square would pass the deadline many times over.

use std::sync::Barrier;

use unicomm::{Error, Op, Result, Team};

use crate::support::job::{Job, report};
use crate::support::run::{Deadline, Tuning, Way, run};
use crate::support::{dawdle, meet_outside, proc_bytes};

const MANY: usize = if cfg!(unicomm_sanitize) { 2000 } else { 150_000 };

fn on_one_node_and_two(what: &str, body: fn(&Team) -> Result<()>) {
    for way in [Way::Threads, Way::Nodes(&[0, 1])] {
        let _deadline = Deadline::new(format!("{what} on {way:?}"));
        run(way, 2, Tuning::Default.config(), &body);
    }
}

/// Starts all sends before the first receive, so that they queue up.
fn exchange(team: &Team, count: usize) -> Result<()> {
    let (peer, mut slots) = (1 - team.rank(), vec![0_u64; count]);
    team.scope(|scope| {
        (0..count).try_for_each(|_| scope.send(&[1_u64], peer, 0).map(drop))?;
        slots.chunks_mut(1).try_for_each(|slot| scope.recv(slot, peer, 0).map(drop))
    })?;
    assert!(slots == vec![1; count]);
    Ok(())
}

#[test]
fn a_backlog_drains_and_leaves_later_scopes_as_quick() {
    on_one_node_and_two("a backlog", |team| {
        exchange(team, MANY)?;
        let to_itself = |_| {
            team.scope(|scope| {
                scope.recv(&mut [0_u8; 0], team.rank(), 0).and(team.send::<u8>(&[], team.rank(), 0))
            })
        };
        (0..MANY / 2).try_for_each(to_itself)
    });
}

#[test]
fn many_receives_can_be_given_up() {
    on_one_node_and_two("cancelling", |team| {
        let mut slots = vec![0_u64; MANY];
        let outcome: Result<()> = team.scope(|scope| {
            for (slot, tag) in slots.chunks_mut(1).zip(0..) {
                scope.recv(slot, 1 - team.rank(), tag)?;
            }
            Err(Error::other("given up"))
        });
        assert!(outcome.unwrap_err().to_string().contains("given up"));
        team.barrier().and_then(|()| exchange(team, 1))
    });
}

#[test]
fn wait_any_drains_many_requests() {
    // So many at the end are complete only after all others have been taken.
    const SLOW: usize = 70;
    on_one_node_and_two("wait_any", |team| {
        if team.rank() == 1 {
            (0..(MANY - SLOW) as u64).try_for_each(|number| team.send(&[number], 0, 0))?;
            team.recv::<u8>(&mut [], 0, 0)?;
            return ((MANY - SLOW) as u64..MANY as u64).try_for_each(|number| team.send(&[number], 0, 0));
        }
        let mut slots = vec![0_u64; MANY];
        team.scope(|scope| {
            let mut requests =
                slots.chunks_mut(1).map(|slot| scope.recv(slot, 1, 0)).collect::<Result<Vec<_>>>()?;
            (SLOW..MANY).try_for_each(|_| scope.wait_any(&mut requests).map(drop))?;
            team.send::<u8>(&[], 1, 0)?;
            (0..SLOW).try_for_each(|_| scope.wait_any(&mut requests).map(drop))
        })?;
        assert!(slots.into_iter().eq(0..MANY as u64));
        Ok(())
    });
}

#[test]
fn private_memory_stays_bounded() {
    let job = Job::of(|world, words| {
        let (data, mut into, used) =
            ([0_u8; 20_000], [0_u8; 20_000], || proc_bytes("/proc/self/status", "RssAnon"));
        let (me, before) = (world.rank(), used());
        world.scope(|scope| {
            match (words[0], me) {
                ("finished-calls", 0) => {
                    for _ in 0..MANY / 3 {
                        scope.send(&data, 1, 0)?;
                        world.recv(&mut [0_u8], 1, 0)?;
                    }
                }
                ("finished-calls", _) => {
                    (0..MANY / 3)
                        .try_for_each(|_| world.recv(&mut into, 0, 0).and(world.send(&[0_u8], 0, 0)))?;
                }
                (_, 1) => (0..2 * MANY).try_for_each(|_| scope.send(&data[..50], 0, 0).map(drop))?,
                _ => {}
            }
            // Whoever waits here takes in all that the other offers.
            (0..5).try_for_each(|_| world.barrier().inspect(|()| dawdle()))?;
            if me == 0 {
                report(used().saturating_sub(before));
            }
            let unread = if (words[0], me) == ("offers", 0) { 2 * MANY } else { 0 };
            (0..unread).try_for_each(|_| world.recv(&mut into, 1, 0).map(drop))
        })?;
        world.finalize()
    });
    // Two ranks allow each other 4 MiB of messages, and as much again of offers.
    for (scenario, most) in [("finished-calls", 2 << 20), ("offers", 20 << 20)] {
        let outcome = job.run(2, scenario, &[]);
        assert_eq!(outcome.status, Some(0), "{outcome:#?}");
        let growth: usize = outcome.reports()[0].parse().unwrap();
        assert!(growth < most || cfg!(unicomm_sanitize), "{scenario}: rank 0 grew by {growth} bytes");
    }
}

#[test]
fn page_tables_do_not_grow_with_the_pairs_of_ranks() {
    let job = Job::of(|world, _| {
        let used = || proc_bytes("/proc/self/status", "VmPTE");
        let (before, team) = (used(), world.duplicate()?);
        team.all_reduce(&mut vec![1_u64; 16 << 10], Op::Max)?;
        report(used().saturating_sub(before));
        team.finalize().and(world.finalize())
    });
    let outcome = job.run(160, "", &[]);
    assert_eq!((outcome.status, outcome.reports().len()), (Some(0), 160), "{outcome:#?}");
    let total: usize = outcome.reports().iter().map(|bytes| bytes.parse::<usize>().unwrap()).sum();
    assert!(total < 160 * 160 * 1024, "a team of 160 ranks took {total} bytes of page tables");
}

#[test]
fn any_source_hears_both_the_node_and_the_network() {
    const FLOOD: usize = 20_000;
    for flooder in [1, 2] {
        let (_deadline, sent) = (Deadline::new(format!("a flood from rank {flooder}")), Barrier::new(3));
        run(Way::Nodes(&[0, 0, 1]), 3, Tuning::Default.config(), &|team| {
            // The first message makes the connection.
            team.all_to_all(&[0_u8; 3], &mut [0; 3])?;
            if team.rank() == 0 {
                let source = || team.recv(&mut [0_u8], None, 0).map(|status| status.source);
                meet_outside(&sent)?;
                let sources = (0..=FLOOD).map(|_| source()).collect::<Result<Vec<_>>>()?;
                let place = sources.iter().position(|&source| source != flooder).unwrap();
                assert!(place < FLOOD / 2, "{place} messages of the flood came first");
                return Ok(());
            }
            let count = if team.rank() == flooder { FLOOD } else { 0 };
            team.send(&[0_u8], 0, 0)?;
            meet_outside(&sent)?;
            (1..count).try_for_each(|_| team.send(&[0_u8], 0, 0))
        });
    }
}

#[test]
fn one_collective_frees_every_dropped_array() {
    let _deadline = Deadline::new("freeing arrays");
    run(Way::Nodes(&[0, 1, 1]), 3, Tuning::Default.config(), &|team| {
        let open = || comm_core::internal::testing::counts(team).windows;
        let (before, arrays) =
            (open(), (0..300).map(|_| team.alloc::<u8>(20_000)).collect::<Result<Vec<_>>>()?);
        assert_eq!(open(), before + 300);
        drop(arrays);
        // After the first, all have dropped them.
        team.barrier().and(team.barrier())?;
        assert_eq!(open(), before);
        Ok(())
    });
}

#[test]
fn a_refused_collective_frees_no_array_that_a_rank_still_holds() {
    let _deadline = Deadline::new("a refused collective");
    const LAYOUT: [usize; 19] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1];
    run(Way::Nodes(&LAYOUT), LAYOUT.len(), Tuning::Default.config(), &|team| {
        let array = team.alloc::<u8>(20_000)?;
        // These leave ones in every slot of the tree.
        (0..8).try_for_each(|_| team.all_reduce(&mut [u64::MAX], Op::Max))?;
        let (array, before) =
            (Some(array).filter(|_| team.rank() > 0), comm_core::internal::testing::counts(team).windows);
        assert_fails!(team.broadcast(&mut [0_u8], 99), InvalidArgument { .. });
        team.barrier()?;
        assert_eq!(comm_core::internal::testing::counts(team).windows, before);
        array.map_or(Ok(()), |array| team.get(array.at(0, 0), &mut [0]))?;
        team.barrier()
    });
}
