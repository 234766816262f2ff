//! Sending frames, and keeping track of the memory that is lent to the link meanwhile.

use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::arrival::Arriving;
use super::mailbox::{Letter, TeamId};
use super::{Books, Frame, Wire};
use crate::link::{LONGEST_BODY, Loss};
use crate::message::TransferId;
use crate::node::Region;

/// Names an errand or a send. None is used twice, so a late answer can never hit another's memory.
pub(crate) type Token = u64;

/// How long a link that cannot drop a transfer is given to finish it.
const LETTING_GO: Duration = Duration::from_secs(10);

/// Who wants to know when an errand is finished.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Owner {
    /// It gets a [`Letter::Done`].
    Transfer(TeamId, TransferId),
    /// It asks with [`Wire::collect`].
    Caller,
}

/// Something that a call has set going with one peer, on memory of the caller's.
pub(super) struct Errand {
    pub(super) peer: usize,
    owner: Owner,
    /// Its frames and native transfers that the link has not finished with.
    unsent: usize,
    /// The memory that has yet to be filled by the peer.
    pub(super) unfilled: NonNull<[u8]>,
    /// The answer comes after this many of the rank's writes to the peer have landed.
    writes: u64,
}

/// A frame or native transfer that the link has not finished with.
pub(super) struct Sending {
    pub(super) peer: usize,
    /// Its errand, or 0.
    errand: Token,
    is_native: bool,
    /// Whether it is one of the full bodies of a long transfer.
    is_stride: bool,
    _keep: Keep,
}

