//! The kernels that signal and wait, and how every spin ends on an abort.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use comm_core::Cmp;
use comm_gpu::internal::kernels::*;

use crate::node::{Node, barrier};

#[test]
fn a_put_signal_copies_exactly_its_bytes_and_flushes() {
    let Some(node) = Node::new(1) else { return };
    let source: Vec<u8> = (1..=200).collect();
    let (from, flag, flush) = (node.holding(&source), node.allocate(8), node.peer(0).flush);
    let mut expected_flag = 0;
    for (to_skew, from_skew, bytes) in [(0, 0, 0), (0, 0, 8), (0, 0, 191), (8, 0, 45), (4, 8, 30), (1, 2, 77)]
    {
        let (to, add) = (node.allocate(256), bytes as u64 % 2);
        let (at, from) = (to + to_skew as u64, from + from_skew as u64);
        let call = PutSignal {
            team: node.teams[0],
            to: at,
            from,
            bytes: bytes as u64,
            flag,
            value: 3,
            add,
            flush,
            lock: 0,
        };
        node.launch(Kernel::PutSignal.name(), (1, 3), &call);

        let mut expected = vec![0; 256];
        expected[to_skew..][..bytes].copy_from_slice(&source[from_skew..][..bytes]);
        assert_eq!(node.read::<u8>(to, 256), expected);
        expected_flag = add * expected_flag + 3;
        assert_eq!((node.word(flag).load(SeqCst), node.word(flush).swap(0, SeqCst)), (expected_flag, 1));
    }
}

#[test]
fn a_wait_ends_only_if_its_comparison_holds() {
    let Some(node) = Node::new(1) else { return };
    node.abort();
    let (team, flag) = (node.teams[0], node.holding(&[5_u64]));
    let table = [
        (Cmp::Eq, [false, true, false]),
        (Cmp::Ne, [true, false, true]),
        (Cmp::Lt, [false, false, true]),
        (Cmp::Le, [false, true, true]),
        (Cmp::Gt, [true, false, false]),
        (Cmp::Ge, [true, true, false]),
    ];
    for (cmp, outcomes) in table {
        for (value, holds) in [4, 5, u64::MAX].into_iter().zip(outcomes) {
            node.launch(
                Kernel::Wait.name(),
                (1, 1),
                &Wait { team, flag, value, cmp: comparison(cmp).unwrap(), ignores_abort: 0 },
            );
            assert_eq!(node.fault(0), (!holds).then_some((Fault::Aborted, 0)), "5 {cmp:?} {value}");
            node.write(team.status + 8, &[0_u64]);
            node.write(team.own, &[0_u64]);
        }
    }
}

#[test]
fn no_rank_leaves_a_barrier_early() {
    let Some(node) = Node::new(4) else { return };
    let (arrived, turns) = (node.word(node.allocate(8)), node.turns(0));
    node.on_all(|rank, _| {
        for count in 1..=12 {
            if count % 4 == rank as u64 {
                thread::sleep(Duration::from_millis(3));
            }
            arrived.fetch_add(1, SeqCst);
            // The arguments are always the same, as in a graph.
            node.launch(Kernel::Collective.name(), (1, 1 + rank as u32 * 2), &barrier(turns[rank]));
            assert!(arrived.load(SeqCst) >= 4 * count);
        }
    });
}

/// Waits for all other ranks with one kernel or the other.
fn await_others(node: &Node, kernel: Kernel, turn: Turn, others: &[u32]) {
    let mut group =
        Messages { turn, count: others.len() as u32, items: others.len() as u32, ..Messages::default() };
    for (item, &member) in others.iter().enumerate() {
        group.last[item] = Message { member, first_item: item as u32, items: 1, ..Message::default() };
    }
    match kernel {
        Kernel::Messages => node.launch(kernel.name(), (2, 2), &group),
        _ => node.launch(kernel.name(), (2, 2), &barrier(turn)),
    }
}

