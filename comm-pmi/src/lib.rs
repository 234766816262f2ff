//! Start-up of a parallel job under any launcher.
//!
//! One binary learns its rank and swaps values with the other ranks under Open MPI's `mpirun`, hydra,
//! `srun`, `torchrun`, `unicomm run` or no launcher at all. Nothing of theirs is needed to build it.
//!
//! ```
//! use comm_pmi::Job;
//!
//! let mut job = Job::join()?;
//! job.put("address", format!("port {}", 7000 + job.rank()).as_bytes())?;
//! job.fence(true)?;
//! assert_eq!(job.get(0, "address")?, b"port 7000");
//! println!("rank {} of {} is on node {}", job.rank(), job.size(), job.node());
//! job.finalize()?;
//! # Ok::<(), comm_pmi::Error>(())
//! ```
//!
//! # Features
//!
//! - `pmix` (default) loads the PMIx library at run time, when a launcher calls for it.
//! - `link-pmix` links it instead. That needs libclang, `PMIX_INCLUDE_DIR` and `PMIX_LIB_DIR`.

mod client;
mod detect;
#[cfg(test)]
mod fuzz;
mod hash;
mod hostlist;
mod job;
mod layout;
mod libraries;
mod local;
mod single;
mod store;
mod support;
mod tcp;
mod variables;

pub use comm_core::{BackendErrorKind, Error, Result};
pub use job::Job;
pub use tcp::UniqueId;

/// What the other crates of the workspace build on. Not covered by any promise of stability.
#[doc(hidden)]
pub mod internal {
    pub use crate::detect::Launcher;
    pub use crate::job::over as job_over;
    pub use crate::layout::ranges;
    pub use crate::libraries::{LibraryReport, libraries};
    pub use crate::local::{
        Ending, Hosts, Launch, Outcome, connect as connect_locally, is_rank, relaunch, serve_as_agent,
    };
    pub use crate::tcp::{from_unique_id, open_rendezvous_here, withdraw_unique_id};
}
