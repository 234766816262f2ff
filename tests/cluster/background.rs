//! What a scope has started goes on while its rank computes.

use std::time::{Duration, Instant};

use unicomm::{Atomics, Op, Result, Team};

use crate::support::data::{assert_same, long, pattern};

cases! {
    messages_go_on_while_their_owner_computes,
    collectives_go_on_while_their_owner_computes,
}

/// Stays out of every call that drives requests, until `count` ranks have said that they are through.
fn compute(team: &Team, through: &Atomics<u64>, count: usize) -> Result<()> {
    let began = Instant::now();
    while team.load(through.at(0, 0))? < count as u64 {
        // These are over at once, and drive nothing else.
        team.send(&[0_u8], 0, 9).and_then(|()| team.recv(&mut [0_u8], 0, 9))?;
        assert!(began.elapsed() < Duration::from_secs(50), "the other ranks are held up");
        std::thread::sleep(Duration::from_micros(200));
    }
    Ok(())
}

fn messages_go_on_while_their_owner_computes(team: &Team) -> Result<()> {
    for len in [8, 40 << 10, long(team)] {
        let (through, data) = (team.alloc_atomic(1)?, pattern(&[len], len));
        let mut incoming = vec![vec![0; len]; team.size()];
        if team.rank() == 0 {
            team.scope(|scope| {
                for (peer, into) in incoming.iter_mut().enumerate() {
                    scope.send(&data, peer, 0)?;
                    scope.recv(into, peer, 0)?;
                }
                compute(team, &through, team.size() - 1)
            })?;
            incoming.iter().for_each(|found| assert_same(found, &data, "a receive in the background"));
        } else {
            assert_same(&team.recv_vec(0, 0)?.0, &data, "a send in the background");
            team.send(&data, 0, 0)?;
            team.fetch_add(through.at(0, 0), 1)?;
        }
    }
    Ok(())
}

fn collectives_go_on_while_their_owner_computes(team: &Team) -> Result<()> {
    for len in [1, long(team) / 8] {
        let (through, mut sums, mut copies) =
            (team.alloc_atomic(1)?, vec![1_u64; len], vec![team.rank(); len]);
        if team.rank() == 0 {
            team.scope(|scope| {
                scope.all_reduce(&mut sums, Op::Sum)?;
                scope.broadcast(&mut copies, 0)?;
                compute(team, &through, team.size() - 1)
            })?;
        } else {
            team.all_reduce(&mut sums, Op::Sum)?;
            team.broadcast(&mut copies, 0)?;
            team.fetch_add(through.at(0, 0), 1)?;
        }
        assert!(sums == vec![team.size() as u64; len] && copies == vec![0; len]);
    }
    Ok(())
}
