//! Moves and reductions whose data fits the sync slots. They post what the machines for the same calls would, in fewer
//! instructions.

use crate::base::copy;
use crate::base::reduce::{Folder, Form};
use crate::collective::task::{Folding, Goal, Moving, Pattern};
use crate::group::Group;
use crate::shm::rounds::{INLINE, Round};
use crate::shm::tree::MOST_WITHOUT_TREE;

#[inline(always)]
pub(crate) fn fits_move(group: &Group, moving: &Moving) -> bool {
    let blocks = if moving.pattern.is_personal() { group.size().max(2) - 1 } else { 1 };
    moving.counts.is_none() && moving.block <= INLINE && blocks * moving.block <= INLINE
}

#[inline(always)]
pub(crate) fn fits_fold(group: &Group, folding: &Folding) -> bool {
    // The user's own function may panic, which only the machine is ready for.
    folding.len <= INLINE && folding.op.commutes() && group.size() <= MOST_WITHOUT_TREE
}

/// # Safety
/// The move fits, its buffers are valid, and the room is for a payload.
#[inline(always)]
pub(crate) unsafe fn post(group: &Group, moving: &Moving, room: *mut u8) {
    let (Moving { pattern, block, outgoing, .. }, me) = (*moving, group.rank);
    // SAFETY: the caller's promise.
    unsafe {
        match pattern {
            Pattern::Broadcast { root } | Pattern::Scatter { root } if root != me => {}
            Pattern::Scatter { .. } | Pattern::AllToAll => {
                let after = (group.size() - 1 - me) * block;
                copy::short(room, outgoing.add((me + 1) * block), after);
                copy::short(room.add(after), outgoing, me * block);
            }
            _ => copy::short(room, outgoing, block),
        }
    }
}

/// # Safety
/// The move fits, its buffers are valid, and all ranks have posted the round for this call.
#[inline(always)]
pub(crate) unsafe fn take(group: &Group, moving: &Moving, round: &Round<'_>) {
    let (Moving { pattern, block, outgoing, incoming, .. }, me, size) = (*moving, group.rank, group.size());
    // SAFETY: the caller's promise. The buffers overlap only where a rank's own block is in its place.
    let take = |source: usize, place: usize| unsafe {
        let (from, index) = match source == me {
            true => (outgoing, me),
            false => (round.data(source), if me > source { me - source - 1 } else { me + size - source - 1 }),
        };
        let (from, to) =
            (from.add(if pattern.is_personal() { index * block } else { 0 }), incoming.add(place * block));
        if from != to {
            copy::short(to, from, block);
        }
    };
    match pattern {
        Pattern::Broadcast { root } if root == me => {}
        Pattern::Broadcast { root } | Pattern::Scatter { root } => take(root, 0),
        Pattern::Gather { root } if root != me => {}
        _ => (0..size).for_each(|source| take(source, source)),
    }
}

/// # Safety
/// The reduction fits, its buffers are valid, and all ranks have posted the round for this call.
#[inline(always)]
pub(crate) unsafe fn fold(group: &Group, folding: &Folding, round: &Round<'_>, folder: &mut Folder) {
    let (Folding { ref op, goal, input, output, len, .. }, me) = (*folding, group.rank);
    let (len, block) = if goal == Goal::Scatter { (len / group.size(), me) } else { (len, 0) };
    let operand = |rank| if rank == me { input } else { round.data(rank) }.wrapping_add(block * len);
    if let ranks @ 1.. = goal.ranks_for(me, group.size()) {
        let form = Form { is_left_to_right: goal.is_scan(), ..Form::default() };
        // SAFETY: the caller's promise.
        unsafe { folder.fold(op, form, (output, len), ranks, operand) };
    }
}
