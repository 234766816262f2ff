//! What the workspace's tests, benchmarks and tasks share.

#![allow(missing_docs, missing_debug_implementations, reason = "the crate is not published")]

pub mod bindings;
#[cfg(feature = "model")]
pub mod data;
#[cfg(feature = "gpu")]
pub mod gpu;
#[cfg(loom)]
pub mod modelled;
#[cfg(feature = "model")]
pub mod order;
pub mod process;
pub mod random;
pub mod seccomp;
#[cfg(feature = "model")]
pub mod serial;
