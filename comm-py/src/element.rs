//! The types of an array's elements.

use std::fmt;

macro_rules! elements {
    ($($name:ident = $text:literal $size:literal,)*) => {
        /// A type that the core knows. All others are moved as bytes.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(crate) enum Element { $($name,)* Other }

        /// Each one's name in numpy, and its size.
        pub(crate) const ELEMENTS: &[(Element, &str, usize)] = &[$((Element::$name, $text, $size)),*];
    };
}

elements! {
    Bool = "bool" 1,
    I8 = "int8" 1,
    U8 = "uint8" 1,
    I16 = "int16" 2,
    U16 = "uint16" 2,
    I32 = "int32" 4,
    U32 = "uint32" 4,
    I64 = "int64" 8,
    U64 = "uint64" 8,
    F16 = "float16" 2,
    BF16 = "bfloat16" 2,
    F32 = "float32" 4,
    F64 = "float64" 8,
    C64 = "complex64" 8,
    C128 = "complex128" 16,
}

/// Evaluates `$body` with `$T` as the Rust type that stands for an element.
macro_rules! with_type {
    ($element:expr, $T:ident => $body:expr) => {
        $crate::element::with_type!($element, $T => $body; Bool | U8 | Other = u8, I8 = i8, I16 = i16, U16 = u16, I32 = i32,
            U32 = u32, I64 = i64, U64 = u64, F16 = unicomm::f16, BF16 = unicomm::bf16, F32 = f32, F64 = f64,
            C64 = unicomm::Complex<f32>, C128 = unicomm::Complex<f64>)
    };
    ($element:expr, $T:ident => $body:expr; $($($name:ident)|+ = $type:ty),* $(; else $otherwise:expr)?) => {
        match $element {
            $($($crate::element::Element::$name)|+ => {
                type $T = $type;
                $body
            })*
            $(_ => $otherwise,)?
        }
    };
}
pub(crate) use with_type;

/// An element and its size in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Dtype {
    pub(crate) element: Element,
    pub(crate) size: usize,
}

impl Dtype {
    #[inline]
    pub(crate) const fn of(element: Element) -> Self {
        Self { element, size: ELEMENTS[element as usize].2 }
    }

    /// From numpy's letter for a kind of number.
    pub(crate) fn from_kind(kind: u8, size: usize) -> Self {
        use Element::*;
        let known: &[Element] = match kind {
            b'b' => &[Bool],
            b'i' => &[I8, I16, I32, I64],
            b'u' => &[U8, U16, U32, U64],
            b'f' => &[F16, F32, F64],
            b'c' => &[C64, C128],
            _ => &[],
        };
        known
            .iter()
            .map(|&it| Self::of(it))
            .find(|it| it.size == size)
            .unwrap_or(Self { element: Other, size })
    }

    /// The size of each number in an element, which is also its alignment.
    #[inline]
    pub(crate) fn part(self) -> usize {
        match self.element {
            Element::C64 | Element::C128 => self.size / 2,
            Element::Other => 1,
            _ => self.size,
        }
    }

    /// How many of the core's elements make one of these.
    #[inline]
    pub(crate) fn scale(self) -> usize {
        if self.element == Element::Other { self.size.max(1) } else { 1 }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match ELEMENTS.get(self.element as usize) {
            Some((_, name, _)) => f.write_str(name),
            None => write!(f, "a {}-byte type", self.size),
        }
    }
}
