//! Start-up of a parallel job under any launcher.

mod local;
#[expect(dead_code, reason = "nothing detects a launcher yet")]
mod single;
mod store;
mod support;
#[expect(dead_code, reason = "nothing detects a launcher yet")]
mod tcp;

pub use tcp::UniqueId;

/// What the other crates of the workspace build on. Not covered by any promise of stability.
#[doc(hidden)]
pub mod internal {
    pub use crate::local::{Ending, Launch, Outcome, connect as connect_locally, is_rank, relaunch};
    pub use crate::support::report;
    pub use crate::tcp::from_unique_id;
}
