//! Carries the [votes](super::vote) of an agreement, in a team that may have failed, and tells it who is gone.
//!
//! On a node a vote is a record in the team's segment, which outlasts its writer. Between nodes it is a frame.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::Group;
use super::vote::{Decision, Outcome, Vote, Voter};
use crate::base::error::list_ranks;
use crate::base::system::lock;
use crate::seam::link::Loss;
use crate::seam::roster::Roster;
use crate::{Error, Result};

const RADIX: usize = 8;

/// How long a rank that is outnumbered waits for evidence that those it cannot reach have ended.
const AWAIT_EVIDENCE: Duration = Duration::from_secs(1);

/// An agreement that this rank is in. If it is dropped before its end, the rank takes part in no other in this team.
pub(crate) struct Agreement<'a> {
    group: &'a Group,
    operation: &'static str,
    voter: Voter,
    published: Option<Vote>,
    heard: BTreeMap<usize, Vote>,
    /// How many votes each member of this node had published when it was last read.
    read: Vec<u64>,
    epoch: Option<u64>,
    outnumbered_since: Option<Instant>,
    is_decided: bool,
}

impl<'a> Agreement<'a> {
    pub(crate) fn enter(group: &'a Group, operation: &'static str, [flags, name]: [u64; 2]) -> Result<Self> {
        if !group.segment.region.is_held_here() || group.own().record.is_retired.load(SeqCst) {
            // The team's own error may be one that tells the caller to shrink.
            let refusal = lock(&group.losses).refusal.clone();
            return Err(refusal.unwrap_or_else(|| group.failure()));
        }
        let kept = lock(&group.losses).voter.take();
        let (mut voter, heard) =
            kept.unwrap_or_else(|| (Voter::new(group.rank, group.size(), RADIX), BTreeMap::new()));
        voter.enter(flags, name);
        let read = vec![0; group.local_size()];
        let (published, epoch, outnumbered_since, is_decided) = Default::default();
        Ok(Self { group, operation, voter, published, heard, read, epoch, outnumbered_since, is_decided })
    }

    /// Whose votes it waits for.
    pub(crate) fn awaited(&self) -> Vec<usize> {
        if self.outnumbered_since.is_some() { Vec::new() } else { self.neighbours() }
    }

    fn neighbours(&self) -> Vec<usize> {
        let (parent, children) = self.voter.neighbours();
        children.into_iter().chain(parent).collect()
    }

    /// Takes what steps it can. Returns whether there were any, or how the agreement has ended.
    pub(crate) fn advance(&mut self) -> Result<Result<Decision, bool>> {
        let group = self.group;
        group.job.node.sweep();
        self.listen();
        // A member that has decided and then left has said so first, which this finds before its leaving.
        let mut outcome = self.voter.advance(&self.heard);
        while matches!(outcome, None | Some(Outcome::Outnumbered(_))) && self.look_for_the_gone() {
            outcome = self.voter.advance(&self.heard);
        }
        let is_outnumbered = matches!(outcome, Some(Outcome::Outnumbered(_)));
        self.outnumbered_since = is_outnumbered.then(|| self.outnumbered_since.unwrap_or_else(Instant::now));
        let cut = group.span.as_ref().and_then(|span| span.network.lock().own_loss().cloned());
        match (outcome, cut) {
            (_, Some(Loss::Broken(cause))) => {
                Err(self.refuse(group.rank, format!("its link has ended: {cause}")))
            }
            (None, _) => Ok(Err(self.publish())),
            _ if self.outnumbered_since.is_some_and(|since| since.elapsed() < AWAIT_EVIDENCE) => {
                Ok(Err(false))
            }
            (Some(Outcome::Decided(decision)), _) => {
                self.is_decided = true;
                let unreached =
                    decision.view.gone.difference(&decision.view.ended).map(|&it| group.members[it]);
                group.span.iter().for_each(|span| span.network.lock().give_up_ranks(unreached.clone()));
                self.publish();
                // A member that is ahead may have voted in the next agreement already, and will not say so again.
                self.heard.retain(|_, theirs| theirs.number >= self.voter.vote.number);
                lock(&group.losses).voter = Some((self.voter.clone(), std::mem::take(&mut self.heard)));
                Ok(Ok(decision))
            }
            (Some(Outcome::GivenUp), _) => {
                Err(self.refuse(group.rank, "the others could not reach it, and go on without it".into()))
            }
            (Some(Outcome::Outnumbered(first)), _) => {
                let view = &self.voter.vote.view;
                let unreached = list_ranks(&Vec::from_iter(view.gone.difference(&view.ended).copied()));
                let why = "the network may have split, and only its larger side goes on";
                let advice = match group.job.settings.keep_going {
                    true => "",
                    false => "; set UNICOMM_KEEP_GOING=on to have the end of a whole node told from that",
                };
                Err(self.refuse(first, format!("it cannot reach {unreached}; {why}{advice}")))
            }
        }
    }

    fn refuse(&self, lost: usize, why: String) -> Error {
        let (operation, rank) = (self.operation, self.group.rank);
        let error = Error::peer_lost(lost, format!("{operation} on rank {rank} cannot finish: {why}"));
        lock(&self.group.losses).refusal.insert(error).clone()
    }

