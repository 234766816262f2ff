//! Grids, halo exchanges, mailboxes and array files for the teams of unicomm.
//!
//! Programs use it as `unicomm::patterns`.

mod agreement;
mod block;
pub mod npy;

pub use block::Block;
