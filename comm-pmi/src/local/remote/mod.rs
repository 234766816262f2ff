//! Runs the ranks of the local launcher on other hosts.
//!
//! ```text
//! launcher           serves the store, forwards output and signals, decides the job's status, as ever
//! ├─ heartbeat       shows every agent that the launcher's host is there, even while the launcher is stopped
//! └─ remote shell    one for each host, in a session of its own
//!    └─ agent        `unicomm agent`: ends the host's ranks when its input ends or goes silent
//!       └─ reaper    and ranks, as on one machine
//! ```
//!
//! All that passes between the launcher and a host goes through the shell's input and output: the program
//! and its arguments, the store and so the job's secret, the ranks' streams, signals and statuses. So no
//! port is opened, and the only commands that a shell ever reads are constants.

mod agent;
mod connection;
#[cfg(test)]
pub(crate) mod fuzz;
mod heartbeat;
mod hostfile;
mod hosts;
mod relay;
mod request;
mod shell;
mod tunnel;

pub use self::agent::serve_as_agent;
pub use self::hosts::Hosts;
pub(super) use self::relay::Relay;
