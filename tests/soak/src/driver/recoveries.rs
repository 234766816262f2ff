//! Jobs that lose several ranks and carry on: the survivors must come to the same decisions, and to the right ones.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::{Context, Result, bail, ensure};

use super::job::Job;
use super::{kills, lasting};
use crate::Options;
use crate::event::{Decision, Event, Phase};
use crate::plan::Plan;

/// The KiB of heap that a rank reserves, once, when it first throws away data that comes for a failed team.
const DRAIN: u64 = 16 << 10;

#[derive(Default)]
pub(super) struct Tally {
    pub(super) jobs: usize,
    /// By what was killed, and by what the rank with the timer was doing.
    rows: BTreeMap<(&'static str, Phase), usize>,
    decisions: usize,
    /// The gauges of the last long job.
    gauges: String,
}

/// What the ranks said at the end of one round.
#[derive(Default)]
struct Round {
    members: Vec<usize>,
    votes: BTreeMap<usize, bool>,
    /// An error that no revocation explains.
    error: Option<String>,
    /// Each with the ranks that came to it.
    decisions: BTreeMap<Decision, Vec<usize>>,
}

pub(super) fn run(plan: &Plan, options: &Options, tally: &mut Tally) -> Result<()> {
    let victims = BTreeSet::from_iter(plan.victims());
    Job::run(plan, &options.link, kills::PAUSES, |job| {
        let (mut phases, mut samples) = (vec![Phase::Init; plan.ranks], vec![Vec::new(); plan.ranks]);
        let mut rounds = BTreeMap::<usize, Round>::new();
        while let Some((rank, event)) = job.next_event()? {
            match event {
                Event::Entered(phase) => phases[rank] = phase,
                Event::Sample(mut sample) => {
                    sample[0] = sample[0].checked_sub(DRAIN).unwrap_or(sample[0]);
                    samples[rank].push(sample);
                }
                Event::Voted { round, members, vote, error } => {
                    let round = rounds.entry(round).or_default();
                    round.votes.insert(rank, vote);
                    (round.members, round.error) = (members, round.error.take().or(error));
                }
                Event::Decided(round, decision) => {
                    let round = rounds.entry(round).or_default();
                    round.decisions.entry(decision).or_default().push(rank);
                    round.check_unanimity()?;
                }
                _ => {}
            }
        }
        let status = job.finish()?;
        for (number, round) in &rounds {
            round.check(&victims).with_context(|| format!("in round {number}, among {:?}", round.members))?;
        }
        for (rank, phase) in phases.iter().enumerate() {
            ensure!(victims.contains(&rank) || *phase == Phase::Done, "rank {rank} ended in {phase:?}");
        }
        ensure!(status.success(), "the launcher ended with {status}");
        let output = job.output();
        let is_one_line_each = output.lines().count() == plan.kills.len()
            && output.lines().all(|line| line.ends_with("keep going"));
        ensure!(is_one_line_each, "it did not print just one line for each of {} losses", plan.kills.len());

        if plan.is_long {
            let of_survivors = (0..plan.ranks).filter(|rank| !victims.contains(rank));
            let table = lasting::judge(&Vec::from_iter(of_survivors.map(|rank| samples[rank].clone())))?;
            tally.gauges =
                format!("The last long job was {plan}, with {} kills.\n\n{table}", plan.kills.len());
        }
        for kill in &plan.kills {
            let what = match plan.hosts {
                None => "a rank, on one node",
                Some(_) if kill.takes_node => "a whole node",
                Some(_) => "a rank, on several nodes",
            };
            *tally.rows.entry((what, phases[kill.rank])).or_default() += 1;
        }
        tally.decisions += rounds.values().map(|round| round.decisions.len()).sum::<usize>();
        tally.jobs += 1;
        Ok(())
    })
}

impl Round {
    fn check_unanimity(&self) -> Result<()> {
        let agreements = self.decisions.keys().filter(|it| matches!(it, Decision::Agreed(_))).count();
        ensure!(
            agreements.max(self.decisions.len() - agreements) <= 1,
            "ranks disagree: {:?}",
            self.decisions
        );
        Ok(())
    }

    fn check(&self, victims: &BTreeSet<usize>) -> Result<()> {
        let Self { members, votes, error, decisions } = self;
        for (decision, deciders) in decisions {
            let is_right = match decision {
                // The vote of a rank that is killed may or may not count.
                Decision::Agreed(true) => {
                    let counts = |rank: &&usize| !victims.contains(rank) || deciders.contains(rank);
                    members.iter().filter(counts).all(|rank| votes.get(rank) == Some(&true))
                }
                Decision::Agreed(false) => votes.values().any(|vote| !vote),
                Decision::Shrunk { kept, lost } => {
                    ensure!(
                        lost.iter().all(|rank| victims.contains(rank)),
                        "{decision:?} gives up a healthy rank"
                    );
                    if let (Some(error), []) = (error, &lost[..]) {
                        bail!("{decision:?} has nobody lost, and yet a rank had got {error}");
                    }
                    kept.iter().eq(members.iter().filter(|rank| !lost.contains(rank)))
                        && kept.iter().all(|rank| votes.contains_key(rank))
                }
            };
            ensure!(is_right, "{decision:?} does not follow from the votes {votes:?}");
        }
        Ok(())
    }
}

impl Tally {
    pub(super) fn kills(&self) -> usize {
        self.rows.values().sum()
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { jobs, rows, decisions, gauges } = self;
        writeln!(
            f,
            "{} kills in {jobs} jobs, whose survivors came to {decisions} decisions:\n",
            self.kills()
        )?;
        writeln!(f, "| killed | when | kills |\n|---|---|---|")?;
        for ((what, phase), kills) in rows {
            writeln!(f, "| {what} | {phase} | {kills} |")?;
        }
        write!(f, "\n{gauges}")
    }
}

#[cfg(test)]
mod tests {
    use super::Decision::{Agreed, Shrunk};
    use super::*;

    #[test]
    fn only_one_decision_that_follows_from_the_votes_passes() {
        let passes = |votes: &[bool], decisions: &[Decision]| {
            let round = Round {
                members: vec![0, 1, 2],
                votes: votes.iter().copied().enumerate().collect(),
                error: None,
                decisions: decisions.iter().map(|decision| (decision.clone(), Vec::new())).collect(),
            };
            round.check_unanimity().and(round.check(&BTreeSet::from([2]))).is_ok()
        };
        let shrunk = |kept: &[usize], lost: &[usize]| Shrunk { kept: kept.into(), lost: lost.into() };
        assert!(passes(&[true; 3], &[Agreed(true), shrunk(&[0, 1], &[2])]));
        assert!(passes(&[true, true, false], &[Agreed(true)]));
        assert!(passes(&[true, true, false], &[Agreed(false)]));
        assert!(!passes(&[true, true, false], &[Agreed(true), Agreed(false)]));
        assert!(!passes(&[true; 3], &[Agreed(false)]));
        assert!(!passes(&[true, false, true], &[Agreed(true)]));
        assert!(!passes(&[true], &[Agreed(true)]));
        assert!(!passes(&[true; 3], &[shrunk(&[1, 0], &[2])]));
        assert!(!passes(&[true; 3], &[shrunk(&[0], &[1, 2])]));
    }
}
