//! A link that brings what a test says, and touches lent memory at the last moment that it may.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::Result;
use crate::base::system::lock;
use crate::seam::link::{Addresses, Head, LONGEST_BODY, Link, Loss, Sink};

/// What every body consists of.
const FILLING: u8 = 0x5a;

pub(crate) enum Event {
    /// A frame begins to arrive, after the one before it has landed.
    Begin(usize, Head, usize),
    /// All that is on its way arrives, and all that was sent leaves.
    Settle,
    Lose(usize),
}

/// Memory of the rank's, unless it has been taken back.
type Lent = Option<NonNull<[u8]>>;

#[derive(Default)]
pub(crate) struct State {
    pub(crate) next: Option<Event>,
    pub(crate) lost: Vec<usize>,
    pub(crate) needs_receipts: bool,
    /// By peer, and by token.
    arriving: BTreeMap<usize, Lent>,
    sending: BTreeMap<u64, (usize, Lent)>,
}

// SAFETY: the memory is lent to the link, not to a thread.
unsafe impl Send for State {}

impl State {
    fn land(&mut self, peer: usize, sink: &mut dyn Sink) {
        let Some(room) = self.arriving.remove(&peer) else { return };
        if let Some(room) = room {
            // SAFETY: the sink has lent it, which is what is being tested.
            unsafe { room.cast::<u8>().write_bytes(FILLING, room.len()) };
        }
        sink.landed(peer);
    }

    fn lose(&mut self, peer: usize, sink: &mut dyn Sink) {
        self.arriving.remove(&peer);
        self.sending.retain(|_, (to, _)| *to != peer);
        self.lost.push(peer);
        sink.lost(peer, Loss::Closed);
    }
}

pub(crate) struct Scripted(pub(crate) Arc<Mutex<State>>);

impl Link for Scripted {
    fn name(&self) -> &'static str {
        "scripted"
    }

    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn start(&mut self, _: Addresses) -> Result<()> {
        Ok(())
    }

    unsafe fn send(&mut self, to: usize, _: &Head, body: NonNull<[u8]>, token: u64) -> bool {
        let mut state = lock(&self.0);
        assert!(body.len() <= LONGEST_BODY && !state.lost.contains(&to));
        state.sending.extend((!body.is_empty()).then_some((token, (to, Some(body)))));
        body.is_empty()
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        let state = &mut *lock(&self.0);
        match state.next.take() {
            None => return Ok(false),
            Some(Event::Begin(peer, ..) | Event::Lose(peer)) if state.lost.contains(&peer) => {}
            Some(Event::Begin(peer, head, len)) => {
                state.land(peer, sink);
                match sink.place(peer, &head, len) {
                    Some(at) => _ = state.arriving.insert(peer, Some(NonNull::slice_from_raw_parts(at, len))),
                    None => state.lose(peer, sink),
                }
            }
            Some(Event::Settle) => {
                while let Some(&peer) = state.arriving.keys().next() {
                    state.land(peer, sink);
                }
                for (token, (_, body)) in std::mem::take(&mut state.sending) {
                    // SAFETY: as in `land`.
                    let bytes = body.map_or(&[][..], |body| unsafe { body.as_ref() });
                    std::hint::black_box(bytes.to_vec());
                    sink.done(token);
                }
            }
            Some(Event::Lose(peer)) => state.lose(peer, sink),
        }
        Ok(true)
    }

    fn recall(&mut self, _: usize, token: u64) -> bool {
        lock(&self.0).sending.entry(token).and_modify(|sending| sending.1 = None);
        true
    }

    fn divert(&mut self, from: usize) -> bool {
        lock(&self.0).arriving.entry(from).and_modify(|room| *room = None);
        true
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn rest(&mut self) -> Duration {
        Duration::ZERO
    }

    fn has_delivered(&mut self, _: usize) -> bool {
        !lock(&self.0).needs_receipts
    }

    fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
