//! Arrays that offer DLPack, such as torch's tensors. The structs are those of dlpack.h, version 1.3.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::NonNull;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use pyo3::{ffi, intern};

use super::{Access, Array, Layout, Owner, Storage};
use crate::element::{Dtype, Element};
use crate::error::Refusal;

#[repr(C)]
struct Description {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const isize,
    strides: *const isize,
    byte_offset: usize,
}

#[repr(C)]
pub(super) struct Managed {
    tensor: Description,
    manager: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

#[repr(C)]
pub(super) struct Versioned {
    version: [u32; 2],
    manager: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    tensor: Description,
}

/// The start of `DLPackExchangeAPI`.
#[repr(C)]
struct ExchangeApi {
    version: [u32; 2],
    previous: *const c_void,
    allocator: *const c_void,
    from_object: unsafe extern "C" fn(*mut ffi::PyObject, *mut *mut Versioned) -> c_int,
}

const MAJOR_VERSION: u32 = 1;
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;
const COMPLEX: u8 = 5;
/// The CPU, and the pinned host memory of CUDA and ROCm.
const ON_THE_HOST: [i32; 3] = [1, 3, 11];

pub(super) enum Tensor {
    Managed(NonNull<Managed>),
    Versioned(NonNull<Versioned>),
}

impl Drop for Tensor {
    fn drop(&mut self) {
        // SAFETY: this owns the tensor.
        unsafe {
            match *self {
                Self::Managed(it) => it.as_ref().deleter.map(|delete| delete(it.as_ptr())),
                Self::Versioned(it) => it.as_ref().deleter.map(|delete| delete(it.as_ptr())),
            };
        }
    }
}

/// # Safety
/// A capsule with that name holds a `T`.
unsafe fn contents<T>(capsule: &Bound<'_, PyAny>, name: &CStr) -> Option<NonNull<T>> {
    // SAFETY: the first takes any object, and the second cannot fail after it.
    unsafe {
        let is_valid = ffi::PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) != 0;
        is_valid.then(|| NonNull::new(ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()).cast()))?
    }
}

/// The way through C, which runs no Python code.
fn by_exchange_api(object: &Bound<'_, PyAny>) -> PyResult<Option<Tensor>> {
    let py = object.py();
    let Some(capsule) = object.get_type().getattr_opt(intern!(py, "__dlpack_c_exchange_api__"))? else {
        return Ok(None);
    };
    // SAFETY: the protocol gives this capsule such a table, whose function takes an instance of the type.
    unsafe {
        let api = contents::<ExchangeApi>(&capsule, c"dlpack_exchange_api");
        let Some(api) = api.filter(|api| (*api.as_ptr()).version[0] == MAJOR_VERSION) else {
            return Ok(None);
        };
        let mut tensor = std::ptr::null_mut();
        match ((api.as_ref().from_object)(object.as_ptr(), &mut tensor), NonNull::new(tensor)) {
            (0, Some(tensor)) => Ok(Some(Tensor::Versioned(tensor))),
            _ => Err(PyErr::fetch(py)),
        }
    }
}

fn by_method(object: &Bound<'_, PyAny>) -> Result<Tensor, Refusal> {
    let py = object.py();
    let Some(method) = object.getattr_opt(intern!(py, "__dlpack__"))? else {
        let kind = object.get_type().name()?;
        return Err(format!(
            "is a {kind}, not an array; pass a numpy array, a buffer or a DLPack array, or use a call for objects \
             such as send_object"
        )
        .into());
    };
    let capsule = match method.call((), Some(&[("max_version", (MAJOR_VERSION, 0))].into_py_dict(py)?)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => method.call0(),
        capsule => capsule,
    }?;
    // SAFETY: the protocol gives these names to these structs, and the new name passes one to its consumer.
    unsafe {
        let (tensor, used) = match contents(&capsule, c"dltensor_versioned") {
            Some(tensor) => (Tensor::Versioned(tensor), c"used_dltensor_versioned"),
            None => (
                Tensor::Managed(contents(&capsule, c"dltensor").ok_or("gave no DLPack tensor")?),
                c"used_dltensor",
            ),
        };
        ffi::PyCapsule_SetName(capsule.as_ptr(), used.as_ptr());
        Ok(tensor)
    }
}

#[cold]
fn elsewhere(device: impl std::fmt::Display) -> Refusal {
    format!("is on the device {device}, but only the CPU's memory is served; move it there first").into()
}

/// A producer's own error seldom says that the device is what is wrong.
#[cold]
fn explain(object: &Bound<'_, PyAny>, refusal: Refusal) -> Refusal {
    let device = object.getattr("device").map(|device| device.to_string());
    device.ok().filter(|device| !device.to_lowercase().contains("cpu")).map_or(refusal, elsewhere)
}

pub(super) fn open(object: &Bound<'_, PyAny>, access: Access) -> Result<Array, Refusal> {
    let tensor = by_exchange_api(object)
        .map_err(Refusal::from)
        .and_then(|tensor| tensor.map_or_else(|| by_method(object), Ok));
    let tensor = tensor.map_err(|refusal| explain(object, refusal))?;
    // SAFETY: `tensor` owns the struct, whose version comes first in all.
    let (it, flags) = unsafe {
        match tensor {
            Tensor::Managed(it) => (&it.as_ref().tensor, 0),
            Tensor::Versioned(it) if (*it.as_ptr()).version[0] == MAJOR_VERSION => {
                (&it.as_ref().tensor, it.as_ref().flags)
            }
            Tensor::Versioned(_) => {
                return Err("has a later version of DLPack than 1; pass it as a numpy array".into());
            }
        }
    };
    let bits = usize::from(it.bits) * usize::from(it.lanes);
    if !ON_THE_HOST.contains(&it.device_type) {
        return Err(explain(
            object,
            elsewhere(format_args!("{} of DLPack's type {}", it.device_id, it.device_type)),
        ));
    } else if !bits.is_multiple_of(8) {
        return Err("has elements that are not whole bytes; view it as uint8".into());
    } else if it.code == COMPLEX
        && object.call_method0("is_conj").is_ok_and(|it| it.is_truthy().unwrap_or(false))
    {
        return Err("is a lazy conjugate, whose memory has other values; call resolve_conj first".into());
    }
    let dtype = match (it.code, it.lanes) {
        (4, 1) if bits == 16 => Dtype::of(Element::BF16),
        (code, 1) => Dtype::from_kind(*b"iufVVcb".get(usize::from(code)).unwrap_or(&b'V'), bits / 8),
        _ => Dtype { element: Element::Other, size: bits / 8 },
    };
    let each = |values: *const isize| {
        // SAFETY: where they are not null, they have an entry for each dimension.
        (!values.is_null()).then(|| unsafe { std::slice::from_raw_parts(values, it.ndim as usize) })
    };
    let layout = Layout {
        strides: each(it.strides).map(|strides| (strides, dtype.size as isize)),
        is_writable: flags & (READ_ONLY | IS_COPIED) == 0,
        ..Layout::new(it.data.wrapping_add(it.byte_offset), dtype, each(it.shape).unwrap_or_default())
    };
    // A null base with an offset lies in the first page.
    let storage = match layout.len()? {
        0 => None,
        _ if it.data.addr() < 4096 => {
            return Err(
                "has no memory; pass the plain tensor that holds its elements, or resize its storage".into(),
            );
        }
        _ => Storage::of(object, &layout)?.map(Box::new),
    };
    // SAFETY: the tensor keeps the elements, or else the storage does.
    unsafe { Array::new(layout, access, Owner::Tensor { _tensor: tensor, storage }) }
}
