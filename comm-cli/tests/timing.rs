//! Checks that the timing engine does the work that it reports.

use std::time::{Duration, Instant};

use comm_cli::timing::{
    Boundary, Buffers, Call, Harness, Library, Operation, Placement, Rounds, allowed_cores,
};
use unicomm::{Config, Error, Result, Team};

fn config() -> Config {
    Config::new().timeout(Duration::from_secs(60))
}

#[test]
fn a_round_makes_as_many_calls_as_its_time_is_divided_by() {
    use unicomm::Operation as Kind;
    const BYTES: u64 = 1000;
    const ROUNDS: u64 = 3;
    let outcome = config().statistics(true).threads(2, |team| {
        let mut buffers = Buffers::holding(64 * BYTES as usize);
        for operation in Operation::ALL {
            // The call, how many of them both ranks together make in a round, and the bytes of each.
            let per_round = operation.per_round() as u64;
            let (call, calls, bytes) = match operation {
                Operation::Barrier => (Kind::Barrier, 2, 0),
                Operation::Stream => (Kind::Recv, per_round + 1, BYTES),
                Operation::PingPong => (Kind::Recv, per_round, BYTES),
                Operation::AllReduce | Operation::AllReduceSymmetric => (Kind::AllReduce, 2, BYTES),
                Operation::Broadcast => (Kind::Broadcast, 2, BYTES),
                Operation::AllGather => (Kind::AllGather, 2, BYTES),
                Operation::AllToAll => (Kind::AllToAll, 2, 2 * BYTES),
                Operation::PutSignal => (Kind::Put, per_round, BYTES),
                Operation::Put | Operation::PutQuiet => (Kind::Put, 2, BYTES),
                Operation::Get | Operation::RingGet => (Kind::Get, 2, BYTES),
                Operation::FetchAdd | Operation::RingFetchAdd => (Kind::Atomic, 2, 8),
                Operation::Halo => (Kind::Recv, 4, BYTES),
                Operation::Burst => (Kind::Recv, 2 * per_round, BYTES),
                Operation::AllReduceOverlapped => (Kind::AllReduce, 2 * per_round, BYTES),
                Operation::Reduce => (Kind::Reduce, 2, BYTES),
                Operation::ReduceScatter => (Kind::ReduceScatter, 2, 2 * BYTES),
                Operation::Scan => (Kind::Scan, 2, BYTES),
                Operation::Gather => (Kind::Gather, 2, BYTES),
                Operation::Scatter => (Kind::Scatter, 2, BYTES),
                Operation::AllGatherVarying => (Kind::AllGather, 2, BYTES * 3 / 4),
                Operation::AllToAllVarying => (Kind::AllToAll, 2, BYTES * 3 / 2),
                Operation::PutBurst => (Kind::Put, 2 * per_round, 8),
                Operation::GetBurst => (Kind::Get, 2 * per_round, 8),
                Operation::AddBurst => (Kind::Atomic, 2 * per_round, 8),
                // Its calls count in the new team.
                Operation::Duplicate => continue,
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
fn a_rank_that_spins_in_the_harness_learns_that_its_peer_is_gone() {
    if allowed_cores().unwrap().len() < 2 {
        return eprintln!("skipped: the harness needs two cores");
    }
    let outcome = config().threads(2, |team| {
        let mut harness = Harness::start(&team)?;
        Ok((team.rank() == 0).then(|| harness.placement()))
    });
    assert!(
        matches!(outcome.as_deref(), Ok([Some(Err(Error::PeerLost { rank: 1, .. })), None])),
        "{outcome:?}"
    );
}

#[test]
fn near_and_far_are_told_apart_only_where_a_run_has_seen_both() {
    let one_place_and_a_stall = [[120.0, 140.0, 160.0, 190.0].repeat(5), vec![9000.0]].concat();
    for crossings in [vec![], vec![60.0], vec![60.0, 900.0], one_place_and_a_stall] {
        assert_eq!(Boundary::among(crossings), None);
    }
    let boundary = Boundary::among([20.0, 22.0, 25.0, 90.0].repeat(5)).unwrap();
    assert_eq!([30.0, 70.0].map(|crossing| boundary.placement(crossing)), Placement::ALL);
}

#[test]
fn other_teams_and_sizes_are_refused() {
    let outcome = config().threads(3, |team| Harness::start(&team).map(drop));
    assert!(matches!(outcome, Err(Error::InvalidArgument { .. })), "{outcome:?}");
    for (ranks, bytes) in [(3, 8), (2, 17)] {
        let prepare = |team| Buffers::new(8).prepare(&team, Operation::PingPong.of(bytes)).map(drop);
        let outcome = config().threads(ranks, prepare);
        assert!(matches!(outcome, Err(Error::InvalidArgument { .. })), "{outcome:?}");
    }
}

#[test]
fn every_operation_passes_its_check_at_odd_sizes() {
    for ranks in 1..=3 {
        let outcome = config().threads(ranks, |team| {
            let mut buffers = Buffers::holding(4 * 70_001).offset(4);
            for operation in Operation::ALL.into_iter().filter(|it| ranks == 2 || !it.is_pairwise()) {
                for bytes in [1, 67, if operation == Operation::Burst { 2001 } else { 70_001 }] {
                    let case = operation.of(bytes);
                    buffers.prepare(&team, case)?.run(2)?;
                    assert_eq!(buffers.check(&team, case)?, None, "{case} on {ranks} ranks");
                }
            }
            Ok(())
        });
        outcome.unwrap();
    }
}

/// A library whose rank 1 finds the last byte of each result as it was before the call.
struct Forgetful<'a>(&'a Team);

impl Forgetful<'_> {
    fn forget<T: Copy>(&self, data: &mut [T], call: impl FnOnce(&mut [T]) -> Result<()>) -> Result<()> {
        let (last, before) = (data.len() - 1, data[data.len() - 1]);
        call(data)?;
        if self.0.rank() == 1 {
            data[last] = before;
        }
        Ok(())
    }
}

impl Library for Forgetful<'_> {
    fn place(&self) -> (usize, usize) {
        self.0.place()
    }
    fn send(&self, data: &[u8], to: usize) -> Result<()> {
        Library::send(self.0, data, to)
    }
    fn recv(&self, into: &mut [u8], from: usize) -> Result<()> {
        self.forget(into, |into| Library::recv(self.0, into, from))
    }
    fn call(&self, call: Call<'_>) -> Result<()> {
        macro_rules! forgetting {
            ($($output:ident in $variant:ident $fields:tt,)*) => {
                match call {
                    $(Call::$variant $fields => self.forget($output, |$output| self.0.call(Call::$variant $fields)),)*
                    Call::Barrier | Call::Duplicate => self.0.call(call),
                }
            };
        }
        forgetting! {
            incoming in Exchange { outgoing, incoming, partners },
            data in AllReduce(data),
            data in AllReduceParts(data, count),
            data in Reduce { data, root },
            mine in ReduceScatter { all, mine },
            data in Scan(data),
            data in Broadcast { data, root },
            all in Gather { mine, all, root },
            mine in Scatter { all, mine, root },
            all in AllGather { mine, all },
            all in AllGatherVarying { mine, all, blocks },
            incoming in AllToAll { outgoing, incoming, each },
            incoming in AllToAllVarying { outgoing, incoming, blocks },
        }
    }
}

#[test]
fn a_check_finds_one_wrong_element_on_the_rank_that_has_it() {
    use Operation::*;
    let outcome = config().threads(2, |team| {
        for (operation, place) in [
            (Stream, "byte 99 from rank 0"),
            (PingPong, "byte 99 from rank 0"),
            (Broadcast, "byte 99 from rank 0"),
            (AllGather, "byte 99 from rank 1"),
            (AllToAll, "byte 99 from rank 1"),
            (AllReduce, "element 24 of the sum"),
            (Halo, "byte 99 from rank 0"),
            (Burst, "byte 6399 from rank 0"),
            (AllReduceOverlapped, "element 99 of the sum"),
            (Reduce, "element 24 of the sum"),
            (ReduceScatter, "element 24 of the sum"),
            (Scan, "element 24 of the sum"),
            (Gather, "byte 98 from rank 1"),
            (Scatter, "byte 99 from rank 1"),
            (AllGatherVarying, "byte 49 from rank 1"),
            (AllToAllVarying, "byte 99 from rank 1"),
        ] {
            // Rank 1 is a gather's root only once, and byte 99 then happens to be what the buffer began with.
            let case = operation.of(if operation == Gather { 99 } else { 100 });
            let fault = Buffers::holding(6400).check(&Forgetful(&team), case)?;
            let is_found = fault.as_ref().map(|fault| fault.starts_with(place));
            assert_eq!(is_found, (team.rank() == 1).then_some(true), "{operation:?}: {fault:?}");
        }
        Ok(())
    });
    outcome.unwrap();
}
