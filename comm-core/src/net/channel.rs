//! What arrives for each team, and who is known to be out of it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::control::body_of;
use super::recovery::Recovery;
use super::{Frame, LockedLink, NetworkState, Token, WindowId};
use crate::base::exit_state::{Departure, Exit, ExitState};
use crate::base::label::{Label, TeamId, TransferId};
use crate::base::status::{Alarms, Refusal};

/// In a `Depart` frame, in place of a rank: the sender itself.
const SENDER: u64 = u64::MAX;

/// News for a team's endpoint. Ranks count within the team.
pub(crate) enum Completion {
    Whole(Label, Vec<u8>),
    Offer(Label, TransferId),
    /// A rank wants the data of a transfer for its request, or with `None` does not.
    Answer(usize, TransferId, Option<Token>),
    /// A rank has matched messages of this cost in all.
    Credit(usize, u64),
    /// A transfer's request is finished, and whether its data was cut short.
    Done(TransferId, Token, bool),
}

/// What a channel reaches of its team's shared memory.
#[derive(Default)]
pub(crate) struct SharedWords {
    /// For the members on this node, by rank in the job: their count of its collectives.
    pub(crate) called: BTreeMap<usize, NonNull<AtomicU64>>,
    pub(crate) alarms: Option<NonNull<Alarms>>,
}

#[derive(Default)]
pub(super) struct Channel {
    /// The rank in the job of each member.
    pub(super) members: Arc<[usize]>,
    /// The ranks of the team, in the order of their ranks in the job.
    in_job_order: Vec<u32>,
    completions: VecDeque<Completion>,
    /// Whether a message is among those.
    pub(super) has_message: bool,
    /// Tells the endpoint to take the lock, which is what orders the completions.
    has_completions: Arc<AtomicBool>,
    /// This rank's own `Depart`, once it is out.
    pub(super) own_departure: Option<Frame>,
    /// By rank in the job: who has said that it is out, and who has been asked to.
    departures: BTreeMap<usize, Departure>,
    watched: BTreeSet<usize>,
    pub(super) refusals: BTreeMap<usize, Refusal>,
    pub(super) shared: SharedWords,
    pub(super) recovery: Recovery,
    pub(super) windows: BTreeSet<WindowId>,
    /// How many requests its transfers have.
    pub(super) requests: usize,
}

impl Channel {
    /// Whether this rank is still in the team.
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.own_departure.is_none()
    }

    /// The rank in the team of `peer`, a rank of the job.
    pub(super) fn rank_of(&self, peer: usize) -> Option<usize> {
        let index = self.in_job_order.binary_search_by_key(&peer, |&rank| self.members[rank as usize]);
        Some(self.in_job_order[index.ok()?] as usize)
    }
}

impl LockedLink {
    /// Lets a team get frames. A frame for a team with no channel is taken to be for one that has ended.
    /// Returns a flag that says whether there may be completions.
    ///
    /// # Safety
    /// The shared words stay mapped until the channel is removed.
    pub(crate) unsafe fn open_channel(
        &mut self,
        team: TeamId,
        members: Arc<[usize]>,
        shared: SharedWords,
    ) -> Arc<AtomicBool> {
        let mut in_job_order = Vec::from_iter(0..members.len() as u32);
        in_job_order.sort_unstable_by_key(|&rank| members[rank as usize]);
        let channel = Channel { members, in_job_order, shared, ..Channel::default() };
        self.state.channels.entry(team).insert_entry(channel).get().has_completions.clone()
    }

    /// Whether the team may still lend memory to the link.
    #[inline]
    pub(crate) fn is_open(&self, team: TeamId) -> bool {
        self.state.channels.get(&team).is_some_and(Channel::is_open)
    }

    /// Swaps the team's completions for `empty`.
    #[inline]
    pub(crate) fn take_completions(&mut self, team: TeamId, empty: &mut VecDeque<Completion>) {
        if let Some(channel) = self.state.channels.get_mut(&team) {
            channel.has_completions.store(false, Relaxed);
            channel.has_message = false;
            std::mem::swap(&mut channel.completions, empty);
        }
    }

    /// Takes this rank out of a team: withdraws its requests, closes its windows, and tells the members
    /// that it is in contact with. The others find out if they ask.
    pub(crate) fn depart(&mut self, team: TeamId, departure: Departure) {
        let Some(channel) = self.state.channels.get_mut(&team).filter(|it| it.is_open()) else { return };
        let (cause, exit_state) = (departure.rank as u64, departure.exit_state as u64);
        let frame = Frame::Depart { team, cause, exit_state };
        (channel.own_departure, channel.completions) = (Some(frame), VecDeque::new());
        if channel.requests > 0 {
            self.withdraw_all_of(team);
        }
        self.close_windows_of(team);
        // A withdrawal polls, which can bring more peers into contact.
        let mut members = self.state.peers.in_contact();
        members.retain(|&peer| self.state.channels[&team].rank_of(peer).is_some());
        members.into_iter().for_each(|peer| self.tell(peer, frame));
    }

