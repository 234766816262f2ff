//! The types that programs hold, and all their methods. Arguments are checked here, once.

pub(crate) mod agreement;
mod alloc;
pub(crate) mod allotment;
mod area;
mod bytes;
mod collectives;
pub(crate) mod context;
#[cfg(test)]
mod fuzz;
pub(crate) mod messages;
mod one_sided;
mod phases;
mod recovery;
pub(crate) mod requests;
mod split;
pub(crate) mod start;
mod statistics;
mod subset;
pub(crate) mod team;
pub mod testing;
pub(crate) mod threads;
mod trace;
pub(crate) mod untyped;
pub(crate) mod watch;
