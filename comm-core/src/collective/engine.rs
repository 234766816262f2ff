//! Runs collectives as state machines over the board's rounds, one after another.

use std::cell::{RefCell, RefMut};
use std::collections::VecDeque;

use super::across::{Across, Task};
use super::crossover::Crossovers;
use super::rounds::{DEPTH, Draft, Payload, Round, RoundBuffer};
use super::{Call, Signature};
use crate::api::team::Team;
use crate::base::copy::SingleCopy;
use crate::base::site::Site;
use crate::group::Group;
use crate::progress::{Awaited, Step};
use crate::{Error, Result};

/// On how many of its first turns on a shared core a rank may [linger](RoundBuffer::linger). If a round takes
/// longer than that, somebody is busy.
const LINGERINGS: u32 = 2;

/// What a machine works with.
pub(crate) struct Workspace {
    pub(crate) rounds: RoundBuffer,
    /// For collectives in which all ranks copy at once, and for those with a root.
    pub(crate) single_copy: [SingleCopy; 2],
    pub(crate) crossovers: Crossovers,
    /// Private memory for partial results.
    pub(crate) scratch: Vec<u8>,
}

/// One collective, as what a rank writes and reads in each round.
///
/// A machine holds raw pointers to its buffers. Whoever makes one keeps them valid until it has
/// finished or the team has failed.
pub(crate) trait Machine {
    /// The number of rounds, the same on all ranks. Reading a round may raise it, or lower it
    /// to no less than any rank can have written.
    fn rounds(&self) -> usize;

    /// How many rounds may be written and not yet read, from 1 to [`DEPTH`].
    fn lead(&self) -> usize {
        DEPTH
    }

    fn write(&mut self, index: usize, group: &Group, workspace: &mut Workspace, draft: &mut Draft);

    /// Work that no peer waits for, done once a round has been posted.
    #[inline]
    fn after_post(&mut self, _index: usize, _workspace: &Workspace) {}

    fn read(
        &mut self,
        index: usize,
        group: &Group,
        workspace: &mut Workspace,
        round: &Round<'_>,
    ) -> Result<()>;
}

/// A machine whose call can also be made by a team on several nodes.
pub(crate) trait Collective: Machine {
    fn task(&self) -> Task<'_>;

    /// What is left to do when the task is finished.
    fn finish(&mut self, _group: &Group) {}
}

/// The machine that only meets.
pub(crate) struct Meeting;

impl Collective for Meeting {
    fn task(&self) -> Task<'_> {
        Task::Meet
    }
}

impl Machine for Meeting {
    fn rounds(&self) -> usize {
        1
    }

    fn write(&mut self, _: usize, _: &Group, _: &mut Workspace, _: &mut Draft) {}

    fn read(&mut self, _: usize, _: &Group, _: &mut Workspace, _: &Round<'_>) -> Result<()> {
        Ok(())
    }
}

/// A machine and how far it has come.
struct Run<M: ?Sized> {
    signature: Signature,
    written: usize,
    read: usize,
    machine: M,
}

impl<M: Machine + ?Sized> Run<M> {
    /// Writes a round and reads a round, in turn, for as long as either can be done. The caller
    /// fails the team with an error.
    #[inline(always)]
    fn advance(&mut self, group: &Group, workspace: &mut Workspace) -> Step<Result<()>> {
        let mut step = Step::Idle;
        loop {
            let can_write = self.written < self.machine.rounds().min(self.read + self.machine.lead());
            if can_write {
                let mut draft = Draft::new();
                self.machine.write(self.written, group, workspace, &mut draft);
                workspace.rounds.post(group, self.signature, &draft);
                self.machine.after_post(self.written, workspace);
                self.written += 1;
            }
            if self.read < self.written && workspace.rounds.is_complete(group) {
                let round = workspace.rounds.open(group, self.signature, |_| None);
                if let Err(error) =
                    round.and_then(|round| self.machine.read(self.read, group, workspace, &round))
                {
                    return Step::Done(Err(error));
                }
                self.read += 1;
                if self.read == self.machine.rounds() {
                    return Step::Done(Ok(()));
                }
            } else if !can_write {
                return step;
            }
            step = Step::Moved;
        }
    }
}

/// One rank's part in all of a team's collectives.
pub(crate) struct Engine {
    workspace: Workspace,
    /// In a team on several nodes, what takes the workspace's place.
    across: Option<Box<Across>>,
    /// Collectives that were started and not waited for, and where. The first is running.
    queue: VecDeque<(Box<Run<dyn Collective>>, Site)>,
    /// How many of those have finished, and how often one has advanced.
    finished: u64,
    steps: u64,
}

/// The place of a non-blocking collective in the order of all.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket(u64);

