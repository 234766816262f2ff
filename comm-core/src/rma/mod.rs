//! Symmetric memory: arrays with a part on every rank, which any rank can read and write.
//!
//! Safe code gets at it only by copy (see [`crate::base::copy`]), through atomics, or inside a [`phase`].

mod access;
mod array;
mod flags;
mod heap;
mod lock;
mod phase;
mod remote;
mod segment;
mod short;
mod strided;
mod transfers;

pub(crate) use access::Access;
pub use array::{Atomics, Remote, RemoteAtomic, Symmetric};
pub(crate) use flags::Condition;
pub(crate) use heap::{Allocator, Heap, Residence, footprint};
pub use lock::Lock;
pub(crate) use lock::await_ticket;
pub(crate) use phase::Phases;
pub(crate) use remote::RemotePlace;
pub(crate) use segment::{Place, Reach, Segment};
pub use strided::Spacing;
