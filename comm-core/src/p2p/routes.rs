//! Carries the steps of the protocol: in cells of an inbox to a rank of this node, and in frames to any other.

use std::ptr::{NonNull, slice_from_raw_parts};
use std::sync::atomic::Ordering::Relaxed;

use super::matching::Early;
use super::peers::cost;
use super::transfer::{Offer, Stage, Transfer};
use super::{EAGER, Endpoint};
use crate::base::copy::SINGLE_COPY_FROM;
use crate::base::label::{Label, Lane, TransferId};
use crate::group::{Group, REMOTE, Span};
use crate::net::{Claim, Completion, Frame, LockedLink, Owner, Token};
use crate::progress::ListId;
use crate::shm::inbox::{self, Arrival, CELLS, Envelope, INLINE};
use crate::shm::team_segment::Ring;
use crate::{Error, Result};

/// The kinds of cell. A long message goes `OFFER`, `ACCEPT`, `CHUNK`..., or `OFFER`, `RELEASE`.
pub(super) mod kind {
    /// A whole message. The word is its tag.
    pub(crate) const WHOLE: u16 = 0;
    /// An [`Offer`](super::Offer). The word is the message's tag.
    pub(crate) const OFFER: u16 = 1;
    /// Send the data. The word is the sender's transfer, the payload the receiver's.
    pub(crate) const ACCEPT: u16 = 2;
    /// The receiver has read the data itself or does not want it. The word is the sender's transfer.
    pub(crate) const RELEASE: u16 = 3;
    /// The next bytes. The word is the receiver's transfer.
    pub(crate) const CHUNK: u16 = 4;
    /// The sender cannot get the next bytes. The word is the receiver's transfer.
    pub(crate) const CUT: u16 = 5;
    /// The first bytes, straight after the offer. They are dropped unless a receive was waiting for that.
    pub(crate) const AHEAD: u16 = 6;
    /// Like [`ACCEPT`], from a receive that takes those.
    pub(crate) const ACCEPT_REST: u16 = 7;
}

impl Arrival {
    #[inline]
    pub(super) fn label(&self) -> Label {
        let Envelope { from, word, len, contents, .. } = self.envelope;
        Label { from: from as usize, tag: word, lane: Lane::User, contents, bytes: len as usize }
    }
}

fn memory(start: *mut u8, len: usize) -> NonNull<[u8]> {
    NonNull::slice_from_raw_parts(NonNull::new(start).unwrap_or(NonNull::dangling()), len)
}

/// Runs `lend` with the link and the team's name, unless the team may lend it no more memory. Its
/// transfers then stay as they are, and whoever waits for them finds the team failed.
#[inline]
fn with_link<R>(group: &Group, lend: impl FnOnce(&mut LockedLink, u64) -> R) -> Option<R> {
    let span = group.span.as_ref()?;
    let mut link = span.network.lock();
    link.is_open(span.id).then(|| lend(&mut link, span.id))
}

/// What goes out. Each call returns false or `None` if the inbox has no room; a link takes everything.
impl Endpoint {
    /// # Safety
    /// `data` is valid, and no longer than `inbox::longest_payload`.
    #[inline(always)]
    unsafe fn post(
        &mut self,
        group: &Group,
        local_rank: usize,
        kind: u16,
        (word, contents): (u32, u16),
        data: *const [u8],
    ) -> bool {
        let (payload, len) = (data.cast(), data.len());
        if len > INLINE && !self.writers[local_rank].1 {
            self.warm(group, local_rank);
        }
        let envelope = Envelope { kind, contents, from: group.rank as u32, word, len: len as u32 };
        // SAFETY: the caller's promise.
        unsafe { inbox::post(&group.segment, local_rank, envelope, payload, &self.writers[local_rank].0) }
    }

    #[cold]
    fn warm(&mut self, group: &Group, local_rank: usize) {
        self.writers[local_rank].1 = true;
        if self.rings_to_warm > 0 {
            self.rings_to_warm -= 1;
            group.segment.warm(local_rank, Ring::Inbox);
        }
    }

    /// Whether `cost` more would keep what is unmatched at a rank within `limit`.
    pub(super) fn has_credit(&mut self, group: &Group, to: usize, cost: u64, limit: u64) -> bool {
        match (group.local_rank_of(to), &group.span) {
            // A rank that only sends has no other occasion to read the credit that has come back.
            (REMOTE, Some(span)) => {
                self.peers.of(group, to).can_spend(cost, limit)
                    || self.progress_remote(group, span, true)
                        && self.peers.of(group, to).can_spend(cost, limit)
            }
            (local_rank, _) => self.has_credit_on_node(group, local_rank, cost, limit),
        }
    }

