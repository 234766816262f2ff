//! A network that holds frames up, for however long, makes no wait fail.

use std::sync::Barrier;
use std::time::Duration;

use comm_core::internal::{self, Settings, testing};
use unicomm::{Cmp, Error, Signal};

use crate::DEADLINE;
use crate::link::Fabric;

/// Rank 0 has left in good order, and the other two wait for each other's flags. Only a frame on its way can end that.
#[test]
fn data_on_its_way_is_neither_a_standstill_nor_a_deadlock() {
    let (fabric, are_ready) = (Fabric::new(3, 0), Barrier::new(3));
    let (timeout, warn_after) = (Some(DEADLINE), Some(Duration::from_millis(200)));
    let open = |wire_up: &internal::WireUp<'_>| Ok(fabric.open(wire_up.rank));
    let job = internal::threads_on_nodes(
        &[0, 0, 1],
        Settings { timeout, warn_after, ..Settings::default() },
        open,
        |team| {
            let (me, flag, data) = (team.rank(), team.alloc_atomic::<u64>(1)?, team.alloc::<u8>(1)?);
            are_ready.wait();
            if me == 0 {
                drop(team);
                std::thread::sleep(Duration::from_millis(2000));
                fabric.set_lock_step(false);
                return Ok(());
            } else if me == 2 {
                fabric.set_lock_step(true);
                team.put_signal(data.at(1, 0), &[7], flag.at(1, 0), Signal::Set(1))?;
            }
            team.wait_until(flag.at(me, 0), Cmp::Eq, 1)?;
            if me == 1 { team.store(flag.at(2, 0), 1).and_then(|()| team.quiet()) } else { Ok(()) }
        },
    );
    job.unwrap();
}

/// The answer to a question about rank 1 is held up behind its data, on a link that cannot tell how far that has come.
#[test]
fn a_peer_whose_data_is_on_its_way_is_not_called_silent() {
    let (fabric, line) = (Fabric::new(2, 0), Barrier::new(2));
    let settings = Settings { timeout: Some(Duration::from_millis(500)), ..Settings::default() };
    let open = |wire_up: &internal::WireUp<'_>| Ok(fabric.open(wire_up.rank));
    let job = internal::threads_on_nodes(&[0, 1], settings, open, |team| {
        _ = (line.wait(), fabric.set_lock_step(true), line.wait());
        let outcome = match team.rank() {
            0 => team.recv(&mut [0_u8], 1, 0).map(drop),
            _ => team.send(&[7_u8], 0, 0),
        };
        _ = (line.wait(), fabric.set_lock_step(false));
        Ok(outcome)
    });
    let Err(error @ Error::Timeout { .. }) = &job.unwrap()[0] else { panic!("rank 0 did not time out") };
    let message = error.to_string();
    assert!(message.contains("held up behind data") && !message.contains("silent"), "{message}");
}

/// Rank 0 asks the upper half of the nodes by way of rank 8.
#[test]
fn questions_go_round_a_stopped_rank_but_not_round_a_slow_network() {
    const NODES: usize = 16;
    let (fabric, line) = (Fabric::new(NODES, 0), Barrier::new(NODES));
    let settings = Settings { timeout: Some(Duration::from_millis(50)), ..Settings::default() };
    let open = |wire_up: &internal::WireUp<'_>| Ok(fabric.open(wire_up.rank));
    let job = internal::threads_on_nodes(&Vec::from_iter(0..NODES as u32), settings, open, |world| {
        line.wait();
        let found = (world.rank() == 0).then(|| {
            let time_out = || world.probe::<u8>(None, None).unwrap_err().to_string();
            let before = testing::counts(&world).contacts;
            _ = (fabric.set_lock_step(true), time_out());
            let new_contacts = testing::counts(&world).contacts - before;
            _ = (fabric.set_lock_step(false), fabric.set_stopped(8, true));
            // On a busy machine other answers may be late too.
            let is_exact = (0..20).any(|_| time_out().contains("rank 8 is not heard from"));
            fabric.set_stopped(8, false);
            (new_contacts, is_exact)
        });
        line.wait();
        Ok(found)
    });
    let found = job.unwrap()[0];
    assert!(matches!(found, Some((1..=3, true))), "{found:?}");
}
