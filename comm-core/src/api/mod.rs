//! The types that programs hold, and all their methods. Arguments are checked here, once.

pub(crate) mod allotment;
pub(crate) mod bytes;
pub(crate) mod context;
#[cfg(test)]
mod fuzz;
pub(crate) mod scope;
mod split;
pub(crate) mod start;
pub(crate) mod subset;
pub(crate) mod team;
pub(crate) mod threads;
pub(crate) mod untyped;
pub(crate) mod watch;
