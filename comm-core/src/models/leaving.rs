//! Sleeping and waking, and what a rank that leaves has left behind.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::flags::{racing, read};
use super::harness::{Begin, Model};
use crate::api::team::Team;
use crate::base::exit_state::ExitState;
use crate::base::sync::Clock;
use crate::seam::roster::Roster;
use crate::{Error, Result};

/// A waker that has made a fence, as one that leaves does, is never missed.
fn wake_up(team: &Team, begin: Begin<'_>) -> Result<()> {
    let group = team.group();
    begin();
    if team.rank() == 0 {
        group.end(ExitState::Left);
    } else {
        let is_gone = || group.departure_of(0).is_some();
        while !is_gone() {
            group.segment.sleep(group.local_rank, Duration::MAX, is_gone);
        }
    }
    Ok(())
}

/// The whole routine of waiting, with its sleeps and its looks for lost ranks: a message is never lost to
/// its sender's leaving, and the wait for a second one ends.
fn last_message(team: &Team, begin: Begin<'_>) -> Result<()> {
    begin();
    if team.rank() == 0 {
        team.send(&[7_u8], 1, 0)?;
        team.group().end(ExitState::Left);
    } else {
        let mut received = [0_u8];
        team.recv(&mut received, 0, 0)?;
        assert_eq!(received, [7]);
        assert!(matches!(team.recv(&mut received, 0, 0), Err(Error::PeerLost { rank: 0, .. })));
    }
    Ok(())
}

/// Whoever sees that a rank has left sees all that it wrote.
fn last_put(team: &Team, begin: Begin<'_>, leave: fn(&Team)) -> Result<()> {
    let data = team.alloc(1)?;
    begin();
    if team.rank() == 0 {
        team.put(data.at(1, 0), &[7])?;
        leave(team);
    } else if team.group().departure_of(0).is_some() {
        assert_eq!(read(team, &data, 1)?, 7);
    }
    Ok(())
}

/// A rank that reads a buffer through the kernel never keeps what its owner wrote after leaving.
fn withdrawn_buffer(team: &Team, begin: Begin<'_>) -> Result<()> {
    begin();
    if team.rank() == 0 {
        team.group().end(ExitState::Failed);
        racing(team).store(1, Relaxed);
    } else if racing(team).load(Relaxed) == 1 {
        assert!(!team.group().still_offers(0));
    }
    Ok(())
}

pub(super) fn models() -> Vec<Model> {
    let (from_team, from_job): (fn(&Team), fn(&Team)) =
        (|team| team.group().end(ExitState::Left), |team| team.group().job.node.depart(0, ExitState::Left));
    let (endless, quick) = (Clock { sleeps_for_ever: true, ..Clock::default() }, Duration::from_millis(10));
    vec![
        Model { clock: endless, preemptions: 8, ..Model::new("a wake-up", 2, wake_up) },
        Model {
            clock: Clock { step: quick, ..Clock::default() },
            ..Model::new("a last message", 2, last_message)
        },
        Model::new("a put before leaving the team", 2, move |team, begin| last_put(team, begin, from_team)),
        Model::new("a put before leaving the job", 2, move |team, begin| last_put(team, begin, from_job)),
        Model::new("a withdrawn buffer", 2, withdrawn_buffer),
    ]
}
