//! What the back ends of unicomm share: the reader of settings, the finder of libraries, the table of launchers,
//! the steps by which ranks find each other, the acceptor that admits a peer over TCP, and the heartbeat.
//!
//! Not covered by any promise of stability: programs depend on the `unicomm` crate.

#![doc(hidden)]

mod heartbeat;
pub mod launchers;
mod library;
mod python;
mod settings;
mod start;
mod system;
pub mod tcp;

pub use self::heartbeat::{Heartbeat, Ping};
pub use self::library::{Attempt, Library, Search, Wanted};
pub use self::python::Python;
pub use self::settings::{Entry, InterfacePattern, MOST_LOCAL_RANKS, ReadSettings, read_size, read_time};
pub use self::start::{Census, join, ranks_on_this_node};
pub use self::system::{keeping_signals, reserve_descriptors};
