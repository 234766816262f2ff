//! What a team has besides, if its ranks are on several nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use super::{Group, Topology};
use crate::base::exit_state::{Departure, Exit};
use crate::base::label::TeamId;

use crate::net::{Network, SharedWords};
use crate::seam::link::Loss;
use crate::shm::team_segment::TeamSegment;

/// In place of a local rank: the rank is on another node.
pub(crate) const REMOTE: usize = u32::MAX as usize;

pub(crate) struct Span {
    pub(crate) id: TeamId,
    pub(crate) network: Arc<Network>,
    /// Each rank's place among those of the team on this node, or [`REMOTE`].
    pub(super) local_ranks: Box<[u32]>,
    /// Whether the team's channel may hold completions.
    pub(crate) has_completions: Arc<AtomicBool>,
    /// The numbers of the collectives that this rank was refused, unless they are known to be finished.
    pub(super) refused: Mutex<BTreeSet<u64>>,
}

impl Span {
    /// # Safety
    /// `segment` stays mapped until the team's channel is removed.
    pub(super) unsafe fn new(
        (network, id): (&Arc<Network>, TeamId),
        members: &Arc<[usize]>,
        topology: &Topology,
        segment: &TeamSegment,
    ) -> Self {
        let (mut local_ranks, mut called) = (vec![REMOTE as u32; members.len()], BTreeMap::new());
        for (local_rank, &rank) in topology.neighbours().iter().enumerate() {
            local_ranks[rank] = local_rank as u32;
            called.insert(members[rank], (&segment.member(local_rank).record.called).into());
        }
        let shared = SharedWords { called, alarms: Some((&segment.header().alarms.0).into()) };
        Self {
            id,
            network: network.clone(),
            local_ranks: local_ranks.into(),
            // SAFETY: the caller's promise.
            has_completions: unsafe { network.lock().open_channel(id, members.clone(), shared) },

            refused: Mutex::default(),
        }
    }

    /// Why a member on another node is out of the team, if it is known to be. If not, it will be.
    pub(super) fn departure_of(&self, rank: usize) -> Option<Departure> {
        let mut locked = self.network.lock();
        locked.watch(self.id, rank);
        locked.departure_of(self.id, rank)
    }

    /// The departures that are known of the members on other nodes. It takes no new connection.
    ///
    /// News by way of other ranks can overtake a member's last data. So for one that is in contact, only its own word counts.
    pub(super) fn departures(&self, members: &[usize], alarm: Option<Exit>) -> Vec<(usize, Departure)> {
        let mut locked = self.network.lock();
        let mut suspects = locked.suspects(self.id);
        suspects.extend(alarm.map(|alarm| alarm.rank));
        suspects.retain(|&rank| self.local_ranks[rank] as usize == REMOTE);
        let departure = |rank: usize| {
            let is_in_contact = locked.is_in_contact(members[rank]);
            is_in_contact.then(|| locked.watch(self.id, rank));
            let logged =
                locked.exit_of(members[rank]).map(|exit| Departure { rank, exit_state: exit.exit_state });
            let heard = alarm.filter(|alarm| alarm.rank == rank).map(|alarm| alarm.cause).or(logged);
            Some((rank, locked.departure_of(self.id, rank).or(heard.filter(|_| !is_in_contact))?))
        };
        suspects.into_iter().filter_map(departure).collect()
    }
}

impl Group {
    /// What this rank's own link says about the loss of a rank of the job, to follow its name in a message.
    pub(super) fn describe_cut(&self, rank: usize) -> Option<String> {
        let network = self.job.network.as_ref()?;
        let link = network.link_name;
        match network.lock().loss_of(rank)? {
            Loss::Unreachable(tried) | Loss::Refused(tried) => {
                Some(format!("cannot be reached over the {link} link: {tried}"))
            }
            Loss::Broken(cause) => Some(format!("was cut off from the {link} link: {cause}")),
            Loss::Closed | Loss::Reset => None,
        }
    }
}
