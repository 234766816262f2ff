//! Statistics count each call once, with its bytes, and nothing while they are off.

use std::time::{Duration, Instant};

use unicomm::{Cmp, Op, Operation, Result, Signal, Team};

use crate::support::run::{Deadline, Tuning, Way, run};
use crate::support::{assert_mentions, dawdle, neighbours};

/// Makes calls of every kind, and returns the calls and bytes that each operation should then have.
fn work(team: &Team) -> Result<Vec<(Operation, usize, usize)>> {
    let (me, size, (left, right)) = (team.rank(), team.size(), neighbours(team));
    let (mut one, mut all) = ([1_u64; 3], vec![1_u64; 3 * size]);
    let (mut array, flag, lock) = (team.alloc::<u64>(3)?, team.alloc_atomic::<u64>(1)?, team.alloc_lock()?);
    team.reset_statistics();

    team.send_recv(&one, right, &mut [0; 100], left, 0)?;
    team.scope(|scope| {
        scope.send(&[0_u8; 50_000], right, 0)?;
        team.recv_vec::<u8>(left, 0)
    })?;
    team.barrier()?;
    team.broadcast(&mut one, 0)?;
    team.reduce(&mut one, Op::Max, 0)?;
    team.all_reduce(&mut one, Op::Max)?;
    team.scope(|scope| scope.all_reduce(&mut one, Op::Max).map(drop))?;
    team.all_reduce_symmetric(&mut array, Op::Max)?;
    team.reduce_scatter(&all, &mut one, Op::Max)?;
    team.scan(&mut one, Op::Max)?;
    team.exclusive_scan(&mut one, Op::Max)?;
    team.gather(&one, &mut all, 0)?;
    team.scatter(&all, &mut one, 0)?;
    team.all_gather(&one, &mut all)?;
    team.all_gather_varying(&one, &mut all, &vec![3; size])?;
    team.all_to_all(&all.clone(), &mut all)?;
    team.alloc::<u64>(5)?;
    team.with_local(&mut array, |_| ())?;
    team.put_signal(array.at(right, 0), &one, flag.at(right, 0), Signal::Set(1))?;
    team.context()?.put(array.at(right, 0), &one[..1])?;
    team.wait_until(flag.at(me, 0), Cmp::Ge, 1)?;
    team.fetch_add(flag.at(me, 0), 1)?;
    team.with_lock(&lock, || team.get(array.at(right, 0), &mut one))?;
    // A split is made of collectives, which are not the caller's.
    team.duplicate()?;

    use Operation::*;
    Ok(vec![
        (Send, 2, 50_024),
        (Recv, 2, 50_024),
        (Barrier, 1, 0),
        (Broadcast, 1, 24),
        (Reduce, 1, 24),
        (AllReduce, 3, 72),
        (ReduceScatter, 1, 24 * size),
        (Scan, 2, 48),
        (Gather, 1, 24),
        (Scatter, 1, 24),
        (AllGather, 2, 48),
        (AllToAll, 1, 24 * size),
        (Alloc, 1, 40),
        (WithLocal, 1, 24),
        (Put, 2, 32),
        (Get, 1, 24),
        (Atomic, 1, 8),
        (WaitUntil, 1, 0),
        (WithLock, 1, 0),
    ])
}

fn assert_all_zero(team: &Team, operations: &[(Operation, usize, usize)]) {
    let statistics = team.statistics();
    for &(operation, ..) in operations {
        assert_eq!((statistics.calls(operation), statistics.bytes(operation)), (0, 0), "{operation:?}");
    }
    assert_eq!(statistics.waited(), Duration::ZERO);
}

#[test]
fn calls_and_bytes_are_counted_summed_printed_and_reset() {
    let _deadline = Deadline::new("statistics");
    for (way, ranks) in [(Way::Processes, 3), (Way::Threads, 1), (Way::Threads, 2)] {
        run(way, ranks, Tuning::PLAIN.config().statistics(true), &|team| {
            let expected = work(team)?;
            let (mine, total) = (team.statistics(), team.total_statistics()?);
            for &(operation, calls, bytes) in &expected {
                let (calls, bytes, size) = (calls as u64, bytes as u64, team.size() as u64);
                assert_eq!((mine.calls(operation), mine.bytes(operation)), (calls, bytes), "{operation:?}");
                assert_eq!((total.calls(operation), total.bytes(operation)), (size * calls, size * bytes));
            }
            assert_mentions(&mine.to_string(), &["all_reduce", "50024", "waited"]);
            team.reset_statistics();
            assert_all_zero(team, &expected);
            Ok(())
        });
    }
}

#[test]
fn waiting_is_timed() {
    let _deadline = Deadline::new("the timing of waits");
    run(Way::Threads, 2, Tuning::PLAIN.config().statistics(true), &|team| {
        let start = Instant::now();
        team.reset_statistics();
        // However the two are scheduled, rank 0 soon comes first to a round.
        let mut milliseconds = [0];
        while milliseconds[0] < 20 {
            if team.rank() == 1 {
                dawdle();
            }
            team.barrier()?;
            milliseconds = [team.statistics().waited().as_millis()];
            team.broadcast(&mut milliseconds, 0)?;
        }
        assert!(team.statistics().waited() <= start.elapsed());
        Ok(())
    });
}

#[test]
fn nothing_is_counted_while_they_are_off() {
    let _deadline = Deadline::new("statistics that are off");
    run(Way::Threads, 2, Tuning::PLAIN.config().statistics(false), &|team| {
        work(team).map(|operations| assert_all_zero(team, &operations))
    });
}
