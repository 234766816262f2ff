//! Which members of a team are out, for a wait that any of them could end.
//!
//! Such a wait asks about no member. It compares the node's epoch, and looks further only when that has changed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::Group;
use super::vote::{Vote, Voter};
use crate::Error;
use crate::base::exit_state::{Departure, Exit, ExitState};
use crate::base::status::{FAILED, REVOKED};
use crate::base::system::lock;
use crate::seam::roster::Roster;

#[derive(Default)]
pub(super) struct Losses {
    /// An epoch, with the first failure then, and the first that had not been acknowledged.
    first: Option<(u64, [Option<Departure>; 2])>,
    acknowledged: BTreeSet<usize>,
    /// A loss that a call has reported without failing the team, until it is acknowledged.
    pub(super) reported: Option<Departure>,
    /// How many of the other members are known to be out, in the order in which they are asked after.
    passed: usize,
    /// What the last agreement has left of this rank's state, and who is not in the team that has taken this one's place.
    pub(super) voter: Option<(Voter, BTreeMap<usize, Vote>)>,
    pub(super) left_out: Option<Vec<usize>>,
    /// Why an agreement has refused this rank, as all later ones do.
    pub(super) refusal: Option<Error>,
}

impl Group {
    /// The other members that are known to be out, each with why.
    pub(crate) fn departures(&self) -> impl Iterator<Item = (usize, Departure)> {
        let on_node = self.topology.neighbours().iter().filter(|&&rank| rank != self.rank);
        let remote = self.span.iter().flat_map(|span| span.departures(&self.members, self.alarm(FAILED)));
        let remote = remote.map(|(rank, why)| (rank, self.as_seen_here(rank, why)));
        on_node.filter_map(|&rank| Some((rank, self.departure_of(rank)?))).chain(remote)
    }

    fn failures(&self) -> impl Iterator<Item = (usize, Departure)> {
        self.departures().filter(|&(rank, why)| why.is_failure_of(rank))
    }

    /// The first cause of some member's death, panic or failure. `among_senders` leaves out those that have been acknowledged.
    pub(crate) fn first_failure(&self, among_senders: bool) -> Option<Departure> {
        self.job.node.sweep();
        let (epoch, mut losses) = (self.job.node.epoch(), lock(&self.losses));
        if losses.first.is_none_or(|(then, _)| then != epoch) {
            let mut failures = self.failures().peekable();
            let first =
                [failures.peek().copied(), failures.find(|(rank, _)| !losses.acknowledged.contains(rank))];
            losses.first = Some((epoch, first.map(|first| Some(first?.1))));
        }
        losses.first?.1[usize::from(among_senders)]
    }

    /// Some member that is out and has not been acknowledged, as far as is known without a new connection.
    pub(crate) fn any_departure(&self) -> Option<Departure> {
        let losses = lock(&self.losses);
        let counts = |rank: usize| rank != self.rank && !losses.acknowledged.contains(&rank);
        let known = self.departures().filter(|&(rank, _)| counts(rank)).map(|(_, why)| why);
        let logged = || self.span.as_ref().and_then(|span| span.network.lock().any_exit(span.id, counts));
        known.min_by_key(|why| why.exit_state == ExitState::Unreached).or_else(logged)
    }

    /// Whether every other member is out. It asks after one at a time, beginning on this node.
    pub(crate) fn is_only_member(&self) -> bool {
        let (passed, on_node) = (&mut lock(&self.losses).passed, self.topology.neighbours());
        while *passed < on_node.len() + self.size() {
            let rank = on_node.get(*passed).copied();
            let rank = rank.unwrap_or_else(|| (self.rank + *passed - on_node.len()) % self.size());
            if rank != self.rank && self.departure_of(rank).is_none() {
                return false;
            }
            *passed += 1;
        }
        true
    }

    /// The members with which a failure began, in ascending order.
    pub(crate) fn lost(&self) -> Vec<usize> {
        if let Some(left_out) = &lock(&self.losses).left_out {
            return left_out.clone();
        }
        let causes = self.failures().map(|(_, why)| why).chain(self.departure_at(self.local_rank));
        let causes = causes.filter(|why| why.rank != self.rank && why.exit_state != ExitState::Revoked);
        let has_died =
            |&rank: &usize| self.job.node.exit_state_of(self.members[rank]) == Some(ExitState::Died);
        let is_missed = |&rank: &usize| {
            self.departure_at(self.local_rank_of(rank)).is_some_and(|why| why.is_failure_of(rank))
        };
        // A member that had failed before it died gives the earlier reason.
        let later = self.topology.neighbours().iter().copied().filter(has_died).filter(is_missed);
        let later = later
            .filter(|&rank| !self.segment.member(self.local_rank_of(rank)).record.is_retired.load(SeqCst));
        Vec::from_iter(BTreeSet::from_iter(causes.map(|why| why.rank).chain(later)))
    }

    /// Returns all members that have been acknowledged.
    pub(crate) fn acknowledge(&self) -> Vec<usize> {
        let mut losses = lock(&self.losses);
        losses.acknowledged.extend(self.failures().map(|(rank, _)| rank));
        losses.first = None;
        if losses.reported.take().is_some() {
            self.job.forget_last_error();
        }
        losses.acknowledged.iter().copied().collect()
    }

    fn alarm(&self, kind: usize) -> Option<Exit> {
        Exit::unpack(self.segment.header().alarms.0[kind].load(SeqCst), self.size())
    }

    /// Each rank that revokes tells other nodes itself, since the first may die before it has.
    pub(super) fn raise_alarm(&self, kind: usize, exit: Exit) {
        let word = &self.segment.header().alarms.0[kind];
        let is_first = word.compare_exchange(0, exit.pack(), SeqCst, SeqCst).is_ok();
        self.job.node.advance_epoch();
        if let Some(span) = self.span.as_ref().filter(|_| is_first || kind == REVOKED) {
            span.network.lock().raise_alarm(span.id, kind, exit);
        }
    }

    pub(crate) fn revoke(&self) {
        if self.segment.region.is_held_here() {
            self.raise_alarm(REVOKED, Exit::new(self.rank, ExitState::Revoked));
            self.fail_if_revoked();
            self.segment.wake_all();
        }
    }

    /// [`check`](Self::check) for a call that has to wait, which also notices that the team has been revoked.
    #[inline]
    pub(crate) fn check_in_wait(&self) -> crate::Result<()> {
        if self.segment.header().alarms.0[REVOKED].load(Relaxed) != 0 {
            self.fail_if_revoked();
        }
        self.check()
    }

    #[cold]
    fn fail_if_revoked(&self) -> Option<Error> {
        Some(self.share_failure(self.alarm(REVOKED).filter(|_| self.check().is_ok())?.cause))
    }
}
