//! Solves Poisson's equation in a cube by conjugate gradients, with a restart from a checkpoint on the way.
//!
//!     UNICOMM_RANKS=4 cargo run --release --example cg -- [SIZE [CHECKPOINT]]
//!
//! A CHECKPOINT that is named is kept. If it exists already the run starts from it, on any number of ranks.

mod poisson;
mod solver;

use std::error::Error;
use std::path::PathBuf;
use std::process::{self, ExitCode};
use std::{env, fs};

use solver::Solver;
use unicomm::Op;

const USAGE: &str = "usage: cg [SIZE [CHECKPOINT]], by default cg 48";

fn main() -> ExitCode {
    if let Err(error) = run() {
        eprintln!("cg: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run() -> Result<(), Box<dyn Error>> {
    let (size, named) = arguments()?;
    let world = unicomm::init()?;
    let say = |text: String| (world.rank() == 0).then(|| println!("{text}"));

    // Rank 0 decides, so that all ranks take the same way. Every node must see the file's directory.
    let mut decision = [named.as_ref().is_some_and(|path| path.exists()).into(), process::id()];
    world.broadcast(&mut decision, 0)?;
    let checkpoint = named.clone().unwrap_or_else(|| format!("cg-{}.npy", decision[1]).into());
    if decision[0] == 0 {
        let mut solver = Solver::new(&world, size)?;
        say(format!(
            "Solving for {size} x {size} x {size} cells on a grid of {:?} ranks",
            solver.grid.shape()
        ));
        let (steps, residual) = solver.iterate(size)?;
        solver.save(&checkpoint)?;
        say(format!("Wrote {} after {steps} steps, with a residual of {residual:.3e}", checkpoint.display()));
    }

    // All that a new solver knows of the old one is in the file.
    let mut solver = Solver::new(&world, size)?;
    solver.load(&checkpoint)?;
    if world.rank() == 0 && named.is_none() {
        fs::remove_file(&checkpoint)?;
    }
    let (steps, residual) = solver.iterate(20 * size)?;
    say(format!("Restarted from it, and reached a residual of {residual:.3e} in {steps} more steps"));

    let mut wrong = [solver.wrong_cells()];
    world.all_reduce(&mut wrong, Op::Sum)?;
    if wrong != [0] {
        return Err(format!("{} cells differ from the known solution", wrong[0]).into());
    }
    say("Every cell matches the known solution".into());
    Ok(world.finalize()?)
}

fn arguments() -> Result<(usize, Option<PathBuf>), String> {
    let mut arguments = env::args_os().skip(1);
    let text = arguments.next().unwrap_or("48".into());
    let Ok(size @ 1..=512) = text.to_string_lossy().parse() else {
        return Err(format!("SIZE must be a whole number from 1 to 512, not {text:?}\n{USAGE}"));
    };
    match (arguments.next(), arguments.next()) {
        (checkpoint, None) => Ok((size, checkpoint.map(PathBuf::from))),
        (_, Some(extra)) => Err(format!("{extra:?} is one argument too many\n{USAGE}")),
    }
}
