//! An all-reduce from one range of an area to another, among some of the ranks that allocated them.

use super::Area;
use crate::Result;
use crate::api::team::Team;
use crate::base::reduce::{Op, Operator, Reduce};
use crate::base::statistics::Operation;
use crate::collective::{Call, Signature};
use crate::shm::rounds::{Payload, Round};

/// Up to this many bytes, staging them costs less than a second barrier.
const LONGEST_STAGED: usize = 2 << 10;

/// An area and an offset in it.
type Start<'a> = (&'a Area, usize);

impl Area {
    /// Sets `count` elements at `output`, on every rank of `team`, to the result of `op` over those at
    /// `input`, with the bits of [`Team::all_reduce`]. Returns `None`, on all, where that call must serve.
    ///
    /// # Safety
    /// The team of all ranks allocated both areas. The two ranges lie in them, and are the same or apart.
    /// No rank accesses them otherwise until the call returns.
    #[inline]
    pub unsafe fn all_reduce<T: Reduce>(
        team: &Team,
        input: Start<'_>,
        output: Start<'_>,
        count: usize,
        op: Op,
    ) -> Option<Result<()>> {
        let len = count * size_of::<T>();
        if len <= LONGEST_STAGED || team.spans_nodes() || !T::supports(op) {
            return None;
        }
        let signature = Signature::of::<T>(Call::AllReduceAreas, count).op(Some(op));
        let (op, phases) = (Operator::new::<T>(op, team.group().job.simd).over(team.size()), team.phases());
        let number = |area: &Area| area.bytes.segment.number;
        let ranges: Payload = [number(input.0), input.1, number(output.0), output.1].map(|word| word as u64);
        let are_same = |round: &Round<'_>, _: &mut _| {
            (0..team.size()).all(|rank| rank == team.rank() || round.payload(rank) == ranges)
        };
        let part = |(area, offset): Start<'_>, rank: usize| {
            let segment = &area.bytes.segment;
            segment.part(segment.group.local_rank_of(team.group().members[rank])).wrapping_add(offset)
        };
        // Each rank folds a share for all, between two barriers. The first shows whether all have named the same ranges.
        let reduce = || {
            team.caller().enter(Operation::AllReduce, len)?;
            // SAFETY: the room is for a payload, and aligned for one.
            let write = |room: *mut u8| unsafe { room.cast::<[u64; 4]>().write(ranges) };
            if !team.collectives().exchange(signature, write, are_same)? {
                return Ok(None);
            }
            let share = phases.share_of(len, op.element);
            // SAFETY: the caller's promise, and between the barriers this rank alone touches its share of every part.
            unsafe {
                phases.fold_between(|rank| part(input, rank), |rank| part(output, rank), op, share, true)
            }?;
            team.collectives().meet(signature.closing()).map(Some)
        };
        reduce().transpose()
    }
}
