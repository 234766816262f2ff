//! The sender's half of the protocol.

use super::peers::cost;
use super::transfer::{Offer, Stage, Transfer};
use super::{EAGER, Endpoint};
use crate::Result;
use crate::base::label::{Label, Lane, TransferId};
use crate::group::{Group, REMOTE};
use crate::net::{LONGEST_WHOLE, Token};
use crate::progress::ListId;

/// How many answers and chunks a peer gets in one turn.
const POSTS_PER_TURN: usize = 8;

impl Endpoint {
    /// Sends a short message to another rank of this node if nothing stands in its way.
    #[inline(always)]
    pub(crate) fn try_send(&mut self, group: &Group, data: &[u8], to: usize, tag: u32) -> bool {
        let local_rank = group.local_rank_of(to);
        to != group.rank && local_rank != REMOTE && data.len() <= EAGER
            && self.peers.on_node[local_rank].unannounced.is_empty()
            && self.has_credit_on_node(group, local_rank, cost(data.len()), self.peers.allowance)
            // SAFETY: `data` is a short slice.
            && unsafe { self.post_whole(group, local_rank, (tag, self.contents), data) }
    }

    /// Starts a send that `try_send` declined, and returns its number unless it is already done.
    ///
    /// # Safety
    /// `data` stays valid and unchanged until the transfer is finished or cancelled.
    pub(crate) unsafe fn start_send(
        &mut self,
        group: &Group,
        data: &[u8],
        to: usize,
        (tag, lane): (u32, Lane),
        list: Option<ListId>,
    ) -> Result<Option<TransferId>> {
        let label = Label { from: to, tag, lane, contents: self.contents, bytes: data.len() };
        // A send to oneself never waits, since nobody else could end the wait.
        if to == group.rank {
            self.arrive_whole(group, label, data)?;
            // Another thread may be asleep in a wait for it.
            group.own().control.wake();
            return Ok(None);
        }
        let id = self.enqueue(group, Transfer::new(label, data.as_ptr().cast_mut(), data.len(), 0), list);
        Ok(if self.is_done(id) { self.finish(id)?.and(None) } else { Some(id) })
    }

    /// Starts a send to another rank whose data comes in pieces, through [`supply`](Self::supply).
    pub(crate) fn start_send_in_pieces(
        &mut self,
        group: &Group,
        len: usize,
        to: usize,
        (tag, lane): (u32, Lane),
    ) -> TransferId {
        let label = Label { from: to, tag, lane, contents: 0, bytes: len };
        self.enqueue(group, Transfer::new(label, std::ptr::dangling_mut(), 0, 0), None)
    }

    /// The offset from which such a send needs its next piece, if it needs one now.
    pub(crate) fn wanted_piece(&self, id: TransferId) -> Option<usize> {
        let Transfer { stage, moved, limit, cut, .. } = self.transfers[id];
        (matches!(stage, Stage::Sending { is_lent: false, .. }) && moved == limit && !cut).then_some(moved)
    }

    /// Gives the wanted piece. An empty one tells the receiver that the rest will never come.
    ///
    /// # Safety
    /// `piece` stays valid and unchanged until the next is wanted, or the transfer is finished or cancelled.
    pub(crate) unsafe fn supply(&mut self, group: &Group, id: TransferId, piece: &[u8]) {
        let transfer = &mut self.transfers[id];
        transfer.buffer = piece.as_ptr().cast_mut().wrapping_sub(transfer.moved);
        transfer.limit = transfer.label.bytes.min(transfer.moved + piece.len());
        transfer.cut = piece.is_empty();
        self.post_or_queue(group, id);
    }

    fn enqueue(&mut self, group: &Group, transfer: Transfer, list: Option<ListId>) -> TransferId {
        let Label { from: to, lane, .. } = transfer.label;
        let id = self.transfers.insert(transfer, list);
        // Only other nodes get the messages of collectives, and those never wait behind the program's.
        let is_next = lane == Lane::Collective || self.peers.of(group, to).unannounced.is_empty();
        if !(is_next && self.announce(group, id)) {
            self.peers.of(group, to).unannounced.push_back(id);
            self.mark_busy(group, to);
        }
        id
    }

