//! What only a job on several nodes can get wrong. The ranks are threads, and the link is TCP.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use unicomm::{Cmp, Config, Error, Result, Signal};

use crate::lost_ranks::{lose, named_rank, scenarios};
use crate::support::data::{Random, assert_same, pattern};
use crate::support::run::{Deadline, Tuning, Way, run};

fn config() -> Config {
    Tuning::PLAIN.config()
}

/// As on one node. An error would fail the team before it had given out the messages.
#[test]
fn a_short_send_to_a_rank_that_has_ended_does_not_cost_its_last_messages() {
    let _deadline = Deadline::new("a send to a rank that has ended");
    let outcome = config().threads_on_nodes(&[0, 1], |team| {
        let aside = team.duplicate()?;
        if team.rank() == 0 {
            return (0..3_u8).try_for_each(|number| team.send(&[number], 1, 0));
        }
        assert!(matches!(aside.recv(&mut [0_u8], 0, 0), Err(Error::PeerLost { rank: 0, .. })));
        // Its connection closes a moment after it has said that it leaves.
        for _ in 0..50 {
            team.send(&[0_u8], 0, 0)?;
            std::thread::sleep(Duration::from_millis(2));
        }
        for number in 0..3 {
            assert_eq!(team.recv_vec::<u8>(0, 0)?.0, [number]);
        }
        assert!(matches!(team.recv_vec::<u8>(0, 0), Err(Error::PeerLost { rank: 0, .. })));
        Ok(())
    });
    outcome.unwrap();
}

/// The target makes no call of unicomm from before the first access until after the last.
#[test]
fn gets_and_atomics_complete_while_their_target_computes() {
    let (_deadline, is_computing, is_served) =
        (Deadline::new("a busy target"), AtomicBool::new(false), AtomicBool::new(false));
    run(Way::Nodes(&[0, 1]), 2, config(), &|team| {
        let (data, lock) = (pattern(&[], 100_000), team.alloc_lock()?);
        let (array, words) = (team.alloc::<u8>(data.len())?, team.alloc_atomic::<u64>(1)?);
        if team.rank() == 0 {
            is_computing.store(true, SeqCst);
            while !is_served.load(SeqCst) {
                std::hint::spin_loop();
            }
            return Ok(());
        }
        while !is_computing.load(SeqCst) {
            std::thread::yield_now();
        }
        let mut back = vec![0; data.len()];
        team.with_lock(&lock, || team.put_signal(array.at(0, 0), &data, words.at(0, 0), Signal::Add(5)))?;
        team.get(array.at(0, 0), &mut back)?;
        assert_same(&back, &data, "a get");
        assert_eq!(team.fetch_add(words.at(0, 0), 1)?, 5);
        is_served.store(true, SeqCst);
        Ok(())
    });
}

#[test]
fn every_wait_names_a_rank_that_is_lost_on_another_node() {
    for failure in ["panic", "return"] {
        for (wait, ranks, victim) in scenarios(failure) {
            let random = &mut Random::new(&[wait.len(), ranks]);
            let node_of =
                Vec::from_iter((0..ranks).map(|rank| if rank < 2 { rank } else { random.below(3) }));
            let _deadline = Deadline::new(format!("{failure} of rank {victim} on {node_of:?} during {wait}"));
            let named = Mutex::new(Vec::new());
            let body = |world| lose(world, victim, failure, wait, &|rank| named.lock().unwrap().push(rank));
            let ending = catch_unwind(AssertUnwindSafe(|| config().threads_on_nodes(&node_of, body)));
            assert_eq!(named.into_inner().unwrap(), vec![victim; ranks - 1]);
            assert_eq!(ending.is_err(), failure == "panic");
        }
    }
}

#[test]
fn a_chain_of_waits_names_the_rank_that_left_first() {
    let _deadline = Deadline::new("a chain of waits");
    run(Way::Nodes(&[0, 1, 2, 3]), 4, config(), &|world| {
        let team = world.duplicate()?;
        if let Some(before) = team.rank().checked_sub(1) {
            assert_eq!(named_rank(&team.recv(&mut [0_u8], before, 0).unwrap_err()), 0);
        }
        Ok(())
    });
}

