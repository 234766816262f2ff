//! Runs a team's collectives one after another, in the order in which they were called.

use std::collections::VecDeque;

use super::across::Across;
use super::node::{Cursor, Fold, Move, Workspace};
use super::sequence::{EndpointRef, Sequence, Turn};
use super::task::{Folding, Moving, Task};
use super::{Signature, TeamState};
use crate::Result;
use crate::base::site::Site;
use crate::group::Group;
use crate::p2p::Endpoint;
use crate::progress::{Awaited, Step};

/// One rank's part in all of a team's collectives.
pub(crate) struct Engine {
    pub(crate) workspace: Workspace,
    /// The stage between nodes, which a team on one has not.
    pub(super) across: Option<Box<Across>>,
    /// Collectives that were started and not waited for, and where. The first is running.
    queue: VecDeque<(Signature, Site, Work)>,
    cursor: Cursor,
    /// How many sequences have finished, and how often one has advanced.
    finished: u64,
    pub(crate) steps: u64,
}

// SAFETY: its pointers are to its own memory and to the buffers of pending collectives, which hold `Pod` data and are lent
// until those end. A user's function is there only during a blocking call, which holds the engine, or once the team has
// failed. Nothing else has a clone of an `Rc` in it.
unsafe impl Send for Engine {}

/// The commonest calls on one node need no allocation.
enum Work {
    Fold(Fold),
    Move(Move),
    Sequence(Box<Sequence>),
}

/// The place of a non-blocking collective in the order of all.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket(u64);

impl Engine {
    pub(super) fn new(group: &Group) -> Self {
        let across = group.span.as_ref().map(|_| Box::new(Across::new(group)));
        let (queue, cursor, finished, steps) = Default::default();
        Self { workspace: Workspace::new(group), across, queue, cursor, finished, steps }
    }

    /// That of the last collective in the queue.
    #[inline]
    pub(super) fn last_ticket(&self) -> Option<Ticket> {
        (!self.queue.is_empty()).then(|| Ticket(self.finished + self.queue.len() as u64 - 1))
    }

    pub(crate) fn is_finished(&self, ticket: Ticket) -> bool {
        ticket.0 < self.finished
    }

    /// # Safety
    /// The task's buffers stay valid until it is finished or the team has failed, and its operator is built in.
    #[inline(always)]
    pub(super) unsafe fn enqueue(
        &mut self,
        group: &Group,
        signature: Signature,
        site: Site,
        task: Task,
    ) -> Ticket {
        if let Some(across) = &self.across {
            group.count_collective();
            if signature.is_refused() {
                group.announce_refusal(
                    (signature.name(), site),
                    self.finished + 1,
                    &across.neighbours(group),
                );
            }
        }
        let work = match (task, &self.across) {
            (Task::Fold(folding @ Folding { identity: None, .. }), None) => {
                Work::Fold(Fold::new(group, folding))
            }
            (Task::Move(Moving { pattern, block, outgoing, incoming, counts: None }), None) => {
                // SAFETY: the caller's promise.
                Work::Move(unsafe { Move::new(group, pattern, block, outgoing, incoming) })
            }
            _ => Work::Sequence(Box::new(Sequence::new(task))),
        };
        self.queue.push_back((signature, site, work));
        Ticket(self.finished + self.queue.len() as u64 - 1)
    }

    /// Moves the queue along, and says whether it moved.
    #[inline]
    pub(super) fn progress(&mut self, group: &Group, endpoint: EndpointRef<'_>) -> bool {
        !self.queue.is_empty() && self.advance_queue(group, endpoint)
    }

    fn advance_queue(&mut self, group: &Group, mut endpoint: EndpointRef<'_>) -> bool {
        let before = self.steps;
        while let Some((signature, site, work)) = self.queue.front_mut().filter(|_| group.check().is_ok()) {
            let (workspace, site, endpoint) = (&mut self.workspace, &|| *site, endpoint.reborrow());
            let mut turn =
                Turn { group, endpoint, workspace, signature: *signature, site, steps: self.steps };
            let fail = |error| group.fail_round(error, site());
            let outcome = match work {
                Work::Fold(fold) => turn.run(&mut self.cursor, fold).map_err(fail),
                Work::Move(moving) => turn.run(&mut self.cursor, moving).map_err(fail),
                Work::Sequence(sequence) => sequence.advance(&mut turn, self.across.as_deref_mut()),
            };
            self.steps = turn.steps;
            if !matches!(outcome, Ok(true)) {
                break;
            }
            self.finished += 1;
            self.queue.pop_front();
        }
        self.steps != before
    }

    /// Goes on with a blocking collective, and says whether it is finished. An error has failed the team.
    #[inline]
    pub(super) fn advance(
        &mut self,
        group: &Group,
        endpoint: EndpointRef<'_>,
        (signature, site): (Signature, &dyn Fn() -> Site),
        sequence: &mut Sequence,
    ) -> Result<bool> {
        let mut turn =
            Turn { group, endpoint, workspace: &mut self.workspace, signature, site, steps: self.steps };
        let outcome = sequence.advance(&mut turn, self.across.as_deref_mut());
        self.steps = turn.steps;
        outcome.inspect(|&is_finished| self.finished += u64::from(is_finished))
    }

    /// For a wait that has found nothing to do. It may sleep for a moment, unless transfers are pending.
    #[inline]
    pub(super) fn idle<R>(&mut self, group: &Group, state: &TeamState) -> Step<R> {
        if let Some(across) = &mut self.across
            && !state.endpoint().has_transfers()
        {
            across.nap(group, &self.workspace);
        }
        Step::Idle
    }

    pub(crate) fn awaited(&self, group: &Group, endpoint: &Endpoint) -> Awaited {
        match &self.across {
            Some(across) => {
                Awaited::Collective(across.awaited(group, &self.workspace, endpoint), self.finished + 1)
            }
            None => Awaited::Collective(self.workspace.awaited(group), self.workspace.rounds.number().into()),
        }
    }
}
