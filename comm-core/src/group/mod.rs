//! Who is in a job and in each of its teams, how each member is reached, and who has failed.

mod cause;
pub(crate) mod fork;
pub(crate) mod job;
mod mismatch;
mod span;
mod state;
mod topology;
pub(crate) mod trace;
mod windows;
pub(crate) mod wire_up;

pub(crate) use mismatch::with_sites;
pub(crate) use span::{REMOTE, Span};
pub(crate) use state::{CLOSED, COUNTING, Group, TRACING};

pub use topology::Topology;