#[test]
fn an_abort_ends_a_wait_and_stops_later_signals() {
    for kernel in [Kernel::Collective, Kernel::Messages] {
        let Some(node) = Node::new(2) else { return };
        let turns = node.turns(0);
        node.on_all(|rank, team| {
            if rank == 1 {
                thread::sleep(Duration::from_millis(20));
                return node.abort();
            }
            await_others(&node, kernel, turns[0], &[1]);
            assert!(matches!(node.fault(0), Some((Fault::Aborted, _))), "{kernel:?}");

            let flag = node.allocate(8);
            node.write(team.status + 8, &[0_u64]);
            node.launch(
                Kernel::PutSignal.name(),
                (1, 1),
                &PutSignal { team, flag, value: 1, ..PutSignal::default() },
            );
            assert_eq!((node.word(flag).load(SeqCst), node.fault(0)), (0, Some((Fault::Aborted, 0))));
        });
    }
}

#[test]
fn a_long_wait_names_every_absent_rank() {
    for kernel in [Kernel::Collective, Kernel::Messages] {
        let Some(node) = Node::new(4) else { return };
        let turns = node.turns(0);
        node.on_all(|rank, team| match rank {
            0 | 2 => {
                await_others(&node, kernel, Turn { team: Team { call: 7, ..team }, ..turns[rank] }, &[1, 3])
            }
            1 => {
                // This is the host of rank 0, which moves the clock on and takes the notes.
                let status = node.teams[0].status;
                let take =
                    |rank: u64| node.word(status + size_of::<Status>() as u64 + 8 * rank).swap(0, SeqCst);
                while [0, 1, 2, 3].map(|rank| take(rank) as u32) != [0, 7, 0, 7] {
                    assert_eq!(node.word(status).fetch_add(10 << 32, SeqCst) & ORDER_ABORT, 0);
                    thread::sleep(Duration::from_millis(10));
                }
                node.abort();
            }
            _ => {}
        });
    }
}

#[test]
fn a_call_that_begins_inside_another_does_nothing_and_fails_the_team() {
    let Some(node) = Node::new(2) else { return };
    let turn = node.turns(0)[0];
    node.launch(Kernel::Collective.name(), (1, 2), &Collective { last_step: 0, ..barrier(turn) });
    assert_eq!(node.fault(0), None);
    node.launch(Kernel::Collective.name(), (1, 2), &barrier(Turn { number: 2, ..turn }));
    assert_eq!((node.fault(0), node.word(turn.team.own).load(SeqCst)), (Some((Fault::Overlap, 0)), 1));
}

#[test]
fn a_ring_of_messages_goes_through_slots_of_any_size_with_any_grid() {
    let Some(node) = Node::new(3) else { return };
    let (turns, lengths) = (node.turns(0), [0, 1, 48, 1001]);
    let data = |rank: usize, len: usize| Vec::from_iter((0..len).map(|at| (at * 7 + rank + len) as u8));
    node.on_all(|rank, _| {
        let (left, right) = ((rank + 2) % 3, (rank + 1) % 3);
        let mut group = Messages { turn: turns[rank], count: 8, items: 2, ..Messages::default() };
        for (index, len) in lengths.into_iter().enumerate() {
            let message = Message { bytes: len as u64, items: 1, ..Message::default() };
            let (from, to) = (node.holding(&data(rank, len)), node.allocate(len + 1) + 1);
            group.last[index] = Message { address: from, member: right as u32, is_send: 1, ..message };
            group.last[4 + index] = Message { address: to, member: left as u32, first_item: 1, ..message };
        }
        for grid in [(1, 1), (2, 3), (3, 2)] {
            node.launch(Kernel::Messages.name(), grid, &group);
            for (receive, len) in group.last[4..].iter().zip(lengths) {
                assert_eq!(node.read::<u8>(receive.address, len), data(left, len), "{grid:?}");
                node.write(receive.address, &vec![0_u8; len]);
            }
        }
    });
}
