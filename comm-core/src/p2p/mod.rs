//! Tagged messages between two ranks.
//!
//! A short message is sent whole. A long one is offered first, and moves once a receive has matched it and accepted. That
//! protocol, in [`sending`] and [`receiving`], is the same on a node and between nodes; [`routes`] carries its steps in
//! inbox cells or in frames. On a node the receiver may read the data itself instead of accepting it.

mod matching;
mod peers;
mod queue;
mod receiving;
mod routes;
mod sending;
mod transfer;

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use rustc_hash::FxHashSet;

pub(crate) use self::matching::Filter;
use self::peers::Peers;
pub(crate) use self::transfer::Allocate;
use self::transfer::{Stage, Transfer};
use crate::base::copy::{Copier, SingleCopy, Writer};
use crate::base::label::{Label, Lane, TransferId};
use crate::base::tiny::or_tiny;
use crate::group::Group;
use crate::net::{Completion, Token};
use crate::progress::{Awaited, Caller, ListId, Requests};
use crate::shm::inbox;
use crate::{Error, Result};

/// The longest message that is sent on a node without waiting for its receive.
pub(crate) const EAGER: usize = or_tiny(16 << 10, 1 << 10);

/// While messages keep coming from this node, the link is still polled after so many of them.
const TURNS_BETWEEN_POLLS: u32 = 8;

/// A wait looks through the transfers with so many first numbers, and assumes the worst of any others.
const MOST_LOOKED_AT: TransferId = 256;

/// While a rank waits for one message it fetches the cells of up to so many more that it expects.
const MOST_WATCHED: usize = 7;

/// What became of a scope's transfers that nobody asked for.
#[derive(Default)]
pub(crate) struct Unclaimed {
    pub(crate) first_error: Option<Box<Error>>,
    pub(crate) received_bytes: usize,
}

/// One rank's end of all of a team's messages.
pub(crate) struct Endpoint {
    pub(crate) reader: inbox::Reader,
    /// By lane.
    matchers: [matching::Matcher; 2],
    transfers: Requests<Transfer, Unclaimed>,
    /// The watched transfers that have become done. One may have been finished since, and its number used again.
    pub(crate) finished: Vec<TransferId>,
    /// Grows whenever one advances.
    pub(crate) steps: u64,
    /// What the labels of the next sends say.
    pub(crate) contents: u16,
    peers: Peers,
    /// The peers with something to post.
    busy: Vec<usize>,
    /// Empty; its room is swapped with the channel's.
    completions: VecDeque<Completion>,
    /// Requests that were given up after the link may have finished them.
    withdrawn: FxHashSet<Token>,
    turns_since_poll: u32,
    copier: Copier,
    single_copy: SingleCopy,
    /// The receive whose chunks are timed, when it asked for them, and the bytes of all chunks that have come since.
    timed: Option<(TransferId, Instant, usize)>,
    /// By local rank, with whether its ring has been used.
    writers: Box<[(Writer, bool)]>,
    /// How many more peers' rings this rank will map ahead of use.
    rings_to_warm: usize,
    own_ring_is_warm: bool,
}

// SAFETY: its pointers are to the buffers of pending transfers, which hold `Pod` data and are lent until those end.
unsafe impl Send for Endpoint {}

impl Endpoint {
    pub(crate) fn new(group: &Group) -> Self {
        Self {
            reader: inbox::Reader::default(),
            matchers: Default::default(),
            transfers: Requests::default(),
            finished: Vec::new(),
            steps: 0,
            contents: 0,
            peers: Peers::new(group),
            busy: Vec::new(),
            completions: VecDeque::new(),
            withdrawn: FxHashSet::default(),
            turns_since_poll: 0,
            copier: group.job.copier,
            single_copy: SingleCopy::new(group.job.settings.single_copy, true),
            timed: None,
            writers: (0..group.local_size()).map(|_| (group.job.writer(), false)).collect(),
            rings_to_warm: group.segment.rings_to_warm(),
            own_ring_is_warm: false,
        }
    }

    /// Does a bounded amount of what can be done without waiting, and says whether there was any. Unless it `polls`, it
    /// leaves the link to that one's own thread.
    #[inline]
    pub(crate) fn progress(&mut self, group: &Group, polls: bool) -> bool {
        let mut moved = self.reader.peek(&group.segment).is_some() && self.empty_inbox(group);
        if let Some(span) = &group.span {
            self.turns_since_poll += 1;
            let polls = polls && (!moved || self.turns_since_poll >= TURNS_BETWEEN_POLLS);
            moved |=
                (polls || span.has_completions.load(Relaxed)) && self.progress_remote(group, span, polls);
        }
        moved | (!self.busy.is_empty() && self.serve_busy_peers(group))
    }

