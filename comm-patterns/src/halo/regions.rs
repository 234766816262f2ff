//! Works out which cells of a grid's blocks are the ghost cells of which others.
//!
//! Along one dimension, a block with its ghost cells is a series of spans, each of which lies in one block. A box
//! of ghost cells is a choice of one span in each dimension. That holds for any width, for periodic dimensions of
//! one or two ranks, and where blocks are empty. Sender and receiver both list the boxes in the order of the
//! receiver's spans, so they agree on the layout of a message without talking.

use super::cells::Cells;
use super::plan::Routes;
use crate::grid::{Cut, coordinates_of, position_of};
use crate::{Block, Grid};

/// Cells along one dimension that one block holds and another block's local array has too.
#[derive(Clone, Copy)]
struct Span {
    /// The coordinate of the other rank.
    peer: usize,
    /// Where they begin in this rank's local array.
    start: usize,
    len: usize,
    /// Whether they are ghost cells to the receiver, along this dimension.
    is_ghost: bool,
}

#[derive(Clone, Copy)]
struct Axis {
    cut: Cut,
    width: usize,
    is_periodic: bool,
}

impl Axis {
    /// The spans of the local array of `part`, each with its start in the local array of its owner.
    fn spans_of(self, part: usize) -> Vec<(Span, usize)> {
        let own = self.cut.cells_of(part);
        if own.is_empty() {
            return Vec::new();
        }
        let (width, len) = (self.width as i128, self.cut.len as i128);
        let origin = own.start as i128 - width;
        let (mut at, mut end) = (origin, own.end as i128 + width);
        if !self.is_periodic {
            (at, end) = (at.max(0), end.min(len));
        }
        let mut spans = Vec::new();
        while at < end {
            let cell = at.rem_euclid(len) as usize;
            let peer = self.cut.owner_of(cell);
            let theirs = self.cut.cells_of(peer);
            let (start, len) = ((at - origin) as usize, (theirs.end - cell).min((end - at) as usize));
            let span = Span { peer, start, len, is_ghost: start != self.width };
            spans.push((span, self.width + cell - theirs.start));
            at += len as i128;
        }
        spans
    }

    fn received_by(self, me: usize) -> Vec<Span> {
        self.spans_of(me).into_iter().map(|(span, _)| span).collect()
    }

    fn sent_by(self, me: usize) -> Vec<Span> {
        // Blocks with cells have at least one, so those that need this one's are within the width.
        let is_near = |peer: &usize| {
            let gap = peer.abs_diff(me);
            gap.min(self.cut.parts.min(self.cut.len).saturating_sub(gap)) <= self.width
        };
        let to = |peer| {
            let mine = self.spans_of(peer).into_iter().filter(move |(span, _)| span.peer == me);
            mine.map(move |(span, start)| Span { peer, start, ..span })
        };
        (0..self.cut.parts).filter(is_near).flat_map(to).collect()
    }
}

/// What this rank sends and receives. `block` is its own, with the ghost cells.
pub(super) fn routes(grid: &Grid, block: &Block, has_corners: bool) -> Routes {
    let along_each = |spans: fn(Axis, usize) -> Vec<Span>| {
        Vec::from_iter((0..grid.shape().len()).map(|d| {
            let cut = Cut { len: block.global_shape()[d], parts: grid.shape()[d] };
            spans(
                Axis { cut, width: block.ghosts()[d], is_periodic: grid.periodic()[d] },
                grid.coordinates()[d],
            )
        }))
    };
    let mut routes = Routes::new();
    if block.shape().contains(&0) {
        return routes;
    }
    let rank_of = |spans: &[Span]| grid.rank_within(spans.iter().map(|span| span.peer));
    each_box(&along_each(Axis::sent_by), has_corners, &mut Vec::new(), &mut |spans| {
        list_cells(spans, block.local_shape(), &mut routes.entry(rank_of(spans)).or_default().sent);
    });
    each_box(&along_each(Axis::received_by), has_corners, &mut Vec::new(), &mut |spans| {
        list_cells(spans, block.local_shape(), &mut routes.entry(rank_of(spans)).or_default().received);
    });
    routes
}

/// Visits each box of ghost cells whose first spans are `chosen`, and whose others come from `axes`.
fn each_box(axes: &[Vec<Span>], has_corners: bool, chosen: &mut Vec<Span>, visit: &mut impl FnMut(&[Span])) {
    let is_ghost = chosen.iter().any(|span| span.is_ghost);
    let Some((spans, later)) = axes.split_first() else {
        return if is_ghost {
            visit(chosen)
        };
    };
    for &span in spans.iter().filter(|span| has_corners || !(is_ghost && span.is_ghost)) {
        chosen.push(span);
        each_box(later, has_corners, chosen, visit);
        chosen.pop();
    }
}

/// Adds the cells of a box to `list`, in row-major order.
fn list_cells(spans: &[Span], local_shape: &[usize], list: &mut Vec<Cells>) {
    // Each dimension as a count and a stride. One that continues the next inner one is merged with it.
    let (mut levels, mut stride) = (vec![(1, 1)], 1);
    for (span, len) in spans.iter().zip(local_shape).rev() {
        match levels.last_mut() {
            Some((count, step)) if *count * *step == stride => *count *= span.len,
            _ if span.len > 1 => levels.push((span.len, stride)),
            _ => {}
        }
        stride *= len;
    }
    let (run, (rows, stride)) = (levels[0].0, levels.get(1).copied().unwrap_or((1, 0)));
    let (counts, strides): (Vec<_>, Vec<_>) = levels.iter().skip(2).rev().copied().unzip();
    let corner = position_of(spans.iter().map(|span| span.start), local_shape);
    for plane in 0..counts.iter().product() {
        let offset: usize = coordinates_of(plane, &counts).iter().zip(&strides).map(|(at, by)| at * by).sum();
        list.push(Cells::Strided { start: corner + offset, run, stride, count: rows });
    }
}
