//! `unicomm run`, with real processes as its ranks.

mod agent_path;
mod endings;
mod hostfile;
mod hosts;
mod job;
mod keep_going;
mod placement;
mod signals;
mod silence;
mod store;
mod streams;
