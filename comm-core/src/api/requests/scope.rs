//! Non-blocking calls, whose buffers a scope keeps borrowed until they are complete.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;

use super::List;
use crate::Result;
use crate::api::team::Team;
use crate::base::statistics::Operation;
use crate::collective::Ticket;
use crate::progress::OpenScope;

/// Starts non-blocking calls. Made by [`Team::scope`].
pub struct Scope<'scope, 'env: 'scope> {
    pub(in crate::api) team: &'env Team,
    pub(super) list: List,
    /// Whether the helper thread knows of it.
    pub(super) has_requests: Cell<bool>,
    /// How many calls of `wait_any` have gone by since one looked at the oldest requests first.
    pub(super) calls_since_oldest: Cell<usize>,
    /// Collectives finish in order, so the last one stands for all.
    pub(super) last_collective: Cell<Option<(Ticket, &'static str)>>,
    /// Both lifetimes are invariant, as in `std::thread::Scope`, so that neither can shrink.
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

impl Team {
    /// Runs `body`, which can start non-blocking calls, and returns once all of those are complete.
    ///
    /// Their buffers stay borrowed until then, whatever happens to the [`Request`](crate::Request)s. If a call that
    /// nobody waited for fails, the scope returns its error. If `body` fails or panics, what is
    /// pending is cancelled; where that leaves a peer halfway, the team fails.
    ///
    /// For calls that own their buffers and need no scope, see [`Pending`](crate::Pending).
    ///
    /// Pending calls advance whenever this thread waits or tests in any unicomm call. While it computes for more than a
    /// few milliseconds, a helper thread advances them.
    ///
    /// ```
    /// # use comm_core::internal::facade as unicomm;
    /// use unicomm::Op;
    ///
    /// unicomm::threads(2, |team| {
    ///     let other = 1 - team.rank();
    ///     let (mine, mut theirs, mut count) = ([team.rank(); 4], [0; 4], [1]);
    ///     team.scope(|scope| {
    ///         let message = scope.recv(&mut theirs, other, 0)?;
    ///         scope.send(&mine, other, 0)?;
    ///         scope.all_reduce(&mut count, Op::Sum)?;
    ///         assert_eq!(message.wait()?.data, [other; 4]);
    ///         Ok(())
    ///     })?;
    ///     assert_eq!(count, [2]);
    ///     team.finalize()
    /// })?;
    /// # Ok::<(), unicomm::Error>(())
    /// ```
    #[track_caller]
    pub fn scope<'env, R>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<R>,
    ) -> Result<R> {
        self.group().check()?;
        let scope = Scope {
            team: self,
            list: List::default(),
            has_requests: Cell::new(false),
            calls_since_oldest: Cell::new(0),
            last_collective: Cell::new(None),
            lifetimes: PhantomData,
        };
        // SAFETY: it is dropped when this call ends, and so after those of the scopes inside.
        let _open = (scopeguard::guard(&scope, Scope::cancel), unsafe { OpenScope::new(&*self.state) });
        let result = body(&scope)?;
        let _call = self.caller().call("end of scope", None);
        scope.complete().map(|()| result)
    }
}

impl Scope<'_, '_> {
    /// Waits for all that is pending. A message that does not fit holds up none of the rest.
    fn complete(&self) -> Result<()> {
        let team = self.team;
        team.group().job.end_burst();
        if let Some(list) = self.list.0.get() {
            while let Some(id) = { team.state.endpoint().oldest_pending(list) } {
                team.await_transfer("end of scope", id)?;
            }
        }
        if let Some((ticket, operation)) = self.last_collective.get() {
            team.collectives().await_ticket(operation, ticket)?;
            self.last_collective.set(None);
        }
        let Some(list) = self.list.0.take() else { return Ok(()) };
        let unclaimed = team.state.endpoint().close_list(team.group(), list);
        team.caller().count_bytes(Operation::Recv, unclaimed.received_bytes);
        unclaimed.first_error.map_or(Ok(()), |error| Err(*error))
    }

    /// Cancels what is left, on every way out.
    #[inline]
    fn cancel(&self) {
        let (state, group) = (&self.team.state, self.team.group());
        if let Some((ticket, operation)) = self.last_collective.get() {
            // The borrow keeps the helper out, which afterwards finds the team failed.
            let engine = state.engine();
            if !engine.as_ref().is_some_and(|engine| engine.is_finished(ticket)) {
                group.abandon(operation);
            }
        }
        if let Some(list) = self.list.0.get() {
            state.endpoint().close_list(group, list);
        }
        if self.has_requests.get() {
            state.count_scope(-1);
        }
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").field("team", self.team).finish_non_exhaustive()
    }
}
