//! The arrays of a non-blocking call, which last as long as the core uses them, whatever becomes of its request.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytemuck::Pod;
use comm_core::internal::lock;
use pyo3::prelude::*;

use crate::array::{Array, Span};
use crate::interpreter::with_gil;
use crate::request::Started;
use crate::team::drop_detached;

/// An array as the core holds it. The core may drop it on any thread, so it has only a share in a count.
pub(crate) struct Lent(Span, #[expect(dead_code)] Arc<()>);

// SAFETY: the bytes are plain data, which stay until the count says that the core has let go.
unsafe impl Send for Lent {}

impl<T: Pod> AsRef<[T]> for Lent {
    fn as_ref(&self) -> &[T] {
        // SAFETY: whoever starts a call vouches for the span and its type.
        unsafe { self.0.read() }
    }
}

impl<T: Pod> AsMut<[T]> for Lent {
    fn as_mut(&mut self) -> &mut [T] {
        // SAFETY: likewise.
        unsafe { self.0.write() }
    }
}

pub(crate) struct Loan {
    /// The input and the output.
    pub(crate) arrays: [Option<Array>; 2],
    /// Counts those who use their memory.
    users: Arc<()>,
}

/// Calls whose requests were dropped, and whose results go to a copy of the output. Only a thread with the GIL takes the lock.
static UNWRITTEN: Mutex<Vec<(Loan, Option<Started>)>> = Mutex::new(Vec::new());
/// Whether there are any. A thread needs to see only what it has set itself, or has learnt of under the GIL.
static HAS_UNWRITTEN: AtomicBool = AtomicBool::new(false);

impl Loan {
    pub(crate) fn new(arrays: [Option<Array>; 2]) -> Self {
        Self { arrays, users: Arc::default() }
    }

    pub(crate) fn lend(&self) -> [Lent; 2] {
        self.arrays
            .each_ref()
            .map(|array| Lent(array.as_ref().map_or(Span::EMPTY, |it| it.span), self.users.clone()))
    }

    fn is_in_use(&mut self) -> bool {
        Arc::get_mut(&mut self.users).is_none()
    }

    /// Lets go of the arrays, or keeps them until a later call finds that the core has.
    pub(crate) fn end(mut self) {
        /// Only a thread with the GIL takes the lock.
        static OPEN: Mutex<VecDeque<Loan>> = Mutex::new(VecDeque::new());
        let mut open = lock(&OPEN);
        // Two for each that can come keep the queue short at a constant cost.
        let mut older = [open.pop_front(), open.pop_front()];
        open.extend(older.iter_mut().filter_map(|loan| loan.take_if(Self::is_in_use)));
        if self.is_in_use() {
            open.push_back(self);
        }
        // Dropping an array can run Python code, which may come here.
        drop(open);
    }

    /// [`end`](Self::end) for a request that is dropped. The output still gets its result.
    pub(crate) fn abandon(self, mut started: Option<Started>) {
        let must_write = self.arrays[1].as_ref().is_some_and(Array::is_copy);
        // Only a drop withdraws a receive without waiting.
        started
            .take_if(|it| !must_write || matches!(it, Started::Message(_)))
            .into_iter()
            .for_each(drop_detached);
        if must_write {
            lock(&UNWRITTEN).push((self, started));
            Python::attach(write_finished);
        } else {
            self.end();
        }
    }
}

/// After any call, since the program may then know that one which it has dropped is over too.
#[inline(always)]
pub(crate) fn write_abandoned() {
    if HAS_UNWRITTEN.load(Relaxed) {
        with_gil(write_finished);
    }
}

#[cold]
fn write_finished(py: Python<'_>) {
    let mut calls = std::mem::take(&mut *lock(&UNWRITTEN));
    let is_over = |(loan, started): &mut (Loan, Option<Started>)| {
        let is_complete = match started {
            Some(it) => unicomm::wait_any(&[it.waitable()], Duration::ZERO).map(|index| index.is_some()),
            None => Ok(!loan.is_in_use()),
        };
        if let Ok(false) = is_complete {
            return false;
        }
        if started.take().is_none_or(|it| is_complete.is_ok() && it.wait().is_ok()) {
            loan.arrays.iter_mut().flatten().for_each(Array::write_back);
        }
        true
    };
    let over = py.detach(|| Vec::from_iter(calls.extract_if(.., is_over)));
    let mut unwritten = lock(&UNWRITTEN);
    unwritten.append(&mut calls);
    HAS_UNWRITTEN.store(!unwritten.is_empty(), Relaxed);
    drop(unwritten);
    over.into_iter().for_each(|(loan, _)| loan.end());
}
