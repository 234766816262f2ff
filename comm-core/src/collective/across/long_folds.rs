//! The bandwidth algorithm for reductions, and scans of any length.
//!
//! A vector is reduced a piece at a time. On the way up the [tree](super::stages) ranks halve it
//! between them, so each moves and folds about one piece in all, and on the way down they double it.

use std::ops::Range;

use super::script::Script;
use super::stages::{Stage, Tree};
use super::task::{Folding, Position};
use super::traffic::bytes;
use crate::Result;
use crate::collective::folding::Goal;
use crate::group::Group;

/// The bytes in a piece: so much for each rank that its last halves are still worth a message, within a
/// limit that keeps the scratch memory small. A ring size that is set, which all ranks share, scales it.
pub(super) fn piece_len(group: &Group) -> usize {
    let share = group.job.settings.ring_size.map_or(1 << 20, |size| size.next_power_of_two() / 2);
    (group.size() * share).min(16 << 20)
}

/// Elements in memory.
#[derive(Clone, Copy)]
pub(super) struct Vector {
    pub(super) start: *mut u8,
    pub(super) element: usize,
}

impl Vector {
    pub(super) fn at(self, range: &Range<usize>) -> *mut [u8] {
        bytes(self.start, range.start * self.element, range.len() * self.element)
    }
}

/// Writes the chapter for piece `index`, of at most `piece` bytes. Returns false if there is no such piece.
pub(super) fn write(
    script: &mut Script,
    tree: &Tree,
    (me, size): Position,
    folding: Folding<'_>,
    (index, piece): (usize, usize),
) -> Result<bool> {
    let Folding { op, goal, input, output, len } = folding;
    let (element, blocks) = (op.element(), if goal == Goal::Scatter { size } else { 1 });
    // A piece of a scattered reduction has a slice of every block, so that all ranks get some of each.
    let (block, longest) = (len / element / blocks, (piece / element / blocks).max(1));
    let slice = block.min(index * longest)..block.min((index + 1) * longest);
    if slice.is_empty() {
        return Ok(false);
    }
    let (count, vector) = (slice.len() * blocks, |start| Vector { start, element });
    let (own, is_in_place) = (vector(output).at(&slice), !matches!(goal, Goal::Root(_) | Goal::Scatter));
    let theirs = script.scratch(count * element * if is_in_place { 1 } else { 2 })?;
    if goal.is_scan() {
        scan(script, (me, size), goal, own, theirs);
        return Ok(true);
    }
    let work = vector(if is_in_place { own.cast() } else { theirs.wrapping_add(count * element) });
    for rank in 0..blocks {
        let from = vector(input.cast_mut()).at(&(rank * block + slice.start..rank * block + slice.end));
        script.copy(work.start.wrapping_add(rank * slice.len() * element), from);
    }
    let (stages, held) = tree.climb(tree.rail_levels, count);
    ascend(script, &stages, work, theirs);
    if is_in_place {
        descend(script, &stages, work, false);
        return Ok(true);
    }

    // Whoever holds a part of the result sends it straight to the ranks that want it.
    let wanted_by = |rank: usize| match goal {
        Goal::Root(root) => 0..if rank == root { count } else { 0 },
        _ => rank * slice.len()..(rank + 1) * slice.len(),
    };
    let common = |a: &Range<usize>, b: Range<usize>| {
        Some(a.start.max(b.start)..a.end.min(b.end)).filter(|both| !both.is_empty())
    };
    for (holder, part) in
        tree.holders(count).filter_map(|(holder, range)| Some((holder, common(&range, wanted_by(me))?)))
    {
        let into = bytes(own.cast(), (part.start - wanted_by(me).start) * element, part.len() * element);
        if holder == me { script.copy(into.cast(), work.at(&part)) } else { script.recv(holder, into) }
    }
    for (rank, part) in (0..size)
        .filter(|&rank| rank != me)
        .filter_map(|rank| Some((rank, common(held.as_ref()?, wanted_by(rank))?)))
    {
        script.send(rank, work.at(&part));
    }
    Ok(true)
}

/// Folds `work` up the tree. `theirs` has room for all of it.
fn ascend(script: &mut Script, stages: &[Stage], work: Vector, theirs: *mut u8) {
    for stage in stages {
        let (peer, keep, give, is_left) = match stage {
            Stage::Absorb(peer, range) => (*peer, range, &(0..0), true),
            Stage::Yield(peer, range) => (*peer, &(0..0), range, false),
            Stage::Halve { peer, keep, give, is_left, .. } => (*peer, keep, give, *is_left),
        };
        let mine = work.at(keep);
        script.recv(peer, bytes(theirs, 0, mine.len()));
        script.send(peer, work.at(give));
        script.wait();
        let (left, right) = if is_left { (mine.cast(), theirs) } else { (theirs, mine.cast()) };
        script.fold(mine, left, right);
    }
}

/// Gives every rank all of `work`, from the parts that a climb has left. If the parts `were_dealt` from
/// the crew's first member, a parent already has what its child does.
pub(super) fn descend(script: &mut Script, stages: &[Stage], work: Vector, were_dealt: bool) {
    for stage in stages.iter().rev() {
        match stage {
            Stage::Absorb(peer, range) => script.send(*peer, work.at(range)),
            Stage::Yield(peer, range) => script.recv(*peer, work.at(range)),
            Stage::Halve { peer, keep, give, is_left, is_edge } => {
                let is_one_way = were_dealt && *is_edge;
                if !(is_one_way && *is_left) {
                    script.recv(*peer, work.at(give));
                }
                if !is_one_way || *is_left {
                    script.send(*peer, work.at(keep));
                }
            }
        }
        script.wait();
    }
}

/// In each step a rank folds in, from the left, what the rank twice as far before it has so far.
fn scan(script: &mut Script, (me, size): Position, goal: Goal, mine: *mut [u8], theirs: *mut u8) {
    let shift = |script: &mut Script, distance: usize| {
        if me >= distance {
            script.recv(me - distance, bytes(theirs, 0, mine.len()));
        }
        if me + distance < size {
            script.send(me + distance, mine);
        }
        script.wait();
        me >= distance
    };
    for level in 0..size.next_power_of_two().ilog2() {
        if shift(script, 1 << level) {
            script.fold(mine, theirs, mine.cast());
        }
    }
    if goal == Goal::ExclusiveScan && shift(script, 1) {
        script.copy(mine.cast(), bytes(theirs, 0, mine.len()));
    }
}
