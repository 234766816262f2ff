//! The real collectives on hundreds of ranks, as threads on a simulated link. It shows that they are
//! right at that size and how many steps they take, and nothing about time on a real network.
//!
//! `CLUSTER_TEST_SEED=n` gives other delays and layouts. With `--nocapture` the steps are printed.

mod bursts;
mod held_up;
mod in_flight;
mod link;
mod locks;
mod native;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use comm_backend::ReadSettings;
use comm_core::internal::{self, Origin, Settings, testing};
use comm_test::order;
use comm_test::random::Random;
use unicomm::{Error, Op, Result, Symmetric, Team};

use self::link::Fabric;

const DEADLINE: Duration = Duration::from_secs(150);

fn simulate(node_of: &[u32], fabric: &Arc<Fabric>, body: impl Fn(&Team) -> Result<()> + Sync) {
    let mut settings = Settings { timeout: Some(DEADLINE), warn_after: None, ..Settings::default() };
    settings.set("UNICOMM_RING_SIZE", "64k", Origin::Code).unwrap();
    let open = |wire_up: &internal::WireUp<'_>| Ok(fabric.open(wire_up.rank));
    internal::threads_on_nodes(node_of, settings, open, |team| body(&team).and_then(|()| team.finalize()))
        .unwrap();
}

/// Terms that cancel, so that their sum shows the order of adding.
fn term(rank: usize) -> f64 {
    [1e16, 1.0, -1e16, 3.0, 1e-3][rank % 5] * (1.0 + rank as f64 / 7.0)
}

/// Each collective at a length that travels with the headers, and at one that does not.
fn check_results(team: &Team) -> Result<()> {
    let (me, size, add) = (team.rank(), team.size(), |left: f64, right: f64| left + right);
    let sum = order::fold(team, false, term, add);
    for len in [1, 2100] {
        let mut data = vec![term(me); len];
        team.all_reduce(&mut data, Op::Sum)?;
        assert!(data == vec![sum; len], "all_reduce of {len}");
        let mut data = vec![term(me); len];
        team.reduce(&mut data, Op::Sum, size / 3)?;
        assert!(data == vec![if me == size / 3 { sum } else { term(me) }; len], "reduce of {len}");
        let mut data = Vec::from_iter((0..len).map(|index| index + me));
        team.broadcast(&mut data, size - 2)?;
        assert!(data.into_iter().eq(size - 2..size - 2 + len), "broadcast of {len}");
    }
    for block in [1, 1 + 4200 / size] {
        let (mine, mut all) = (vec![me as u32; block], vec![0; block * size]);
        team.all_gather(&mine, &mut all)?;
        assert!(all.iter().enumerate().all(|(index, &rank)| rank as usize == index / block), "all_gather");
        let mut dealt = vec![0; block];
        team.scatter(&all, &mut dealt, 7)?;
        assert_eq!(dealt, mine);
        team.reduce_scatter(&all, &mut dealt, Op::Sum)?;
        assert_eq!(dealt, vec![(me * size) as u32; block]);
    }
    let mut data = [term(me)];
    team.scan(&mut data, Op::Sum)?;
    assert_eq!(Some(data[0]), order::prefix(team, me + 1, term, add));
    let (hash, mut data) = (|left: usize, right: usize| left.wrapping_mul(31).wrapping_add(right), [me]);
    team.all_reduce_with(&mut data, hash)?;
    assert_eq!(data, [order::fold(team, true, |rank| rank, hash)]);

    // One rank in the middle differs, and every rank hears who.
    let other = team.duplicate()?;
    match other.all_reduce(&mut [0], if me == size / 2 { Op::Max } else { Op::Sum }) {
        Err(error @ Error::Mismatch { .. }) => {
            assert!(error.to_string().contains(&format!(" rank {} called", size / 2)))
        }
        outcome => panic!("a mismatch gave {outcome:?}"),
    }
    Ok(())
}

