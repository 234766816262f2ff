//! Collectives on a short symmetric array in one step: on one node an all-reduce, and between nodes any.
//!
//! A phase's first barrier waits for late puts, and its second keeps early ones out. Neither is needed if no rank has
//! accessed the array since its last collective. Then no put can be late, each rank writes only its own part, and the
//! next access to a part waits until that is written (see `Segment::settle`). If any rank has accessed the array, the
//! step's result is thrown away, and the step serves as the first barrier of an ordinary phase.

use std::sync::atomic::Ordering::{Relaxed, Release};

use super::Phases;
use super::segment::Segment;
use crate::Result;
use crate::base::reduce::{Form, Operator};
use crate::collective::node::crossover::{Contest, Forecast, Trial};
use crate::collective::node::{MOST_IN_ONE_LEVEL, Machine, Workspace};
use crate::collective::{Signature, Task};
use crate::group::Group;
use crate::shm::rounds::{Draft, Round};

/// The word of the payload that says that the rank posts no data: it has accessed the array, or a trial wants a phase.
const TOUCHED: usize = 0;

struct Attempt<'a> {
    op: Operator,
    mine: *mut u8,
    len: usize,
    touched: bool,
    trial: &'a mut Option<Trial>,
    succeeded: &'a mut bool,
}

impl Machine for Attempt<'_> {
    fn rounds(&self) -> usize {
        1
    }

    #[inline]
    fn write(&mut self, _: usize, group: &Group, workspace: &mut Workspace, draft: &mut Draft) {
        self.touched |=
            self.trial.as_mut().is_some_and(|trial| !workspace.crossovers.start(trial, group, draft));
        draft.payload[TOUCHED] = self.touched.into();
        if !self.touched {
            let room = workspace.rounds.room_after(&group.segment, draft, TOUCHED + 1, self.len);
            // SAFETY: both have `len` bytes. A late put may race with this copy, which is then not used.
            unsafe { workspace.folder.copier.copy(room, self.mine, self.len) };
        }
    }

    #[inline]
    fn read(&mut self, _: usize, group: &Group, workspace: &mut Workspace, round: &Round<'_>) -> Result<()> {
        self.trial.iter().for_each(|trial| workspace.crossovers.hear(trial, group, round));
        let untouched = |rank| rank == group.local_rank || round.payload(rank)[TOUCHED] == 0;
        *self.succeeded = !self.touched && (0..group.local_size()).all(untouched);
        if *self.succeeded {
            let operand =
                |rank| if rank == group.local_rank { self.mine.cast_const() } else { round.data(rank) };
            let (result, size) = ((self.mine, self.len), group.local_size());
            // SAFETY: every rank has posted `len` bytes, and none touches this part until it is settled.
            unsafe { workspace.folder.fold(&self.op, Form::default(), result, size, operand) };
        }
        Ok(())
    }
}

impl Phases<'_> {
    /// Reduces the `len` bytes of a closed array: in one round, or else by `phase`, which follows a first barrier.
    /// Returns the number to which every rank's count of reductions in one round will rise, or 0 after a phase.
    #[inline]
    pub(crate) fn reduce_short_or(
        &self,
        signature: Signature,
        (segment, touched): (&Segment, bool),
        op: Operator,
        len: usize,
        phase: impl FnOnce() -> Result<()>,
    ) -> Result<u64> {
        let (group, mut succeeded) = (self.collectives.group(), false);
        let forecast = Forecast::new(group, Contest::Symmetric, 0, len, group.local_size());
        let mut trial = if let Forecast::TooClose(trial) = forecast { Some(trial) } else { None };
        // In one round each rank reads every other's slot.
        if matches!(forecast, Forecast::TwoRounds) || group.size() > MOST_IN_ONE_LEVEL {
            self.collectives.meet(signature)?;
        } else {
            let mine = segment.part(group.local_rank);
            let attempt = Attempt { op, mine, len, touched, trial: &mut trial, succeeded: &mut succeeded };
            self.collectives.run_on_node(signature, attempt)?;
        }
        let count = if succeeded { self.count_settled(segment) } else { phase().map(|()| 0)? };
        if let Some(trial) = &trial {
            self.collectives.engine(signature.name())?.workspace.crossovers.finish(trial, len);
        }
        Ok(count)
    }

    /// Runs a task between nodes on a copy of this rank's part. If no rank has `touched` the array, it writes the result
    /// to the part and returns true. Otherwise it has been the first barrier of a phase.
    ///
    /// # Safety
    /// The part has `len` bytes and is closed. `task` makes a valid task for any copy of it.
    pub(super) unsafe fn attempt_across(
        &self,
        signature: Signature,
        (part, len): (*mut u8, usize),
        touched: bool,
        task: impl FnOnce(*mut u8) -> Task,
    ) -> Result<bool> {
        // No type of a reduction needs more alignment.
        let mut words = vec![0_u128; len.div_ceil(16)];
        let (copy, copier) = (words.as_mut_ptr().cast(), self.access.copier);
        // SAFETY: the caller's promise. A late put may race with the first copy, whose result is then not used. Without
        // a veto none can, and no rank touches the part until it is settled.
        unsafe {
            self.copy_before_barrier(copy, part, len);
            let is_vetoed = self.collectives.run_with_veto(signature, task(copy), touched)?;
            copier.copy(part, copy, if is_vetoed { 0 } else { len });
            Ok(!is_vetoed)
        }
    }

    /// This is the one copy that may race with a put, so ThreadSanitizer is told its name.
    ///
    /// # Safety
    /// Both are valid for `len` bytes.
    unsafe fn copy_before_barrier(&self, copy: *mut u8, part: *const u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.access.copier.copy(copy, part, len) }
    }

    /// Says that this rank has written its result, and returns how often it has.
    #[inline]
    pub(super) fn count_settled(&self, segment: &Segment) -> u64 {
        let settled = &self.collectives.group().own().settled.0;
        let count = settled.load(Relaxed) + 1;
        // Both pair with acquires, in `Segment::settle` and `await_settled`: who sees the count sees this rank's result.
        settled.store(count, Release);
        if let Some(word) = segment.settled_word() {
            word.store(count, Release);
            segment.group.segment.wake_all();
        }
        count
    }
}
