//! The receiver's half of the protocol.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::inbox::{Arrival, CELLS, INLINE};
use super::matching::{Early, Found};
use super::transfer::{Offer, Stage, Transfer, kind};
use super::{Endpoint, Filter, cost};
use crate::api::context::Context;
use crate::base::copy::{Way, prepare_to_fill};
use crate::base::label::{Label, Lane, TransferId};
use crate::group::team_segment::Ring;
use crate::group::{Group, REMOTE};
use crate::{Error, Result};

/// The answer to an offer: `ACCEPT` or `RELEASE`, with the two ranks' numbers for the transfer.
#[derive(Clone, Copy)]
pub(super) struct Reply {
    kind: u32,
    sender: TransferId,
    receiver: TransferId,
}

impl Arrival {
    #[inline]
    fn label(&self) -> Label {
        Label {
            from: self.envelope.from as usize,
            tag: self.envelope.word,
            lane: if self.envelope.kind & kind::COLLECTIVE == 0 { Lane::User } else { Lane::Collective },
            bytes: self.envelope.len as usize,
        }
    }
}

impl Endpoint {
    /// Gives the sender of a whole message its credit back.
    #[inline(always)]
    fn refund(&mut self, group: &Group, label: Label) {
        match group.local_rank_of(label.from) {
            REMOTE => self.refund_remote(group, label),
            local_rank => {
                let matched = group.segment.matched(group.local_rank, local_rank);
                matched.store(matched.load(Relaxed) + cost(label.bytes), Relaxed);
            }
        }
    }

    /// Receives a whole message that matches and fits, if one is waiting or is the next thing to arrive,
    /// very soon, in the inbox.
    #[inline(always)]
    pub(crate) fn try_recv(&mut self, context: &Context, into: &mut [u8], filter: Filter) -> Option<Label> {
        let group = &*context.group;
        let may_be_remote = || filter.from.is_none_or(|from| group.is_remote(from));
        let matcher = self.matcher(Lane::User);
        if !matcher.is_empty() {
            match matcher.take_whole(filter, into) {
                Found::Whole(label) => {
                    self.refund(group, label);
                    return Some(label);
                }
                Found::Nothing if !matcher.has_receives() => {}
                _ => return None,
            }
        }
        if group.span.is_some() && may_be_remote() {
            return None;
        }
        let arrival = context.spin(|| {
            self.reader.expect(group);
            self.reader.peek(group)
        })?;
        let label = arrival.label();
        if arrival.envelope.kind != kind::WHOLE || !filter.accepts(label) || label.bytes > into.len() {
            return None;
        }
        // SAFETY: the payload has `label.bytes` bytes until the pop, and they fit.
        unsafe { self.copier.copy(into.as_mut_ptr(), arrival.payload.as_ptr(), label.bytes) };
        self.pop(group, arrival);
        self.refund(group, label);
        Some(label)
    }

    #[inline(always)]
    fn pop(&mut self, group: &Group, arrival: Arrival) {
        #[cold]
        fn warm(group: &Group) {
            if group.rings_to_warm() > 0 {
                group.segment.warm(group.local_rank, Ring::Inbox);
            }
        }
        self.reader.pop(group, arrival);
        if arrival.envelope.len as usize > INLINE && !self.own_ring_is_warm {
            self.own_ring_is_warm = true;
            warm(group);
        }
    }

    /// Starts a receive of elements of `element` bytes, at least 1.
    ///
    /// # Safety
    /// `into` is valid for writes, and otherwise unused, until the transfer is finished or cancelled.
    pub(crate) unsafe fn start_recv(
        &mut self,
        group: &Group,
        into: *mut [u8],
        element: usize,
        filter: Filter,
        owner: usize,
    ) -> TransferId {
        let transfer = Transfer::new(Stage::Posted(filter), into.cast(), into.len(), owner);
        let id = self.transfers.insert(Transfer { element, ..transfer });
        match self.matcher(filter.lane).take_message(filter) {
            Some((label, Early::Short(data))) => self.deliver(group, id, label, &data[..label.bytes]),
            Some((label, Early::Long(data))) => self.deliver(group, id, label, &data),
            Some((label, Early::Offered(offer))) => self.answer(group, id, label, offer),
            None => self.matcher(filter.lane).keep_receive(filter, id),
        }
        id
    }

    /// The first message that a receive with this filter would take.
    pub(crate) fn probe(&mut self, filter: Filter) -> Option<Label> {
        self.matcher(filter.lane).find_message(filter)
    }

    /// A send to oneself never waits, since nobody else could end the wait.
    pub(super) fn send_to_self(&mut self, group: &Group, data: &[u8], tag: u32) -> Result<()> {
        self.arrive_whole(group, Label { from: group.rank, tag, lane: Lane::User, bytes: data.len() }, data)
    }

    fn arrive_whole(&mut self, group: &Group, label: Label, data: &[u8]) -> Result<()> {
        if let Some(id) = self.matcher(label.lane).take_receive(label) {
            self.deliver(group, id, label, data);
        } else if data.len() <= INLINE {
            let mut short = [0; INLINE];
            short[..data.len()].copy_from_slice(data);
            self.matcher(label.lane).keep_message(label, Early::Short(short));
        } else {
            let mut long = Vec::new();
            long.try_reserve_exact(data.len()).map_err(|_| Error::OutOfMemory {
                detail: format!("no memory to hold a message of {} bytes until it is received", data.len()),
            })?;
            long.extend_from_slice(data);
            self.matcher(label.lane).keep_message(label, Early::Long(long.into()));
        }
        Ok(())
    }

