//! Non-blocking calls: starting them, keeping their arrays, and waiting from threads or from asyncio.

use std::os::fd::{AsRawFd, OwnedFd};
use std::pin::Pin;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, RwLockWriteGuard};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use bytemuck::Pod;
use comm_core::internal::lock;
use comm_core::internal::untyped::{set_contents, with_shape};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};
use unicomm::{Error, Pending, Reduce, Result, Waitable};

use crate::array::{Array, Contents};
use crate::call::{Call, Verb};
use crate::element::{Dtype, with_type};
use crate::error::{Outcome, Refusal};
use crate::interpreter;
use crate::loan::{Lent, Loan};
use crate::methods::Status;
use crate::one_sided::with_word;
use crate::team::Team;

/// What a call gives besides its arrays.
#[derive(Clone, Copy)]
pub(crate) enum Answer {
    Status(unicomm::Status),
    /// The old value of a word, in the first bytes.
    Word([u8; 8]),
}

impl Answer {
    fn word<T: Pod>(value: T) -> Option<Self> {
        let mut bytes = [0; 8];
        bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        Some(Self::Word(bytes))
    }
}

/// An atomic under way, whatever its type of word.
pub(crate) trait Fetch: Waitable + Send + Sync {
    fn wait(self: Box<Self>) -> Result<Option<Answer>>;
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Answer>>>;
}

impl<T: Pod + Send + Unpin> Fetch for Pending<T> {
    fn wait(self: Box<Self>) -> Result<Option<Answer>> {
        Pending::wait(*self).map(Answer::word)
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Answer>>> {
        Future::poll(Pin::new(self), context).map_ok(Answer::word)
    }
}

pub(crate) enum Started {
    Word(Box<dyn Fetch>),
    Nothing(Pending<()>),
    One(Pending<Lent>),
    Two(Pending<(Lent, Lent)>),
    Message(Pending<(Lent, unicomm::Status)>),
}

impl Started {
    fn new<T: Reduce>(call: &Call<'_>, team: &unicomm::Team, [input, output]: [Lent; 2]) -> Result<Self> {
        let &Call { op, peer, source, tag, counts: [counts, recv_counts], .. } = call;
        match call.verb {
            Verb::Send => {
                set_contents(team, call.contents[0].0);
                team.start_send::<T, _>(input, peer, tag.unwrap_or(0)).map(Self::One)
            }
            Verb::Reduce if call.has_input => {
                team.start_reduce_into::<T, _, _>(input, output, op, peer).map(Self::Two)
            }
            Verb::AllReduce if call.has_input => {
                team.start_all_reduce_into::<T, _, _>(input, output, op).map(Self::Two)
            }
            Verb::Scan if call.has_input => team.start_scan_into::<T, _, _>(input, output, op).map(Self::Two),
            Verb::ExclusiveScan if call.has_input => {
                team.start_exclusive_scan_into::<T, _, _>(input, output, op).map(Self::Two)
            }
            Verb::Recv => team.start_recv_into::<T, _>(output, source, tag).map(Self::Message),
            Verb::SendRecv => unreachable!("it has no non-blocking form"),
            Verb::Barrier => team.start_barrier().map(Self::Nothing),
            Verb::Broadcast => team.start_broadcast::<T, _>(output, peer).map(Self::One),
            Verb::Reduce => team.start_reduce::<T, _>(output, op, peer).map(Self::One),
            Verb::AllReduce => team.start_all_reduce::<T, _>(output, op).map(Self::One),
            Verb::Scan => team.start_scan::<T, _>(output, op).map(Self::One),
            Verb::ExclusiveScan => team.start_exclusive_scan::<T, _>(output, op).map(Self::One),
            Verb::ReduceScatter => team.start_reduce_scatter::<T, _, _>(input, output, op).map(Self::Two),
            Verb::Gather => team.start_gather::<T, _, _>(input, output, peer).map(Self::Two),
            Verb::Scatter => team.start_scatter::<T, _, _>(input, output, peer).map(Self::Two),
            Verb::AllGather => team.start_all_gather::<T, _, _>(input, output).map(Self::Two),
            Verb::AllToAll => team.start_all_to_all::<T, _, _>(input, output).map(Self::Two),
            Verb::GatherVarying => {
                team.start_gather_varying::<T, _, _>(input, output, counts, peer).map(Self::Two)
            }
            Verb::ScatterVarying => {
                team.start_scatter_varying::<T, _, _>(input, counts, output, peer).map(Self::Two)
            }
            Verb::AllGatherVarying => {
                team.start_all_gather_varying::<T, _, _>(input, output, counts).map(Self::Two)
            }
            Verb::AllToAllVarying => {
                team.start_all_to_all_varying::<T, _, _>(input, counts, output, recv_counts).map(Self::Two)
            }
            Verb::ReduceScatterVarying => {
                team.start_reduce_scatter_varying::<T, _, _>(input, counts, output, op).map(Self::Two)
            }
        }
    }

