//! Waiting for non-blocking calls, and testing them.

use std::fmt;
use std::marker::PhantomData;

use super::Scope;
use crate::api::team::Team;
use crate::base::label::{Label, TransferId};
use crate::base::site::Line;
use crate::collective::Ticket;
use crate::progress::{Awaited, Driver, Step, WAIT_ANY};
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

/// The right to ask what has come of a call. A transfer whose claim is dropped is forgotten as soon as it is done.
struct Claim<'scope> {
    team: &'scope Team,
    pending: Pending,
}

impl Drop for Claim<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Pending::Transfer(id) = self.pending {
            self.team.state.endpoint().detach(id);
        }
    }
}

/// `wait_any` looks at so many requests at the end of its vector first, since those are cheap to remove.
const NEWEST: usize = 64;

/// A non-blocking call that gives an `O` when it is complete.
///
/// Dropping a request does not cancel the call: its scope still waits for it.
pub struct Request<'scope, O> {
    claim: Claim<'scope>,
    operation: &'static str,
    /// Where the call was started, which says more about a wait for it than where that is.
    line: Option<Line>,
    output: Output<O>,
    borrows: PhantomData<O>,
}

impl<O> Request<'_, O> {
    /// Waits until the call is complete, and hands back its output buffer if it has one.
    pub fn wait(mut self) -> Result<O> {
        let (team, mut label) = (self.claim.team, Label::default());
        let _call = team.caller().call_from(self.line, "wait", None);
        match self.claim.pending {
            Pending::Nothing => {}
            Pending::Transfer(id) => {
                team.await_transfer(self.operation, id)?;
                self.claim.pending = Pending::Nothing;
                label = team.finish_transfer(id)?;
            }
            Pending::Collective(ticket) => team.collectives().await_ticket(self.operation, ticket)?,
        }
        // SAFETY: the call is complete, and this request, the only one for it, is used up.
        Ok(unsafe { (self.output.make)(self.output.start, self.output.len, label) })
    }

    /// Moves pending calls along, and says whether [`wait`](Self::wait) would return at once.
    pub fn test(&self) -> Result<bool> {
        let team = self.claim.team;
        team.caller().line.set(self.line);
        let look = || matches!(self.is_done(), Ok(true)).then_some(());
        Ok(self.is_done()? || team.waiter(self.operation).glance(look, || self.awaited())?.is_some())
    }

    /// It fails for a collective while a reduction's function, further up the stack, holds the engine.
    fn is_done(&self) -> Result<bool> {
        let team = self.claim.team;
        Ok(match self.claim.pending {
            Pending::Nothing => true,
            Pending::Transfer(id) => team.state.endpoint().is_done(id),
            Pending::Collective(ticket) => team.collectives().engine(self.operation)?.is_finished(ticket),
        })
    }

    /// A number that changes whenever the call advances.
    fn advance(&self) -> u64 {
        let state = &self.claim.team.state;
        match self.claim.pending {
            Pending::Nothing => 0,
            Pending::Transfer(id) => state.endpoint().bytes_moved(id) as u64,
            Pending::Collective(_) => state.engine().map_or(0, |engine| engine.steps),
        }
    }

    fn awaited(&self) -> Awaited {
        match self.claim.pending {
            Pending::Nothing => Awaited::Ranks(Vec::new()),
            Pending::Transfer(id) => self.claim.team.state.endpoint().awaited(id),
            Pending::Collective(_) => self.claim.team.collectives().awaited(),
        }
    }
}

impl<'scope> Scope<'scope, '_> {
    #[inline]
    pub(super) fn request<O>(
        &'scope self,
        operation: &'static str,
        pending: Pending,
        output: Output<O>,
    ) -> Request<'scope, O> {
        if let Pending::Collective(ticket) = pending {
            self.last_collective.set(Some((ticket, operation)));
        }
        if !matches!(pending, Pending::Nothing) && !self.has_requests.replace(true) {
            self.team.state.count_scope(1);
        }
        let (claim, line) = (Claim { team: self.team, pending }, self.team.caller().line.get());
        Request { claim, operation, line, output, borrows: PhantomData }
    }

    /// Waits until one of `requests` is complete, removes it, and returns the index that it had and
    /// its output. The others keep their order. Returns `None` if there are no requests.
    ///
    /// Of up to 64 requests it takes the first that is complete. Of more it mostly takes the last, which is cheap to
    /// remove, and the first often enough that none is left for ever.
    #[track_caller]
    pub fn wait_any<O>(&self, requests: &mut Vec<Request<'_, O>>) -> Result<Option<(usize, O)>> {
        let _call = self.team.caller().call(WAIT_ANY, None);
        let (state, all) = (&self.team.state, 0..requests.len());
        let newest = all.end.saturating_sub(NEWEST)..all.end;
        let foreign = "a request belongs to another team; wait for it in that team's scope";
        let is_done = |index: usize| match &requests[index] {
            request if std::ptr::eq(request.claim.team, self.team) => request.is_done(),
            _ => Err(Error::invalid(WAIT_ANY, foreign)),
        };
        let find = |indices: &mut dyn Iterator<Item = usize>| {
            indices
                .map(|index| is_done(index).map(|is_done| is_done.then_some(index)))
                .find_map(Result::transpose)
        };
        if all.is_empty() {
            return Ok(None);
        } else if newest == all {
            all.clone().try_for_each(|index| is_done(index).map(drop))?;
        }
        let oldest_first = self.calls_since_oldest.get() >= (all.len() - 1) / NEWEST;
        self.calls_since_oldest.update(|calls| if oldest_first { 0 } else { calls + 1 });
        // Before it pays for the whole vector, it spends about as long on letting the newest complete.
        let turns = if oldest_first { 0 } else { all.len() / NEWEST };
        let mut found = (0..turns).find_map(|turn| {
            let older = all.clone().rev().skip((turn + 1) * NEWEST).take(NEWEST);
            find(&mut newest.clone().rev().chain(older)).or_else(|| state.progress().then_some(()).and(None))
        });
        let (mut steps, mut seen) = (None, 0);
        let look = || {
            let now = state.endpoint().steps + state.engine().map_or(0, |engine| engine.steps);
            if found.is_none() && steps.replace(now) != Some(now) {
                found = if oldest_first { find(&mut all.clone()) } else { find(&mut all.clone().rev()) };
                let advance =
                    || requests.iter().fold(0u64, |sum, request| sum.wrapping_add(request.advance()));
                if found.is_none() && std::mem::replace(&mut seen, advance()) != seen {
                    return Step::Moved;
                }
            }
            found.take().into()
        };
        let index = self.team.waiter(WAIT_ANY).drive_until(look, || Self::awaited_by_any(requests))??;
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
