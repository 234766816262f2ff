//! Finds what a view between numpy and torch shows, though neither library says so.
//!
//! Such a view keeps its source alive through a deleter and a context. Each kind of view is made once of a known source, to
//! learn its deleter and to check where the context has the source. A view with that deleter then has its source there too.

use std::ffi::CStr;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::IntoPyDict;
use pyo3::{ffi, intern};

use super::Storage;
use super::dlpack::Managed;

type Any<'py> = Bound<'py, PyAny>;

/// # Safety
/// There is a word at that index from `address`.
unsafe fn word(address: usize, index: usize) -> usize {
    // SAFETY: the caller's promise.
    unsafe { std::ptr::with_exposed_provenance::<usize>(address).add(index).read() }
}

/// Exports of `sample` in both forms of DLPack, as far as it has them.
fn exports<'py>(sample: &Any<'py>) -> impl Iterator<Item = (Any<'py>, Managed)> {
    let latest = [("max_version", (1, 0))].into_py_dict(sample.py()).ok();
    let capsules = [None, latest].map(|options| sample.call_method("__dlpack__", (), options.as_ref()).ok());
    capsules.into_iter().flatten().filter_map(|capsule| Managed::in_capsule(&capsule).map(|it| (capsule, it)))
}

fn sample_of<'py>(py: Python<'py>, library: &str) -> PyResult<Any<'py>> {
    py.import(library)?.call_method1("zeros", (1,))
}

/// The deleters of those exports of `sample` whose context passes the check.
fn deleters(sample: PyResult<Any<'_>>, check: impl Fn(&Any<'_>, usize) -> bool) -> Vec<usize> {
    let Ok(sample) = sample else { return Vec::new() };
    let checked = |(_capsule, export): (Any<'_>, Managed)| {
        // SAFETY: the capsule holds the export, and so the context, until after the check.
        let (deleter, context) = unsafe { export.owner() };
        check(&sample, context).then_some(deleter)
    };
    exports(&sample).filter_map(checked).collect()
}

/// The array or tensor of which `managed` is an export, if that is numpy's or torch's.
///
/// # Safety
/// It is alive.
pub(super) unsafe fn behind_export(py: Python<'_>, managed: Managed) -> Option<Any<'_>> {
    static OF_NUMPY: PyOnceLock<Vec<usize>> = PyOnceLock::new();
    static OF_TORCH: PyOnceLock<Vec<usize>> = PyOnceLock::new();
    // SAFETY: the caller's promise.
    let (deleter, context) = unsafe { managed.owner() };
    let is_array = |array: &Any<'_>, context| array.as_ptr().addr() == context;
    if OF_NUMPY.get_or_init(py, || deleters(sample_of(py, "numpy"), is_array)).contains(&deleter) {
        // SAFETY: numpy's context is the array.
        return unsafe {
            Bound::from_borrowed_ptr_or_opt(py, std::ptr::with_exposed_provenance_mut(context))
        };
    }
    let torch = py.import("sys").ok()?.getattr("modules").ok()?.get_item("torch").ok()?;
    // SAFETY: torch's context is a struct that starts with the address of a `TensorImpl`.
    let address_in = |context| unsafe { word(context, 0) };
    let is_tensor = |tensor: &Any<'_>, context| {
        tensor.getattr("_cdata").is_ok_and(|it| it.eq(address_in(context)).is_ok_and(|it| it))
    };
    if !OF_TORCH.get_or_init(py, || deleters(sample_of(py, "torch"), is_tensor)).contains(&deleter) {
        return None;
    }
    let address = std::ptr::with_exposed_provenance_mut(address_in(context));
    // SAFETY: it gives a new reference or null.
    let address =
        unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyCapsule_New(address, std::ptr::null(), None)) };
    torch.getattr("_C").ok()?.call_method1("_wrap_tensor_impl", (address.ok()?,)).ok()
}

/// For the base of an array from `np.from_dlpack`.
pub(super) fn behind_capsule<'py>(capsule: &Any<'py>) -> Option<Any<'py>> {
    const NAMES: [&CStr; 2] = [c"numpy_dltensor", c"numpy_dltensor_versioned"];
    // SAFETY: numpy gives these names to the capsules in which it keeps an export.
    unsafe { behind_export(capsule.py(), Managed::named(capsule, NAMES)?) }
}

/// A kind of tensor whose memory is freed by a `std::function` that has captured one address.
struct Bridge {
    deleter: usize,
    /// The code that runs the function.
    invoker: usize,
    /// What the address is of, if not of a Python object.
    export: Option<Managed>,
}

/// The words of `c10::InefficientStdFunctionContext`, which has the memory's address and then the function.
const CAPTURED: usize = 1;
const INVOKER: usize = 4;

fn bridges(py: Python<'_>) -> PyResult<Vec<Bridge>> {
    let (torch, array) = (py.import("torch")?, sample_of(py, "numpy")?);
    let of_bytes = [("dtype", torch.getattr("uint8")?)].into_py_dict(py)?;
    let mut samples = vec![
        (torch.call_method1(intern!(py, "from_numpy"), (&array,))?, None),
        (torch.call_method("frombuffer", (&array,), Some(&of_bytes))?, None),
    ];
    for (capsule, export) in exports(&array) {
        samples.push((torch.call_method1("from_dlpack", (capsule,))?, Some(export)));
    }
    let bridge = |(tensor, export): &(Any<'_>, Option<Managed>)| {
        let storage = Storage::of(tensor).ok()??;
        let ((deleter, context), export) = (storage.foreign_owner()?, *export);
        let source = export.map_or(array.as_ptr().addr(), Managed::address);
        // SAFETY: the context is on the heap, and its first words show that it is that struct.
        let is_known = unsafe { word(context, 0) == storage.start() && word(context, CAPTURED) == source };
        // SAFETY: likewise.
        is_known.then(|| Bridge { deleter, invoker: unsafe { word(context, INVOKER) }, export })
    };
    Ok(samples.iter().filter_map(bridge).collect())
}

/// For a tensor from `torch.from_numpy`, `frombuffer` or `from_dlpack`.
pub(super) fn behind_storage<'py>(py: Python<'py>, storage: &Storage) -> Option<Any<'py>> {
    static BRIDGES: PyOnceLock<Vec<Bridge>> = PyOnceLock::new();
    let (deleter, context) = storage.foreign_owner()?;
    let mut bridges = BRIDGES.get_or_init(py, || bridges(py).unwrap_or_default()).iter();
    // SAFETY: the storage keeps the context, whose deleter gives its type, and the invoker gives that of what it has captured.
    unsafe {
        let bridge = bridges.find(|it| it.deleter == deleter && it.invoker == word(context, INVOKER))?;
        let source = word(context, CAPTURED);
        match bridge.export {
            Some(like) => behind_export(py, like.at(source)?),
            None => Bound::from_borrowed_ptr_or_opt(py, std::ptr::with_exposed_provenance_mut(source)),
        }
    }
}
