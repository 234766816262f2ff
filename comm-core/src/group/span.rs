//! What a team has besides, if its ranks are on several nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::{Group, Topology};
use crate::base::exit_state::Departure;
use crate::base::label::TeamId;
use crate::base::sync::now;
use crate::base::system::lock;
use crate::net::{Frame, LockedLink, Network};
use crate::seam::link::Loss;
use crate::shm::team_segment::TeamSegment;

/// In place of a local rank: the rank is on another node.
pub(crate) const REMOTE: usize = u32::MAX as usize;

/// A wait that any rank could end watches all, but opens connections for that no faster than this.
const NEW_WATCH_EVERY: Duration = Duration::from_millis(2);
const MOST_NEW_WATCHES: u64 = 8;

/// How often other nodes are asked about a member that cannot be reached, and how many ranks each time.
const ASK_EVERY: Duration = Duration::from_millis(100);
const RANKS_ASKED: usize = 4;

pub(crate) struct Span {
    pub(crate) id: TeamId,
    pub(crate) network: Arc<Network>,
    /// Each rank's place among those of the team on this node, or [`REMOTE`].
    pub(super) local_ranks: Box<[u32]>,
    /// Whether the team's channel may hold completions.
    pub(crate) has_completions: Arc<AtomicBool>,
    /// The time up to which the right to new connections has been used, and the next member to watch.
    watching: Mutex<(u64, usize)>,
    /// When other ranks were last asked about one that cannot be reached, how often they have been, and
    /// how far from it the last one was.
    asking: Mutex<(u64, usize, usize)>,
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
        let (mut local_ranks, mut counters) = (vec![REMOTE as u32; members.len()], BTreeMap::new());
        for (local_rank, &rank) in topology.neighbours().iter().enumerate() {
            local_ranks[rank] = local_rank as u32;
            counters.insert(members[rank], (&segment.member(local_rank).record.called).into());
        }
        Self {
            id,
            network: network.clone(),
            local_ranks: local_ranks.into(),
            // SAFETY: the caller's promise.
            has_completions: unsafe { network.lock().open_channel(id, members.clone(), counters) },
            watching: Mutex::default(),
            asking: Mutex::default(),
            refused: Mutex::default(),
        }
    }

    /// Why a member on another node is out of the team, if it is known to be. If not, it will be.
    pub(super) fn departure_of(&self, rank: usize, members: &[usize]) -> Option<Departure> {
        let mut locked = self.network.lock();
        locked.watch(self.id, rank);
        self.ask_about(&mut locked, [members[rank]]);
        locked.departure_of(self.id, rank)
    }

    /// The departures that are known of the members on other nodes. Asks to hear of some more.
    pub(super) fn departures(&self, members: &[usize]) -> Vec<(usize, Departure)> {
        let (mut locked, time, each) = (self.network.lock(), now(), NEW_WATCH_EVERY.as_nanos() as u64);
        let is_remote = |&rank: &usize| self.local_ranks[rank] as usize == REMOTE;
        let (until, next) = &mut *lock(&self.watching);
        *until = time.saturating_sub(MOST_NEW_WATCHES * each).max(*until);
        while *next < members.len() && *until + each <= time {
            *until += each * u64::from(is_remote(next) && locked.watch(self.id, *next));
            *next += 1;
        }
        let suspects = Vec::from_iter(locked.suspects(self.id).into_iter().filter(is_remote));
        self.ask_about(&mut locked, suspects.iter().map(|&rank| members[rank]));
        suspects.into_iter().filter_map(|rank| Some((rank, locked.departure_of(self.id, rank)?))).collect()
    }

    /// A rank that cannot be reached may have died or left in good order. Its node knows which, and so do the
    /// nodes that it was in contact with and any that have asked those. All are asked in turn.
    fn ask_about(&self, locked: &mut LockedLink, among: impl IntoIterator<Item = usize>) {
        let unreached = Vec::from_iter(among.into_iter().filter(|&rank| locked.is_unexplained(rank)));
        let (asked_at, round, distance) = &mut *lock(&self.asking);
        if unreached.is_empty() || Duration::from_nanos(now().saturating_sub(*asked_at)) < ASK_EVERY {
            return;
        }
        let (node_of, sought) = (&self.network.node_of, unreached[*round % unreached.len()]);
        // Those of this node are asked through no link, but what they have seen is in the roster.
        let can_answer = |&rank: &usize| self.network.is_remote(rank) && locked.loss_of(rank).is_none();
        let mut beside = Vec::from_iter(self.network.ranks_beside(sought).filter(can_answer));
        let turn = *round * RANKS_ASKED % beside.len().max(1);
        beside.rotate_left(turn);
        let steps = (*distance + 1..=*distance + node_of.len()).inspect(|&step| *distance = step);
        let others = steps.map(|step| (sought + step) % node_of.len());
        let others = others.filter(|&rank| node_of[rank] != node_of[sought]);
        let asked = beside.into_iter().take(RANKS_ASKED).chain(others.filter(can_answer).take(RANKS_ASKED));
        for rank in Vec::from_iter(asked) {
            locked.tell(rank, Frame::AskExit { rank: sought as u64 });
        }
        (*asked_at, *round) = (now(), *round + 1);
    }
}

impl Group {
    /// What this rank's link says about the loss of a rank of the job, to follow its name in a message.
    pub(super) fn describe_cut(&self, rank: usize) -> String {
        let Some(network) = &self.job.network else { return "cannot be reached".into() };
        let link = network.link_name;
        match network.lock().loss_of(rank) {
            Some(Loss::Unreachable(tried)) => format!("cannot be reached over the {link} link: {tried}"),
            Some(Loss::Broken(cause)) => format!("was cut off from the {link} link: {cause}"),
            _ => format!("could not be reached by another rank over the {link} link; see that rank's error"),
        }
    }
}
