//! What a wait does with its core between two looks: spin, then yield, then sleep.

use std::time::Duration;

use super::Caller;
use crate::base::sync::yield_now;
use crate::group::Group;

/// Looks at the awaited flag alone, in line, before the full routine starts.
const QUICK_SPINS: u32 = 128;
/// Turns of the full routine before it reads the clock and offers the core.
const SPINS: u32 = 1024;
/// The same where each turn polls the link, and so takes far longer.
const SPINS_ON_LINK: u32 = 128;
/// How long a rank yields before it sleeps, if it shares its core and if it does not. A core that has
/// gone idle comes back slow and with cold caches, so one's own is kept through a peer's long copy.
const YIELD_FOR: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(25)];
/// A wake-up can be missed, so a sleep lasts only a part of the time already waited, up to a limit. If
/// ranks share cores both are larger, or hundreds that wake for nothing would leave no time for the rest.
const SLEEP: [(u32, Duration); 2] = [(4, Duration::from_millis(50)), (16, Duration::from_millis(4))];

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
    group: &'a Group,
    spins_left: u32,
}

impl<'a> Backoff<'a> {
    pub(super) fn new(group: &'a Group) -> Self {
        let spins_left = match group.span {
            _ if !group.job.spins => 0,
            Some(_) => SPINS_ON_LINK,
            None => SPINS,
        };
        Self { group, spins_left }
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
        mut turn: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        let (group, mut found) = (self.group, None);
        if idle >= YIELD_FOR[usize::from(group.job.spins)] {
            let (network, (part, longest)) =
                (group.job.network.as_deref(), SLEEP[usize::from(group.job.spins)]);
            let mut sleep = || {
                group.segment.sleep(group.local_rank, longest.min(idle / part), || {
                    found = turn();
                    network.filter(|_| found.is_none()).inspect(|network| network.hand_over());
                    found.is_some()
                });
            };
            match network {
                Some(network) => network.waking(&group.own().control, sleep),
                None => sleep(),
            }
        } else if !moved {
            yield_now();
        }
        found
    }

    /// Follows a look that found nothing, by a caller that does not wait but may well be calling in a loop.
    pub(super) fn after_glance(group: &Group) {
        if !group.job.spins {
            yield_now();
        }
    }
}
