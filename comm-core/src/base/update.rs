//! An atomic operation in a form that can travel, for the processor of the word's node to carry out.

use std::ptr::NonNull;

use crate::base::atom::Atom;

/// What is done to a word.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Action {
    Load,
    Store,
    Swap,
    Add,
    CompareExchange,
    And,
    Or,
    Xor,
    Min,
    Max,
}

use Action::*;

const ACTIONS: [Action; 10] = [Load, Store, Swap, Add, CompareExchange, And, Or, Xor, Min, Max];

/// In a word's `SHAPE`, added to its width in bytes.
pub(crate) const SIGNED: u8 = 16;
pub(crate) const FLOAT: u8 = 32;

const SHAPES: [u8; 6] = [4, 8, SIGNED + 4, SIGNED + 8, FLOAT + 4, FLOAT + 8];

/// An action on a word of some type.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Update {
    action: Action,
    shape: u8,
}

/// A value in the low addresses of a word of 64 bits.
pub(crate) fn widen<T: Atom>(value: T) -> u64 {
    let mut bytes = [0; 8];
    bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
    u64::from_ne_bytes(bytes)
}

pub(crate) fn narrow<T: Atom>(bits: u64) -> T {
    bytemuck::pod_read_unaligned(&bits.to_ne_bytes()[..size_of::<T>()])
}

impl Update {
    pub(crate) fn of<T: Atom>(action: Action) -> Self {
        Self { action, shape: T::SHAPE }
    }

    pub(crate) fn code(self) -> u64 {
        u64::from(self.shape) << 8 | self.action as u64
    }

    pub(crate) fn from_code(code: u64) -> Option<Self> {
        let action = *ACTIONS.get(usize::from(code as u8))?;
        let shape = SHAPES.into_iter().find(|&shape| u64::from(shape) == code >> 8)?;
        (shape < FLOAT || matches!(action, Load | Store | Swap | Add)).then_some(Self { action, shape })
    }

    pub(crate) fn width(self) -> usize {
        usize::from(self.shape % SIGNED)
    }

    /// Returns the word's old value, or for a store 0.
    ///
    /// # Safety
    /// `word` is valid and aligned for the update's width, and is only ever accessed atomically.
    pub(crate) unsafe fn apply(self, word: NonNull<u8>, value: u64, expected: u64) -> u64 {
        let apply_as = match (self.shape - self.width() as u8, self.width()) {
            (FLOAT, 4) => Self::apply_as::<f32>,
            (FLOAT, _) => Self::apply_as::<f64>,
            (SIGNED, 4) => Self::apply_as::<i32>,
            (SIGNED, _) => Self::apply_as::<i64>,
            (_, 4) => Self::apply_as::<u32>,
            _ => Self::apply_as::<u64>,
        };
        // SAFETY: the caller's promise, and the type has the update's width.
        unsafe { apply_as(self, word, value, expected) }
    }

    /// Updates the words in `len` bytes, each with its value.
    ///
    /// # Safety
    /// Each word is as [`apply`](Self::apply) requires, and the values are readable.
    pub(crate) unsafe fn apply_to_each(self, words: NonNull<u8>, values: *const u8, len: usize) {
        for at in (0..len).step_by(self.width()) {
            // SAFETY: the caller's promise.
            unsafe {
                let value = match values.add(at) {
                    value if self.width() == 4 => widen(value.cast::<u32>().read_unaligned()),
                    value => value.cast::<u64>().read_unaligned(),
                };
                self.apply(words.add(at), value, 0);
            }
        }
    }

    /// # Safety
    /// `word` is a valid `T::Cell`.
    unsafe fn apply_as<T: Atom>(self, word: NonNull<u8>, value: u64, expected: u64) -> u64 {
        // SAFETY: the caller's promise.
        widen(T::atomic_update(unsafe { word.cast().as_ref() }, self.action, narrow(value), narrow(expected)))
    }
}
