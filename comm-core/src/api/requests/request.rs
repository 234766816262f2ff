//! Waiting for a scope's calls, and testing them.

use std::fmt;
use std::marker::PhantomData;

use super::waiting::{Handle, Holder, Sealed, Waitable};
use super::{Key, Received, Scope};
use crate::api::team::Team;
use crate::base::label::{Label, TransferId};
use crate::base::site::Line;
use crate::progress::{Driver, Step, WAIT_ANY};
use crate::{Error, Result};

/// A call's output buffer, and how to hand it back as an `O`.
pub(in crate::api) struct Output<O> {
    pub(super) start: *mut (),
    pub(super) len: usize,
    /// Sound to call once, when the call is complete. The label is that of a receive's message.
    pub(super) make: unsafe fn(*mut (), usize, Label) -> O,
}

/// The right to ask what has come of a call. A transfer whose claim is dropped is forgotten as soon as it is done.
struct Claim<'scope> {
    team: &'scope Team,
    key: Key,
}

impl Drop for Claim<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        /// It is kept out of line, and takes the fields by value, so that a call which ended at once builds no request.
        #[inline(never)]
        fn detach(team: &Team, id: TransferId) {
            team.state.endpoint().detach(id);
        }
        if let Key::Transfer(id) = self.key {
            detach(self.team, id);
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
        match self.claim.key {
            Key::Nothing => {}
            Key::Transfer(id) => {
                team.await_transfer(self.operation, id)?;
                self.claim.key = Key::Nothing;
                label = team.finish_transfer(id)?;
            }
            Key::Collective(ticket) => team.collectives().await_ticket(self.operation, ticket)?,
        }
        // SAFETY: the call is complete, and this request, the only one for it, is used up.
        Ok(unsafe { (self.output.make)(self.output.start, self.output.len, label) })
    }

    /// Moves pending calls along, and says whether [`wait`](Self::wait) would return at once.
    pub fn test(&self) -> Result<bool> {
        self.handle().map_or(Ok(true), Handle::test)
    }
}

impl<'a, T> Request<'_, Received<'a, T>> {
    /// Withdraws the receive if it has not matched a message, and returns `None`. Otherwise it is as [`wait`](Self::wait).
    pub fn cancel(mut self) -> Result<Option<Received<'a, T>>> {
        let Claim { team, key } = self.claim;
        if matches!(key, Key::Transfer(id) if team.state.endpoint().withdraw_receive(team.group(), id)) {
            self.claim.key = Key::Nothing;
            return Ok(None);
        }
        self.wait().map(Some)
    }
}

impl<O> Waitable for Request<'_, O> {}

impl<O> Sealed for Request<'_, O> {
    #[inline]
    fn handle(&self) -> Option<Handle<'_>> {
        let Self { claim: Claim { team, key }, operation, line, .. } = *self;
        (key != Key::Nothing).then_some(Handle { holder: Holder::Team(team), key, operation, line })
    }
}

impl<'scope> Scope<'scope, '_> {
    #[inline]
    pub(in crate::api) fn request<O>(
        &'scope self,
        operation: &'static str,
        key: Key,
        output: Output<O>,
    ) -> Request<'scope, O> {
        if let Key::Collective(ticket) = key {
            self.last_collective.set(Some((ticket, operation)));
        }
        if !matches!(key, Key::Nothing) && !self.has_requests.replace(true) {
            self.team.state.count_scope(1);
        }
        let (claim, line) = (Claim { team: self.team, key }, self.team.caller().line.get());
        Request { claim, operation, line, output, borrows: PhantomData }
    }

    /// Waits until one of `requests` is complete, removes it, and returns the index that it had and
    /// its output. The others keep their order. Returns `None` if there are no requests.
    ///
    /// Of up to 64 requests it takes the first that is complete. Of more it mostly takes the last, which is cheap to
    /// remove, and the first often enough that none is left for ever. For requests of several kinds, or for a
    /// deadline, use [`wait_any`](crate::wait_any).
    #[track_caller]
    pub fn wait_any<O>(&self, requests: &mut Vec<Request<'_, O>>) -> Result<Option<(usize, O)>> {
        let _call = self.team.caller().call(WAIT_ANY, None);
        let (state, all) = (&self.team.state, 0..requests.len());
        let newest = all.end.saturating_sub(NEWEST)..all.end;
        let foreign = "a request belongs to another team; wait for it in that team's scope";
        let is_done = |index: usize| match &requests[index] {
            request if std::ptr::eq(request.claim.team, self.team) => {
                Ok(request.handle().is_none_or(Handle::is_done))
            }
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
        let (mut steps, mut seen, holder) = (None, 0, Holder::Team(self.team));
        let keys =
            || requests.iter().filter(|it| std::ptr::eq(it.claim.team, self.team)).map(|it| it.claim.key);
        let look = || {
            let now = holder.steps();
            if found.is_none() && steps.replace(now) != Some(now) {
                found = if oldest_first { find(&mut all.clone()) } else { find(&mut all.clone().rev()) };
                if found.is_none() && std::mem::replace(&mut seen, holder.advance(keys())) != seen {
                    return Step::Moved;
                }
            }
            found.take().into()
        };
        let index = self.team.waiter(WAIT_ANY).drive_until(look, || holder.awaited(keys(), false))??;
        requests.remove(index).wait().map(|output| Some((index, output)))
    }
}

impl<O> fmt::Debug for Request<'_, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("operation", &self.operation).finish_non_exhaustive()
    }
}
