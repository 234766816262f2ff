//! Checking each frame that arrives, saying where its body goes, and acting on it.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use super::channel::Completion;
use super::control::records_in;
use super::gather::{LONGEST_BATCH, Record, next_frame};
use super::request::Outgoing;
use super::window::Writing;
use super::{Frame, NetworkState, Owner, Token};
use crate::base::exit_state::Exit;
use crate::base::label::{Label, TeamId, TransferId};
use crate::base::tiny::or_tiny;
use crate::seam::link::{Head, LONGEST_BODY, Loss, Sink};

/// The longest message that goes to another node without waiting for its receive.
pub(crate) const LONGEST_WHOLE: usize = or_tiny(1 << 20, 32 << 10);

/// Lets the thread that polls match its own team's messages as they begin to arrive.
pub(crate) struct Claim<'a> {
    pub(crate) team: TeamId,
    /// Gives the receive that takes the message and its buffer, if one waits and has room. The memory
    /// is then lent until the transfer gets its completion, or the team fails.
    pub(crate) receive: &'a mut dyn FnMut(Label) -> Option<(TransferId, NonNull<u8>)>,
}

/// What remains to be done when the body that is arriving from a peer is complete.
pub(super) enum Arriving {
    Nothing,
    /// So many bytes for a request.
    Filling(Token, usize),
    /// A message for this receive, in a batch. It lands before anybody can withdraw it, and so needs no request.
    Received(TeamId, TransferId),
    /// A message with no receive yet. The vector has room for it.
    Whole(TeamId, Label, Vec<u8>),
    Writing(Writing),
    Control(Frame, Vec<u8>),
    /// A batch of this length. The vector has room for it.
    Batch(Vec<u8>, usize),
}

pub(super) struct Arrivals<'a, 'claim> {
    pub(super) state: &'a mut NetworkState,
    pub(super) claim: Option<Claim<'claim>>,
}

pub(super) type Placed = Option<(NonNull<u8>, Arriving)>;

/// Room for a body, which is not zeroed first.
pub(super) fn room_for(len: usize) -> Option<(NonNull<u8>, Vec<u8>)> {
    let mut room = Vec::new();
    room.try_reserve_exact(len).ok()?;
    Some((NonNull::new(room.as_mut_ptr())?, room))
}

impl Sink for Arrivals<'_, '_> {
    fn place(&mut self, from: usize, head: &Head, len: usize) -> Option<NonNull<u8>> {
        let peer =
            (from < self.state.peers.size && len <= LONGEST_BODY).then(|| &mut self.state.peers[from])?;
        (!peer.is_refused).then(|| peer.was_heard = true)?;
        if !std::mem::replace(&mut peer.is_in_contact, true) {
            self.state.greet(from);
        }
        let (room, arriving) = self.place_body::<false>(from, head, len)?;
        self.state.peers[from].arriving = Some(arriving);
        Some(room)
    }

    fn landed(&mut self, from: usize) {
        match self.state.peers[from].arriving.take() {
            Some(Arriving::Batch(bytes, len)) => self.land_batch(from, bytes, len),
            Some(arriving) => self.land(from, arriving),
            None => {}
        }
    }

    fn done(&mut self, token: u64) {
        self.state.sent(token);
    }

    fn lost(&mut self, peer: usize, loss: Loss) {
        // A rank can accept a connection in its last moments, and end before it has read whose it is. It then owed
        // this one no notice, so the silence does not show that it died.
        let known = &self.state.peers[peer];
        let loss = match loss {
            Loss::Closed | Loss::Reset
                if self.state.is_initialized && !known.is_acquainted && !known.was_heard =>
            {
                Loss::Refused("it ended before it had answered".into())
            }

            loss => loss,
        };
        self.state.peers[peer].lose(loss).into_iter().for_each(|token| self.state.give_up(token));
        self.state.node.advance_epoch();
    }
}