#[test]
fn a_flag_is_waited_for_while_a_rank_on_another_node_can_still_set_it() -> Result<()> {
    let _deadline = Deadline::new("a slow writer");
    let job = config().threads_on_nodes(&[0, 0, 1], |team| {
        let flag = team.alloc_atomic::<u64>(1)?;
        match team.rank() {
            0 => team.wait_until(flag.at(0, 0), Cmp::Eq, 1).map(drop),
            1 => Ok(()),
            _ => {
                // Longer than any wait takes to be judged hopeless.
                std::thread::sleep(Duration::from_millis(1200));
                team.swap(flag.at(0, 0), 1).map(drop)
            }
        }
    });
    job.map(drop)
}

#[test]
fn a_receive_that_is_given_up_halfway_never_touches_its_buffer_again() -> Result<()> {
    let _deadline = Deadline::new("a transfer that is given up");
    let job = config().threads_on_nodes(&[0, 1], |world| {
        let (team, mut data) = (world.duplicate()?, vec![world.rank() as u8; 64 << 20]);
        if world.rank() == 1 {
            // The send may be over before the receive is given up.
            assert!(matches!(team.send(&data, 0, 0), Ok(()) | Err(Error::PeerLost { rank: 0, .. })));
            return world.finalize();
        }
        team.probe::<u8>(1, 0)?;
        let given_up = team.scope(|scope| {
            scope.recv(&mut data, 1, 0)?;
            std::thread::sleep(Duration::from_millis(10));
            team.send(&[0_u8], usize::MAX, 0)
        });
        assert_fails!(given_up, InvalidArgument { .. });
        data.fill(7);
        world.finalize()?;
        assert!(data == vec![7; data.len()], "the link wrote to a buffer that had been given back");
        Ok(())
    });
    job.map(drop)
}

/// It has a process of its own, whose mappings tell what is still held.
#[test]
fn an_array_is_freed_by_the_next_collective_once_all_nodes_have_dropped_it() -> Result<()> {
    const BYTES: usize = 32 << 20;
    let resident = || crate::support::proc_bytes("/proc/self/status", "RssShmem");
    let job = |team: unicomm::Team| {
        let (kept, before) = (team.alloc::<u8>(1 << 20)?, resident());
        // Rank 0 alone keeps this one, which must hold up no other.
        let kept = (team.rank() == 0).then_some(kept);
        for round in 1..=8 {
            let array = team.alloc::<u8>(BYTES)?;
            team.put(array.at(team.rank(), 0), &[round])?;
            let array = (team.rank() == 0).then_some(array);
            team.barrier()?;
            if let Some(array) = array {
                let mut seen = [0];
                team.get(array.at(1, 0), &mut seen)?;
                assert_eq!(seen, [round], "the contents stay until the last rank has let go");
            }
        }
        _ = (team.barrier()?, team.barrier()?);
        assert!(resident() < before + BYTES / 2, "{} bytes are resident, from {before}", resident());
        kept.iter().try_for_each(|kept| team.get(kept.at(1, 0), &mut [0]))?;
        team.finalize()
    };
    Config::new().processes(1, |_| config().threads_on_nodes(&[0, 1], job).map(drop))
}

#[test]
fn quiet_covers_an_array_after_another_team_has_ended() {
    let (_deadline, landed) = (Deadline::new("a quiet over two teams"), std::sync::Barrier::new(2));
    run(Way::Nodes(&[0, 1]), 2, config(), &|world| {
        let array = world.alloc::<u8>(4 << 20)?;
        for round in 1..=10 {
            let other = world.duplicate()?;
            world.put(other.alloc::<u8>(2)?.at(1, world.rank()), &[1])?;
            other.finalize()?;
            if world.rank() == 0 {
                world.put(array.at(1, 0), &vec![round; array.len()]).and_then(|()| world.quiet())?;
            }
            let mut last = [round];
            landed.wait();
            if world.rank() == 1 {
                world.get(array.at(1, array.len() - 1), &mut last)?;
            }
            assert_eq!(last, [round]);
        }
        Ok(())
    });
}

