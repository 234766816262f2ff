//! Arrays that offer DLPack, such as torch's tensors. The structs are those of dlpack.h, version 1.3.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::NonNull;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use pyo3::{ffi, intern};

use super::{Access, Array, InFlight, Layout, Owner};
use crate::element::{Dtype, Element};
use crate::error::Refusal;

#[repr(C)]
pub(super) struct Description {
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
pub(super) struct Legacy {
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
pub(super) const ON_THE_HOST: [i32; 3] = [1, 3, 11];

/// An export in either form.
#[derive(Clone, Copy)]
pub(super) enum Managed {
    Legacy(NonNull<Legacy>),
    Versioned(NonNull<Versioned>),
}

// SAFETY: it is only an address, and each use has the GIL.
unsafe impl Send for Managed {}
// SAFETY: likewise.
unsafe impl Sync for Managed {}

const NAMES: [&CStr; 2] = [c"dltensor", c"dltensor_versioned"];

impl Managed {
    /// # Safety
    /// Capsules with these names hold the two forms.
    pub(super) unsafe fn named(capsule: &Bound<'_, PyAny>, [legacy, versioned]: [&CStr; 2]) -> Option<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            contents(capsule, versioned)
                .map(Self::Versioned)
                .or_else(|| contents(capsule, legacy).map(Self::Legacy))
        }
    }

    /// What a capsule from `__dlpack__` holds.
    pub(super) fn in_capsule(capsule: &Bound<'_, PyAny>) -> Option<Self> {
        // SAFETY: the protocol gives those names to these structs.
        unsafe { Self::named(capsule, NAMES) }
    }

    pub(super) fn address(self) -> usize {
        match self {
            Self::Legacy(it) => it.addr().get(),
            Self::Versioned(it) => it.addr().get(),
        }
    }

    /// One of the same form at another address.
    pub(super) fn at(self, address: usize) -> Option<Self> {
        let it = NonNull::<u8>::new(std::ptr::with_exposed_provenance_mut(address))?;
        Some(if let Self::Legacy(_) = self { Self::Legacy(it.cast()) } else { Self::Versioned(it.cast()) })
    }

    /// The addresses of its deleter and of its context.
    ///
    /// # Safety
    /// It is alive.
    pub(super) unsafe fn owner(self) -> (usize, usize) {
        // SAFETY: the caller's promise. These fields are the same in every version.
        let (deleter, manager) = unsafe {
            match self {
                Self::Legacy(it) => (it.as_ref().deleter.map(|it| it as usize), it.as_ref().manager),
                Self::Versioned(it) => (it.as_ref().deleter.map(|it| it as usize), it.as_ref().manager),
            }
        };
        (deleter.unwrap_or(0), manager.expose_provenance())
    }
}

/// An export that this side owns.
pub(crate) struct Tensor(pub(super) Managed);

impl Drop for Tensor {
    fn drop(&mut self) {
        // SAFETY: this owns the tensor.
        unsafe {
            match self.0 {
                Managed::Legacy(it) => it.as_ref().deleter.map(|delete| delete(it.as_ptr())),
                Managed::Versioned(it) => it.as_ref().deleter.map(|delete| delete(it.as_ptr())),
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
            (0, Some(tensor)) => Ok(Some(Tensor(Managed::Versioned(tensor)))),
            _ => Err(PyErr::fetch(py)),
        }
    }
}

pub(super) fn by_method(object: &Bound<'_, PyAny>, stream: Option<usize>) -> Result<Tensor, Refusal> {
    let py = object.py();
    let Some(method) = object.getattr_opt(intern!(py, "__dlpack__"))? else {
        let kind = object.get_type().name()?;
        return Err(format!(
            "is a {kind}, not an array; pass a numpy array, a buffer or a DLPack array, or use a call for objects \
             such as send_object"
        )
        .into());
    };
    let (version, options) = (intern!(py, "max_version"), stream.map(|it| ("stream", it)).into_py_dict(py)?);
    options.set_item(version, (MAJOR_VERSION, 0))?;
    let capsule = match method.call((), Some(&options)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            options.del_item(version).and_then(|()| method.call((), Some(&options)))
        }
        capsule => capsule,
    }?;
    let managed = Managed::in_capsule(&capsule).ok_or("gave no DLPack tensor")?;
    let used = if let Managed::Legacy(_) = managed { c"used_dltensor" } else { c"used_dltensor_versioned" };
    // SAFETY: it is a capsule, and the new name passes the tensor to its consumer.
    unsafe { ffi::PyCapsule_SetName(capsule.as_ptr(), used.as_ptr()) };
    Ok(Tensor(managed))
}

#[cold]
fn elsewhere(device: impl std::fmt::Display) -> Refusal {
    format!("is on the device {device}, but this call is for the CPU's memory; move it there, or use unicomm.Gpu or \
        torch's back end \"cuda:unicomm\"").into()
}

/// A producer's own error seldom says that the device is what is wrong.
#[cold]
fn explain(object: &Bound<'_, PyAny>, refusal: Refusal) -> Refusal {
    let device = object.getattr("device").map(|device| device.to_string());
    device.ok().filter(|device| !device.to_lowercase().contains("cpu")).map_or(refusal, elsewhere)
}

impl Tensor {
    /// Also gives the rest of the description. `object` is what was exported.
    ///
    /// # Safety
    /// The tensor lives for `'a`.
    pub(super) unsafe fn layout<'a>(
        &self,
        object: &Bound<'_, PyAny>,
    ) -> Result<(Layout<'a>, &'a Description), Refusal> {
        // SAFETY: this owns the struct, whose version comes first in all.
        let (it, flags) = unsafe {
            match self.0 {
                Managed::Legacy(it) => (&it.as_ref().tensor, 0),
                Managed::Versioned(it) if (*it.as_ptr()).version[0] == MAJOR_VERSION => {
                    (&it.as_ref().tensor, it.as_ref().flags)
                }
                Managed::Versioned(_) => {
                    return Err("has a later version of DLPack than 1; pass it as a numpy array".into());
                }
            }
        };
        let bits = usize::from(it.bits) * usize::from(it.lanes);
        if !bits.is_multiple_of(8) {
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
        Ok((layout, it))
    }
}

pub(super) fn open(object: &Bound<'_, PyAny>, access: Access) -> Result<Array, Refusal> {
    let tensor = by_exchange_api(object)
        .map_err(Refusal::from)
        .and_then(|tensor| tensor.map_or_else(|| by_method(object, None), Ok));
    let tensor = tensor.map_err(|refusal| explain(object, refusal))?;
    // SAFETY: the array is the tensor's last owner, and keeps nothing of the layout.
    let (layout, it) = unsafe { tensor.layout(object) }?;
    if !ON_THE_HOST.contains(&it.device_type) {
        return Err(explain(
            object,
            elsewhere(format_args!("{} of DLPack's type {}", it.device_id, it.device_type)),
        ));
    }
    // A null base with an offset lies in the first page.
    let of_torch = match layout.len()? {
        0 => None,
        _ if it.data.addr() < 4096 => {
            return Err(
                "has no memory; pass the plain tensor that holds its elements, or resize its storage".into(),
            );
        }
        _ => InFlight::of(object, &layout)?.map(Box::new),
    };
    // SAFETY: the tensor keeps the elements, or else the storage does.
    unsafe { Array::new(layout, access, Owner::Tensor { export: tensor, of_torch }) }
}
