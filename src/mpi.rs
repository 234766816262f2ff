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
pub use comm_mpi::{Abi, Communicator, Number, Request, Scope, Status, ThreadLevel};

use crate::config::{begin_once, join};
use crate::{BootstrapChoice, Config, Error, Result, Team};

impl Config {
    /// Makes a team of the ranks of `communicator`, in the same order. Collective over it.
    ///
    /// The team has a duplicate of its own. A process may make any number of such teams, besides that of
    /// `init`, and finalizing one leaves the others and the program's MPI running.
    pub fn init_with_mpi(&self, communicator: &Communicator) -> Result<Team> {
        let settings = self.resolve()?;
        join(internal::over(communicator)?, settings)
    }
}

/// A launcher serves a process once, so a program that has initialized MPI must start through that.
pub(crate) fn is_chosen(settings: &Settings) -> Result<bool> {
    match settings.bootstrap {
        BootstrapChoice::Mpi => Ok(true),
        BootstrapChoice::Auto => Ok(internal::is_running()),
        BootstrapChoice::Pmix | BootstrapChoice::Pmi if internal::is_running() => Err(Error::setting(
            "UNICOMM_BOOTSTRAP",
            "this program has initialized MPI, which holds the connection to the launcher; unset it, or set `mpi`",
        )),
        _ => Ok(false),
    }
}

pub(crate) fn init(settings: Settings) -> Result<Team> {
    // A second call must be refused before it waits for ranks that are not making one.
    begin_once()?;
    join(internal::connect(&settings)?, settings)
}
