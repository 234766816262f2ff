//! What a call into the core does about the interpreter: the GIL, signals, and the program's line.
//!
//! A short call on one node keeps the GIL, since giving it up costs more than the call, and far more if another thread
//! takes it. The core says when a wait is about to yield, and the GIL goes then. All other calls give it up at once,
//! so no thread waits for a link's lock with it.

use std::cell::Cell;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use comm_core::internal::{INTERPRETER, Interpreter, lock};
use pyo3::prelude::*;
use pyo3::types::PyString;
use pyo3::{ffi, intern};
use rustc_hash::{FxBuildHasher, FxHashSet};
use unicomm::{Error, Result};

use crate::array::Array;
use crate::error::{Failure, Outcome};

/// A call on more bytes than this may copy for long without ever waiting.
pub(crate) const SHORT: usize = 64 << 10;

/// Each look takes the GIL, which may mean waiting for another thread's turn to end.
const LOOK_FOR_SIGNALS_EVERY: Duration = Duration::from_millis(50);

/// A call that is under way.
struct Active<'a> {
    arrays: &'a [Option<Array>],
    has_let_go: Cell<bool>,
    /// What takes the GIL back. Numba's `nogil` functions come without it.
    thread: Cell<*mut ffi::PyThreadState>,
    site: Cell<Option<&'static str>>,
    looked_at: Cell<Option<Instant>>,
    /// The exception for which the core was given an error.
    raised: Cell<Option<Failure>>,
}

thread_local! {
    static ACTIVE: Cell<*const Active<'static>> = const { Cell::new(std::ptr::null()) };
}

fn with_active<R>(body: impl FnOnce(&Active<'_>) -> R) -> Option<R> {
    // SAFETY: `enter` lists a call only while it is on this thread's stack.
    unsafe { ACTIVE.get().as_ref() }.map(body)
}

pub(crate) fn install() {
    INTERPRETER.get_or_init(|| Interpreter { site: || with_active(|active| active.site())?, pause });
}

/// Runs a call of the core on `arrays`. `body` may lose the GIL at any time, so it must neither use nor drop a Python
/// object, except inside [`call_back`].
#[inline(always)]
pub(crate) fn enter<R>(
    arrays: &[Option<Array>],
    is_long: bool,
    body: impl FnOnce() -> Result<R>,
) -> Outcome<R> {
    let active = Active {
        arrays,
        has_let_go: Cell::new(false),
        thread: Cell::new(std::ptr::null_mut()),
        site: Cell::new(None),
        looked_at: Cell::new(None),
        raised: Cell::new(None),
    };
    let outer = ACTIVE.replace((&raw const active).cast());
    let leave = scopeguard::guard((), |()| {
        ACTIVE.set(outer);
        if !active.thread.get().is_null() {
            // SAFETY: it is what `PyEval_SaveThread` gave this thread.
            unsafe { ffi::PyEval_RestoreThread(active.thread.get()) };
        }
    });
    if is_long {
        active.let_go();
    }
    let result = body();
    drop(leave);
    crate::loan::write_abandoned();
    result.map_err(|error| active.raised.take().unwrap_or_else(|| error.into()))
}

/// Runs `body` with the GIL, and says whether the thread had it before. PyO3 cannot tell, since it does not see the GIL go.
pub(crate) fn with_gil<R>(body: impl FnOnce(Python<'_>) -> R) -> (R, bool) {
    // SAFETY: the thread is in a call from Python, and the calls pair up.
    let state = scopeguard::guard(unsafe { ffi::PyGILState_Ensure() }, |state| unsafe {
        ffi::PyGILState_Release(state)
    });
    (Python::attach(body), *state == ffi::PyGILState_STATE::PyGILState_LOCKED)
}

/// Runs Python code from inside [`enter`], which raises its exception if the core passes on the error.
pub(crate) fn call_back<R>(body: impl FnOnce(Python<'_>) -> PyResult<R>) -> Result<R> {
    let keep = |raised: PyErr| {
        let error = Error::other(raised.to_string());
        with_active(|active| active.raised.set(Some(raised.into())));
        error
    };
    with_gil(|py| body(py).map_err(keep)).0
}

impl Active<'_> {
    #[cold]
    fn let_go(&self) {
        if self.has_let_go.replace(true) {
            return;
        }
        let prepare = |py: Python<'_>| {
            self.arrays.iter().flatten().for_each(|array| array.pin(py));
            // The core may ask while it holds a lock, when it must not wait for the GIL.
            self.site.set(self.site.get().or_else(|| find_site(py)));
        };
        if with_gil(prepare).1 {
            // SAFETY: the thread has the GIL, and `enter` takes it back.
            self.thread.set(unsafe { ffi::PyEval_SaveThread() });
        }
    }

    fn site(&self) -> Option<&'static str> {
        if !self.has_let_go.get() && self.site.get().is_none() {
            self.site.set(with_gil(find_site).0);
        }
        self.site.get()
    }
}

/// Lets other threads run, and now and then the handlers of signals.
pub(crate) fn pause() -> Result<()> {
    let pause = |active: &Active<'_>| {
        active.let_go();
        let now = Instant::now();
        match active.looked_at.get() {
            Some(then) if now - then < LOOK_FOR_SIGNALS_EVERY => Ok(()),
            then => {
                active.looked_at.set(Some(now));
                then.map_or(Ok(()), |_| call_back(|py| py.check_signals()))
            }
        }
    };
    with_active(pause).unwrap_or(Ok(()))
}

/// The folders whose frames are not the program's, and the text of each line that was ever named. Only a thread with
/// the GIL takes the lock.
static SITES: Mutex<(Vec<String>, FxHashSet<&'static str>)> =
    Mutex::new((Vec::new(), FxHashSet::with_hasher(FxBuildHasher)));

/// Has errors and reports name the line that called into `folder`, and not one inside it.
#[pyfunction]
pub(crate) fn hide_folder(folder: String) {
    lock(&SITES).0.push(folder);
}

fn find_site(py: Python<'_>) -> Option<&'static str> {
    // SAFETY: it gives a borrowed frame, or null.
    let mut frame = unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) }?;
    loop {
        // SAFETY: it is a frame, and its code is a new reference.
        let code = unsafe { Bound::from_owned_ptr(py, ffi::PyFrame_GetCode(frame.as_ptr().cast()).cast()) };
        let file = code.getattr(intern!(py, "co_filename")).ok()?.cast_into::<PyString>().ok()?;
        let file = file.to_string_lossy();
        let is_hidden = lock(&SITES).0.iter().any(|folder| file.starts_with(folder));
        match is_hidden
            .then(|| frame.getattr(intern!(py, "f_back")).ok())
            .flatten()
            .filter(|it| !it.is_none())
        {
            Some(caller) => frame = caller,
            None => {
                // SAFETY: it is a frame.
                let site = format!("{}:{}", shortened(&file), unsafe {
                    ffi::PyFrame_GetLineNumber(frame.as_ptr().cast())
                });
                return Some(kept(&site));
            }
        }
    }
}

/// A copy that lasts, of one of the few texts that a program has for its lines and calls.
pub(crate) fn kept(text: &str) -> &'static str {
    let known = &mut lock(&SITES).1;
    known.get(text).copied().unwrap_or_else(|| {
        let copy = text.to_owned().leak();
        known.insert(copy);
        copy
    })
}

/// Other ranks get only so much of a site, and its end says most.
fn shortened(file: &str) -> &str {
    const LONGEST: usize = 120;
    &file[file.ceil_char_boundary(file.len().saturating_sub(LONGEST))..]
}