    #[inline(always)]
    pub(super) fn has_credit_on_node(
        &mut self,
        group: &Group,
        local_rank: usize,
        cost: u64,
        limit: u64,
    ) -> bool {
        let peer = &mut self.peers.on_node[local_rank];
        peer.can_spend(cost, limit) || {
            // Only a limit hangs on this value, no data, so it needs no ordering.
            peer.refunded = group.segment.matched(local_rank, group.local_rank).load(Relaxed);
            peer.can_spend(cost, limit)
        }
    }

    /// Gives credit back with the next message to its rank, or now if more than `owed` has come together.
    pub(super) fn refund_remote(&mut self, group: &Group, to: usize, cost: u64, owed: u64) {
        let peer = self.peers.of(group, to);
        peer.matched += cost;
        if peer.matched - peer.reported > owed {
            let (from, matched) = (group.rank as u64, peer.matched);
            peer.reported = matched;
            with_link(group, |link, team| {
                link.tell(group.members[to], Frame::Credit { team, from, matched })
            });
        }
    }

    /// # Safety
    /// `data` is valid, and no longer than `EAGER`. `to` is a local rank.
    #[inline(always)]
    pub(super) unsafe fn post_whole(
        &mut self,
        group: &Group,
        to: usize,
        tag: (u32, u16),
        data: *const [u8],
    ) -> bool {
        // SAFETY: the caller's promise; the smallest ring takes a payload of `EAGER` bytes.
        let is_posted = unsafe { self.post(group, to, kind::WHOLE, tag, data) };
        self.peers.on_node[to].spent += if is_posted { cost(data.len()) } else { 0 };
        is_posted
    }

    pub(super) fn send_whole(&mut self, group: &Group, id: TransferId) -> bool {
        let Transfer { label: label @ Label { from: to, bytes, .. }, buffer, .. } = self.transfers[id];
        if let local_rank @ ..REMOTE = group.local_rank_of(to) {
            // SAFETY: whoever started the send keeps the bytes valid.
            let is_posted = unsafe {
                self.post_whole(
                    group,
                    local_rank,
                    (label.tag, label.contents),
                    slice_from_raw_parts(buffer, bytes),
                )
            };
            if is_posted {
                self.complete(id);
            }
            return is_posted;
        }
        let peer = self.peers.of(group, to);
        peer.spent += cost(bytes);
        let matched = if peer.reported == peer.matched { 0 } else { peer.matched };
        peer.reported = peer.matched;
        self.lend(group, id, |link, team| {
            let frame = Frame::Whole { team, from: group.rank as u64, tag: label.wire_tag(), matched };
            // SAFETY: likewise, until it is done or the team has failed, which withdraws the request.
            unsafe {
                link.send(group.members[to], memory(buffer, bytes), Owner::Transfer(team, id), |_, _| frame)
            }
        });
        true
    }

    fn lend(
        &mut self,
        group: &Group,
        id: TransferId,
        start: impl FnOnce(&mut LockedLink, u64) -> Option<Token>,
    ) {
        match with_link(group, start) {
            Some(Some(request)) => self.transfers[id].stage = Stage::Lent(request),
            Some(None) => self.complete(id),
            None => self.transfers[id].stage = Stage::Offered,
        }
    }

    /// Makes a transfer of a non-blocking one-sided call, which `start` starts for the owner that it is given.
    pub(crate) fn start_one_sided(
        &mut self,
        group: &Group,
        (rank, list): (usize, ListId),
        start: impl FnOnce(&mut LockedLink, Owner) -> Option<Token>,
    ) -> TransferId {
        let label = Label { from: rank, ..Label::default() };
        let id = self.transfers.insert(Transfer::new(label, std::ptr::null_mut(), 0, 0), Some(list));
        self.lend(group, id, |link, team| start(link, Owner::Transfer(team, id)));
        id
    }

    pub(super) fn withdraw(&mut self, group: &Group, request: Token) {
        let Some(span) = &group.span else { return };
        let mut link = span.network.lock();
        link.withdraw(request);
        self.withdrawn.extend(span.has_completions.load(Relaxed).then_some(request));
    }

    pub(super) fn send_offer(&mut self, group: &Group, id: TransferId, offer: Offer) -> bool {
        let label = self.transfers[id].label;
        if let local_rank @ ..REMOTE = group.local_rank_of(label.from) {
            let payload = bytemuck::bytes_of(&offer);
            // SAFETY: the payload is short.
            let is_posted =
                unsafe { self.post(group, local_rank, kind::OFFER, (label.tag, label.contents), payload) };
            if is_posted
                && offer.address != 0
                && (EAGER + 1..SINGLE_COPY_FROM).contains(&label.bytes)
                && group.job.spins
            {
                self.send_ahead(group, local_rank, id);
            }
            return is_posted;
        }
        let (from, tag, len, transfer) = (group.rank as u64, label.wire_tag(), offer.len, id.into());
        with_link(group, |link, team| {
            link.tell(group.members[label.from], Frame::Offer { team, from, tag, len, transfer })
        });
        true
    }

