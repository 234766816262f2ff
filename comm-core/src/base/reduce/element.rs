//! A number for each element type, which ranks compare to notice that they disagree.

use std::any::TypeId;
use std::fmt;

use bytemuck::Pod;
use half::{bf16, f16};
use num_complex::Complex;

use super::{Flag, Indexed};

/// Names an element type, the same in every build. Types with no built-in reduction are told apart only
/// by their size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Element(pub(crate) u32);

const BOOL: u32 = 19;
/// Added to the code of `T` for `Indexed<T>`.
const INDEXED: u32 = 32;
/// Added to the size of any type that has no code.
const OTHER: u32 = 64;

macro_rules! codes {
    (ordered: $($ordered:ty = $ordered_code:literal),*; unordered: $($type:ty = $code:literal),*) => {
        #[inline(always)]
        fn code<T: Pod>() -> u32 {
            let id = TypeId::of::<T>();
            $(if id == TypeId::of::<$ordered>() {
                return $ordered_code;
            })*
            $(if id == TypeId::of::<$type>() {
                return $code;
            })*
            $(if id == TypeId::of::<Indexed<$ordered>>() {
                return INDEXED + $ordered_code;
            })*
            if id == TypeId::of::<Flag>() {
                return BOOL;
            }
            u32::try_from(size_of::<T>()).unwrap_or(u32::MAX).saturating_add(OTHER)
        }

        fn name(code: u32) -> Option<&'static str> {
            match code {
                $($ordered_code => Some(stringify!($ordered)),)*
                $($code => Some(stringify!($type)),)*
                BOOL => Some("bool"),
                _ => None,
            }
        }
    };
}
codes! {
    ordered: u8 = 1, u16 = 2, u32 = 3, u64 = 4, u128 = 5, usize = 6, i8 = 7, i16 = 8, i32 = 9, i64 = 10,
        i128 = 11, isize = 12, f16 = 13, bf16 = 14, f32 = 15, f64 = 16;
    unordered: Complex<f32> = 17, Complex<f64> = 18
}

impl Element {
    /// The code of `T`, which an optimised build folds to a constant.
    #[inline]
    pub(crate) fn of<T: Pod>() -> Self {
        Self(code::<T>())
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(size) = self.0.checked_sub(OTHER) {
            return write!(f, "a {size}-byte type");
        }
        match name(self.0 % INDEXED) {
            Some(name) if self.0 < INDEXED => f.write_str(name),
            Some(name) => write!(f, "Indexed<{name}>"),
            None => f.write_str("an unknown type"),
        }
    }
}
