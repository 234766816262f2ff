//! The one C function through which Numba's code makes every call.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::Mutex;
use std::thread::{self, ThreadId};

use comm_core::internal::lock;
use pyo3::prelude::*;
use unicomm::Error;

use crate::arguments::refuse;
use crate::array::{Array, Shape, Span};
use crate::call::{Call, OVERLAP, Verb, operator};
use crate::element::{Dtype, ELEMENTS, Element};
use crate::error::{Failure, Outcome, Refusal};
use crate::interpreter::with_gil;
use crate::methods::Status;
use crate::team::Team;

/// For an argument that is `None`.
const ABSENT: i64 = i64::MIN;

/// A call as `unicomm/numba.py` lays it out, in words. Each pair is an address and a length in bytes.
#[repr(C)]
struct Frame {
    team: *const Team,
    /// Their places in the lists that [`numba_entry`] gives.
    verb: usize,
    element: usize,
    size: usize,
    /// The input, the output, the operator's name and the two lists of counts.
    spans: [Span; 5],
    /// The extents of the input and the output, and the Python objects that they are views of.
    extents: [Span; 2],
    parents: [Option<NonNull<pyo3::ffi::PyObject>>; 2],
    peer: i64,
    /// A receive leaves its status in these three.
    source: i64,
    tag: i64,
    len: usize,
}

/// The last failure of each thread, until it is raised.
static FAILURES: Mutex<Vec<(ThreadId, Failure)>> = Mutex::new(Vec::new());

#[inline]
fn natural<T: TryFrom<i64>>(value: i64, name: &str) -> Result<Option<T>, Refusal> {
    let convert = || value.try_into().map_err(|_| format!("the {name} cannot be {value}").into());
    (value != ABSENT).then(convert).transpose()
}

impl Frame {
    /// # Safety
    /// The spans are alive.
    #[inline]
    unsafe fn call<'a>(&self, verb: Verb, (rank, ranks): (usize, usize)) -> Result<Call<'a>, Refusal> {
        let dtype =
            Dtype { element: ELEMENTS.get(self.element).map_or(Element::Other, |it| it.0), size: self.size };
        let [input, output, op, counts, recv_counts] = self.spans.map(|span| Span::new(span.start, span.len));
        if input.overlaps(output) {
            return Err(OVERLAP.into());
        } else if (input.start.addr() | output.start.addr()) & (dtype.part() - 1) != 0 {
            return Err("an array is not aligned; pass a copy".into());
        }
        // SAFETY: the caller's promise, and counts are arrays of words.
        let (op, counts) = unsafe { (operator(op.read(), dtype)?, [counts.read(), recv_counts.read()]) };
        let (peer, source, tag) = (
            natural(self.peer, "rank")?.unwrap_or(0),
            natural(self.source, "source")?,
            natural(self.tag, "tag")?,
        );
        let input = (!self.extents[0].start.is_null()).then_some(input);
        let mut call = Call { op, peer, source, tag, counts, ..Call::new(verb, dtype, input, output) };
        // SAFETY: the caller's promise, and extents are words.
        let mut shapes = self.extents.map(|it| Shape::of(unsafe { Span::new(it.start, it.len).read() }));
        // Only the root's whole, counts and result are used.
        match verb {
            _ if peer == rank => {}
            Verb::Gather | Verb::GatherVarying => (shapes[1], call.counts) = Default::default(),
            Verb::Scatter | Verb::ScatterVarying => (shapes[0], call.counts) = Default::default(),
            Verb::Reduce if call.has_input => shapes[1] = Shape::default(),
            _ => {}
        }
        call.set_shapes(shapes, ranks, true).map(|()| call)
    }

    /// # Safety
    /// The team and the spans are alive, and the output is writable.
    #[inline]
    unsafe fn run(&mut self) -> Outcome<()> {
        // SAFETY: the caller's promise, and `call` checks the rest.
        unsafe {
            let (team, verb) = (&*self.team, Verb::ALL[self.verb]);
            let call =
                self.call(verb, (team.rank, team.size)).map_err(|refusal| refuse(team, verb, refusal))?;
            let arrays = self.parents.map(|parent| parent.map(|parent| Array::behind_compiled(parent)));
            let outcome = team.enter(verb.name(), (&arrays, call.is_long()), |team| call.run(team));
            if arrays.iter().flatten().any(Array::is_pinned) {
                with_gil(|_| drop(arrays));
            }
            if let Some(status) = outcome? {
                let Status { source, tag, len } = Status::new(status, call.dtype);
                (self.source, self.tag, self.len) = (source as i64, tag.into(), len);
            }
        }
        Ok(())
    }
}

/// Returns 1 after a failure, which the caller then has raised.
///
/// # Safety
/// As for [`Frame::run`].
unsafe extern "C" fn entry(frame: &mut Frame) -> usize {
    // SAFETY: the caller's promise.
    let outcome = catch_unwind(AssertUnwindSafe(|| unsafe { frame.run() }));
    let Err(failure) = outcome.unwrap_or_else(|_| Err(Error::unusable("the call has panicked").into()))
    else {
        return 0;
    };
    let (me, mut failures) = (thread::current().id(), lock(&FAILURES));
    // An earlier one was caught in compiled code.
    failures.retain(|(thread, _)| *thread != me);
    failures.push((me, failure));
    1
}

/// The function's address, and the names of the verbs and of the elements in the order of their numbers.
#[pyfunction]
pub(crate) fn numba_entry() -> (usize, Vec<&'static str>, Vec<&'static str>) {
    let address = (entry as *const ()).expose_provenance();
    (address, Verb::ALL.iter().map(|verb| verb.name()).collect(), ELEMENTS.iter().map(|it| it.1).collect())
}

/// Raises this thread's last failure, or else that of a thread of a parallel loop.
#[pyfunction]
pub(crate) fn raise_numba_failure() -> Outcome<()> {
    let (me, mut failures) = (thread::current().id(), lock(&FAILURES));
    let at = failures.iter().position(|(thread, _)| *thread == me).or(failures.len().checked_sub(1));
    at.map_or(Ok(()), |at| Err(failures.remove(at).1))
}
