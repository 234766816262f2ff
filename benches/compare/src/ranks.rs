//! unicomm's program in the comparison: what `peers/harness.h` describes, on the timing engine.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};
use comm_cli::timing::{Buffers, Case, Harness, Operation, Placement, Timer};
use rustix::time::{ClockId, clock_gettime};
use unicomm::Team;

use crate::matching;
use crate::samples::FEWEST;

/// The first argument with which this executable is a rank of a job, and not the comparison.
pub(crate) const FLAG: &str = "--as-rank";

/// Buffers are never smaller than this, so that they lie alike whichever sizes are timed.
const SMALLEST_BUFFERS: usize = 16 << 20;

/// The rounds over which the bytes that leave a node are counted.
const COUNTED_ROUNDS: u64 = 16;

/// How long a rank is idle before its use of the processor counts, and how long each sample is.
const SETTLING: Duration = Duration::from_millis(100);
const IDLE_SAMPLE: Duration = Duration::from_millis(300);

/// How a case is named to the ranks.
pub(crate) fn argument(case: Case) -> String {
    format!("{}:{}", case.operation.name(), case.bytes)
}

fn parse(arguments: &[String]) -> Result<Vec<Case>> {
    let case = |(operation, bytes): (&str, &str)| Some(Operation::named(operation)?.of(bytes.parse().ok()?));
    arguments
        .iter()
        .map(|it| it.split_once(':').and_then(case).with_context(|| format!("`{it}` is no case")))
        .collect()
}

/// What a program prints for a batch whose rounds each took `seconds`.
fn line(case: Case, placement: Placement, seconds: f64) -> String {
    let microseconds = seconds * 1e6 / case.operation.per_round() as f64;
    format!("{} {} {} {microseconds:.4}", case.operation.name(), case.bytes, placement.name())
}

pub(crate) fn run(arguments: &[String]) -> Result<()> {
    let world = unicomm::init()?;
    let mut lines = vec![format!("ranks {}", world.size())];
    match arguments {
        [mode] if mode == "start" => {}
        [mode, directory, cases @ ..] if mode == "calls" => {
            lines.extend(time_calls(&world, directory.as_ref(), cases)?)
        }
        [mode] if mode == "matching" => lines.extend(matching::matching(&world)?),
        [mode] if mode == "idle" => lines.extend(idle(&world)?),
        [mode, cases @ ..] if mode == "cases" => {
            lines.extend(time_cases(&world, Harness::start(&world)?, cases)?)
        }
        [mode, directory, cases @ ..] if mode == "across" => {
            lines.extend(time_cases(&world, Harness::across(&world, directory.as_ref())?, cases)?);
        }
        [mode, directory, cases @ ..] if mode == "patterns" => {
            lines.extend(crate::patterns::time_cases(&world, directory.as_ref(), cases)?);
        }
        _ => bail!(
            "{FLAG} takes `start`, `matching`, `idle`, or `cases`, `calls DIRECTORY` or `across DIRECTORY` and OPERATION:BYTES..."
        ),
    }
    // Printed last, as the peers' buffered output is, so that the launcher never wakes during a batch.
    if world.rank() == 0 {
        println!("{}", lines.join("\n"));
    }
    Ok(world.finalize()?)
}

fn time_cases(world: &Team, mut harness: Harness, cases: &[String]) -> Result<Vec<String>> {
    let cases = parse(cases)?;
    let mut buffers = Buffers::new(cases.iter().map(|case| case.bytes).fold(SMALLEST_BUFFERS, usize::max));
    if env::var_os("COMPARE_ONE_PLACEMENT").is_some() {
        harness.pool_placements();
    }
    if env::var_os("COMPARE_UNALIGNED").is_some() {
        buffers = buffers.offset(4);
    }
    let mut lines = Vec::new();
    for case in cases {
        let mut work = buffers.prepare(world, case)?;
        let batches = harness.measure(&mut work)?;
        if let Some(counter) = env::var_os("COMPARE_SENT_BYTES") {
            let read = || anyhow::Ok(fs::read_to_string(&counter)?.trim().parse::<u64>()?);
            let before = read()?;
            harness.batch(&mut work, COUNTED_ROUNDS)?;
            lines.push(format!(
                "sent {} {} {}",
                case.operation.name(),
                case.bytes,
                (read()? - before) / COUNTED_ROUNDS
            ));
        }
        lines.extend(
            batches.iter().map(|it| line(case, it.placement, it.elapsed.as_secs_f64() / it.rounds as f64)),
        );
    }
    Ok(lines)
}

/// What `peers/calls.h` does. It also checks each case's result.
fn time_calls(world: &Team, directory: &Path, cases: &[String]) -> Result<Vec<String>> {
    let (cases, mut lines) = (parse(cases)?, Vec::new());
    let mut buffers =
        Buffers::holding(cases.iter().map(|case| case.buffer_bytes(world.size())).fold(0, usize::max));
    let mut harness = match (world.size(), world.topology().node_count()) {
        (2, 1) => Some(Harness::start(world)?),
        (2, _) => Some(Harness::across(world, directory)?),
        _ => None,
    };
    harness
        .iter_mut()
        .filter(|_| env::var_os("COMPARE_ONE_PLACEMENT").is_some())
        .for_each(Harness::pool_placements);
    for case in cases {
        if let Some(fault) = buffers.check(world, case)? {
            bail!("{case} gave a wrong result: {fault}");
        }
        let mut work = buffers.prepare(world, case)?;
        match &mut harness {
            Some(harness) => {
                // As the peers' batches do. A rank that has finished then goes on serving the other's calls.
                let batches = harness.measure(&mut work.then(|| world.barrier()))?.into_iter();
                lines.extend(
                    batches.map(|it| line(case, it.placement, it.elapsed.as_secs_f64() / it.rounds as f64)),
                );
            }
            None => {
                let batches = Timer::new(world, None).measure(&mut work)?.into_iter();
                lines.extend(batches.map(|seconds| line(case, Placement::Near, seconds)));
            }
        }
    }
    Ok(lines)
}

/// After some traffic rank 0 sleeps outside unicomm, while rank 1 waits for its message.
fn idle(world: &Team) -> Result<Vec<String>> {
    let (ranks, nodes) = (world.size(), world.topology().node_count());
    ensure!((ranks, nodes) == (2, 2), "this needs two ranks on two nodes, not {ranks} on {nodes}");
    Buffers::new(8).prepare(world, Operation::PingPong.of(8))?.run(1000)?;
    let watcher = thread::spawn(|| {
        let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
        thread::sleep(SETTLING);
        [(); FEWEST].map(|()| {
            let (start, before) = (Instant::now(), used());
            thread::sleep(IDLE_SAMPLE);
            100.0 * (used() - before).div_duration_f64(start.elapsed())
        })
    });
    if world.rank() == 0 {
        thread::sleep(2 * SETTLING + IDLE_SAMPLE * FEWEST as u32);
        world.send(&[0u8], 1, 0)?;
    } else {
        world.recv(&mut [0u8], 0, 0)?;
    }
    let mut both = [[0.0; FEWEST]; 2];
    world.all_gather(&[watcher.join().expect("the watcher does not panic")], &mut both)?;
    let lines = |(state, shares): (&'static str, [f64; FEWEST])| {
        shares.map(|share| format!("idle {state} {share:.3}"))
    };
    Ok(["outside", "waiting"].into_iter().zip(both).flat_map(lines).collect())
}
