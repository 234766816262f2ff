//! This rank's way into the windows of other nodes.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::{WindowId, native};
use crate::net::gather::Timing;
use crate::net::peers::Peer;
use crate::net::{Frame, Lent, LockedLink, Owner, Token};
use crate::seam::link::Native;

/// Shorter puts are better off as frames, which can be gathered and hold up no frame behind them.
const SHORTEST_NATIVE_PUT: usize = (16 << 10) + 1;

/// How often a thread of this process has called [`fence`]. It matters only to that thread's own later puts.
static FENCES: AtomicU64 = AtomicU64::new(0);

/// Keeps this thread's later native puts from overtaking its earlier ones. Frames keep their order anyway.
pub(crate) fn fence() {
    FENCES.fetch_add(1, Relaxed);
}

/// A rank's flushes of one peer. Each count is of its writes to that peer.
#[derive(Default)]
pub(in crate::net) struct Flushes {
    /// What the peer has been asked to confirm, and what a caller last wanted confirmed.
    asked: u64,
    wanted: u64,
    /// Whether that was a single write. The next is then likely to be one too, and takes its flush along.
    was_single: bool,
    /// The last native put, and the count of fences before the oldest one that may not have landed.
    last_native: (u64, u64),
}

impl Peer {
    /// Returns the new count of writes. The link confirms it unasked.
    pub(in crate::net) fn count_native_put(&mut self) -> u64 {
        let fences =
            if self.landed >= self.writes { FENCES.load(Relaxed) } else { self.flushes.last_native.1 };
        self.writes += 1;
        (self.flushes.asked, self.flushes.last_native) = (self.writes, (self.writes, fences));
        self.writes
    }
}

impl LockedLink {
    /// [`send`](Self::send) for frames that write to the peer's symmetric memory, which a flush covers.
    ///
    /// # Safety
    /// As for [`send`](Self::send).
    pub(crate) unsafe fn write(
        &mut self,
        peer: usize,
        data: Lent,
        owner: Owner,
        frame: impl Fn(usize, bool) -> Frame,
    ) -> Option<Token> {
        let known = &mut self.state.peers[peer];
        let flushes_now = known.flushes.was_single && known.flushes.wanted == known.writes;
        known.writes += 1;
        let timing = flushes_now.then_some(Timing::WithNext);
        // SAFETY: the caller's promise.
        let request = unsafe { self.send_when(peer, data, owner, timing, frame) };
        if flushes_now {
            self.ask_for_receipt(peer);
        }
        request
    }

    /// Starts a native put, if that is the better way. A flush covers it.
    ///
    /// # Safety
    /// The range lies in the peer's window, and `data` stays readable until the request is finished or withdrawn.
    pub(crate) unsafe fn put_natively(
        &mut self,
        peer: usize,
        (id, offset): (WindowId, usize),
        data: Lent,
        owner: Owner,
    ) -> Option<Token> {
        (data.len() >= SHORTEST_NATIVE_PUT && self.has_native_way(peer, id, true)).then_some(())?;
        // SAFETY: the caller's promise, and the key has been learnt.
        let request = self.start_native(peer, (data, true), owner, |native, at, part, token| unsafe {
            native.put(peer, id, offset + at, part, [token, token + 1]);
        });
        let writes = self.state.peers[peer].writes;
        self.state.windows.entry(id).and_modify(|window| _ = window.native_puts.insert(peer, writes));
        request
    }

    /// Starts a get.
    ///
    /// # Safety
    /// The range lies in the peer's window. Otherwise as for [`ask`](Self::ask).
    pub(crate) unsafe fn get(
        &mut self,
        peer: usize,
        at: (WindowId, usize),
        into: Lent,
        owner: Owner,
    ) -> Token {
        let ((window, offset), len) = (at, into.len() as u64);
        // SAFETY: the caller's promise; it is called only once the key has been learnt.
        let start = |native: &mut dyn Native, skip, part, token| unsafe {
            native.get(peer, window, offset + skip, part, token);
        };
        let native = self
            .has_native_way(peer, window, false)
            .then(|| self.start_native(peer, (into, false), owner, start));
        let request = |request| Frame::Get { request, window, offset: offset as u64, len };
        // SAFETY: the caller's promise.
        native.flatten().unwrap_or_else(|| unsafe { self.ask(peer, into, owner, request) })
    }

