//! Runs a team's collectives one after another, in the order in which they were called.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::across::Across;
use super::node::{Cursor, Fold, Move, Workspace};
use super::sequence::{EndpointRef, Sequence, Turn};
use super::task::{Epilogue, Folding, Footprint, Moving, Task};
use super::{Signature, TeamState};
use crate::base::site::Site;
use crate::group::{CLOSED, Group};
use crate::p2p::Endpoint;
use crate::progress::Awaited;
use crate::shm::rounds::DEPTH;
use crate::{Error, Result};

/// One rank's part in all of a team's collectives.
pub(crate) struct Engine {
    pub(crate) workspace: Workspace,
    /// The stage between nodes, which a team on one has not.
    pub(super) across: Option<Box<Across>>,
    /// Collectives that were started and not waited for, and where. The first is running.
    queue: VecDeque<(Signature, Site, Work, Option<Epilogue<'static>>)>,
    cursor: Cursor,
    /// On one node, the first few in the queue, which have posted their first rounds. One that has more rounds, or whose
    /// round decides how the next is laid out, is `None` and the last.
    posted: VecDeque<Option<Footprint>>,
    /// How many sequences have finished, and how often one has advanced.
    finished: u64,
    pub(crate) steps: u64,
    pub(super) tally: Arc<Tally>,
}

/// How far the queue has come, for threads that do not have the engine.
#[derive(Default)]
pub(crate) struct Tally {
    finished: AtomicU64,
    steps: AtomicU64,
}

impl Tally {
    #[inline]
    pub(crate) fn is_finished(&self, ticket: Ticket) -> bool {
        // Pairs with the release in `advance_queue`: who sees it finished sees its result.
        ticket.0 < self.finished.load(Acquire)
    }

