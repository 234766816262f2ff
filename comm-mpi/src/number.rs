//! The types that MPI can reduce, and the operators that it cannot be trusted with.
//!
//! Open MPI 4.1 and MPICH 4.0 compare some unsigned integers as signed, and Open MPI's vector code
//! saturates sums of 8 and 16 bits. Those operators are defined here, for every library alike.

use std::ffi::{c_int, c_void};

use bytemuck::Pod;
use comm_core::{Complex, Op};

use crate::raw::{Constants, Handle, UserFunction};

/// A type with reductions: the integers of 8 to 64 bits, `f32`, `f64`, and [`Complex`] of those two.
///
/// Integers have every [`Op`] and wrap. Floats have `Sum`, `Prod`, `Min` and `Max`, with the library's
/// order of folding and its treatment of NaN. Complex numbers have `Sum` and `Prod`.
#[expect(private_bounds, reason = "it seals the trait")]
pub trait Number: Pod + Reducible {}

pub(crate) trait Reducible {
    const NAME: &str;

    fn datatype(constants: &Constants) -> Handle;

    fn supports(op: Op) -> bool;

    /// What stands in for the library's operator.
    fn replacement(_op: Op) -> Option<UserFunction> {
        None
    }
}

pub(crate) fn predefined(constants: &Constants, op: Op) -> Option<Handle> {
    Some(match op {
        Op::Sum => constants.sum,
        Op::Prod => constants.product,
        Op::Min => constants.min,
        Op::Max => constants.max,
        Op::And => constants.and,
        Op::Or => constants.or,
        Op::Xor => constants.xor,
        _ => return None,
    })
}

macro_rules! user_function {
    ($type:ty, $combine:expr) => {{
        unsafe extern "C" fn apply(from: *mut c_void, into: *mut c_void, len: *mut c_int, _: *mut c_void) {
            let (from, into) = (from.cast::<$type>(), into.cast::<$type>());
            // SAFETY: the library passes two buffers of `len` elements, and promises no alignment.
            unsafe {
                for index in 0..*len as usize {
                    let (from, into) = (from.add(index), into.add(index));
                    into.write_unaligned($combine(from.read_unaligned(), into.read_unaligned()));
                }
            }
        }
        Some(apply as UserFunction)
    }};
}

macro_rules! integers {
    ($($type:ty: $datatype:ident),*) => {$(
        impl Number for $type {}

        impl Reducible for $type {
            const NAME: &str = stringify!($type);

            fn datatype(constants: &Constants) -> Handle {
                constants.$datatype
            }

            fn supports(_: Op) -> bool {
                true
            }

            fn replacement(op: Op) -> Option<UserFunction> {
                match op {
                    Op::Min if Self::MIN == 0 => user_function!($type, Ord::min),
                    Op::Max if Self::MIN == 0 => user_function!($type, Ord::max),
                    Op::Sum if Self::BITS < 32 => user_function!($type, <$type>::wrapping_add),
                    _ => None,
                }
            }
        }
    )*};
}
integers!(i8: i8, i16: i16, i32: i32, i64: i64, isize: i64, u8: u8, u16: u16, u32: u32, u64: u64, usize: u64);

macro_rules! floats {
    ($($type:ty: $datatype:ident, [$ops:pat];)*) => {$(
        impl Number for $type {}

        impl Reducible for $type {
            const NAME: &str = stringify!($type);

            fn datatype(constants: &Constants) -> Handle {
                constants.$datatype
            }

            fn supports(op: Op) -> bool {
                matches!(op, $ops)
            }
        }
    )*};
}
floats! {
    f32: f32, [Op::Sum | Op::Prod | Op::Min | Op::Max];
    f64: f64, [Op::Sum | Op::Prod | Op::Min | Op::Max];
    Complex<f32>: complex32, [Op::Sum | Op::Prod];
    Complex<f64>: complex64, [Op::Sum | Op::Prod];
}
