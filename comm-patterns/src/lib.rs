//! Grids, halo exchanges, mailboxes and array files for the teams of unicomm.
//!
//! Programs use it as `unicomm::patterns`.

mod agreement;
mod block;
mod grid;
mod halo;
pub mod npy;

pub use block::Block;
pub use grid::Grid;
pub use halo::{Halo, HaloPlan};
