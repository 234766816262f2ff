//! The links that carry frames between nodes: TCP, and UCX found at run time.
//!
//! Programs depend on the `unicomm` crate, which chooses among them.

mod choice;
#[cfg(test)]
mod fuzz;
mod keepalive;
mod tcp;
#[cfg_attr(not(feature = "ucx"), path = "no_ucx.rs")]
mod ucx;

/// What the other crates of the workspace build on. Not covered by any promise of stability.
#[doc(hidden)]
pub mod internal {
    pub use crate::choice::{Decision, Finding, open_best};
    pub use crate::tcp::open_tcp;
    #[cfg(feature = "ucx")]
    pub use crate::ucx::{UcxSurvey, open_ucx_with, survey_ucx};
    pub use crate::ucx::{open_ucx, require_ucx};
}
