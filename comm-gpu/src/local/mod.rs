//! What a process does on its own GPU: memory, streams and copies.

mod array;
mod handles;
mod pinned;
mod retire;
mod stream;
mod transfer;

pub(crate) use array::bytes_of;
pub use array::{Array, Slice, Span};
pub(crate) use handles::Loan;
pub use handles::{Allocation, Event, Loaded};
pub use retire::retire;
pub(crate) use retire::{
    Activity, Horizon, RECLAIM_LIMIT, hold_frees, is_any_captured, is_any_retired, is_idle, programs_streams,
    reclaim, retire_when, sweep,
};
pub(crate) use stream::CAPTURED;
pub use stream::Stream;
