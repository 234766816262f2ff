//! Heat spreads through a square plate, whose rows are shared out among the ranks.
//!
//!     UNICOMM_RANKS=4 cargo run --release --example heat -- [SIZE [STEPS [PICTURE]]]

mod options;
mod picture;
mod plate;
mod solve;

use std::error::Error;
use std::process::ExitCode;
use std::time::Instant;

use options::Options;
use plate::Strip;
use solve::solve;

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

    // The grid has kept each node's rows together, so the strips need not be in the order of the ranks.
    let (by_row, mut counts) = (world.split(0, strip.rows.start)?, vec![0; ranks]);
    let mut plate = vec![0.0; if me == 0 { size * size } else { 0 }];
    by_row.all_gather(&[strip.temperatures().len()], &mut counts)?;
    by_row.gather_varying(strip.temperatures(), &mut plate, &counts, 0)?;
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

/// The same steps on the whole plate, with no communication.
fn solve_serially(size: usize, steps: usize) -> Strip {
    let mut plate = Strip::new(0, size, size);
    for _ in 0..steps {
        plate.compute_interior();
        plate.finish_step();
    }
    plate
}