    /// Forgets a team that this rank is out of. If it has alarms to pass on, a part of it stays for a while.
    pub(crate) fn remove_channel(&mut self, team: TeamId) {
        let Some(mut channel) = self.state.channels.remove(&team) else { return };
        if let Some(frame @ Frame::Depart { cause, exit_state, .. }) = channel.own_departure
            && (exit_state != ExitState::Left as u64 || channel.members[cause as usize] != self.state.rank)
        {
            self.state.failed.insert(team, frame);
        }
        if channel.recovery.outlast_team() {
            self.state.channels.insert(team, Channel { shared: SharedWords::default(), ..channel });
        }
    }

    /// Why `rank`, a member on another node, is out of the team, if it is known to be. All that it sent
    /// is in the channel by then.
    pub(crate) fn departure_of(&self, team: TeamId, rank: usize) -> Option<Departure> {
        let channel = self.state.channels.get(&team)?;
        let peer = channel.members[rank];
        let said = channel.departures.get(&peer).map(|&departure| match departure.rank {
            usize::MAX => Departure { rank, ..departure },
            _ => departure,
        });
        said.or_else(|| Some(Departure { rank, exit_state: self.exit_state_of(peer)? }))
    }

    /// The members that this rank has heard the end of, and those that the log says have failed.
    pub(crate) fn suspects(&mut self, team: TeamId) -> BTreeSet<usize> {
        self.spread_any_news();
        let Some(channel) = self.state.channels.get(&team) else { return BTreeSet::new() };
        if self.own_loss().is_some() {
            return (0..channel.members.len()).collect();
        }
        let lost = self.state.peers.select(|peer| peer.loss.is_some());
        let peers = lost.iter().chain(channel.departures.keys()).chain(&self.state.detector.failed);
        peers.filter_map(|&peer| channel.rank_of(peer)).collect()
    }

    /// Some member that the log has.
    pub(crate) fn any_exit(&self, team: TeamId, counts: impl Fn(usize) -> bool) -> Option<Departure> {
        let channel = self.state.channels.get(&team)?;
        let in_team =
            |exit: &Exit| Some(Departure { rank: channel.rank_of(exit.rank)?, exit_state: exit.exit_state });
        self.state.detector.exits.values().filter_map(in_team).find(|it| counts(it.rank))
    }

    pub(crate) fn contacts(&self) -> usize {
        self.state.peers.in_contact().len()
    }

    pub(crate) fn is_in_contact(&self, peer: usize) -> bool {
        self.state.peers[peer].is_in_contact
    }

    /// Makes sure that this rank will hear when a member is out.
    pub(crate) fn watch(&mut self, team: TeamId, rank: usize) {
        let Some(channel) = self.state.channels.get_mut(&team) else { return };
        let peer = channel.members[rank];
        if channel.watched.insert(peer) {
            self.tell(peer, Frame::Watch { team });
        }
    }
}

impl NetworkState {
    #[inline]
    pub(super) fn deliver(&mut self, team: TeamId, completion: Completion) {
        if let Some(channel) = self.channels.get_mut(&team).filter(|channel| channel.is_open()) {
            self.news += 1;
            channel.has_message |= matches!(completion, Completion::Whole(..) | Completion::Offer(..));
            channel.completions.push_back(completion);
            channel.has_completions.store(true, Relaxed);
        }
    }

    /// Answers a watch if this rank is out already. If not, the watcher is now in contact and will be told.
    pub(super) fn answer_watch(&mut self, peer: usize, team: TeamId) {
        let left = Frame::Depart { team, cause: SENDER, exit_state: ExitState::Left as u64 };
        let departure = match self.channels.get(&team) {
            Some(channel) => channel.own_departure,
            None => Some(self.failed.get(&team).copied().unwrap_or(left)),
        };
        if let Some(&error) = self.control.last_errors.get(&self.rank) {
            self.answer_with(peer, Frame::LastError { is_first: 0 }, body_of(Some(error)));
        }
        departure.into_iter().for_each(|frame| self.answer(peer, frame));
    }

    /// Returns `None` if the frame makes no sense.
    pub(super) fn note_departure(&mut self, peer: usize, team: TeamId, cause: u64, code: u64) -> Option<()> {
        let exit_state = ExitState::from_code(code.try_into().ok()?)?;
        if let Some(channel) = self.channels.get_mut(&team) {
            (cause == SENDER || cause < channel.members.len() as u64).then_some(())?;
            channel.departures.entry(peer).or_insert(Departure { rank: cause as usize, exit_state });
            if exit_state != ExitState::Left
                || channel.members.get(cause as usize).is_some_and(|&it| it != peer)
            {
                self.node.advance_epoch();
            }
        }
        Some(())
    }
}
