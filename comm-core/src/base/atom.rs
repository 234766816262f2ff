//! The types of atomic words, and what can be asked of them.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use bytemuck::Pod;

use super::update::{FLOAT, SIGNED};
use crate::base::sync::{AtomicI32, AtomicI64, AtomicIsize, AtomicU32, AtomicU64, AtomicUsize};

/// A type that [`Atomics`](crate::Atomics) can hold: a 32- or 64-bit integer or float.
pub trait Atom: Pod + PartialOrd + Send + Sync + sealed::Word {}

/// An [`Atom`] that also has compare-exchange, the bitwise operations, minimum and maximum.
pub trait IntegerAtom: Atom + sealed::Integer {}

/// How [`put_signal`](crate::Team::put_signal) changes its flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Signal {
    /// Stores the value.
    Set(u64),
    /// Adds the value, wrapping.
    Add(u64),
}

/// How a flag is compared with a value: the flag is on the left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cmp {
    /// Equal.
    Eq,
    /// Not equal.
    Ne,
    /// Less.
    Lt,
    /// Less or equal.
    Le,
    /// Greater.
    Gt,
    /// Greater or equal.
    Ge,
}

impl Cmp {
    #[inline]
    pub(crate) fn holds<T: Atom>(self, flag: T, value: T) -> bool {
        match self {
            Self::Eq => flag == value,
            Self::Ne => flag != value,
            Self::Lt => flag < value,
            Self::Le => flag <= value,
            Self::Gt => flag > value,
            Self::Ge => flag >= value,
        }
    }
}

/// Every write releases and every read acquires, and they pair with each other: whoever sees a word's
/// new value sees all that its writer put before.
pub(crate) mod sealed {
    pub trait Word: Sized {
        /// The atomic type with this one's size and alignment.
        #[doc(hidden)]
        type Cell: Sync;
        /// Its width and kind, as an `Update` names them.
        #[doc(hidden)]
        const SHAPE: u8;
        #[doc(hidden)]
        fn atomic_load(cell: &Self::Cell) -> Self;
        #[doc(hidden)]
        fn atomic_store(cell: &Self::Cell, value: Self);
        #[doc(hidden)]
        fn atomic_swap(cell: &Self::Cell, value: Self) -> Self;
        #[doc(hidden)]
        fn atomic_add(cell: &Self::Cell, value: Self) -> Self;
    }

    pub trait Integer: Word {
        #[doc(hidden)]
        fn atomic_compare_exchange(cell: &Self::Cell, expected: Self, new: Self) -> Self;
        #[doc(hidden)]
        fn atomic_and(cell: &Self::Cell, value: Self) -> Self;
        #[doc(hidden)]
        fn atomic_or(cell: &Self::Cell, value: Self) -> Self;
        #[doc(hidden)]
        fn atomic_xor(cell: &Self::Cell, value: Self) -> Self;
        #[doc(hidden)]
        fn atomic_min(cell: &Self::Cell, value: Self) -> Self;
        #[doc(hidden)]
        fn atomic_max(cell: &Self::Cell, value: Self) -> Self;
    }
}

macro_rules! updates {
    ($($name:ident = $method:ident),*) => {$(
        #[inline]
        fn $name(cell: &Self::Cell, value: Self) -> Self {
            cell.$method(value, AcqRel)
        }
    )*};
}

macro_rules! integers {
    ($($type:ty = $cell:ty),*) => {$(
        impl Atom for $type {}
        impl IntegerAtom for $type {}

        impl sealed::Word for $type {
            type Cell = $cell;
            const SHAPE: u8 = size_of::<Self>() as u8 + if Self::MIN == 0 { 0 } else { SIGNED };

            #[inline]
            fn atomic_load(cell: &$cell) -> Self {
                cell.load(Acquire)
            }

            #[inline]
            fn atomic_store(cell: &$cell, value: Self) {
                cell.store(value, Release);
            }

            updates!(atomic_swap = swap, atomic_add = fetch_add);
        }

        impl sealed::Integer for $type {
            #[inline]
            fn atomic_compare_exchange(cell: &$cell, expected: Self, new: Self) -> Self {
                cell.compare_exchange(expected, new, AcqRel, Acquire).unwrap_or_else(|found| found)
            }

            updates!(atomic_and = fetch_and, atomic_or = fetch_or, atomic_xor = fetch_xor);
            updates!(atomic_min = fetch_min, atomic_max = fetch_max);
        }
    )*};
}

integers!(
    u32 = AtomicU32,
    i32 = AtomicI32,
    u64 = AtomicU64,
    i64 = AtomicI64,
    usize = AtomicUsize,
    isize = AtomicIsize
);

macro_rules! floats {
    ($($type:ty = $cell:ty),*) => {$(
        impl Atom for $type {}

        impl sealed::Word for $type {
            type Cell = $cell;
            const SHAPE: u8 = size_of::<Self>() as u8 + FLOAT;

            #[inline]
            fn atomic_load(cell: &$cell) -> Self {
                Self::from_bits(cell.load(Acquire))
            }

            #[inline]
            fn atomic_store(cell: &$cell, value: Self) {
                cell.store(value.to_bits(), Release);
            }

            #[inline]
            fn atomic_swap(cell: &$cell, value: Self) -> Self {
                Self::from_bits(cell.swap(value.to_bits(), AcqRel))
            }

            #[inline]
            fn atomic_add(cell: &$cell, value: Self) -> Self {
                let add = |bits| Some((Self::from_bits(bits) + value).to_bits());
                Self::from_bits(cell.fetch_update(AcqRel, Relaxed, add).unwrap_or_else(|bits| bits))
            }
        }
    )*};
}

floats!(f32 = AtomicU32, f64 = AtomicU64);
