//! What a team has besides, if its ranks are on several nodes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use super::{Departure, Group, Topology};
use crate::link::Loss;
use crate::network::{Network, TeamId};
use crate::node::now;

/// In place of a seat: the rank is on another node.
pub(crate) const FAR: usize = u32::MAX as usize;

/// A wait that any rank could end watches all, but opens connections for that no faster than this.
const NEW_WATCH_EVERY: Duration = Duration::from_millis(2);
const MOST_NEW_WATCHES: u64 = 8;

pub(crate) struct Span {
    pub(crate) id: TeamId,
    pub(crate) network: Arc<Network>,
    /// Each rank's place among those of the team on this node, or [`FAR`].
    pub(super) seats: Box<[u32]>,
    /// Whether the team's mailbox may hold letters.
    pub(crate) has_letters: Arc<AtomicBool>,
    /// The time up to which the right to new connections has been used.
    watched_until: AtomicU64,
}

impl Span {
    pub(super) fn new(
        network: &Arc<Network>,
        id: TeamId,
        members: &Arc<[usize]>,
        topology: &Topology,
    ) -> Self {
        let mut seats = vec![FAR as u32; members.len()];
        for (seat, &rank) in topology.neighbours().iter().enumerate() {
            seats[rank] = seat as u32;
        }
        let has_letters = Arc::<AtomicBool>::default();
        network.lock().open_mailbox(id, members.clone(), has_letters.clone());
        Self {
            id,
            network: network.clone(),
            seats: seats.into(),
            has_letters,
            watched_until: AtomicU64::new(0),
        }
    }

    /// Why a member on another node is out of the team, if it is known to be. If not, it will be.
    pub(super) fn departure_of(&self, rank: usize) -> Option<Departure> {
        let mut wire = self.network.lock();
        wire.watch(self.id, rank);
        wire.departure_of(self.id, rank)
    }

    /// The departures that are known of the members on other nodes. Asks to hear of some more.
    pub(super) fn departures(&self) -> Vec<Departure> {
        let (mut wire, time, each) = (self.network.lock(), now(), NEW_WATCH_EVERY.as_nanos() as u64);
        let mut until = self.watched_until.load(Relaxed).max(time.saturating_sub(MOST_NEW_WATCHES * each));
        let mut known = Vec::new();
        for rank in (0..self.seats.len()).filter(|&rank| self.seats[rank] as usize == FAR) {
            if until + each <= time && wire.watch(self.id, rank) {
                until += each;
            }
            known.extend(wire.departure_of(self.id, rank));
        }
        self.watched_until.store(until, Relaxed);
        known
    }
}

impl Group {
    /// What this rank's link says about the loss of a member, to follow its name in a message.
    pub(super) fn describe_cut(&self, rank: usize) -> String {
        let Some(network) = &self.job.network else { return "cannot be reached".into() };
        let link = network.link_name;
        match network.lock().loss_of(self.members[rank]) {
            Some(Loss::Unreachable(attempts)) => {
                format!("cannot be reached over the {link} link: {attempts}")
            }
            Some(Loss::Broken(cause)) => format!("was cut off from the {link} link: {cause}"),
            _ => format!("could not be reached by another rank over the {link} link; see that rank's error"),
        }
    }
}

impl std::fmt::Debug for Span {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Span").field("id", &self.id).finish_non_exhaustive()
    }
}
