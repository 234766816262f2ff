//! Testing requests of any kind, and waiting for some of several.

use std::panic::Location;
use std::time::{Duration, Instant};

use super::Key;
use super::owned::Owned;
use crate::Result;
use crate::api::team::Team;
use crate::base::background::is_only_thread;
use crate::base::site::Line;
use crate::collective::Tally;
use crate::p2p::Endpoint;
use crate::progress::{Awaited, Driver, Step, WAIT_ANY, Waiter};

/// How often a wait looks for lost ranks where the wait routine cannot do that for it.
pub(super) const GLANCE_EVERY: Duration = Duration::from_millis(10);

/// A [`Pending`](crate::Pending), a [`Request`](crate::Request), or a reference to one. The trait is sealed.
///
/// Requests with different outputs go into one slice as `&dyn Waitable`.
pub trait Waitable: Sealed {}

pub trait Sealed {
    /// `None` if it is known to be complete.
    #[doc(hidden)]
    fn handle(&self) -> Option<Handle<'_>>;
}

impl<W: Waitable + ?Sized> Waitable for &W {}

impl<W: Waitable + ?Sized> Sealed for &W {
    fn handle(&self) -> Option<Handle<'_>> {
        (**self).handle()
    }
}

/// A request without its buffers.
#[derive(Clone, Copy)]
#[expect(missing_debug_implementations, reason = "other crates cannot name it")]
pub struct Handle<'a> {
    pub(super) holder: Holder<'a>,
    pub(super) key: Key,
    pub(super) operation: &'static str,
    /// Where the call was started, which says more about a wait for it than where that is.
    pub(super) line: Option<Line>,
}

/// A thread's way to a team's requests.
#[derive(Clone, Copy)]
pub(super) enum Holder<'a> {
    Team(&'a Team),
    /// One of its owned requests exists.
    Guest(&'a Owned),
}

impl<'a> Holder<'a> {
    fn driver(self) -> &'a dyn Driver {
        match self {
            Self::Team(team) => &*team.state,
            Self::Guest(owned) => &owned.guest,
        }
    }

    fn is(self, other: Self) -> bool {
        std::ptr::addr_eq(self.driver(), other.driver())
    }

    #[inline]
    fn tally(self) -> &'a Tally {
        match self {
            Self::Team(team) => team.state.tally(),
            Self::Guest(owned) => owned.guest.tally(),
        }
    }

    /// In a forked child a guest cannot look, and gets the default.
    #[inline]
    fn look<R: Default>(self, look: impl FnOnce(&Endpoint) -> R) -> R {
        match self {
            Self::Team(team) => look(&team.state.endpoint()),
            Self::Guest(owned) => owned.guest.endpoint().map(|endpoint| look(&endpoint)).unwrap_or_default(),
        }
    }

    pub(super) fn with_waiter<R>(
        self,
        (operation, line): (&'static str, Option<Line>),
        body: impl FnOnce(Waiter<'_>) -> Result<R>,
    ) -> Result<R> {
        let run = |waiter: Waiter<'_>| {
            waiter.caller.line.set(line);
            body(waiter)
        };
        match self {
            Self::Team(team) => run(team.waiter(operation)),
            Self::Guest(owned) => owned
                .with_caller(|caller| run(Waiter { driver: Some(&owned.guest), ..caller.waiter(operation) })),
        }
    }

    /// A number that changes whenever any of the team's requests advances.
    pub(super) fn steps(self) -> u64 {
        self.look(|endpoint| endpoint.steps) + self.tally().steps()
    }

    /// A number that changes whenever one of these does.
    pub(super) fn advance(self, keys: impl Iterator<Item = Key>) -> u64 {
        let advance = |endpoint: &Endpoint, key| match key {
            Key::Nothing => 0,
            Key::Transfer(id) => endpoint.bytes_moved(id) as u64,
            Key::Collective(_) => self.tally().steps(),
        };
        self.look(|endpoint| keys.fold(0, |sum: u64, key| sum.wrapping_add(advance(endpoint, key))))
    }

    /// Whom a wait for any of these needs. A lost rank fails the wait if one of them needs it, since that one would fail
    /// later. A wait that `has_other_ends` is no deadlock even if only this rank could end it.
    pub(super) fn awaited(self, keys: impl Iterator<Item = Key>, has_other_ends: bool) -> Awaited {
        let (group, mut ranks, mut is_open, mut has_collective) =
            (self.driver().group(), Vec::new(), false, false);
        let mut collective = self.look(|endpoint| {
            for key in keys {
                match key {
                    Key::Transfer(id) if !endpoint.is_done(id) => match endpoint.awaited(id).ranks() {
                        Some(needed) => ranks.extend_from_slice(needed),
                        None => is_open = true,
                    },
                    Key::Collective(ticket) => has_collective |= !self.tally().is_finished(ticket),
                    _ => {}
                }
            }
            if let (Self::Guest(owned), true) = (self, has_collective) {
                owned.guest.awaited(endpoint)
            } else {
                None
            }
        });
        if let (Self::Team(team), true) = (self, has_collective) {
            collective = Some(team.collectives().awaited());
        }
        ranks.extend_from_slice(collective.as_ref().and_then(Awaited::ranks).unwrap_or_default());
        ranks.sort_unstable();
        ranks.dedup();
        let is_alone = if is_open { group.size() == 1 } else { ranks == [group.rank] };
        // A guest cannot tell where the team is, so any other thread may be about to send.
        if is_alone && (has_other_ends || matches!(self, Self::Guest(_)) && !is_only_thread()) {
            return Awaited::Ranks(Vec::new());
        }
        let is_gone = |&rank: &usize| rank != group.rank && group.departure_of(rank).is_some();
        match collective {
            _ if is_open && !ranks.iter().any(is_gone) => Awaited::AnySender,
            Some(Awaited::Collective(_, number)) => Awaited::Collective(ranks, number),
            _ => Awaited::Ranks(ranks),
        }
    }
}

