//! MPI, found at run time: a small typed API, and the way to a [`Team`] from a communicator.
//!
//! ```no_run
//! use unicomm::mpi::Communicator;
//!
//! let world = Communicator::world()?; // or from_raw, or from_rsmpi
//! let half = world.split(world.rank() % 2, 0)?;
//! let team = unicomm::Config::new().init_with_mpi(&half)?;
//! team.barrier()?;
//! team.finalize()?;
//! half.finalize()?;
//! world.finalize()?;
//! # Ok::<(), unicomm::Error>(())
//! ```

use comm_core::internal::Settings;
use comm_mpi::internal;
pub use comm_mpi::{Abi, Communicator, Number, Request, Scope, ThreadLevel};

use crate::config::{begin_once, join_with};
use crate::{Config, Result, Team};

impl Config {
    /// Makes a team of the ranks of `communicator`, in the same order. Collective over it.
    ///
    /// The team has a duplicate of its own. A process may make any number of such teams, besides that of
    /// `init`, and finalizing one leaves the others and the program's MPI running.
    #[track_caller]
    pub fn init_with_mpi(&self, communicator: &Communicator) -> Result<Team> {
        let _call = comm_core::internal::OuterCall::here();
        start(communicator, self.resolve())
    }
}

/// The communicator of all ranks, if `init` is to start the job through MPI.
pub(crate) fn world_if_chosen(settings: Result<Settings>) -> Result<(Option<Communicator>, Settings)> {
    let choice = settings.and_then(|settings| Ok((internal::is_chosen(&settings)?, settings)));
    let settings = match choice {
        Ok((true, settings)) => settings,
        Ok((false, settings)) => return Ok((None, settings)),
        Err(error) => return Err(internal::refuse(error)),
    };
    // A second call must be refused before it waits for ranks that are not making one.
    begin_once()?;
    Ok((Some(internal::world(&settings)?), settings))
}

pub(crate) fn start(communicator: &Communicator, settings: Result<Settings>) -> Result<Team> {
    let has_mpi_link = internal::admit(communicator, settings.as_ref())?;
    let settings = settings?;
    join_with(internal::over(communicator, &settings)?, 0, settings, |wire_up, census| match has_mpi_link {
        true => internal::open(communicator, wire_up.settings, || comm_net::internal::open_tcp(wire_up)),
        false => crate::link::open(wire_up, census),
    })
}