/// On nodes of four in order, and on a fifth as many nodes as ranks, chosen at random.
fn results_are_right(ranks: usize) {
    let random = &mut Random::new(&[ranks]);
    let even = Vec::from_iter((0..ranks as u32).map(|rank| rank / 4));
    let uneven = Vec::from_iter((0..ranks).map(|_| random.below(ranks / 5) as u32));
    for (seed, node_of) in [even, uneven].into_iter().enumerate() {
        simulate(&node_of, &Fabric::new(ranks, seed), check_results);
    }
}

/// The array has a byte for each rank.
type Call = fn(&Team, &mut Symmetric<u8>) -> Result<()>;

const SMALL: [(&str, Call); 16] = [
    ("barrier", |team, _| team.barrier()),
    ("all_reduce", |team, _| team.all_reduce(&mut [1.0], Op::Sum)),
    ("reduce", |team, _| team.reduce(&mut [1.0], Op::Sum, team.size() - 1)),
    ("scan", |team, _| team.scan(&mut [1.0], Op::Sum)),
    ("reduce_scatter", |team, _| team.reduce_scatter(&vec![1_u8; team.size()], &mut [0], Op::Max)),
    ("broadcast", |team, _| team.broadcast(&mut [1_u64], team.size() / 2)),
    ("gather", |team, _| team.gather(&[1_u64], &mut vec![0; team.size()], 1)),
    ("scatter", |team, _| team.scatter(&vec![1_u64; team.size()], &mut [0], 1)),
    ("all_gather", |team, _| team.all_gather(&[1_u64], &mut vec![0; team.size()])),
    ("all_to_all", |team, _| team.all_to_all(&vec![1_u8; team.size()], &mut vec![0; team.size()])),
    ("all_to_all_varying", |team, _| {
        let counts = Vec::from_iter((0..team.size()).map(|rank| (rank + team.rank()) % 2));
        let len = counts.iter().sum();
        team.all_to_all_varying(&vec![1_u8; len], &counts, &mut vec![0; len], &counts)
    }),
    ("all_reduce_symmetric", |team, array| team.all_reduce_symmetric(array, Op::Max)),
    ("reduce_scatter_symmetric", |team, array| team.reduce_scatter_symmetric(array, Op::Max)),
    ("broadcast_symmetric", |team, array| team.broadcast_symmetric(array, team.size() / 2)),
    ("all_gather_symmetric", Team::all_gather_symmetric),
    ("all_to_all_symmetric", Team::all_to_all_symmetric),
];

/// Nodes beyond a power of two take a step to join a neighbour, and one to hear from it.
fn most_steps(nodes: usize) -> usize {
    nodes.ilog2() as usize + if nodes.is_power_of_two() { 0 } else { 2 }
}

/// For each small collective on `nodes` nodes of one rank: how often all frames under way must arrive
/// before every rank is through, and the most frames that a rank sends.
fn count_steps(nodes: usize) -> Vec<(usize, u64)> {
    let (fabric, line) = (Fabric::new(nodes, 3), Barrier::new(nodes + 1));
    let is_through = Vec::from_iter((0..nodes).map(|_| AtomicBool::new(false)));
    let rank = |team: &Team| {
        let mut array = team.alloc(nodes)?;
        for (_, call) in SMALL {
            // The counter starts when all are here, and all start when it has.
            _ = (line.wait(), line.wait());
            call(team, &mut array).unwrap();
            is_through[team.rank()].store(true, SeqCst);
        }
        _ = (line.wait(), line.wait());
        Ok(())
    };
    let count = |_| {
        line.wait();
        is_through.iter().for_each(|flag| flag.store(false, SeqCst));
        fabric.set_lock_step(true);
        fabric.take_sent();
        line.wait();
        let (began, mut steps) = (Instant::now(), 0);
        while !is_through.iter().all(|flag| flag.load(SeqCst)) {
            if began.elapsed() > DEADLINE {
                eprintln!("a collective on {nodes} nodes has not ended in {DEADLINE:?}");
                std::process::abort();
            }
            std::thread::sleep(Duration::from_millis(1));
            if (0..nodes).all(|rank| is_through[rank].load(SeqCst) || fabric.is_waiting(rank)) {
                steps += usize::from(fabric.step());
            }
        }
        (steps, fabric.take_sent().into_iter().max().unwrap())
    };
    std::thread::scope(|threads| {
        threads.spawn(|| simulate(&Vec::from_iter(0..nodes as u32), &fabric, rank));
        let counts = SMALL.map(count).into();
        line.wait();
        fabric.set_lock_step(false);
        line.wait();
        counts
    })
}

