//! A fair lock across ranks: tickets, served in the order in which they were drawn.

use std::cell::RefCell;
use std::time::{Duration, Instant};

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

/// A rank on another node than rank 0 has to ask it. For each ticket before its own it pauses a part of the time that
/// tickets have been taking, within these limits. So rank 0 is asked about as often for each turn, however many wait.
const PART_OF_TURN: u32 = 8;
const PAUSE_FOR_EACH: [Duration; 2] = [Duration::from_micros(10), Duration::from_millis(10)];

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
        let distance = || Ok(ticket.wrapping_sub(self.update(access, SERVING, Action::Load, 0)?));
        await_ticket(waiter, distance).map(|()| ticket)
    }
}

/// Waits until `distance`, which asks rank 0 how many tickets come before the caller's, gives 0.
pub(crate) fn await_ticket(waiter: Waiter<'_>, distance: impl Fn() -> Result<u64>) -> Result<()> {
    let began = waiter.group.is_remote(0).then(Instant::now);
    let (mut first, mut seen, mut due) = (None, None, Duration::ZERO);
    let look = || {
        let waited = began.map(|began| began.elapsed());
        if waited.is_some_and(|waited| waited < due) {
            return Step::Idle;
        }
        let ahead = match distance() {
            Ok(ahead @ 1..) => ahead,
            outcome => return Step::Done(outcome.map(drop)),
        };
        if let Some(waited) = waited {
            let turns = first.get_or_insert(ahead).saturating_sub(ahead).min(1 << 20) as u32 + 1;
            let each = (waited / turns / PART_OF_TURN).clamp(PAUSE_FOR_EACH[0], PAUSE_FOR_EACH[1]);
            // One long turn says little about the next, so no pause is out of proportion to the wait so far.
            due = waited
                + (each * ahead.min(1 << 20) as u32)
                    .min(PAUSE_FOR_EACH[0] * ahead.min(1 << 20) as u32 + waited / 2);
        }
        if seen.replace(ahead).is_some_and(|before| before != ahead) { Step::Moved } else { Step::Idle }
    };
    waiter.until(look, || Awaited::AnyWriter)?
}
