//! The OpenSHMEM 1.6 C API over unicomm. `cargo xtask dist` makes the C libraries from this crate.
//!
//! The build script makes the exported functions from `api.txt`. Each forwards to a body in one of the
//! modules here, which checks the arguments and calls the core. A panic aborts where it would enter C.
//!
//! # Safety
//!
//! Every `unsafe fn` here requires what the standard requires of the call that it serves: private
//! buffers are valid, the thread level is respected, and nothing is freed or destroyed while in use.

mod atomics;
mod collectives;
mod contexts;
mod environment;
mod executable;
mod failure;
mod fork;
mod globals;
mod globals_file;
mod library;
mod long_double;
mod memory;
mod rma;
mod setup;
mod teams;
mod thread_state;
mod waits;

#[allow(non_snake_case, unused_unsafe, unused_variables, clippy::all, clippy::undocumented_unsafe_blocks)]
mod exports {
    use std::ffi::{c_char, c_int};

    use unicomm::{Complex, Op};

    use crate::collectives::Scan;
    use crate::contexts::{ContextHandle, DEFAULT, SessionConfig};
    use crate::failure::Call;
    use crate::long_double::LongDouble;
    use crate::rma::{BLOCK, Layout, START};
    use crate::teams::Members::{Set, Team};
    use crate::teams::{TeamConfig, TeamHandle, WORLD};
    use crate::waits::CMP_NE;
    use crate::waits::Goal::{All, Any, Listed};
    use crate::waits::Mode::{Test, Wait};
    use crate::waits::Values::{Each, One};
    use crate::{atomics, collectives, contexts, failure, memory, rma, setup, teams, waits};

    include!(concat!(env!("OUT_DIR"), "/exports.rs"));
}
