//! numpy's arrays, read from their fields. The buffer protocol takes as long as a short collective, and lacks bfloat16.

use std::ffi::c_int;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;
use pyo3::{ffi, intern};

use super::{Access, Array, HOLDS_OBJECTS, Layout, Owner, Shape, Span};
use crate::element::{Dtype, Element};
use crate::error::Refusal;

/// The start of `PyArrayObject_fields`, which is part of the ABI of numpy 1 and 2.
#[repr(C)]
struct Fields {
    head: ffi::PyObject,
    data: *mut u8,
    nd: c_int,
    dimensions: *const isize,
    strides: *const isize,
    base: *mut ffi::PyObject,
    descr: *const Descr,
    flags: c_int,
}

/// Likewise, of `PyArray_Descr`.
#[repr(C)]
struct Descr {
    head: ffi::PyObject,
    typeobj: *mut ffi::PyTypeObject,
    kind: u8,
    letter: u8,
    byteorder: u8,
    former_flags: u8,
    type_num: c_int,
}

const C_CONTIGUOUS: c_int = 0x1;
const ALIGNED: c_int = 0x100;
const WRITEABLE: c_int = 0x400;
const OTHER_ORDER: u8 = if cfg!(target_endian = "little") { b'>' } else { b'<' };

impl Descr {
    /// From `enum NPY_TYPES`, where a `long` has 64 bits.
    #[inline]
    fn builtin(&self) -> Option<Dtype> {
        use Element::*;
        const FIRST: [Element; 16] =
            [Bool, I8, U8, I16, U16, I32, U32, I64, U64, I64, U64, F32, F64, Other, C64, C128];
        const HALF: c_int = 23;
        let element = if self.type_num == HALF { F16 } else { *FIRST.get(self.type_num as usize)? };
        (element != Other).then(|| Dtype::of(element))
    }
}

#[inline]
fn fields<'a>(object: &'a Bound<'_, PyAny>) -> Option<(&'a Fields, &'a Descr)> {
    static NDARRAY: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let ndarray = NDARRAY.import(object.py(), "numpy", "ndarray").ok()?;
    // SAFETY: an instance of that type has these fields, and holds its descriptor.
    unsafe {
        (ffi::PyObject_TypeCheck(object.as_ptr(), ndarray.as_type_ptr()) != 0).then(|| {
            let fields = &*object.as_ptr().cast::<Fields>();
            (fields, &*fields.descr)
        })
    }
}

impl Fields {
    #[inline]
    fn each(&self, values: *const isize) -> &[isize] {
        // SAFETY: the array has a dimension and a stride for each of `nd`.
        if self.nd == 0 { &[] } else { unsafe { std::slice::from_raw_parts(values, self.nd as usize) } }
    }
}

#[inline]
pub(super) fn is_array(object: &Bound<'_, PyAny>) -> bool {
    fields(object).is_some()
}

/// The usual case.
#[inline]
pub(super) fn contiguous(object: &Bound<'_, PyAny>, access: Access) -> Option<(Span, Dtype, Shape)> {
    let (array, descr) = fields(object)?;
    let needed = C_CONTIGUOUS | ALIGNED | if access == Access::Write { WRITEABLE } else { 0 };
    let dtype =
        descr.builtin().filter(|_| array.flags & needed == needed && descr.byteorder != OTHER_ORDER)?;
    let extents = array.each(array.dimensions);
    Some((
        Span::new(array.data, extents.iter().product::<isize>() as usize * dtype.size),
        dtype,
        Shape::of(extents),
    ))
}

pub(super) fn open(object: &Bound<'_, PyAny>, access: Access) -> Result<Array, Refusal> {
    let py = object.py();
    let (_, descr) = fields(object).ok_or("is not an array")?;
    let dtype = match descr.builtin() {
        Some(dtype) => dtype,
        None => {
            // SAFETY: a descriptor is an object.
            let dtype = unsafe { Bound::from_borrowed_ptr(py, std::ptr::from_ref(descr).cast_mut().cast()) };
            if dtype.getattr(intern!(py, "hasobject"))?.is_truthy()? {
                return Err(HOLDS_OBJECTS.into());
            }
            let name = dtype.getattr(intern!(py, "type"))?.getattr(intern!(py, "__name__"))?;
            match dtype.getattr(intern!(py, "itemsize"))?.extract()? {
                2 if name.eq(intern!(py, "bfloat16"))? => Dtype::of(Element::BF16),
                size => Dtype { element: Element::Other, size },
            }
        }
    };
    let (array, descr) = fields(object).ok_or("is not an array")?;
    let layout = Layout {
        strides: Some((array.each(array.strides), 1)),
        is_swapped: descr.byteorder == OTHER_ORDER,
        is_writable: array.flags & WRITEABLE != 0,
        ..Layout::new(array.data, dtype, array.each(array.dimensions))
    };
    // SAFETY: an array keeps its elements.
    unsafe { Array::new(layout, access, Owner::numpy(object)) }
}

/// If `object` is an array: what it is a view of, if anything.
pub(super) fn base<'py>(object: &Bound<'py, PyAny>) -> Option<Option<Bound<'py, PyAny>>> {
    // SAFETY: an array's base is an object or null.
    fields(object).map(|(array, _)| unsafe { Bound::from_borrowed_ptr_or_opt(object.py(), array.base) })
}
