//! What a rank keeps for each rank that it exchanges messages with, and the credit that bounds what they pile up.
//!
//! A sender may have an *allowance* unmatched at each receiver. Beyond that it offers short messages too, and beyond twice
//! that it holds its offers back. The message that a receive waits for may be among those, so a receiver that looks for
//! one in vain gives such a sender more credit in advance.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;

use super::Endpoint;
use crate::base::label::{Label, Lane, TransferId};
use crate::group::{Group, REMOTE};

#[derive(Default)]
pub(super) struct Peer {
    /// The cost of all messages sent to it, and how much of that it was last seen to have matched.
    pub(super) spent: u64,
    pub(super) refunded: u64,
    /// The cost of its messages that have been matched, and as it was last told if it is on another node.
    pub(super) matched: u64,
    pub(super) reported: u64,
    /// The cost of its messages that wait for their receives, and the credit that it has been given for some of those.
    held: u64,
    advanced: u64,
    /// Sends that have not been announced yet, oldest first.
    pub(super) unannounced: VecDeque<TransferId>,
    /// Transfers with an answer or a chunk to post.
    pub(super) due: VecDeque<TransferId>,
    /// The receive that takes the bytes which follow its latest offer.
    pub(super) takes_ahead: Option<TransferId>,
    /// Whether it is listed among the endpoint's busy peers, and among its stalled ones.
    pub(super) is_busy: bool,
    is_stalled: bool,
}

pub(super) struct Peers {
    /// By local rank.
    pub(super) on_node: Box<[Peer]>,
    remote: FxHashMap<usize, Peer>,
    pub(super) allowance: u64,
    /// The peers that may be holding offers back.
    stalled: Vec<usize>,
}

/// What an unmatched message counts against its sender's credit: the bytes that travel with it and its entry in the queue.
#[inline]
pub(super) fn cost(bytes: usize) -> u64 {
    bytes as u64 + 80
}

impl Peer {
    #[inline]
    pub(super) fn can_spend(&self, cost: u64, limit: u64) -> bool {
        self.spent + cost <= self.refunded.saturating_add(limit)
    }
}

impl Peers {
    pub(super) fn new(group: &Group) -> Self {
        Self {
            on_node: (0..group.local_size()).map(|_| Peer::default()).collect(),
            remote: FxHashMap::default(),
            allowance: ((8 << 20) / group.size() as u64).max(128 << 10),
            stalled: Vec::new(),
        }
    }

    #[inline(always)]
    pub(super) fn of(&mut self, group: &Group, rank: usize) -> &mut Peer {
        match group.local_rank_of(rank) {
            REMOTE => self.of_remote(rank),
            local_rank => &mut self.on_node[local_rank],
        }
    }

    #[inline(never)]
    fn of_remote(&mut self, rank: usize) -> &mut Peer {
        self.remote.entry(rank).or_default()
    }

    /// A sender hears of its credit at the latest when half an allowance is owed, so one that holds offers back is over this.
    fn stalls_at(&self) -> u64 {
        self.allowance + self.allowance / 4
    }
}

impl Endpoint {
    /// Gives a sender credit.
    #[inline(always)]
    pub(super) fn refund(&mut self, group: &Group, to: usize, cost: u64) {
        match group.local_rank_of(to) {
            REMOTE => self.refund_remote(group, to, cost, self.peers.allowance / 2),
            local_rank => {
                let matched = group.segment.matched(group.local_rank, local_rank);
                matched.store(matched.load(Relaxed) + cost, Relaxed);
            }
        }
    }

    /// Notes that a message waits for its receive.
    pub(super) fn hold(&mut self, group: &Group, label: Label, cost: u64) {
        let (stalls_at, peer) = (self.peers.stalls_at(), self.peers.of(group, label.from));
        peer.held += cost;
        if peer.held - peer.advanced >= stalls_at
            && label.from != group.rank
            && !std::mem::replace(&mut peer.is_stalled, true)
        {
            self.peers.stalled.push(label.from);
            if self.matcher(Lane::User).awaits(label.from) {
                self.missed(group, Some(label.from));
            }
        }
    }

    /// Notes that such a message has been matched.
    #[inline]
    pub(super) fn release(&mut self, group: &Group, from: usize, cost: u64) {
        let peer = self.peers.of(group, from);
        let paid = cost.min(peer.advanced);
        (peer.held, peer.advanced) = (peer.held - cost, peer.advanced - paid);
        self.refund(group, from, cost - paid);
    }

    /// Notes that a receive or a probe has found no message from a rank, or from any.
    #[inline]
    pub(super) fn missed(&mut self, group: &Group, from: Option<usize>) {
        if !self.peers.stalled.is_empty() {
            self.advance_credit(group, from);
        }
    }

    #[cold]
    fn advance_credit(&mut self, group: &Group, from: Option<usize>) {
        let is_awaited = |rank: &mut usize| from.is_none_or(|from| from == *rank);
        for rank in Vec::from_iter(self.peers.stalled.extract_if(.., is_awaited)) {
            let (allowance, peer) = (self.peers.allowance, self.peers.of(group, rank));
            // The sender is left at its allowance, so it goes on with offers and not with data.
            let more = (peer.held - peer.advanced).saturating_sub(allowance);
            (peer.is_stalled, peer.advanced) = (false, peer.advanced + more);
            match group.is_remote(rank) {
                true => self.refund_remote(group, rank, more, 0),
                false => self.refund(group, rank, more),
            }
            group.segment.wake_all();
        }
    }
}