    /// [`ask`](Self::ask) for a request that a flush covers, since it does not keep its array borrowed.
    ///
    /// # Safety
    /// As for [`ask`](Self::ask).
    pub(crate) unsafe fn ask_before_flush(
        &mut self,
        peer: usize,
        into: Lent,
        owner: Owner,
        request: impl FnOnce(Token) -> Frame,
    ) -> Token {
        self.state.peers[peer].writes += 1;
        // SAFETY: the caller's promise.
        unsafe { self.ask(peer, into, owner, request) }
    }

    /// Asks the peer to confirm all writes, unless it has. Returns what [`has_landed`](Self::has_landed) takes.
    pub(crate) fn flush(&mut self, peer: usize) -> Option<u64> {
        let known = &self.state.peers[peer];
        let (writes, more) = (known.writes, known.writes - known.flushes.wanted);
        if more > 0 {
            let flushes = &mut self.state.peers[peer].flushes;
            (flushes.wanted, flushes.was_single) = (writes, more == 1);
        }
        (!self.has_landed(peer, writes)).then(|| self.ask_for_receipt(peer))
    }

    fn ask_for_receipt(&mut self, peer: usize) -> u64 {
        let known = &mut self.state.peers[peer];
        let writes = known.writes;
        if std::mem::replace(&mut known.flushes.asked, writes) < writes {
            self.tell(peer, Frame::Flush { writes });
        }
        writes
    }

    pub(crate) fn has_landed(&self, peer: usize, writes: u64) -> bool {
        let peer = &self.state.peers[peer];
        peer.landed >= writes && peer.abandoned == 0
    }

    /// Whether a native transfer can start now: it has its key, and can overtake no write, except for native puts if it
    /// is one too and no fence lies between. The first use of a peer's window asks for the key, and frames serve until
    /// that has come.
    fn has_native_way(&mut self, peer: usize, id: WindowId, is_put: bool) -> bool {
        let known = &self.state.peers[peer];
        let follows_its_like = is_put && known.flushes.last_native == (known.writes, FENCES.load(Relaxed));
        let is_clear = known.loss.is_none() && (known.landed >= known.writes || follows_its_like);
        let window = self.state.windows.get_mut(&id).filter(|window| !window.is_closed && !window.is_retired);
        let (Some(_), Some(window)) = (native(&mut self.link), window) else { return false };
        if let Some(&is_learnt) = window.keys.get(&peer) {
            return is_learnt && is_clear;
        }
        window.keys.insert(peer, false);
        self.tell(peer, Frame::AskKey { window: id });
        false
    }

    /// If the memory cannot be registered, no key is sent and the peer goes on with frames.
    pub(in crate::net) fn send_key(&mut self, peer: usize, id: WindowId) {
        let window = self.state.windows.get_mut(&id).filter(|it| !it.is_closed && !it.memory.is_empty());
        let (Some(native), Some(window)) = (native(&mut self.link), window) else { return };
        if window.own_key.is_none() {
            // SAFETY: the window keeps its region until it has been concealed or the link has ended.
            window.own_key = unsafe { native.expose(id, window.memory) }.ok();
        }
        if let Some(key) = window.own_key.clone() {
            self.tell_with(peer, Frame::Key { window: id }, key);
        }
    }

    pub(in crate::net) fn learn_key(&mut self, peer: usize, id: WindowId, key: &[u8]) {
        let native = native(&mut self.link).filter(|_| self.state.peers[peer].loss.is_none());
        let asked = self.state.windows.get_mut(&id).and_then(|window| window.keys.get_mut(&peer));
        if let (Some(native), Some(is_learnt @ false)) = (native, asked) {
            *is_learnt = native.learn(peer, id, key).is_ok();
        }
    }
}
