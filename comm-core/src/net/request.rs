//! Sending frames, and keeping track of the memory that is lent to the link meanwhile.

use std::collections::BTreeSet;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use super::arrival::Arriving;
use super::channel::Completion;
use super::gather::Timing;
use super::window::Memory;
use super::{Frame, Lent, LockedLink, NetworkState};
use crate::base::label::{Label, Lane, TeamId, TransferId};
use crate::base::tiny::or_tiny;
use crate::seam::link::{LONGEST_BODY, Loss, Native};

/// Names a request or a send. None is used twice, so a late answer can never hit another's memory.
pub(crate) type Token = u64;

/// How long a link that cannot drop a transfer is given to finish it.
const LETTING_GO: Duration = Duration::from_secs(10);

/// Who wants to know when a request is finished.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Owner {
    /// It gets a [`Completion::Done`].
    Transfer(TeamId, TransferId),
    /// It asks with [`LockedLink::collect`].
    Caller,
}

/// Something that a call has set going with one peer, on memory of the caller's.
pub(super) struct Request {
    pub(super) peer: usize,
    owner: Owner,
    /// Its frames and native transfers that the link has not finished with.
    unsent: usize,
    /// Their tokens follow the request's own, up to this one.
    last_part: Token,
    /// The memory that has yet to be filled by the peer.
    pub(super) unfilled: Lent,
    /// The answer comes after this many of the rank's writes to the peer have landed.
    writes: u64,
}

/// A frame or native transfer that the link has not finished with.
pub(super) struct Sending {
    peer: usize,
    /// Its request, or 0.
    request: Token,
    /// Whether it is one of the full bodies of a long transfer.
    is_full: bool,
    keep: Keep,
}

