//! An all-reduce of a short symmetric array in one round instead of a phase's two.
//!
//! A phase's first meeting waits for late puts, and its second keeps early ones out. Neither is needed
//! if the array rides with the first note and no rank has accessed it since its last collective: then
//! no put can be late, each rank writes only its own part, and the next access to the array waits for
//! the others to have done so (see `Segment::settle`). If any rank has accessed it, the round is the
//! first meeting of an ordinary phase.

use std::sync::atomic::Ordering::{Relaxed, Release};

use super::segment::Segment;
use crate::Result;
use crate::collective::board::{Draft, INLINE, Round};
use crate::collective::folding::{self, BuiltIn};
use crate::collective::{Bench, Machine, Signature};
use crate::team::{Group, Team};
use crate::tiny::or_tiny;

/// Above this, copying the array costs more than a second meeting. It fits one round of the smallest ring.
const LONGEST: usize = or_tiny(4 << 10, 256);

/// The word of the payload that says that the rank has accessed the array, and posts no data.
const TOUCHED: usize = INLINE / 8 - 1;

struct Attempt<'a> {
    op: BuiltIn,
    mine: *mut u8,
    len: usize,
    touched: bool,
    succeeded: &'a mut bool,
}

impl Machine for Attempt<'_> {
    fn rounds(&self) -> usize {
        1
    }

    #[inline]
    fn write(&mut self, _: usize, group: &Group, bench: &mut Bench, draft: &mut Draft) {
        draft.payload[TOUCHED] = self.touched.into();
        if !self.touched {
            let room = match self.len <= 8 * TOUCHED {
                true => bench.board.room(group, draft, self.len),
                false => bench.board.room_apart(group, draft, self.len),
            };
            // SAFETY: both have `len` bytes. A late put may race with this copy, which is then not used.
            unsafe { bench.board.copier.copy(room, self.mine, self.len) };
        }
    }

    #[inline]
    fn read(&mut self, _: usize, group: &Group, bench: &mut Bench, round: &Round<'_>) -> Result<()> {
        let untouched = |rank| rank == group.rank || round.payload(rank)[TOUCHED] == 0;
        *self.succeeded = !self.touched && (0..group.size()).all(untouched);
        if *self.succeeded {
            let operand = |rank| if rank == group.rank { self.mine.cast_const() } else { round.data(rank) };
            // SAFETY: every rank has posted `len` bytes, and none touches this part until it is settled.
            unsafe {
                folding::fold(
                    &self.op,
                    (&bench.board.copier, &mut bench.scratch),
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
    /// Holds a phase's first meeting. If that has reduced the `len` bytes of the array too, returns
    /// the number to which every rank's count of such reductions will rise.
    #[inline]
    pub(super) fn meet_and_try_to_reduce(
        &self,
        signature: Signature,
        segment: &Segment,
        touched: bool,
        op: BuiltIn,
        len: usize,
    ) -> Result<Option<u64>> {
        let (group, mut succeeded) = (self.group(), false);
        if len > LONGEST.min(folding::longest_direct(group.size())) {
            return self.meet(signature).map(|()| None);
        }
        self.run_on_board(
            signature,
            Attempt { op, mine: segment.part(group.rank), len, touched, succeeded: &mut succeeded },
        )?;
        Ok(succeeded.then(|| {
            let settled = &group.commons.member(group.rank).settled.0;
            let count = settled.load(Relaxed) + 1;
            // Pairs with the acquire in `Segment::settle`: who sees the count sees this rank's result.
            settled.store(count, Release);
            count
        }))
    }
}
