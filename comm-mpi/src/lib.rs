//! A small typed MPI that finds its library at run time, in any of three ABIs.
//!
//! One build runs with Open MPI, with MPICH and its relatives, and with the standard ABI of MPI 5. Nothing
//! of theirs is needed to build it.
//!
//! ```no_run
//! use comm_mpi::{Communicator, Op};
//!
//! let world = Communicator::world()?;
//! let mut total = [world.rank() as u64];
//! world.all_reduce(&mut total, Op::Sum)?;
//! println!("rank {} of {}: {} with {}", world.rank(), world.size(), total[0], world.library_version());
//! world.finalize()?;
//! # Ok::<(), comm_mpi::Error>(())
//! ```
//!
//! # Features
//!
//! - `rsmpi` adds `Communicator::from_rsmpi`. The `mpi` crate links a library, and needs `mpicc` and libclang.

mod bootstrap;
mod collectives;
mod communicator;
mod direct;
mod exit;
mod extent;
mod find;
mod link;
mod messages;
mod number;
mod raw;
mod runtime;
mod scope;
mod transfer;
mod watchdog;

pub use comm_core::{BackendErrorKind, Complex, Error, Op, Received, Result, Status};
pub use communicator::Communicator;

pub use number::Number;
pub use raw::Abi;
pub use runtime::ThreadLevel;
pub use scope::{Request, Scope};

/// What the other crates of the workspace build on. Not covered by any promise of stability.
#[doc(hidden)]
pub mod internal {
    pub use crate::bootstrap::{connect, is_chosen, over, refuse, release, world};
    pub use crate::direct::{Blocks, Direct};
    pub use crate::find::{Survey, survey};
    pub use crate::link::{admit, open};
    pub use crate::raw::{PROTOTYPES, Value, expectations};
    pub use crate::runtime::note_launcher_is_taken;
}
