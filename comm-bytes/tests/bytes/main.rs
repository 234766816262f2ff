//! Tests of the public API of comm-bytes, in one program so that they link once.

mod bad_input;
#[cfg(feature = "bytes")]
mod bytes_crate;
mod changes;
mod memory;
mod model;
mod pool;
mod shared;
mod support;
mod windows;
