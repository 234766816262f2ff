//! The operations in which the survivors carry on: `shrink`, and `grow`, which also replaces the ranks that were lost.

use std::process::{Child, Command};

use unicomm::{Config, Error, Op, Result, Team, UniqueId};

use crate::rank::{Part, Stop};
use crate::{RANKS, VICTIM, journal};

/// The rank that has the second node to itself, in the rows where that is cut off from the other three.
pub(crate) const LONER: usize = RANKS - 1;

/// Gives the team with which the rank goes on.
pub(crate) fn run(part: &Part<'_>, world: &Team, operation: &str) -> Result<(Team, Vec<Child>), Stop> {
    // The survivors neither shrink nor drop this team, so only the loss itself can close its array to the loner.
    let aside = world.duplicate()?;
    let words = aside.alloc::<u64>(1)?;
    let comes_back = part.fault == "comes-back";
    if comes_back && part.me == LONER {
        aside.get(words.at(0, 0), &mut [0])?;
    }
    part.announce(Some(world));
    if comes_back && part.me == LONER {
        // This is still in its kernel when the network is mended.
        journal::wait_for("fault");
        aside.put(words.at(0, 0), &[1])?;
        journal::note("written");
        journal::wait_for("cue");
        for rank in (0..LONER).rev() {
            let written = aside.put(words.at(rank, 0), &[1]).and_then(|()| aside.quiet());
            assert!(written.is_err(), "a rank that was given up has written to rank {rank}");
        }
    } else if part.me == VICTIM && !comes_back {
        journal::wait_for("cue");
        assert!(part.fault != "panics", "the victim panics");
    }
    // A rank that is struck inside a barrier may have done its part in it.
    let error = (0..).find_map(|_| world.barrier().err()).expect("there is always another barrier");
    assert!(matches!(error, Error::PeerLost { .. }), "{error:?}");

    part.step.set("shrink");
    let survivors = world.shrink().inspect_err(|refusal| {
        assert_eq!(world.shrink().err().map(|again| again.to_string()), Some(refusal.to_string()));
    })?;
    let names = exchange_names(&survivors, part.me)?;
    assert_eq!(world.lost(), Vec::from_iter((0..RANKS).filter(|rank| !names.contains(rank))));
    if part.fault == "first-killed-then-aborts" {
        if part.me == VICTIM {
            journal::wait_for(&format!("computes {LONER}"));
            journal::wait_for("computes 1");
            survivors.abort(23);
        }
        journal::note(&format!("computes {}", part.me));
        journal::wait_for("end");
    }
    journal::note(&format!("shrunk {} {names:?}", part.me));
    if comes_back {
        journal::wait_for(&format!("outcome {LONER}"));
        // SAFETY: the word is in this rank's own part of an array that it still holds.
        let word = unsafe { words.as_mut_ptr().read_volatile() };
        assert_eq!(word, 0, "a rank that was given up has written here");
    }
    if operation == "shrink" {
        return Ok((survivors, Vec::new()));
    }

    part.step.set("grow");
    let mut newcomers = Vec::new();
    let team = Config::new().grow(&survivors, &world.lost(), |id| {
        for place in world.lost() {
            newcomers.push(start_newcomer(id, place, world).map_err(Error::other)?);
        }
        Ok(())
    })?;
    assert_eq!(team.topology().link(), world.topology().link());
    assert_eq!(exchange_names(&team, part.me)?, Vec::from_iter(0..RANKS));
    Ok((team, newcomers))
}

/// It starts on the node of the rank that it replaces.
fn start_newcomer(id: &UniqueId, place: usize, world: &Team) -> std::io::Result<Child> {
    let mut command = Command::new("env");
    if world.topology().node_count() > 1 {
        command.args(["/run/cluster/rsh", ["n1", "n2"][place / 2]]);
    }
    command
        .env("ID", id.to_string())
        .arg(std::env::current_exe()?)
        .args(["newcomer", &place.to_string()])
        .spawn()
}

pub(crate) fn be_newcomer(place: usize) -> anyhow::Result<()> {
    let team = Config::new().init_with_id(&std::env::var("ID")?.parse()?, place, RANKS)?;
    assert_eq!(exchange_names(&team, place)?, Vec::from_iter(0..RANKS));
    Ok(team.finalize()?)
}

/// Each member's `name`, by rank. Messages between all pairs, symmetric memory and a collective must agree on them.
fn exchange_names(team: &Team, name: usize) -> Result<Vec<usize>> {
    let (array, size) = (team.alloc::<usize>(team.size())?, team.size());
    let (mut received, mut written, mut summed) = (vec![0; size], vec![0; size], vec![0; size]);
    for rank in 0..size {
        team.send_recv(&[name], rank, &mut received[rank..=rank], rank, 0)?;
        team.put(array.at(rank, team.rank()), &[name])?;
    }
    team.barrier()?;
    team.get(array.at(team.rank(), 0), &mut written)?;
    summed[team.rank()] = name;
    team.all_reduce(&mut summed, Op::Sum)?;
    assert_eq!((&received, &written), (&summed, &summed));
    Ok(summed)
}
