//! Checks and times each case. The libraries take turns batch by batch, and the run passes over all cases
//! several times, so that a change in the machine's state reaches all of them alike.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use comm_cli::timing::{Boundary, Buffers, Case, Rounds, Timer, Turn};
use unicomm::Result;

use super::arguments::Device;
use super::job::{Failure, Group, Job};
use super::plan::Plan;
use super::progress::Progress;
use super::record::Measurement;
use super::rows::FEWEST_BATCHES;

/// The time for which a pass should stay with each case, at least.
const VISIT: Duration = Duration::from_millis(130);

/// What is known of one case so far, on the ranks that run it.
#[derive(Clone)]
struct Tally {
    /// The rounds in a batch of each library.
    rounds: [u64; 2],
    turns: Vec<Turn>,
}

/// A rank's means to run the cases of one group.
struct Stage<'a> {
    group: &'a Group,
    timer: Timer<'a>,
}

/// The results are complete on rank 0 alone. Collective.
pub(super) fn measure(job: &Job, plan: &Plan) -> Result<Vec<Measurement>, Failure> {
    let world = &job.world.team;
    let mut everybody = Stage::new(&job.world);
    if plan.device == Device::Host {
        everybody.timer.pin()?;
    }
    let mut pair = job.pair(plan).map(Stage::new);
    let bytes = if plan.device == Device::Host { plan.buffer_bytes } else { 0 };
    let mut buffers = [bytes, job.world.mpi().map_or(0, |_| bytes)].map(Buffers::holding);

    let passes = (plan.time.div_duration_f64(VISIT) as usize / plan.cases.len()).max(1);
    let visits = passes * plan.cases.len();
    let mut tallies = vec![Tally { rounds: [1; 2], turns: Vec::new() }; plan.cases.len()];
    let mut progress =
        (world.rank() == 0).then(|| Progress::start(plan.cases.len(), world.size(), plan.time));
    let end = Instant::now() + plan.time;
    for (visit, (index, &case)) in plan.cases.iter().enumerate().cycle().take(visits).enumerate() {
        if let Some(progress) = &mut progress {
            progress.show(visit as f64 / visits as f64, case);
        }
        let share = end.saturating_duration_since(Instant::now()).div_f64((visits - visit) as f64);
        let (until, is_last) = (Instant::now() + share, visits - visit <= plan.cases.len());
        let stage = if case.operation.is_pairwise() && world.size() > 2 {
            pair.as_mut()
        } else {
            Some(&mut everybody)
        };
        let fault = stage.as_ref().map_or(Ok(None), |stage| stage.check(case, &mut buffers))?;
        job.agree(fault.map_or(Ok(()), |(library, fault)| {
            Err(format!("{library} gave a wrong result in {case} on rank {}: {fault}", world.rank()))
        }))?;
        if let Some(stage) = stage {
            stage.time(case, &mut buffers, &mut tallies[index], until, is_last)?;
        }
    }
    drop(progress);
    Ok(collect(job, plan, tallies)?)
}

impl<'a> Stage<'a> {
    fn new(group: &'a Group) -> Self {
        Self { group, timer: Timer::new(&group.team, group.mpi()) }
    }

    /// The library that gave this rank a wrong result, and what was wrong.
    fn check(&self, case: Case, [ours, theirs]: &mut [Buffers; 2]) -> Result<Option<(&'static str, String)>> {
        let fault = match &self.group.gpu {
            Some(gpu) => gpu.check(case)?,
            None => ours.check(&self.group.team, case)?,
        };
        let mpi = self.group.mpi().filter(|_| !case.operation.is_one_sided());
        let their_fault = mpi.map_or(Ok(None), |mpi| theirs.check(&mpi, case))?;
        self.timer.settle()?;
        Ok(fault.map(|fault| ("unicomm", fault)).or(their_fault.map(|fault| ("MPI", fault))))
    }

    fn time(
        &mut self,
        case: Case,
        [ours, theirs]: &mut [Buffers; 2],
        tally: &mut Tally,
        until: Instant,
        is_last: bool,
    ) -> Result<()> {
        let Group { team, gpu, .. } = self.group;
        let mpi = self.group.mpi().filter(|_| !case.operation.is_one_sided());
        let mut contenders: Vec<Rounds<'_>> = vec![match gpu {
            Some(gpu) => gpu.prepare(case)?,
            None => ours.prepare(team, case)?,
        }];
        // A symmetric array is new, and its first use maps its pages.
        contenders[0].run(1)?;
        contenders.extend(mpi.as_ref().map(|mpi| theirs.prepare(mpi, case)).transpose()?);

        loop {
            tally.turns.push(self.timer.turn(&mut contenders, &mut tally.rounds)?);
            let mut is_due = [u8::from(Instant::now() >= until)];
            team.broadcast(&mut is_due, 0)?;
            if is_due == [1] && (!is_last || tally.turns.len() >= FEWEST_BATCHES) {
                return Ok(());
            }
        }
    }
}

/// Summarizes the tallies, and brings rank 0 those of a pair that it is not in.
fn collect(job: &Job, plan: &Plan, tallies: Vec<Tally>) -> Result<Vec<Measurement>> {
    let world = &job.world.team;
    let boundary = Boundary::among(
        tallies.iter().flat_map(|tally| &tally.turns).filter_map(|turn| turn.crossing).collect(),
    );
    let mut results = Vec::new();
    for (&case, tally) in plan.cases.iter().zip(tallies) {
        let mut by_placement = BTreeMap::<_, Vec<_>>::new();
        for turn in tally.turns {
            by_placement
                .entry(boundary.zip(turn.crossing).map(|(boundary, crossing)| boundary.placement(crossing)))
                .or_default()
                .push(turn);
        }
        let mut own = Vec::new();
        for (placement, turns) in by_placement {
            let contenders = 0..turns[0].seconds.len();
            own.extend(contenders.map(|contender| Measurement::of(case, contender, placement, &turns)));
        }
        match plan.pair.filter(|pair| case.operation.is_pairwise() && pair[0] != 0) {
            Some([first, _]) if world.rank() == first => job.tell_first(&own)?,
            Some([first, _]) if world.rank() == 0 => own = job.hear(first)?,
            _ => {}
        }
        results.extend(own);
    }
    Ok(results)
}