/// What keeps the body of a frame alive, if no errand does.
pub(super) enum Keep {
    Nothing,
    Region(#[expect(dead_code, reason = "held for its drop")] Arc<Region>),
    Bytes(#[expect(dead_code, reason = "held for its drop")] Vec<u8>),
}

/// What a [`Sink`](crate::link::Sink) wants from the link, which it may not call.
pub(super) enum Outgoing {
    Frame(usize, Frame, NonNull<[u8]>, Keep),
    /// A peer has asked for the key to this window.
    Key(usize, u64),
    /// A peer has sent this key.
    Learn(usize, u64, Vec<u8>),
}

pub(super) const NO_BODY: NonNull<[u8]> = NonNull::slice_from_raw_parts(NonNull::dangling(), 0);

/// Cuts memory into bodies of frames, and gives each with its offset. Empty memory is one empty body.
pub(super) fn bodies(memory: NonNull<[u8]>) -> impl Iterator<Item = (usize, NonNull<[u8]>)> {
    (0..memory.len().max(1)).step_by(LONGEST_BODY).map(move |at| {
        // SAFETY: the offset is within the memory.
        let start = unsafe { memory.cast::<u8>().add(at) };
        (at, NonNull::slice_from_raw_parts(start, LONGEST_BODY.min(memory.len() - at)))
    })
}

impl Wire {
    /// Sends a frame with no body, which nobody waits for.
    pub(crate) fn tell(&mut self, peer: usize, frame: Frame) {
        // SAFETY: there is no body.
        unsafe { self.transmit(peer, frame, NO_BODY, 0, Keep::Nothing) };
    }

    /// Sends `data` in as many frames as it takes, each with the head that `frame` makes from its
    /// offset and whether it is the last. Returns an errand unless all have left.
    ///
    /// # Safety
    /// `data` stays readable until the errand is finished or withdrawn.
    #[inline]
    pub(crate) unsafe fn send(
        &mut self,
        peer: usize,
        data: NonNull<[u8]>,
        owner: Owner,
        frame: impl Fn(usize, bool) -> Frame,
    ) -> Option<Token> {
        let (token, mut unsent) = (self.books.draw_token(), 0);
        for (at, body) in bodies(data) {
            let frame = frame(at, at + body.len() == data.len());
            // SAFETY: the caller's promise.
            unsent += usize::from(!unsafe { self.transmit(peer, frame, body, token, Keep::Nothing) });
        }
        let errand = Errand { peer, owner, unsent, unfilled: NO_BODY, writes: 0 };
        (unsent > 0).then(|| self.books.errands.insert(token, errand)).map(|_| token)
    }

    /// Sends the frame that `request` makes from a new errand, whose answer fills `into`.
    ///
    /// # Safety
    /// `into` is not empty, and stays writable and otherwise unused until the errand is finished or withdrawn.
    pub(crate) unsafe fn ask(
        &mut self,
        peer: usize,
        into: NonNull<[u8]>,
        owner: Owner,
        request: impl FnOnce(Token) -> Frame,
    ) -> Token {
        let token = self.books.await_bytes(peer, into, owner, self.books.peers[peer].writes);
        self.tell(peer, request(token));
        token
    }

    /// Makes an errand of native transfers, which `start` starts with each part of `memory` and a token.
    pub(super) fn start_native(
        &mut self,
        peer: usize,
        memory: NonNull<[u8]>,
        owner: Owner,
        mut start: impl FnMut(&mut dyn crate::link::Native, usize, NonNull<[u8]>, Token),
    ) -> Option<Token> {
        let native = self.link.as_mut()?.native()?;
        let (errand, mut unsent) = (self.books.draw_token(), 0);
        for (at, part) in bodies(memory) {
            let token = self.books.draw_token();
            self.books.sending.insert(
                token,
                Sending {
                    peer,
                    errand,
                    is_native: true,
                    is_stride: part.len() == LONGEST_BODY,
                    _keep: Keep::Nothing,
                },
            );
            start(native, at, part, token);
            unsent += 1;
        }
        self.books.errands.insert(errand, Errand { peer, owner, unsent, unfilled: NO_BODY, writes: 0 });
        Some(errand)
    }

    /// Whether a native transfer with any of `peers` is under way.
    pub(crate) fn is_using_natively(&self, peers: &[usize]) -> bool {
        self.books.sending.values().any(|sending| sending.is_native && peers.contains(&sending.peer))
    }

    /// Whether a caller's errand is finished. If so, it is forgotten.
    pub(crate) fn collect(&mut self, token: Token) -> bool {
        let is_finished = self.books.errands.get(&token).is_none_or(Errand::is_finished);
        if is_finished {
            self.books.errands.remove(&token);
        }
        is_finished
    }

    /// Gives up an errand, so that its memory is never touched again and nobody hears of it. What it
    /// has sent still arrives.
    /// If the link neither lets go nor finishes, that takes ending the link.
    #[cold]
    pub(crate) fn withdraw(&mut self, token: Token) {
        let Some(Errand { peer, .. }) = self.books.errands.remove(&token) else {
            return self.books.unsay_done(token);
        };
        // The peer may yet read its memory for this errand, and a phase must wait for that.
        self.books.peers[peer].writes += 1;
        let began = Instant::now();
        while !self.let_go(peer, token) {
            if began.elapsed() > LETTING_GO {
                let rank = self.books.rank;
                let cause = format!(
                    "rank {rank} ended the link, to get a buffer back from a stalled transfer with rank {peer}"
                );
                self.link = None;
                return self.books.lose_all(&Loss::Broken(cause));
            }
            if !self.poll(None) {
                // A long body can take hundreds of polls, which do not count as movement without its errand.
                std::thread::sleep((began.elapsed() / 64).min(Duration::from_micros(200)));
            }
        }
    }

    pub(super) fn withdraw_team(&mut self, team: TeamId) {
        let is_its = |errand: &Errand| matches!(errand.owner, Owner::Transfer(owner, _) if owner == team);
        let errands = self.books.errands.iter().filter(|(_, errand)| is_its(errand));
        for token in Vec::from_iter(errands.map(|(&token, _)| token)) {
            self.withdraw(token);
        }
    }

    /// Takes back what it can of an errand's memory, and says whether the link has none of it left.
    fn let_go(&mut self, peer: usize, errand: Token) -> bool {
        let Some(link) = &mut self.link else { return true };
        let mut is_free = true;
        for (&token, sending) in self.books.sending.iter_mut().filter(|(_, sending)| sending.errand == errand)
        {
            if link.recall(peer, token) {
                sending.errand = 0;
                self.books.peers[peer].strays += usize::from(sending.is_native);
            } else {
                is_free = false;
            }
        }
        let arriving = &mut self.books.peers[peer].arriving;
        if matches!(arriving, Some(Arriving::Filling { errand: token, .. }) if *token == errand) {
            if link.divert(peer) {
                *arriving = Some(Arriving::Nothing);
            } else {
                is_free = false;
            }
        }
        is_free
    }

    pub(super) fn empty_outbox(&mut self) {
        let mut outbox = std::mem::take(&mut self.books.outbox);
        for outgoing in outbox.drain(..) {
            match outgoing {
                Outgoing::Frame(peer, frame, body, keep) => {
                    // SAFETY: `keep` holds the body.
                    unsafe { self.transmit(peer, frame, body, 0, keep) };
                }
                Outgoing::Key(peer, window) => self.send_key(peer, window),
                Outgoing::Learn(peer, window, key) => self.learn_key(peer, window, &key),
            }
        }
        self.books.outbox = outbox;
    }

    /// Returns whether the frame has left.
    ///
    /// # Safety
    /// `keep` holds the body, or it stays readable until `errand` is finished or withdrawn.
    #[inline]
    pub(super) unsafe fn transmit(
        &mut self,
        peer: usize,
        frame: Frame,
        body: NonNull<[u8]>,
        errand: Token,
        keep: Keep,
    ) -> bool {
        let Some(link) = self.link.as_mut().filter(|_| self.books.peers[peer].loss.is_none()) else {
            return false;
        };
        self.books.peers[peer].is_in_contact = true;
        let token = self.books.draw_token();
        // SAFETY: the caller's promise; a withdrawal recalls what is listed as sending.
        let has_left = unsafe { link.send(peer, &frame.encode(), body, token) };
        if !has_left {
            self.books.sending.insert(
                token,
                Sending {
                    peer,
                    errand,
                    is_native: false,
                    is_stride: body.len() == LONGEST_BODY,
                    _keep: keep,
                },
            );
        }
        has_left
    }
}

impl Errand {
    fn is_finished(&self) -> bool {
        self.unsent == 0 && self.unfilled.is_empty()
    }
}

impl Books {
    #[inline]
    pub(super) fn draw_token(&mut self) -> Token {
        self.last_token += 1;
        self.last_token
    }

    pub(super) fn await_bytes(
        &mut self,
        peer: usize,
        into: NonNull<[u8]>,
        owner: Owner,
        writes: u64,
    ) -> Token {
        let token = self.draw_token();
        self.errands.insert(token, Errand { peer, owner, unsent: 0, unfilled: into, writes });
        token
    }

    pub(super) fn answer(&mut self, peer: usize, frame: Frame) {
        self.outbox.push(Outgoing::Frame(peer, frame, NO_BODY, Keep::Nothing));
    }

    pub(super) fn answer_with(&mut self, peer: usize, frame: Frame, mut body: Vec<u8>) {
        self.outbox.push(Outgoing::Frame(peer, frame, body.as_mut_slice().into(), Keep::Bytes(body)));
    }

    /// The link has finished with `token`.
    pub(super) fn sent(&mut self, token: Token) {
        if let Some(Sending { peer, errand, is_native, is_stride, .. }) = self.sending.remove(&token) {
            self.peers[peer].strays -= usize::from(is_native && errand == 0);
            self.peers[peer].strides += u64::from(is_stride);
            self.advance(errand, false, |errand| errand.unsent -= 1);
        }
    }

    /// The next `len` bytes of an errand have arrived, which it had room for.
    pub(super) fn filled(&mut self, token: Token, len: usize) {
        self.advance(token, false, |errand| {
            // SAFETY: the bytes lie in the memory.
            let rest = unsafe { errand.unfilled.cast::<u8>().add(len) };
            errand.unfilled = NonNull::slice_from_raw_parts(rest, errand.unfilled.len() - len);
        });
    }

    pub(super) fn cut(&mut self, token: Token) {
        self.advance(token, true, |errand| errand.unfilled = NO_BODY);
    }

    fn advance(&mut self, token: Token, cut: bool, change: impl FnOnce(&mut Errand)) {
        let Some(errand) = self.errands.get_mut(&token) else { return };
        change(errand);
        if !errand.is_finished() {
            return;
        }
        let peer = &mut self.peers[errand.peer];
        peer.landed = peer.landed.max(errand.writes);
        if let Owner::Transfer(team, transfer) = errand.owner {
            self.errands.remove(&token);
            self.deliver(team, Letter::Done { transfer, errand: token, cut });
        }
    }
}
