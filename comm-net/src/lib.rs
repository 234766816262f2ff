//! The links that carry frames between nodes: TCP, and UCX found at run time.

mod choice;
#[cfg(test)]
mod fuzz;
mod lingering;
mod pulse;
mod tcp;
#[cfg_attr(not(feature = "ucx"), path = "no_ucx.rs")]
mod ucx;

pub use choice::{Decision, Finding, open_best};
pub use tcp::open_tcp;
#[cfg(feature = "ucx")]
pub use ucx::{UcxSurvey, open_ucx_with, survey_ucx};
pub use ucx::{open_ucx, require_ucx};
