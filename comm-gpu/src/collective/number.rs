//! The types that GPUs reduce.

use comm_core::{Error, Op, Reduce, Result, bf16, f16};

use crate::kernels::{Arithmetic, Element, operator};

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

/// How kernels apply `op` to a `T` from each of `ranks`.
pub(super) fn arithmetic<T: Number>(operation: &'static str, op: Op, ranks: usize) -> Result<Arithmetic> {
    let (fold, divisor) = if op == Op::Avg { (Op::Sum, ranks as u32) } else { (op, 1) };
    let code = operator(fold).filter(|_| T::supports(op)).ok_or_else(|| {
        Error::invalid(operation, format!("{op} does not apply to {}", std::any::type_name::<T>()))
    })?;
    Ok(Arithmetic { operand: T::ELEMENT as u32, result: T::ELEMENT as u32, op: code, divisor })
}

/// The element of the partial results, which for sums and products of halves is twice as long.
pub(super) fn partial(how: Arithmetic) -> u32 {
    let is_half = [Element::F16 as u32, Element::Bf16 as u32].contains(&how.operand);
    let rounds = [Op::Sum, Op::Prod].map(operator).contains(&Some(how.op));
    if is_half && rounds { Element::F32 as u32 } else { how.operand }
}
