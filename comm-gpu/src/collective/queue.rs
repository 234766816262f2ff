//! Queues a collective by the way that suits the team, or a refusal in its place.

use comm_core::Result;
use comm_core::internal::agreement::{Call, Signature};

use super::Transfer;
use super::order::Turn;
use super::task::{Shape, Task};
use crate::local::{Horizon, Span};
use crate::team::agreement::agree;
use crate::team::waits::{Awaited, Wait};
use crate::{Gpu, Stream};

pub(super) const UNMAPPED: &str = "some of the ranks have not mapped each other";
pub(super) const SHARED_QUEUE: &str = "some of the ranks are threads on one GPU";

impl Gpu {
    /// Queues a collective whose arguments have been `checked`, by running `body` in its turn.
    ///
    /// If the call is refused, the other ranks are still told. Unless they refuse it too, that is a mismatch.
    #[track_caller]
    pub(super) fn collective<T>(
        &self,
        signature: Signature,
        checked: Result<T>,
        stream: &Stream,
        body: impl FnOnce(&Turn<'_>, T) -> Result<()>,
    ) -> Result<()> {
        self.health.check()?;
        let on = if self.across.is_some() { Awaited::Host } else { Awaited::Named };
        let (wait, sequence) = (Wait::here(signature.name(), on), self.order.next_collective());
        let obstacle =
            self.across.as_ref().map(|_| UNMAPPED).or(self.peers.share_a_queue.then_some(SHARED_QUEUE));
        let call = self.attach(wait.operation, stream).and_then(|call| call.refuse_capture(obstacle));
        let (error, call) = match (checked, call) {
            (Ok(checked), Ok(call)) => {
                return self.in_turn(call.waiting(wait), signature, sequence, |turn| body(turn, checked));
            }
            (Err(error), call) => (error, call.ok()),
            (_, Err(error)) => (error, None),
        };
        // If this cannot be queued, the team has failed, and the next call says so.
        _ = call.map_or_else(|| self.attach(wait.operation, &self.agreements), Ok).and_then(|call| {
            self.in_turn(call.waiting(wait), signature.refused(), sequence, |turn| turn.compare(true))
        });
        Err(error)
    }

    /// For a binding that has found a bad argument: returns `error`, and gives a mismatch to the ranks that have none.
    #[doc(hidden)]
    #[track_caller]
    pub fn refuse(&self, call: Call, error: comm_core::Error, stream: &Stream) -> Result<()> {
        self.collective(Signature::new(call), Err(error), stream, |_, ()| Ok(()))
    }

    /// Begins a collective that the hosts carry out. It is compared like any other, after the team's earlier
    /// calls are done. Returns `checked` if that is a success on all ranks.
    #[track_caller]
    pub(crate) fn begin_on_host<R>(&self, call: Call, signature: Signature, checked: Result<R>) -> Result<R> {
        // Replays are not counted, so they can be told from this call only by being over.
        let replays = self.has_graphs().then(|| Horizon::now(&self.device).ok()).flatten();
        let waited = replays.map_or(Ok(()), |work| self.agreements.wait_for(|| Ok(work.has_passed())));
        self.collective(signature, Ok(()), &self.agreements, |turn, ()| turn.compare(true))?;
        let compared = self.agreements.synchronize();
        self.health.check()?;
        let agreed = agree(&self.team, call, waited.and(compared).and(checked));
        self.health.check().and(agreed)
    }
}

impl Turn<'_> {
    /// Holds the stream until all ranks are known to make the same call.
    pub(super) fn compare(&self, is_last: bool) -> Result<()> {
        match self.gpu.across {
            Some(_) => self.compare_on_host(),
            None => self.among_members(&Task::default(), is_last),
        }
    }

    pub(super) fn barrier(&self) -> Result<()> {
        self.compare(true)?;
        self.gpu.across.as_ref().map_or(Ok(()), |across| across.barrier(self))
    }

    pub(super) fn run(&self, task: &Task) -> Result<()> {
        if let (1, Some(input), Some(output)) = (self.gpu.size(), task.input, task.output) {
            // SAFETY: both have been checked, and are as long as each other. They overlap only if they are equal.
            return unsafe {
                self.copy(output.start, input.start, if input == output { 0 } else { input.bytes })
            };
        }
        let Some(across) = &self.gpu.across else { return self.among_members(task, true) };
        self.compare(false)?;
        match task.shape {
            _ if task.block == 0 => Ok(()),
            // No two ranks get the same block, so nothing is gained by passing blocks on.
            Shape { splits: true, joins: true, .. }
            | Shape { splits: true, source: Some(_), .. }
            | Shape { joins: true, target: Some(_), .. } => self.messages(self.blocks_of(task), true),
            _ => across.run(self, task),
        }
    }

    pub(super) fn all_to_all_varying(&self, transfers: Vec<Transfer>) -> Result<()> {
        if self.gpu.exchange.is_none() {
            return self.launch_messages(transfers, true, true);
        }
        self.compare(false).and_then(|()| self.messages(transfers, false))
    }

    /// The blocks that this rank sends and receives if each goes straight to its rank.
    fn blocks_of(&self, &Task { shape, input, output, block, offer, .. }: &Task) -> Vec<Transfer> {
        let side = |whole: Option<Span>, is_cut: bool, only: Option<usize>, is_send: bool| {
            let peers = only.map_or(0..self.gpu.size(), |rank| rank..rank + 1);
            peers.filter_map(move |peer| {
                let at = if is_cut { peer * block } else { 0 };
                let offer = crate::kernels::Offer { offset: offer.offset + at as u64, ..offer };
                Some(Transfer { offer, ..self.transfer(peer, whole?.part(at, block), is_send) })
            })
        };
        side(input, shape.splits, shape.target, true)
            .chain(side(output, shape.joins, shape.source, false))
            .collect()
    }
}