impl Engine {
    pub(crate) fn new(group: &Group) -> Self {
        let single_copy =
            [false, true].map(|is_rooted| SingleCopy::new(group.job.settings.single_copy, is_rooted));
        let workspace = Workspace {
            rounds: RoundBuffer::new(group),
            single_copy,
            crossovers: Crossovers::default(),
            scratch: Vec::new(),
        };
        let across = group.span.as_ref().map(|_| Box::new(Across::new(group)));
        Self { workspace, across, queue: VecDeque::new(), finished: 0, steps: 0 }
    }

    #[inline]
    pub(crate) fn progress(&mut self, team: &Team) -> bool {
        !self.queue.is_empty() && self.advance_queue(team)
    }

    fn advance_queue(&mut self, team: &Team) -> bool {
        let (group, before) = (team.group(), self.steps);
        while let Some((run, site)) = self.queue.front_mut().filter(|_| group.check().is_ok()) {
            if let Some(across) = &mut self.across {
                // SAFETY: the first in the queue stays so until it is finished, and its buffers are valid.
                let advanced = unsafe {
                    across.advance(team, (run.signature, Some(site)), &run.machine.task(), &mut self.steps)
                };
                if !matches!(advanced, Ok(true)) {
                    break;
                }
                run.machine.finish(group);
            } else {
                let step = run.advance(group, &mut self.workspace);
                self.steps += u64::from(!matches!(step, Step::Idle));
                match step {
                    Step::Done(Ok(())) => {}
                    Step::Done(Err(error)) => {
                        group.fail_round(error, *site);
                        break;
                    }
                    _ => break,
                }
            }
            self.queue.pop_front();
            self.finished += 1;
        }
        self.steps != before
    }

    pub(crate) fn is_finished(&self, ticket: Ticket) -> bool {
        ticket.0 < self.finished
    }

    pub(crate) fn crossovers(&mut self) -> &mut Crossovers {
        &mut self.workspace.crossovers
    }

    pub(crate) fn steps(&self) -> u64 {
        self.steps
    }

    pub(crate) fn awaited(&self, team: &Team) -> Awaited {
        self.across
            .as_ref()
            .map_or_else(|| self.workspace.rounds.awaited(team.group()), |across| across.awaited(team))
    }

    pub(super) fn limits_across(&self) -> Option<(usize, usize)> {
        self.across.as_ref().map(|across| across.limits())
    }
}

/// Fails the team if a collective is left early, by an error or by a panic in the user's function.
struct Unfinished<'a>(&'a Group, &'static str);

impl Drop for Unfinished<'_> {
    #[cold]
    fn drop(&mut self) {
        self.0.abandon(self.1);
    }
}