#[test]
fn a_refused_collective_reaches_the_others_while_its_rank_turns_elsewhere() {
    let _deadline = Deadline::new("a refusal");
    run(Way::Nodes(&[0, 0, 1]), 3, config(), &|world| {
        let team = world.duplicate()?;
        match team.rank() {
            0 => assert_fails!(team.broadcast(&mut [0_u8], 99), InvalidArgument { .. }),
            _ => assert_fails!(team.broadcast(&mut [0_u8], 0), Mismatch { .. }),
        };
        world.barrier()
    });
}

/// Ranks 0 and 3 are no neighbours in any collective, so the first finds the other's port closed.
#[test]
fn a_rank_that_ends_unheard_does_not_fail_those_that_still_talk() -> Result<()> {
    let _deadline = Deadline::new("a rank that ends early");
    let job = config().threads_on_nodes(&[0, 1, 2, 3], |team| match team.rank() {
        0 => {
            std::thread::sleep(Duration::from_millis(100));
            team.recv(&mut [0_u8], None, None).map(drop)
        }
        1 => {
            std::thread::sleep(Duration::from_millis(400));
            team.send(&[1_u8], 0, 0)
        }
        _ => Ok(()),
    });
    job.map(drop)
}

#[test]
fn a_rank_that_only_sends_gets_its_credit_back() {
    let _deadline = Deadline::new("a one-way stream");
    let received = std::sync::Barrier::new(2);
    run(Way::Nodes(&[0, 1]), 2, config(), &|team| {
        let mut data = vec![0_u8; 32 << 10];
        for _ in 0..300 {
            // The second message is received first, so the first must not wait for its receive.
            match team.rank() {
                0 => team.send(&data, 1, 1).and_then(|()| team.send(&[0_u8], 1, 2))?,
                _ => drop(team.recv(&mut data, 0, 2).and_then(|_| team.recv(&mut data, 0, 1))?),
            }
            received.wait();
        }
        Ok(())
    });
}

#[test]
fn a_short_send_that_is_given_up_leaves_the_team_usable() {
    let _deadline = Deadline::new("a cancelled send");
    run(Way::Nodes(&[0, 1, 2, 3]), 4, config(), &|team| {
        if team.rank() == 0 {
            // There is no connection to rank 3 yet, so the send is still pending.
            let given_up =
                team.scope(|scope| scope.send(&[1_u8], 3, 0).and(scope.send(&[1_u8], 9, 0)).map(drop));
            assert_fails!(given_up, InvalidArgument { .. });
        }
        team.barrier()
    });
}

#[test]
fn ranks_allocate_alike_whether_or_not_their_earlier_collectives_have_finished() {
    let _deadline = Deadline::new("an allocation behind a barrier");
    run(Way::Nodes(&[0, 1]), 2, config(), &|team| {
        drop((0..70).map(|_| team.alloc::<u8>(20 << 10)).collect::<Result<Vec<_>>>()?);
        team.scope(|scope| {
            let barrier = scope.barrier()?;
            if team.rank() == 0 {
                barrier.wait()?;
            }
            team.alloc::<u8>(1 << 20).map(drop)
        })
    });
}

#[test]
fn a_long_message_arrives_though_its_sender_ends_without_finalize() -> Result<()> {
    let _deadline = Deadline::new("a last message");
    let job = |team: unicomm::Team| {
        let mut data = vec![1_u8; 5 << 20];
        if team.rank() == 0 { team.send(&data, 1, 0) } else { team.recv(&mut data, 0, 0).map(drop) }
    };
    (0..20).try_for_each(|_| config().threads_on_nodes(&[0, 1], job).map(drop))
}
