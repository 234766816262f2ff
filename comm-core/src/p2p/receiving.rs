//! The receiver's half of the protocol.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::matching::{Early, Found};
use super::peers::cost;
use super::routes::kind;
use super::transfer::{Allocate, Offer, Stage, Transfer};
use super::{EAGER, Endpoint, Filter};
use crate::base::copy::{Way, prepare_to_fill};
use crate::base::label::{Label, Lane, TransferId};
use crate::group::Group;
use crate::progress::{Caller, ListId};
use crate::shm::inbox::INLINE;
use crate::{Error, Result};

/// How often a receiver looks whether the sender of a non-blocking call has come to wait, for some microseconds in all.
const LOOKS_FOR_SENDER: usize = 200;

impl Endpoint {
    /// Receives a whole message that matches and fits, if one is waiting or is the next thing to arrive,
    /// very soon, in the inbox.
    #[inline(always)]
    pub(crate) fn try_recv(&mut self, caller: &Caller, into: &mut [u8], filter: Filter) -> Option<Label> {
        let group = &*caller.group;
        let matcher = self.matcher(Lane::User);
        if !matcher.is_empty() {
            match matcher.take_whole(filter, into) {
                Found::Whole(label) => {
                    self.release(group, label.from, cost(label.bytes));
                    return Some(label);
                }
                Found::Nothing if !matcher.has_receives() => {}
                _ => return None,
            }
        }
        if group.span.is_some() && filter.from.is_none_or(|from| group.is_remote(from)) {
            return None;
        }
        let arrival = caller.spin(|| {
            self.reader.expect(&group.segment, 0);
            self.reader.peek(&group.segment)
        })?;
        let label = arrival.label();
        if arrival.envelope.kind != kind::WHOLE || !filter.accepts(label) || label.bytes > into.len() {
            return None;
        }
        // SAFETY: the payload has `label.bytes` bytes until the pop, and they fit.
        unsafe { self.copier.copy(into.as_mut_ptr(), arrival.payload.as_ptr(), label.bytes) };
        self.pop(group, arrival);
        self.refund(group, label.from, cost(label.bytes));
        Some(label)
    }

    /// Starts a receive of elements of `element` bytes, at least 1.
    ///
    /// # Safety
    /// `into` is valid for writes, and otherwise unused, until the transfer is finished or cancelled.
    #[inline(always)]
    pub(crate) unsafe fn start_recv(
        &mut self,
        group: &Group,
        into: *mut [u8],
        element: usize,
        filter: Filter,
        list: Option<ListId>,
    ) -> TransferId {
        // SAFETY: the caller's promise.
        unsafe { self.start_recv_with(group, (into, None), element, filter, list) }
    }

    /// Likewise. With a function to `allocate`, `into` is empty and its address is that function's argument.
    ///
    /// # Safety
    /// As for [`start_recv`](Self::start_recv), which goes for that argument and the function's result too.
    #[inline(always)]
    pub(crate) unsafe fn start_recv_with(
        &mut self,
        group: &Group,
        (into, allocate): (*mut [u8], Option<Allocate>),
        element: usize,
        filter: Filter,
        list: Option<ListId>,
    ) -> TransferId {
        let label = Label { from: filter.from.unwrap_or(0), lane: filter.lane, ..Label::default() };
        let mut transfer = Transfer::new(label, into.cast(), into.len(), element);
        (transfer.allocate, transfer.is_from_any) = (allocate, filter.from.is_none());
        let id = self.transfers.insert(transfer, list);
        if !(self.matcher(filter.lane).has_messages() && self.take_early(group, id, filter)) {
            self.transfers[id].stage = Stage::Posted(self.matcher(filter.lane).keep_receive(filter, id));
            if filter.lane == Lane::User {
                self.missed(group, filter.from);
            }
        }
        id
    }

    /// Gives a new receive the first message that waits for it, and says whether there was one.
    #[inline(never)]
    fn take_early(&mut self, group: &Group, id: TransferId, filter: Filter) -> bool {
        let Some((label, message)) = self.matcher(filter.lane).take_message(filter) else { return false };
        self.release(group, label.from, message.cost(label));
        match message {
            Early::Short(data) => self.deliver(id, label, &data[..label.bytes]),
            Early::Long(data) => self.deliver(id, label, &data),
            Early::Offered(offer) => self.answer(group, id, label, offer),
        }
        true
    }

    /// The first message that a receive with this filter would take.
    pub(crate) fn probe(&mut self, group: &Group, filter: Filter) -> Option<Label> {
        let found = self.matcher(filter.lane).find_message(filter);
        if found.is_none() && filter.lane == Lane::User {
            self.missed(group, filter.from);
        }
        found
    }

    #[inline(always)]
    pub(super) fn arrive_whole(&mut self, group: &Group, label: Label, data: &[u8]) -> Result<()> {
        if self.try_deliver(group, label, data) { Ok(()) } else { self.keep_whole(group, label, data) }
    }

