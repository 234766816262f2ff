//! Deciding that a wait can never end, and whom to blame.

use std::time::Duration;

use super::{Awaited, Driver, Waiter};
use crate::Error;
use crate::base::exit_state::{Departure, ExitState};

/// How long nothing may happen before a rank that is gone is blamed for it, where that is not certain.
pub(super) const STANDSTILL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Verdict {
    Lost(Departure),
    /// Only the waiting thread itself could end the wait.
    Alone,
    /// Another rank was refused a collective that this one has called, from this number on.
    Refused(u64),
    /// A rank has found that about the collective that this one is in.
    Mismatched(Departure),
}

impl Verdict {
    pub(super) fn may_be_a_timeout(self) -> bool {
        matches!(self, Self::Lost(Departure { exit_state: ExitState::Failed, .. }))
    }
}

impl<'a> Waiter<'a> {
    /// Why the wait can never end, unless by what has been sent already.
    pub(super) fn hopeless(self, awaited: &Awaited) -> Option<Verdict> {
        let group = self.group;

        let lost = match awaited {
            Awaited::Ranks(ranks) if *ranks == [group.rank] => return Some(Verdict::Alone),
            Awaited::AnySender if group.size() == 1 => return Some(Verdict::Alone),
            &Awaited::Collective(_, number) if group.one_sided_refusal(number).is_some() => {
                return Some(Verdict::Refused(number));
            }
            Awaited::Ranks(ranks) | Awaited::Collective(ranks, _) => {
                let mut others = ranks.iter().filter(|&&rank| rank != group.rank);
                others.find_map(|&rank| group.departure_of(rank)).or_else(|| self.blocker())
            }
            // Ranks that have finished and left are no reason to fail while others can still act.
            Awaited::AnySender | Awaited::AnyWriter => group.first_failure().or_else(|| {
                let all_left = || {
                    self.group.departures().count() == group.size() - 1
                        && (matches!(awaited, Awaited::AnySender) || group.job.has_one_thread())
                };
                let standstill = || group.job.is_at_standstill(STANDSTILL);
                self.group
                    .departures()
                    .min_by_key(|departure| departure.exit_state == ExitState::Unreached)
                    .filter(|_| all_left() || standstill())
            }),
        };
        lost.map(|departure| match (departure.exit_state, awaited) {
            (ExitState::Disagreed, Awaited::Collective(..)) => Verdict::Mismatched(departure),
            _ => Verdict::Lost(departure),
        })
    }

    /// Handles all that was in the inbox when a verdict was reached, since that may end the wait after
    /// all. Returns false if some of it is behind a cell that a live rank has yet to fill.
    pub(super) fn catch_up(self) -> bool {
        self.own_driver().is_none_or(Driver::catch_up) || self.blocker().is_some()
    }

    pub(crate) fn give_up(self, verdict: Verdict) -> Error {
        match verdict {
            Verdict::Lost(departure) => {
                // A rank that cannot be reached may have ended because of another, before it could say so.
                let is_cause = |other: &Departure| {
                    departure.exit_state == ExitState::Unreached && other.exit_state.is_failure()
                };
                let call = format!("{}{}", self.operation, self.caller.site());
                self.group.lose(&call, self.group.departures().find(is_cause).unwrap_or(departure))
            }
            Verdict::Refused(number) => match self.group.one_sided_refusal(number) {
                Some(refusal) => self.group.fail_on_refusal(refusal, self.caller.site()),
                None => self.group.fail(Error::mismatch(
                    "the ranks disagree about a collective: one called it with a bad argument",
                )),
            },
            Verdict::Mismatched(departure) => self.group.share_mismatch(departure),
            Verdict::Alone => Error::invalid(
                self.operation,
                format!("rank {} waits for a message from itself, and has sent none", self.group.rank),
            ),
        }
    }

    /// A rank that seems to have died while it wrote to the inbox, which blocks all that was sent after.
    fn blocker(self) -> Option<Departure> {
        let blocked = self.own_driver()?.inbox_blocked_for() >= STANDSTILL;
        blocked.then(|| self.group.departures().find(|departure| departure.exit_state == ExitState::Died))?
    }

    fn own_driver(self) -> Option<&'a dyn Driver> {
        self.driver.filter(|driver| std::ptr::eq(driver.group(), self.group))
    }
}
