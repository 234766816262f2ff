//! A collective as a team on several nodes sees it, and what of it can ride with the headers.

use std::ptr;

use super::stages::Tree;
use super::traffic::bytes;
use crate::collective::folding::{Combine, Goal};
use crate::collective::moving::{Pattern, Window};

/// Its buffers are as the machine for one node requires them, and stay valid while it runs.
#[derive(Clone, Copy)]
pub(crate) enum Task<'a> {
    Meet,
    Move {
        pattern: Pattern,
        block: usize,
        outgoing: *const u8,
        incoming: *mut u8,
    },
    Fold(Folding<'a>),
    /// For each rank, a window of `outgoing` to send it and one of `incoming` to receive from it. Only
    /// `from` counts in the first, and `to` in the second.
    Exchange {
        outgoing: *const u8,
        incoming: *mut u8,
        windows: &'a [(Window, Window)],
    },
    /// Each rank has its window of `buffer`, by `to`, and gets all the others.
    Share {
        buffer: *mut u8,
        windows: &'a [Window],
    },
}

#[derive(Clone, Copy)]
pub(crate) struct Folding<'a> {
    pub(crate) op: &'a dyn Combine,
    pub(crate) goal: Goal,
    pub(crate) input: *const u8,
    /// For `Goal::Scatter` it may be this rank's own block of the input.
    pub(crate) output: *mut u8,
    pub(crate) len: usize,
}

/// This rank's number, and the team's size.
pub(super) type Position = (usize, usize);

impl Task<'_> {
    /// What this rank adds to its header, if the whole task can be done that way. All ranks that agree
    /// on the call get the same answer.
    #[inline]
    pub(super) fn rider(
        &self,
        (me, size): Position,
        limit: usize,
        tree_is_in_order: bool,
    ) -> Option<*const [u8]> {
        let (start, len, is_mine, total) = match *self {
            Self::Meet => (ptr::dangling(), 0, false, 0),
            Self::Fold(Folding { op, goal, input, len, .. }) => {
                (!goal.is_scan() && (tree_is_in_order || op.commutes())).then_some((input, len, true, len))?
            }
            Self::Move { pattern, block, outgoing, .. } => {
                let all = block.saturating_mul(size);
                match pattern {
                    Pattern::Broadcast { root } => (outgoing, block, me == root, block),
                    Pattern::Scatter { root } => (outgoing, all, me == root, all),
                    Pattern::Gather { .. } | Pattern::AllGather => (outgoing, block, true, all),
                    Pattern::AllToAll => (outgoing, all, true, all.saturating_mul(size)),
                }
            }
            Self::Share { buffer, windows } => {
                let total = windows.iter().map(|window| window.len).sum();
                (buffer.wrapping_add(windows[me].to).cast_const(), windows[me].len, true, total)
            }
            Self::Exchange { .. } => return None,
        };
        (total <= limit).then_some(bytes(start, 0, if is_mine { len } else { 0 }).cast_const())
    }

    /// Takes this rank's result from all ranks' riders. Returns `None` if they are too short for it.
    ///
    /// # Safety
    /// The task's buffers are valid.
    #[inline]
    pub(super) unsafe fn unload(&self, (me, size): Position, tree: &Tree, all: &[u8]) -> Option<()> {
        let take = |from: usize, into: *mut u8, to: usize, len: usize| {
            // SAFETY: the caller's promise, and each use below stays within the buffer.
            all.get(from..from + len).map(|part| unsafe { ptr::copy(part.as_ptr(), into.add(to), len) })
        };
        let mut in_order = tree.order().enumerate();
        match *self {
            Self::Meet | Self::Exchange { .. } => Some(()),
            Self::Fold(Folding { goal, output, len, .. }) => match goal {
                Goal::Root(root) if root != me => Some(()),
                Goal::Scatter => take(me * (len / size), output, 0, len / size),
                _ => take(0, output, 0, len),
            },
            Self::Move { pattern, block, incoming, .. } => match pattern {
                Pattern::Broadcast { root } if root == me => Some(()),
                Pattern::Gather { root } if root != me => Some(()),
                Pattern::Broadcast { .. } => take(0, incoming, 0, block),
                Pattern::Scatter { .. } => take(me * block, incoming, 0, block),
                Pattern::Gather { .. } | Pattern::AllGather => {
                    in_order.try_for_each(|(place, rank)| take(place * block, incoming, rank * block, block))
                }
                Pattern::AllToAll => in_order.try_for_each(|(place, rank)| {
                    take((place * size + me) * block, incoming, rank * block, block)
                }),
            },
            Self::Share { buffer, windows } => {
                let next = |from, Window { to, len, .. }| take(from, buffer, to, len).map(|()| from + len);
                tree.order().map(|rank| windows[rank]).try_fold(0, next).map(drop)
            }
        }
    }
}
