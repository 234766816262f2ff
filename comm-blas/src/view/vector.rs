//! Vectors: elements at equal distances.

use std::marker::PhantomData;

use bytemuck::Pod;
use comm_core::{Error, Result};
use comm_gpu::internal::Address;
use comm_gpu::{Array, Slice, Symmetric};

use super::{Lines, Memory};

/// Elements at equal distances, on the host or a GPU, that a routine reads.
///
/// Whatever takes one also takes a reference to a slice, an array, a `Vec` or a device array, or a device slice.
#[derive(Clone, Copy, Debug)]
pub struct Vector<'a, T>(pub(crate) Lines<'a, T>);

/// A [`Vector`] that a routine writes. On the host it needs a mutable reference.
#[derive(Debug)]
pub struct VectorMut<'a, T>(pub(crate) Vector<'a, T>);

impl<'a, T: Pod> Vector<'a, T> {
    /// `len` elements of `data`: the first, and then every `stride`-th. The stride is at least 1.
    pub fn strided(data: impl Into<Self>, len: usize, stride: usize) -> Result<Self> {
        const CALL: &str = "viewing a vector";
        if stride == 0 {
            return Err(Error::invalid(CALL, "the stride is 0, but must be at least 1"));
        }
        Lines::new(CALL, data.into().0, 1, len, stride).map(Self)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.lines
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn whole(memory: Memory<'a, T>) -> Self {
        Self(Lines { memory, inner: 1, lines: memory.len(), leading: 1 })
    }

    fn on_host(start: Address, len: usize) -> Self {
        Self::whole(Memory::Host { start, len, borrow: PhantomData })
    }
}

impl<T: Pod> VectorMut<'_, T> {
    /// Like [`Vector::strided`].
    pub fn strided(data: impl Into<Self>, len: usize, stride: usize) -> Result<Self> {
        Vector::strided(data.into().0, len, stride).map(Self)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

macro_rules! from_host {
    ($($type:ty $(where $len:ident)?),*) => {$(
        impl<'a, T: Pod $(, const $len: usize)?> From<&'a $type> for Vector<'a, T> {
            fn from(data: &'a $type) -> Self {
                Self::on_host(data.as_ptr() as Address, data.len())
            }
        }

        impl<'a, T: Pod $(, const $len: usize)?> From<&'a mut $type> for VectorMut<'a, T> {
            fn from(data: &'a mut $type) -> Self {
                Self(Vector::on_host(data.as_mut_ptr() as Address, data.len()))
            }
        }
    )*};
}

from_host!([T], Vec<T>, [T; N] where N);

macro_rules! from_device {
    ($($type:ty),*) => {$(
        impl<'a, T: Pod> From<$type> for Vector<'a, T> {
            fn from(data: $type) -> Self {
                Self::whole(Memory::Device(data.into()))
            }
        }

        impl<'a, T: Pod> From<$type> for VectorMut<'a, T> {
            fn from(data: $type) -> Self {
                Self(data.into())
            }
        }
    )*};
}

from_device!(Slice<'a, T>, &'a Array<T>, &'a Symmetric<T>);

impl<'a, T: Pod> From<&'a VectorMut<'_, T>> for Vector<'a, T> {
    fn from(vector: &'a VectorMut<'_, T>) -> Self {
        vector.0
    }
}

impl<'a, T: Pod> From<&'a mut VectorMut<'_, T>> for VectorMut<'a, T> {
    fn from(vector: &'a mut VectorMut<'_, T>) -> Self {
        Self(vector.0)
    }
}
