//! What the back ends of unicomm share: the table of launchers, the acceptor that admits a peer over TCP,
//! and the heartbeat.
//!
//! Not covered by any promise of stability: programs depend on the `unicomm` crate.

#![doc(hidden)]

mod heartbeat;
pub mod launchers;
mod python;
mod system;
pub mod tcp;

pub use self::heartbeat::{Heartbeat, Ping};
pub use self::python::Python;
pub use self::system::{keeping_signals, reserve_descriptors};
