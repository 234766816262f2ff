//! What a wait does with its core between two looks: spin, then yield, then sleep.

use std::cell::Cell;
use std::time::Duration;

use super::{Awaited, Caller, Waiter};
use crate::base::sync::{now, yield_now};
use crate::group::Group;

/// Looks at the awaited flag alone, in line, before the full routine starts.
const QUICK_SPINS: u32 = 128;
/// Turns of the full routine before it reads the clock and offers the core.
const SPINS: u32 = 1024;
/// The same where each turn polls the link, and so takes far longer, or where spinning uses up a quota.
const FEW_SPINS: u32 = 128;
/// How long a rank yields before it sleeps, if it shares its core and if it does not. A core that has
/// gone idle comes back slow and with cold caches, so one's own is kept through a peer's long copy.
const YIELD_FOR: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(25)];
/// A wake-up can be missed, so a sleep lasts only a part of the time already waited, up to a limit. If
/// ranks share cores both are larger, or hundreds that wake for nothing would leave no time for the rest.
const SLEEP: [(u32, Duration); 2] = [(4, Duration::from_millis(50)), (16, Duration::from_millis(4))];
/// A yield that takes this long has given a time slice to another program. For so many times as long, waits then sleep
/// instead, because a thread that is woken gets the core back at once.
const LOST_SLICE: Duration = Duration::from_micros(700);
const SLEEPS_PER_LOST_SLICE: u64 = 32;
const SHORTEST_SLEEP: Duration = Duration::from_micros(250);

/// A *nap* is a sleep that only a rank of the same node ends, so the rank answers no other node meanwhile.
/// A limit that ends before the kernel's next tick would double its cost.
pub(crate) const LONGEST_NAP: Duration = Duration::from_millis(5);
/// A rank that has had more than its share of the core hands it over with one of its first yields, which is cheaper.
const YIELDS_BEFORE_NAP: u32 = 2;
/// A rank takes no nap for this long after other nodes have asked for its memory.
const IN_DEMAND_FOR: Duration = Duration::from_millis(100);

thread_local! {
    /// The time before which this thread does not yield.
    static YIELDS_FROM: Cell<u64> = const { Cell::new(0) };
    /// How many requests the rank had served at the last look, and the time before which it takes no nap.
    static SERVED: Cell<(u64, u64)> = const { Cell::new((0, 0)) };
}

/// Whether other nodes can do without this rank for the length of a nap.
pub(crate) fn may_nap(group: &Group) -> bool {
    let Some(network) = &group.job.network else { return true };
    let (served, time) = (network.lock().served(), now());
    if served != SERVED.get().0 {
        SERVED.set((served, time + IN_DEMAND_FOR.as_nanos() as u64));
    }
    time >= SERVED.get().1
}

impl Caller {
    /// The first stage of a wait, for callers that have a shorter path if it succeeds.
    #[inline(always)]
    pub(crate) fn spin<R>(&self, mut look: impl FnMut() -> Option<R>) -> Option<R> {
        let mut spins = if self.spins_in_line { QUICK_SPINS } else { 0 };
        loop {
            let found = look();
            if found.is_some() || spins == 0 {
                return found;
            }
            spins -= 1;
            std::hint::spin_loop();
        }
    }
}

/// The stage that one wait has reached.
pub(super) struct Backoff<'a> {
    waiter: Waiter<'a>,
    spins_left: u32,
    yields: u32,
}

impl<'a> Backoff<'a> {
    pub(super) fn new(waiter: Waiter<'a>) -> Self {
        let spins_left = match waiter.group.span {
            _ if !waiter.group.job.spins => 0,
            _ if waiter.group.job.is_throttled => FEW_SPINS,
            Some(_) => FEW_SPINS,
            None => SPINS,
        };
        Self { waiter, spins_left, yields: 0 }
    }

    /// Spends one of the wait's spins, if it has any left. `moved` says whether the last turn advanced anything.
    pub(super) fn spin(&mut self, moved: bool) -> bool {
        let has_spun = self.spins_left > 0;
        self.spins_left -= u32::from(has_spun);
        if has_spun && !moved {
            std::hint::spin_loop();
        }
        has_spun
    }

    /// Yields or sleeps, when nothing has advanced for `idle`. A sleep begins with a last `turn`, and is left out if
    /// that finds anything, which is returned.
    pub(super) fn give_way<T>(
        &mut self,
        idle: Duration,
        moved: bool,
        awaited: &dyn Fn() -> Awaited,
        mut turn: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        let (group, mut found) = (self.waiter.group, None);
        let (job, began) = (&group.job, if group.job.spins { now() } else { 0 });
        let may_yield = !job.is_throttled && began >= YIELDS_FROM.get() * u64::from(job.spins);
        if idle >= YIELD_FOR[usize::from(job.spins)] || !may_yield && !moved {
            let (network, (part, longest)) = (job.network.as_deref(), SLEEP[usize::from(job.spins)]);
            let mut sleep = || {
                group.segment.sleep(group.local_rank, (idle / part).clamp(SHORTEST_SLEEP, longest), || {
                    found = turn();
                    network.filter(|_| found.is_none()).inspect(|network| network.hand_over());
                    found.is_some()
                });
            };
            match network {
                Some(network) => network.waking(&group.own().control, sleep),
                None => sleep(),
            }
        } else if !moved && job.yields_in_vain && self.is_time_for_nap(awaited) {
            group.segment.sleep(group.local_rank, LONGEST_NAP, || {
                found = turn();
                found.is_some()
            });
            // What has woken it is most likely what it waits for.
            found = found.or_else(turn);
        } else if !moved {
            yield_now();
            if job.spins
                && let lost = now() - began
                && lost >= LOST_SLICE.as_nanos() as u64
            {
                YIELDS_FROM.set(began + (SLEEPS_PER_LOST_SLICE * lost).min(1_000_000_000));
            }
        }
        found
    }

    /// Whether yields have not helped, and all that the wait needs is for other ranks to get this core. Those do not run
    /// while this one does, so their wake-up cannot be missed.
    fn is_time_for_nap(&mut self, awaited: &dyn Fn() -> Awaited) -> bool {
        let (Waiter { group, driver, .. }, here) = (self.waiter, self.waiter.group.segment.note_core());
        let is_here = |&rank: &usize| {
            !group.is_remote(rank) && group.segment.core_of(group.local_rank_of(rank)) == here
        };
        self.yields += 1;
        self.yields.is_multiple_of(YIELDS_BEFORE_NAP + 1)
            && driver.is_some_and(|driver| driver.is_busy_on_node_only())
            && awaited().ranks().is_some_and(|ranks| !ranks.is_empty() && ranks.iter().all(is_here))
            && may_nap(group)
    }

    /// Follows a look that found nothing, by a caller that does not wait but may well be calling in a loop.
    pub(super) fn after_glance(group: &Group) {
        if !group.job.spins {
            yield_now();
        }
    }
}