impl Team {
    /// The engine, for a blocking collective, once all earlier ones have finished.
    #[inline(always)]
    fn idle_engine(&self, operation: &'static str) -> Result<RefMut<'_, Engine>> {
        match self.engine.try_borrow_mut() {
            Ok(engine) if engine.queue.is_empty() => return Ok(engine),
            Ok(_) => {}
            Err(_) => return Err(reentered(operation)),
        }
        self.drain(operation).map(|()| self.engine.borrow_mut())
    }

    #[cold]
    fn drain(&self, operation: &'static str) -> Result<()> {
        let last = self.engine.borrow().queue.len() as u64 - 1;
        let ticket = Ticket(self.engine.borrow().finished + last);
        self.await_ticket(operation, ticket).inspect_err(|_| drop(self.group().abandon(operation)))
    }

    pub(crate) fn await_ticket(&self, operation: &'static str, ticket: Ticket) -> Result<()> {
        let mut seen = self.engine.try_borrow().map_err(|_| reentered(operation))?.steps;
        let look = || match self.engine.borrow() {
            engine if engine.is_finished(ticket) => Step::Done(()),
            engine if std::mem::replace(&mut seen, engine.steps) != seen => Step::Moved,
            _ => Step::Idle,
        };
        self.waiter(operation).drive_until(look, || self.engine.borrow().awaited(self))
    }

    /// Runs the steps of a collective that has several, and fails the team if they stop short.
    #[inline(always)]
    pub(crate) fn all_or_fail<R>(
        &self,
        operation: &'static str,
        steps: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let unfinished = Unfinished(self.group(), operation);
        let done = steps()?;
        std::mem::forget(unfinished);
        Ok(done)
    }

    /// Runs a collective to its end.
    #[inline(always)]
    pub(crate) fn run(&self, signature: Signature, mut machine: impl Collective) -> Result<()> {
        if !self.spans_nodes() {
            return self.run_on_node(signature, machine);
        }
        // SAFETY: the machine's buffers are valid while it runs.
        unsafe { self.run_across(signature, &machine.task()) }.map(|()| machine.finish(self.group()))
    }

    /// Runs a task to its end, in a team on several nodes.
    ///
    /// # Safety
    /// Its buffers are valid, and as its kind requires them.
    #[inline(never)]
    pub(crate) unsafe fn run_across(&self, signature: Signature, task: &Task<'_>) -> Result<()> {
        let operation = signature.name();
        // It counts from now, though earlier collectives may have to finish first.
        self.engine
            .try_borrow_mut()
            .map(|_| self.group().count_collective())
            .map_err(|_| reentered(operation))?;
        let mut engine = self.idle_engine(operation)?;
        let across = RefCell::new(engine.across.as_mut().expect("the team is on several nodes"));
        let look = || {
            let mut steps = 0;
            // SAFETY: the caller's promise, and the team fails unless the task is finished.
            let advance =
                |()| unsafe { across.borrow_mut().advance(self, (signature, None), task, &mut steps) };
            match self.group().check().and_then(advance) {
                Ok(false) if steps == 0 => Step::Idle,
                Ok(false) => Step::Moved,
                outcome => Step::Done(outcome.map(drop)),
            }
        };
        self.all_or_fail(operation, || match look() {
            Step::Done(outcome) => outcome,
            _ => self.waiter(operation).drive_until(look, || across.borrow().awaited(self))?,
        })
    }

    /// Runs a machine to its end, in a team on one node.
    #[inline(always)]
    pub(crate) fn run_on_node(&self, signature: Signature, machine: impl Machine) -> Result<()> {
        let (group, operation) = (self.group(), signature.name());
        let mut engine = self.idle_engine(operation)?;
        let mut run = Run { signature, written: 0, read: 0, machine };
        self.all_or_fail(operation, || {
            loop {
                match run.advance(group, &mut engine.workspace) {
                    Step::Done(outcome) => break outcome.map_err(|error| self.fail_round(error)),
                    _ => self.await_round(operation, &mut engine.workspace.rounds)?,
                }
            }
        })
    }

    #[inline(always)]
    fn await_round(&self, operation: &'static str, rounds: &mut RoundBuffer) -> Result<()> {
        let group = self.group();
        match self.context.spin(|| rounds.is_complete(group).then_some(())) {
            Some(()) => Ok(()),
            None => self.await_round_slowly(operation, rounds),
        }
    }

    #[inline(never)]
    fn await_round_slowly(&self, operation: &'static str, rounds: &mut RoundBuffer) -> Result<()> {
        let (group, rounds) = (self.group(), RefCell::new(rounds));
        let mut lingerings = if group.job.takes_turns() { 0..LINGERINGS } else { 0..0 };
        let look = || {
            let mut rounds = rounds.borrow_mut();
            let is_complete =
                rounds.is_complete(group) || lingerings.next().is_some() && rounds.linger(group);
            is_complete.then_some(()).into()
        };
        self.waiter(operation).drive_until(look, || rounds.borrow().awaited(group))
    }

    #[cold]
    fn fail_round(&self, error: Error) -> Error {
        self.group().fail_round(error, self.context.site())
    }

    /// The short path, on one node, of a collective that is one round with its data in the sync slots. What
    /// it posts is what the machine for the same call would, so ranks may mix the two.
    #[inline(always)]
    pub(crate) fn exchange(
        &self,
        signature: Signature,
        payload: Payload,
        fold: impl FnOnce(&Round<'_>) -> Option<Payload>,
        read: impl FnOnce(&Round<'_>),
    ) -> Result<()> {
        let (group, operation) = (self.group(), signature.name());
        let rounds = &mut self.idle_engine(operation)?.workspace.rounds;
        let mut draft = Draft::new();
        draft.payload = payload;
        rounds.post(group, signature, &draft);
        self.await_round(operation, rounds).inspect_err(|_| drop(group.abandon(operation)))?;
        rounds.open(group, signature, fold).map(|round| read(&round)).map_err(|error| self.fail_round(error))
    }

    /// Starts a machine behind those already started.
    pub(crate) fn enqueue(&self, signature: Signature, machine: impl Collective + 'static) -> Result<Ticket> {
        let mut engine = self.engine.try_borrow_mut().map_err(|_| reentered(signature.name()))?;
        let ticket = Ticket(engine.finished + engine.queue.len() as u64);
        let site = self.context.site();
        if let Some(across) = &engine.across {
            self.group().count_collective();
            if signature.is_refused() {
                across.announce_refusal(self.group(), (signature.name(), site));
            }
        }
        engine.queue.push_back((Box::new(Run { signature, written: 0, read: 0, machine }), site));
        engine.progress(self);
        Ok(ticket)
    }

    /// Turns down a collective's arguments. The rank still takes part in its first round,
    /// without waiting: if all were turned down the team goes on, and otherwise the rest learn of a mismatch.
    #[cold]
    pub(crate) fn refuse(&self, call: Call, detail: String) -> Error {
        let queued = self.group().check().and_then(|()| self.enqueue(Signature::refused(call), Meeting));
        queued.err().unwrap_or_else(|| Error::invalid(call.name(), detail))
    }
}

#[cold]
pub(crate) fn reentered(operation: &'static str) -> Error {
    Error::invalid(operation, "a reduction's own function may not take part in a collective of the same team")
}
