//! The teams, messages, collectives and symmetric memory of unicomm.
//!
//! Programs depend on the `unicomm` crate, which re-exports this one and chooses the back ends.

mod bootstrap;
mod error;
mod library;
mod reduce;
mod settings;

pub use error::{BackendErrorKind, Error, Result};
pub use half::{bf16, f16};
pub use num_complex::Complex;
pub use reduce::{Indexed, Op, Ordered, Reduce, Simd};
pub use settings::{BootstrapChoice, Choice};

/// What the other crates of the workspace build on. Not covered by any promise of stability.
#[doc(hidden)]
pub mod internal {
    pub use crate::bootstrap::Bootstrap;
    pub use crate::library::{Attempt, Library, Search, Wanted};
    pub use crate::reduce::Simd;
    pub use crate::settings::{Entry, MOST_LOCAL_RANKS, Origin, Settings};
}