    pub(crate) fn waitable(&self) -> &dyn Waitable {
        match self {
            Self::Word(it) => &**it,
            Self::Nothing(it) => it,
            Self::One(it) => it,
            Self::Two(it) => it,
            Self::Message(it) => it,
        }
    }

    pub(crate) fn wait(self) -> Result<Option<Answer>> {
        match self {
            Self::Word(it) => it.wait(),
            Self::Nothing(it) => it.wait().map(|()| None),
            Self::One(it) => it.wait().map(|_| None),
            Self::Two(it) => it.wait().map(|_| None),
            Self::Message(it) => it.wait().map(|(_, status)| Some(Answer::Status(status))),
        }
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Answer>>> {
        match self {
            Self::Word(it) => it.poll(context),
            Self::Nothing(it) => Pin::new(it).poll(context).map_ok(|()| None),
            Self::One(it) => Pin::new(it).poll(context).map_ok(|_| None),
            Self::Two(it) => Pin::new(it).poll(context).map_ok(|_| None),
            Self::Message(it) => {
                Pin::new(it).poll(context).map_ok(|(_, status)| Some(Answer::Status(status)))
            }
        }
    }
}

/// A non-blocking call. It goes on while the program computes, and any thread may wait for it. `await` it in asyncio.
///
/// It keeps its arrays until the call is over. If it is dropped first, a receive that has not matched is withdrawn, and
/// anything else runs to its end.
#[pyclass(frozen, module = "unicomm")]
pub(crate) struct Request {
    operation: &'static str,
    dtype: Dtype,
    /// What a receive's array is, and the core's elements in it.
    expected: (Contents, usize),
    is_long: bool,
    /// Waiters share it. Nobody blocks for the right to write, since a waiter may need the GIL.
    started: RwLock<Option<Started>>,
    /// It is set when `started` is taken.
    outcome: OnceLock<Result<Option<Answer>>>,
    loan: Mutex<Option<Loan>>,
    /// What the program has done to the arrays that it should not have.
    misuse: OnceLock<Refusal>,
    result: Py<PyAny>,
    /// That of a task which awaits it, in case a thread ends the wait.
    waker: Mutex<Option<Waker>>,
}

impl Request {
    /// # Safety
    /// The call's spans are those of `arrays`, and as [`Call::run`] needs them.
    pub(crate) unsafe fn start(
        py: Python<'_>,
        team: &Team,
        call: &Call<'_>,
        arrays: [Option<Array>; 2],
        result: Py<PyAny>,
    ) -> Outcome<Self> {
        let start = |team: &unicomm::Team, lent| {
            with_shape(
                team,
                call.shape,
                || with_type!(call.dtype.element, T => Started::new::<T>(call, team, lent)),
            )
        };
        // SAFETY: the caller's promise.
        let mut request =
            unsafe { Self::start_with(py, team, (call.verb.name(), call.dtype), arrays, result, start) }?;
        if call.verb == Verb::Recv {
            request.expected =
                (call.contents[1], call.output.len / call.dtype.size.max(1) * call.dtype.scale());
        }
        Ok(request)
    }

    /// # Safety
    /// `start` takes the arrays as the type that they hold, and writes only one that is writable.
    pub(crate) unsafe fn start_with(
        py: Python<'_>,
        team: &Team,
        (operation, dtype): (&'static str, Dtype),
        arrays: [Option<Array>; 2],
        result: Py<PyAny>,
        start: impl FnOnce(&unicomm::Team, [Lent; 2]) -> Result<Started>,
    ) -> Outcome<Self> {
        arrays.iter().flatten().for_each(|array| array.pin(py));
        let bytes: usize = arrays.iter().flatten().map(|array| array.span.len).sum();
        let loan = scopeguard::guard(Loan::new(arrays), Loan::end);
        let (lent, is_long) = (loan.lend(), team.job.has_link || bytes > interpreter::SHORT);
        let started = Some(team.enter(operation, (&[], is_long), |team| start(team, lent))?).into();
        let loan = Some(scopeguard::ScopeGuard::into_inner(loan)).into();
        Ok(Self {
            operation,
            dtype,
            expected: Default::default(),
            is_long,
            started,
            outcome: OnceLock::new(),
            misuse: OnceLock::new(),
            loan,
            result,
            waker: Mutex::default(),
        })
    }

    /// Inside a call: waits until no other thread is looking at the request.
    fn alone(&self) -> Result<RwLockWriteGuard<'_, Option<Started>>> {
        loop {
            match self.started.try_write() {
                Ok(started) => return Ok(started),
                Err(std::sync::TryLockError::Poisoned(started)) => return Ok(started.into_inner()),
                Err(std::sync::TryLockError::WouldBlock) => {
                    interpreter::pause().map(|()| std::thread::yield_now())?
                }
            }
        }
    }

