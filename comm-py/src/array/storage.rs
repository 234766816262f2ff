//! Keeps the memory of a torch tensor alive, whatever the program does to the tensor or to its storage.
//!
//! A DLPack export holds only the tensor, so `set_`, `resize_` and `share_memory_` free the memory under it. torch's one
//! remedy is to forbid resizing for good, which FSDP cannot live with. So a call takes the right to free the memory out of
//! the storage, and puts it back at its end. If the storage has other memory by then, the call frees the old.

use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use comm_core::internal::lock;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::Layout;
use crate::error::Refusal;

/// The start of `c10::StorageImpl`. [`storage_type`] checks it against the torch that is loaded.
///
/// The GIL orders our accesses. They are atomic because torch may resize without it, which can then only leak the memory.
#[repr(C)]
struct StorageImpl {
    _vtable_and_counts: [AtomicUsize; 2],
    data: AtomicUsize,
    /// A `std::unique_ptr`, which calls its deleter on its context unless that is null.
    deleter: AtomicPtr<c_void>,
    context: AtomicPtr<c_void>,
    _device: AtomicUsize,
    len: AtomicUsize,
}

/// The right to free some memory, and how many arrays use that.
struct Allocation {
    deleter: *mut c_void,
    context: *mut c_void,
    users: usize,
}

// SAFETY: torch frees memory on any thread.
unsafe impl Send for Allocation {}

/// By the addresses of the storage and of its memory. Only a thread with the GIL takes the lock.
static TAKEN: Mutex<FxHashMap<(usize, usize), Allocation>> =
    Mutex::new(FxHashMap::with_hasher(FxBuildHasher));

/// # Safety
/// The address is the `_cdata` of a `torch.UntypedStorage` that lives for `'a`.
unsafe fn fields<'a>(address: usize) -> &'a StorageImpl {
    // SAFETY: the caller's promise. Every version's struct is longer than this one.
    unsafe { &*std::ptr::with_exposed_provenance(address) }
}

fn storage_type(py: Python<'_>) -> Result<&Bound<'_, PyAny>, Refusal> {
    static TYPE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let check = || {
        const LEN: usize = 40;
        let class = py.import("torch")?.getattr("UntypedStorage")?;
        let sample = class.call1((LEN,))?;
        let data: usize = sample.call_method0("data_ptr")?.extract()?;
        // SAFETY: the sample is alive.
        let it = unsafe { fields(sample.getattr("_cdata")?.extract()?) };
        // The context of torch's own allocator is the memory itself.
        match [it.data.load(Relaxed), it.context.load(Relaxed).addr(), it.len.load(Relaxed)]
            == [data, data, LEN]
        {
            true => Ok(class.unbind()),
            false => {
                Err(Refusal::from("is from a build of torch whose storage is not known; upgrade unicomm"))
            }
        }
    };
    TYPE.get_or_try_init(py, check).map(|class| class.bind(py))
}

/// It is made and dropped with the GIL.
pub(super) struct Storage {
    tensor: Py<PyAny>,
    _storage: Py<PyAny>,
    key: (usize, usize),
    /// The address and the bytes of the tensor's elements.
    elements: (usize, usize),
}

impl Storage {
    /// That of `object`, if it is a tensor of torch. `layout` has some elements, in the host's memory.
    pub(super) fn of(object: &Bound<'_, PyAny>, layout: &Layout<'_>) -> Result<Option<Self>, Refusal> {
        let py = object.py();
        let (elements, end) = ((layout.start.addr(), layout.len()?), layout.end());
        let Some(method) = object.getattr_opt(intern!(py, "untyped_storage"))? else { return Ok(None) };
        let storage = method.call0()?;
        if !storage.get_type().is(storage_type(py)?) {
            return Ok(None);
        } else if object.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
            return Err("is a lazy negation, whose memory has other values; call resolve_neg first".into());
        }
        let address = storage.getattr(intern!(py, "_cdata"))?.extract()?;
        // SAFETY: `storage` is of that type.
        let it = unsafe { fields(address) };
        let data = it.data.load(Relaxed);
        if elements.0 < data || end > data + it.len.load(Relaxed) {
            return Err("has a storage that is too small for it; resize the storage first".into());
        }
        let take = || Allocation {
            deleter: it.deleter.load(Relaxed),
            context: it.context.swap(null_mut(), Relaxed),
            users: 0,
        };
        lock(&TAKEN).entry((address, data)).or_insert_with(take).users += 1;
        Ok(Some(Self {
            tensor: object.clone().unbind(),
            _storage: storage.unbind(),
            key: (address, data),
            elements,
        }))
    }

    /// The storage, if it still has the memory.
    fn unmoved(&self) -> Option<&StorageImpl> {
        // SAFETY: this holds the storage.
        Some(unsafe { fields(self.key.0) }).filter(|it| it.data.load(Relaxed) == self.key.1)
    }

    /// Whether the tensor's elements are still those that the call has used.
    pub(super) fn is_unchanged(&self, py: Python<'_>) -> bool {
        let tensor = self.tensor.bind(py);
        let elements = || -> PyResult<(usize, usize)> {
            let start = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
            Ok((start, tensor.getattr(intern!(py, "nbytes"))?.extract()?))
        };
        self.unmoved().is_some() && elements().is_ok_and(|now| now == self.elements)
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        let Allocation { deleter, context, .. } = match lock(&TAKEN).entry(self.key) {
            Entry::Occupied(last) if last.get().users == 1 => last.remove(),
            entry => {
                entry.and_modify(|it| it.users -= 1);
                return;
            }
        };
        let give_back =
            |it: &StorageImpl| it.context.compare_exchange(null_mut(), context, Relaxed, Relaxed).is_ok();
        if !context.is_null() && !self.unmoved().is_some_and(give_back) {
            // SAFETY: it is a `c10::DeleterFnPtr` with its context, which nothing else has or uses.
            unsafe {
                std::mem::transmute::<*mut c_void, unsafe extern "C" fn(*mut c_void)>(deleter)(context)
            };
        }
    }
}
