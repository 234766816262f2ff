//! What the ranks are doing when the fault strikes. Every result that comes with `Ok` is checked.

use unicomm::{Cmp, Error, Op, Signal, Team};

use crate::rank::{Part, Stop};
use crate::{RANKS, VICTIM, disagreements, journal};

/// Enough for every protocol for long data.
pub(crate) const LONG: usize = 2 << 20;
/// Enough to be caught halfway.
pub(crate) const LARGE: usize = 8 << 20;

pub(crate) fn run(part: &Part<'_>, team: &Team, operation: &str) -> Result<(), Stop> {
    let (me, others) = (part.me, (0..RANKS).filter(|&rank| rank != VICTIM));
    assert_eq!((team.rank(), team.size()), (me, RANKS));
    match operation {
        "init" | "init-with-mpi" => {}
        "finalize" => team.barrier()?,
        _ if part.fault.starts_with("other-") => disagreements::run(part, team, operation)?,
        "recv" => {
            part.ready(Some(team))?;
            if me == VICTIM {
                others.clone().try_for_each(|rank| team.send(&[rank], rank, 0))?;
            } else {
                let mut got = [usize::MAX];
                team.recv(&mut got, VICTIM, 0)?;
                assert_eq!(got, [me]);
            }
        }
        "send" => {
            let mut data = vec![me as u8; LONG];
            part.ready(Some(team))?;
            if me != VICTIM {
                team.send(&data, VICTIM, 0)?;
            }
            for rank in others.filter(|_| me == VICTIM) {
                team.recv(&mut data, rank, 0)?;
                assert!(data == vec![rank as u8; LONG]);
            }
        }
        "barrier" => {
            part.ready(Some(team))?;
            team.barrier()?;
            assert!(journal::has("cue"), "the barrier did not wait for the victim");
        }
        "all-reduce" => {
            let mut data = vec![1_u64 << me; 1 << 14];
            part.ready(Some(team))?;
            team.all_reduce(&mut data, Op::Sum)?;
            assert!(data == vec![(1 << RANKS) - 1; data.len()]);
        }
        "flag" => {
            let (inbox, flag) = (team.alloc::<usize>(1)?, team.alloc_atomic::<u64>(1)?);
            part.ready(Some(team))?;
            for rank in (0..RANKS).filter(|_| me == VICTIM) {
                team.put_signal(inbox.at(rank, 0), &[rank + 1], flag.at(rank, 0), Signal::Set(1))?;
            }
            team.wait_until(flag.at(me, 0), Cmp::Eq, 1)?;
            let mut got = [0];
            team.get(inbox.at(me, 0), &mut got)?;
            assert_eq!(got, [me + 1]);
            team.barrier()?;
        }
        "lock" => lock(part, team)?,
        "alloc" => {
            part.ready(Some(team))?;
            let error = team.alloc::<u8>(32 << 20).expect_err("the victim has no room");
            team.alloc::<u8>(64)?;
            team.barrier()?;
            return Err(error.into());
        }
        "no-finalize" => no_finalize(part, team)?,
        "last-words" => last_words(part, team)?,
        _ => transfer(part, team, operation)?,
    }
    Ok(())
}

/// The victim holds the lock while the others ask for it.
fn lock(part: &Part<'_>, team: &Team) -> Result<(), Stop> {
    let lock = team.alloc_lock()?;
    if part.me == VICTIM {
        team.with_lock(&lock, || Ok(part.ready(Some(team))))??;
    } else {
        journal::wait_for(&format!("ready {VICTIM}"));
        part.ready(Some(team))?;
        team.with_lock(&lock, || {
            assert!(journal::has("cue") && part.fault != "exits", "two ranks hold the lock");
            Ok(())
        })?;
    }
    // A holder that panics or returns passes the lock on, and is missed here.
    Ok(team.barrier()?)
}

/// The victim sends to rank 0, which the stage has stopped, and ends. All of it must arrive.
fn last_words(part: &Part<'_>, team: &Team) -> Result<(), Stop> {
    const WORDS: u8 = 12;
    let aside = team.duplicate()?;
    let word = |index| vec![index; 12 << 10];
    part.announce(Some(team));
    journal::wait_for("cue");
    if part.me == VICTIM {
        (0..WORDS).try_for_each(|index| team.send(&word(index), 0, 0))?;
        part.ready(Some(team))?;
    } else if part.me == 0 {
        // A socket that has been closed answers this with a reset, and drops what it has yet to send.
        let sent = aside.send(&[0_u8], VICTIM, 0);
        assert!(matches!(sent, Ok(()) | Err(Error::PeerLost { rank: VICTIM, .. })), "{sent:?}");
        for index in 0..WORDS {
            let mut got = word(u8::MAX);
            team.recv(&mut got, VICTIM, 0)?;
            assert!(got == word(index));
        }
    }
    Ok(())
}

