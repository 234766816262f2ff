//! The kernels that signal and wait, and how every spin ends on an abort.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use comm_core::Cmp;
use comm_gpu::internal::kernels::*;

use crate::node::Node;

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
        }
    }
}

#[test]
fn no_rank_leaves_a_barrier_early() {
    let Some(node) = Node::new(4) else { return };
    let arrived = node.word(node.allocate(8));
    node.on_all(|rank, team| {
        for epoch in 1..=12 {
            if epoch % 4 == rank as u64 {
                thread::sleep(Duration::from_millis(3));
            }
            arrived.fetch_add(1, SeqCst);
            node.launch(Kernel::Barrier.name(), (1, 1 + rank as u32 * 2), &Barrier { team, epoch });
            assert!(arrived.load(SeqCst) >= 4 * epoch);
        }
    });
}

#[test]
fn an_abort_names_the_absent_rank_and_stops_later_signals() {
    for kernel in [Kernel::OneShot, Kernel::TwoShot, Kernel::Barrier] {
        let Some(node) = Node::new(2) else { return };
        let data = node.array::<u8>(64);
        node.on_all(|rank, team| {
            if rank == 1 {
                thread::sleep(Duration::from_millis(20));
                return node.abort();
            }
            let (mine, name) = (node.part(data, 0), kernel.name());
            let one_shot =
                OneShot { team, epoch: 1, input: mine, output: mine, bytes: 64, element: 0, op: 0 };
            let two_shot =
                TwoShot { team, epoch: 1, input: data, output: data, bytes: 64, ..TwoShot::default() };
            match kernel {
                Kernel::OneShot => node.launch(name, (2, 2), &one_shot),
                Kernel::TwoShot => node.launch(name, (2, 2), &two_shot),
                _ => node.launch(name, (1, 2), &Barrier { team, epoch: 1 }),
            }
            assert_eq!(node.fault(0), Some((Fault::Aborted, 1)), "{kernel:?}");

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
    for kernel in [Kernel::OneShot, Kernel::Barrier] {
        let Some(node) = Node::new(4) else { return };
        let data = node.array::<u8>(8);
        node.on_all(|rank, team| {
            let (team, mine) = (Team { call: 7, ..team }, node.part(data, rank));
            let one_shot = OneShot { team, epoch: 1, input: mine, output: mine, bytes: 8, element: 0, op: 0 };
            match (rank, kernel) {
                (0 | 2, Kernel::OneShot) => node.launch(kernel.name(), (1, 1), &one_shot),
                (0 | 2, _) => node.launch(kernel.name(), (1, 1), &Barrier { team, epoch: 1 }),
                (1, _) => {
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
            }
        });
    }
}
