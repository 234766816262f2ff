//! The device header's calls, as `header.cu` makes and checks them.

use std::ffi::CStr;
use std::sync::atomic::Ordering::SeqCst;

use bytemuck::{Pod, Zeroable};
use comm_gpu::internal::kernels::{Array, Fault, Peer, Team};

use crate::node::Node;

const RUN: usize = 301;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Trial {
    team: Team,
    data: Array,
    reals: Array,
    flags: Array,
    by_block: u64,
}

fn trial(node: &Node, by_block: bool) -> Trial {
    Trial {
        team: Team::default(),
        data: node.array::<u32>(RUN * (2 * node.teams.len() + 2)),
        reals: node.array::<f32>(2 * RUN),
        flags: node.array::<u64>(9),
        by_block: by_block.into(),
    }
}

fn run(node: &Node, name: &CStr, threads: u32, trial: Trial, rank: usize) {
    node.launch(name, (1, threads), &Trial { team: node.teams[rank], ..trial });
    let verdict = node.read::<u64>(node.part(trial.flags, rank), 2);
    assert!(verdict == [0, 1], "{name:?} failed at line {} of header.cu on rank {rank}", verdict[0]);
}

#[test]
fn every_call_works_for_a_thread_and_for_a_block() {
    for (ranks, threads) in [(1, 2), (2, 5), (5, 2)] {
        let Some(node) = Node::new(ranks) else { return };
        for by_block in [false, true] {
            let trial = trial(&node, by_block);
            node.on_all(|rank, _| run(&node, c"header_calls", threads, trial, rank));
        }
        for rank in 0..ranks {
            assert_eq!((node.fault(rank), node.word(node.peer(rank).flush).load(SeqCst)), (None, 1));
        }
    }
}

#[test]
fn bad_calls_fail_and_the_host_hears_of_the_first() {
    let Some(node) = Node::new(3) else { return };
    let trial = trial(&node, false);
    node.on_all(|rank, _| {
        run(&node, c"header_faults", 1, trial, rank);
        assert_eq!(node.fault(rank), Some((Fault::OutOfRange, (rank + 1) % 3)));
    });
}

#[test]
fn ranks_that_disagree_all_fail() {
    let Some(node) = Node::new(3) else { return };
    let trial = trial(&node, false);
    node.on_all(|rank, _| {
        run(&node, c"header_mismatches", 1, trial, rank);
        assert_eq!(node.fault(rank).unwrap().0, Fault::Mismatch);
    });
}

#[test]
fn a_rank_that_is_not_mapped_is_refused() {
    let Some(node) = Node::new(2) else { return };
    let trial = trial(&node, true);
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
    run(&node, c"header_aborted", 3, trial(&node, true), 0);
    assert_eq!(node.fault(0), Some((Fault::Aborted, 0)));
}
