//! The built-in operators.

use std::fmt;

/// How a reduction combines the ranks' values.
///
/// | Types | Operators |
/// |---|---|
/// | integers of 8 to 128 bits, `usize`, `isize` | all but `Avg` |
/// | `f16`, `bf16`, `f32`, `f64` | `Sum`, `Prod`, `Min`, `Max`, `Avg` |
/// | `Complex<f32>`, `Complex<f64>` | `Sum`, `Prod`, `Avg` |
/// | [`Indexed`](crate::Indexed) | `Min`, `Max` |
/// | `bool` | `And`, `Or`, `Xor`, `Min`, `Max` |
/// | arrays of those, such as `[f64; 3]` | those of the element, at each index |
///
/// Integers wrap. `f16` and `bf16` are accumulated in `f32` and rounded once. Other floats are rounded after each step.
/// A NaN on any rank makes the result a NaN, and `-0.0` is less than `0.0`. Any step that gives a NaN gives the positive quiet one with
/// no payload; a fold of one rank has no step, and leaves its bits alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// The sum.
    Sum,
    /// The product.
    Prod,
    /// The least value.
    Min,
    /// The greatest value.
    Max,
    /// The bits that are set on every rank.
    And,
    /// The bits that are set on any rank.
    Or,
    /// The bits that are set on an odd number of ranks.
    Xor,
    /// The sum, divided once by the number of ranks in it. `f16` and `bf16` are divided before they are rounded.
    Avg,
}

impl Op {
    /// Every operator, each at the position that `op as usize` gives.
    pub(crate) const ALL: [Self; 8] =
        [Self::Sum, Self::Prod, Self::Min, Self::Max, Self::And, Self::Or, Self::Xor, Self::Avg];
}

/// Prints the variant's name, as in `Sum`.
impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