    /// The first stage of a wait on one node, for a receive that a short message may end. Says whether it is done.
    #[inline]
    pub(crate) fn spin_for(&mut self, caller: &Caller, id: TransferId) -> bool {
        let (group, is_short) = (&*caller.group, self.transfers[id].limit <= EAGER);
        let look = || {
            self.reader.expect(&group.segment, (self.transfers.len() - 1).min(MOST_WATCHED));
            if self.reader.peek(&group.segment).is_some() {
                self.empty_inbox(group);
            }
            let transfer = &self.transfers[id];
            let goes_on =
                matches!(transfer.stage, Stage::Posted(_)) && self.busy.is_empty() && group.gate() == 0;
            (!goes_on).then_some(matches!(transfer.stage, Stage::Done))
        };
        is_short && caller.spin(look) == Some(true)
    }

    pub(crate) fn is_inbox_empty(&self, group: &Group) -> bool {
        self.reader.is_past(self.reader.mark(&group.segment)) || group.check().is_err()
    }

    /// The receives from any source that are halfway through a message whose sender will send no more, with that sender.
    pub(crate) fn stranded(&self, group: &Group) -> Vec<(TransferId, usize)> {
        let is_gone = |peer: usize| match group.job.network.as_ref().filter(|_| !group.job.is_on_node(peer)) {
            Some(network) => network.lock().loss_of(peer).is_some(),
            None => group.job.has_exited(peer),
        };
        let halfway =
            self.transfers.iter().filter(|(_, it)| it.is_from_any && matches!(it.stage, Stage::Receiving));
        halfway
            .map(|(id, it)| (id, it.label.from))
            .filter(|&(_, from)| is_gone(group.members[from]))
            .collect()
    }

    /// Ends those of them that all which their senders sent has not ended. The team stays usable.
    pub(crate) fn end_stranded(&mut self, stranded: Vec<(TransferId, usize)>) {
        for (id, from) in stranded {
            if self
                .transfers
                .get(id)
                .is_some_and(|it| matches!(it.stage, Stage::Receiving) && it.label.from == from)
            {
                self.transfers[id].is_lost = true;
                self.complete(id);
            }
        }
    }

    pub(crate) fn unblock_inbox(&mut self, group: &Group) {
        let is_dead =
            |local_rank| group.job.node.process_of(group.members[group.rank_at(local_rank)]).is_none();
        self.reader.skip_abandoned(&group.segment, is_dead);
    }

    #[inline(always)]
    fn matcher(&mut self, lane: Lane) -> &mut matching::Matcher {
        &mut self.matchers[lane as usize]
    }

    #[inline]
    pub(crate) fn is_done(&self, id: TransferId) -> bool {
        matches!(self.transfers[id].stage, Stage::Done)
    }

    pub(crate) fn has_transfers(&self) -> bool {
        self.transfers.len() > 0
    }

    /// Whether a transfer may be waiting for another node.
    pub(crate) fn may_need_link(&self, group: &Group) -> bool {
        let is_on_node = |transfer: &&Transfer| match transfer.stage {
            Stage::Done => true,
            Stage::Posted(_) if transfer.is_from_any => false,
            _ => !group.is_remote(transfer.label.from),
        };
        let looked_at = (0..MOST_LOOKED_AT).filter_map(|id| self.transfers.get(id));
        group.span.is_some() && looked_at.filter(is_on_node).count() < self.transfers.len()
    }

    pub(crate) fn bytes_moved(&self, id: TransferId) -> usize {
        self.transfers[id].moved
    }

    pub(crate) fn awaited(&self, id: TransferId) -> Awaited {
        match self.transfers[id].stage {
            Stage::Posted(_) if self.transfers[id].is_from_any => Awaited::AnySender,
            _ => Awaited::Ranks(vec![self.transfers[id].label.from]),
        }
    }

    /// Every transfer that is not cancelled ends here.
    #[inline(always)]
    fn complete(&mut self, id: TransferId) {
        let transfer = &mut self.transfers[id];
        (transfer.stage, self.steps) = (Stage::Done, self.steps + 1);
        if transfer.is_detached {
            self.retire(id);
        } else if transfer.is_watched {
            self.finished.push(id);
        }
    }

    /// Has a transfer listed as [`finished`](Self::finished) when it is done, and says whether it is already.
    pub(crate) fn watch(&mut self, id: TransferId) -> bool {
        self.transfers[id].is_watched = true;
        self.is_done(id)
    }

    /// Cancels a receive if it has not matched, and says whether it did.
    pub(crate) fn withdraw_receive(&mut self, group: &Group, id: TransferId) -> bool {
        matches!(self.transfers[id].stage, Stage::Posted(..)).then(|| self.cancel(group, id)).is_some()
    }

