//! The teams, messages, collectives and symmetric memory of unicomm.
//!
//! Programs depend on the `unicomm` crate, which re-exports this one and chooses the back ends.

mod background;
mod bootstrap;
mod bytes;
mod closing;
mod collective;
mod context;
mod copy;
mod error;
mod error_fields;
mod exit;
mod fork;
mod handshake;
mod job;
mod library;
mod link;
mod message;
mod network;
mod node;
mod reduce;
mod scope;
mod settings;
mod site;
mod slate;
mod statistics;
mod symmetric;
mod sync;
mod system;
mod team;
mod threads;
mod tiny;
mod trace;
mod untyped;
mod wait;
mod watch;

pub use context::Context;
pub use error::{BackendErrorKind, Error, Result};
pub use half::{bf16, f16};
pub use message::Status;
pub use num_complex::Complex;
pub use reduce::{Indexed, Op, Ordered, Reduce, Simd};
pub use scope::{Received, Request, Scope};
pub use settings::{BlasChoice, BootstrapChoice, Choice, GpuChoice, LinkChoice};
pub use statistics::{Operation, Statistics};
pub use symmetric::{Atom, Atomics, Cmp, IntegerAtom, Lock, Remote, RemoteAtomic, Signal, Symmetric};
pub use team::{Team, Topology};

/// What the other crates of the workspace build on. Not covered by any promise of stability.
#[doc(hidden)]
pub mod internal {
    pub use crate::background::{keeping_signals, spawn, without_signals};
    pub use crate::bootstrap::Bootstrap;
    pub use crate::closing::Closing;
    pub use crate::collective::switch_points;
    pub use crate::copy::Copier;
    pub use crate::exit::{PATIENCE_AT_EXIT, PAUSE_BEFORE_FAILING, announce_exit, at_exit, let_output_drain};
    pub use crate::fork::withhold_socket;
    pub use crate::handshake::{Answer, Claim, Credentials, Greeting, SignedClaim, Verdict};
    pub use crate::job::{join, lock};
    pub use crate::library::{Attempt, Library, Search, Wanted};
    pub use crate::link::{Enrolment, Head, LONGEST_BODY, Link, Loss, Native, Sink};
    pub use crate::message::status;
    pub use crate::node::{Allotment, ranks_on_this_node};
    pub use crate::scope::received;
    pub use crate::settings::{
        Entry, InterfacePattern, MOST_LOCAL_RANKS, Origin, Settings, read_size, read_time,
    };
    pub use crate::site::OuterCall;
    pub use crate::system::{random, reserve_descriptors};
    pub use crate::threads::{threads, threads_on_nodes};
    pub use crate::watch::Watch;

    /// Stands in for the `unicomm` crate in this one's examples, so that they read as a user's program.
    pub mod facade {
        pub use comm_bytes as bytes;

        pub use crate::{Cmp, Error, Op, Signal};
        use crate::{Result, Team};

        /// As `unicomm::threads`, with the default settings.
        pub fn threads<R: Send>(ranks: usize, body: impl Fn(Team) -> Result<R> + Sync) -> Result<Vec<R>> {
            super::threads(ranks, super::Settings::default(), body)
        }
    }

    /// What the C interface builds on.
    pub mod untyped {
        pub use crate::untyped::*;
    }
}
