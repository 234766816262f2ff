//! Both halves of the protocol with a rank on another node.
//!
//! It is the same as on one node, in frames: a short message goes whole, and a long one is offered,
//! accepted, and then sent straight into the receive's buffer.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

use super::matching::Early;
use super::transfer::{Offer, Stage, Transfer};
use super::{Endpoint, allowance, cost};
use crate::base::label::{Label, TransferId};
use crate::group::{Group, Span};
use crate::net::{Claim, Completion, Frame, LONGEST_WHOLE, LockedLink, Owner, Token};
use crate::{Error, Result};

fn memory(start: *mut u8, len: usize) -> NonNull<[u8]> {
    NonNull::slice_from_raw_parts(NonNull::new(start).unwrap_or(NonNull::dangling()), len)
}

/// Runs `lend` with the wire and the team's name, unless the team may lend it no more memory. Its
/// transfers then stay as they are, and whoever waits for them finds the team failed.
#[inline]
fn with_link<R>(group: &Group, lend: impl FnOnce(&mut LockedLink, u64) -> R) -> Option<R> {
    let span = group.span.as_ref()?;
    let mut locked = span.network.lock();
    locked.is_open(span.id).then(|| lend(&mut locked, span.id))
}

impl Endpoint {
    /// Sends a send's first frame, which fixes its place in the order of messages.
    pub(super) fn announce_remote(&mut self, group: &Group, id: TransferId) {
        let Transfer { label: label @ Label { from: to, bytes, .. }, buffer, limit, .. } = self.transfers[id];
        // A rank that only sends has no other occasion to read the credit that has come back.
        if let Some(span) = &group.span
            && bytes <= LONGEST_WHOLE
            && self.peers[to].spent + cost(bytes) > self.peers[to].credit
        {
            self.progress_remote(group, span);
        }
        let (peer, from, tag) = (&mut self.peers[to], group.rank as u64, label.wire_tag());
        let is_whole = limit == bytes && bytes <= LONGEST_WHOLE && peer.spent + cost(bytes) <= peer.credit;
        let stage = with_link(group, |locked, team| {
            if !is_whole {
                locked.tell(
                    group.members[to],
                    Frame::Offer { team, from, tag, len: bytes as u64, transfer: id.into() },
                );
                return Stage::Offered;
            }
            peer.spent += cost(bytes);
            let matched = if std::mem::replace(&mut peer.reported, peer.matched) == peer.matched {
                0
            } else {
                peer.matched
            };
            let (owner, frame) = (Owner::Transfer(team, id), Frame::Whole { team, from, tag, matched });
            // SAFETY: whoever started the send keeps the bytes valid until it is done or the team has
            // failed, which withdraws the request.
            let request =
                unsafe { locked.send(group.members[to], memory(buffer, bytes), owner, |_, _| frame) };
            request.map_or(Stage::Done, Stage::Reaching)
        });
        self.transfers[id].stage = stage.unwrap_or(Stage::Offered);
    }

    /// Sends what an accepted send has of its data. `request` is the receiver's.
    pub(super) fn stream_remote(&mut self, group: &Group, id: TransferId, request: Token) {
        let transfer = &mut self.transfers[id];
        let (to, piece) = (group.members[transfer.label.from], transfer.moved..transfer.limit);
        transfer.stage = Stage::Feeding { request, is_lent: false };
        if transfer.cut {
            with_link(group, |locked, _| locked.tell(to, Frame::Cut { request }));
            transfer.stage = Stage::Done;
        } else if !piece.is_empty() {
            let data = memory(transfer.buffer.wrapping_add(piece.start), piece.len());
            // SAFETY: as in `announce_remote`, for the bytes from `moved` to `limit`.
            let sent = with_link(group, |locked, team| unsafe {
                locked.send(to, data, Owner::Transfer(team, id), |_, _| Frame::Data { request })
            });
            transfer.stage = Stage::Feeding { request, is_lent: true };
            if sent == Some(None) {
                transfer.piece_has_left();
            }
        }
    }

    /// Matches a receive with an offer from another node.
    pub(super) fn answer_remote(&mut self, group: &Group, id: TransferId, label: Label, offer: Offer) {
        let receive = &mut self.transfers[id];
        let (to, from, transfer) = (group.members[label.from], group.rank as u64, offer.sender);
        let is_wanted = (1..=receive.limit).contains(&label.bytes);
        (receive.label, receive.stage) = (label, if is_wanted { Stage::Carried } else { Stage::Done });
        with_link(group, |locked, team| {
            if is_wanted {
                let (into, owner) = (memory(receive.buffer, label.bytes), Owner::Transfer(team, id));
                // SAFETY: as in `announce_remote`, and the message fits.
                unsafe {
                    locked.ask(to, into, owner, |request| Frame::Accept { team, from, transfer, request })
                };
            } else {
                locked.tell(to, Frame::Release { team, from, transfer });
            }
        });
    }