    /// Says whether the call is over within `timeout`.
    fn advance(&self, timeout: Option<Duration>) -> Outcome<bool> {
        let is_over = self.outcome.get().is_some()
            || interpreter::enter(&[], self.is_long, || {
                if let Some(started) = &*self.started.read().unwrap_or_else(PoisonError::into_inner)
                    && unicomm::wait_any(&[started.waitable()], timeout)?.is_none()
                {
                    return Ok(false);
                }
                let mut started = self.alone()?;
                started.take().map(|started| self.outcome.set(started.wait()));
                Ok(true)
            })?;
        if is_over {
            self.conclude();
        }
        Ok(is_over)
    }

    /// Gives the arrays back, once the call is over.
    fn conclude(&self) {
        let loan = lock(&self.loan).take();
        if let Some(mut loan) = loan {
            if let Some(Ok(_)) = self.outcome.get() {
                let finished = Python::attach(|py| Array::finish(py, loan.arrays.iter_mut().flatten()));
                _ = finished.map_err(|misuse| self.misuse.set(misuse));
            }
            lock(&self.waker).take().into_iter().for_each(Waker::wake);
            loan.end();
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let started = self.started.get_mut().unwrap_or_else(PoisonError::into_inner).take();
        let loan = self.loan.get_mut().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(loan) = loan {
            loan.abandon(started);
        }
    }
}

fn duration(operation: &'static str, seconds: Option<f64>) -> Outcome<Option<Duration>> {
    /// Some thirty years, which no clock overflows by.
    const FOR_EVER: f64 = 1e9;
    let convert = |seconds| {
        Duration::try_from_secs_f64(seconds)
            .map_err(|_| Refusal(format!("`timeout` must be 0 or more seconds, not {seconds}")).of(operation))
    };
    seconds.filter(|seconds| seconds.is_nan() || *seconds < FOR_EVER).map(convert).transpose()
}

#[pymethods]
impl Request {
    /// Waits until the call is complete. Returns the `Status` of a receive, the old value of an atomic, or else the
    /// output array, if any.
    ///
    /// After `timeout` seconds it raises `Timeout`. The call then goes on, and can be waited for again.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> Outcome<Py<PyAny>> {
        let timeout = duration("wait", timeout)?;
        self.advance(timeout)?;
        if let Some(misuse) = self.misuse.get() {
            return Err(Refusal(misuse.0.clone()).of(self.operation));
        }
        match self.outcome.get() {
            Some(Ok(Some(Answer::Status(status)))) => {
                let status = self.expected.0.check(*status, self.expected.1)?;
                Ok(Py::new(py, Status::new(status, self.dtype))?.into_any())
            }
            Some(Ok(Some(Answer::Word(bytes)))) => with_word!(Atom, self.dtype.element,
                T => Ok(bytemuck::pod_read_unaligned::<T>(&bytes[..size_of::<T>()]).into_py_any(py)?),
                else unreachable!("a word has one of those types")),
            Some(Ok(None)) => Ok(self.result.clone_ref(py)),
            Some(Err(error)) => Err(error.clone().into()),
            None => {
                let waited = timeout.unwrap_or_default();
                let detail = format!(
                    "{} has timed out: its timeout of {waited:?} has passed; check that the other ranks call too",
                    self.operation
                );
                Err(Error::timeout(waited, Vec::new(), detail).into())
            }
        }
    }

    /// Moves the call along, and says whether `wait` would return at once.
    fn test(&self) -> Outcome<bool> {
        self.advance(Some(Duration::ZERO))
    }

    /// Withdraws a receive that has not matched, and says whether it did. `wait` then raises `Unusable`.
    fn cancel(&self) -> Outcome<bool> {
        let is_withdrawn = interpreter::enter(&[], true, || {
            let mut started = self.alone()?;
            let Some(Started::Message(receive)) = started.take_if(|it| matches!(it, Started::Message(_)))
            else {
                return Ok(false);
            };
            let status = receive.cancel().map(|(_, status)| status.map(Answer::Status));
            let is_withdrawn = matches!(status, Ok(None));
            _ = self.outcome.set(if is_withdrawn {
                Err(Error::unusable("the receive has been cancelled"))
            } else {
                status
            });
            Ok(is_withdrawn)
        })?;
        self.outcome.get().inspect(|_| self.conclude());
        Ok(is_withdrawn)
    }

