//! Heat spreads through a square plate, whose rows are shared out among the ranks.
//!
//!     UNICOMM_RANKS=4 cargo run --release --example heat -- [SIZE [STEPS [PICTURE]]]

mod options;
mod picture;
mod plate;

use std::error::Error;
use std::ops::Range;
use std::process::ExitCode;
use std::time::Instant;

use unicomm::{Op, Team};

use options::Options;
use plate::Strip;

const HALO_TAG: u32 = 0;

fn main() -> ExitCode {
    if let Err(error) = run() {
        eprintln!("heat: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run() -> Result<(), Box<dyn Error>> {
    let Options { size, steps, picture } = Options::from_arguments()?;
    let world = unicomm::init()?;
    let (me, ranks) = (world.rank(), world.size());
    if me == 0 {
        let plural = if ranks == 1 { "" } else { "s" };
        println!("Heating a plate of {size} x {size} cells on {ranks} rank{plural}");
    }

    let start = Instant::now();
    let strip = solve(&world, size, steps)?;
    let parallel_time = start.elapsed();

    let counts: Vec<_> = (0..ranks).map(|rank| rows_of(rank, ranks, size).len() * size).collect();
    let mut plate = vec![0.0; if me == 0 { size * size } else { 0 }];
    world.gather_varying(&strip.temperatures(), &mut plate, &counts, 0)?;
    world.finalize()?;

    if me == 0 {
        println!("Solved in {parallel_time:.2?}");
        let start = Instant::now();
        if plate != solve_serially(size, steps).temperatures() {
            return Err("the result differs from a serial run".into());
        }
        println!("Every cell matches a serial run, which took {:.2?}", start.elapsed());
        picture::write(&picture, &plate, size)?;
        println!("Wrote {}", picture.display());
    }
    Ok(())
}

/// The rows that a rank works on. With more ranks than rows, the last ranks get none.
fn rows_of(rank: usize, ranks: usize, size: usize) -> Range<usize> {
    let first_row = |rank| size.min(rank * size / ranks.min(size));
    first_row(rank)..first_row(rank + 1)
}

/// Advances this rank's strip of the plate, in step with the other ranks.
fn solve(world: &Team, size: usize, steps: usize) -> unicomm::Result<Strip> {
    let me = world.rank();
    let rows = rows_of(me, world.size(), size);
    let up = (rows.start > 0).then(|| me - 1);
    let down = (rows.end < size).then(|| me + 1);
    let mut strip = Strip::new(rows, size);

    for step in 1..=steps {
        advance(world, &mut strip, up, down)?;

        if step.is_multiple_of(steps.div_ceil(10)) || step == steps {
            let mut residual = [strip.largest_change()];
            world.all_reduce(&mut residual, Op::Max)?;
            if me == 0 {
                let bar = "#".repeat(30 * step / steps);
                println!("[{bar:.<30}] step {step:>5} of {steps}, residual {:.3e}", residual[0]);
            }
        }
    }
    Ok(strip)
}

/// One step. Neighbours swap their edge rows while each works on the rows that do not need them.
fn advance(world: &Team, strip: &mut Strip, up: Option<usize>, down: Option<usize>) -> unicomm::Result<()> {
    let Strip { above, rows, below, next } = strip;
    let (Some(top), Some(bottom)) = (rows.first(), rows.last()) else { return Ok(()) };

    // A scope ends when everything begun in it is complete.
    world.scope(|scope| {
        for (neighbour, edge, halo) in [(up, top, above), (down, bottom, below)] {
            if let Some(neighbour) = neighbour {
                scope.recv(halo, neighbour, HALO_TAG)?;
                scope.send(edge, neighbour, HALO_TAG)?;
            }
        }
        next.compute_interior(rows);
        Ok(())
    })?;

    strip.finish_step();
    Ok(())
}

/// The same steps on the whole plate, with no communication.
fn solve_serially(size: usize, steps: usize) -> Strip {
    let mut plate = Strip::new(0..size, size);
    for _ in 0..steps {
        plate.next.compute_interior(&plate.rows);
        plate.finish_step();
    }
    plate
}
