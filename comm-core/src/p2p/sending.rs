//! The sender's half of the protocol.

use std::sync::atomic::Ordering::Relaxed;

use super::inbox::{self, Envelope, INLINE};
use super::transfer::{Offer, Stage, Transfer, kind};
use super::{EAGER, Endpoint, Peer, allowance, cost};
use crate::Result;
use crate::base::copy::piece_size;
use crate::base::label::{Label, Lane, TransferId};
use crate::group::team_segment::Ring;
use crate::group::{Group, REMOTE};

impl Lane {
    #[inline(always)]
    fn mark(self, kind: u32) -> u32 {
        if self == Self::User { kind } else { kind | kind::COLLECTIVE }
    }
}

impl Endpoint {
    /// Puts a cell in `to`'s inbox, if there is room.
    ///
    /// # Safety
    /// `payload` is valid for `len` bytes, which is at most `inbox::longest_payload`.
    #[inline(always)]
    pub(super) unsafe fn post(
        &mut self,
        group: &Group,
        to: usize,
        kind: u32,
        word: u32,
        payload: *const u8,
        len: usize,
    ) -> bool {
        if len > INLINE && !self.peers[to].has_used_ring {
            self.warm(group, to);
        }
        let envelope = Envelope { kind, from: group.rank as u32, word, len: len as u32 };
        let Peer { local_rank, writer, .. } = &self.peers[to];
        // SAFETY: the caller's promise.
        unsafe { inbox::post(group, *local_rank, envelope, payload, writer) }
    }

    #[cold]
    fn warm(&mut self, group: &Group, to: usize) {
        self.peers[to].has_used_ring = true;
        if self.rings_to_warm > 0 {
            self.rings_to_warm -= 1;
            group.segment.warm(self.peers[to].local_rank, Ring::Inbox);
        }
    }

    #[inline(always)]
    fn has_credit(&mut self, group: &Group, to: usize, len: usize) -> bool {
        let peer = &mut self.peers[to];
        let wanted = peer.spent + cost(len);
        len <= EAGER
            && (wanted <= peer.credit || {
                // Only a limit hangs on this value, no data, so it needs no ordering.
                peer.credit =
                    group.segment.matched(peer.local_rank, group.local_rank).load(Relaxed) + allowance(group);
                wanted <= peer.credit
            })
    }

    /// # Safety
    /// `data` is valid for `len` bytes, for which there is credit.
    #[inline(always)]
    unsafe fn post_whole(
        &mut self,
        group: &Group,
        to: usize,
        (tag, lane): (u32, Lane),
        data: *const u8,
        len: usize,
    ) -> bool {
        // SAFETY: the caller's promise; the smallest ring takes a payload of `EAGER` bytes.
        let posted = unsafe { self.post(group, to, lane.mark(kind::WHOLE), tag, data, len) };
        self.peers[to].spent += if posted { cost(len) } else { 0 };
        posted
    }

    /// Sends a short message to another rank of this node if nothing stands in its way.
    #[inline(always)]
    pub(crate) fn try_send(&mut self, group: &Group, data: &[u8], to: usize, tag: u32) -> bool {
        to != group.rank && self.peers[to].local_rank != REMOTE && self.peers[to].queue.is_empty()
            && self.has_credit(group, to, data.len())
            // SAFETY: `data` is a slice, and there is credit.
            && unsafe { self.post_whole(group, to, (tag, Lane::User), data.as_ptr(), data.len()) }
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
        owner: usize,
    ) -> Result<Option<TransferId>> {
        if to == group.rank {
            return self.send_to_self(group, data, tag).map(|()| None);
        }
        let transfer = Transfer::new(Stage::Queued, data.as_ptr().cast_mut(), data.len(), owner);
        Ok(Some(self.enqueue(group, transfer, Label { from: to, tag, lane, bytes: data.len() })))
    }

    /// Starts a send to another rank whose data comes in pieces, through [`supply`](Self::supply).
    pub(crate) fn start_send_in_pieces(
        &mut self,
        group: &Group,
        len: usize,
        to: usize,
        (tag, lane): (u32, Lane),
    ) -> TransferId {
        let transfer = Transfer::new(Stage::Queued, std::ptr::dangling_mut(), 0, 0);
        self.enqueue(group, transfer, Label { from: to, tag, lane, bytes: len })
    }

