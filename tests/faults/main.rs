//! Both sides of a row in the table of faults, which `cargo xtask cluster-test --faults` holds and judges.
//!
//! `faults stage FAULT OPERATION COMMAND...` starts a job of four ranks with the command, strikes it from
//! outside, looks for what it left behind and prints the journal. `faults rank FAULT OPERATION` is a rank.

mod children;
mod disagreements;
mod hardships;
mod journal;
mod leftovers;
mod operations;
mod rank;
mod recovery;
mod stage;

use std::process::ExitCode;

/// The rank that fails or comes late. On two nodes it shares the second with rank 3.
const VICTIM: usize = 2;
const RANKS: usize = 4;

fn main() -> anyhow::Result<ExitCode> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match &Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["stage", fault, operation, command @ ..] => stage::run(fault, operation, command)?,
        ["rank", fault, operation] => return Ok(rank::run(fault, operation)),
        ["newcomer", place] => recovery::be_newcomer(place.parse()?)?,
        ["child"] => children::count_descriptors(),
        _ => eprintln!("skipped: it needs a cluster; run `cargo xtask cluster-test --faults`"),
    }
    Ok(ExitCode::SUCCESS)
}
