//! A Python object's elements as one contiguous range, in the order of their indices.

mod buffer;
mod device;
mod dlpack;
mod numpy;
mod pins;
mod shape;
mod staging;
mod storage;
mod views;

use std::cell::OnceCell;
use std::ptr::NonNull;

use bytemuck::Pod;
use pyo3::ffi;
use pyo3::prelude::*;

pub(crate) use self::device::OnDevice;
use self::pins::Pins;
pub(crate) use self::shape::{Contents, Shape};
use self::staging::{Layout, Staged};
use self::storage::{InFlight, Storage};
use crate::element::{Dtype, Element};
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
    Numpy(Py<PyAny>),
    Buffer(buffer::Export),
    Tensor {
        export: dlpack::Tensor,
        of_torch: Option<Box<InFlight>>,
    },
    /// Numba's code holds this object.
    Compiled(NonNull<ffi::PyObject>),
}

/// It is made and dropped with the GIL.
pub(crate) struct Array {
    /// The object's own memory if that is contiguous, aligned and in the machine's byte order. Otherwise a copy.
    pub(crate) span: Span,
    pub(crate) dtype: Dtype,
    pub(crate) shape: Shape,
    staged: Option<Box<Staged>>,
    pins: OnceCell<Pins>,
    owner: Owner,
}

// SAFETY: the memory belongs to Python objects, which any thread that has the GIL may use.
unsafe impl Send for Array {}

impl Array {
    /// `name` is the argument's.
    #[inline]
    pub(crate) fn of(object: &Bound<'_, PyAny>, name: &str, access: Access) -> Result<Self, Refusal> {
        match numpy::contiguous(object, access) {
            Some((span, dtype, shape)) => Ok(Self::plain(span, dtype, shape, Owner::numpy(object))),
            None => Self::of_any(object, access).map_err(|why| format!("`{name}` {}", why.0).into()),
        }
    }

    /// Stands for the object that an array of Numba's is a view of, only to [`pin`](Self::pin) it.
    ///
    /// # Safety
    /// The object outlives the result, which needs the GIL to be dropped only if it [is pinned](Self::is_pinned).
    #[inline]
    pub(crate) unsafe fn behind_compiled(object: NonNull<ffi::PyObject>) -> Self {
        Self::plain(Span::EMPTY, Dtype::of(Element::U8), Shape::default(), Owner::Compiled(object))
    }

    #[inline]
    fn plain(span: Span, dtype: Dtype, shape: Shape, owner: Owner) -> Self {
        Self { span, dtype, shape, staged: None, pins: OnceCell::new(), owner }
    }

    /// Whether [`of`](Self::of) may run Python code for this object, and so let other threads run.
    #[inline]
    pub(crate) fn may_run_code(object: &Bound<'_, PyAny>) -> bool {
        !numpy::is_array(object)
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
            return Err(READ_ONLY.into());
        }
        let (dtype, len, shape) = (layout.dtype, layout.len()?, Shape::of(layout.shape));
        if len == 0 || layout.is_plain() {
            return Ok(Self::plain(Span::new(layout.start, len), dtype, shape, owner));
        }
        // SAFETY: the caller's promise.
        let mut staged = Box::new(unsafe { Staged::of(&layout, access) }?);
        Ok(Self { span: staged.span(), dtype, shape, staged: Some(staged), pins: OnceCell::new(), owner })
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

    /// Keeps other code from resizing the array, or what it is a view of. It must come before any can run.
    pub(crate) fn pin(&self, py: Python<'_>) {
        // SAFETY: the owner keeps each of these alive.
        let object = || unsafe {
            match &self.owner {
                Owner::Numpy(array) => Some(array.bind(py).clone()),
                Owner::Buffer(export) => Bound::from_borrowed_ptr_or_opt(py, export.object()),
                Owner::Compiled(object) => Bound::from_borrowed_ptr_or_opt(py, object.as_ptr()),
                Owner::Tensor { of_torch: Some(tensor), .. } => views::behind_storage(py, &tensor.storage),
                Owner::Tensor { export, .. } => views::behind_export(py, export.0),
            }
        };
        self.pins.get_or_init(|| Pins::of(object()));
    }

    #[inline]
    pub(crate) fn is_pinned(&self) -> bool {
        self.pins.get().is_some()
    }

    /// Whether the call uses a copy.
    pub(crate) fn is_copy(&self) -> bool {
        self.staged.is_some()
    }

    /// Brings the object up to date with such a copy of an output. It needs no GIL.
    #[inline]
    pub(crate) fn write_back(&mut self) {
        if let Some(staged) = &mut self.staged {
            // SAFETY: the owner is alive.
            unsafe { staged.write_back() };
        }
    }

    /// After a call: brings the objects up to date with what it has written, and checks that they still have that memory.
    #[inline]
    pub(crate) fn finish<'a>(
        py: Python<'_>,
        arrays: impl IntoIterator<Item = &'a mut Self>,
    ) -> Result<(), Refusal> {
        let mut are_unchanged = true;
        for array in arrays {
            array.write_back();
            if let Owner::Tensor { of_torch: Some(tensor), .. } = &array.owner {
                are_unchanged &= tensor.is_unchanged(py);
            }
            are_unchanged &=
                array.pins.get().is_none_or(|pins| pins.storages.iter().all(Storage::is_unmoved));
        }
        if are_unchanged { Ok(()) } else { Err(CHANGED.into()) }
    }
}

impl Owner {
    #[inline]
    fn numpy(array: &Bound<'_, PyAny>) -> Self {
        Self::Numpy(array.clone().unbind())
    }
}

const READ_ONLY: &str = "is read-only, but the call writes to it; pass a writable array";

const HOLDS_OBJECTS: &str = "holds Python objects, whose addresses mean nothing to another rank; pass numbers, or use a \
                             call for objects such as send_object";

const CHANGED: &str =
    "a tensor was resized or given other memory while the call had it; wait for the call first";
