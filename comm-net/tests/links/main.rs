//! The links, driven as the core drives them, with all ranks in one process.

#[macro_use]
mod conformance;
mod rig;
mod tcp;
#[cfg(feature = "ucx")]
mod ucx;
