//! The types of atomic words, and what can be asked of them.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use bytemuck::Pod;

use super::update::{Action, FLOAT, SIGNED};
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

impl Signal {
    #[inline(always)]
    pub(crate) fn as_update(self) -> (Action, u64) {
        match self {
            Self::Set(value) => (Action::Store, value),
            Self::Add(value) => (Action::Add, value),
        }
    }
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

pub(crate) mod sealed {
    pub trait Word: Sized {
        /// The atomic type with this one's size and alignment.
        #[doc(hidden)]
        type Cell: Sync;

        /// Its width and kind, as an `Update` names them.
        #[doc(hidden)]
        const SHAPE: u8;

        /// Does an action that the type has, and returns the word's old value, or for a store 0. Only a
        /// compare-exchange uses `expected`. Where `action` is a constant, only its arm is left.
        ///
        /// Every write releases and every read acquires, and they pair with each other: whoever sees a word's
        /// new value sees all that its writer put before.
        #[doc(hidden)]
        fn atomic_update(cell: &Self::Cell, action: super::Action, value: Self, expected: Self) -> Self;
    }

    pub trait Integer: Word {}
}

macro_rules! integers {
    ($($type:ty = $cell:ty),*) => {$(
        impl Atom for $type {}
        impl IntegerAtom for $type {}
        impl sealed::Integer for $type {}

        impl sealed::Word for $type {
            type Cell = $cell;
            const SHAPE: u8 = size_of::<Self>() as u8 + if Self::MIN == 0 { 0 } else { SIGNED };

            #[inline(always)]
            fn atomic_update(cell: &$cell, action: Action, value: Self, expected: Self) -> Self {
                match action {
                    Action::Load => cell.load(Acquire),
                    Action::Store => {
                        cell.store(value, Release);
                        0
                    }
                    Action::Swap => cell.swap(value, AcqRel),
                    Action::Add => cell.fetch_add(value, AcqRel),
                    Action::CompareExchange => {
                        cell.compare_exchange(expected, value, AcqRel, Acquire).unwrap_or_else(|found| found)
                    }
                    Action::And => cell.fetch_and(value, AcqRel),
                    Action::Or => cell.fetch_or(value, AcqRel),
                    Action::Xor => cell.fetch_xor(value, AcqRel),
                    Action::Min => cell.fetch_min(value, AcqRel),
                    Action::Max => cell.fetch_max(value, AcqRel),
                }
            }
        }
    )*};
}
integers!(u32 = AtomicU32, u64 = AtomicU64, usize = AtomicUsize);
integers!(i32 = AtomicI32, i64 = AtomicI64, isize = AtomicIsize);

/// A float is added to in a loop. Otherwise it is treated as its bits.
macro_rules! floats {
    ($($type:ty as $bits:ty),*) => {$(
        impl Atom for $type {}

        impl sealed::Word for $type {
            type Cell = <$bits as sealed::Word>::Cell;
            const SHAPE: u8 = size_of::<Self>() as u8 + FLOAT;

            #[inline(always)]
            fn atomic_update(cell: &Self::Cell, action: Action, value: Self, _: Self) -> Self {
                let add = |bits| Some((Self::from_bits(bits) + value).to_bits());
                Self::from_bits(match action {
                    Action::Add => cell.fetch_update(AcqRel, Relaxed, add).unwrap_or_else(|bits| bits),
                    _ => <$bits>::atomic_update(cell, action, value.to_bits(), 0),
                })
            }
        }
    )*};
}
floats!(f32 as u32, f64 as u64);