    /// Says whether the call is over. If not, `notifier` is given `token` when it may be.
    fn _poll(&self, notifier: &Notifier, token: usize) -> Outcome<bool> {
        let waker = Waker::from(Arc::new(Notice(notifier.0.clone(), token)));
        interpreter::enter(&[], self.is_long, || {
            // A thread that is waiting for the call wakes the task when it concludes.
            if let Ok(mut started) = self.started.try_write()
                && let Some(Poll::Ready(outcome)) =
                    started.as_mut().map(|it| it.poll(&mut Context::from_waker(&waker)))
            {
                (*started, _) = (None, self.outcome.set(outcome));
            }
            Ok(())
        })?;
        *lock(&self.waker) = Some(waker);
        Ok(self.outcome.get().inspect(|_| self.conclude()).is_some())
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.py().import("unicomm._asyncio")?.call_method1("complete", (this,))?.call_method0("__await__")
    }

    fn __repr__(&self) -> String {
        format!("<unicomm.Request: {}, {}>", self.operation, self.outcome.get().map_or("pending", |_| "over"))
    }
}

/// Waits until one of `requests` is complete, and returns its index. Returns `None` after `timeout` seconds, or if there
/// are no requests. Call that request's `wait` next.
#[pyfunction]
#[pyo3(signature = (requests, timeout = None))]
pub(crate) fn wait_any(requests: Vec<Py<Request>>, timeout: Option<f64>) -> Outcome<Option<usize>> {
    let index = complete(&requests, duration("wait_any", timeout)?)?.first().copied();
    index.map(|index| requests[index].get().advance(None).map(|_| index)).transpose()
}

/// Like `wait_any`, but returns the indices of all requests that are complete, in ascending order.
#[pyfunction]
#[pyo3(signature = (requests, timeout = None))]
pub(crate) fn wait_some(requests: Vec<Py<Request>>, timeout: Option<f64>) -> Outcome<Vec<usize>> {
    let indices = complete(&requests, duration("wait_some", timeout)?)?;
    indices.into_iter().map(|index| requests[index].get().advance(None).map(|_| index)).collect()
}

/// The indices of those that are complete, once one is.
fn complete(requests: &[Py<Request>], timeout: Option<Duration>) -> Outcome<Vec<usize>> {
    let requests = Vec::from_iter(requests.iter().map(Py::get));
    interpreter::enter(&[], requests.iter().any(|request| request.is_long), || {
        let started = Vec::from_iter(
            requests.iter().map(|it| it.started.read().unwrap_or_else(PoisonError::into_inner)),
        );
        let (running, mut over): (Vec<_>, Vec<_>) = (0..started.len()).partition(|&at| started[at].is_some());
        let waitables = Vec::from_iter(started.iter().flat_map(|it| it.as_ref()).map(Started::waitable));
        let found = match over.is_empty() {
            true => unicomm::wait_some(&waitables, timeout)?,
            // An error is for the request's own `wait` to give.
            false => unicomm::wait_some(&waitables, Duration::ZERO).unwrap_or_default(),
        };
        over.extend(found.into_iter().map(|at| running[at]));
        over.sort_unstable();
        Ok(over)
    })
}

/// Tells an event loop which requests to look at, with no need for the GIL.
#[pyclass(frozen, module = "unicomm._core")]
pub(crate) struct Notifier(Arc<(OwnedFd, Mutex<Vec<usize>>)>);

struct Notice(Arc<(OwnedFd, Mutex<Vec<usize>>)>, usize);

impl Wake for Notice {
    fn wake(self: Arc<Self>) {
        let (event, tokens) = &*self.0;
        lock(tokens).push(self.1);
        _ = rustix::io::write(event, &1u64.to_ne_bytes());
    }
}

#[pymethods]
impl Notifier {
    #[new]
    fn new() -> Outcome<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Self(Arc::new((
            event.map_err(|cause| Error::system("make an eventfd", cause))?,
            Mutex::default(),
        ))))
    }

    /// What becomes readable when there are tokens.
    fn fileno(&self) -> i32 {
        self.0.0.as_raw_fd()
    }

    /// Takes the tokens.
    fn take(&self) -> Vec<usize> {
        _ = rustix::io::read(&self.0.0, &mut [0; 8]);
        std::mem::take(&mut lock(&self.0.1))
    }
}
