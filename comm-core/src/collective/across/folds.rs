//! Writes the schedule of a long reduction.
//!
//! It goes a piece at a time. The node folds a piece to one rank, its *carrier*. The carriers halve it between them on the
//! way up the hypercube, so that each moves and folds about one piece in all, and double it on the way down. Then each hands
//! the result round its node. Meanwhile the node is folding the next pieces, for other carriers.

use std::ops::Range;
use std::rc::Rc;

use super::nodes::{Hop, Nodes};
use super::schedule::{Queue, Schedule};
use super::traffic::bytes;
use crate::Result;
use crate::base::reduce::Operator;
use crate::base::tiny::or_tiny;
use crate::collective::node::{Fold, Move};
use crate::collective::task::{Folding, Goal, Pattern};
use crate::group::Group;

/// In a scattered reduction, the node folds slices of this length one by one where they lie. Shorter ones are packed first.
const FOLDED_IN_PLACE: usize = or_tiny(64 << 10, 256);

/// The hops of a node, each with the chunks that it keeps and gives. There is a chunk for each corner of the hypercube.
pub(super) fn halvings(hops: &[Hop], chunks: usize) -> Vec<(Hop, Range<usize>, Range<usize>)> {
    let mut held = 0..chunks;
    let halve = |&hop: &Hop| {
        let (start, middle, end) = (held.start, held.start.midpoint(held.end), held.end);
        let (keep, give) = match hop {
            Hop::Absorb(_) => (start..end, 0..0),
            Hop::Yield(_) => (0..0, start..end),
            Hop::Swap { is_left: true, .. } => (start..middle, middle..end),
            Hop::Swap { .. } => (middle..end, start..middle),
        };
        held = keep.clone();
        (hop, keep, give)
    };
    hops.iter().map(halve).collect()
}

/// Makes a rank's result of a scan from the partial results of the nodes before its own and, if it has one, of its node.
///
/// # Safety
/// All are valid for `len` bytes or their partial results. `own` is `out` unless the operator is widened.
pub(super) unsafe fn finish_scan(
    op: &Operator,
    out: *mut u8,
    prefix: *const u8,
    own: Option<*mut u8>,
    len: usize,
) {
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(own) = own {
            op.combine_partials(own, prefix, own, len);
        }
        op.narrow(out, own.map_or(prefix, <*mut u8>::cast_const), len);
    }
}

/// One piece of a reduction, and this rank's memory for it.
struct Piece {
    number: usize,
    /// Its bytes in the vector, or in each block of a scattered reduction.
    slice: Range<usize>,
    /// The partial results that the carrier works on, and room for a peer's.
    work: *mut u8,
    theirs: *mut u8,
    /// Three more rooms of that size.
    spare: [*mut u8; 3],
}

struct Writer<'a> {
    schedule: &'a mut Schedule,
    group: &'a Group,
    nodes: &'a Nodes,
    folding: Folding,
    carriers: usize,
    /// In a scattered reduction: the ranks in the order that halving leaves each node with its own, and where each chunk
    /// begins among them.
    order: Rc<[usize]>,
    chunk_starts: Vec<usize>,
}

pub(super) fn write(schedule: &mut Schedule, group: &Group, nodes: &Nodes, folding: Folding) -> Result<()> {
    let Folding { op, goal, len, .. } = folding;
    // A piece of a scattered reduction has a slice of every block, so that all ranks get some of each.
    let blocks = if goal == Goal::Scatter { group.size() } else { 1 };
    // Where no node has a stage of its own and all send at once, nothing overlaps, and each piece only adds a wait.
    let longest = nodes.piece << usize::from(nodes.largest == 1 && matches!(goal, Goal::All | Goal::Scatter));
    let (block, pieces) =
        (len / blocks, (len / op.element / blocks).div_ceil((longest / op.element / blocks).max(1)));
    let slice = (block / op.element).div_ceil(pieces) * op.element;
    let pieces = block.div_ceil(slice);
    let carriers = if matches!(goal, Goal::All | Goal::Scatter) { nodes.carriers } else { 1 };
    let room = op.widened(slice * blocks).next_multiple_of(64);
    let scratch = schedule.scratch(9 * room)?;
    // A carrier has at most two pieces under way.
    let piece = |number: usize| {
        let [work, spare @ ..]: [_; 4] = std::array::from_fn(|index| {
            scratch.wrapping_add((1 + 4 * (number / carriers % 2) + index) * room)
        });
        Piece { number, slice: number * slice..block.min((number + 1) * slice), work, theirs: scratch, spare }
    };
    let (mut order, mut chunk_starts, levels) = (Vec::new(), vec![0], nodes.cube.levels());
    for chunk in (0..1_usize << levels).filter(|_| goal == Goal::Scatter) {
        let corner = chunk.reverse_bits() >> (usize::BITS - levels);
        order.extend(nodes.cube.nodes_at(corner).flat_map(|node| group.topology.ranks_on(node)));
        chunk_starts.push(order.len());
    }
    let (mut writer, mut marks) =
        (Writer { schedule, group, nodes, folding, carriers, order: order.into(), chunk_starts }, Vec::new());
    for number in 0..pieces + carriers {
        if number < pieces {
            if goal.is_scan() {
                writer.scan(&piece(number))
            } else {
                writer.reduce(&piece(number))
            }
            marks.push(writer.schedule.mark(Queue::Wire));
        }
        if let Some(earlier) = number.checked_sub(carriers) {
            writer.schedule.after(marks[earlier]);
            writer.hand_round(&piece(earlier));
        }
    }
    Ok(())
}

