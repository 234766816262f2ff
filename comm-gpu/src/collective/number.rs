//! The types that GPUs reduce.

use comm_core::{Reduce, bf16, f16};

use crate::kernels::Element;

/// A type that GPUs can reduce: an integer of 8 to 64 bits, `f16`, `bf16`, `f32` or `f64`. The trait is sealed.
pub trait Number: Reduce + Sealed {}

pub trait Sealed {
    #[doc(hidden)]
    const ELEMENT: Element;
}

macro_rules! numbers {
    ($($type:ty = $element:ident),*) => {
        $(
            impl Number for $type {}
            impl Sealed for $type {
                const ELEMENT: Element = Element::$element;
            }
        )*
    };
}

numbers! {
    u8 = U8, i8 = I8, u16 = U16, i16 = I16, u32 = U32, i32 = I32, u64 = U64, i64 = I64, usize = U64, isize = I64,
    f16 = F16, bf16 = Bf16, f32 = F32, f64 = F64
}
