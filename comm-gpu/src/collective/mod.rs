//! Collectives and messages on a stream.
//!
//! A team's ranks fall into *cliques*, whose members have all mapped each other. Inside a clique a call is one
//! kernel. Between cliques, NCCL or a thread of the host carries the data, and our kernels fold it.

mod across;
mod calls;
mod clique;
mod mapped;
mod messages;
mod number;
mod order;
mod queue;
pub(crate) mod record;
mod task;
mod transport;
mod tree;

pub(crate) use self::across::Across;
pub(crate) use self::clique::Clique;
pub use self::messages::Group;
pub use self::number::Number;
pub(crate) use self::order::Order;
pub(crate) use self::transport::Transfer;
pub(crate) use self::tree::Tree;
