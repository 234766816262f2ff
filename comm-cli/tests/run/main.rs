//! `unicomm run`, with real processes as its ranks.

mod endings;
mod job;
mod placement;
mod signals;
mod store;
mod streams;
