//! A team's collectives and messages share its flags and bounce space, so each follows the last, whatever their
//! streams.
//!
//! An event for each call would double its cost. Instead a call's last kernel stores the call's number, and a
//! call on another stream waits for that.

use std::cell::{Cell, RefCell};
use std::ops::Deref;
use std::sync::{Arc, Weak};

use comm_core::internal::OuterCall;
use comm_core::internal::agreement::Signature;
use comm_core::{Cmp, Result, Signal};

use super::record;
use crate::kernels::{self, PutSignal, Record};
use crate::local::Event;
use crate::team::Submission;
use crate::team::stream_state::StreamState;
use crate::{Device, Gpu};

#[derive(Debug)]
pub(crate) struct Order {
    turns: Cell<u64>,
    collectives: Cell<u64>,
    /// The stream and the number of the last call that was not captured.
    last: RefCell<(Weak<StreamState>, u64)>,
    /// The capture that took the last call that was, and an event that follows that call.
    last_capture: Cell<Option<u64>>,
    last_captured: Event,
}

impl Order {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        Ok(Self {
            turns: Cell::new(0),
            collectives: Cell::new(0),
            last: RefCell::default(),
            last_capture: Cell::new(None),
            last_captured: Event::new(device)?,
        })
    }

    /// Counts from 1, alike on all ranks.
    pub(super) fn next_collective(&self) -> u64 {
        self.collectives.update(|count| count + 1);
        self.collectives.get()
    }
}

/// A call that is being queued, and has the team's flags and bounce space to itself.
pub(super) struct Turn<'a> {
    call: Submission<'a>,
    number: u64,
    pub(super) record: Record,
    is_published: Cell<bool>,
}

impl<'a> Deref for Turn<'a> {
    type Target = Submission<'a>;

    fn deref(&self) -> &Self::Target {
        &self.call
    }
}

impl Gpu {
    /// `sequence` is the number of a collective, or 0 for messages.
    pub(super) fn in_turn<'a>(
        &self,
        call: Submission<'a>,
        signature: Signature,
        sequence: u64,
        body: impl FnOnce(&Turn<'a>) -> Result<()>,
    ) -> Result<()> {
        let _site = OuterCall::new(call.wait.site);
        self.order.turns.update(|count| count + 1);
        let record = record::new(signature, sequence, self.rank(), call.site);
        let turn = Turn { call, number: self.order.turns.get(), record, is_published: Cell::new(false) };
        turn.call.run(|| turn.follow().and_then(|()| body(&turn)).and_then(|()| turn.finish()))
    }
}

impl Turn<'_> {
    /// The call as a kernel of the clique takes it. Nothing may be queued after the one that `is_last`.
    pub(super) fn arguments(&self, is_last: bool) -> kernels::Turn {
        self.is_published.set(is_last);
        kernels::Turn {
            team: self.team,
            clique: self.gpu.clique.arguments,
            number: self.number,
            publishes: (is_last && self.capture.is_none()).into(),
            record: self.record,
        }
    }

    fn follow(&self) -> Result<()> {
        let order = &self.gpu.order;
        if self.capture.is_some() {
            let has_earlier = order.last_capture.get() == self.capture;
            return if has_earlier { order.last_captured.hold(self.stream) } else { Ok(()) };
        }
        let (stream, number) = &*order.last.borrow();
        if stream.as_ptr() == Arc::as_ptr(&self.state)
            || !stream.upgrade().is_some_and(|state| state.is_busy())
        {
            return Ok(());
        }
        self.await_flag(self.gpu.clique.finished(), Cmp::Ge, *number)
    }

    fn finish(&self) -> Result<()> {
        let order = &self.gpu.order;
        if self.capture.is_some() {
            order.last_capture.set(self.capture);
            return order.last_captured.record(self.stream);
        }
        order.last.replace((Arc::downgrade(&self.state), self.number));
        if self.is_published.get() {
            return Ok(());
        }
        let signal =
            PutSignal::default().with_signal(self.gpu.clique.finished().address, Signal::Set(self.number));
        // SAFETY: the flag is in this rank's heap.
        unsafe { self.gpu.kernels.put_signal(signal, self.stream) }
    }
}
