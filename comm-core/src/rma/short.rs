//! An all-reduce of a short symmetric array in one round instead of a phase's two.
//!
//! A phase's first barrier waits for late puts, and its second keeps early ones out. Neither is needed
//! if the array rides with the first sync slot and no rank has accessed it since its last collective: then
//! no put can be late, each rank writes only its own part, and the next access to the array waits for
//! the others to have done so (see `Segment::settle`). If any rank has accessed it, the round is the
//! first barrier of an ordinary phase.

use std::sync::atomic::Ordering::{Relaxed, Release};

use super::Phases;
use super::segment::Segment;
use crate::Result;
use crate::base::reduce::{Form, Operator};
use crate::collective::Signature;
use crate::collective::node::crossover::{Contest, Forecast, Trial};
use crate::collective::node::{MOST_IN_ONE_LEVEL, Machine, Workspace};
use crate::group::Group;
use crate::shm::rounds::{Draft, INLINE, Round};

/// The word of the payload that says that the rank posts no data: it has accessed the array, or a trial wants a phase.
const TOUCHED: usize = INLINE / 8 - 1;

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
            let room = match self.len <= 8 * TOUCHED {
                true => workspace.rounds.room(&group.segment, draft, self.len),
                false => workspace.rounds.room_apart(&group.segment, draft, self.len),
            };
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
        let count = if succeeded {
            let settled = &group.segment.member(group.local_rank).settled.0;
            let count = settled.load(Relaxed) + 1;
            // Pairs with the acquire in `Segment::settle`: who sees the count sees this rank's result.
            settled.store(count, Release);
            count
        } else {
            phase().map(|()| 0)?
        };
        if let Some(trial) = &trial {
            self.collectives.engine(signature.name())?.workspace.crossovers.finish(trial, len);
        }
        Ok(count)
    }
}
