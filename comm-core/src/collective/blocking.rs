//! Starting a team's collectives, and running them to their end.

use std::cell::RefCell;
use std::sync::atomic::Ordering::Relaxed;

use super::engine::{Engine, Ticket};
use super::node::{Barrier, Cursor, Fold, Machine, Move, VaryingMove, Workspace, longest_element, short};
use super::sequence::Sequence;
use super::task::{Epilogue, Folding, Moving, Task};
use super::{Call, Signature, TeamState};
use crate::base::copy;
use crate::base::reduce::Folder;
use crate::group::Group;
use crate::progress::{Awaited, Borrowed, Caller, Step, Waiter};
use crate::shm::rounds::{Draft, INLINE, Round, TreeFold};
use crate::{Error, Result};

/// On how many of its first turns on a shared core a rank may look for a round again and again. If that takes longer,
/// somebody is busy.
const TURNS_WITH_SPINS: u32 = 2;

/// A thread's way to a team's collectives.
#[derive(Clone, Copy)]
pub(crate) struct Collectives<'a> {
    pub(crate) caller: &'a Caller,
    pub(crate) state: &'a TeamState,
}

/// Fails the team if a collective is left early, by an error or by a panic in the user's function.
struct Unfinished<'a>(&'a Group, &'static str);

impl Drop for Unfinished<'_> {
    #[cold]
    fn drop(&mut self) {
        self.0.abandon(self.1);
    }
}

