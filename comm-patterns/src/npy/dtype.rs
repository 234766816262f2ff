//! The types of an array's elements, as numpy names them.

use std::fmt;
use std::str::FromStr;

use bytemuck::Pod;
use comm_core::{Complex, Error, Result, f16};
use npyz::{Endianness, TypeStr};

/// A type that numpy has too: an integer of up to 64 bits, a float or a complex number.
pub trait Element: Pod + sealed::Kind {}

mod sealed {
    pub trait Kind {
        /// numpy's letter for it.
        const KIND: char;
    }
}

macro_rules! elements {
    ($($kind:literal: $($type:ty),*;)*) => {$($(
        impl Element for $type {}
        impl sealed::Kind for $type {
            const KIND: char = $kind;
        }
    )*)*};
}

elements! {
    'i': i8, i16, i32, i64, isize;
    'u': u8, u16, u32, u64, usize;
    'f': f16, f32, f64;
    'c': Complex<f32>, Complex<f64>;
}

/// An element type and its byte order, for programs that learn them at run time.
///
/// It is parsed from and shown as numpy's `dtype.str`, such as `<f8` or `|b1`. Records and Python objects have none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dtype {
    text: String,
    size: usize,
}

impl Dtype {
    /// That of `T` on this machine.
    pub fn of<T: Element>() -> Self {
        Self::new(format!("{}{}{}", Endianness::of_machine(), T::KIND, size_of::<T>()), size_of::<T>())
    }

    /// The bytes of one element.
    pub fn size(&self) -> usize {
        self.size
    }

    fn new(mut text: String, size: usize) -> Self {
        // Other writers than numpy give single bytes an order.
        if size == 1 {
            text.replace_range(..1, "|");
        }
        Self { text, size }
    }

    pub(super) fn from_type_str(type_str: &TypeStr) -> Option<Self> {
        type_str.num_bytes().map(|size| Self::new(type_str.to_string(), size))
    }

    /// A date or a span of time, such as `<M8[10ms]`. npyz knows only those whose unit has no factor.
    pub(super) fn of_time(text: &str) -> Option<Self> {
        let unit = text.strip_prefix(['<', '>'])?.strip_prefix(['M', 'm'])?.strip_prefix('8')?;
        let is_known = |unit: &str| {
            let name = unit.strip_prefix('[')?.trim_start_matches(|it: char| it.is_ascii_digit());
            format!("<M8[{name}").parse::<TypeStr>().ok()
        };
        (unit.is_empty() || is_known(unit).is_some()).then(|| Self::new(text.into(), 8))
    }

    /// Says why elements of this type cannot be read as `wanted`, if they cannot.
    pub(super) fn difference(&self, wanted: &Self) -> Option<String> {
        let order = if self.text.starts_with('>') { "big" } else { "little" };
        (self != wanted).then(|| match self.text[1..] == wanted.text[1..] {
            true => format!("its byte order is {order}-endian ({self}), and {wanted} was asked for"),
            false => format!("its elements have the type {self}, and {wanted} was asked for"),
        })
    }
}

impl FromStr for Dtype {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.parse().ok().as_ref().and_then(Self::from_type_str).or_else(|| Self::of_time(text)).ok_or_else(
            || {
                Error::invalid(
                    "parsing a Dtype",
                    format!("{text:?} is not a plain type of numpy, such as \"<f8\""),
                )
            },
        )
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}
