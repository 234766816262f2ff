//! The device header's calls, as `header.cu` makes and checks them.

use std::any::type_name;
use std::ffi::CStr;
use std::sync::atomic::Ordering::SeqCst;

use bytemuck::{Pod, Zeroable};
use comm_core::{Op, Reduce, bf16, f16};
use comm_gpu::internal::kernels::{Array, Fault, Peer, Team};

use crate::node::Node;
use crate::reductions::{SPECIAL, on_the_host, operands};

const RUN: usize = 301;
const FLAGS: usize = 16;

/// Who makes the calls, as in `header.cu`.
#[derive(Clone, Copy)]
enum Caller {
    FirstThread,
    LastWarp,
    WholeBlock,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Trial {
    team: Team,
    data: Array,
    reals: Array,
    flags: Array,
    caller: u64,
}

fn trial(node: &Node, caller: Caller) -> Trial {
    Trial {
        team: Team::default(),
        data: node.array::<u32>(RUN * (2 * node.teams.len() + 2)),
        reals: node.array::<f32>(2 * RUN),
        flags: node.array::<u64>(FLAGS),
        caller: caller as u64,
    }
}

fn run(node: &Node, name: &CStr, threads: u32, trial: Trial, rank: usize) {
    node.launch(name, (1, threads), &Trial { team: node.teams[rank], ..trial });
    let verdict = node.read::<u64>(node.part(trial.flags, rank), 2);
    assert!(verdict == [0, 1], "{name:?} failed at line {} of header.cu on rank {rank}", verdict[0]);
}

#[test]
fn every_call_works_for_a_thread_a_warp_and_a_block() {
    // A warp has four threads here, so the last is full, has one thread, and has fewer than there are ranks.
    for (ranks, threads) in [(1, 4), (2, 5), (5, 2), (3, 7)] {
        let Some(node) = Node::new(ranks) else { return };
        for caller in [Caller::FirstThread, Caller::LastWarp, Caller::WholeBlock] {
            let trial = trial(&node, caller);
            node.on_all(|rank, _| run(&node, c"header_calls", threads, trial, rank));
        }
        for rank in 0..ranks {
            assert_eq!((node.fault(rank), node.word(node.peer(rank).flush).load(SeqCst)), (None, 1));
        }
    }
}

#[test]
fn the_warps_of_a_block_make_different_calls_at_once() {
    for (ranks, threads) in [(1, 8), (3, 14)] {
        let Some(node) = Node::new(ranks) else { return };
        let trial = trial(&node, Caller::WholeBlock);
        node.on_all(|rank, _| {
            run(&node, c"header_warps", threads, trial, rank);
            assert_eq!(node.fault(rank), None);
        });
    }
}

#[test]
fn a_context_flushes_the_ranks_that_it_wrote_to_until_it_is_destroyed() {
    let Some(node) = Node::new(1) else { return };
    node.on_all(|rank, _| run(&node, c"header_flushes", 1, trial(&node, Caller::FirstThread), rank));
}

#[test]
fn an_average_has_the_bits_of_the_host() {
    fn check<T: Reduce>(element: u64, special: &[T]) {
        for ranks in [1, 2, 3, 7] {
            let Some(node) = Node::new(ranks) else { return };
            let inputs: Vec<_> = (0..ranks).map(|rank| operands(rank, 2000, special)).collect();
            let expected = on_the_host(&inputs, &[Op::Avg]).remove(0);
            let data = node.array::<T>(expected.len());
            node.on_all(|rank, team| {
                node.write(node.part(data, rank), &inputs[rank]);
                node.launch(
                    c"header_average",
                    (1, 1),
                    &Trial { team, data, caller: element, ..Trial::zeroed() },
                );
                let found = node.read::<u8>(node.part(data, rank), size_of_val(&expected[..]));
                assert!(found == bytemuck::cast_slice(&expected), "{} on {ranks} ranks", type_name::<T>());
            });
        }
    }
    check(0, &SPECIAL.map(f16::from_f64));
    check(1, &SPECIAL.map(bf16::from_f64));
    check(2, &SPECIAL.map(|value| value as f32));
    check(3, &SPECIAL);
}

#[test]
fn a_bad_argument_writes_nothing() {
    let Some(node) = Node::new(1) else { return };
    for threads in [1, 3] {
        let trial = trial(&node, Caller::WholeBlock);
        node.on_all(|rank, _| run(&node, c"header_bad_arguments", threads, trial, rank));
        assert_eq!(node.fault(0), Some((Fault::BadArgument, 0)));
    }
}

#[test]
fn bad_calls_fail_and_the_host_hears_of_the_first() {
    let Some(node) = Node::new(3) else { return };
    let trial = trial(&node, Caller::FirstThread);
    node.on_all(|rank, _| {
        run(&node, c"header_faults", 1, trial, rank);
        assert_eq!(node.fault(rank), Some((Fault::OutOfRange, (rank + 1) % 3)));
    });
}

#[test]
fn ranks_that_disagree_all_fail() {
    let Some(node) = Node::new(3) else { return };
    let trial = trial(&node, Caller::FirstThread);
    node.on_all(|rank, _| {
        run(&node, c"header_mismatches", 1, trial, rank);
        assert_eq!(node.fault(rank).unwrap().0, Fault::Mismatch);
    });
}

#[test]
fn a_rank_that_is_not_mapped_is_refused() {
    let Some(node) = Node::new(2) else { return };
    let trial = trial(&node, Caller::WholeBlock);
    node.write(node.teams[0].peers + size_of::<Peer>() as u64, &[Peer::default()]);
    for array in [trial.data, trial.flags] {
        node.write(array.bases + 8, &[0_u64]);
    }
    node.on_all(|rank, _| {
        if rank == 0 {
            run(&node, c"header_unmapped", 3, trial, 0);
        }
    });
    assert_eq!(node.fault(0), Some((Fault::Unmapped, 1)));
}

#[test]
fn an_abort_ends_a_wait_and_fails_the_team() {
    let Some(node) = Node::new(1) else { return };
    node.abort();
    node.on_all(|rank, _| run(&node, c"header_aborted", 6, trial(&node, Caller::WholeBlock), rank));
    assert_eq!(node.fault(0), Some((Fault::Aborted, 0)));
}
