//! Jobs that last through the soak: no call may fail, and what their ranks hold must stay flat.

use std::iter;

use anyhow::{Result, bail, ensure};

use super::job::{Job, Pauses};
use crate::Options;
use crate::event::{Event, GAUGES, Order, Sample};
use crate::plan::{Plan, STEPS};

/// Up to beyond the half second after which the library takes silence for a standstill.
const PAUSES: Pauses = Pauses { length: 100..1_000_000, gap: 20_000..2_000_000 };

/// A job goes on past its time until it has this many rounds to judge by.
const FEWEST_ROUNDS: usize = 40;

/// Runs the job until `is_over`, and gives its report. `round` follows the first that is not complete.
pub(super) fn run(
    plan: &Plan,
    options: &Options,
    is_over: &dyn Fn() -> bool,
    round: &mut usize,
) -> Result<String> {
    Job::run(plan, &options.link, PAUSES, |job| {
        let mut samples = vec![Vec::<Sample>::new(); plan.ranks];
        while let Some((rank, event)) = job.next_event()? {
            match event {
                Event::Failed(failure) => {
                    // Another rank's wrong result may be the cause, and its report on the way.
                    let rest = iter::from_fn(|| job.next_event().transpose()).find_map(Result::err);
                    let error = format!("rank {rank} got an error in {}", failure.text);
                    bail!(rest.map_or(error.clone(), |other| format!("{other:#}\nAnd {error}")));
                }
                Event::Sample(sample) => samples[rank].push(sample),
                _ => continue,
            }
            let rounds = samples.iter().map(Vec::len).min().unwrap_or(0);
            *round = plan.first_round + rounds;
            if rounds >= FEWEST_ROUNDS && is_over() {
                job.order(&Order::Stop);
            }
        }
        let status = job.finish()?;
        ensure!(status.success(), "it ended with {status}");
        ensure!(job.output().is_empty(), "it wrote something, although nothing was wrong");

        let (steps, pauses) = (samples[0].len() * STEPS, job.pause_count);
        judge(&samples)
            .map(|table| format!("The lasting {plan}: {steps} steps and {pauses} pauses.\n\n{table}"))
    })
}

/// Gives a table of the gauges, each for the rank in which it rose most, unless one of them grows.
pub(super) fn judge(samples: &[Vec<Sample>]) -> Result<String> {
    let mut table =
        "| gauge | medians of the four quarters | rise | allowed |\n|---|---|---|---|\n".to_owned();
    let mut growing = Vec::new();
    for (index, gauge) in GAUGES.iter().enumerate() {
        let of_rank = |samples: &Vec<Sample>| Vec::from_iter(samples.iter().map(|sample| sample[index]));
        let values = samples.iter().map(of_rank).max_by_key(|values| rise(values)).expect("a job has ranks");
        let (medians, rise) = ([0, 1, 2, 3].map(|index| median(quarter(&values, index))), rise(&values));
        table += &format!("| {} | {medians:?} | {rise} | {} |\n", gauge.name, gauge.slack);
        growing.extend((rise > gauge.slack as i64).then_some(gauge.name));
    }
    ensure!(growing.is_empty(), "these grow: {}\n{table}", growing.join("; "));
    Ok(table)
}

/// From the highest value of the second quarter to the median of the last. The first quarter is for what
/// comes into use only once. A steady leak rises by three eighths of its total.
fn rise(values: &[u64]) -> i64 {
    median(quarter(values, 3)) as i64 - quarter(values, 1).iter().copied().max().unwrap_or(0) as i64
}

fn quarter(values: &[u64], index: usize) -> &[u64] {
    &values[index * values.len() / 4..(index + 1) * values.len() / 4]
}

fn median(values: &[u64]) -> u64 {
    let mut sorted = values.to_vec();
    sorted.sort_unstable();
    sorted[sorted.len() / 2]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leak_in_one_rank_fails_and_warming_up_or_a_spike_does_not() {
        let with_descriptors = |count: fn(u64) -> u64| {
            let sample =
                |round| GAUGES.map(|gauge| if gauge.name == "descriptors" { count(round) } else { 7 });
            judge(&[vec![[7; GAUGES.len()]; 80], (0..80).map(sample).collect()])
        };
        let leak = with_descriptors(|round| 10 + round / 50).unwrap_err().to_string();
        assert!(leak.starts_with("these grow: descriptors\n"), "{leak}");
        assert!(with_descriptors(|round| 10 + round.min(30)).is_ok());
        assert!(with_descriptors(|round| if round == 79 { 90 } else { 10 }).is_ok());
    }
}
