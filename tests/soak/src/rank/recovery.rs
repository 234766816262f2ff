//! A rank of a job that carries on: after each round it agrees with the others, shrinks its team, or does both.

use unicomm::{Error, Result, Team};

use super::reporter::Reporter;
use super::{gauges, round};
use crate::event::{Decision, Event, Phase};
use crate::plan::{LONG_ROUNDS, Moment, Plan, SHORT_STEPS};

/// What each rank of a long job holds during a round, so that it shows if a dead rank's memory is kept.
const BALLAST: usize = 2 << 20;

/// Gives the last team, which has lost all the plan's victims and has then had a round without an error.
pub(super) fn run(mut team: Team, plan: &Plan, reporter: &Reporter, switch_points: &[usize]) -> Result<Team> {
    let mut members = Vec::from_iter(0..team.size());
    for other in (0..team.size()).filter(|_| plan.is_long) {
        // Connections that were made later would look like a leak.
        let (to, from) =
            ((team.rank() + other) % team.size(), (team.rank() + team.size() - other) % team.size());
        team.send_recv(&[0_u8], to, &mut [0], from, 0)?;
    }
    // No rank is killed before all have come this far.
    team.agree(true)?;

    for number in 0.. {
        let mut random = plan.random(&[number, usize::MAX]);
        let is_last = !plan.victims().any(|victim| members.contains(&victim))
            && (!plan.is_long || number >= LONG_ROUNDS);
        let (revoker, objector) = (random.below(5 * team.size()), random.below(4 * team.size()));
        let is_revoked = revoker < team.size() && !is_last;
        let revokes = is_revoked && revoker == team.rank();
        let steps = [SHORT_STEPS, random.below(SHORT_STEPS)][usize::from(revokes)];
        let (agrees, shrinks_anyway) = (!random.one_in(3), plan.is_long || random.one_in(2));

        reporter.begin_round(number);
        let outcome = weigh(&team, plan, reporter)
            .and_then(|_ballast| round::run(&team, plan, reporter, switch_points, (number, steps)));
        if is_last {
            return outcome.map(|()| team);
        }
        if let Err(error) = &outcome {
            assert!(matches!(error, Error::PeerLost { .. } | Error::Revoked { .. }), "{error:?}");
        }
        if outcome.is_err() || revokes {
            team.revoke();
        }

        let in_job = |ranks: Vec<usize>| Vec::from_iter(ranks.into_iter().map(|rank| members[rank]));
        let vote = outcome.is_ok() && !revokes && objector != team.rank();
        let error = outcome.err().filter(|_| !is_revoked).map(|error| format!("{error:?}"));
        reporter.tell(&Event::Voted { round: number, members: members.clone(), vote, error });
        if agrees {
            reporter.enter(Phase::Agree);
            reporter.reach(Moment::Agree);
            let flag = team.agree(vote)?;
            reporter.enter(Phase::Work);
            reporter.tell(&Event::Decided(number, Decision::Agreed(flag)));
            if flag && !shrinks_anyway {
                continue;
            }
        }
        reporter.enter(Phase::Shrink);
        reporter.reach(Moment::Shrink);
        let shrunk = team.shrink()?;
        reporter.enter(Phase::Work);
        let kept = (0..shrunk.size()).map(|rank| shrunk.translate(rank, &team).expect("an old member"));
        let (kept, lost) = (in_job(kept.collect()), in_job(team.lost()));
        assert_eq!(kept[shrunk.rank()], members[team.rank()], "the rank in the shrunk team");
        reporter.tell(&Event::Decided(number, Decision::Shrunk { kept: kept.clone(), lost }));
        (team, members) = (shrunk, kept);
    }
    unreachable!("there is always another round")
}

/// In a long job: reads the gauges once every rank has dropped the old team, and takes the ballast.
fn weigh(team: &Team, plan: &Plan, reporter: &Reporter) -> Result<Option<unicomm::Symmetric<u8>>> {
    if !plan.is_long {
        return Ok(None);
    }
    team.barrier()?;
    reporter.tell(&Event::Sample(gauges::read()));
    let ballast = team.alloc(BALLAST)?;
    team.put(ballast.at(team.rank(), 0), &vec![1; BALLAST])?;
    Ok(Some(ballast))
}
