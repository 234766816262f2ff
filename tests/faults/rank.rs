//! A rank's part: it runs the operation, suffers or causes the fault, and notes what it got.

use std::cell::Cell;
use std::env;
use std::process::{self, ExitCode};

use unicomm::{Config, Error, Team};

use crate::{VICTIM, children, hardships, journal, operations, recovery};

pub(crate) struct Part<'a> {
    pub(crate) me: usize,
    pub(crate) fault: &'a str,
    /// What an error would come from.
    pub(crate) step: Cell<&'static str>,
}

/// Why a rank does not come to its end.
pub(crate) enum Stop {
    Failed(Error),
    ReturnsEarly,
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub(crate) fn run(fault: &str, operation: &str) -> ExitCode {
    let names = ["UNICOMM_JOB_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID", "RANK"];
    let me = names.iter().find_map(|name| env::var(name).ok()?.parse().ok()).expect("a launcher's rank");
    journal::note(&format!("started {me} {}", process::id()));
    let part = Part { me, fault, step: Cell::new("set-up") };
    let mut world = None;
    let status = match part.play(operation, &mut world) {
        Err(Stop::ReturnsEarly) => return ExitCode::SUCCESS,
        Ok(()) => {
            journal::note(&format!("outcome {me} {} Ok -", part.step.get()));
            ExitCode::SUCCESS
        }
        Err(Stop::Failed(error)) => {
            let named = if let Error::PeerLost { rank, .. } = error { rank.to_string() } else { "-".into() };
            let text = format!("{error:?}");
            let (kind, message) = text.split_once(": ").unwrap();
            journal::note(&format!("outcome {me} {} {kind} {named} {message}", part.step.get()));
            ExitCode::FAILURE
        }
    };
    // No rank may owe its error to the exit of another, unless that one could not even reach the launcher.
    if !(matches!(fault, "bad-setting" | "descriptors-0") && me == VICTIM && operation == "init") {
        journal::wait_for("end");
    }
    status
}

impl Part<'_> {
    fn play(&self, operation: &str, world: &mut Option<Team>) -> Result<(), Stop> {
        hardships::from_the_start(self);
        let team = match operation {
            "init" => self.ready(None).and_then(|()| Ok(unicomm::init()?))?,
            #[cfg(feature = "mpi")]
            "init-with-mpi" => {
                let communicator = unicomm::mpi::Communicator::world()?;
                self.ready(None)?;
                // As a variable, this limit would apply to `MPI_Init` too.
                let impatient = Config::new().set("startup_timeout", "1s")?;
                if self.fault == "absent" { impatient } else { Config::new() }.init_with_mpi(&communicator)?
            }
            _ => Config::new().init()?,
        };
        let team = &*world.insert(team);
        let layout = (team.topology().node_count(), team.topology().link().unwrap_or("shm"));
        journal::note(&format!("joined {} {} {}", self.me, layout.0, layout.1));
        if matches!(operation, "shrink" | "grow") {
            let (survivors, newcomers) = recovery::run(self, team, operation)?;
            self.step.set("finalize");
            survivors.finalize()?;
            for mut newcomer in newcomers {
                assert!(newcomer.wait().is_ok_and(|status| status.success()), "a newcomer has failed");
            }
            return Ok(());
        }
        operations::run(self, team, operation)?;
        if operation == "finalize" {
            self.ready(Some(team))?;
        } else {
            self.step.set("finalize");
        }
        Ok(world.take().expect("it has joined").finalize()?)
    }

    /// Tells the stage that this rank is about to enter the operation. The victim waits for its cue first, and
    /// then does what the fault asks of it.
    pub(crate) fn ready(&self, world: Option<&Team>) -> Result<(), Stop> {
        self.announce(world);
        if self.me != VICTIM {
            return Ok(());
        }
        journal::wait_for("cue");
        if matches!(self.fault, "returns" | "exits") {
            // Under MPI its exit waits for the others.
            journal::note(&format!("leaves {VICTIM}"));
        }
        match self.fault {
            "panics" => panic!("the victim panics"),
            "returns" => Err(Stop::ReturnsEarly),
            "exits" => process::exit(0),
            "absent" => {
                journal::wait_for("end");
                process::exit(1)
            }
            "aborts" => world.expect("the operation has a team").abort(0),
            _ => Ok(()),
        }
    }

    /// Likewise, for an operation that the victim enters with the others.
    pub(crate) fn announce(&self, world: Option<&Team>) {
        hardships::before_the_operation(self);
        // The victim has run out of descriptors before anybody calls it, and that call is the fault.
        if self.fault == "descriptors-0" && self.me != VICTIM && world.is_some() {
            journal::wait_for(&format!("ready {VICTIM}"));
            journal::note("fault");
        }
        if self.me == VICTIM {
            children::start(self.fault, world);
        }
        self.step.set("operation");
        journal::note(&format!("ready {}", self.me));
    }
}