    /// Short chunks let the receiver begin early. A scope's sends mostly cross others, so its receiver is busy anyway.
    fn chunk_size(&mut self, group: &Group, id: TransferId) -> usize {
        let total =
            if self.transfers.state_of(id).is_some() { usize::MAX } else { self.transfers[id].label.bytes };
        group.job.piece_size(total).min(inbox::longest_payload(group.segment.layout.ring_size))
    }

    /// Fills the time until an offer is answered. Some of the message is always left.
    fn send_ahead(&mut self, group: &Group, local_rank: usize, id: TransferId) {
        let (buffer, len) = (self.transfers[id].buffer, self.chunk_size(group, id).min(EAGER));
        for start in (0..EAGER / len).map(|piece| piece * len) {
            let piece = slice_from_raw_parts(buffer.wrapping_add(start), len);
            // SAFETY: whoever started the send keeps its bytes valid, and they are more than `EAGER`.
            if !unsafe { self.post(group, local_rank, kind::AHEAD, (0, 0), piece) } {
                break;
            }
            self.transfers[id].moved += len;
        }
    }

    pub(super) fn send_answer(
        &mut self,
        group: &Group,
        id: TransferId,
        sender: TransferId,
        accepts: bool,
    ) -> bool {
        let Transfer { label, buffer, takes_ahead, .. } = self.transfers[id];
        if let local_rank @ ..REMOTE = group.local_rank_of(label.from) {
            let kind = match (accepts, takes_ahead) {
                (true, true) => kind::ACCEPT_REST,
                (true, false) => kind::ACCEPT,
                (false, _) => kind::RELEASE,
            };
            // SAFETY: the payload is `id`.
            return unsafe { self.post(group, local_rank, kind, (sender, 0), bytemuck::bytes_of(&id)) };
        }
        let (to, from, transfer) = (group.members[label.from], group.rank as u64, sender.into());
        with_link(group, |link, team| {
            if accepts {
                let (into, owner) = (memory(buffer, label.bytes), Owner::Transfer(team, id));
                // SAFETY: as in `send_whole`, and the message fits.
                unsafe {
                    link.ask(to, into, owner, |request| Frame::Accept { team, from, transfer, request })
                };
            } else {
                link.tell(to, Frame::Release { team, from, transfer });
            }
        });
        true
    }

    /// Sends a chunk of an accepted message, or lends the link all that there is of it. Returns whether it has more now.
    pub(super) fn send_data(&mut self, group: &Group, id: TransferId, receiver: Token) -> Option<bool> {
        let Transfer { label, buffer, limit, moved, cut, .. } = self.transfers[id];
        let data = buffer.wrapping_add(moved);
        if let local_rank @ ..REMOTE = group.local_rank_of(label.from) {
            let len = self.chunk_size(group, id).min(limit - moved);
            let kind = if cut { kind::CUT } else { kind::CHUNK };
            // SAFETY: whoever started the send keeps the bytes from `moved` to `limit` valid.
            return unsafe {
                self.post(
                    group,
                    local_rank,
                    kind,
                    (receiver as TransferId, 0),
                    slice_from_raw_parts(data, len),
                )
            }
            .then(|| self.sent(id, len));
        }
        let (to, request) = (group.members[label.from], receiver);
        let lent = with_link(group, |link, team| match cut {
            true => {
                link.tell(to, Frame::Cut { request });
                None
            }
            // SAFETY: as in `send_whole`, for the bytes from `moved` to `limit`.
            false => unsafe {
                link.send(to, memory(data, limit - moved), Owner::Transfer(team, id), |_, _| Frame::Data {
                    request,
                })
            },
        });
        self.transfers[id].stage = Stage::Sending { receiver, is_lent: lent != Some(None) };
        Some(lent == Some(None) && self.sent(id, limit - moved))
    }
}

/// What comes in.
impl Endpoint {
    #[inline(always)]
    pub(super) fn pop(&mut self, group: &Group, arrival: Arrival) {
        #[cold]
        fn warm(group: &Group) {
            if group.segment.rings_to_warm() > 0 {
                group.segment.warm(group.local_rank, Ring::Inbox);
            }
        }
        self.reader.pop(&group.segment, arrival);
        if arrival.envelope.len as usize > INLINE && !self.own_ring_is_warm {
            self.own_ring_is_warm = true;
            warm(group);
        }
    }

