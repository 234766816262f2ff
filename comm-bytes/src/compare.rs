//! Equality of contents, which loads nothing and cannot panic.

use std::sync::Arc;

use crate::buffer::{Store, copy_to_pointer};
use crate::{Bytes, Error};

/// How much of a window is in memory at a time. Two of these stay in the second-level cache.
const STEP: usize = 128 << 10;

impl Bytes {
    /// Whether the contents are the same, or why that cannot be told. `==` gives false in that case.
    ///
    /// A window that is not loaded is compared a piece at a time, and stays unloaded. A window equals
    /// its clones without being read.
    pub fn try_eq(&self, other: &Bytes) -> Result<bool, Error> {
        if self.len != other.len {
            return Ok(false);
        }
        if let (Store::File(left), Store::File(right)) = (&self.store, &other.store)
            && Arc::ptr_eq(left, right)
            && self.start == other.start
        {
            return Ok(true);
        }
        let (mut left, mut right) = (Vec::new(), Vec::new());
        for from in (0..self.len).step_by(STEP) {
            if self.piece(from, &mut left)? != other.piece(from, &mut right)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Up to `STEP` bytes from position `from`: in place if they are loaded, else read into `scratch`.
    pub(crate) fn piece<'a>(&'a self, from: usize, scratch: &'a mut Vec<u8>) -> Result<&'a [u8], Error> {
        let len = STEP.min(self.len - from);
        if self.is_loaded() {
            return Ok(&self.read()?[from..][..len]);
        }
        scratch.resize(len, 0);
        // SAFETY: `scratch` is exclusive and has `len` bytes.
        unsafe { copy_to_pointer(self, from, scratch.as_mut_ptr(), len)? };
        Ok(scratch)
    }
}

impl PartialEq for Bytes {
    fn eq(&self, other: &Bytes) -> bool {
        self.try_eq(other).unwrap_or(false)
    }
}

impl Eq for Bytes {}

impl PartialEq<[u8]> for Bytes {
    fn eq(&self, other: &[u8]) -> bool {
        let mut scratch = Vec::new();
        self.len == other.len()
            && (other.chunks(STEP).enumerate()).all(|(index, theirs)| {
                self.piece(index * STEP, &mut scratch).is_ok_and(|ours| ours == theirs)
            })
    }
}

impl<const N: usize> PartialEq<[u8; N]> for Bytes {
    fn eq(&self, other: &[u8; N]) -> bool {
        *self == other[..]
    }
}

impl PartialEq<Vec<u8>> for Bytes {
    fn eq(&self, other: &Vec<u8>) -> bool {
        *self == other[..]
    }
}

impl<T: ?Sized> PartialEq<&T> for Bytes
where
    Bytes: PartialEq<T>,
{
    fn eq(&self, other: &&T) -> bool {
        *self == **other
    }
}
