//! A Python object's elements as one contiguous range, in the order of their indices.

mod buffer;
mod dlpack;
mod numpy;
mod staging;

use std::cell::OnceCell;
use std::ptr::NonNull;

use bytemuck::Pod;
use pyo3::prelude::*;

use self::staging::{Layout, Staged};
use crate::element::Dtype;
use crate::error::Refusal;

/// Bytes that something else keeps alive.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Span {
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
}

impl Span {
    pub(crate) const EMPTY: Self = Self { start: NonNull::<u128>::dangling().as_ptr().cast(), len: 0 };

    #[inline]
    pub(crate) fn new(start: *mut u8, len: usize) -> Self {
        if len == 0 { Self::EMPTY } else { Self { start, len } }
    }

    /// # Safety
    /// The bytes are aligned for `T`, and alive for `'a`.
    #[inline]
    pub(crate) unsafe fn read<'a, T: Pod>(self) -> &'a [T] {
        // SAFETY: the caller's promise. Another thread of the program may write them, as it may during any call of
        // numpy; the core takes them as plain data, so that changes only the values.
        unsafe { std::slice::from_raw_parts(self.start.cast(), self.len / size_of::<T>()) }
    }

    /// # Safety
    /// As for [`read`](Self::read), and they may be written.
    #[inline]
    pub(crate) unsafe fn write<'a, T: Pod>(self) -> &'a mut [T] {
        // SAFETY: as in `read`.
        unsafe { std::slice::from_raw_parts_mut(self.start.cast(), self.len / size_of::<T>()) }
    }

    #[inline]
    pub(crate) fn overlaps(self, other: Self) -> bool {
        let (this, that) = (self.start.addr(), other.start.addr());
        this.max(that) < (this + self.len).min(that + other.len)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// What keeps the memory where it is.
enum Owner {
    Numpy(Py<PyAny>, OnceCell<Py<PyAny>>),
    Buffer { _export: buffer::Export },
    Tensor { _tensor: dlpack::Tensor, storage: Option<Py<PyAny>> },
}

/// It is made and dropped with the GIL.
pub(crate) struct Array {
    /// The object's own memory if that is contiguous, aligned and in the machine's byte order. Otherwise a copy.
    pub(crate) span: Span,
    pub(crate) dtype: Dtype,
    staged: Option<Box<Staged>>,
    owner: Owner,
}

// SAFETY: the memory belongs to Python objects, which any thread that has the GIL may use.
unsafe impl Send for Array {}

impl Array {
    /// `name` is the argument's.
    #[inline]
    pub(crate) fn of(object: &Bound<'_, PyAny>, name: &str, access: Access) -> Result<Self, Refusal> {
        match numpy::contiguous(object, access) {
            Some((span, dtype)) => Ok(Self { span, dtype, staged: None, owner: Owner::numpy(object) }),
            None => Self::of_any(object, access).map_err(|why| format!("`{name}` {}", why.0).into()),
        }
    }

    #[inline(never)]
    fn of_any(object: &Bound<'_, PyAny>, access: Access) -> Result<Self, Refusal> {
        if numpy::is_array(object) {
            numpy::open(object, access)
        } else if buffer::is_offered(object) {
            buffer::open(object, access)
        } else {
            dlpack::open(object, access)
        }
    }

    /// # Safety
    /// `owner` keeps the elements of `layout` alive.
    unsafe fn new(layout: Layout<'_>, access: Access, owner: Owner) -> Result<Self, Refusal> {
        if access == Access::Write && !layout.is_writable {
            return Err("is read-only, but the call writes to it; pass a writable array".into());
        }
        let (dtype, len) = (layout.dtype, layout.len()?);
        if len == 0 || layout.is_plain() {
            return Ok(Self { span: Span::new(layout.start, len), dtype, staged: None, owner });
        }
        // SAFETY: the caller's promise.
        let mut staged = Box::new(unsafe { Staged::of(&layout, access) }?);
        Ok(Self { span: staged.span(), dtype, staged: Some(staged), owner })
    }

    /// Lets the call use a copy of an input.
    pub(crate) fn copy(&mut self) -> Result<(), Refusal> {
        let shape = [(self.span.len / self.dtype.size) as isize];
        // SAFETY: the span is alive.
        let mut staged =
            Box::new(unsafe { Staged::of(&Layout::new(self.span.start, self.dtype, &shape), Access::Read) }?);
        (self.span, self.staged) = (staged.span(), Some(staged));
        Ok(())
    }

    /// Keeps other code from resizing the array. It must come before any can run.
    pub(crate) fn pin(&self, py: Python<'_>) {
        if let Owner::Numpy(array, pin) = &self.owner {
            pin.get_or_init(|| numpy::pin(array.bind(py)));
        }
    }

    /// As [`pin`](Self::pin), if the array's `object` is a tensor of torch. That cannot be undone.
    pub(crate) fn pin_for_good(&mut self, object: &Bound<'_, PyAny>) -> PyResult<()> {
        if let Owner::Tensor { storage, .. } = &mut self.owner {
            *storage = Some(
                object.py().import("unicomm._operators")?.call_method1("pin_tensor", (object,))?.unbind(),
            );
        }
        Ok(())
    }

    /// Brings the object up to date with what a call has written.
    #[inline]
    pub(crate) fn write_back(&mut self) {
        if let Some(staged) = &mut self.staged {
            // SAFETY: the owner is alive.
            unsafe { staged.write_back() };
        }
    }
}

impl Owner {
    #[inline]
    fn numpy(array: &Bound<'_, PyAny>) -> Self {
        Self::Numpy(array.clone().unbind(), OnceCell::new())
    }
}

const HOLDS_OBJECTS: &str = "holds Python objects, whose addresses mean nothing to another rank; pass numbers, or use a \
                             call for objects such as send_object";