    pub(super) fn arrive_offer(&mut self, group: &Group, label: Label, offer: Offer) {
        match self.matcher(label.lane).take_receive(label) {
            Some(id) => self.answer(group, id, label, offer),
            None => self.matcher(label.lane).keep_message(label, Early::Offered(offer)),
        }
    }

    pub(super) fn deliver(&mut self, group: &Group, id: TransferId, label: Label, data: &[u8]) {
        let transfer = &mut self.transfers[id];
        if data.len() <= transfer.limit {
            // SAFETY: whoever started the receive keeps `limit` bytes valid and unused.
            unsafe { self.copier.copy(transfer.buffer, data.as_ptr(), data.len()) };
        }
        (transfer.label, transfer.stage) = (label, Stage::Done);
        self.refund(group, label);
    }

    /// Matches a receive with an offer, and decides how the data will move.
    fn answer(&mut self, group: &Group, id: TransferId, label: Label, offer: Offer) {
        if group.is_remote(label.from) {
            return self.answer_remote(group, id, label, offer);
        }
        let transfer = &mut self.transfers[id];
        (transfer.label, transfer.stage) = (label, Stage::Releasing);
        if (1..=transfer.limit).contains(&label.bytes) {
            prepare_to_fill(transfer.buffer, label.bytes);
            let way = if offer.address == 0 { None } else { self.single_copy.pick(label.bytes) };
            let began = way.map(|_| Instant::now());
            let node = &group.job.node;
            // SAFETY: whoever started the receive keeps `limit` bytes valid and unused.
            let read = || unsafe {
                node.read_from(group.members[label.from], offer.address, transfer.buffer, label.bytes)
            };
            match began.filter(|_| way == Some(Way::Alternative)) {
                Some(began) if read() && group.still_offers(label.from) => {
                    self.single_copy.record(Way::Alternative, began, label.bytes);
                }
                // If the sender has gone, waiting for its chunks will say so.
                Some(_) => {
                    self.single_copy.give_up();
                    transfer.stage = Stage::Filling(None);
                }
                None => transfer.stage = Stage::Filling(began),
            }
        }
        let kind = if matches!(transfer.stage, Stage::Releasing) { kind::RELEASE } else { kind::ACCEPT };
        let reply = Reply { kind, sender: offer.sender as TransferId, receiver: id };
        if !self.send_reply(group, reply) {
            self.replies.push(reply);
        }
    }

    fn send_reply(&mut self, group: &Group, reply: Reply) -> bool {
        let (to, payload) = (self.transfers[reply.receiver].label.from, (&raw const reply.receiver).cast());
        // SAFETY: the payload is a field of `reply`.
        let posted =
            unsafe { self.post(group, to, reply.kind, reply.sender, payload, size_of::<TransferId>()) };
        // A sender that has gone needs no release, and the receive has all that it needs.
        let done = reply.kind == kind::RELEASE && (posted || group.departure_of(to).is_some());
        if done {
            self.transfers[reply.receiver].stage = Stage::Done;
        }
        posted || done
    }

    pub(super) fn send_replies(&mut self, group: &Group) -> bool {
        let mut replies = std::mem::take(&mut self.replies);
        let before = replies.len();
        replies.retain(|&reply| !self.send_reply(group, reply));
        self.replies = replies;
        self.replies.len() < before
    }

    /// Handles what is in the inbox. It stops after a receive completes, because the caller's next
    /// receive can then take its message straight from the inbox, with no copy in between.
    pub(super) fn empty_inbox(&mut self, group: &Group) -> bool {
        for _ in 0..CELLS {
            let Some(arrival) = self.reader.peek(group) else { break };
            let awaited = self.matcher(Lane::User).has_receives();
            if let Err(error) = self.handle(group, arrival) {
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

    fn handle(&mut self, group: &Group, arrival: Arrival) -> Result<()> {
        let (label, id) = (arrival.label(), arrival.envelope.word);
        // SAFETY: the payload is this rank's alone until the cell is popped.
        let payload = unsafe { std::slice::from_raw_parts(arrival.payload.as_ptr(), label.bytes) };
        match arrival.envelope.kind & !kind::COLLECTIVE {
            kind::WHOLE => self.arrive_whole(group, label, payload)?,
            kind::OFFER => {
                let offer: Offer = bytemuck::pod_read_unaligned(payload);
                self.arrive_offer(group, Label { bytes: offer.len as usize, ..label }, offer);
            }
            kind::ACCEPT => {
                self.transfers[id].stage = Stage::Streaming(bytemuck::pod_read_unaligned(payload));
                self.streaming.push(id);
            }
            kind::RELEASE => self.transfers[id].stage = Stage::Done,
            kind::CHUNK => self.fill(id, payload),
            _ => (self.transfers[id].cut, self.transfers[id].stage) = (true, Stage::Done),
        }
        Ok(())
    }

    fn fill(&mut self, id: TransferId, chunk: &[u8]) {
        let transfer = &mut self.transfers[id];
        assert!(chunk.len() <= transfer.limit - transfer.moved, "a chunk overruns its receive");
        // SAFETY: whoever started the receive keeps `limit` bytes valid and unused.
        unsafe {
            self.copier.for_filling(transfer.label.bytes).copy(
                transfer.buffer.add(transfer.moved),
                chunk.as_ptr(),
                chunk.len(),
            )
        };
        transfer.moved += chunk.len();
        if transfer.moved == transfer.label.bytes {
            if let Stage::Filling(Some(began)) = transfer.stage {
                self.single_copy.record(Way::Usual, began, transfer.moved);
            }
            transfer.stage = Stage::Done;
        }
    }
}