    /// Sends a message whole or offers it, which fixes its place in the order of messages. Returns false if it must wait.
    fn announce(&mut self, group: &Group, id: TransferId) -> bool {
        let Transfer { label: Label { from: to, lane, bytes, .. }, buffer, limit, .. } = self.transfers[id];
        let (allowance, longest) =
            (self.peers.allowance, if group.is_remote(to) { LONGEST_WHOLE } else { EAGER });
        if limit == bytes && bytes <= longest && self.has_credit(group, to, cost(bytes), allowance) {
            return self.send_whole(group, id);
        }
        let address = if limit == bytes { buffer.expose_provenance() as u64 } else { 0 };
        let is_nonblocking = self.transfers.state_of(id).is_some().into();
        let is_offered = (lane == Lane::Collective || self.has_credit(group, to, cost(0), 2 * allowance))
            && self.send_offer(group, id, Offer { len: bytes as u64, address, sender: id, is_nonblocking });
        if is_offered {
            self.transfers[id].stage = Stage::Offered;
            self.peers.of(group, to).spent += cost(0);
        }
        is_offered
    }

    /// The receiver has answered an offer: with its own number if it wants the data.
    pub(super) fn answered(&mut self, group: &Group, id: TransferId, receiver: Option<Token>) {
        let Some(receiver) = receiver else { return self.complete(id) };
        self.transfers[id].stage = Stage::Sending { receiver, is_lent: false };
        self.post_or_queue(group, id);
    }

    /// Counts bytes of an accepted send as gone. Returns whether it has more now.
    pub(super) fn sent(&mut self, id: TransferId, len: usize) -> bool {
        let transfer = &mut self.transfers[id];
        (transfer.moved, self.steps) = (transfer.moved + len, self.steps + 1);
        let has_more = !transfer.cut && transfer.moved < transfer.limit;
        if transfer.cut || transfer.moved == transfer.label.bytes {
            self.complete(id);
        }
        has_more
    }

    /// Posts a transfer's answer or next chunk, and leaves the rest for later turns.
    pub(super) fn post_or_queue(&mut self, group: &Group, id: TransferId) {
        let to = self.transfers[id].label.from;
        if self.post_next(group, id) != Some(false) {
            self.peers.of(group, to).due.push_back(id);
            self.mark_busy(group, to);
        }
    }

    /// Returns whether the transfer has more to post, or `None` if there was no room.
    fn post_next(&mut self, group: &Group, id: TransferId) -> Option<bool> {
        match self.transfers[id] {
            Transfer { stage: Stage::Sending { receiver, .. }, moved, limit, cut, .. }
                if cut || moved < limit =>
            {
                self.send_data(group, id, receiver)
            }
            Transfer { stage: Stage::Answering { sender, accepts }, label, .. } => {
                // A sender that has gone needs no release, and the receive has all that it needs.
                let is_over = self.send_answer(group, id, sender, accepts)
                    || !accepts && group.departure_of(label.from).is_some();
                match is_over.then_some(accepts)? {
                    true => self.transfers[id].stage = Stage::Receiving,
                    false => self.complete(id),
                }
                Some(false)
            }
            _ => Some(false),
        }
    }

    fn mark_busy(&mut self, group: &Group, rank: usize) {
        if !std::mem::replace(&mut self.peers.of(group, rank).is_busy, true) {
            self.busy.push(rank);
        }
    }

    /// Gives each peer a little of what waits for it, so that a full inbox holds up no other.
    pub(super) fn serve_busy_peers(&mut self, group: &Group) -> bool {
        let mut moved = false;
        for index in (0..self.busy.len()).rev() {
            let to = self.busy[index];
            for _ in 0..self.peers.of(group, to).due.len().min(POSTS_PER_TURN) {
                let id = self.peers.of(group, to).due[0];
                let Some(has_more) = self.post_next(group, id) else { break };
                let due = &mut self.peers.of(group, to).due;
                due.pop_front();
                due.extend(has_more.then_some(id));
                moved = true;
            }
            while let Some(&id) = self.peers.of(group, to).unannounced.front()
                && self.announce(group, id)
            {
                self.peers.of(group, to).unannounced.pop_front();
                moved = true;
            }
            let peer = self.peers.of(group, to);
            if peer.due.is_empty() && peer.unannounced.is_empty() {
                peer.is_busy = false;
                self.busy.swap_remove(index);
            }
        }
        moved
    }
}
