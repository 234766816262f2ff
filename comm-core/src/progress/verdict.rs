//! Deciding that a wait can never end, and whom to blame.

use super::{Awaited, Driver, Waiter};
use crate::Error;
use crate::base::exit_state::{Departure, ExitState};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Verdict {
    Lost(Departure),
    /// A member has failed, which may have been the one to send. Others still could.
    LostSender(Departure),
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
            Awaited::Ranks(_) | Awaited::Collective(..) | Awaited::Writer(_) => {
                let mut others = awaited.ranks()?.iter().filter(|&&rank| rank != group.rank);
                others.find_map(|&rank| group.departure_of(rank))
            }
            Awaited::Voters(_) => None,
            Awaited::AnySender if let Some(departure) = group.first_failure(true) => {
                return Some(Verdict::LostSender(departure));
            }
            // Ranks that have finished and left are no reason to fail while others can still act.
            Awaited::AnySender | Awaited::AnyWriter => {
                group.first_failure(matches!(awaited, Awaited::AnySender)).or_else(|| {
                    let is_alone = group.is_only_member()
                        && (matches!(awaited, Awaited::AnySender) || group.job.has_one_thread());
                    is_alone.then(|| group.any_departure().or_else(|| Some(group.departures().next()?.1)))?
                })
            }
        };
        lost.map(|departure| match (departure.exit_state, awaited) {
            (ExitState::Disagreed, Awaited::Collective(..)) => Verdict::Mismatched(departure),
            _ => Verdict::Lost(departure),
        })
    }

    /// Handles all that was in the inbox when a verdict was reached, since that may end the wait after
    /// all. Returns false if some of it is behind a cell that a live rank has yet to fill.
    pub(super) fn catch_up(self) -> bool {
        self.own_driver().is_none_or(Driver::catch_up)
    }

    pub(crate) fn give_up(self, verdict: Verdict) -> Error {
        match verdict {
            Verdict::Lost(departure) => {
                // A rank that cannot be reached may have ended because of another, before it could say so.
                let is_cause = |other: &Departure| {
                    departure.exit_state == ExitState::Unreached && other.exit_state.is_failure()
                };
                self.group.lose(
                    &self.call(),
                    self.group.departures().map(|(_, why)| why).find(is_cause).unwrap_or(departure),
                )
            }
            Verdict::LostSender(departure) => self.group.lose_sender(&self.call(), departure),
            Verdict::Refused(number) => match self.group.one_sided_refusal(number) {
                Some(refusal) => self.group.fail_on_refusal(refusal, self.caller.site()),
                None => self.group.fail(Error::mismatch(
                    "the ranks disagree about a collective: one called it with a bad argument",
                )),
            },
            Verdict::Mismatched(departure) => self.group.share_failure(departure),
            Verdict::Alone => Error::invalid(
                self.operation,
                format!("rank {} waits for a message from itself, and has sent none", self.group.rank),
            ),
        }
    }

    /// Ends a wait that no rank can end any more. If any would have done, one that has left is to blame.
    pub(crate) fn end_deadlock(self, awaited: &Awaited, chain: impl std::fmt::Display) -> Error {
        match awaited.ranks().is_none().then(|| self.group.any_departure()).flatten() {
            Some(departure) => self.give_up(Verdict::Lost(departure)),
            None => self.group.fail_in_deadlock(&self.call(), chain),
        }
    }

    fn call(self) -> String {
        format!("{}{}", self.operation, self.caller.site())
    }

    fn own_driver(self) -> Option<&'a dyn Driver> {
        self.driver.filter(|driver| std::ptr::eq(driver.group(), self.group))
    }
}
