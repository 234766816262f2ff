//! The local launcher, which runs a job on this machine or on [`remote`] hosts, and the way in for its ranks.
//!
//! ```text
//! launcher      serves the store, forwards output and signals, decides the job's status
//! └─ reaper     parent of the ranks; kills all that is below it when the launcher says so, or dies
//!    ├─ ranks   in the launcher's process group, so a terminal treats them as it treats the launcher
//!    └─ monitor also in that group; tells a signal to the group from one to the launcher alone
//! ```

mod binding;
mod launcher;
mod lines;
mod losses;
mod outcome;
mod output;
mod rank;
mod reaper;
mod remote;
mod signals;
mod spawn;
mod supervisor;

pub use self::launcher::{Launch, relaunch};
pub use self::outcome::{Ending, Outcome};
pub use self::rank::{connect, is_rank};
#[cfg(test)]
pub(crate) use self::remote::fuzz;
pub use self::remote::{Hosts, serve_as_agent};
