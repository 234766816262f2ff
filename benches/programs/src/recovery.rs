//! Times how soon the ranks of one node are back in a working team after one of them is killed.
//!
//!     cargo run --release -p programs --bin recovery -- [RANKS]
//!
//! The job begins with enough ranks for `RANKS`, 64 by default, to outlive all the kills. The time runs from just
//! before a kill until the last survivor has shrunk the team and finished an all-reduce in the new one.

use std::time::Duration;
use std::{env, thread};

use rustix::process::{Signal, getpid, kill_process};
use rustix::time::{ClockId, clock_gettime};
use unicomm::{Config, Error, Op, Result, Team};

/// For each of the cases.
const KILLS: usize = 9;

/// What the survivors are doing at the kill, and whether the victim takes part until then.
const CASES: [(&str, bool); 2] =
    [("asleep in a collective", false), ("in one collective after another", true)];

/// The nanoseconds from the choice of a victim to its kill.
const NOTICE: u64 = 100_000_000;

fn main() -> Result<()> {
    let ranks = env::args().nth(1).map_or(Ok(64), |text| text.parse::<u16>());
    let ranks =
        ranks.ok().filter(|&ranks| ranks > 0).ok_or_else(|| Error::other("usage: recovery [RANKS]"))?;
    let mut team = Config::new().keep_going(true).ranks(usize::from(ranks) + KILLS * CASES.len()).init()?;
    let mut times = CASES.map(|_| Vec::new());
    for (round, case) in (0..KILLS * CASES.len()).map(|round| (round, round % CASES.len())) {
        let time;
        (team, time) = lose(&team, round * 7 % team.size(), CASES[case].1)?;
        times[case].push(time);
    }
    if team.rank() == 0 {
        println!("| {ranks} or more survivors | least | median | most |\n|---|---|---|---|");
        for ((name, _), mut times) in CASES.into_iter().zip(times) {
            times.sort_unstable();
            println!("| {name} | {:.1?} | {:.1?} | {:.1?} |", times[0], times[KILLS / 2], times[KILLS - 1]);
        }
    }
    team.finalize()
}

/// Gives the team without `victim`, and the time that it took to get it.
fn lose(team: &Team, victim: usize, is_busy: bool) -> Result<(Team, Duration)> {
    let mut killed_at = [now() + NOTICE];
    team.all_reduce(&mut killed_at, Op::Max)?;
    let error = loop {
        if team.rank() == victim && (!is_busy || now() >= killed_at[0]) {
            thread::sleep(Duration::from_nanos(killed_at[0].saturating_sub(now())));
            kill_process(getpid(), Signal::KILL).map_err(Error::other)?;
        }
        if let Err(error) = team.all_reduce(&mut [1_u64], Op::Sum) {
            break error;
        }
    };
    assert!(matches!(error, Error::PeerLost { rank, .. } if rank == victim), "{error}");

    let (survivors, mut count) = (team.shrink()?, [1]);
    survivors.all_reduce(&mut count, Op::Sum)?;
    let mut back_at = [now()];
    assert_eq!(count, [team.size() - 1]);
    survivors.all_reduce(&mut back_at, Op::Max)?;
    Ok((survivors, Duration::from_nanos(back_at[0] - killed_at[0])))
}

/// In nanoseconds, on a clock that all processes of the node share.
fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
