//! Heat flows along a rod while ranks are killed. The survivors go back to a checkpoint and end with the serial answer.
//!
//!     cargo run --release --example resilient -- [CELLS [STEPS [RANK@STEP...]]]
//!
//! `RANK@STEP` has the process that began as that rank kill itself at that step. With no such word, the last rank
//! and rank 0 do. You can also kill any ranks from outside. With no launcher and no `UNICOMM_RANKS`, it runs five ranks.

mod checkpoint;
mod options;
mod rod;

use std::error::Error;
use std::process::ExitCode;

use checkpoint::Checkpoint;
use options::Options;
use rod::Piece;
use unicomm::{Config, Team};

/// The steps from one checkpoint to the next.
const INTERVAL: usize = 100;

fn main() -> ExitCode {
    if let Err(error) = run() {
        eprintln!("resilient: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run() -> Result<(), Box<dyn Error>> {
    let options = Options::from_arguments()?;
    let config = Config::new().keep_going(true);
    let mut team =
        if std::env::var_os("UNICOMM_RANKS").is_some() { config } else { config.ranks(5) }.init()?;
    let fatal_step = options.fatal_step(team.rank(), team.size())?;
    if team.rank() == 0 {
        println!(
            "Heating a rod of {} cells for {} steps (ranks: {})",
            options.cells,
            options.steps,
            team.size()
        );
    }

    let mut checkpoint = Checkpoint::default();
    let rod = loop {
        let outcome = solve(&team, &options, &mut checkpoint, fatal_step);
        match outcome {
            Ok(rod) => break rod,
            Err(unicomm::Error::PeerLost { .. } | unicomm::Error::Revoked { .. }) => {}
            Err(other) => return Err(other.into()),
        }
        let survivors = team.shrink()?;
        if survivors.rank() == 0 {
            println!("Lost {:?} of {} ranks", team.lost(), team.size());
        }
        team = survivors;
    };

    if team.rank() == 0 {
        if rod != rod::solve_serially(options.cells, options.steps) {
            return Err("the result differs from a serial run".into());
        }
        println!("Every cell matches a serial run (ranks left: {})", team.size());
    }
    match team.finalize() {
        // The work is done, so a rank that is lost now does not matter.
        Ok(()) | Err(unicomm::Error::PeerLost { .. }) => Ok(()),
        Err(other) => Err(other.into()),
    }
}

/// Goes from the checkpoint to the last step, and gives every rank the whole rod. It succeeds on all survivors or on none.
fn solve(
    team: &Team,
    options: &Options,
    checkpoint: &mut Checkpoint,
    fatal_step: Option<usize>,
) -> unicomm::Result<Vec<f64>> {
    let (mut step, rod) = on_all(team, checkpoint.restore(team, options.cells))?;
    if team.rank() == 0 {
        println!("Starting from step {step}");
    }
    let mut piece = Piece::of(&rod, team.rank(), team.size());
    drop(rod);

    // The first pass takes no step. It saves the pieces as they are now cut, since the lost ranks held copies too.
    let mut until = step;
    loop {
        let advanced = (step..until).try_for_each(|step| {
            if fatal_step == Some(step) {
                kill_this_process();
            }
            piece.exchange_ends(team).map(|()| piece.relax())
        });
        step = until;
        // The old checkpoint stays until every rank has the new one.
        *checkpoint = on_all(team, advanced.and_then(|()| Checkpoint::save(team, step, &piece)))?;
        if step == options.steps {
            return on_all(team, checkpoint.restore(team, options.cells)).map(|(_, rod)| rod);
        }
        until = options.steps.min(step + INTERVAL);
    }
}

/// Makes an error on one rank an error on all. A loss is noticed only by the ranks that needed the lost one.
fn on_all<T>(team: &Team, outcome: unicomm::Result<T>) -> unicomm::Result<T> {
    if outcome.is_err() {
        // Ranks that wait for this one get an error too, and so come to `agree`.
        team.revoke();
    }
    if team.agree(outcome.is_ok())? {
        return outcome;
    }
    // Some rank has revoked the team, so this gives the error for that.
    outcome.and_then(|value| team.barrier().map(|()| value))
}

/// Like the out-of-memory killer, this leaves the process no chance to tell the others.
fn kill_this_process() {
    rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
        .expect("a process may signal itself");
}
