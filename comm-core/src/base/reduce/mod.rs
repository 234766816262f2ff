//! The operators of a reduction, the types that have them, and the loops that apply them.
//!
//! A result has the same bits whichever loop computes it. Hardware leaves two things open, and both are
//! pinned down here: which NaN comes out of an operation, and which zero is the smaller.

mod arithmetic;
mod element;
mod halves;
mod indexed;
mod kernel;
mod numbers;
mod op;
mod operator;
mod simd;
#[cfg(test)]
mod tests;

pub(crate) use arithmetic::Arithmetic;
pub use arithmetic::{Operand, Ordered, Reduce};
pub(crate) use element::Element;
pub use indexed::Indexed;
pub(crate) use kernel::Kernel;
pub(crate) use numbers::Flag;
pub use op::Op;
pub(crate) use operator::{Folder, Form, Operator, are_siblings, reserve};
pub use simd::Simd;
