//! A sender that runs ahead is held back, and holds up nobody else.

use std::thread;

use unicomm::{Result, Team};

use crate::support::data::{assert_same, long, pattern};
use crate::support::dawdle;

cases! {
    a_sender_far_ahead_is_held_back,
    a_stalled_receiver_blocks_no_sends_to_others,
    a_flood_from_one_sender_does_not_shut_out_another,
}

fn a_sender_far_ahead_is_held_back(team: &Team) -> Result<()> {
    const MOST_BUFFERED: usize = 32 << 20;
    // An empty message takes memory too, once it is buffered.
    for len in [0, 1000] {
        let most = (MOST_BUFFERED / (len + 64)) as u64;
        let (sent, stop) = (team.alloc_atomic::<u64>(1)?, team.alloc_atomic::<u64>(1)?);
        let data = pattern(&[], len);
        if team.rank() == 1 {
            while team.load(stop.at(1, 0))? == 0 {
                team.send(&data, 0, 0)?;
                team.atomic_add(sent.at(0, 0), 1)?;
            }
            team.send::<u8>(&[], 0, 1)?;
        } else if team.rank() == 0 && team.size() > 1 {
            // Looking for another tag invites the library to set the flood aside, so it must do so
            // within a bound.
            let mut before = 0;
            loop {
                for pause in (0..30).map(|look| look % 10 == 9) {
                    assert!(team.try_probe::<u8>(1, 2)?.is_none());
                    if pause && team.load(sent.at(0, 0))? == before {
                        dawdle();
                    }
                }
                let now = team.load(sent.at(0, 0))?;
                assert!(now < most, "{now} messages of {len} bytes were sent and none received");
                if now == before && now > 0 {
                    break;
                }
                before = now;
            }
            team.store(stop.at(1, 0), 1)?;
            let (mut into, mut received) = (vec![0; len], 0);
            while team.recv(&mut into, 1, None)?.tag == 0 {
                assert_same(&into, &data, "a message that was held back");
                received += 1;
            }
            assert_eq!(received, team.load(sent.at(0, 0))?);
        }
        team.barrier()?;
    }
    Ok(())
}

fn a_stalled_receiver_blocks_no_sends_to_others(team: &Team) -> Result<()> {
    let done = team.alloc_atomic::<u64>(1)?;
    if team.size() < 3 {
        return Ok(());
    }
    let long = long(team);
    let data = pattern(&[], long);
    // Together these overfill any ring, with short messages and with long ones.
    let lengths = || (0..400).map(|number| [8, 900, 4000, long / 16][number % 4]).chain([long, long]);
    let receive_all = || {
        lengths().try_for_each(|len| {
            team.recv_vec::<u8>(0, 0).map(|(found, _)| assert_same(&found, &data[..len], "recv_vec"))
        })
    };
    match team.rank() {
        0 => team.scope(|scope| {
            lengths().try_for_each(|len| scope.send(&data[..len], 1, 0).map(drop))?;
            lengths().try_for_each(|len| team.send(&data[..len], 2, 0))
        }),
        1 => {
            // An atomic load drives no messages, so this rank is as good as stopped.
            while team.load(done.at(1, 0))? == 0 {
                thread::sleep(std::time::Duration::from_millis(1));
            }
            receive_all()
        }
        2 => {
            let result = receive_all();
            team.store(done.at(1, 0), 1)?;
            result
        }
        _ => Ok(()),
    }
}

fn a_flood_from_one_sender_does_not_shut_out_another(team: &Team) -> Result<()> {
    if team.size() < 3 {
        return Ok(());
    }
    let data = pattern(&[], 2000);
    let count = 4 * long(team) / data.len();
    match team.rank() {
        0 => {
            assert_same(&team.recv_vec::<u8>(2, 0)?.0, &data, "the message behind the flood");
            for _ in 0..count {
                assert_same(&team.recv_vec::<u8>(1, 0)?.0, &data, "the flood");
            }
            Ok(())
        }
        1 => (0..count).try_for_each(|_| team.send(&data, 0, 0)),
        2 => {
            dawdle();
            team.send(&data, 0, 0)
        }
        _ => Ok(()),
    }
}
