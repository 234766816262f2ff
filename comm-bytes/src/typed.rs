//! A buffer as a slice or a `Vec` of some element type.

use std::any::{Any, type_name};

use bytemuck::Pod;

use crate::allocation::Allocation;
use crate::{Bytes, Error};

impl Bytes {
    /// The contents as elements in this machine's byte order, if the length and alignment suit `T`.
    /// Loads as [`read`](Self::read) does.
    pub fn view<T: Pod>(&self) -> Result<&[T], Error> {
        if count_of::<T>(self)? == 0 {
            return Ok(&[]);
        }
        let contents = self.read()?;
        bytemuck::try_cast_slice(contents).map_err(|_| misaligned::<T>(contents.as_ptr()))
    }

    /// The contents as elements to change, if the length and alignment suit `T`. Makes the buffer
    /// private as [`modify`](Self::modify) does.
    pub fn view_mut<T: Pod>(&mut self) -> Result<&mut [T], Error> {
        if count_of::<T>(self)? == 0 {
            return Ok(&mut []);
        }
        let contents = self.modify()?;
        let address = contents.as_ptr();
        bytemuck::try_cast_slice_mut(contents).map_err(|_| misaligned::<T>(address))
    }

    /// The contents as a `Vec`, from any backing and at any alignment.
    ///
    /// Nothing is copied if this is the only buffer over an allocation, starts where it starts, and a
    /// `Vec<T>` can own it: as when it came from a `Vec` of elements with the alignment of `T`. A window
    /// that is not loaded is read straight into the `Vec`.
    pub fn into_vec<T: Pod>(mut self) -> Result<Vec<T>, Error> {
        let count = count_of::<T>(&self)?;
        if self.start == 0
            && let Some(storage) = self.exclusive()
            && let Some(allocation) = (storage as &mut dyn Any).downcast_mut::<Allocation>()
            && let Some(vec) = allocation.take_vec(count)
        {
            return Ok(vec);
        }
        // The copy has the layout of `count` elements, so it is refused only if they have no size.
        Ok(self.duplicate(align_of::<T>())?.take_vec(count).unwrap_or_default())
    }
}

/// How many elements of `T` the buffer is, if that is a whole number.
pub fn count_of<T>(bytes: &Bytes) -> Result<usize, Error> {
    let (size, len) = (size_of::<T>(), bytes.len);
    if !len.is_multiple_of(size) {
        return Err(Error::ElementSize { element: type_name::<T>(), size, len, path: bytes.path() });
    }
    Ok(len.checked_div(size).unwrap_or(0))
}

#[cold]
fn misaligned<T>(address: *const u8) -> Error {
    let found = 1 << address.addr().trailing_zeros();
    Error::Misaligned { element: type_name::<T>(), needed: align_of::<T>(), found }
}
