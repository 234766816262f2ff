//! The teams, messages, collectives and symmetric memory of unicomm.
//!
//! Programs depend on the `unicomm` crate, which re-exports this one and chooses the back ends.

mod api;
mod base;
mod collective;
mod diagnose;
mod group;
#[cfg(all(loom, test))]
mod models;
mod net;
mod p2p;
mod progress;
mod rma;
mod seam;
mod shm;

pub use api::context::Context;
pub use api::messages::Status;
pub use api::requests::{Pending, Received, Request, Scope, Waitable, wait_any, wait_some};
pub use api::team::Team;
pub use base::atom::{Atom, Cmp, IntegerAtom, Signal};
pub use base::error::{BackendErrorKind, Error, Result};
pub use base::reduce::{Indexed, Op, Operand, Ordered, Reduce, Simd};
pub use base::settings::{BlasChoice, BootstrapChoice, Choice, GpuChoice, LinkChoice};
pub use base::statistics::{Operation, Statistics};
pub use group::Topology;
pub use half::{bf16, f16};
pub use num_complex::Complex;
pub use rma::{Atomics, Lock, Remote, RemoteAtomic, Symmetric};

/// What the other crates of the workspace build on. Not covered by any promise of stability.
#[doc(hidden)]
pub mod internal {
    pub use crate::api::allotment::Allotment;
    pub use crate::api::messages::status;
    pub use crate::api::requests::received;
    pub use crate::api::start::start_rank;
    pub use crate::api::testing;
    pub use crate::api::threads::{threads, threads_on_nodes};
    pub use crate::api::watch::{Lease, LongWait, Watch};
    pub use crate::base::background::{spawn, without_signals};
    pub use crate::base::by_rank::ByRank;
    pub use crate::base::copy::Copier;
    pub use crate::base::exit::{PAUSE_BEFORE_FAILING, at_exit, exit_at_once, fail_now, let_output_drain};
    pub use crate::base::interpreter::{INTERPRETER, Interpreter};
    pub use crate::base::report::warn;
    pub use crate::base::settings::{Origin, Settings};
    pub use crate::base::site::OuterCall;
    pub use crate::base::system::{lock, random};
    pub use crate::group::fork::{announce_exit, withhold_socket};
    pub use crate::net::send_gathered;
    pub use crate::seam::bootstrap::{Bootstrap, SharedBootstrap};
    pub use crate::seam::closing::Closing;
    pub use crate::seam::link::{Addresses, Head, LONGEST_BODY, Link, Links, Loss, Native, Sink, WireUp};
    pub use crate::seam::runs::{Runs, ranks_in, runs_of};
    pub use crate::shm::Node;
    pub use crate::shm::handover::{Host, Invitation, Role};

    /// Stands in for the `unicomm` crate in this one's examples, so that they read as a user's program.
    pub mod facade {
        pub use comm_bytes as bytes;

        pub use crate::{Cmp, Error, Op, Signal, Waitable, wait_any, wait_some};
        use crate::{Result, Team};

        /// As `unicomm::threads`, with the default settings.
        pub fn threads<R: Send>(ranks: usize, body: impl Fn(Team) -> Result<R> + Sync) -> Result<Vec<R>> {
            super::threads(ranks, super::Settings::default(), body)
        }
    }

    /// What the collectives of other crates build on.
    pub mod agreement {
        pub use crate::api::agreement::*;
    }

    /// What the C interface builds on.
    pub mod untyped {
        pub use crate::api::untyped::*;
    }
}
