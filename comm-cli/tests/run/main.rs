//! `unicomm run`, with real processes as its ranks.

mod endings;
mod hosts;
mod job;
mod placement;
mod signals;
mod store;
mod streams;