impl Handle<'_> {
    #[inline]
    pub(super) fn is_done(self) -> bool {
        match self.key {
            Key::Nothing => true,
            Key::Transfer(id) => self.holder.look(|endpoint| endpoint.is_done(id)),
            Key::Collective(ticket) => self.holder.tally().is_finished(ticket),
        }
    }

    pub(super) fn test(self) -> Result<bool> {
        Ok(self.is_done() || glance(self.holder, &[self], (self.operation, self.line))?)
    }
}

fn keys_of<'a>(holder: Holder<'a>, handles: &[Handle<'a>]) -> impl Iterator<Item = Key> {
    handles.iter().filter(move |handle| handle.holder.is(holder)).map(|handle| handle.key)
}

/// Drives one team once, fails if a rank that its requests need is lost, and says whether any request is done.
fn glance(holder: Holder<'_>, handles: &[Handle<'_>], call: (&'static str, Option<Line>)) -> Result<bool> {
    let look = || handles.iter().any(|handle| handle.is_done()).then_some(());
    holder.with_waiter(call, |waiter| {
        Ok(waiter.glance(look, || holder.awaited(keys_of(holder, handles), true))?.is_some())
    })
}

/// Waits until one of some requests is done, or the deadline has passed.
pub(super) fn wait_for(
    handles: &[Handle<'_>],
    call: (&'static str, Option<Line>),
    deadline: Option<Instant>,
) -> Result<()> {
    // The wait routine drives and watches the first team, and this function the others.
    let (first, mut others) = (handles[0].holder, Vec::new());
    for Handle { holder, .. } in handles {
        if !holder.is(first) && !others.iter().any(|&other| holder.is(other)) {
            others.push(*holder);
        }
    }
    let all = || std::iter::once(first).chain(others.iter().copied());
    let glance_at_all = || all().try_for_each(|holder| glance(holder, handles, call).map(drop));
    let (has_other_ends, mut glanced_at) = (deadline.is_some() || !others.is_empty(), None);
    let (mut steps, mut seen) = (None, 0);
    let look = || {
        others.iter().for_each(|other| _ = other.driver().progress());
        let (now, mut step) = (all().map(Holder::steps).sum::<u64>(), Step::Idle);
        if steps.replace(now) != Some(now) {
            if handles.iter().any(|handle| handle.is_done()) {
                return Step::Done(Ok(()));
            }
            let advance =
                all().fold(0, |sum: u64, holder| sum.wrapping_add(holder.advance(keys_of(holder, handles))));
            if std::mem::replace(&mut seen, advance) != advance {
                step = Step::Moved;
            }
        }
        let Some(time) = has_other_ends.then(Instant::now) else { return step };
        // A loop of short waits must find a lost rank as one long wait would.
        if deadline.is_some_and(|deadline| time >= deadline) {
            return Step::Done(glance_at_all());
        } else if !others.is_empty() && time >= *glanced_at.get_or_insert(time) + GLANCE_EVERY {
            glanced_at = Some(time);
            return glance_at_all().map_or_else(|error| Step::Done(Err(error)), |()| step);
        }
        step
    };
    first.with_waiter(call, |waiter| {
        waiter.caller.has_other_ends.set(has_other_ends);
        scopeguard::defer!(waiter.caller.has_other_ends.set(false));
        waiter.drive_until(look, || first.awaited(keys_of(first, handles), has_other_ends))?
    })
}

/// Waits until one of `requests` is complete, and returns the index of the first that is. Its `wait` then returns at once.
///
/// Returns `None` if `timeout` passes first, or if there are no requests. That fails nothing, and the requests go on.
/// They may be of different kinds and teams. If a rank that any of them needs is lost, the call fails.
///
/// ```
/// # use comm_core::internal::facade as unicomm;
/// use std::time::Duration;
/// use unicomm::{Waitable, wait_any};
///
/// unicomm::threads(2, |team| {
///     let (order, barrier) = (team.start_recv::<u8>(None, None)?, team.start_barrier()?);
///     assert_eq!(wait_any(&[&order as &dyn Waitable, &barrier], None)?, Some(1));
///     assert_eq!(wait_any(&[&order], Duration::from_millis(1))?, None);
///     assert_eq!(order.cancel()?.1, None);
///     team.finalize()
/// })?;
/// # Ok::<(), unicomm::Error>(())
/// ```
#[track_caller]
pub fn wait_any(requests: &[impl Waitable], timeout: impl Into<Option<Duration>>) -> Result<Option<usize>> {
    Ok(complete_after_wait(requests, timeout.into())?.next())
}

/// [`wait_any`] that returns the indices of all requests that are complete, in ascending order.
#[track_caller]
pub fn wait_some(requests: &[impl Waitable], timeout: impl Into<Option<Duration>>) -> Result<Vec<usize>> {
    Ok(complete_after_wait(requests, timeout.into())?.collect())
}

#[track_caller]
fn complete_after_wait(
    requests: &[impl Waitable],
    timeout: Option<Duration>,
) -> Result<impl Iterator<Item = usize>> {
    let complete =
        || (0..requests.len()).filter(|&index| requests[index].handle().is_none_or(Handle::is_done));
    if !requests.is_empty() && complete().next().is_none() {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let handles = Vec::from_iter(requests.iter().filter_map(Sealed::handle));
        let operation = if let [only] = handles[..] { only.operation } else { WAIT_ANY };
        wait_for(&handles, (operation, Some(Location::caller())), deadline)?;
    }
    Ok(complete())
}
