//! Who is in a job and in each of its teams, how each member is reached, and who has failed.

mod agreement;
mod cause;
mod closing;
pub(crate) mod fork;
pub(crate) mod job;
mod losses;
mod mismatch;
mod span;
mod state;
mod topology;
pub(crate) mod trace;
mod vote;
mod windows;

pub(crate) use agreement::Agreement;
pub(crate) use closing::Orphans;
pub use mismatch::with_sites;
pub(crate) use span::{REMOTE, Span};
pub(crate) use state::{CLOSED, COUNTING, Group, TRACING};
pub(crate) use vote::Decision;

pub use topology::Topology;