    /// Handles what is in the inbox. It stops after the last receive completes, because the caller's next
    /// receive can then take its message straight from the inbox, with no copy in between.
    pub(super) fn empty_inbox(&mut self, group: &Group) -> bool {
        for _ in 0..CELLS {
            let Some(arrival) = self.reader.peek(&group.segment) else { break };
            let awaited = self.matcher(Lane::User).has_receives();
            if let Err(error) = self.read_cell(group, arrival) {
                group.fail(error);
                break;
            }
            self.pop(group, arrival);
            if awaited && !self.matcher(Lane::User).has_receives() {
                break;
            }
        }
        true
    }

    #[inline(always)]
    fn read_cell(&mut self, group: &Group, arrival: Arrival) -> Result<()> {
        let (label, id) = (arrival.label(), arrival.envelope.word);
        // SAFETY: the payload is this rank's alone until the cell is popped.
        let payload = unsafe { std::slice::from_raw_parts(arrival.payload.as_ptr(), label.bytes) };
        match arrival.envelope.kind {
            kind::WHOLE => self.arrive_whole(group, label, payload)?,
            kind::OFFER => {
                let offer: Offer = bytemuck::pod_read_unaligned(payload);
                self.arrive_offer(group, Label { bytes: offer.len as usize, ..label }, offer);
            }
            kind @ (kind::ACCEPT | kind::ACCEPT_REST) => {
                self.transfers[id].moved *= usize::from(kind == kind::ACCEPT_REST);
                self.answered(group, id, Some(bytemuck::pod_read_unaligned::<TransferId>(payload).into()))
            }
            kind::AHEAD => {
                self.peers.of(group, label.from).takes_ahead.into_iter().for_each(|id| self.fill(id, payload))
            }
            kind::RELEASE => self.answered(group, id, None),
            kind::CHUNK => self.fill(id, payload),
            _ => {
                self.transfers[id].cut = true;
                self.complete(id);
            }
        }
        Ok(())
    }

    /// Reads what has come for the team. If it `polls`, it does that first, unless another thread is doing so.
    pub(super) fn progress_remote(&mut self, group: &Group, span: &Span, polls: bool) -> bool {
        let (attended, mut moved) = (polls.then(|| span.network.attend()).flatten(), false);
        let polls = attended.is_some();
        let must_look = || span.has_completions.load(Relaxed).then(|| span.network.lock());
        let Some(mut link) = attended.or_else(must_look) else { return false };
        if polls {
            let (transfers, matchers) = (&mut self.transfers, &mut self.matchers);
            let mut receive = |label: Label| {
                let id = matchers[label.lane as usize]
                    .take_receive_if(label, |id| label.bytes <= transfers[id].limit)?;
                let transfer = &mut transfers[id];
                (transfer.label, transfer.stage, transfer.owes_credit) = (label, Stage::Receiving, true);
                Some((id, memory(transfer.buffer, 0).cast()))
            };
            (moved, self.turns_since_poll) =
                (link.poll(Some(Claim { team: span.id, receive: &mut receive })), 0);
        }
        if !span.has_completions.load(Relaxed) {
            return moved;
        }
        let mut completions = std::mem::take(&mut self.completions);
        link.take_completions(span.id, &mut completions);
        drop(link);
        if let Err(error) =
            completions.drain(..).try_for_each(|completion| self.read_completion(group, completion))
        {
            group.fail(error);
        }
        self.completions = completions;
        if !self.withdrawn.is_empty() {
            self.withdrawn = Default::default();
        }
        true
    }

    fn read_completion(&mut self, group: &Group, completion: Completion) -> Result<()> {
        match completion {
            Completion::Whole(label, data) => {
                if !self.try_deliver(group, label, &data) {
                    self.keep(group, label, Early::Long(data.into()));
                }
            }
            Completion::Offer(label, sender) => {
                let offer = Offer { len: label.bytes as u64, address: 0, sender, is_nonblocking: 0 };
                self.arrive_offer(group, label, offer);
            }
            Completion::Answer(from, id, request) => {
                let is_due = |transfer: &Transfer| {
                    matches!(transfer.stage, Stage::Offered) && transfer.label.from == from
                };
                if !self.transfers.get(id).is_some_and(is_due) {
                    return Err(Error::unusable(format!(
                        "rank {from} answered a message that was not offered to it"
                    )));
                }
                self.answered(group, id, request);
            }
            Completion::Credit(from, matched) => self.peers.of(group, from).refunded = matched,
            Completion::Done(id, request, cut) if !self.withdrawn.contains(&request) => {
                let transfer = &mut self.transfers[id];
                if let Stage::Sending { is_lent, .. } = &mut transfer.stage {
                    *is_lent = false;
                    let len = transfer.limit - transfer.moved;
                    self.sent(id, len);
                    return Ok(());
                }
                transfer.cut = cut;
                if let &mut Transfer { owes_credit: true, label, .. } = transfer {
                    self.refund(group, label.from, cost(label.bytes));
                }
                self.complete(id);
            }
            Completion::Done(..) => {}
        }
        Ok(())
    }
}