impl Arrivals<'_, '_> {
    /// The body of a frame that is `IN_BATCH` lands before the link is unlocked.
    #[inline(always)]
    fn place_body<const IN_BATCH: bool>(&mut self, from: usize, head: &Head, len: usize) -> Placed {
        Some(match Frame::decode(head)? {
            _ if self.state.peers[from].is_given_up => self.state.discard(len)?,
            Frame::Whole { team, from: sender, tag, matched } if len <= LONGEST_WHOLE => {
                let label = Label::from_wire(self.state.check_sender(from, team, sender)?, tag, len)?;
                self.place_whole::<IN_BATCH>(from, team, label, matched)?
            }
            Frame::Batch {} if len <= LONGEST_BATCH && !IN_BATCH => {
                let mut room = self.state.gathering.take_spare();
                room.try_reserve(len).ok()?;
                (NonNull::new(room.as_mut_ptr())?, Arriving::Batch(room, len))
            }
            Frame::Data { request } => self.state.place_data(from, request, len)?,
            frame @ (Frame::Put { .. }
            | Frame::PutSignal { .. }
            | Frame::PutStrided { .. }
            | Frame::AtomicEach { .. }) => self.state.place_put::<IN_BATCH>(frame, len)?,
            frame if let Some((record, most)) = records_in(frame, self.state.peers.size) => {
                let mut body = (len.is_multiple_of(record) && len <= most * record).then(|| vec![0; len])?;
                (NonNull::new(body.as_mut_ptr())?, Arriving::Control(frame, body))
            }
            frame if len == 0 => {
                (self.state.act_on(from, frame).map(|()| NonNull::dangling())?, Arriving::Nothing)
            }
            _ => return None,
        })
    }

    #[inline(always)]
    fn land(&mut self, from: usize, arriving: Arriving) {
        let state = &mut *self.state;
        match arriving {
            Arriving::Nothing | Arriving::Batch(..) => {}
            Arriving::Filling(request, len) => {
                state.peers[from].full_bodies += u64::from(len == LONGEST_BODY);
                state.filled(request, len);
            }
            Arriving::Received(team, transfer) => {
                let token = state.draw_token();
                state.deliver(team, Completion::Done(transfer, token, false));
            }
            Arriving::Whole(team, label, mut data) => {
                // SAFETY: the link has written that many bytes into the vector's room.
                unsafe { data.set_len(label.bytes) };
                state.deliver(team, Completion::Whole(label, data));
            }
            // SAFETY: the link has written the body where `place_put` said.
            Arriving::Writing(writing) => unsafe { writing.finish() },
            Arriving::Control(frame, body) => state.take_control(from, frame, &body),
        }
    }

    /// Takes in the frames of a batch, as if each had come alone, up to the first that is refused.
    fn land_batch(&mut self, from: usize, mut bytes: Vec<u8>, len: usize) {
        // SAFETY: the link has written that many bytes into the vector's room.
        unsafe { bytes.set_len(len) };
        let (mut rest, mut record) = (&bytes[..], Record::default());
        while !rest.is_empty() {
            let landed = next_frame(&mut rest, &mut record).and_then(|(head, body)| {
                let (room, arriving) = self.place_body::<true>(from, &head, body.len())?;
                // SAFETY: it is room for that many bytes.
                unsafe { self.state.gathering.copier.copy(room.as_ptr(), body.as_ptr(), body.len()) };
                self.land(from, arriving);
                Some(())
            });
            if landed.is_none() {
                // The link keeps the memory that it has until it refuses the peer's next frame, or is asked for it.
                let peer = &mut self.state.peers[from];
                peer.is_refused = true;
                peer.loss.get_or_insert(Loss::Broken("it sent a batch of frames that was refused".into()));
                break;
            }
        }
        self.state.gathering.keep_spare(bytes);
    }

    #[inline(always)]
    fn place_whole<const IN_BATCH: bool>(
        &mut self,
        peer: usize,
        team: TeamId,
        label: Label,
        matched: u64,
    ) -> Placed {
        let (state, len) = (&mut *self.state, label.bytes);
        let Some(channel) = state.channels.get(&team).filter(|channel| channel.is_open()) else {
            return state.discard(len);
        };
        // An earlier message that is still in the channel has the first right to a receive.
        let is_next = !channel.has_message;
        if matched > 0 {
            state.deliver(team, Completion::Credit(label.from, matched));
        }
        let claim = self.claim.as_mut().filter(|claim| claim.team == team && is_next);
        Some(match claim.and_then(|claim| (claim.receive)(label)) {
            Some((transfer, room)) if IN_BATCH => (room, Arriving::Received(team, transfer)),
            Some((transfer, room)) => {
                let into = NonNull::slice_from_raw_parts(room, len);
                let request = state.await_bytes(peer, into, Owner::Transfer(team, transfer), 0);
                (room, Arriving::Filling(request, len))
            }
            None => room_for(len).map(|(room, data)| (room, Arriving::Whole(team, label, data)))?,
        })
    }
}

