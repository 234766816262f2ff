//! A round: random steps on the world and on teams that come and go.

use comm_test::random::Random;
use unicomm::{Result, Team};

use super::arrays::Arrays;
use super::reporter::Reporter;
use super::step::Step;
use super::{atomics, collectives, messages, teams};
use crate::plan::{Moment, Plan, STEPS};

const MOST_SPLITS: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Messages,
    Collectives,
    Array,
    Atomics,
    Lock,
    Split,
    EndTeam,
}

/// This rank's part in the world, or in one of the teams that a split has made.
struct Membership {
    /// `None` for the world, which outlives the round.
    team: Option<Team>,
    /// The ranks in the job.
    members: Vec<usize>,
    arrays: Arrays,
}

pub(super) fn run(
    world: &Team,
    plan: &Plan,
    reporter: &Reporter,
    switch_points: &[usize],
    (round, steps): (usize, usize),
) -> Result<()> {
    let join = |team, members| Membership { team, members, arrays: Arrays::default() };
    // Every rank has an entry for each split, which is `None` if that left it out. A step runs in all
    // teams of one split at once.
    let mut splits = vec![Some(join(None, Vec::from_iter(0..world.size())))];
    let mut random = plan.random(&[round]);
    for index in 0..steps {
        let (chosen, key) = (random.below(splits.len()), random.key());
        let kind = match random.below(20) {
            0..2 if splits.len() <= MOST_SPLITS => Kind::Split,
            2 if chosen > 0 => Kind::EndTeam,
            0..7 => Kind::Messages,
            7..13 => Kind::Collectives,
            13..18 => Kind::Array,
            18 => Kind::Atomics,
            _ => Kind::Lock,
        };
        reporter.reach(Moment::Step(index));
        let mut made = None;
        if let Some(Membership { team: own_team, members, arrays }) = &mut splits[chosen] {
            reporter.set_place(format!("round {round}, step {index}, {kind:?} among ranks {members:?}"));
            let mut step = Step {
                team: own_team.as_ref().unwrap_or(world),
                number: round * STEPS + index,
                shared: Random::new(&[key, members[0]]),
                own: Random::new(&[key, members[0], world.rank()]),
                switch_points,
            };
            step.dawdle();
            let outcome = match kind {
                Kind::Messages => messages::run(&mut step),
                Kind::Collectives => collectives::run(&mut step),
                Kind::Array => arrays.run(&mut step),
                Kind::Atomics => atomics::update_words(&mut step),
                Kind::Lock => atomics::count_under_lock(&mut step),
                Kind::Split => teams::split(&mut step, members, world).map(|team| made = team),
                Kind::EndTeam if step.shared.one_in(2) => own_team.take().map_or(Ok(()), Team::finalize),
                Kind::EndTeam => Ok(()),
            };
            outcome.inspect_err(|error| reporter.fail(error, members))?;
        }
        match kind {
            Kind::Split => splits.push(made.map(|(team, members)| join(Some(team), members))),
            Kind::EndTeam => drop(splits.remove(chosen)),
            _ => {}
        }
    }
    reporter.set_place(format!("the end of round {round}"));
    Ok(())
}