    fn listen(&mut self) {
        let group = self.group;
        let remote = group.span.iter().flat_map(|span| span.network.lock().take_votes(span.id));
        let on_node = self.read.iter_mut().enumerate().filter(|&(it, _)| it != group.local_rank);
        let on_node = on_node.filter_map(|(it, read)| Some((group.rank_at(it), group.read_vote(it, read)?)));
        let decode = |(rank, words): (usize, Vec<u64>)| Some((rank, Vote::decode(&words, group.size())?));
        self.heard.extend(on_node.chain(remote).filter_map(decode));
    }

    /// Asks after the neighbours, and after all that may be gone if the node has had news. Says whether the view has grown.
    fn look_for_the_gone(&mut self) -> bool {
        let (group, mut ranks, before) = (self.group, self.neighbours(), self.voter.vote.view.clone());
        let epoch = group.job.node.epoch();
        ranks.extend(before.gone.difference(&before.ended));
        if self.epoch.replace(epoch) != Some(epoch) {
            ranks.extend(group.topology.neighbours());
            ranks.extend(group.span.iter().flat_map(|span| span.network.lock().suspects(span.id)));
        }
        for rank in ranks.into_iter().filter(|&rank| rank != group.rank) {
            group.has_ended(rank).inspect(|&has_ended| self.voter.note_gone(rank, has_ended));
        }
        self.voter.vote.view != before
    }

    /// Says whether the vote has changed.
    fn publish(&mut self) -> bool {
        let (group, vote) = (self.group, &self.voter.vote);
        if self.published.as_ref() == Some(vote) {
            return false;
        }
        self.published = Some(vote.clone());
        let (words, count) = (vote.encode(), &group.own().record.votes);
        let room = group.segment.vote(group.local_rank, count.load(SeqCst) + 1);
        room.iter()
            .zip([words.len() as u64].iter().chain(&words))
            .for_each(|(to, &word)| to.store(word, SeqCst));
        count.fetch_add(1, SeqCst);
        let (remote, on_node): (Vec<_>, _) =
            self.neighbours().into_iter().partition(|&it| group.is_remote(it));
        on_node.into_iter().for_each(|rank| group.segment.member(group.local_rank_of(rank)).control.wake());
        if let Some(span) = &group.span {
            let peers = remote.into_iter().map(|rank| group.members[rank]).collect();
            span.network.lock().send_vote(span.id, (vote.number, &words), peers);
        }
        true
    }
}

impl Drop for Agreement<'_> {
    fn drop(&mut self) {
        if !self.is_decided {
            self.group.abandon(self.operation);
            self.group.retire();
        }
    }
}

impl Group {
    /// The last vote of a member on this node, unless it is the one that was `read`.
    ///
    /// All accesses are `SeqCst`. A writer fills one room and then counts it, so a room is whole unless the count has moved.
    fn read_vote(&self, local_rank: usize, read: &mut u64) -> Option<Vec<u64>> {
        let count = &self.segment.member(local_rank).record.votes;
        loop {
            let number = Some(count.load(SeqCst)).filter(|number| number != read)?;
            let (len, room) = self.segment.vote(local_rank, number).split_first()?;
            let words = room.iter().take(len.load(SeqCst) as usize).map(|word| word.load(SeqCst)).collect();
            if count.load(SeqCst) == number {
                *read = number;
                return Some(words);
            }
        }
    }

    /// If a member will vote no more: whether that is certain, or it only cannot be reached.
    fn has_ended(&self, rank: usize) -> Option<bool> {
        let peer = self.members[rank];
        match self.span.as_ref().filter(|_| self.is_remote(rank)).map(|span| (span.id, span.network.lock())) {
            Some((team, locked)) => locked.has_retired(team, peer).then_some(true).or(locked.has_ended(peer)),
            None => {
                let is_retired = self.segment.member(self.local_rank_of(rank)).record.is_retired.load(SeqCst);
                (is_retired || self.job.has_exited(peer)).then_some(true)
            }
        }
    }

    /// Says that this rank will take part in no more agreements. The team has failed or ended.
    pub(super) fn retire(&self) {
        if self.segment.region.is_held_here() && !self.own().record.is_retired.swap(true, SeqCst) {
            self.span.iter().for_each(|span| span.network.lock().retire(span.id));
        }
    }

    /// Before an agreement: fails the team with a loss that this rank has been told of, or with any if it is `leaving`.
    /// Those who wait for this rank then come too.
    pub(crate) fn pass_on_loss(&self, call: &str, is_leaving: bool) {
        if self.check_in_wait().is_ok() {
            let reported = lock(&self.losses).reported;
            reported
                .or_else(|| self.first_failure(false).filter(|_| is_leaving))
                .map(|loss| self.lose(call, loss));
        }
    }

    /// Notes who is not in the team that has taken this one's place.
    pub(crate) fn note_left_out(&self, ranks: Vec<usize>) {
        lock(&self.losses).left_out = Some(ranks);
    }
}