/// What keeps the body of a frame alive, if no request does.
pub(super) enum Keep {
    Nothing,
    /// Nothing, for a frame of which [`is_short_message`] holds.
    ShortMessage,
    /// It is no frame but a native transfer, which always has a request.
    Native,
    /// It is the landing of a native put, which makes so many writes to the peer known to have landed.
    Landing(u64),
    Memory(#[expect(dead_code, reason = "held for its drop")] Memory),
    Bytes(#[expect(dead_code, reason = "held for its drop")] Vec<u8>),
    Batch(Vec<u8>),
}

/// What a [`Sink`](crate::seam::link::Sink) wants from the link, which it may not call.
pub(super) enum Outgoing {
    Frame(usize, Frame, Lent, Keep),
    /// A peer has asked for the key to this window.
    Key(usize, u64),
    /// A peer has sent this key.
    Learn(usize, u64, Vec<u8>),
}

const NO_BODY: Lent = NonNull::slice_from_raw_parts(NonNull::dangling(), 0);

/// Cuts memory into bodies of frames, and gives each with its offset. Empty memory is one empty body.
pub(super) fn bodies(memory: Lent) -> impl Iterator<Item = (usize, Lent)> {
    (0..memory.len().max(1)).step_by(LONGEST_BODY).map(move |at| {
        // SAFETY: the offset is within the memory.
        let start = unsafe { memory.cast::<u8>().add(at) };
        (at, NonNull::slice_from_raw_parts(start, LONGEST_BODY.min(memory.len() - at)))
    })
}

/// Whether a frame is a message that on one node would go into its receiver's inbox, even if that rank has ended.
/// It counts as sent here too. An error would fail the team, and so cost the messages that have come from that rank.
fn is_short_message(frame: Frame, len: usize) -> bool {
    len <= or_tiny(16 << 10, 1 << 10) && matches!(frame, Frame::Whole { tag, .. } if is_users(tag))
}

fn is_users(tag: u64) -> bool {
    Label::from_wire(0, tag, 0).is_some_and(|label| label.lane == Lane::User)
}

/// Only the program's messages and one-sided calls may be held back. A collective can end with a frame that others wait for.
#[inline]
fn timing_of(frame: Frame) -> Timing {
    match frame {
        Frame::Whole { tag, .. } if is_users(tag) => Timing::InBurst,
        Frame::Put { .. } | Frame::PutSignal { .. } | Frame::PutStrided { .. } => Timing::InBurst,
        Frame::Get { .. } | Frame::Atomic { .. } | Frame::AtomicEach { .. } => Timing::InBurst,
        _ => Timing::Now,
    }
}

impl LockedLink {
    /// Sends a frame with no body, which nobody waits for.
    pub(crate) fn tell(&mut self, peer: usize, frame: Frame) {
        // SAFETY: there is no body.
        unsafe { self.transmit(peer, (frame, None), NO_BODY, 0, Keep::Nothing) };
    }

    /// Likewise with a body.
    pub(super) fn tell_with(&mut self, peer: usize, frame: Frame, mut body: Vec<u8>) {
        // SAFETY: the vector is kept.
        unsafe { self.transmit(peer, (frame, None), body.as_mut_slice().into(), 0, Keep::Bytes(body)) };
    }

    /// Sends `data` in as many frames as it takes, each with the head that `frame` makes from its
    /// offset and whether it is the last. Returns a request unless all have left.
    ///
    /// # Safety
    /// `data` stays readable until the request is finished or withdrawn.
    #[inline]
    pub(crate) unsafe fn send(
        &mut self,
        peer: usize,
        data: Lent,
        owner: Owner,
        frame: impl Fn(usize, bool) -> Frame,
    ) -> Option<Token> {
        // SAFETY: the caller's promise.
        unsafe { self.send_when(peer, data, owner, None, frame) }
    }

    /// The same with a timing, if it is not to be the frames' own.
    ///
    /// # Safety
    /// As for [`send`](Self::send).
    #[inline]
    pub(super) unsafe fn send_when(
        &mut self,
        peer: usize,
        data: Lent,
        owner: Owner,
        timing: Option<Timing>,
        frame: impl Fn(usize, bool) -> Frame,
    ) -> Option<Token> {
        self.make_room_for(peer);
        let (token, mut unsent) = (self.state.draw_token(), 0);
        for (at, body) in bodies(data) {
            let frame = (frame(at, at + body.len() == data.len()), timing);
            // SAFETY: the caller's promise.
            unsent += usize::from(!unsafe { self.transmit(peer, frame, body, token, Keep::Nothing) });
        }
        (unsent > 0).then(|| self.state.add_request(token, Request { unsent, ..Request::new(peer, owner) }))
    }

    /// Sends the frame that `request` makes from a new request, whose answer fills `into`.
    ///
    /// # Safety
    /// `into` is not empty, and stays writable and otherwise unused until the request is finished or withdrawn.
    pub(crate) unsafe fn ask(
        &mut self,
        peer: usize,
        into: Lent,
        owner: Owner,
        request: impl FnOnce(Token) -> Frame,
    ) -> Token {
        self.make_room_for(peer);
        let token = self.state.await_bytes(peer, into, owner, self.state.peers[peer].writes);
        self.tell(peer, request(token));
        token
    }

    /// Makes a request of native transfers, which `start` starts with each part of `memory` and its token. Each
    /// part of a put counts as a write, and the token after its own is for its landing.
    pub(super) fn start_native(
        &mut self,
        peer: usize,
        (memory, is_put): (Lent, bool),
        owner: Owner,
        mut start: impl FnMut(&mut dyn Native, usize, Lent, Token),
    ) -> Option<Token> {
        let native = self.link.as_mut()?.native()?;
        let (request, mut unsent) = (self.state.draw_token(), 0);
        for (at, part) in bodies(memory) {
            let token = self.state.draw_token();
            self.state.add_sending(token, peer, request, part.len(), Keep::Native);
            if is_put {
                let (landing, writes) = (self.state.draw_token(), self.state.peers[peer].count_native_put());
                self.state.add_sending(landing, peer, 0, 0, Keep::Landing(writes));
            }
            start(native, at, part, token);
            unsent += 1;
        }
        Some(self.state.add_request(request, Request { unsent, ..Request::new(peer, owner) }))
    }

    /// Whether a native transfer with any of `peers` is under way.
    pub(crate) fn is_using_natively(&self, peers: &[usize]) -> bool {
        self.state.peers.select(|peer| peer.natives > 0).iter().any(|peer| peers.contains(peer))
    }

    /// Whether a caller's request is finished. If so, it is forgotten.
    pub(crate) fn collect(&mut self, token: Token) -> bool {
        let is_finished = self.state.requests.get(&token).is_none_or(Request::is_finished);
        if is_finished {
            self.state.remove_request(token);
        }
        is_finished
    }

    /// Gives up a request, so that its memory is never touched again. What it has sent still arrives, and so does its
    /// completion if it had finished.
    /// If the link neither lets go nor finishes, that takes ending the link.
    #[cold]
    pub(crate) fn withdraw(&mut self, token: Token) {
        let Some(Request { peer, last_part, .. }) = self.state.remove_request(token) else { return };
        // The peer may yet read its memory for this request, and a phase must wait for that.
        self.state.peers[peer].writes += 1;
        let began = Instant::now();
        while !self.let_go(peer, token, last_part) {
            if began.elapsed() > LETTING_GO {
                let rank = self.state.rank;
                let cause = format!(
                    "rank {rank} ended the link, to get a buffer back from a stalled transfer with rank {peer}"
                );
                return self.end_link(&Loss::Broken(cause));
            }
            if !self.poll(None) {
                // A long body can take hundreds of polls, which do not count as movement without its request.
                std::thread::sleep((began.elapsed() / 64).min(Duration::from_micros(200)));
            }
        }
    }

    #[cold]
    pub(super) fn withdraw_all_of(&mut self, team: TeamId) {
        let is_its = |request: &Request| matches!(request.owner, Owner::Transfer(owner, _) if owner == team);
        let requests = self.state.requests.iter().filter(|(_, request)| is_its(request));
        // In the order in which the link has them.
        BTreeSet::from_iter(requests.map(|(&token, _)| token))
            .into_iter()
            .for_each(|token| self.withdraw(token));
    }

    /// Takes back what it can of a request's memory, and says whether the link has none of it left.
    fn let_go(&mut self, peer: usize, request: Token, last_part: Token) -> bool {
        let Some(link) = &mut self.link else { return true };
        let mut is_free = true;
        let parts = self.state.sending.range_mut(request..=last_part);
        for (&token, sending) in parts.filter(|(_, sending)| sending.request == request) {
            if link.recall(peer, token) {
                sending.request = 0;
                self.state.peers[peer].abandoned += usize::from(matches!(sending.keep, Keep::Native));
            } else {
                is_free = false;
            }
        }
        let arriving = &mut self.state.peers[peer].arriving;
        if matches!(arriving, Some(Arriving::Filling(token, _)) if *token == request) {
            if link.divert(peer) {
                *arriving = Some(Arriving::Nothing);
            } else {
                is_free = false;
            }
        }
        is_free
    }

    pub(super) fn empty_outbox(&mut self) {
        let mut outbox = std::mem::take(&mut self.state.outbox);
        let mut all = outbox.drain(..).peekable();
        while let Some(outgoing) = all.next() {
            match outgoing {
                Outgoing::Frame(peer, frame, body, keep) => {
                    let has_next = matches!(all.peek(), Some(&Outgoing::Frame(next, ..)) if next == peer);
                    let timing = Some(if has_next { Timing::WithNext } else { Timing::Now });
                    // SAFETY: `keep` holds the body.
                    unsafe { self.transmit(peer, (frame, timing), body, 0, keep) };
                }
                Outgoing::Key(peer, window) => self.send_key(peer, window),
                Outgoing::Learn(peer, window, key) => self.learn_key(peer, window, &key),
            }
        }
        drop(all);
        self.state.outbox = outbox;
    }

    /// Returns whether the frame has left, or has been copied and will.
    ///
    /// # Safety
    /// `keep` holds the body, or it stays readable until `request` is finished or withdrawn.
    #[inline]
    unsafe fn transmit(
        &mut self,
        peer: usize,
        (frame, timing): (Frame, Option<Timing>),
        body: Lent,
        request: Token,
        keep: Keep,
    ) -> bool {
        let timing = timing.unwrap_or_else(|| timing_of(frame));
        let known = &mut self.state.peers[peer];
        known.is_unconfirmed |= frame.can_end_waits();
        let is_reachable = self.link.is_some() && known.is_reachable();
        // SAFETY: the caller's promise.
        if is_reachable && unsafe { self.gather(peer, &frame.encode(), body, timing) } {
            return true;
        }
        // SAFETY: likewise.
        let has_left = unsafe { self.hand_to_link(peer, frame, body, request, keep) };
        if timing == Timing::InBurst {
            self.state.gathering.note_sent();
        }
        has_left
    }

    /// Returns whether the frame has left.
    ///
    /// # Safety
    /// As for `transmit`.
    #[inline]
    pub(super) unsafe fn hand_to_link(
        &mut self,
        peer: usize,
        frame: Frame,
        body: Lent,
        request: Token,
        keep: Keep,
    ) -> bool {
        let known = &mut self.state.peers[peer];
        // A rank that has been given up is told that, and nothing else.
        let takes_it = known.is_reachable() || known.loss.is_none() && frame == Frame::Exits {};
        let Some(link) = self.link.as_mut().filter(|_| takes_it) else {
            return known.has_ended() && is_short_message(frame, body.len());
        };
        known.is_in_contact = true;
        let token = self.state.draw_token();
        // SAFETY: the caller's promise; a withdrawal recalls what is listed as sending.
        let has_left = unsafe { link.send(peer, &frame.encode(), body, token) };
        if !has_left {
            let keep = if is_short_message(frame, body.len()) { Keep::ShortMessage } else { keep };
            self.state.add_sending(token, peer, request, body.len(), keep);
        } else if let Keep::Batch(bytes) = keep {
            self.state.gathering.keep_spare(bytes);
        }
        has_left
    }
}

impl Request {
    fn new(peer: usize, owner: Owner) -> Self {
        Self { peer, owner, unsent: 0, last_part: 0, unfilled: NO_BODY, writes: 0 }
    }

    fn is_finished(&self) -> bool {
        self.unsent == 0 && self.unfilled.is_empty()
    }
}

impl NetworkState {
    #[inline]
    pub(super) fn draw_token(&mut self) -> Token {
        self.last_token += 1;
        self.last_token
    }

    pub(super) fn await_bytes(&mut self, peer: usize, into: Lent, owner: Owner, writes: u64) -> Token {
        let token = self.draw_token();
        self.add_request(token, Request { unfilled: into, writes, ..Request::new(peer, owner) })
    }

    /// All its parts have drawn their tokens by now.
    fn add_request(&mut self, token: Token, request: Request) -> Token {
        self.count_request(request.owner, 1);
        self.requests.insert(token, Request { last_part: self.last_token, ..request });
        token
    }

    fn remove_request(&mut self, token: Token) -> Option<Request> {
        let request = self.requests.remove(&token)?;
        self.count_request(request.owner, -1);
        Some(request)
    }

    #[inline]
    fn count_request(&mut self, owner: Owner, change: isize) {
        if let Owner::Transfer(team, _) = owner
            && let Some(channel) = self.channels.get_mut(&team)
        {
            channel.requests = channel.requests.wrapping_add_signed(change);
        }
    }

    fn add_sending(&mut self, token: Token, peer: usize, request: Token, len: usize, keep: Keep) {
        let (known, is_native) = (&mut self.peers[peer], matches!(keep, Keep::Native | Keep::Landing(_)));
        known.sending.insert(token);
        known.natives += usize::from(is_native);
        known.batch.unsent += usize::from(matches!(keep, Keep::Batch(_)));
        self.sending.insert(token, Sending { peer, request, is_full: len == LONGEST_BODY, keep });
    }

    pub(super) fn answer(&mut self, peer: usize, frame: Frame) {
        self.outbox.push(Outgoing::Frame(peer, frame, NO_BODY, Keep::Nothing));
    }

    pub(super) fn answer_with(&mut self, peer: usize, frame: Frame, mut body: Vec<u8>) {
        self.outbox.push(Outgoing::Frame(peer, frame, body.as_mut_slice().into(), Keep::Bytes(body)));
    }

    /// The peer of `token` is lost. Its request stays unfinished as a rule, and whoever waits for it finds out why.
    pub(super) fn give_up(&mut self, token: Token) {
        if let Some(Sending { peer, request, keep: Keep::ShortMessage, .. }) = self.sending.remove(&token)
            && self.peers[peer].has_ended()
        {
            self.advance(request, false, |request| request.unsent -= 1);
        }
    }

    /// The link has finished with `token`.
    pub(super) fn sent(&mut self, token: Token) {
        if let Some(Sending { peer, request, is_full, keep }) = self.sending.remove(&token) {
            let (known, is_native) = (&mut self.peers[peer], matches!(keep, Keep::Native));
            known.sending.remove(&token);
            known.natives -= usize::from(is_native);
            known.abandoned -= usize::from(is_native && request == 0);
            known.full_bodies += u64::from(is_full);
            match keep {
                Keep::Batch(bytes) => {
                    known.batch.unsent -= 1;
                    self.gathering.keep_spare(bytes);
                }
                Keep::Landing(writes) => {
                    (known.natives, known.landed) = (known.natives - 1, known.landed.max(writes));
                    self.news += 1;
                }
                _ => {}
            }
            self.advance(request, false, |request| request.unsent -= 1);
        }
    }

    /// The next `len` bytes of a request have arrived, which it had room for.
    pub(super) fn filled(&mut self, token: Token, len: usize) {
        self.advance(token, false, |request| {
            // SAFETY: the bytes lie in the memory.
            let rest = unsafe { request.unfilled.cast::<u8>().add(len) };
            request.unfilled = NonNull::slice_from_raw_parts(rest, request.unfilled.len() - len);
        });
    }

    pub(super) fn cut(&mut self, token: Token) {
        self.advance(token, true, |request| request.unfilled = NO_BODY);
    }

    fn advance(&mut self, token: Token, cut: bool, change: impl FnOnce(&mut Request)) {
        let Some(request) = self.requests.get_mut(&token) else { return };
        change(request);
        if !request.is_finished() {
            return;
        }
        let peer = &mut self.peers[request.peer];
        peer.landed = peer.landed.max(request.writes);
        if let Owner::Transfer(team, transfer) = request.owner {
            self.remove_request(token);
            self.deliver(team, Completion::Done(transfer, token, cut));
        }
    }
}
