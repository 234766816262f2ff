//! Stand-ins for the vendors' libraries, and what tests on them and on real GPUs share.

pub mod blas_stand_in;
pub mod cpu;
mod graph;
pub mod hip_stand_in;
mod raw_driver;
mod skipping;
pub mod stand_in;

pub use self::graph::{Graph, capture};
pub use self::raw_driver::driver_symbol;
pub use self::skipping::{is_real, leave_out, skip};
