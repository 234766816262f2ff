//! A request that owns its buffers.

use std::any::Any;
use std::convert::identity;
use std::fmt;
use std::pin::Pin;
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::Key;
use super::owned::Owned;
use super::waiting::{Handle, Holder, Sealed, Waitable, wait_for};
use crate::api::messages::Status;
use crate::api::team::Team;
use crate::base::label::Label;
use crate::base::site::Line;
use crate::base::statistics::Operation;
use crate::progress::Driver;
use crate::{Error, Result};

/// The turns that a wait takes by itself, before it sets up the full routine.
const QUICK_TURNS: u32 = 128;

/// A non-blocking call that owns its buffers, and gives them back in an `O` when it is complete.
///
/// [`Team::start_send`], [`Team::start_all_reduce`] and the other `start_` calls make one. A buffer is anything that
/// lends a slice and can move to another thread, such as a `Vec<T>` or an array.
///
/// The call goes on in the background. Any thread can [`wait`](Self::wait) for it, whatever the team's own thread is
/// doing, and any executor can `.await` it. If the call fails, its buffers are dropped.
///
/// Dropping it never waits. A receive that has not matched a message is withdrawn. Anything else runs to its end, even if
/// the team is dropped next, and its buffers may then be dropped on another thread.
///
/// ```
/// # use comm_core::internal::facade as unicomm;
/// unicomm::threads(2, |team| {
///     let other = 1 - team.rank();
///     let message = team.start_recv::<usize>(other, 0)?;
///     let sent = team.start_send(vec![team.rank(); 3], other, 0)?;
///     let total = team.start_all_reduce([1], unicomm::Op::Sum)?;
///     assert_eq!(std::thread::spawn(|| total.wait()).join().unwrap()?, [2]);
///     assert_eq!(message.wait()?.0, [other; 3]);
///     assert_eq!(sent.wait()?.len(), 3); // the vector, to use again
///     team.finalize()
/// })?;
/// # Ok::<(), unicomm::Error>(())
/// ```
pub struct Pending<O>(State<O>);

enum State<O> {
    /// The output, until a poll has taken it.
    Ready(Option<O>),
    Running(Running, fn(Box<dyn Any + Send>, Label) -> O),
}

// SAFETY: a shared reference reaches only the team, through its locks, and never the buffers.
unsafe impl<O: Send> Sync for Pending<O> {}

impl<O> Unpin for Pending<O> {}

/// Buffers on the heap, which a call points into. A `Box` would claim that nothing does.
pub(super) struct Kept(NonNull<dyn Any + Send>);

// SAFETY: it owns them, and they are `Send`.
unsafe impl Send for Kept {}

impl Kept {
    #[inline]
    fn into_box(self) -> Box<dyn Any + Send> {
        // SAFETY: it came from a box, and is not dropped.
        unsafe { Box::from_raw(std::mem::ManuallyDrop::new(self).0.as_ptr()) }
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        // SAFETY: it came from a box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// A call that counts as a guest of its team.
struct Running {
    owned: Arc<Owned>,
    key: Key,
    /// Whether a waker may be registered for it.
    is_awaited: bool,
    operation: &'static str,
    line: Option<Line>,
    buffers: Option<Kept>,
    explain: fn(Error) -> Error,
}

impl Team {
    /// Moves `buffers` to where they will stay, and has `start` begin a call on them. If that fails it has begun none.
    /// `output` gets the label of a receive's message.
    #[inline]
    pub(in crate::api) fn start_owned<B: Send + 'static, O, F: Fn(B, Label) -> O + Copy + Send + 'static>(
        &self,
        operation: &'static str,
        buffers: B,
        output: F,
        start: impl FnOnce(&mut B) -> Result<Key>,
    ) -> Result<Pending<O>> {
        let owned = self.owned.of(self);
        owned.collect_orphans();
        let place = NonNull::from(Box::leak(Box::new((buffers, output))));
        let buffers = Kept(place);
        // SAFETY: nothing else reaches the buffers until the call is over.
        let key = start(unsafe { &mut (*place.as_ptr()).0 })?;
        let make = |buffers: Box<dyn Any + Send>, label| {
            let (buffers, output) = *buffers.downcast::<(B, F)>().expect("it was made of these");
            output(buffers, label)
        };
        if key == Key::Nothing {
            return Ok(Pending::ready(make(buffers.into_box(), Label::default())));
        }
        self.state.admit_guest(matches!(key, Key::Collective(_)));
        let (owned, line, buffers) = (owned.clone(), self.caller().line.get(), Some(buffers));
        let running = Running { owned, key, is_awaited: false, operation, line, buffers, explain: identity };
        Ok(Pending(State::Running(running, make)))
    }
}

impl Running {
    #[inline]
    fn handle(&self) -> Handle<'_> {
        Handle {
            holder: Holder::Guest(&self.owned),
            key: self.key,
            operation: self.operation,
            line: self.line,
        }
    }

    #[inline]
    fn forget_waker(&mut self) -> Option<Error> {
        std::mem::take(&mut self.is_awaited).then(|| self.owned.forget_waker(self.key))?
    }

    /// Drives the team once if it must, and finishes the call if that is done. No waker is registered.
    #[inline]
    fn try_finish(&mut self) -> Option<Result<Option<Label>>> {
        let guest = &self.owned.guest;
        let outcome = match self.key {
            Key::Transfer(id) => {
                let mut endpoint = guest.endpoint()?;
                if !endpoint.is_done(id) {
                    guest.drive(&mut endpoint);
                }
                endpoint.is_done(id).then(|| endpoint.finish(id))?
            }
            Key::Collective(ticket) => {
                let is_done = || guest.tally().is_finished(ticket);
                (is_done() || guest.progress() && is_done()).then_some(Ok(None))?
            }
            Key::Nothing => Ok(None),
        };
        self.key = Key::Nothing;
        Some(outcome.map_err(self.explain))
    }

    #[inline]
    fn finish(&mut self) -> Result<Option<Label>> {
        let group = self.owned.guest.group();
        group.job.end_burst();
        for _ in 0..if group.job.spins && group.gate() == 0 { QUICK_TURNS } else { 1 } {
            if let Some(outcome) = self.try_finish() {
                return outcome;
            }
            std::hint::spin_loop();
        }
        wait_for(&[self.handle()], (self.operation, self.line), None)?;
        self.try_finish().expect("the wait ends only when the call is done")
    }

    /// Finishes the call by `finish`, as a call of the user's that is traced and counted.
    #[inline]
    fn claim(
        &mut self,
        finish: impl FnOnce(&mut Self) -> Result<Option<Label>>,
    ) -> Result<(Box<dyn Any + Send>, Label)> {
        let received = match self.owned.guest.group().gate() {
            0 => finish(self)?,
            _ => self.owned.clone().with_caller(|caller| {
                let _call = caller.call_from(self.line, "wait", None);
                let received = finish(self)?;
                received.inspect(|label| caller.count_from(Operation::Recv, label.bytes, Some(label.from)));
                Ok(received)
            })?,
        };
        Ok((self.buffers.take().expect("it is claimed once").into_box(), received.unwrap_or_default()))
    }
}

impl Drop for Running {
    #[inline]
    fn drop(&mut self) {
        self.forget_waker();
        match (self.key, self.buffers.take()) {
            (Key::Nothing, _) | (_, None) => self.owned.guest.leave(),
            (key, Some(buffers)) => self.owned.adopt(key, buffers, (self.operation, self.line)),
        }
    }
}

impl<O> Pending<O> {
    #[inline]
    pub(super) fn ready(output: O) -> Self {
        Self(State::Ready(Some(output)))
    }

