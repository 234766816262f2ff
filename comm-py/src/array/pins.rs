//! Keeps the owner of an array's memory from freeing it, however many views lie between the two.

use std::collections::hash_map::Entry;
use std::ffi::{CStr, c_int};
use std::sync::Mutex;

use comm_core::internal::lock;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMemoryView, PyWeakrefReference};
use pyo3::{ffi, intern};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{Storage, buffer, numpy, views};

/// It is made and dropped with the GIL.
#[derive(Default)]
pub(super) struct Pins {
    /// numpy refuses to resize an array that has a weak reference, even with `refcheck=False`, and a buffer refuses while it
    /// is exported.
    reference: Option<Py<PyAny>>,
    ctypes: Option<FixedSize>,
    pub(super) storages: Vec<Storage>,
}

impl Pins {
    pub(super) fn of(mut object: Option<Bound<'_, PyAny>>) -> Self {
        /// Another library's `base` may lead in a circle.
        const MOST_VIEWS: usize = 64;
        let mut pins = Self::default();
        for _ in 0..MOST_VIEWS {
            let Some(it) = object else { break };
            object = pins.add(&it).filter(|it| !it.is_none());
        }
        pins
    }

    /// Returns what the object is a view of.
    fn add<'py>(&mut self, it: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
        let py = it.py();
        if let Some(base) = numpy::base(it) {
            if base.is_none() {
                self.reference = PyWeakrefReference::new(it).ok().map(|it| it.into_any().unbind());
            }
            base
        } else if it.is_instance_of::<PyMemoryView>() {
            it.getattr(intern!(py, "obj")).ok()
        } else if buffer::is_offered(it) {
            self.reference = PyMemoryView::from(it).ok().map(|it| it.into_any().unbind());
            self.add_ctypes(it)
        } else if let Ok(Some(storage)) = Storage::of(it) {
            let source = views::behind_storage(py, &storage);
            self.storages.push(storage);
            source
        } else {
            // The views of numpy's `stride_tricks` have a `base`.
            views::behind_capsule(it).or_else(|| it.getattr_opt(intern!(py, "base")).ok().flatten())
        }
    }

    fn add_ctypes<'py>(&mut self, it: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
        let py = it.py();
        let base = it.getattr_opt(intern!(py, "_b_base_")).ok()??;
        if !base.is_none() {
            return Some(base);
        }
        self.ctypes = FixedSize::of(it);
        // `from_buffer` keeps a memoryview there, alone or among other objects.
        let kept = it.getattr(intern!(py, "_objects")).ok().filter(|_| self.ctypes.is_none())?;
        let kept =
            kept.cast::<PyDict>().map_or_else(|_| vec![kept.clone()], |all| all.values().iter().collect());
        kept.into_iter().find(|it| it.is_instance_of::<PyMemoryView>())
    }
}

/// `ctypes.resize` ignores exports, but refuses an object whose `_b_needsfree_` is false. This keeps it so.
struct FixedSize {
    flag: *mut c_int,
    _object: Py<PyAny>,
}

/// How many there are for each flag. Only a thread with the GIL takes the lock.
static FIXED: Mutex<FxHashMap<usize, usize>> = Mutex::new(FxHashMap::with_hasher(FxBuildHasher));

impl FixedSize {
    /// `None` unless the object owns its memory.
    fn of(object: &Bound<'_, PyAny>) -> Option<Self> {
        const NAME: &CStr = c"_b_needsfree_";
        let class = object.py().import("ctypes").ok()?.getattr("Array").ok()?.getattr("__base__").ok()?;
        object.is_instance(&class).ok().filter(|&is_ctypes| is_ctypes)?;
        // SAFETY: a type's table of members ends with a null name, and says where in an instance each one is.
        unsafe {
            let table =
                ffi::PyType_GetSlot(class.as_ptr().cast(), ffi::Py_tp_members).cast::<ffi::PyMemberDef>();
            let members =
                (0..).map_while(|at| table.wrapping_add(at).as_ref().filter(|it| !it.name.is_null()));
            let member = members
                .filter(|it| it.type_code == ffi::Py_T_INT)
                .find(|it| CStr::from_ptr(it.name) == NAME)?;
            let flag = object.as_ptr().byte_offset(member.offset).cast::<c_int>();
            match (lock(&FIXED).entry(flag.addr()), flag.replace(0)) {
                (Entry::Vacant(_), 0) => return None,
                (entry, _) => *entry.or_default() += 1,
            }
            Some(Self { flag, _object: object.clone().unbind() })
        }
    }
}

impl Drop for FixedSize {
    fn drop(&mut self) {
        match lock(&FIXED).entry(self.flag.addr()) {
            Entry::Occupied(last) if *last.get() == 1 => {
                last.remove();
                // SAFETY: this holds the object.
                unsafe { self.flag.write(1) };
            }
            entry => _ = entry.and_modify(|count| *count -= 1),
        }
    }
}
