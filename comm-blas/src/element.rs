//! The types that BLAS computes with.

use std::fmt::Debug;

use bytemuck::Pod;
use comm_core::{Complex, Reduce, bf16, f16};

/// What `gemm` multiplies: a [`Number`], or on a GPU `f16` or `bf16`. The trait is sealed.
pub trait Element: Pod + Debug + Send + Sync + Sealed {
    /// The type of `alpha` and `beta`, and of the sums: `f32` for the halves, and otherwise the same.
    type Factor: Number;
}

/// What every routine takes: `f32`, `f64`, or a `Complex` of either. The trait is sealed.
pub trait Number: Element<Factor = Self> + Reduce + PartialEq + Convert {
    /// The type of its norms.
    type Real: Number;
}

/// An element's type, as the back ends see it. The first four are in the order of BLAS's S, D, C and Z.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    F32,
    F64,
    Complex32,
    Complex64,
    F16,
    Bf16,
}

impl Kind {
    pub(crate) fn is_complex(self) -> bool {
        matches!(self, Self::Complex32 | Self::Complex64)
    }

    pub(crate) fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16)
    }
}

pub trait Sealed {
    #[doc(hidden)]
    const BLAS_KIND: Kind;
}

pub trait Convert {
    #[doc(hidden)]
    fn blas_from_real(real: f64) -> Self;
    #[doc(hidden)]
    fn blas_real_part(self) -> f64;
}

macro_rules! elements {
    ($($type:ty: $kind:ident, $factor:ty $(, $real:ty)?;)*) => {$(
        impl Sealed for $type {
            const BLAS_KIND: Kind = Kind::$kind;
        }

        impl Element for $type {
            type Factor = $factor;
        }

        $(impl Number for $type {
            type Real = $real;
        }

        impl Convert for $type {
            fn blas_from_real(real: f64) -> Self {
                (real as $real).into()
            }

            fn blas_real_part(self) -> f64 {
                num_complex::ComplexFloat::re(self).into()
            }
        })?
    )*};
}

elements! {
    f32: F32, Self, f32;
    f64: F64, Self, f64;
    Complex<f32>: Complex32, Self, f32;
    Complex<f64>: Complex64, Self, f64;
    f16: F16, f32;
    bf16: Bf16, f32;
}
