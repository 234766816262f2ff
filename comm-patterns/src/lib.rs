//! Grids, halo exchanges, mailboxes and array files for the teams of unicomm.
//!
//! Programs use it as `unicomm::patterns`.

mod agreement;
mod block;
mod grid;
mod halo;
mod mailbox;
pub mod npy;
#[cfg(feature = "serde")]
mod values;

pub use block::Block;
pub use grid::Grid;
pub use halo::{Halo, HaloPlan};
#[cfg(feature = "serde")]
pub use mailbox::Serialized;
pub use mailbox::{Encoding, Mailbox, Outbox, Phase, Plain};
#[cfg(feature = "serde")]
pub use values::{broadcast_value, gather_value, recv_value, send_value};
