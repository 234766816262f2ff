//! Sends and receives between the GPUs of different nodes, through NCCL or RCCL.

mod communicator;
mod library;
pub mod raw;
mod start;

pub use self::communicator::{Communicator, Monitor, Transfer};
pub use self::library::{Nccl, Version};