    /// Gives the sender of a whole message its credit back: with the next message to it, or once much is owed.
    pub(super) fn refund_remote(&mut self, group: &Group, label: Label) {
        let peer = &mut self.peers[label.from];
        peer.matched += cost(label.bytes);
        if peer.matched - peer.reported > allowance(group) / 2 {
            let (from, matched) = (group.rank as u64, peer.matched);
            peer.reported = matched;
            with_link(group, |locked, team| {
                locked.tell(group.members[label.from], Frame::Credit { team, from, matched })
            });
        }
    }

    /// Makes a transfer of a one-sided call of a scope, which `start` starts for the owner that it is given.
    pub(crate) fn start_reaching(
        &mut self,
        group: &Group,
        (rank, scope): (usize, usize),
        start: impl FnOnce(&mut LockedLink, Owner) -> Option<Token>,
    ) -> TransferId {
        let transfer = Transfer::new(Stage::Done, std::ptr::null_mut(), 0, scope);
        let id =
            self.transfers.insert(Transfer { label: Label { from: rank, ..Label::default() }, ..transfer });
        let started = with_link(group, |locked, team| start(locked, Owner::Transfer(team, id)));
        self.transfers[id].stage =
            started.map_or(Stage::Offered, |request| request.map_or(Stage::Done, Stage::Reaching));
        id
    }

    /// Polls the link, unless another thread is doing that, and reads the team's completions.
    pub(super) fn progress_remote(&mut self, group: &Group, span: &Span) -> bool {
        let must_look = || span.has_completions.load(Relaxed).then(|| span.network.lock());
        let Some(mut locked) = span.network.attend().or_else(must_look) else { return false };
        let (transfers, matchers) = (&mut self.transfers, &mut self.matchers);
        let mut receive = |label: Label| {
            let id = matchers[label.lane as usize]
                .take_receive_if(label, |id| label.bytes <= transfers[id].limit)?;
            (transfers[id].label, transfers[id].stage, transfers[id].owes_credit) =
                (label, Stage::Carried, true);
            Some((id, memory(transfers[id].buffer, 0).cast()))
        };
        let moved = locked.poll(Some(Claim { team: span.id, receive: &mut receive }));
        if !span.has_completions.load(Relaxed) {
            return moved;
        }
        let mut completions = std::mem::take(&mut self.completions);
        locked.take_completions(span.id, &mut completions);
        drop(locked);
        if let Err(error) = completions.drain(..).try_for_each(|completion| self.read(group, completion)) {
            group.fail(error);
        }
        self.completions = completions;
        true
    }

    fn read(&mut self, group: &Group, completion: Completion) -> Result<()> {
        match completion {
            Completion::Whole(label, data) => match self.matcher(label.lane).take_receive(label) {
                Some(id) => self.deliver(group, id, label, &data),
                None => self.matcher(label.lane).keep_message(label, Early::Long(data.into())),
            },
            Completion::Offer(label, sender) => {
                self.arrive_offer(
                    group,
                    label,
                    Offer { len: label.bytes as u64, address: 0, sender: sender.into() },
                );
            }
            Completion::Answer { from, transfer: id, request } => {
                let is_due = |transfer: &Transfer| {
                    matches!(transfer.stage, Stage::Offered) && transfer.label.from == from
                };
                if !self.transfers.get(id).is_some_and(is_due) {
                    return Err(Error::unusable(format!(
                        "rank {from} answered a message that was not offered to it"
                    )));
                }
                match request {
                    Some(request) => self.stream_remote(group, id, request),
                    None => self.transfers[id].stage = Stage::Done,
                }
            }
            Completion::Credit { from, matched } => {
                self.peers[from].credit = matched.saturating_add(allowance(group))
            }
            Completion::Done { transfer: id, cut, .. } => {
                let transfer = &mut self.transfers[id];
                match transfer.stage {
                    Stage::Feeding { .. } => transfer.piece_has_left(),
                    _ => (transfer.stage, transfer.cut) = (Stage::Done, cut),
                }
                if std::mem::take(&mut transfer.owes_credit) {
                    let label = transfer.label;
                    self.refund_remote(group, label);
                }
            }
        }
        Ok(())
    }
}

impl Transfer {
    fn piece_has_left(&mut self) {
        self.moved = self.limit;
        self.stage = match self.stage {
            Stage::Feeding { request, .. } if self.moved < self.label.bytes => {
                Stage::Feeding { request, is_lent: false }
            }
            _ => Stage::Done,
        };
    }
}