impl NetworkState {
    /// The sender's rank in the team, unless that is not `peer`'s. Any will do in a team that has ended.
    #[inline]
    fn check_sender(&self, peer: usize, team: TeamId, from: u64) -> Option<usize> {
        let is_it = |members: &[usize]| members.get(from as usize) == Some(&peer);
        self.channels.get(&team).is_none_or(|channel| is_it(&channel.members)).then_some(from as usize)
    }

    #[inline(always)]
    fn place_data(&mut self, peer: usize, token: Token, len: usize) -> Placed {
        let Some(request) = self.requests.get(&token) else { return self.discard(len) };
        let fits = request.peer == peer && (1..=request.unfilled.len()).contains(&len);
        fits.then_some((request.unfilled.cast(), Arriving::Filling(token, len)))
    }

    /// Room for a body that came too late for anybody to want it. All such share it.
    pub(super) fn discard(&mut self, len: usize) -> Placed {
        if len > 0 {
            self.drain.try_reserve_exact(LONGEST_BODY).ok()?;
        }
        Some((NonNull::new(self.drain.as_mut_ptr())?, Arriving::Nothing))
    }

    /// Acts on a frame with no body. Returns `None` if it makes no sense.
    fn act_on(&mut self, peer: usize, frame: Frame) -> Option<()> {
        match frame {
            Frame::Offer { team, from, tag, len, transfer } => {
                let label = Label::from_wire(self.check_sender(peer, team, from)?, tag, len as usize)?;
                self.deliver(team, Completion::Offer(label, transfer.try_into().ok()?));
            }
            Frame::Accept { team, from, transfer, .. } | Frame::Release { team, from, transfer } => {
                let request = if let Frame::Accept { request, .. } = frame { Some(request) } else { None };
                let from = self.check_sender(peer, team, from)?;
                self.deliver(team, Completion::Answer(from, transfer.try_into().ok()?, request));
            }
            Frame::Credit { team, from, matched } => {
                self.deliver(team, Completion::Credit(self.check_sender(peer, team, from)?, matched));
            }
            Frame::Cut { request } => {
                self.requests.get(&request).is_none_or(|request| request.peer == peer).then_some(())?;
                self.cut(request);
            }
            Frame::Watch { team } => self.answer_watch(peer, team),
            Frame::Depart { team, cause, exit_state } => {
                self.note_departure(peer, team, cause, exit_state)?
            }
            Frame::Farewell { exit } => {
                let exit = Exit::unpack(exit, self.peers.size).filter(|exit| exit.rank == peer)?;
                self.peers[peer].farewell = Some(exit);
            }
            Frame::Alarm { team, kind, exit } => self.note_alarm(peer, team, kind as usize, exit)?,
            frame @ Frame::Inquire { .. } => self.take_control(peer, frame, &[]),
            Frame::Abort { status } => self.abort = Some(status as u8),
            Frame::AwaitTurn { window, offset, shift, ticket } => {
                self.await_turn(peer, (window, offset, shift), ticket as u32)?
            }
            Frame::Turn {} => (self.turns.called, self.news) = (self.turns.called + 1, self.news + 1),
            Frame::Flush { writes } => {
                // Pairs with the fence in `quiet` on this node: what has landed is visible to all its cores.
                fence(SeqCst);
                self.served += 1;
                self.answer(peer, Frame::Flushed { writes });
            }
            Frame::Flushed { writes } => {
                self.news += 1;
                let peer = &mut self.peers[peer];
                peer.landed = peer.landed.max(writes.min(peer.writes));
            }
            Frame::AskKey { window } => self.outbox.push(Outgoing::Key(peer, window)),
            request => self.serve(peer, request)?,
        }
        Some(())
    }
}
