//! Runs the device code's own logic on the CPU, with threads for GPU threads and for ranks.

#[path = "../cpu/mod.rs"]
mod cpu;
mod header;
mod layout;
mod node;
mod reductions;
mod signals;
