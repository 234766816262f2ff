//! A mailbox for strings of bytes, of which `unicomm._mailbox` makes arrays or objects.

use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::thread::{self, ThreadId};

use comm_core::internal::lock;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use unicomm::patterns::{self, Serialized};
use unicomm::{Error, Result};

use crate::arguments::natural;
use crate::error::{Outcome, Refusal};
use crate::interpreter::{self, call_back};
use crate::team::{Team, drop_detached};

type Item = Vec<u8>;
type Outbox = patterns::Outbox<Item, Serialized>;
type Handler = Box<dyn FnMut(Item, usize, &mut Outbox) -> Result<()> + Send>;
type Phase = patterns::Phase<'static, Item, Handler, Serialized>;

/// A mailbox, and the phase that borrows it.
struct State {
    mailbox: NonNull<patterns::Mailbox<Item, Serialized>>,
    phase: Option<Phase>,
}

// SAFETY: it owns the mailbox, which may move between threads.
unsafe impl Send for State {}

impl Drop for State {
    fn drop(&mut self) {
        self.phase = None;
        // SAFETY: it came from a box, and nothing borrows it now.
        drop(unsafe { Box::from_raw(self.mailbox.as_ptr()) });
    }
}

/// The thread that is in the handler, and the outbox that the handler was given.
struct Lent(ThreadId, NonNull<Outbox>);

// SAFETY: only that thread uses the outbox.
unsafe impl Send for Lent {}

#[pyclass(frozen, module = "unicomm._core")]
pub(crate) struct Mailbox {
    /// A call holds the lock, and nobody waits for it. Only a drop takes the state.
    state: Mutex<Option<State>>,
    /// The program's function. The phase has only a weak reference, since it is dropped without the GIL.
    handler: Mutex<Option<Arc<Py<PyAny>>>>,
    outbox: Arc<Mutex<Option<Lent>>>,
    has_link: bool,
}

impl Mailbox {
    fn claim(&self, operation: &'static str) -> Outcome<MutexGuard<'_, Option<State>>> {
        const IN_USE: &str =
            "the mailbox is in a call; a handler can only send, and a second thread needs its own";
        match self.state.try_lock() {
            Ok(state) => Ok(state),
            Err(TryLockError::Poisoned(state)) => Ok(state.into_inner()),
            Err(TryLockError::WouldBlock) => Err(Refusal::from(IN_USE).of(operation)),
        }
    }
}

fn no_phase(operation: &'static str) -> Error {
    Error::invalid(operation, "the mailbox is in no phase; call this inside `with mailbox.phase(handler)`")
}

#[pymethods]
impl Mailbox {
    #[new]
    fn new(team: &Team) -> Outcome<Self> {
        let mailbox = team.slowly("Mailbox", patterns::Mailbox::serialized)?;
        let state = Some(State { mailbox: Box::leak(Box::new(mailbox)).into(), phase: None }).into();
        Ok(Self { state, handler: Mutex::default(), outbox: Arc::default(), has_link: team.job.has_link })
    }

    /// `handler` gets each item's bytes and its sender.
    fn begin(&self, handler: Py<PyAny>) -> Outcome<()> {
        let mut state = self.claim("phase")?;
        let Some(state) = state.as_mut().filter(|state| state.phase.is_none()) else {
            return Err(Refusal::from("the mailbox is in a phase; end that one first").of("phase"));
        };
        let (handler, lent) = (Arc::new(handler), self.outbox.clone());
        let function = Arc::downgrade(&handler);
        let handle = move |item: Item, from: usize, outbox: &mut Outbox| {
            *lock(&lent) = Some(Lent(thread::current().id(), outbox.into()));
            let _end = scopeguard::guard((), |()| *lock(&lent) = None);
            call_back(|py| {
                function
                    .upgrade()
                    .map_or(Ok(()), |it| it.call1(py, (PyByteArray::new(py, &item), from)).map(drop))
            })
        };
        // SAFETY: no other phase borrows the mailbox, and the state ends this one before it frees that.
        state.phase = Some(unsafe { state.mailbox.as_mut() }.phase(Box::new(handle)));
        *lock(&self.handler) = Some(handler);
        Ok(())
    }

    fn send(&self, item: &[u8], to: &Bound<'_, PyAny>) -> Outcome<()> {
        let (item, to) = (item.to_vec(), natural(to, "to").map_err(|refusal| refusal.of("send"))?);
        // It is taken for the call, so that a signal's handler cannot use it too.
        let lent = lock(&self.outbox).take_if(|lent| lent.0 == thread::current().id());
        if let Some(lent) = lent {
            let mut lent = scopeguard::guard(lent, |lent| *lock(&self.outbox) = Some(lent));
            // SAFETY: this thread is in the handler, which does not use its outbox meanwhile.
            return interpreter::enter(&[], self.has_link, || unsafe { lent.1.as_mut() }.send(item, to));
        }
        let mut state = self.claim("send")?;
        let phase = state.as_mut().and_then(|state| state.phase.as_mut()).ok_or_else(|| no_phase("send"))?;
        interpreter::enter(&[], self.has_link, || phase.send(item, to))
    }

    /// Finishes the phase, or else gives it up, which ends the mailbox.
    fn end(&self, is_finished: bool) -> Outcome<()> {
        let mut state = self.claim("phase")?;
        let phase = state.as_mut().and_then(|state| state.phase.take()).ok_or_else(|| no_phase("phase"))?;
        let _handler = lock(&self.handler).take();
        interpreter::enter(&[], true, move || if is_finished { phase.finish() } else { Ok(()) })
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        drop_detached(std::mem::take(&mut self.state));
    }
}
