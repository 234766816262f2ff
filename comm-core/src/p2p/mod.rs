//! Tagged messages between two ranks.
//!
//! A short message is copied whole into the receiver's [`inbox`]. A long one is offered first, and
//! moves once a receive has matched it: in chunks through the inbox, both ranks copying at the same
//! time, or in one copy by the kernel. A sender may have only so many bytes unmatched at each
//! receiver; beyond that it offers short messages too, which holds it back. Ranks on other nodes
//! are reached as [`remote`] says.

mod calls;
pub(crate) mod inbox;
mod matching;
mod queue;
mod receiving;
mod remote;
mod sending;
mod transfer;

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) use calls::element_size;
pub use calls::{Status, status};
pub(crate) use matching::Filter;

use transfer::{Stage, Transfers};

use crate::base::copy::{Copier, SingleCopy, Writer};
use crate::base::label::{Label, Lane, TransferId};
use crate::base::tiny::or_tiny;
use crate::group::Group;
use crate::net::Completion;
use crate::progress::Awaited;
use crate::{Error, Result};

/// The longest message that is sent without waiting for its receive.
pub(crate) const EAGER: usize = or_tiny(16 << 10, 1 << 10);

/// What a rank keeps for each rank that it sends to.
struct Peer {
    /// Its local rank on this node, or `REMOTE`.
    local_rank: usize,
    /// The cost of all whole messages sent to it, and how far that may go as last seen.
    spent: u64,
    credit: u64,
    /// If it is on another node: the cost of its whole messages that have been matched, and as it was last told.
    matched: u64,
    reported: u64,
    /// Sends that have not been announced yet, oldest first.
    queue: VecDeque<TransferId>,
    writer: Writer,
    has_used_ring: bool,
}

/// One rank's end of all of a team's messages.
pub(crate) struct Endpoint {
    reader: inbox::Reader,
    /// By lane.
    matchers: [matching::Matcher; 2],
    transfers: Transfers,
    peers: Box<[Peer]>,
    /// The peers whose queue is not empty.
    backlogged: Vec<usize>,
    /// Accepted sends with chunks to go.
    streaming: Vec<TransferId>,
    /// Answers to offers that found no room.
    replies: Vec<receiving::Reply>,
    /// Empty; its room is swapped with the channel's.
    completions: VecDeque<Completion>,
    copier: Copier,
    single_copy: SingleCopy,
    /// How many more peers' rings this rank will map ahead of use.
    rings_to_warm: usize,
    own_ring_is_warm: bool,
}

/// What an unmatched message counts against its sender's credit: its bytes and its entry in the queue.
#[inline]
fn cost(bytes: usize) -> u64 {
    bytes as u64 + 80
}

/// The cost that one sender may have unmatched at one receiver.
fn allowance(group: &Group) -> u64 {
    ((8 << 20) / group.size() as u64).max(128 << 10)
}

impl Endpoint {
    pub(crate) fn new(group: &Group) -> Self {
        let peer = |rank| Peer {
            local_rank: group.local_rank_of(rank),
            matched: 0,
            reported: 0,
            spent: 0,
            credit: allowance(group),
            queue: VecDeque::new(),
            writer: group.job.writer(),
            has_used_ring: false,
        };
        Self {
            reader: inbox::Reader::default(),
            matchers: Default::default(),
            transfers: Transfers::default(),
            peers: (0..group.size()).map(peer).collect(),
            backlogged: Vec::new(),
            streaming: Vec::new(),
            replies: Vec::new(),
            completions: VecDeque::new(),
            copier: group.job.copier,
            single_copy: SingleCopy::new(group.job.settings.single_copy, true),
            rings_to_warm: group.rings_to_warm(),
            own_ring_is_warm: false,
        }
    }

    /// Does a bounded amount of what can be done without waiting, and says whether there was any.
    #[inline]
    pub(crate) fn progress(&mut self, group: &Group) -> bool {
        // What has come from this node is handled first, and spares the link's system call.
        let received = self.reader.peek(group).is_some() && self.empty_inbox(group);
        let received = received
            | group.span.as_ref().is_some_and(|span| {
                (!received || span.has_completions.load(Relaxed)) && self.progress_remote(group, span)
            });
        let idle = self.backlogged.is_empty() && self.streaming.is_empty() && self.replies.is_empty();
        received | (!idle && self.send_replies(group) | self.announce_queued(group) | self.stream(group))
    }

    #[inline(always)]
    fn matcher(&mut self, lane: Lane) -> &mut matching::Matcher {
        &mut self.matchers[lane as usize]
    }

    pub(crate) fn is_done(&self, id: TransferId) -> bool {
        matches!(self.transfers[id].stage, Stage::Done)
    }

    pub(crate) fn bytes_moved(&self, id: TransferId) -> usize {
        self.transfers[id].moved
    }

    pub(crate) fn awaited(&self, id: TransferId) -> Awaited {
        match self.transfers[id].stage {
            Stage::Posted(filter) => filter.awaited(),
            _ => Awaited::Ranks(vec![self.transfers[id].label.from]),
        }
    }

    pub(crate) fn inbox(&self) -> &inbox::Reader {
        &self.reader
    }

    pub(crate) fn next_owned_by(&self, owner: usize, start: TransferId) -> Option<TransferId> {
        self.transfers.next_owned_by(owner, start)
    }

    /// Forgets a transfer that is done, and returns the message that it received, if it is a receive.
    pub(crate) fn finish(&mut self, id: TransferId) -> Result<Option<Label>> {
        let transfer = self.transfers.remove(id);
        let label = transfer.label;
        if transfer.element == 0 {
            Ok(None)
        } else if transfer.cut {
            let detail = format!(
                "rank {} could not read the rest of its message with tag {}; see its own error",
                label.from, label.tag
            );
            Err(comm_bytes::Error::elsewhere(detail).into())
        } else {
            label.check(transfer.limit, transfer.element).map(|()| Some(label))
        }
    }

    /// Forgets a transfer at any stage, so that its buffer is never touched again. If a peer is in
    /// the middle of it, that takes failing the team.
    pub(crate) fn cancel(&mut self, group: &Group, id: TransferId) {
        let transfer = self.transfers.remove(id);
        match transfer.stage {
            Stage::Free | Stage::Done => {}
            Stage::Posted(filter) => self.matcher(filter.lane).forget_receive(id),
            Stage::Reaching(request) => {
                group.span.iter().for_each(|span| span.network.lock().withdraw(request))
            }
            Stage::Queued => self.peers[transfer.label.from].queue.retain(|&queued| queued != id),
            Stage::Offered | Stage::Streaming(_) | Stage::Feeding { .. } => drop(group.abandon("a send")),
            Stage::Filling(_) | Stage::Releasing | Stage::Carried => drop(group.abandon("a receive")),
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
