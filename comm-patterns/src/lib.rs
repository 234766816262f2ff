//! Grids, halo exchanges, mailboxes and array files for the teams of unicomm.
//!
//! Programs use it as `unicomm::patterns`.

mod block;

pub use block::Block;
