//! Jobs that lose a rank: every other rank must soon get `PeerLost` for it, or finish.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::job::{Job, Pauses};
use crate::Options;
use crate::event::{self, Event, Failure, Phase};
use crate::plan::Plan;

/// Short, since they add to the time that a rank takes to notice the kill.
pub(super) const PAUSES: Pauses = Pauses { length: 100..20_000, gap: 2000..200_000 };

#[derive(Default)]
pub(super) struct Tally {
    /// By the number of nodes and by what the killed rank was doing.
    rows: BTreeMap<(usize, Phase), Row>,
}

#[derive(Default)]
struct Row {
    kills: usize,
    /// The time from the kill to each `PeerLost`, with the job.
    delays: Vec<(Duration, usize)>,
}

pub(super) fn run(plan: &Plan, options: &Options, tally: &mut Tally) -> Result<()> {
    let victim = plan.kills.first().context("the job has no kill")?.rank;
    Job::run(plan, &options.link, PAUSES, |job| {
        let (mut phases, mut failures, mut killed_at) =
            (vec![Phase::Init; plan.ranks], BTreeMap::new(), None);
        while let Some((rank, event)) = job.next_event()? {
            match event {
                Event::Entered(phase) => phases[rank] = phase,
                Event::Doomed(time) => killed_at = Some(time),
                Event::Failed(failure) => drop(failures.insert(rank, failure)),
                _ => {
                    let is_late = killed_at.is_some_and(|time| event::now() > time + options.within);
                    ensure!(!is_late, "rank {rank} goes on with the world's collectives after the kill");
                }
            }
        }
        let status = job.finish()?;
        let Some(killed_at) = killed_at else {
            bail!("it ended before the kill, with {status}: {failures:#?}")
        };
        ensure!(
            status.code() == Some(128 + libc::SIGKILL),
            "the launcher ended with {status}, not the kill's"
        );

        let row = tally.rows.entry((1 + usize::from(plan.hosts.is_some()), phases[victim])).or_default();
        row.kills += 1;
        for (rank, &phase) in phases.iter().enumerate() {
            if let Some(failure) = failures.get(&rank) {
                let delay =
                    judge(failure, (victim, killed_at), &failures, options.within).with_context(|| {
                        format!("rank {victim} was killed, and rank {rank} got, in {}", failure.text)
                    })?;
                row.delays.push((delay, plan.job));
            } else if rank != victim {
                ensure!(phase == Phase::Done, "rank {rank} ended in {phase:?} with no error");
                ensure!(phases[victim] >= Phase::Finalize, "rank {rank} finalized without rank {victim}");
            }
        }
        Ok(())
    })
}

/// Gives the time from the kill to the failure, if that is what it should be.
fn judge(
    failure: &Failure,
    (victim, killed_at): (usize, Duration),
    failures: &BTreeMap<usize, Failure>,
    limit: Duration,
) -> Result<Duration> {
    let delay = failure.time.checked_sub(killed_at).context("that was before the kill")?;
    let lost = failure.lost.context("that is not PeerLost")?;
    // The error counts ranks within its team, so in one without the victim it names a member that gave up.
    let is_named_well =
        if failure.members.contains(&victim) { lost == victim } else { failures.contains_key(&lost) };
    ensure!(is_named_well, "that names the wrong rank");
    ensure!(delay <= limit, "that took {delay:.2?}, and --within allows {limit:?}");
    Ok(delay)
}

impl Tally {
    pub(super) fn kills(&self) -> usize {
        self.rows.values().map(|row| row.kills).sum()
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.rows.is_empty() {
            return Ok(());
        }
        writeln!(f, "{} kills, and the time from each to the other ranks' PeerLost:\n", self.kills())?;
        writeln!(
            f,
            "| nodes | killed | kills | errors | median | slowest | in job |\n|---|---|---|---|---|---|---|"
        )?;
        for ((nodes, phase), Row { kills, delays }) in &self.rows {
            write!(f, "| {nodes} | {phase} | {kills} | {} |", delays.len())?;
            let mut delays = delays.clone();
            delays.sort_unstable();
            match delays.get(delays.len() / 2).zip(delays.last()) {
                Some(((median, _), (slowest, job))) => {
                    writeln!(f, " {median:.1?} | {slowest:.1?} | {job} |")?
                }
                None => writeln!(f, " | | |")?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_timely_peer_lost_with_the_first_cause_passes() {
        let failure = |seconds, lost, members: &[usize]| Failure {
            time: Duration::from_secs(seconds),
            lost,
            members: members.into(),
            text: String::new(),
        };
        let others = BTreeMap::from([(1, failure(10, Some(3), &[1, 3]))]);
        let passes =
            |failure| judge(&failure, (3, Duration::from_secs(10)), &others, Duration::from_secs(1)).is_ok();
        assert!(passes(failure(11, Some(3), &[0, 1, 3])));
        assert!(passes(failure(11, Some(1), &[0, 1, 2])));
        assert!(!passes(failure(11, Some(1), &[0, 1, 3])));
        assert!(!passes(failure(11, Some(2), &[0, 1, 2])));
        assert!(!passes(failure(11, None, &[0, 3])));
        assert!(!passes(failure(9, Some(3), &[0, 3])));
        assert!(!passes(failure(12, Some(3), &[0, 3])));
    }
}
