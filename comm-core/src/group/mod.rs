//! Who is in a job and in each of its teams, how each member is reached, and who has failed.

mod cause;
pub(crate) mod fork;
pub(crate) mod job;
mod mismatch;
mod roster;
mod span;
mod state;
pub(crate) mod team_segment;
mod topology;
pub(crate) mod trace;
pub(crate) mod wire_up;

pub(crate) use mismatch::with_sites;
pub(crate) use span::{REMOTE, Span};
pub(crate) use state::{CLOSED, COUNTING, Group, TRACING};
pub(crate) use team_segment::Layout;
pub use topology::Topology;
