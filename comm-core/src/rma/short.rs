//! An all-reduce of a short symmetric array in one round instead of a phase's two.
//!
//! A phase's first meeting waits for late puts, and its second keeps early ones out. Neither is needed
//! if the array rides with the first sync slot and no rank has accessed it since its last collective: then
//! no put can be late, each rank writes only its own part, and the next access to the array waits for
//! the others to have done so (see `Segment::settle`). If any rank has accessed it, the round is the
//! first meeting of an ordinary phase.

use std::sync::atomic::Ordering::{Relaxed, Release};

use super::segment::Segment;
use crate::Result;
use crate::api::team::Team;
use crate::collective::crossover::{Contest, Forecast, Trial};
use crate::collective::folding::{self, BuiltIn};
use crate::collective::rounds::{Draft, INLINE, Round};
use crate::collective::{Machine, Signature, Workspace};
use crate::group::Group;

/// The word of the payload that says that the rank posts no data: it has accessed the array, or a race wants a phase.
const TOUCHED: usize = INLINE / 8 - 1;

struct Attempt<'a> {
    op: BuiltIn,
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
                true => workspace.rounds.room(group, draft, self.len),
                false => workspace.rounds.room_apart(group, draft, self.len),
            };
            // SAFETY: both have `len` bytes. A late put may race with this copy, which is then not used.
            unsafe { workspace.rounds.copier.copy(room, self.mine, self.len) };
        }
    }

    #[inline]
    fn read(&mut self, _: usize, group: &Group, workspace: &mut Workspace, round: &Round<'_>) -> Result<()> {
        self.trial.iter().for_each(|trial| workspace.crossovers.hear(trial, group, round));
        let untouched = |rank| rank == group.rank || round.payload(rank)[TOUCHED] == 0;
        *self.succeeded = !self.touched && (0..group.size()).all(untouched);
        if *self.succeeded {
            let operand = |rank| if rank == group.rank { self.mine.cast_const() } else { round.data(rank) };
            // SAFETY: every rank has posted `len` bytes, and none touches this part until it is settled.
            unsafe {
                folding::fold(
                    &self.op,
                    (&workspace.rounds.copier, &mut workspace.scratch),
                    self.mine,
                    self.len,
                    group.size(),
                    operand,
                )
            };
        }
        Ok(())
    }
}

impl Team {
    /// Reduces the `len` bytes of a closed array: in one round, or else by `phase`, which follows a first meeting.
    /// Returns the number to which every rank's count of reductions in one round will rise, or 0 after a phase.
    #[inline]
    pub(super) fn reduce_short_or(
        &self,
        signature: Signature,
        (segment, touched): (&Segment, bool),
        op: BuiltIn,
        len: usize,
        phase: impl FnOnce() -> Result<()>,
    ) -> Result<u64> {
        let (group, mut succeeded) = (self.group(), false);
        let forecast = Forecast::new(group, Contest::Symmetric, 0, len, group.size());
        let mut trial = if let Forecast::TooClose(trial) = forecast { Some(trial) } else { None };
        if matches!(forecast, Forecast::TwoRounds) {
            self.meet(signature)?;
        } else {
            let mine = segment.part(group.rank);
            self.run_on_node(
                signature,
                Attempt { op, mine, len, touched, trial: &mut trial, succeeded: &mut succeeded },
            )?;
        }
        let count = if succeeded {
            let settled = &group.segment.member(group.rank).settled.0;
            let count = settled.load(Relaxed) + 1;
            // Pairs with the acquire in `Segment::settle`: who sees the count sees this rank's result.
            settled.store(count, Release);
            count
        } else {
            phase().map(|()| 0)?
        };
        trial.iter().for_each(|trial| self.engine.borrow_mut().crossovers().finish(trial, len));
        Ok(count)
    }
}
