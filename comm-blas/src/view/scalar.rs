//! A factor, on the host or on a GPU.

use comm_gpu::{Array, Slice};

use crate::Number;

/// An `alpha` or a `beta`. Its place must be the one that the context's [`PointerMode`](crate::PointerMode)
/// names. Routines also take a plain number, a device slice or a reference to a device array.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Scalar<'a, T> {
    /// A value.
    Host(T),
    /// One element on the GPU, which is read when the stream comes to the routine.
    Device(Slice<'a, T>),
}

impl<T: Number> From<T> for Scalar<'_, T> {
    fn from(value: T) -> Self {
        Self::Host(value)
    }
}

impl<'a, T: Number> From<Slice<'a, T>> for Scalar<'a, T> {
    fn from(element: Slice<'a, T>) -> Self {
        Self::Device(element)
    }
}

impl<'a, T: Number> From<&'a Array<T>> for Scalar<'a, T> {
    fn from(element: &'a Array<T>) -> Self {
        Self::Device(element.into())
    }
}