    /// Says that nobody will ask for a scope's transfer. What comes of it goes to its list.
    #[inline]
    pub(crate) fn detach(&mut self, id: TransferId) {
        self.transfers[id].is_detached = true;
        if self.is_done(id) {
            self.retire(id);
        }
    }

    /// Forgets a detached transfer that is done.
    #[inline(always)]
    fn retire(&mut self, id: TransferId) {
        let Transfer { label: Label { bytes, .. }, limit, element, cut, is_lost, .. } = self.transfers[id];
        if (bytes == limit && !cut && !is_lost || self.is_received_well(id))
            && let Some(list) = self.transfers.state_of(id).filter(|_| element != 0)
        {
            list.received_bytes += bytes;
        }
        self.transfers.remove(id);
    }

    /// If it is not, its list gets the error.
    #[inline(never)]
    fn is_received_well(&mut self, id: TransferId) -> bool {
        let Err(error) = self.transfers[id].outcome() else { return true };
        self.transfers.state_of(id).map(|list| list.first_error.get_or_insert(Box::new(error)));
        false
    }

    /// Forgets a transfer that is done, and returns the message that it received, if it is a receive.
    #[inline]
    pub(crate) fn finish(&mut self, id: TransferId) -> Result<Option<Label>> {
        self.transfers.remove(id).outcome()
    }

    #[inline]
    pub(crate) fn open_list(&mut self) -> ListId {
        self.transfers.open_list()
    }

    /// Detaches a list's transfers from the oldest on, and returns the first that is not done. That one is kept until
    /// the next call.
    #[inline]
    pub(crate) fn oldest_pending(&mut self, list: ListId) -> Option<TransferId> {
        loop {
            let [id, _] = self.transfers.ends(list)?;
            if !self.is_done(id) {
                self.transfers[id].is_detached = false;
                return Some(id);
            }
            self.detach(id);
        }
    }

    /// Cancels what is left of a list. The newest go first, since they are at the ends of their queues.
    #[inline]
    pub(crate) fn close_list(&mut self, group: &Group, list: ListId) -> Unclaimed {
        while let Some([_, id]) = self.transfers.ends(list) {
            self.cancel(group, id);
        }
        self.transfers.close_list(list)
    }

    /// Forgets a transfer at any stage, so that its buffer is never touched again. If a peer is in
    /// the middle of it, that takes failing the team.
    pub(crate) fn cancel(&mut self, group: &Group, id: TransferId) {
        let transfer = self.transfers.remove(id);
        match transfer.stage {
            Stage::Done => {}
            Stage::Posted(stamp) => self.matcher(transfer.label.lane).forget_receive(stamp),
            Stage::Lent(request) => self.withdraw(group, request),
            Stage::Queued => {
                let queue = &mut self.peers.of(group, transfer.label.from).unannounced;
                queue.iter().rposition(|&queued| queued == id).and_then(|place| queue.remove(place));
            }
            Stage::Offered | Stage::Sending { .. } => drop(group.abandon("a send")),
            Stage::Answering { .. } | Stage::Receiving => drop(group.abandon("a receive")),
        }
    }
}

impl Transfer {
    #[inline]
    fn outcome(&self) -> Result<Option<Label>> {
        let label = self.label;
        if self.element == 0 {
            Ok(None)
        } else if self.is_lost {
            let Label { from, tag, .. } = label;
            Err(Error::peer_lost(
                from,
                format!("rank {from} was lost halfway through its message with tag {tag}"),
            ))
        } else if self.cut {
            let Label { from, tag, .. } = label;
            let detail = format!(
                "rank {from} could not read the rest of its message with tag {tag}; see its own error"
            );
            Err(comm_bytes::Error::elsewhere(detail).into())
        } else {
            label.check(self.limit, self.element).map(|()| Some(label))
        }
    }
}

impl Filter {
    pub(crate) fn awaited(self) -> Awaited {
        self.from.map_or(Awaited::AnySender, |from| Awaited::Ranks(vec![from]))
    }
}

impl Label {
    /// Whether the message fits a buffer of `capacity` bytes with elements of `element` bytes.
    #[inline]
    pub(crate) fn check(self, capacity: usize, element: usize) -> Result<()> {
        if self.bytes <= capacity && self.bytes.is_multiple_of(element) {
            Ok(())
        } else {
            Err(self.misfit(capacity, element))
        }
    }

    #[cold]
    fn misfit(self, capacity: usize, element: usize) -> Error {
        let Self { from, tag, bytes, .. } = self;
        if bytes > capacity {
            return Error::Truncated { from, tag, message_bytes: bytes, buffer_bytes: capacity };
        }
        let detail = format!(
            "the message from rank {from} with tag {tag} has {bytes} bytes, which is not a whole number of \
             {element}-byte elements; receive it as the type that was sent"
        );
        Error::invalid("recv", detail)
    }
}
