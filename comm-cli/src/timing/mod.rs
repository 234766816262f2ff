//! The timing engine: how ranks are measured, the same way for every library.
//!
//! A naive comparison on virtual cores is off by up to four times either way, for two reasons.
//!
//! **Placement.** A host moves virtual cores between sharing a cache ([`Placement::Near`]) and not
//! sharing one ([`Placement::Far`]). So a flag is bounced before and after each batch, the batch is
//! labelled by how long that took, and it is dropped if the two readings disagree.
//!
//! **Fresh data.** Each round writes one word in every cache line of its input and reads one in every
//! line of its output, inside the timed region, as an application does. Without that, a library that
//! reads its peer's unchanged buffer is timed on its own cache.
//!
//! Only two ranks on one machine have a placement. [`Timer`] also times any other team.
//!
//! `benches/compare/peers/harness.h` is the same method in C. Change the two together.

mod case;
mod data;
mod gpu;
mod harness;
mod library;
mod one_sided;
mod timer;
mod workload;

pub use case::{Case, Operation};
pub use gpu::OnGpu;
pub use harness::{Batch, Harness, Placement, allowed_cores};
pub use library::{Call, Library};
pub use timer::{Boundary, Timer, Turn};
pub use workload::{Buffers, Rounds};

/// How many batches one measurement of a case takes.
const BATCHES: usize = 5;
