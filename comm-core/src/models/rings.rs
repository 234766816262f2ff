//! The inbox and the round buffer of collectives, each where its counters wrap and its memory is used again.

use super::harness::{Begin, Model};
use crate::api::team::Team;
use crate::p2p::EAGER;
use crate::shm::inbox::CELLS;
use crate::shm::rounds::SLOTS;
use crate::{Op, Result};

/// Rank 0 sends `count` messages to rank 1, of which the last are `explored`.
fn stream(team: &Team, begin: Begin<'_>, len: usize, count: usize, explored: usize) -> Result<()> {
    for number in 0..count {
        let (sent, mut received) = (vec![number as u8; len], vec![0; len]);
        if number == count - explored {
            begin();
        }
        if team.rank() == 0 {
            team.send(&sent, 1, 0)?;
        } else {
            team.recv(&mut received, 0, 0)?;
            assert_eq!(received, sent);
        }
    }
    Ok(())
}

/// The sender finds the inbox full, and goes on once the receiver has freed enough cells to say so.
fn full_inbox(team: &Team, begin: Begin<'_>) -> Result<()> {
    if team.rank() == 0 {
        (0..CELLS).try_for_each(|number| team.send(&[number], 1, 0))?;
        begin();
        return team.send(&[CELLS], 1, 0);
    }
    begin();
    for number in 0..CELLS / 4 {
        let mut received = [0];
        team.recv(&mut received, 0, 0)?;
        assert_eq!(received, [number]);
    }
    Ok(())
}

/// Both claim a cell and bytes in one inbox.
fn two_senders(team: &Team, begin: Begin<'_>) -> Result<()> {
    begin();
    if team.rank() > 0 {
        return team.send(&[team.rank(); 8], 0, 0);
    }
    let (mut first, mut second) = ([0; 8], [0; 8]);
    let source = team.recv(&mut first, None, 0)?.source;
    team.recv(&mut second, None, 0)?;
    assert_eq!((first, second), ([source; 8], [3 - source; 8]));
    Ok(())
}

/// `explored` all-reduces of `N` words, once every sync slot has been used.
fn rounds<const N: usize>(team: &Team, begin: Begin<'_>, explored: usize) -> Result<()> {
    for round in 1..SLOTS + explored {
        if round == SLOTS {
            begin();
        }
        let mut data = [round << team.rank(); N];
        team.all_reduce(&mut data, Op::Sum)?;
        assert_eq!(data, [round * ((1 << team.size()) - 1); N]);
    }
    Ok(())
}

/// The root runs ahead, through more rounds than it has sync slots and more bytes than its ring holds, and then two more.
fn pipeline(team: &Team, begin: Begin<'_>) -> Result<()> {
    let sent = Vec::from_iter(0..600_u64);
    for (len, is_explored) in [(sent.len(), false), (40, true)] {
        let mut data = if team.rank() == 0 { sent[..len].to_vec() } else { vec![0; len] };
        if is_explored {
            begin();
        }
        team.broadcast(&mut data, 0)?;
        assert_eq!(data, sent[..len]);
    }
    Ok(())
}

pub(super) fn models() -> Vec<Model> {
    let brief = |model| Model { preemptions: 1, ..model };
    vec![
        Model::new("messages in cells", 2, |team, begin| stream(team, begin, 8, CELLS + 4, 3)),
        Model::new("messages in the ring", 2, |team, begin| stream(team, begin, EAGER - 64, 6, 2)),
        Model::new("a message in chunks", 2, |team, begin| stream(team, begin, EAGER + 1, 1, 1)),
        Model::new("a full inbox", 2, full_inbox),
        Model::new("two senders", 3, two_senders),
        Model::new("rounds in sync slots", 2, |team, begin| rounds::<1>(team, begin, 3)),
        Model::new("rounds in the annex", 2, |team, begin| rounds::<8>(team, begin, 2)),
        Model::new("rounds in the ring", 2, |team, begin| rounds::<16>(team, begin, 2)),
        brief(Model::new("a round with a leader", 3, |team, begin| rounds::<1>(team, begin, 1))),
        brief(Model::new("a pipeline of rounds", 2, pipeline)),
    ]
}
