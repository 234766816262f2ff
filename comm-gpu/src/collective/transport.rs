//! Moves data to and from the ranks that our kernels do not reach: by NCCL, or else through the host.

use bytemuck::{Pod, must_cast};
use comm_core::Result;
use comm_core::internal::agreement::{Call, Signature};

use super::order::Turn;
use super::record;
use crate::kernels::{Offer, Record};
use crate::local::Span;
use crate::nccl::{self, Communicator};
use crate::pause::Pause;
use crate::staging::{Exchange, Work};
use crate::team::waits::{Awaited, Wait};
use crate::{Gpu, Slice};

/// The tags with which a rank says that it has queued a step of a collective, a send or a receive.
const STEP: u32 = 0;
const SEND: u32 = 1;
const RECEIVE: u32 = 2;

/// One side of a message.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    pub(crate) peer: usize,
    pub(crate) span: Span,
    pub(crate) is_send: bool,
    /// What the other side's must equal.
    pub(super) signature: Signature,
    pub(super) offer: Offer,
}

impl Transfer {
    pub(super) fn new<T: Pod>(
        gpu: &Gpu,
        operation: &'static str,
        view: Slice<'_, T>,
        peer: usize,
        is_send: bool,
    ) -> Result<Self> {
        gpu.check_rank(operation, if is_send { "target" } else { "source" }, peer)?;
        let span = view.span(operation, &gpu.device)?;
        Ok(Self {
            peer,
            span,
            is_send,
            signature: Signature::of::<T>(Call::Message, view.len()),
            offer: Offer::default(),
        })
    }

    /// Lets the receiver of a send read it in place, if it can. That holds only until the program's next call.
    pub(super) fn offered(self, gpu: &Gpu, operation: &'static str) -> Result<Self> {
        Ok(if self.is_send { Self { offer: gpu.offer(operation, self.span)?, ..self } } else { self })
    }

    /// What the other side is told, given the record of the whole call.
    pub(crate) fn record(&self, of_call: Record) -> Record {
        Record { signature: must_cast(self.signature), ..of_call }
    }
}

impl Turn<'_> {
    /// A part of a collective.
    pub(super) fn transfer(&self, peer: usize, span: Span, is_send: bool) -> Transfer {
        let signature = Signature::of::<u8>(Call::Message, span.bytes);
        Transfer { peer, span, is_send, signature, offer: Offer::default() }
    }

    fn host(&self) -> &Exchange {
        self.gpu.exchange.as_ref().expect("a team whose kernels cannot do everything has the thread")
    }

    /// Holds the stream until the hosts have found that all make the same call. They do not wait for the streams.
    pub(super) fn compare_on_host(&self) -> Result<()> {
        let step = self.host().start(self, Work::Compare(record::signature(&self.record)))?;
        self.await_step_queued(0..self.gpu.size()).and_then(|()| self.await_step(step))
    }

    /// Queues transfers that go on together, and what `meanwhile` queues. That must not wait for other ranks
    /// if NCCL is in use. `are_agreed` says that the lengths are known to match.
    pub(super) fn exchange(
        &self,
        transfers: Vec<Transfer>,
        are_agreed: bool,
        meanwhile: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if transfers.is_empty() {
            return meanwhile();
        }
        let on_host = || self.host().start(self, Work::Transfer(transfers.clone(), self.record));
        if let Some(communicator) = &self.gpu.nccl {
            if !are_agreed {
                // NCCL leaves it undefined what a send does to a shorter receive.
                self.await_step(on_host()?)?;
            }
            return self.by_nccl(communicator, &transfers).and_then(|()| meanwhile());
        }
        let step = on_host()?;
        let tags =
            |it: &Transfer| if it.is_send { (it.peer, SEND, RECEIVE) } else { (it.peer, RECEIVE, SEND) };
        self.await_queued(transfers.iter().map(tags))?;
        meanwhile().and_then(|()| self.await_step(step))
    }

    fn by_nccl(&self, communicator: &Communicator, transfers: &[Transfer]) -> Result<()> {
        let (health, pause, first) = (&self.gpu.health, Pause::new(), transfers[0].peer);
        let group = Vec::from_iter(transfers.iter().map(|&Transfer { peer, span, is_send, .. }| {
            nccl::Transfer { peer, address: span.start, bytes: span.bytes, is_send }
        }));
        let on =
            if transfers.iter().all(|it| it.peer == first) { Awaited::Rank(first) } else { Awaited::Host };
        // NCCL's kernels do not say how long they have waited, and the first group with a peer waits for that peer.
        let check = || health.note_host_wait(pause.waited());
        self.marked(Wait { on, ..self.wait }, None, |_| {
            // SAFETY: the buffers are this device's, and the other side of each has the same length.
            unsafe { communicator.exchange(&group, self.stream.raw(), &check) }
                .map_err(|error| health.blame(error))
        })
    }

    /// [`await_queued`](Self::await_queued) for a step that all of these ranks take.
    pub(super) fn await_step_queued(&self, ranks: impl Iterator<Item = usize>) -> Result<()> {
        self.await_queued(ranks.filter(|&rank| rank != self.gpu.rank()).map(|rank| (rank, STEP, STEP)))
    }

    /// The streams of one process can share a hardware queue, where a wait would block a rank that queues its
    /// side later. So in such a team this blocks until the peers have queued theirs. Each comes with the tag
    /// that it is sent and the tag that is awaited from it.
    fn await_queued(&self, mut peers: impl Iterator<Item = (usize, u32, u32)>) -> Result<()> {
        if !self.gpu.peers.share_a_queue {
            return Ok(());
        }
        self.gpu.team.scope(|scope| {
            peers.try_for_each(|(peer, mine, theirs)| {
                scope.send::<u8>(&[], peer, mine)?;
                scope.recv::<u8>(&mut [], peer, theirs).map(drop)
            })
        })
    }
}