    /// A number that grows whenever a queued collective advances or finishes.
    pub(crate) fn steps(&self) -> u64 {
        self.finished.load(Acquire) + self.steps.load(Relaxed)
    }
}

// SAFETY: its pointers are to its own memory and to the buffers of pending collectives, which hold `Pod` data and are lent
// until those end. A user's function is `Send`, or else is there only during a blocking call, which holds the engine, or
// once the team has failed. Nothing else has a clone of an `Rc` in it.
unsafe impl Send for Engine {}

/// The commonest calls on one node need no allocation.
enum Work {
    Fold(Fold),
    Move(Move),
    Sequence(Box<Sequence>),
}

/// The place of a non-blocking collective in the order of all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(u64);

impl Engine {
    pub(super) fn new(group: &Group) -> Self {
        let across = group.span.as_ref().map(|_| Box::new(Across::new(group)));
        let (queue, cursor, posted, finished, steps, tally) = Default::default();
        Self { workspace: Workspace::new(group), across, queue, cursor, posted, finished, steps, tally }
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
    /// As for [`Collectives::start`](super::Collectives::start).
    #[inline(always)]
    pub(super) unsafe fn start(
        &mut self,
        (group, endpoint): (&Group, EndpointRef<'_>),
        signature: Signature,
        site: Site,
        (task, epilogue): (Task, Option<Epilogue<'static>>),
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
            (Task::Fold(folding @ Folding { identity: None, .. }), None) if folding.op.commutes() => {
                Work::Fold(Fold::new(group, folding))
            }
            (Task::Move(Moving { pattern, block, outgoing, incoming, counts: None }), None) => {
                // SAFETY: the caller's promise.
                Work::Move(unsafe { Move::new(group, pattern, block, outgoing, incoming) })
            }
            _ => Work::Sequence(Box::new(Sequence::new(task))),
        };
        let is_held = self.across.as_mut().is_some_and(|across| {
            across.followers.push((group, &across.nodes), (signature, task), epilogue.is_some())
        });
        self.queue.push_back((signature, site, work, epilogue));
        let ticket = Ticket(self.finished + self.queue.len() as u64 - 1);
        let has_joined = self.across.is_none() && self.post_ahead(group, Footprint::of(group, &task));
        if !is_held && !has_joined {
            self.advance_queue(group, endpoint);
        }
        self.across.iter_mut().for_each(|across| across.followers.note_started());
        ticket
    }

    /// Posts the first round of the last in the queue, if all before it have posted their only one and leave its buffers
    /// alone. Short collectives that are started together then wait for their peers together.
    /// Says whether it has joined others in that, and so needs nothing more now.
    #[inline]
    fn post_ahead(&mut self, group: &Group, footprint: Footprint) -> bool {
        let is_apart =
            |earlier: &Option<Footprint>| earlier.as_ref().is_some_and(|it| !it.conflicts_with(&footprint));
        let before = self.queue.len() - 1;
        let has_room = before == self.posted.len() && before < DEPTH && group.gate() & CLOSED == 0;
        if !(has_room && self.posted.iter().all(is_apart)) {
            return false;
        }
        let (signature, _, work, epilogue) = &mut self.queue[before];
        let (rounds, is_trial) = match work {
            // An attachment may touch any memory.
            _ if epilogue.is_some() => return false,
            Work::Fold(fold) => (self.workspace.post(fold, 0, *signature, group), fold.is_trial()),
            Work::Move(moving) => (self.workspace.post(moving, 0, *signature, group), false),
            Work::Sequence(_) => return false,
        };
        self.posted.push_back((rounds == 1 && !is_trial).then_some(footprint));
        self.cursor = Cursor::with_written(1);
        rounds == 1 && before > 0
    }

    /// Moves the queue along, and says whether it moved.
    #[inline]
    pub(super) fn progress(&mut self, group: &Group, endpoint: EndpointRef<'_>) -> bool {
        !self.queue.is_empty() && {
            self.across.iter_mut().for_each(|across| across.followers.end_burst());
            self.advance_queue(group, endpoint)
        }
    }

    fn advance_queue(&mut self, group: &Group, mut endpoint: EndpointRef<'_>) -> bool {
        let before = self.steps;
        if self.posted.len() > 1 {
            self.workspace.rounds.watch_posted(&group.segment);
        }
        while let Some((signature, site, work, epilogue)) =
            self.queue.front_mut().filter(|_| group.check().is_ok())
        {
            let (workspace, site, endpoint) = (&mut self.workspace, &|| *site, endpoint.reborrow());
            let mut turn =
                Turn { group, endpoint, workspace, signature: *signature, site, steps: self.steps };
            let fail = |error| group.fail_round(error, site());
            epilogue.iter().for_each(|epilogue| epilogue.begin());
            let outcome = match work {
                Work::Fold(fold) => turn.run(&mut self.cursor, fold).map_err(fail),
                Work::Move(moving) => turn.run(&mut self.cursor, moving).map_err(fail),
                // A reduction's function may run on a thread, or in a call, that has nothing to do with it.
                Work::Sequence(sequence) => {
                    let advance =
                        AssertUnwindSafe(|| sequence.advance(&mut turn, self.across.as_deref_mut()));
                    catch_unwind(advance).unwrap_or_else(|_| {
                        let detail =
                            format!("{}{} panicked on rank {}", signature.name(), site(), group.rank);
                        Err(group.fail(Error::unusable(detail)))
                    })
                }
            };
            self.steps = turn.steps;
            if !matches!(outcome, Ok(true)) {
                break;
            }
            epilogue.iter().for_each(|epilogue| epilogue.finish());
            self.finished += 1;
            self.queue.pop_front();
            self.posted.pop_front();
            self.cursor = Cursor::with_written(self.posted.len().min(1));
            self.tally.finished.store(self.finished, Release);
            // Another thread may be asleep in a wait for it.
            group.own().control.wake();
        }
        self.tally.steps.store(self.steps, Relaxed);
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

    /// For a wait that can go no further. It may sleep for a moment, unless transfers are pending, and says whether it has.
    #[inline]
    pub(super) fn nap(&mut self, group: &Group, state: &TeamState) -> bool {
        let is_free = |_: &&mut Box<Across>| !state.endpoint().has_transfers();
        self.across.as_mut().filter(is_free).is_some_and(|across| across.nap(group, &self.workspace))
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
