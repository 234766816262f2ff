//! Runs the device code's own logic on the CPU, with threads for GPU threads and for ranks.

mod header;
mod layout;
mod node;
mod reductions;
mod signals;
