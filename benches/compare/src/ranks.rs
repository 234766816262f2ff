//! unicomm's program in the comparison: what `peers/harness.h` describes, on the timing engine.

use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};
use comm_cli::timing::{Buffers, Case, Harness, Operation};
use rustix::time::{ClockId, clock_gettime};
use unicomm::Team;

use crate::samples::FEWEST;
use crate::unpinned;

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

fn parse(argument: &str) -> Option<Case> {
    let (operation, bytes) = argument.split_once(':')?;
    Some(Operation::named(operation)?.of(bytes.parse().ok()?))
}

pub(crate) fn run(arguments: &[String]) -> Result<()> {
    let world = unicomm::init()?;
    let mut lines = vec![format!("ranks {}", world.size())];
    match arguments {
        [mode] if mode == "start" => {}
        [mode] if mode == "crowded" => lines.extend(unpinned::crowded(&world)?),
        [mode] if mode == "matching" => lines.extend(unpinned::matching(&world)?),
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
            "{FLAG} takes `start`, `crowded`, `matching`, `idle`, or `cases` or `across DIRECTORY` and OPERATION:BYTES..."
        ),
    }
    // Printed last, as the peers' buffered output is, so that the launcher never wakes during a batch.
    if world.rank() == 0 {
        println!("{}", lines.join("\n"));
    }
    Ok(world.finalize()?)
}

fn time_cases(world: &Team, mut harness: Harness, cases: &[String]) -> Result<Vec<String>> {
    let cases = cases.iter().map(|case| parse(case).with_context(|| format!("`{case}` is no case")));
    let cases = cases.collect::<Result<Vec<_>>>()?;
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
        for batch in batches {
            let operations = batch.rounds as f64 * case.operation.per_round() as f64;
            let microseconds = batch.elapsed.as_secs_f64() * 1e6 / operations;
            let (name, placement) = (case.operation.name(), batch.placement.name());
            lines.push(format!("{name} {} {placement} {microseconds:.4}", case.bytes));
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
