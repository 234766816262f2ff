//! Keeps the memory of a torch tensor alive, whatever the program does to the tensor or to its storage.
//!
//! A DLPack export holds only the tensor, so `set_`, `resize_` and `share_memory_` free the memory under it. torch's one
//! remedy is to forbid resizing for good, which FSDP cannot live with. So for the time of a call, the storage's deleter is
//! replaced by one that waits for the call's end.

use std::collections::hash_map::Entry;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use comm_core::internal::lock;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::error::Refusal;

/// The start of `c10::StorageImpl`. [`storage_type`] checks it against the torch that is loaded.
///
/// The GIL orders our accesses. They are atomic because torch may resize without it. Only `deleter` is written, so if that
/// happens as a call ends, the memory is at worst leaked.
#[repr(C)]
struct StorageImpl {
    _vtable_and_counts: [AtomicUsize; 2],
    data: AtomicUsize,
    /// A `std::unique_ptr`, which calls its deleter on its context unless that is null.
    deleter: AtomicUsize,
    context: AtomicUsize,
    _device: AtomicUsize,
    len: AtomicUsize,
}

/// Memory whose deleter is [`delete_later`]. Several storages may have one context, and then each calls the deleter.
struct Allocation {
    /// torch's.
    deleter: usize,
    /// The arrays that use it.
    users: usize,
    /// The calls of the deleter that are yet to come, and those that have been put off.
    coming: usize,
    put_off: usize,
}

/// By their contexts.
static HELD: Mutex<FxHashMap<usize, Allocation>> = Mutex::new(FxHashMap::with_hasher(FxBuildHasher));

/// Changes an allocation, and then frees it if torch has asked for that and no array uses it.
fn update(context: usize, change: impl FnOnce(&mut Allocation)) {
    let mut held = lock(&HELD);
    let Entry::Occupied(mut entry) = held.entry(context) else { return };
    let it = entry.get_mut();
    change(it);
    let (deleter, calls) = (it.deleter, if it.users == 0 { std::mem::take(&mut it.put_off) } else { 0 });
    if it.users + it.coming == 0 {
        entry.remove();
    }
    // A deleter may take the GIL.
    drop(held);
    // SAFETY: it is a `c10::DeleterFnPtr`, and these are torch's own calls of it.
    (0..calls)
        .for_each(|_| unsafe { std::mem::transmute::<usize, unsafe extern "C" fn(usize)>(deleter)(context) });
}

/// torch calls it on any thread.
extern "C" fn delete_later(context: usize) {
    update(context, |it| (it.coming, it.put_off) = (it.coming.saturating_sub(1), it.put_off + 1));
}

/// A function may have another address each time that it is named.
static DELETE_LATER: extern "C" fn(usize) = delete_later;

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
        match [&it.data, &it.context, &it.len].map(|it| it.load(Relaxed)) == [data, data, LEN] {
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
    _object: Py<PyAny>,
    address: usize,
    /// What it had at the start of the call.
    data: usize,
    deleter: usize,
    context: usize,
}

impl Storage {
    /// That of `object`, if it is a tensor of torch. It is in the host's memory.
    pub(super) fn of(object: &Bound<'_, PyAny>) -> Result<Option<Self>, Refusal> {
        let py = object.py();
        let Some(method) = object.getattr_opt(intern!(py, "untyped_storage"))? else { return Ok(None) };
        let storage = method.call0()?;
        if !storage.get_type().is(storage_type(py)?) {
            return Ok(None);
        }
        let address = storage.getattr(intern!(py, "_cdata"))?.extract()?;
        // SAFETY: `storage` is of that type.
        let it = unsafe { fields(address) };
        let [data, mut deleter, context] = [&it.data, &it.deleter, &it.context].map(|it| it.load(Relaxed));
        if context != 0 {
            let mut held = lock(&HELD);
            let allocation =
                held.entry(context).or_insert(Allocation { deleter, users: 0, coming: 0, put_off: 0 });
            if deleter != DELETE_LATER as usize {
                if deleter != allocation.deleter {
                    return Err(
                        "shares its memory with another tensor in flight; wait for that one's call".into()
                    );
                }
                it.deleter.store(DELETE_LATER as usize, Relaxed);
                allocation.coming += 1;
            }
            (allocation.users, deleter) = (allocation.users + 1, allocation.deleter);
        }
        Ok(Some(Self { _object: storage.unbind(), address, data, deleter, context }))
    }

    fn fields(&self) -> &StorageImpl {
        // SAFETY: this holds the storage.
        unsafe { fields(self.address) }
    }

    pub(super) fn start(&self) -> usize {
        self.data
    }

    pub(super) fn end(&self) -> usize {
        self.data + self.fields().len.load(Relaxed)
    }

    /// Whether it still has the memory.
    pub(super) fn is_unmoved(&self) -> bool {
        self.fields().data.load(Relaxed) == self.data
    }

    /// The deleter and its context, unless the memory is from torch's own allocator or has none.
    pub(super) fn foreign_owner(&self) -> Option<(usize, usize)> {
        (![0, self.data].contains(&self.context)).then_some((self.deleter, self.context))
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        update(self.context, |allocation| {
            let it = self.fields();
            allocation.users -= 1;
            // torch knows shared and pinned memory by its deleter.
            if allocation.users == 0
                && it.context.load(Relaxed) == self.context
                && it.deleter.compare_exchange(DELETE_LATER as usize, self.deleter, Relaxed, Relaxed).is_ok()
            {
                allocation.coming = allocation.coming.saturating_sub(1);
            }
        });
    }
}

/// A tensor in a call.
pub(super) struct InFlight {
    tensor: Py<PyAny>,
    pub(super) storage: Storage,
    /// The address and the bytes of its elements.
    elements: (usize, usize),
}

impl InFlight {
    /// `None` unless it is a tensor of torch. `layout` has some elements, in the host's memory.
    pub(super) fn of(object: &Bound<'_, PyAny>, layout: &super::Layout<'_>) -> Result<Option<Self>, Refusal> {
        let (elements, end) = ((layout.start.addr(), layout.len()?), layout.end());
        let Some(storage) = Storage::of(object)? else { return Ok(None) };
        if elements.0 < storage.start() || end > storage.end() {
            return Err("has a storage that is too small for it; resize the storage first".into());
        }
        refuse_negation(object).map(|()| Some(Self { tensor: object.clone().unbind(), storage, elements }))
    }

    /// Whether the tensor's elements are still those that the call has used.
    pub(super) fn is_unchanged(&self, py: Python<'_>) -> bool {
        let tensor = self.tensor.bind(py);
        let elements = || -> PyResult<(usize, usize)> {
            let start = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
            Ok((start, tensor.getattr(intern!(py, "nbytes"))?.extract()?))
        };
        self.storage.is_unmoved() && elements().is_ok_and(|now| now == self.elements)
    }
}

/// DLPack cannot say that a tensor is negated, and torch exports one all the same.
pub(super) fn refuse_negation(object: &Bound<'_, PyAny>) -> Result<(), Refusal> {
    match object.call_method0(intern!(object.py(), "is_neg")).is_ok_and(|it| it.is_truthy().unwrap_or(false))
    {
        true => Err("is a lazy negation, whose memory has other values; call resolve_neg first".into()),
        false => Ok(()),
    }
}
