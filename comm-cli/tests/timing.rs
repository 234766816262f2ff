//! Checks that the timing engine does the work that it reports.

use std::time::{Duration, Instant};

use comm_cli::timing::{Buffers, Harness, Operation, Rounds, allowed_cores};
use unicomm::{Config, Error};

fn config() -> Config {
    Config::new().timeout(Duration::from_secs(60))
}

#[test]
fn a_round_makes_as_many_calls_as_its_time_is_divided_by() {
    use unicomm::Operation as Call;
    const BYTES: u64 = 1000;
    const ROUNDS: u64 = 3;
    let outcome = config().statistics(true).threads(2, |team| {
        let mut buffers = Buffers::new(BYTES as usize);
        for operation in Operation::ALL {
            // The call, how many of them both ranks together make in a round, and the bytes of each.
            let per_round = operation.per_round() as u64;
            let (call, calls, bytes) = match operation {
                Operation::Barrier => (Call::Barrier, 2, 0),
                Operation::Stream => (Call::Recv, per_round + 1, BYTES),
                Operation::PingPong => (Call::Recv, per_round, BYTES),
                Operation::AllReduce | Operation::AllReduceSymmetric => (Call::AllReduce, 2, BYTES),
                Operation::Broadcast => (Call::Broadcast, 2, BYTES),
                Operation::AllGather => (Call::AllGather, 2, BYTES),
                Operation::AllToAll => (Call::AllToAll, 2, 2 * BYTES),
                Operation::PutSignal => (Call::Put, per_round, BYTES),
                Operation::Put => (Call::Put, 2, BYTES),
                Operation::Get => (Call::Get, 2, BYTES),
                Operation::FetchAdd => (Call::Atomic, 2, 8),
            };
            let mut work = buffers.prepare(&team, operation.of(BYTES as usize))?;
            team.reset_statistics();
            work.run(ROUNDS)?;
            let total = team.total_statistics()?;
            let expected = (ROUNDS * calls, ROUNDS * calls * bytes);
            assert_eq!((total.calls(call), total.bytes(call)), expected, "{operation:?}");
        }
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn both_ranks_are_pinned_apart_and_get_the_slower_one_s_time() {
    const ROUND: Duration = Duration::from_millis(3);
    if allowed_cores().unwrap().len() < 2 {
        return eprintln!("skipped: the harness needs two cores");
    }
    let outcome = config().threads(2, |team| {
        let mut harness = Harness::start(&team)?;
        let mut work = Rounds::new(|| {
            let start = Instant::now();
            while team.rank() == 1 && start.elapsed() < ROUND {}
            Ok(())
        });
        // The engine drops a batch under which the placement changed.
        let batch = (0..50).find_map(|_| harness.batch(&mut work, 2).transpose());
        Ok((batch.expect("the placement holds for some batch")?, allowed_cores()?))
    });
    let [(batch, cores), (other_batch, other_cores)] = &outcome.unwrap()[..] else { panic!("two ranks") };
    assert!(batch == other_batch && batch.elapsed >= ROUND, "{batch:?} and {other_batch:?}");
    assert!(cores.len() == 1 && other_cores.len() == 1 && cores != other_cores);
}

#[test]
fn other_teams_and_sizes_are_refused() {
    let outcome = config().threads(3, |team| Harness::start(&team).map(drop));
    assert!(matches!(outcome, Err(Error::InvalidArgument { .. })), "{outcome:?}");
    for bytes in [6, 12] {
        let prepare = |team| Buffers::new(8).prepare(&team, Operation::PingPong.of(bytes)).map(drop);
        let outcome = config().threads(2, prepare);
        assert!(matches!(outcome, Err(Error::InvalidArgument { .. })), "{outcome:?}");
    }
}