    /// The offset from which such a send needs its next piece, if it needs one now.
    pub(crate) fn wanted_piece(&self, id: TransferId) -> Option<usize> {
        let transfer = &self.transfers[id];
        let is_accepted =
            matches!(transfer.stage, Stage::Streaming(_) | Stage::Feeding { is_lent: false, .. });
        let starved = is_accepted && transfer.moved == transfer.limit;
        (starved && !transfer.cut).then_some(transfer.moved)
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
        if let Stage::Feeding { request, .. } = transfer.stage {
            self.stream_remote(group, id, request);
        }
    }

    fn enqueue(&mut self, group: &Group, transfer: Transfer, label: Label) -> TransferId {
        let (id, to) = (self.transfers.insert(Transfer { label, ..transfer }), label.from);
        if self.peers[to].local_rank == REMOTE {
            self.announce_remote(group, id);
        } else if !(self.peers[to].queue.is_empty() && self.announce(group, id)) {
            if !self.backlogged.contains(&to) {
                self.backlogged.push(to);
            }
            self.peers[to].queue.push_back(id);
        }
        id
    }

    /// Posts a send's first cell, which fixes its place in the order of messages.
    fn announce(&mut self, group: &Group, id: TransferId) -> bool {
        let Transfer { label: Label { from: to, tag, lane, bytes }, buffer, limit, .. } = self.transfers[id];
        let (posted, stage) = if limit == bytes && self.has_credit(group, to, bytes) {
            // SAFETY: whoever started the send keeps `limit` bytes valid.
            (unsafe { self.post_whole(group, to, (tag, lane), buffer, bytes) }, Stage::Done)
        } else {
            let address = if limit == bytes { buffer.expose_provenance() as u64 } else { 0 };
            let offer = Offer { len: bytes as u64, address, sender: id.into() };
            // SAFETY: the payload is `offer`.
            (
                unsafe {
                    self.post(
                        group,
                        to,
                        lane.mark(kind::OFFER),
                        tag,
                        (&raw const offer).cast(),
                        size_of::<Offer>(),
                    )
                },
                Stage::Offered,
            )
        };
        if posted {
            self.transfers[id].stage = stage;
        }
        posted
    }

    pub(super) fn announce_queued(&mut self, group: &Group) -> bool {
        let (mut backlogged, mut moved) = (std::mem::take(&mut self.backlogged), false);
        backlogged.retain(|&to| {
            while self.peers[to].queue.front().copied().is_some_and(|id| self.announce(group, id)) {
                self.peers[to].queue.pop_front();
                moved = true;
            }
            !self.peers[to].queue.is_empty()
        });
        self.backlogged = backlogged;
        moved
    }

    /// Sends one chunk of each accepted message, so that a full inbox holds up no other.
    pub(super) fn stream(&mut self, group: &Group) -> bool {
        let (mut streaming, mut moved) = (std::mem::take(&mut self.streaming), false);
        let longest = inbox::longest_payload(group.segment.layout.ring_size);
        streaming.retain(|&id| {
            let Transfer {
                stage: Stage::Streaming(receiver), label, buffer, limit, moved: sent, cut, ..
            } = self.transfers[id]
            else {
                return false;
            };
            let len = piece_size(label.bytes).min(longest).min(limit - sent);
            let kind = if cut { kind::CUT } else { kind::CHUNK };
            // SAFETY: whoever started the send keeps the bytes from `sent` to `limit` valid.
            let mut post =
                || unsafe { self.post(group, label.from, kind, receiver, buffer.wrapping_add(sent), len) };
            if (len == 0 && !cut) || !post() {
                return true;
            }
            moved = true;
            let transfer = &mut self.transfers[id];
            transfer.moved += len;
            let done = cut || transfer.moved == label.bytes;
            if done {
                transfer.stage = Stage::Done;
            }
            !done
        });
        self.streaming = streaming;
        moved
    }
}