    #[inline(never)]
    fn keep_whole(&mut self, group: &Group, label: Label, data: &[u8]) -> Result<()> {
        let message = if data.len() <= INLINE {
            let mut short = [0; INLINE];
            short[..data.len()].copy_from_slice(data);
            Early::Short(short)
        } else {
            let mut long = Vec::new();
            long.try_reserve_exact(data.len()).map_err(|_| Error::OutOfMemory {
                detail: format!("no memory to hold a message of {} bytes until it is received", data.len()),
            })?;
            long.extend_from_slice(data);
            Early::Long(long.into())
        };
        self.keep(group, label, message);
        Ok(())
    }

    /// Gives a whole message to its receive, if one waits.
    #[inline(always)]
    pub(super) fn try_deliver(&mut self, group: &Group, label: Label, data: &[u8]) -> bool {
        let Some(id) = self.matcher(label.lane).take_receive(label) else { return false };
        self.deliver(id, label, data);
        self.refund(group, label.from, cost(label.bytes));
        true
    }

    pub(super) fn arrive_offer(&mut self, group: &Group, label: Label, offer: Offer) {
        self.peers.of(group, label.from).takes_ahead = None;
        let Some(id) = self.matcher(label.lane).take_receive(label) else {
            return self.keep(group, label, Early::Offered(offer));
        };
        self.refund(group, label.from, cost(0));
        self.transfers[id].takes_ahead = true;
        self.answer(group, id, label, offer);
    }

    pub(super) fn keep(&mut self, group: &Group, label: Label, message: Early) {
        self.hold(group, label, message.cost(label));
        self.matcher(label.lane).keep_message(label, message);
    }

    #[inline(always)]
    fn deliver(&mut self, id: TransferId, label: Label, data: &[u8]) {
        let transfer = &mut self.transfers[id];
        transfer.match_with(label);
        if data.len() <= transfer.limit {
            // SAFETY: whoever started the receive keeps `limit` bytes valid and unused.
            unsafe { self.copier.copy(transfer.buffer, data.as_ptr(), data.len()) };
        }
        self.complete(id);
    }

    /// Matches a receive with an offer.
    fn answer(&mut self, group: &Group, id: TransferId, label: Label, offer: Offer) {
        self.transfers[id].match_with(label);
        let accepts = (1..=self.transfers[id].limit).contains(&label.bytes)
            && (group.is_remote(label.from) || !self.read_from_sender(group, id, offer));
        if accepts && self.transfers[id].takes_ahead {
            self.peers.of(group, label.from).takes_ahead = Some(id);
        }
        self.transfers[id].stage = Stage::Answering { sender: offer.sender, accepts };
        self.post_or_queue(group, id);
    }

    /// Reads a message in one copy, if that is the faster way or its sender is busy with other things.
    fn read_from_sender(&mut self, group: &Group, id: TransferId, offer: Offer) -> bool {
        let Transfer { buffer, label: Label { from, bytes, .. }, .. } = self.transfers[id];
        prepare_to_fill(buffer, bytes);
        if offer.address == 0 || !self.single_copy.is_allowed() {
            return false;
        }
        let is_waiting = |_| {
            std::hint::spin_loop();
            group.segment.member(group.local_rank_of(from)).is_waiting.0.load(Relaxed)
        };
        let is_away = offer.is_nonblocking != 0 && bytes > EAGER && !(0..LOOKS_FOR_SENDER).any(is_waiting);
        let way = if is_away { None } else { self.single_copy.pick(bytes) };
        let began = way.map(|_| Instant::now());
        if !is_away && way != Some(Way::Alternative) {
            self.timed = self.timed.or(began.map(|began| (id, began, 0)));
            return false;
        }
        // SAFETY: whoever started the receive keeps `limit` bytes valid and unused.
        let is_read = unsafe { group.job.node.read_from(group.members[from], offer.address, buffer, bytes) }
            && group.still_offers(from);
        match began {
            // If the sender has gone, waiting for its chunks will say so.
            _ if !is_read => self.single_copy.give_up(),
            Some(began) => self.single_copy.record(Way::Alternative, began, bytes),
            None => {}
        }
        is_read
    }

    pub(super) fn fill(&mut self, id: TransferId, chunk: &[u8]) {
        let transfer = &mut self.transfers[id];
        assert!(chunk.len() <= transfer.limit - transfer.moved, "a chunk overruns its receive");
        let (into, total) = (transfer.buffer.wrapping_add(transfer.moved), transfer.label.bytes);
        // SAFETY: whoever started the receive keeps `limit` bytes valid and unused.
        unsafe { self.copier.fill(into, chunk.as_ptr(), chunk.len(), total) };
        (transfer.moved, self.steps) = (transfer.moved + chunk.len(), self.steps + 1);
        self.timed.iter_mut().for_each(|(.., all)| *all += chunk.len());
        if transfer.moved == total {
            if let Some((_, began, all)) = self.timed.take_if(|timed| timed.0 == id) {
                // Messages whose chunks come in turns share the time.
                let others = began.elapsed().mul_f64(1.0 - total as f64 / all as f64);
                self.single_copy.record(Way::Usual, began + others, total);
            }
            self.complete(id);
        }
    }
}

impl Early {
    #[inline]
    fn cost(&self, label: Label) -> u64 {
        cost(if matches!(self, Self::Offered(_)) { 0 } else { label.bytes })
    }
}
