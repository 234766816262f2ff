//! Symmetric memory: arrays with a part on every rank, which any rank can read and write.
//!
//! Safe code gets at it only by copy (see [`crate::copy`]), through atomics, or inside a [`phase`].

pub(crate) mod area;
mod array;

mod calls;
mod flags;
mod heap;
mod lock;
mod phase;
mod remote;
mod segment;
mod short;
mod transfers;

mod windows;

pub use array::{Atomics, Remote, RemoteAtomic, Symmetric};

pub(crate) use heap::Heap;
pub use lock::Lock;
pub(crate) use remote::{RemotePlace, Unflushed};
pub(crate) use segment::Reach;
