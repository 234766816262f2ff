//! UCX objects with owners, and statuses as errors.
//!
//! Each object keeps alive what it was made from, so they can be dropped in any order. None is `Send`:
//! a worker and everything that is made from it may only move between threads together.

mod callbacks;
mod context;
mod descriptors;
mod endpoint;
mod library;
mod log;
mod offer;
mod worker;

#[cfg(test)]
pub(super) use self::context::DEFAULTS;
pub(super) use self::context::{Context, Registration};
pub(super) use self::endpoint::{Endpoint, Payload, RemoteKey};
pub(super) use self::library::{Api, Failure};
pub(super) use self::offer::Offer;
pub(super) use self::worker::{Body, Event, Header, LONGEST_COPY, Purpose, Ticket, Worker};
