//! A fair lock across ranks: tickets, served in the order in which they were drawn.

use std::cell::RefCell;
use std::time::Instant;

use super::Access;
use super::segment::{Place, Reach, Segment};
use crate::base::statistics::Operation;
use crate::base::update::Action;
use crate::progress::{Awaited, Step, Waiter};
use crate::{Error, Result};

/// A lock that one thread of one rank holds at a time, and that is granted in the order of asking.
/// Made by [`Team::alloc_lock`](crate::Team::alloc_lock) and taken with [`Team::with_lock`](crate::Team::with_lock).
///
/// ```
/// # use comm_core::internal::facade as unicomm;
/// unicomm::threads(3, |team| {
///     let (lock, total, mut value) = (team.alloc_lock()?, team.alloc::<u32>(1)?, [0]);
///     team.with_lock(&lock, || {
///         team.get(total.at(0, 0), &mut value)?;
///         team.put(total.at(0, 0), &[value[0] + 1])
///     })?;
///     team.barrier()?;
///     team.get(total.at(0, 0), &mut value)?;
///     assert_eq!(value, [3]);
///     team.finalize()
/// })?;
/// # Ok::<(), unicomm::Error>(())
/// ```
#[derive(Debug)]
pub struct Lock(pub(crate) Segment);

/// The words of rank 0's part: how many tickets have been drawn, and the one being served.
const DRAWN: usize = 0;
const SERVING: usize = 1;

thread_local! {
    /// The locks that this thread holds, innermost last.
    static HELD: RefCell<Vec<*const Lock>> = const { RefCell::new(Vec::new()) };
}

const NAME: &str = "with_lock";

impl Lock {
    /// Works also when the context's team has failed, so that its holder can still pass the lock on.
    #[inline]
    fn update(&self, access: &Access, index: usize, action: Action, value: u64) -> Result<u64> {
        let place = Place { segment: &self.0, rank: 0, index };
        let reach = place.remote::<u64>().map_or_else(|| Reach::OnNode(place.address(0)), Reach::Remote);
        access.update_anywhere(NAME, (place, reach), action, [value, 0], action != Action::Store)
    }

    pub(crate) fn hold<R>(
        &self,
        access: &Access,
        waiter: Waiter<'_>,
        body: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let group = &*self.0.group;
        group.check()?;
        if HELD.try_with(|held| held.borrow().contains(&std::ptr::from_ref(self))).unwrap_or(false) {
            let detail = "this thread holds the lock already, and would wait for itself";
            return Err(Error::invalid(NAME, detail));
        }
        access.enter(Operation::WithLock, 0)?;
        // A ticket that is never used, or never passed on, would hold up all later ones.
        let abandon = |_: &Error| drop(group.abandon(NAME));
        let ticket = self.await_turn(access, Waiter { group, ..waiter }).inspect_err(abandon)?;
        let _ = HELD.try_with(|held| held.borrow_mut().push(self));
        let mut released = Ok(());
        // The lock is released also when its holder panics.
        let holding = scopeguard::guard((), |()| {
            let _ = HELD.try_with(|held| held.borrow_mut().pop());
            // Pairs with the load in `await_turn`: the next holder sees all of this one's puts.
            let pass_on = |()| self.update(access, SERVING, Action::Store, ticket.wrapping_add(1));
            released = access.flush(NAME).and_then(pass_on).map(drop).inspect_err(abandon);
            group.segment.wake_all();
        });
        let result = access.interlude(body);
        drop(holding);
        result.and_then(|result| released.map(|()| result))
    }

    fn await_turn(&self, access: &Access, waiter: Waiter<'_>) -> Result<u64> {
        let ticket = self.update(access, DRAWN, Action::Add, 1)?;
        let word = Place { segment: &self.0, rank: 0, index: SERVING };
        let load = || self.update(access, SERVING, Action::Load, 0);
        await_ticket(waiter, (word, 0), ticket as u32, load).map(|()| ticket)
    }
}

/// Waits until the 32 bits of `word` from bit `shift` on are `ticket`. `load` reads the word.
///
/// A word on another node is read when its rank says that the turn has come, or is gone. So that a queue which moves is not
/// taken for a long wait, it is also read a few times before each report or timeout.
pub(crate) fn await_ticket(
    waiter: Waiter<'_>,
    (word, shift): (Place<'_>, u32),
    ticket: u32,
    load: impl Fn() -> Result<u64>,
) -> Result<()> {
    let (group, remote) = (&word.segment.group, word.remote::<u64>());
    let limit = [group.job.settings.timeout, group.job.settings.warn_after].into_iter().flatten().min();
    let (mut seen, mut read) = (None, None::<(u64, Instant)>);
    let look = || {
        let calls = remote.and(group.span.as_ref()).map(|span| span.network.lock().turns_called());
        if let Some((before, then)) = read
            && Some(before) == calls
            && limit.is_none_or(|limit| then.elapsed() < limit / 4)
            && group.departure_of(word.rank).is_none()
        {
            return Step::Idle;
        }
        let serving = match load().map(|word| (word >> shift) as u32) {
            Ok(serving) if serving != ticket => serving,
            outcome => return Step::Done(outcome.map(drop)),
        };
        remote.filter(|_| read.is_none()).inspect(|remote| remote.await_turn(shift, ticket));
        read = calls.map(|calls| (calls, Instant::now()));
        if seen.replace(serving).is_some_and(|before| before != serving) { Step::Moved } else { Step::Idle }
    };
    waiter.until(look, || Awaited::AnyWriter)?
}
