//! unicomm's program in the comparison: what `peers/harness.h` describes, on the timing engine.

use anyhow::{Context, Result, bail};
use comm_cli::timing::{Buffers, Case, Harness, Operation, crowded_all_reduce};
use unicomm::Team;

/// The first argument with which this executable is a rank of a job, and not the comparison.
pub(crate) const FLAG: &str = "--as-rank";

/// Buffers are never smaller than this, so that they lie alike whichever sizes are timed.
const SMALLEST_BUFFERS: usize = 16 << 20;

/// How a case is named to the ranks.
pub(crate) fn argument(case: Case) -> String {
    format!("{}:{}", case.operation.name(), case.bytes)
}

fn parse(argument: &str) -> Option<Case> {
    let (operation, bytes) = argument.split_once(':')?;
    Some(Operation::named(operation)?.of(bytes.parse().ok()?))
}

pub(crate) fn run(arguments: &[String]) -> Result<()> {
    let world = unicomm::init()?;
    let mut lines = vec![format!("ranks {}", world.size())];
    match arguments {
        [mode] if mode == "start" => {}
        [mode] if mode == "crowded" => {
            let batches = crowded_all_reduce(&world)?;
            lines.extend(batches.iter().map(|seconds| format!("allreduce 8 crowded {:.4}", seconds * 1e6)));
        }
        [mode, cases @ ..] if mode == "cases" => {
            let cases = cases.iter().map(|case| parse(case).with_context(|| format!("`{case}` is no case")));
            lines.extend(time_cases(&world, &cases.collect::<Result<Vec<_>>>()?)?);
        }
        _ => bail!("{FLAG} takes `start`, `crowded` or `cases OPERATION:BYTES...`"),
    }
    // Printed last, as the peers' buffered output is, so that the launcher never wakes during a batch.
    if world.rank() == 0 {
        println!("{}", lines.join("\n"));
    }
    Ok(world.finalize()?)
}

fn time_cases(world: &Team, cases: &[Case]) -> Result<Vec<String>> {
    let mut harness = Harness::start(world)?;
    let mut buffers = Buffers::new(cases.iter().map(|case| case.bytes).fold(SMALLEST_BUFFERS, usize::max));
    let mut lines = Vec::new();
    for &case in cases {
        for batch in harness.measure(&mut buffers.prepare(world, case)?)? {
            let operations = batch.rounds as f64 * case.operation.per_round() as f64;
            let microseconds = batch.elapsed.as_secs_f64() * 1e6 / operations;
            let (name, placement) = (case.operation.name(), batch.placement.name());
            lines.push(format!("{name} {} {placement} {microseconds:.4}", case.bytes));
        }
    }
    Ok(lines)
}
