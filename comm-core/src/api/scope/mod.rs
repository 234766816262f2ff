//! Non-blocking calls, whose buffers a scope keeps borrowed until they are complete.

mod calls;
mod request;

use std::cell::{Cell, RefCell};
use std::fmt;
use std::marker::PhantomData;

pub use calls::{Received, received};
pub use request::Request;

use crate::Result;
use crate::api::team::Team;
use crate::collective::Ticket;

thread_local! {
    /// The teams of this thread's open scopes, which any wait on this thread must drive.
    static OPEN: RefCell<Vec<*const Team>> = const { RefCell::new(Vec::new()) };
    /// Whether there are any. It has no destructor, so reading it is one load.
    static ANY_OPEN: Cell<bool> = const { Cell::new(false) };
}

/// Drives the teams of this thread's open scopes, except one that the caller drives itself.
#[inline]
pub(crate) fn progress_open_scopes(except: Option<&Team>) -> bool {
    let except = except.map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: a team is listed only while a scope on this thread borrows it.
    let progress = |&team: &*const Team| team != except && unsafe { &*team }.progress();
    ANY_OPEN.get()
        && OPEN
            .try_with(|open| open.borrow().iter().fold(false, |moved, team| moved | progress(team)))
            .unwrap_or(false)
}

/// Starts non-blocking calls. Made by [`Team::scope`].
pub struct Scope<'scope, 'env: 'scope> {
    team: &'env Team,
    /// The transfers that were started and have not been finished through their request.
    transfers: Cell<usize>,
    /// Collectives finish in order, so the last one stands for all.
    last_collective: Cell<Option<(Ticket, &'static str)>>,
    /// Both lifetimes are invariant, as in `std::thread::Scope`, so that neither can shrink.
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

impl Team {
    /// Runs `body`, which can start non-blocking calls, and returns once all of those are complete.
    ///
    /// Their buffers stay borrowed until then, whatever happens to the [`Request`]s. If a call that
    /// nobody waited for fails, the scope returns its error. If `body` fails or panics, what is
    /// pending is cancelled; where that leaves a peer halfway, the team fails.
    ///
    /// Pending calls advance whenever this thread waits or tests in any unicomm call.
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
            transfers: Cell::new(0),
            last_collective: Cell::new(None),
            lifetimes: PhantomData,
        };
        let _open = Open::new(&scope);
        let result = body(&scope)?;
        let _call = self.context.call("end of scope", None);
        scope.complete().map(|()| result)
    }
}

impl Scope<'_, '_> {
    /// What marks this scope's transfers: its address, which no other open scope has.
    fn owner(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    fn next_transfer(&self, start: u32) -> Option<u32> {
        (self.transfers.get() > 0).then(|| self.team.endpoint.borrow().next_owned_by(self.owner(), start))?
    }

    /// Waits for all that is pending. A message that does not fit holds up none of the rest.
    fn complete(&self) -> Result<()> {
        let (mut outcome, mut start) = (Ok(()), 0);
        while let Some(id) = self.next_transfer(start) {
            self.team.await_transfer("end of scope", id)?;
            self.transfers.set(self.transfers.get() - 1);
            outcome = outcome.and(self.team.finish_transfer(id).map(drop));
            start = id + 1;
        }
        if let Some((ticket, operation)) = self.last_collective.get() {
            self.team.await_ticket(operation, ticket)?;
        }
        outcome
    }

    fn cancel(&self) {
        let (group, mut start) = (self.team.group(), 0);
        while let Some(id) = self.next_transfer(start) {
            self.team.endpoint.borrow_mut().cancel(group, id);
            start = id + 1;
        }
        if let Some((ticket, operation)) = self.last_collective.get()
            && !self.team.engine.try_borrow().is_ok_and(|engine| engine.is_finished(ticket))
        {
            group.abandon(operation);
        }
    }
}

/// Lists a scope's team as open, and on every way out cancels what is left of the scope.
struct Open<'a, 'scope, 'env>(&'a Scope<'scope, 'env>);

impl<'a, 'scope, 'env> Open<'a, 'scope, 'env> {
    fn new(scope: &'a Scope<'scope, 'env>) -> Self {
        // The list is gone only in a thread's destructors; the scope's own waits still drive it then.
        let _ = OPEN.try_with(|open| open.borrow_mut().push(scope.team));
        ANY_OPEN.set(true);
        Self(scope)
    }
}

impl Drop for Open<'_, '_, '_> {
    fn drop(&mut self) {
        self.0.cancel();
        let _ = OPEN.try_with(|open| {
            let mut open = open.borrow_mut();
            open.pop();
            ANY_OPEN.set(!open.is_empty());
        });
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").field("team", self.team).finish_non_exhaustive()
    }
}
