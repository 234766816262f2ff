//! A broadcast that leaves one copy on each node.

use std::ffi::c_int;

use comm_core::internal::agreement::Call;
use pyo3::ffi;
use pyo3::prelude::*;
use unicomm::Error;
use unicomm::bytes::Bytes;

use crate::arguments::natural;
use crate::array::{Access, Array};
use crate::error::Outcome;
use crate::team::Team;

/// Offers the node's copy to numpy, and keeps it alive.
#[pyclass(frozen, module = "unicomm._core")]
pub(crate) struct Shared(Bytes);

#[pymethods]
impl Shared {
    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> Outcome<()> {
        let bytes = this.get().0.read().map_err(Error::from)?;
        let (start, len) = (bytes.as_ptr().cast_mut().cast(), bytes.len() as isize);
        // SAFETY: Python gives a view to fill, which is read-only and then holds this object.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, 1, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py()).into()),
        }
    }
}

/// The bytes of the root's `array`.
#[pyfunction]
pub(crate) fn broadcast_shared(
    team: &Team,
    array: &Bound<'_, PyAny>,
    root: &Bound<'_, PyAny>,
) -> Outcome<Shared> {
    let both = natural(root, "root").and_then(|root: usize| {
        Ok((root, (root == team.rank).then(|| Array::of(array, "array", Access::Read)).transpose()?))
    });
    let (root, array) = both.map_err(|refusal| team.refuse(Call::BroadcastShared, refusal))?;
    // SAFETY: the array is held.
    let copy = array.map_or(Ok(Bytes::new()), |it| Bytes::copy_from_slice::<u8>(unsafe { it.span.read() }));
    let copy = copy.map_err(|error| team.refuse(Call::BroadcastShared, error.to_string().into()))?;
    team.slowly("broadcast_shared", |team| team.broadcast_shared(&copy, root)).map(Shared)
}