impl Writer<'_> {
    /// The rank that carries a piece for a node.
    fn carrier(&self, node: usize, piece: &Piece) -> usize {
        match self.folding.goal {
            Goal::Root(root) if self.nodes.node_of[root] as usize == node => root,
            _ => self.group.topology.ranks_on(node)[piece.number % self.carriers],
        }
    }

    fn output(&self, piece: &Piece) -> *mut u8 {
        self.folding.output.wrapping_add(piece.slice.start)
    }

    /// Where the carrier has its partial results, and where the finished ones.
    fn rooms(&self, piece: &Piece) -> [*mut u8; 2] {
        let wants_all = self.folding.goal == Goal::All || self.folding.goal == Goal::Root(self.group.rank);
        let finished = if wants_all { self.output(piece) } else { piece.spare[0] };
        [if self.folding.op.is_widened() { piece.work } else { finished }, finished]
    }

    /// The bytes of a scattered piece that are for a node.
    fn part_for(&self, node: usize, piece: &Piece) -> Range<usize> {
        let (cube, count) = (self.nodes.cube, |node| self.group.topology.ranks_on(node).len());
        let chunk = cube.corner_of(node).reverse_bits() >> (usize::BITS - cube.levels());
        let first = self.chunk_starts[chunk]
            + (cube.nodes_at(cube.corner_of(node)).start..node).map(count).sum::<usize>();
        first * piece.slice.len()..(first + count(node)) * piece.slice.len()
    }

    /// Where the operand has the slice at a place in the order of a scattered piece. Other pieces are one slice.
    fn operand(&self, piece: &Piece, place: usize) -> *const u8 {
        let block = self.order.get(place).map_or(0, |rank| rank * (self.folding.len / self.group.size()));
        self.folding.input.wrapping_add(block + piece.slice.start)
    }

    /// The slices at `places` in one run, which unless there is only one is a copy at their place in `room`.
    fn pack(&mut self, piece: &Piece, places: Range<usize>, room: *mut u8) -> *const u8 {
        if places.len() == 1 {
            return self.operand(piece, places.start);
        }
        let (len, room) = (piece.slice.len(), room.wrapping_add(places.start * piece.slice.len()));
        let (order, first, block) = (
            self.order.clone(),
            self.folding.input.wrapping_add(piece.slice.start),
            self.folding.len / self.group.size(),
        );
        self.schedule.compute(Queue::Node, move || {
            for (place, rank) in order[places].iter().enumerate() {
                // SAFETY: the slice lies in each block of the input, and the room has one for each rank.
                unsafe { room.add(place * len).copy_from_nonoverlapping(first.add(rank * block), len) };
            }
        });
        room
    }

    /// Has the node fold a piece into the carrier's `work`.
    fn fold_on_node(&mut self, piece: &Piece, carrier: usize, work: *mut u8) {
        let (op, slice, places) = (self.folding.op, piece.slice.len(), self.order.len().max(1));
        let run = if slice < FOLDED_IN_PLACE { places } else { 1 };
        for first in (0..places).step_by(run) {
            let (goal, out) =
                (Goal::Root(self.group.local_rank_of(carrier)), work.wrapping_add(op.widened(first * slice)));
            let on_node = Folding::new(
                op,
                goal,
                self.pack(piece, first..first + run, piece.spare[1]),
                out,
                run * slice,
            );
            self.schedule.on_node(Fold::of_node(self.group, on_node, true, None));
        }
    }

    fn reduce(&mut self, piece: &Piece) {
        let (Folding { op, goal, .. }, group, nodes) = (self.folding, self.group, self.nodes);
        let (slice, [work, finished], carrier) =
            (piece.slice.len(), self.rooms(piece), self.carrier(nodes.own, piece));
        let all = slice * self.order.len().max(1);
        // A rank that is alone on its node has nothing to fold there, and its first hop reads the operand where it lies.
        let mut is_in_input = group.local_size() == 1 && !op.is_widened();
        if goal == Goal::Scatter && is_in_input && slice < FOLDED_IN_PLACE {
            self.pack(piece, 0..self.order.len(), work);
            is_in_input = false;
        } else if !is_in_input {
            self.fold_on_node(piece, carrier, work);
        }
        if carrier != group.rank {
            return;
        }
        let (chunks, mut halvings) =
            (1 << nodes.cube.levels(), halvings(&nodes.hops, 1 << nodes.cube.levels()));
        let home = if let Goal::Root(root) = goal { Some(nodes.node_of[root] as usize) } else { None };
        // Whether this node, or its peer, is on the way down to the root.
        let is_wanted = |node: usize, level: u32| {
            home.is_none_or(|home| (nodes.cube.corner_of(node) ^ nodes.cube.corner_of(home)) >> level == 0)
        };
        // A half that the last hop gave away would come straight back.
        if let (Some(_), Some((Hop::Swap { level, .. }, keep, give))) = (home, halvings.last_mut()) {
            let both = keep.start.min(give.start)..keep.end.max(give.end);
            (*keep, *give) = if is_wanted(nodes.own, *level) { (both, 0..0) } else { (0..0, both) };
        }
        let starts = Vec::from_iter((0..=chunks).map(|chunk| match goal {
            Goal::Scatter => self.chunk_starts[chunk] * slice,
            _ => chunk * (all / op.element) / chunks * op.element,
        }));
        let partials = |start: *const u8, chunks: &Range<usize>| {
            bytes(start, op.widened(starts[chunks.start])..op.widened(starts[chunks.end]))
        };
        let results = |chunks: &Range<usize>| bytes(finished, starts[chunks.start]..starts[chunks.end]);
        for (hop, keep, give) in &halvings {
            let (peer, kept) = (self.carrier(hop.peer(), piece), starts[keep.start]..starts[keep.end]);
            // What it gives, and each run of what it keeps, as an address and the bytes in the piece.
            let (given, runs) = match (std::mem::take(&mut is_in_input), goal) {
                (true, Goal::Scatter) => {
                    let given = self.pack(piece, starts[give.start] / slice..starts[give.end] / slice, work);
                    let run = |at| (self.operand(piece, at / slice), at..at + slice);
                    (given, Vec::from_iter(kept.clone().step_by(slice).map(run)))
                }
                (is_in_input, _) => {
                    let source = if is_in_input { self.operand(piece, 0) } else { work.cast_const() };
                    (
                        partials(source, give).cast_const().cast(),
                        vec![(partials(source, keep).cast_const().cast(), kept.clone())],
                    )
                }
            };
            self.schedule.after(self.schedule.mark(Queue::Node));
            self.schedule.recv(peer, bytes(piece.theirs, 0..op.widened(kept.len())));
            self.schedule.send(peer, bytes(given, 0..partials(work, give).len()));
            self.schedule.wait();
            for (mine, run) in runs {
                let theirs = piece.theirs.wrapping_add(op.widened(run.start - kept.start)).cast_const();
                let [left, right] =
                    if let Hop::Swap { is_left: false, .. } = hop { [theirs, mine] } else { [mine, theirs] };
                let out = work.wrapping_add(op.widened(run.start));
                // SAFETY: all three hold the partial results for that many bytes.
                self.schedule.compute(Queue::Wire, move || unsafe {
                    op.combine_partials(out, left, right, run.len())
                });
            }
        }
        let held = halvings.last().map_or(0..0, |(_, keep, _)| keep.clone());
        let (from, to) = (partials(work, &held), results(&held));
        // SAFETY: the same chunks, as partial results and as elements.
        self.schedule.compute(Queue::Wire, move || unsafe { op.narrow(to.cast(), from.cast(), to.len()) });

        for (hop, keep, give) in halvings.iter().rev() {
            let (peer, nothing) = (self.carrier(hop.peer(), piece), bytes(finished, 0..0));
            let part_for = |node| match goal {
                Goal::Scatter => bytes(finished, self.part_for(node, piece)),
                _ if home.is_none_or(|home| home == node) => results(&(0..chunks)),
                _ => nothing,
            };
            let (incoming, outgoing) = match *hop {
                Hop::Absorb(node) => (nothing, part_for(node)),
                Hop::Yield(_) => (part_for(nodes.own), nothing),
                Hop::Swap { .. } if goal == Goal::Scatter => continue,
                Hop::Swap { peer, level, .. } => (
                    if is_wanted(nodes.own, level) { results(give) } else { nothing },
                    if is_wanted(peer, level) { results(keep) } else { nothing },
                ),
            };
            self.schedule.recv(peer, incoming);
            self.schedule.send(peer, outgoing);
            self.schedule.wait();
        }
    }

    /// Where a rank has the fold of its node's ranks before it, until that of the nodes before has come.
    fn own_prefix(&self, piece: &Piece) -> *mut u8 {
        if self.folding.op.is_widened() && self.nodes.own > 0 { piece.spare[0] } else { self.output(piece) }
    }

    /// The leaders fold their nodes' totals along the hypercube as the header exchange does, and keep what comes from the left.
    fn scan(&mut self, piece: &Piece) {
        let (Folding { op, goal, input, .. }, group, len) = (self.folding, self.group, piece.slice.len());
        let (total, theirs, [_, prefix, first]) = (piece.work, piece.theirs, piece.spare);
        let on_node =
            Folding::new(op, goal, input.wrapping_add(piece.slice.start), self.own_prefix(piece), len);
        self.schedule.on_node(Fold::of_node(group, on_node, self.nodes.own > 0, Some(total)));
        if group.local_rank != 0 {
            return;
        }
        self.schedule.after(self.schedule.mark(Queue::Node));
        let (whole, mut has_prefix) = (|start: *mut u8| bytes(start, 0..op.widened(len)), false);
        // SAFETY: every room holds the partial results for `len` bytes.
        let combine = |schedule: &mut Schedule, out: *mut u8, left: *mut u8, right: Option<*mut u8>| unsafe {
            schedule.compute(Queue::Wire, move || match right {
                Some(right) => op.combine_partials(out, left, right, len),
                None => out.copy_from_nonoverlapping(left, op.widened(len)),
            });
        };
        for &hop in &self.nodes.hops {
            let peer = self.carrier(hop.peer(), piece);
            let is_last = matches!(hop, Hop::Swap { level, .. } if level + 1 == self.nodes.cube.levels());
            // After the last level nobody needs a total, so data goes only to the right.
            let (receives, sends) = match hop {
                Hop::Absorb(_) => (Some(theirs), false),
                Hop::Yield(_) => (Some(prefix), true),
                Hop::Swap { is_left, .. } => ((!is_left || !is_last).then_some(theirs), is_left || !is_last),
            };
            self.schedule.recv(peer, receives.map_or(bytes(total, 0..0), whole));
            self.schedule.send(peer, if sends { whole(total) } else { bytes(total, 0..0) });
            self.schedule.wait();
            match hop {
                Hop::Absorb(_) => combine(self.schedule, first, total, None),
                Hop::Swap { is_left: false, .. } => {
                    combine(self.schedule, prefix, theirs, has_prefix.then_some(prefix));
                    has_prefix = true;
                }
                _ => {}
            }
            match hop {
                _ if is_last => {}
                Hop::Yield(_) => {}
                Hop::Swap { is_left: false, .. } => combine(self.schedule, total, theirs, Some(total)),
                _ => combine(self.schedule, total, total, Some(theirs)),
            }
        }
        if let Hop::Absorb(node) = self.nodes.hops[0] {
            if has_prefix {
                combine(self.schedule, first, prefix, Some(first));
            }
            self.schedule.send(self.carrier(node, piece), whole(first));
            self.schedule.wait();
        }
    }

    fn hand_round(&mut self, piece: &Piece) {
        let (Folding { op, goal, .. }, group, len, out) =
            (self.folding, self.group, piece.slice.len(), self.output(piece));
        let root = group.local_rank_of(self.carrier(self.nodes.own, piece));
        let (pattern, block, from, to) = match goal {
            Goal::All => (Pattern::Broadcast { root }, len, out, out),
            Goal::Scatter => {
                let part = self.part_for(self.nodes.own, piece);
                (Pattern::Scatter { root }, len, piece.spare[0].wrapping_add(part.start), out)
            }
            _ if goal.is_scan() && self.nodes.own > 0 => {
                (Pattern::Broadcast { root }, op.widened(len), piece.spare[1], piece.spare[1])
            }
            _ => return,
        };
        // SAFETY: each has the blocks that the pattern gives this rank, in the task's buffers or the scratch memory.
        unsafe {
            self.schedule.on_node(Move::new(group, pattern, block, from, to));
            if goal.is_scan() {
                let own = (goal.ranks_for(group.local_rank, 0) > 0).then(|| self.own_prefix(piece));
                self.schedule.compute(Queue::Node, move || finish_scan(&op, out, to, own, len));
            }
        }
    }
}
