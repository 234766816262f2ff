//! Objects with Python's buffer protocol, which cannot be resized while it is in use.

use std::ffi::CStr;

use pyo3::ffi;
use pyo3::prelude::*;

use super::{Access, Array, HOLDS_OBJECTS, Layout, Owner};
use crate::element::Dtype;
use crate::error::Refusal;

/// It is boxed because it may point into itself.
pub(super) struct Export(Box<ffi::Py_buffer>);

impl Export {
    /// The exporter, which this holds, or null.
    pub(super) fn object(&self) -> *mut ffi::PyObject {
        self.0.obj
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        // SAFETY: it was filled by `PyObject_GetBuffer`, and an array is dropped with the GIL.
        unsafe { ffi::PyBuffer_Release(&mut *self.0) }
    }
}

pub(super) fn is_offered(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: it takes any object.
    unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) != 0 }
}

pub(super) fn open(object: &Bound<'_, PyAny>, access: Access) -> Result<Array, Refusal> {
    let mut view = Box::new(ffi::Py_buffer::new());
    // SAFETY: it takes any object.
    if unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view, ffi::PyBUF_RECORDS_RO) } != 0 {
        let error = PyErr::fetch(object.py());
        // Some arrays offer a buffer only for the types that it can name.
        return if object.hasattr("__dlpack__")? {
            super::dlpack::open(object, access)
        } else {
            Err(error.into())
        };
    }
    let export = Export(view);
    let view = &*export.0;
    // SAFETY: where they are not null, the format is a text and the others have an entry for each dimension.
    let (format, [shape, strides]) = unsafe {
        let each = |values: *mut isize| {
            (!values.is_null()).then(|| std::slice::from_raw_parts(values, view.ndim as usize))
        };
        (
            if view.format.is_null() { b"B" } else { CStr::from_ptr(view.format).to_bytes() },
            [each(view.shape), each(view.strides)],
        )
    };
    // The names of fields lie between colons.
    if format.split(|&letter| letter == b':').step_by(2).any(|types| types.contains(&b'O')) {
        return Err(HOLDS_OBJECTS.into());
    }
    let (is_swapped, letters) = match format {
        [b'<', rest @ ..] => (cfg!(target_endian = "big"), rest),
        [b'>' | b'!', rest @ ..] => (cfg!(target_endian = "little"), rest),
        [b'@' | b'=', rest @ ..] | rest => (false, rest),
    };
    let kind = match letters {
        b"?" => b'b',
        [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => b'i',
        [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' | b'c'] => b'u',
        [b'e' | b'f' | b'd'] => b'f',
        [b'Z', b'f' | b'd'] => b'c',
        _ => b'V',
    };
    let layout = Layout {
        strides: strides.map(|strides| (strides, 1)),
        is_swapped,
        is_writable: view.readonly == 0,
        ..Layout::new(
            view.buf.cast(),
            Dtype::from_kind(kind, view.itemsize as usize),
            shape.unwrap_or_default(),
        )
    };
    // SAFETY: the export keeps the elements.
    unsafe { Array::new(layout, access, Owner::Buffer(export)) }
}