/// Every rank ends with status 0 and without finalizing, while the stage has stopped rank 0 for long.
///
/// The victim sends rank 0 more than its kernel takes, and all of it must arrive. Ranks 1 and 3 must hear of the
/// victim's end meanwhile. They then end too, each with data from the other that it never reads.
fn no_finalize(part: &Part<'_>, team: &Team) -> Result<(), Stop> {
    // An inbox on one node holds this many too.
    const WORDS: usize = 150;
    let (aside, array, word) = (team.duplicate()?, team.alloc::<usize>(256)?, |index| [index; 256]);
    // Every pair is connected beforehand.
    for rank in 0..RANKS {
        team.send(&[part.me], rank, 1)?;
    }
    (0..RANKS).try_for_each(|rank| team.recv(&mut [0_usize], rank, 1).map(drop))?;
    part.announce(Some(team));
    journal::wait_for("cue");
    if part.me == VICTIM {
        (0..WORDS).try_for_each(|index| team.send(&word(index), 0, 0))?;
        team.put(array.at(0, 0), &word(WORDS))?;
        team.send(&word(WORDS), 0, 0)?;
    } else if part.me == 0 {
        team.send(&[0_u8], VICTIM, 0)?;
        let mut got = word(usize::MAX);
        for index in 0..=WORDS {
            team.recv(&mut got, VICTIM, 0)?;
            assert_eq!(got, word(index));
        }
        got.fill(0);
        team.get(array.at(0, 0), &mut got)?;
        assert_eq!(got, word(WORDS));
    } else {
        (0..WORDS).try_for_each(|index| team.send(&word(index), RANKS - part.me, 0))?;
        let heard = aside.recv(&mut [0_u8], VICTIM, 0);
        assert!(matches!(heard, Err(Error::PeerLost { rank: VICTIM, .. })), "{heard:?}");
        assert!(!journal::has("continued"), "the victim's end was kept secret while it waited for rank 0");
        journal::note(&format!("sent {}", part.me));
        journal::wait_for(&format!("sent {}", RANKS - part.me));
    }
    journal::note(&format!("outcome {} operation Ok -", part.me));
    if part.fault == "exits" { std::process::exit(0) } else { Err(Stop::ReturnsEarly) }
}

/// Moves large data between rank 0 and the victim, round after round, until the stage has seen a buffer half
/// filled and has struck.
fn transfer(part: &Part<'_>, team: &Team, operation: &str) -> Result<(), Stop> {
    let me = part.me;
    let (from, to) = match operation {
        "mid-send" | "mid-put" => (0, VICTIM),
        "mid-recv" | "mid-get" | "mid-broadcast" => (VICTIM, 0),
        _ => panic!("there is no operation {operation:?}"),
    };
    let array = team.alloc::<u8>(if matches!(operation, "mid-put" | "mid-get") { LARGE } else { 0 })?;
    let (mut data, mut expected) = (vec![0_u8; LARGE], vec![0_u8; LARGE]);
    if me == to {
        let target = if operation == "mid-put" { array.as_mut_ptr() } else { data.as_mut_ptr() };
        journal::note(&format!("target {me} {}", target.addr()));
    }
    part.announce(Some(team));
    for round in (1..=u8::MAX).cycle() {
        if me == from {
            data.fill(round);
        }
        match operation {
            "mid-broadcast" => team.broadcast(&mut data, from)?,
            "mid-put" | "mid-get" => {
                if me == from {
                    team.put(array.at(VICTIM, 0), &data)?;
                }
                team.barrier()?;
                if me == to {
                    team.get(array.at(VICTIM, 0), &mut data)?;
                }
            }
            _ if me == from => team.send(&data, to, 0)?,
            _ if me == to => drop(team.recv(&mut data, from, 0)?),
            _ => {}
        }
        if me == to {
            expected.fill(round);
            assert!(data == expected, "round {round} gave wrong data with Ok");
        }
        let mut is_over = [u8::from(journal::has("cue"))];
        team.all_reduce(&mut is_over, Op::Min)?;
        if is_over == [1] {
            break;
        }
    }
    Ok(())
}