    /// Has `explain` reword the errors of the call itself.
    #[inline]
    pub(super) fn explaining(mut self, explain: fn(Error) -> Error) -> Self {
        if let State::Running(running, _) = &mut self.0 {
            running.explain = explain;
        }
        self
    }

    /// Waits until the call is complete, and returns its output.
    #[inline]
    pub fn wait(mut self) -> Result<O> {
        match &mut self.0 {
            State::Ready(output) => output.take().ok_or_else(taken),
            State::Running(running, make) => {
                running.forget_waker();
                running.claim(Running::finish).map(|(buffers, label)| make(buffers, label))
            }
        }
    }

    /// Moves pending calls along, and says whether [`wait`](Self::wait) would return at once.
    pub fn test(&self) -> Result<bool> {
        self.handle().map_or(Ok(true), Handle::test)
    }
}

#[cold]
fn taken() -> Error {
    Error::invalid("wait", "the request has been awaited to its end, and has given its output there")
}

impl<B> Pending<(B, Status)> {
    /// Withdraws the receive if it has not matched a message, and returns its buffer with `None`.
    /// Otherwise it is as [`wait`](Self::wait), so no message is lost.
    pub fn cancel(mut self) -> Result<(B, Option<Status>)> {
        let mut is_withdrawn = false;
        if let State::Running(running, _) = &mut self.0
            && let Key::Transfer(id) = running.key
        {
            running.forget_waker();
            let guest = &running.owned.guest;
            is_withdrawn =
                guest.endpoint().is_some_and(|mut endpoint| endpoint.withdraw_receive(guest.group(), id));
            running.key = if is_withdrawn { Key::Nothing } else { running.key };
        }
        self.wait().map(|(buffer, status)| (buffer, (!is_withdrawn).then_some(status)))
    }
}

/// The task is woken once, when the call is complete or has failed. A thread of unicomm's waits for that meanwhile.
impl<O> Future for Pending<O> {
    type Output = Result<O>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<O>> {
        let (running, make) = match &mut self.0 {
            State::Ready(output) => return Poll::Ready(output.take().ok_or_else(taken)),
            State::Running(running, make) => (running, *make),
        };
        if running.is_awaited && running.owned.renew(running.handle(), context.waker()) {
            return Poll::Pending;
        }
        let failure = running.forget_waker();
        let outcome = loop {
            if let Some(outcome) = running.try_finish() {
                break outcome;
            } else if let Some(error) = failure.clone().or_else(|| running.owned.guest.group().check().err())
            {
                break Err(error);
            }
            match running.owned.register(running.handle(), context.waker()) {
                Ok(true) => {
                    running.is_awaited = true;
                    return Poll::Pending;
                }
                Ok(false) => {}
                Err(error) => break Err(error),
            }
        };
        let output = running.claim(|_| outcome).map(|(buffers, label)| make(buffers, label));
        self.0 = State::Ready(None);
        Poll::Ready(output)
    }
}

impl<O> Waitable for Pending<O> {}

impl<O> Sealed for Pending<O> {
    #[inline]
    fn handle(&self) -> Option<Handle<'_>> {
        if let State::Running(running, _) = &self.0 { Some(running.handle()) } else { None }
    }
}

impl<O> fmt::Debug for Pending<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending")
            .field("operation", &self.handle().map(|it| it.operation))
            .finish_non_exhaustive()
    }
}