impl<'a> Collectives<'a> {
    #[inline(always)]
    pub(crate) fn group(self) -> &'a Group {
        &self.caller.group
    }

    #[inline]
    pub(crate) fn waiter(self, operation: &'static str) -> Waiter<'a> {
        Waiter { driver: Some(self.state), ..self.caller.waiter(operation) }
    }

    #[inline(always)]
    pub(crate) fn engine(self, operation: &'static str) -> Result<Borrowed<'a, Engine>> {
        #[cold]
        fn reentered(operation: &'static str) -> Error {
            Error::invalid(
                operation,
                "a reduction's own function may not take part in a collective of the same team",
            )
        }
        self.state.engine().ok_or_else(|| reentered(operation))
    }

    /// The engine, for a blocking collective, once all earlier ones have finished.
    #[inline(always)]
    fn idle_engine(self, operation: &'static str) -> Result<Borrowed<'a, Engine>> {
        let engine = self.engine(operation)?;
        let Some(last) = engine.last_ticket() else { return Ok(engine) };
        drop(engine);
        self.drain(operation, last)
    }

    /// Waits until the collectives that have been started are finished.
    pub(crate) fn await_started(self, operation: &'static str) -> Result<()> {
        self.idle_engine(operation).map(drop)
    }

    #[cold]
    fn drain(self, operation: &'static str, last: Ticket) -> Result<Borrowed<'a, Engine>> {
        self.all_or_fail(operation, || self.await_ticket(operation, last))
            .and_then(|()| self.engine(operation))
    }

    pub(crate) fn await_ticket(self, operation: &'static str, ticket: Ticket) -> Result<()> {
        let mut seen = match self.engine(operation)? {
            engine if engine.is_finished(ticket) => return Ok(()),
            engine => engine.steps,
        };
        let look = || match self.state.engine() {
            Some(engine) if engine.is_finished(ticket) => Step::Done(()),
            Some(engine) if std::mem::replace(&mut seen, engine.steps) != seen => Step::Moved,
            Some(mut engine) => {
                if engine.nap(self.group(), self.state) {
                    Step::Moved
                } else {
                    Step::Idle
                }
            }
            None => Step::Idle,
        };
        self.waiter(operation).drive_until(look, || self.awaited())
    }

    /// Whom the first of the queue waits for.
    pub(crate) fn awaited(self) -> Awaited {
        self.state
            .engine()
            .map_or(Awaited::Ranks(Vec::new()), |engine| engine.awaited(self.group(), &self.state.endpoint()))
    }

    /// Runs the steps of a collective that has several, and fails the team if they stop short.
    #[inline(always)]
    pub(crate) fn all_or_fail<R>(
        self,
        operation: &'static str,
        steps: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let unfinished = Unfinished(self.group(), operation);
        let done = steps()?;
        std::mem::forget(unfinished);
        Ok(done)
    }

    /// Runs a task to its end. On one node that needs no allocation and no dynamic dispatch.
    ///
    /// # Safety
    /// Its buffers are valid, and as its kind requires them.
    #[inline(always)]
    pub(crate) unsafe fn run(self, signature: Signature, task: Task) -> Result<()> {
        let (group, is_on_one_node) = (self.group(), self.group().span.is_none());
        match task {
            Task::Barrier if is_on_one_node => self.run_on_node(signature, Barrier),
            Task::Move(moving) if is_on_one_node && short::fits_move(group, &moving) => {
                // SAFETY: the caller's promise.
                let write = |room| unsafe { short::post(group, &moving, room) };
                // SAFETY: likewise.
                self.exchange(signature, write, |round, _| unsafe { short::take(group, &moving, round) })
            }
            Task::Fold(folding) if is_on_one_node && short::fits_fold(group, &folding) => {
                // SAFETY: the caller's promise.
                let write = |room| unsafe { copy::short(room, folding.input, folding.len) };
                // SAFETY: likewise.
                let fold = |round: &Round<'_>, folder: &mut _| unsafe {
                    short::fold(group, &folding, round, folder)
                };
                self.exchange(signature, write, fold).map(|()| task.finish(group.rank))
            }
            Task::Move(Moving { pattern, block, outgoing, incoming, counts: None }) if is_on_one_node => {
                // SAFETY: the caller's promise.
                self.run_on_node(signature, unsafe { Move::new(group, pattern, block, outgoing, incoming) })
            }
            Task::Move(moving) if is_on_one_node => {
                self.run_on_node(signature, VaryingMove::new(group, moving, 0))
            }
            // No built-in type is too long for a round.
            Task::Fold(folding @ Folding { op, .. })
                if is_on_one_node
                    && (op.commutes() || op.element <= longest_element(&group.segment.layout)) =>
            {
                self.run_on_node(signature, Fold::new(group, folding)).map(|()| task.finish(group.rank))
            }
            // SAFETY: the caller's promise.
            _ => unsafe { self.run_anywhere(signature, task) },
        }
    }

    /// [`run`](Self::run) for any team and any task.
    ///
    /// # Safety
    /// As for that.
    #[inline(never)]
    pub(crate) unsafe fn run_anywhere(self, signature: Signature, task: Task) -> Result<()> {
        let (group, operation) = (self.group(), signature.name());
        // It counts from now, though earlier collectives may have to finish first.
        self.engine(operation).map(|_| group.count_collective())?;
        let (engine, mut sequence) = (RefCell::new(self.idle_engine(operation)?), Sequence::new(task));
        let mut look = |may_nap: bool| {
            let (mut engine, call) = (engine.borrow_mut(), (signature, &|| self.caller.site()));
            let before = engine.steps;
            loop {
                break match group.check().and_then(|()| {
                    engine.advance(group, self.state.endpoint_ref(), (call.0, call.1), &mut sequence)
                }) {
                    Ok(false) if may_nap && engine.nap(group, self.state) => continue,
                    Ok(false) if engine.steps == before => Step::Idle,
                    Ok(false) => Step::Moved,
                    outcome => Step::Done(outcome.map(drop)),
                };
            }
        };
        // A nap at once saves polling the link. But if waits are timed, it has to be inside one.
        self.all_or_fail(operation, || match look(group.gate() == 0) {
            Step::Done(outcome) => outcome,
            _ => self
                .waiter(operation)
                .drive_until(|| look(true), || engine.borrow().awaited(group, &self.state.endpoint()))?,
        })
    }

    /// [`run`](Self::run) in a team on several nodes. It also says, at no further cost, whether any rank has a `veto`.
    ///
    /// # Safety
    /// As for that.
    pub(crate) unsafe fn run_with_veto(self, signature: Signature, task: Task, veto: bool) -> Result<bool> {
        // The leader must not take it for the veto of an earlier collective.
        drop(self.idle_engine(signature.name())?);
        if veto {
            self.group().segment.header().veto.store(1, Relaxed);
        }
        // SAFETY: the caller's promise.
        unsafe { self.run_anywhere(signature, task)? };
        Ok(std::mem::take(&mut self.engine(signature.name())?.workspace.is_vetoed))
    }

    /// Runs a machine among the ranks of this node. In a team on several, all ranks have agreed on the call before.
    #[inline(always)]
    pub(crate) fn run_on_node(self, signature: Signature, mut machine: impl Machine) -> Result<()> {
        let (group, operation, mut cursor) = (self.group(), signature.name(), Cursor::default());
        let workspace = &mut self.idle_engine(operation)?.workspace;
        let unfinished = Unfinished(group, operation);
        loop {
            match cursor.advance(&mut machine, signature, group, workspace) {
                Step::Done(outcome) => break outcome.map_err(|error| self.fail_round(error))?,
                _ => self.await_round(signature, workspace, machine.tree_fold())?,
            }
        }
        std::mem::forget(unfinished);
        Ok(())
    }

    /// The short path of such a machine with one round and its data in the sync slots. What it posts is what the
    /// machine for the same call would, so ranks may mix the two, unless that one has a tree fold it.
    /// `write` is given room for [`INLINE`] bytes, which is aligned for a word.
    #[inline(always)]
    pub(crate) fn exchange<R>(
        self,
        signature: Signature,
        write: impl FnOnce(*mut u8),
        read: impl FnOnce(&Round<'_>, &mut Folder) -> R,
    ) -> Result<R> {
        let (group, operation) = (self.group(), signature.name());
        let workspace = &mut self.idle_engine(operation)?.workspace;
        let mut draft = Draft::new([0; _]);
        write(workspace.rounds.room(&group.segment, &mut draft, INLINE));
        workspace.rounds.post(&group.segment, signature.header(), &draft, false);
        self.await_round(signature, workspace, None).inspect_err(|_| drop(group.abandon(operation)))?;
        let round = workspace.open(group, signature).map_err(|error| self.fail_round(error))?;
        Ok(read(&round, &mut workspace.folder))
    }

    #[inline(always)]
    fn await_round(self, signature: Signature, workspace: &mut Workspace, fold: TreeFold<'_>) -> Result<()> {
        let segment = &self.group().segment;
        match self.caller.spin(
            #[inline(always)]
            || workspace.rounds.is_complete(segment, signature.header(), fold).then_some(()),
        ) {
            Some(()) => Ok(()),
            None => self.await_round_slowly(signature, workspace, fold),
        }
    }

    #[inline(never)]
    fn await_round_slowly(
        self,
        signature: Signature,
        workspace: &mut Workspace,
        fold: TreeFold<'_>,
    ) -> Result<()> {
        let (group, workspace) = (self.group(), RefCell::new(workspace));
        let mut turns = 0..if group.job.takes_turns() { TURNS_WITH_SPINS } else { 0 };
        let look = || {
            let rounds = &mut workspace.borrow_mut().rounds;
            let mut looks = 0;
            while !rounds.is_complete(&group.segment, signature.header(), fold) {
                looks = if looks == 0 {
                    turns.next().map_or(0, |_| rounds.looks_before_yield(&group.segment))
                } else {
                    looks - 1
                };
                if looks <= 1 {
                    return Step::Idle;
                }
                std::hint::spin_loop();
            }
            Step::Done(())
        };
        let awaited = || match (workspace.borrow(), &group.span) {
            (workspace, None) => {
                Awaited::Collective(workspace.awaited(group), workspace.rounds.number().into())
            }
            (workspace, Some(_)) => Awaited::Ranks(workspace.awaited(group)),
        };
        self.waiter(signature.name()).drive_until(look, awaited)
    }

    #[cold]
    fn fail_round(self, error: Error) -> Error {
        self.group().fail_round(error, self.caller.site())
    }

    /// Starts a task behind those already started.
    ///
    /// # Safety
    /// Its buffers stay valid until its ticket is finished or the team has failed, and so does a function of the user's,
    /// which is `Send`.
    #[inline(always)]
    pub(crate) unsafe fn start(
        self,
        signature: Signature,
        task: (Task, Option<Epilogue<'static>>),
    ) -> Result<Ticket> {
        let mut engine = self.engine(signature.name())?;
        // SAFETY: the caller's promise.
        Ok(unsafe {
            engine.start((self.group(), self.state.endpoint_ref()), signature, self.caller.site(), task)
        })
    }

    /// Turns down a collective's arguments. The rank still takes part in its first round,
    /// without waiting: if all were turned down the team goes on, and otherwise the rest learn of a mismatch.
    #[cold]
    pub(crate) fn refuse(self, call: Call, detail: String) -> Error {
        // SAFETY: a barrier has no buffers.
        let queued = self
            .group()
            .check()
            .and_then(|()| unsafe { self.start(Signature::new(call).refused(), (Task::Barrier, None)) });
        queued.err().unwrap_or_else(|| Error::invalid(call.name(), detail))
    }
}
