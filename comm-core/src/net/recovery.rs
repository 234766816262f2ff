//! What the members of a failed team still tell each other: its alarms, and their votes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::detector::HOLD_BACK;
use super::{Frame, LockedLink, NetworkState, overlay};
use crate::base::exit_state::Exit;
use crate::base::label::TeamId;
use crate::base::status::FAILED;

/// In place of the number of an agreement: the sender will take part in no more.
const RETIRED: u64 = u64::MAX;

const OUTLAST_FOR: Duration = Duration::from_secs(2);

/// A team's part in this. Ranks count within the job.
#[derive(Default)]
pub(super) struct Recovery {
    /// The alarms that this rank passes on, by kind: the exit, from when, and who has been told.
    alarms: BTreeMap<usize, (u64, Instant, BTreeSet<usize>)>,
    /// This rank's last vote, with the number of its agreement.
    own: Option<(u64, Vec<u8>)>,
    /// Each member's last vote, until it is taken, and the members that have retired.
    votes: BTreeMap<usize, Vec<u64>>,
    voters: BTreeSet<usize>,
    retired: BTreeSet<usize>,
    /// When the team was dropped.
    dropped_at: Option<Instant>,
}

impl Recovery {
    /// Says whether there are alarms, which are passed on for some time after their team has been dropped.
    pub(super) fn outlast_team(&mut self) -> bool {
        self.dropped_at = (!self.alarms.is_empty()).then(Instant::now);
        self.dropped_at.is_some()
    }
}

impl LockedLink {
    /// Passes an alarm on to the team's other nodes. A failure is held back, since its rank most often ends at once.
    pub(crate) fn raise_alarm(&mut self, team: TeamId, kind: usize, exit: Exit) {
        let Some(channel) = self.state.channels.get_mut(&team) else { return };
        let from = Instant::now() + HOLD_BACK * u32::from(kind == FAILED);
        channel.recovery.alarms.entry(kind).or_insert((exit.pack(), from, BTreeSet::new()));
        self.spread_news();
    }

    /// Each alarm goes to one member on each neighbour of this node, in an overlay of the team's own nodes.
    pub(super) fn spread_alarms(&mut self) {
        self.state
            .channels
            .retain(|_, it| it.recovery.dropped_at.is_none_or(|then| then.elapsed() < OUTLAST_FOR));
        let state = &self.state;
        let (mut due, mut next) = (Vec::new(), state.detector.due);
        for (&team, channel) in state.channels.iter().filter(|(_, it)| !it.recovery.alarms.is_empty()) {
            let mut nodes = BTreeMap::<u32, Vec<usize>>::new();
            channel
                .members
                .iter()
                .for_each(|&it| nodes.entry(state.placement.node_of[it]).or_default().push(it));
            let own = nodes.range(..state.placement.node_of[state.rank]).count();
            let nodes = Vec::from_iter(nodes.into_values());
            let is_in = |rank: &usize| state.is_left(*rank) && !channel.recovery.retired.contains(rank);
            let neighbours =
                overlay::neighbours((own, nodes.len()), |it| nodes[it].iter().copied().find(is_in));
            for (&kind, (_, from, told)) in &channel.recovery.alarms {
                match *from <= Instant::now() {
                    true => due.extend(
                        neighbours.iter().filter(|it| !told.contains(it)).map(|&it| (team, kind, it)),
                    ),
                    false => next = next.into_iter().chain([*from]).min(),
                }
            }
        }
        self.state.detector.due = next;
        for (team, kind, peer) in due {
            let alarms = self.state.channels.get_mut(&team).map(|channel| &mut channel.recovery.alarms);
            let Some(&mut (exit, _, ref mut told)) = alarms.and_then(|it| it.get_mut(&kind)) else {
                continue;
            };
            told.insert(peer);
            self.tell(peer, Frame::Alarm { team, kind: kind as u64, exit });
        }
    }

    /// Sends a vote to `peers`. Once an agreement is over, it also goes to all who have asked about that one, or still do.
    pub(crate) fn send_vote(
        &mut self,
        team: TeamId,
        (number, vote): (u64, &[u64]),
        mut peers: BTreeSet<usize>,
    ) {
        let Some(Recovery { own, voters, .. }) =
            self.state.channels.get_mut(&team).map(|it| &mut it.recovery)
        else {
            return;
        };
        let (body, strangers) = (bytemuck::cast_slice::<_, u8>(vote).to_vec(), &peers - &*voters);
        voters.extend(&strangers);
        if own.replace((number, body.clone())).is_some_and(|(before, _)| before < number) {
            peers.extend(&*voters);
        }
        // A member that waits for anybody may not have heard that this rank is out.
        strangers.into_iter().for_each(|peer| self.state.answer_watch(peer, team));
        peers
            .into_iter()
            .for_each(|peer| self.state.answer_with(peer, Frame::Vote { team, number }, body.clone()));
        self.empty_outbox();
    }

    /// The votes that have come since the last call, by rank in the team.
    pub(crate) fn take_votes(&mut self, team: TeamId) -> Vec<(usize, Vec<u64>)> {
        self.poll_lifelines();
        let Some(channel) = self.state.channels.get_mut(&team) else { return Vec::new() };
        let votes = std::mem::take(&mut channel.recovery.votes).into_iter();
        votes.filter_map(|(peer, vote)| Some((channel.rank_of(peer)?, vote))).collect()
    }

    pub(crate) fn has_retired(&self, team: TeamId, peer: usize) -> bool {
        self.state.channels.get(&team).is_some_and(|channel| channel.recovery.retired.contains(&peer))
    }

    /// Tells those who may be waiting for this rank's vote that none will come.
    pub(crate) fn retire(&mut self, team: TeamId) {
        let Some(Recovery { own, voters, .. }) =
            self.state.channels.get_mut(&team).map(|it| &mut it.recovery)
        else {
            return;
        };
        *own = Some((RETIRED, Vec::new()));
        for peer in std::mem::take(voters) {
            self.tell(peer, Frame::Vote { team, number: RETIRED });
        }
    }
}

impl NetworkState {
    /// Returns `None` if the frame makes no sense.
    pub(super) fn note_alarm(&mut self, peer: usize, team: TeamId, kind: usize, exit: u64) -> Option<()> {
        let Some(channel) = self.channels.get_mut(&team).filter(|it| it.shared.alarms.is_some()) else {
            self.answer(peer, Frame::Vote { team, number: RETIRED });
            return Some(());
        };
        Exit::unpack(exit, channel.members.len())?;
        // SAFETY: the promise of whoever opened the channel.
        let _ =
            unsafe { channel.shared.alarms?.as_ref() }.get(kind)?.compare_exchange(0, exit, SeqCst, SeqCst);
        channel.recovery.alarms.entry(kind).or_insert((exit, Instant::now(), BTreeSet::new())).2.insert(peer);
        self.node.advance_epoch();
        Some(())
    }

    pub(super) fn note_vote(&mut self, peer: usize, team: TeamId, number: u64, vote: Vec<u64>) {
        let own = match self.channels.get_mut(&team).map(|channel| &mut channel.recovery) {
            None => Some((RETIRED, Vec::new())),
            Some(recovery) if number == RETIRED => {
                recovery.retired.insert(peer);
                return self.node.advance_epoch();
            }
            Some(recovery) => {
                recovery.votes.insert(peer, vote);
                recovery.voters.insert(peer);
                recovery.own.as_ref().filter(|own| own.0 > number).cloned()
            }
        };
        if let Some((later, body)) = own.filter(|own| own.0 > number) {
            self.answer_with(peer, Frame::Vote { team, number: later }, body);
        }
    }
}