fn steps_grow_with_the_logarithm(node_counts: &[usize]) {
    for &nodes in node_counts {
        let most = most_steps(nodes);
        for ((name, _), (steps, frames)) in SMALL.into_iter().zip(count_steps(nodes)) {
            println!("{name} on {nodes} nodes: {steps} steps, and at most {frames} frames from one rank");
            assert!(
                (nodes.ilog2() as usize..=most).contains(&steps),
                "{name} on {nodes} nodes took {steps} steps"
            );
            assert!(frames as usize <= most, "a rank sent {frames} frames in {name} on {nodes} nodes");
        }
    }
}

/// A node sends a frame for each step however many ranks it has, and they send each other no message.
fn nodes_act_as_one(nodes: usize, each: usize) {
    let (ranks, line) = (nodes * each, Barrier::new(nodes * each));
    let fabric = Fabric::new(ranks, 4);
    simulate(&Vec::from_iter((0..ranks).map(|rank| (rank / each) as u32)), &fabric, |team| {
        let (mut array, cells) = (team.alloc(ranks)?, testing::counts(team).cells);
        for (name, call) in SMALL {
            if line.wait().is_leader() {
                fabric.take_sent();
            }
            let (_, before) = (line.wait(), testing::counts(team).slots);
            call(team, &mut array).unwrap();
            let slots = testing::counts(team).slots - before;
            // A branch of the tree has up to 64 children where ranks share cores. Other calls read each rank's data.
            if each > 16 && ["barrier", "all_reduce"].contains(&name) {
                let most = (1 + usize::from(nodes > 1)) * (each.min(64) + each / 64 + 2);
                assert!(slots as usize <= most, "a rank read {slots} slots in {name} on {nodes}x{each}");
                assert!(slots > 0 || team.rank() > 0, "the slots were not counted");
            }
            if line.wait().is_leader() {
                let frames: u64 =
                    fabric.take_sent().chunks(each).map(|node| node.iter().sum()).max().unwrap();
                println!("{name} on {nodes}x{each}: at most {frames} frames from one node");
                assert!(
                    frames as usize <= most_steps(nodes),
                    "a node sent {frames} frames in {name} on {nodes}x{each}"
                );
            }
        }
        check_results(team)?;
        assert_eq!(testing::counts(team).cells, cells, "a collective sent a message inside a node");
        team.barrier()?;
        let (me, neighbour) = (team.rank(), team.rank() / each * each + (team.rank() + 1) % each);
        team.send_recv(&[me], neighbour, &mut [0_usize], None, 0)?;
        assert_eq!(testing::counts(team).cells, cells + 1, "the messages were not counted");
        Ok(())
    });
}

#[test]
fn fifty_one_ranks() {
    results_are_right(51);
    steps_grow_with_the_logarithm(&[2, 8, 51]);
    nodes_act_as_one(3, 17);
    nodes_act_as_one(17, 3);
}

#[test]
#[ignore = "needs an optimised build; `cargo xtask ci --full` runs it"]
fn five_hundred_and_twelve_ranks() {
    results_are_right(512);
    steps_grow_with_the_logarithm(&[2, 8, 24, 64, 200, 512]);
    for nodes in [1, 2, 64] {
        nodes_act_as_one(nodes, 512 / nodes);
    }
}
