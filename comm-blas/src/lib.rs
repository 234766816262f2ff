//! Tracked cuBLAS, hipBLAS and host BLAS contexts, and a distributed matrix product.
//!
//! Programs use it as `unicomm::blas`.

mod backend;
mod context;
mod element;
mod routines;
mod team;
mod view;

pub use backend::{Backend, Library};
use comm_core::internal::lock;
pub use comm_gpu::{LiveHandle, live_handles};
pub use context::{AtomicsMode, Context, MathMode, Place, PointerMode, shutdown};
pub use element::{Element, Number};
pub use routines::Download;
pub use team::Grid;
pub use view::{Matrix, MatrixMut, Order, Scalar, Vector, VectorMut};

/// What the other crates of the workspace build on. Not covered by any promise of stability.
#[doc(hidden)]
pub mod internal {
    pub use crate::backend::{Survey, survey};
}

fn zeroed<T: bytemuck::Zeroable>(len: usize) -> comm_core::Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| {
        comm_core::Error::out_of_memory(format!("the host has no room for a copy of {len} matrix elements"))
    })
}
