//! Puts a peer's messages in order, and hands them to the core one at a time.

use std::collections::BTreeMap;
use std::ptr::{self, NonNull};

use comm_core::internal::{Head, LONGEST_BODY, Loss, Sink};

use super::{Local, Peer, Stage};
use crate::ucx::codec::{FIRST_NUMBER, Label};
use crate::ucx::safe::{Body, Offer, Purpose};

pub(super) struct Incoming {
    /// The number of the message that is due.
    next: u64,
    /// Messages that wait for their turn.
    early: BTreeMap<u64, (Label, Kept)>,
    /// Whether UCX is writing a body.
    is_landing: bool,
}

enum Kept {
    Copy(Vec<u8>),
    Offer(Offer),
}

impl Default for Incoming {
    fn default() -> Self {
        Self { next: FIRST_NUMBER, early: BTreeMap::new(), is_landing: false }
    }
}

impl Incoming {
    pub(super) fn finish_landing(&mut self, from: usize, sink: &mut dyn Sink) {
        if std::mem::take(&mut self.is_landing) {
            sink.landed(from);
        }
    }
}

impl Peer {
    /// Whether UCX may be writing a body. Once the peer is cut off, any of its operations may be that one.
    pub(in crate::ucx) fn is_landing(&self) -> bool {
        self.incoming.is_landing || matches!(self.stage, Stage::Releasing(..))
    }

    /// Takes a message, from inside UCX. Returns whether that leaves something for `attend`.
    #[inline]
    pub(in crate::ucx) fn on_message(
        &mut self,
        sink: &mut dyn Sink,
        number: u32,
        label: Label,
        body: Body<'_>,
    ) -> bool {
        if !self.is_listening() {
            return false;
        }
        if label == Label::Hello {
            self.handshake.has_heard = true;
            return true;
        }
        let incoming = &mut self.incoming;
        let ahead = number.wrapping_sub(incoming.next as u32);
        if let (0, false, Label::Frame(head), Body::Here(bytes)) = (ahead, incoming.is_landing, &label, &body)
        {
            incoming.next += 1;
            let is_accepted = self.deliver(sink, head, bytes);
            return !is_accepted || !self.incoming.early.is_empty();
        }
        let kept = match body {
            Body::Here(bytes) => Kept::Copy(bytes.to_vec()),
            Body::Offered(offer) => Kept::Offer(offer),
        };
        let number = incoming.next + u64::from(ahead);
        if ahead > u32::MAX / 2 || incoming.early.contains_key(&number) {
            self.cut(Loss::Broken("it sent a frame twice".to_owned()));
        } else {
            incoming.early.insert(number, (label, kept));
        }
        true
    }

    /// Delivers the messages whose turn has come. Returns whether there were any.
    pub(super) fn deliver_early(&mut self, local: &Local, sink: &mut dyn Sink) -> bool {
        let first = self.incoming.next;
        while self.is_listening()
            && !self.incoming.is_landing
            && let Some((label, kept)) = self.incoming.early.remove(&self.incoming.next)
        {
            self.incoming.next += 1;
            match (label, kept) {
                (Label::Hello, _) => {}
                (Label::Farewell { wants_answer }, _) => self.on_farewell(wants_answer),
                (Label::Frame(head), Kept::Copy(bytes)) => _ = self.deliver(sink, &head, &bytes),
                // A link that is ending declines what it would only throw away.
                (Label::Frame(_), Kept::Offer(_)) if local.leaving.is_some() => {}
                (Label::Frame(head), Kept::Offer(offer)) => self.fetch(local, sink, &head, offer),
            }
        }
        self.incoming.next != first
    }

    fn is_listening(&self) -> bool {
        matches!(self.stage, Stage::Open | Stage::Draining(..))
    }

    #[inline]
    fn deliver(&mut self, sink: &mut dyn Sink, head: &Head, bytes: &[u8]) -> bool {
        let Some(into) = self.place(sink, head, bytes.len()) else { return false };
        // SAFETY: the core lends room for that many bytes, until it is told that they have landed.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), into.as_ptr(), bytes.len()) };
        sink.landed(self.rank);
        true
    }

    fn fetch(&mut self, local: &Local, sink: &mut dyn Sink, head: &Head, offer: Offer) {
        if let Stage::Draining(loss, _) = &self.stage {
            return self.cut(loss.clone());
        }
        let Some(into) = self.place(sink, head, offer.len()) else { return };
        self.incoming.is_landing = true;
        // SAFETY: the core lends the room until `landed` or `lost`, and both wait for this operation.
        let has_ended = unsafe { offer.receive(self.rank, into) };
        self.track(local, Purpose::Receive, has_ended);
    }

    #[inline]
    fn place(&mut self, sink: &mut dyn Sink, head: &Head, len: usize) -> Option<NonNull<u8>> {
        let into = if len <= LONGEST_BODY { sink.place(self.rank, head, len) } else { None };
        if into.is_none() {
            self.cut(Loss::Broken(format!("it sent a bad frame of {len} bytes, which was refused")));
        }
        into
    }
}
