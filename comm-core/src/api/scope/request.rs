//! Waiting for non-blocking calls, and testing them.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;

use super::Scope;
use crate::api::team::Team;
use crate::base::label::{Label, TransferId};
use crate::base::site::Line;
use crate::collective::{Ticket, reentered};
use crate::progress::{Awaited, Step, WAIT_ANY};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub(super) enum Pending {
    Nothing,
    Transfer(TransferId),
    Collective(Ticket),
}

/// A call's output buffer, and how to hand it back as an `O`.
pub(super) struct Output<O> {
    pub(super) start: *mut (),
    pub(super) len: usize,
    /// Sound to call once, when the call is complete. The label is that of a receive's message.
    pub(super) make: unsafe fn(*mut (), usize, Label) -> O,
}

/// A non-blocking call that gives an `O` when it is complete.
///
/// Dropping a request does not cancel the call: its scope still waits for it.
pub struct Request<'scope, O> {
    team: &'scope Team,
    /// The scope's count of unfinished transfers.
    transfers: &'scope Cell<usize>,
    operation: &'static str,
    /// Where the call was started, which says more about a wait for it than where that is.
    line: Option<Line>,
    pending: Pending,
    output: Output<O>,
    borrows: PhantomData<O>,
}

impl<O> Request<'_, O> {
    /// Waits until the call is complete, and hands back its output buffer if it has one.
    pub fn wait(self) -> Result<O> {
        let _call = self.team.context.call_from(self.line, "wait", None);
        let mut label = None;
        match self.pending {
            Pending::Nothing => {}
            Pending::Transfer(id) => {
                self.team.await_transfer(self.operation, id)?;
                self.transfers.set(self.transfers.get() - 1);
                label = self.team.finish_transfer(id)?;
            }
            Pending::Collective(ticket) => self.team.await_ticket(self.operation, ticket)?,
        }
        // SAFETY: the call is complete, and this request, the only one for it, is used up.
        Ok(unsafe { (self.output.make)(self.output.start, self.output.len, label.unwrap_or_default()) })
    }

    /// Moves pending calls along, and says whether [`wait`](Self::wait) would return at once.
    pub fn test(&self) -> Result<bool> {
        self.check_reachable()?;
        self.team.context.line.set(self.line);
        let look = || self.is_done().then_some(());
        Ok(self.is_done() || self.team.waiter(self.operation).glance(look, || self.awaited())?.is_some())
    }

    /// A collective cannot advance while a reduction's function, further up the stack, holds the engine.
    fn check_reachable(&self) -> Result<()> {
        let is_held =
            matches!(self.pending, Pending::Collective(_)) && self.team.engine.try_borrow().is_err();
        if is_held { Err(reentered(self.operation)) } else { Ok(()) }
    }

    fn is_done(&self) -> bool {
        match self.pending {
            Pending::Nothing => true,
            Pending::Transfer(id) => self.team.endpoint.borrow().is_done(id),
            Pending::Collective(ticket) => {
                self.team.engine.try_borrow().is_ok_and(|engine| engine.is_finished(ticket))
            }
        }
    }

    /// A number that changes whenever the call advances.
    fn advance(&self) -> u64 {
        match self.pending {
            Pending::Nothing => 0,
            Pending::Transfer(id) => self.team.endpoint.borrow().bytes_moved(id) as u64,
            Pending::Collective(_) => self.team.engine.try_borrow().map_or(0, |engine| engine.steps()),
        }
    }

    fn awaited(&self) -> Awaited {
        match (self.pending, self.team.engine.try_borrow()) {
            (Pending::Transfer(id), _) => self.team.endpoint.borrow().awaited(id),
            (Pending::Collective(_), Ok(engine)) => engine.awaited(self.team),
            _ => Awaited::Ranks(Vec::new()),
        }
    }
}

impl<'scope> Scope<'scope, '_> {
    pub(super) fn request<O>(
        &'scope self,
        operation: &'static str,
        pending: Pending,
        output: Output<O>,
    ) -> Request<'scope, O> {
        match pending {
            Pending::Nothing => {}
            Pending::Transfer(_) => self.transfers.set(self.transfers.get() + 1),
            Pending::Collective(ticket) => self.last_collective.set(Some((ticket, operation))),
        }
        Request {
            team: self.team,
            transfers: &self.transfers,
            operation,
            line: self.team.context.line.get(),
            pending,
            output,
            borrows: PhantomData,
        }
    }

    /// Waits until one of `requests` is complete, removes it, and returns the index that it had and
    /// its output. The others keep their order. Returns `None` if there are no requests.
    #[track_caller]
    pub fn wait_any<O>(&self, requests: &mut Vec<Request<'_, O>>) -> Result<Option<(usize, O)>> {
        let _call = self.team.context.call(WAIT_ANY, None);
        if requests.is_empty() {
            return Ok(None);
        }
        if !requests.iter().all(|request| std::ptr::eq(request.team, self.team)) {
            return Err(Error::invalid(
                WAIT_ANY,
                "a request belongs to another team; wait for it in that team's scope",
            ));
        }
        requests.iter().try_for_each(Request::check_reachable)?;
        let mut seen = 0;
        let look = || {
            let advance = requests.iter().fold(0u64, |sum, request| sum.wrapping_add(request.advance()));
            match requests.iter().position(Request::is_done) {
                Some(index) => Step::Done(index),
                None if std::mem::replace(&mut seen, advance) != advance => Step::Moved,
                None => Step::Idle,
            }
        };
        let index = self.team.waiter(WAIT_ANY).drive_until(look, || Self::awaited_by_any(requests))?;
        requests.remove(index).wait().map(|output| Some((index, output)))
    }

    /// A lost rank fails the wait if any of the requests needs it, as it would fail the scope later.
    fn awaited_by_any<O>(requests: &[Request<'_, O>]) -> Awaited {
        let (mut ranks, mut collective) = (Vec::new(), None);
        for request in requests {
            match request.awaited() {
                Awaited::Ranks(needed) => ranks.extend(needed),
                Awaited::Collective(needed, number) => {
                    ranks.extend(needed);
                    collective = Some(number);
                }
                anyone => return anyone,
            }
        }
        ranks.sort_unstable();
        ranks.dedup();
        match collective {
            Some(number) => Awaited::Collective(ranks, number),
            None => Awaited::Ranks(ranks),
        }
    }
}

impl<O> fmt::Debug for Request<'_, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("operation", &self.operation).finish_non_exhaustive()
    }
}
