//! Lets a rank that shares its core sleep while other ranks of its node are busy with the link.
//!
//! Yielding is cheaper, so this is only for jobs in which ranks [yield in vain](crate::group::Job::yields_in_vain).

use std::time::{Duration, Instant};

use crate::group::Group;

/// A rank answers nobody during a nap. So it takes none if other nodes have lately asked for its memory.
/// A limit that ends before the kernel's next tick would double the cost of the sleep.
pub(super) const LONGEST: Duration = Duration::from_millis(5);
/// A leader has had more than its share of the core, so one of its first yields mostly does hand that over.
const LEADERS_YIELDS: u64 = 6;
const IN_DEMAND_FOR: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Naps {
    /// The leader decides this for its node.
    pub(super) are_useful: bool,
    /// Whether the rank has done all that the leader needs from it before the release, and has not slept since.
    pub(super) is_due: bool,
    yields: u64,
    /// How many requests it had served at the last look, and when that number last changed.
    served: u64,
    served_at: Option<Instant>,
}

impl Naps {
    pub(super) fn new(group: &Group) -> Self {
        let leads = group.local_rank == 0 && group.local_size() > 1;
        let are_useful = leads && group.job.yields_in_vain;
        Self { are_useful, ..Self::default() }
    }

    /// Comes after each release.
    pub(super) fn reset(&mut self, are_useful: bool) {
        *self = Self { are_useful, is_due: false, yields: 0, ..*self };
    }

    /// Counts a look of the leader's for its node's ranks.
    pub(super) fn has_yielded_enough(&mut self) -> bool {
        self.yields += 1;
        self.yields > LEADERS_YIELDS
    }

    /// Whether the rank may sleep now.
    pub(super) fn are_allowed(&mut self, group: &Group) -> bool {
        let Some(span) = group.span.as_ref().filter(|_| self.are_useful) else { return false };
        let served = span.network.lock().served();
        if served != self.served {
            (self.served, self.served_at) = (served, Some(Instant::now()));
        }
        self.served_at.is_none_or(|then| then.elapsed() > IN_DEMAND_FOR)
    }
}
