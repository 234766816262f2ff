//! The machine for every reduction. The order of a fold is fixed, so its algorithms, and all ranks, give the same bits.
//!
//! * *Direct*: each rank posts its vector, and whoever needs a result folds it. One round for a short vector, but the work
//!   grows with the ranks. A tree folds a vector that fits a sync slot on its way up.
//! * *Sliced*: the vector is cut into blocks. Each block has a *worker*, which folds it for all and posts the result a little
//!   later, so a rank reads about twice the vector however many there are. A large team does that in levels: groups of
//!   consecutive ranks, then groups of those. Its pieces then stay long, and a rank reads few others' rings.
//!
//! [`crossover`](super::crossover) chooses between them.

use std::ops::Range;

use super::crossover::{Contest, Forecast};
use super::{Extent, Machine, Workspace};
use crate::Result;
use crate::base::reduce::{Folder, Form, reserve};
use crate::base::tiny::or_tiny;
use crate::collective::task::{Folding, Goal};
use crate::group::Group;
use crate::shm::rounds::{self, DEPTH, Draft, INLINE, Round, TreeFold};
use crate::shm::team_segment::Layout;
use crate::shm::tree::MOST_WITHOUT_TREE;

/// The fewest bytes that are worth giving a rank to fold.
const SMALLEST_BLOCK: usize = 512;

pub(crate) const MOST_IN_ONE_LEVEL: usize = or_tiny(64, 4);
/// Beyond that: the members of a group, and the number of blocks. It is a power of two, so groups are subtrees of the fold.
const RADIX: usize = or_tiny(16, 2);

/// The longest element that the machine can take: a slice of one for each rank must fit in half a round.
pub(crate) fn longest_element(layout: &Layout) -> usize {
    rounds::capacity(layout) / (2 * layout.size)
}

pub(crate) struct Fold {
    folding: Folding,
    /// Whether the output gets partial results, for a stage between nodes.
    gives_partials: bool,
    /// In a scan, where rank 0 gets the partial result of all ranks besides.
    total: Option<*mut u8>,
    me: usize,
    size: usize,
    /// The bytes of each block; 0 in the direct algorithm.
    block: usize,
    /// The bytes of the vector, or of each block, that a round takes.
    piece: usize,
    pieces: usize,
    levels: usize,
    /// How many rounds after its operands a result is posted; 0 if it is not.
    lag: usize,
    /// The first round chooses the algorithm by this, and sets the fields above from `block` on.
    forecast: Forecast,
}

impl Fold {
    /// An element is no longer than [`longest_element`].
    #[inline(always)]
    pub(crate) fn new(group: &Group, folding: Folding) -> Self {
        let (me, size) = (group.local_rank, group.local_size());
        let forecast =
            |contest, judge| Forecast::new(group, contest, judge, folding.len, size.saturating_sub(2));
        let forecast = match folding.goal {
            Goal::All => forecast(Contest::All, 0),
            Goal::Root(root) => forecast(Contest::Root, root),
            Goal::Scan | Goal::ExclusiveScan => forecast(Contest::Scan, size - 1),
            Goal::Scatter if folding.len <= INLINE => Forecast::OneRound,
            Goal::Scatter => Forecast::TwoRounds,
        };
        let (gives_partials, total, block, piece, levels, lag) = Default::default();
        Self { folding, gives_partials, total, me, size, block, piece, pieces: 1, levels, lag, forecast }
    }

    /// The stage of a reduction on several nodes. All ranks give a `total`, or none.
    pub(crate) fn of_node(
        group: &Group,
        folding: Folding,
        gives_partials: bool,
        total: Option<*mut u8>,
    ) -> Self {
        Self { gives_partials, total, ..Self::new(group, folding) }
    }

    #[inline(always)]
    fn lay_out(&mut self, group: &Group, is_direct: bool) {
        let (len, element, capacity) =
            (self.folding.len, self.folding.op.element, rounds::capacity(&group.segment.layout));
        let (span, most) = match is_direct || len == 0 {
            true => (len, if self.size == 1 { len } else { group.job.piece_size(usize::MAX).min(capacity) }),
            false => self.cut_into_blocks(capacity, group.job.piece_size(usize::MAX)),
        };
        (self.piece, self.pieces) = if span <= most {
            (span, 1)
        } else {
            let bytes = if most >= 64 && element <= 64 { most / 64 * 64 } else { most };
            let piece = (bytes / element).max(1) * element;
            (piece, span.div_ceil(piece))
        };
        self.lag = if self.block == 0 || self.is_scattered_at_once() { 0 } else { self.pieces.min(2) };
    }

    /// Returns the bytes of a block, and the most of each that fit a round.
    fn cut_into_blocks(&mut self, capacity: usize, longest: usize) -> (usize, usize) {
        let Folding { op, goal, len, .. } = self.folding;
        self.levels = if self.size <= MOST_IN_ONE_LEVEL || goal.is_scan() {
            1
        } else {
            (self.size - 1).ilog(RADIX) as usize + 1
        };
        self.block = match self.is_scattered_at_once() {
            true => len / self.size,
            false => len.div_ceil(self.radix()).max(SMALLEST_BLOCK).next_multiple_of(op.element),
        };
        let results = (1..=self.levels).map(|level| self.results_posted(level)).sum();
        (self.block, (capacity / (self.radix() + op.widened(results))).min(longest))
    }

    /// Whether each block's worker is the one rank that wants it.
    #[inline]
    fn is_scattered_at_once(&self) -> bool {
        self.folding.goal == Goal::Scatter && self.levels == 1
    }

    #[inline]
    fn radix(&self) -> usize {
        if self.levels == 1 { self.size } else { RADIX }
    }

    /// The ranks of the group on `level` that has `rank`. On level 0 that is the rank alone.
    #[inline]
    fn group_of(&self, level: usize, rank: usize) -> Range<usize> {
        let width = RADIX.pow(level as u32);
        if level == self.levels {
            0..self.size
        } else {
            rank / width * width..self.size.min((rank / width + 1) * width)
        }
    }

    /// Which rank of a group folds `block`, and how many earlier blocks that rank has: in a short group it has several.
    #[inline]
    fn worker(&self, ranks: &Range<usize>, block: usize) -> (usize, usize) {
        let workers = ranks.len().min(RADIX);
        if self.levels == 1 {
            (block, 0)
        } else {
            (ranks.start + block % workers * (ranks.len() / workers), block / workers)
        }
    }

    /// The most results for one piece that a rank posts on `level`.
    #[inline]
    fn results_posted(&self, level: usize) -> usize {
        match level == self.levels {
            true if self.folding.goal.is_scan() => self.size,
            true => 1,
            false => RADIX.div_ceil(self.group_of(level, self.size - 1).len()),
        }
    }

    /// The bytes that results of `level` take for `len` bytes of elements.
    #[inline]
    fn result_len(&self, level: usize, len: usize) -> usize {
        let is_partial = level < self.levels || self.gives_partials || self.folding.goal.is_scan();
        if is_partial { self.folding.op.widened(len) } else { len }
    }

    /// Where the results of `level` lie among those of all levels.
    #[inline]
    fn results_at(&self, level: usize) -> usize {
        (1..level).map(|level| self.results_posted(level) * self.result_len(level, self.piece)).sum()
    }

    /// The bytes of round `index` before its results: a piece of each block, while there are any.
    #[inline]
    fn slices_len(&self, index: usize) -> usize {
        if index < self.pieces { self.folding.len.div_ceil(self.block) * self.piece } else { 0 }
    }

    /// The offset and length of piece `index` of a block, or of the vector if there are no blocks.
    #[inline]
    fn slice(&self, block: usize, index: usize) -> (usize, usize) {
        let end =
            if self.block == 0 { self.folding.len } else { self.folding.len.min((block + 1) * self.block) };
        let start = end.min(block * self.block + index * self.piece);
        (start, self.piece.min(end - start))
    }

    /// For the piece that was posted `levels` before round `index`: each block that has a slice, with its offset and length.
    #[inline]
    fn slices(&self, index: usize, levels: usize) -> impl Iterator<Item = (usize, usize, usize)> {
        let piece = index.checked_sub(levels * self.lag).filter(|&piece| piece < self.pieces);
        let slice =
            move |block| piece.map(|piece| self.slice(block, piece)).map(|(start, len)| (block, start, len));
        (0..self.radix()).map_while(slice).take_while(|&(.., len)| len > 0)
    }

    /// Where this rank keeps a result of `level` from the round in which it folds it until round `index`, which posts it.
    #[inline]
    fn kept(&self, workspace: &mut Workspace, level: usize, index: usize, number: usize) -> *mut u8 {
        let all = self.results_at(self.levels + 1);
        let at =
            index % self.lag * all + self.results_at(level) + number * self.result_len(level, self.piece);
        reserve(&mut workspace.results, self.lag * all).wrapping_add(at)
    }

    fn write_sliced(&self, index: usize, group: &Group, workspace: &mut Workspace, draft: &mut Draft) {
        let levels = 1..=if self.lag == 0 { 0 } else { self.levels };
        let own = |level| {
            let ranks = self.group_of(level, self.me);
            let worker = move |(block, _, len)| (self.worker(&ranks, block), len);
            self.slices(index, level).map(worker).filter(|((rank, _), _)| *rank == self.me)
        };
        let highest = levels.clone().rfind(|&level| own(level).next().is_some()).unwrap_or(0);
        let (offset, first) = (self.slices_len(index), self.group_of(1, self.me));
        let room = match self.forecast {
            Forecast::TooClose(_) if index == 0 => workspace.rounds.room_apart(&group.segment, draft, offset),
            _ => workspace.rounds.room(&group.segment, draft, offset + self.results_at(highest + 1)),
        };
        // SAFETY: the task's buffers are valid, and the room holds a piece of each block and then the results.
        unsafe {
            for (block, start, len) in
                self.slices(index, 0).filter(|&(block, ..)| self.worker(&first, block).0 != self.me)
            {
                let data = self.folding.input.add(start);
                workspace.rounds.write(room.add(block * self.piece), data, len);
            }
            for (level, ((_, number), len)) in
                levels.flat_map(|level| own(level).map(move |result| (level, result)))
            {
                let (from, stride) =
                    (self.kept(workspace, level, index, number), self.result_len(level, self.piece));
                let len = if self.folding.goal.is_scan() {
                    self.size * stride
                } else {
                    self.result_len(level, len)
                };
                let at = offset + self.results_at(level) + number * stride;
                workspace.rounds.write(room.add(at), from, len);
            }
        }
    }

    fn read_sliced(&self, index: usize, workspace: &mut Workspace, round: &Round<'_>) {
        let Folding { op, goal, input, output, .. } = &self.folding;
        // SAFETY: the task's buffers are valid. All ranks called the same collective, so they laid out this round's
        // data as this one did.
        unsafe {
            let result_of = |level, ranks: &Range<usize>, block| {
                let (rank, number) = self.worker(ranks, block);
                let results = round.data(rank).add(self.slices_len(index) + self.results_at(level));
                results.add(number * self.result_len(level, self.piece))
            };
            for level in 1..=self.levels {
                let (ranks, width) = (self.group_of(level, self.me), RADIX.pow(level as u32 - 1));
                for (block, start, len) in self.slices(index, level - 1) {
                    let (worker, number) = self.worker(&ranks, block);
                    if worker != self.me {
                        continue;
                    }
                    let operand = |member: usize| match ranks.start + member * width {
                        rank if level > 1 => result_of(level - 1, &self.group_of(level - 1, rank), block),
                        rank if rank == self.me => input.add(start),
                        rank => round.data(rank).add(block * self.piece),
                    };
                    let out = if self.lag == 0 {
                        output.add(index * self.piece)
                    } else {
                        self.kept(workspace, level, index, number)
                    };
                    if goal.is_scan() {
                        op.scan((out, op.widened(self.piece)), len, self.size, operand);
                    } else {
                        let gives_partials = level < self.levels || self.gives_partials;
                        let form =
                            Form { is_left_to_right: false, takes_partials: level > 1, gives_partials };
                        workspace.folder.fold(op, form, (out, len), ranks.len().div_ceil(width), operand);
                    }
                    if level == self.levels && self.lag > 0 {
                        self.deliver(&workspace.folder, || out, start, len);
                    }
                }
            }
            let all = 0..self.size;
            for (block, start, len) in self.slices(index, self.levels).filter(|_| self.lag > 0) {
                if self.worker(&all, block).0 != self.me {
                    self.deliver(&workspace.folder, || result_of(self.levels, &all, block), start, len);
                }
            }
        }
    }

    /// Takes what this rank wants of the last level's results for `len` bytes from `start`.
    ///
    /// # Safety
    /// The task's buffers are valid, and so are the results.
    #[inline]
    unsafe fn deliver(&self, folder: &Folder, results: impl Fn() -> *const u8, start: usize, len: usize) {
        let Folding { op, goal, output, len: all, .. } = &self.folding;
        let (ranks, row) = (goal.ranks_for(self.me, self.size), |ranks| {
            results().wrapping_add((ranks - 1) * op.widened(self.piece))
        });
        let bytes = |len| if self.gives_partials { op.widened(len) } else { len };
        // SAFETY: the caller's promise. In a scan, row `r` of the results is the fold of the ranks up to `r`.
        unsafe {
            if let (0, Some(total)) = (self.me, self.total) {
                folder.copier.copy(total.add(op.widened(start)), row(self.size), op.widened(len));
            }
            match goal {
                _ if ranks == 0 => {}
                Goal::Scatter => {
                    let own = Extent { from: all / self.size * self.me, to: 0, len: all / self.size };
                    if let Some(part) = own.within(start, len) {
                        folder.copier.copy(output.add(part.to), results().add(part.from), part.len);
                    }
                }
                Goal::All | Goal::Root(_) => {
                    folder.copier.copy(output.add(bytes(start)), results(), bytes(len))
                }
                _ if op.is_widened() && !self.gives_partials => op.narrow(output.add(start), row(ranks), len),
                _ => folder.copier.copy(output.add(bytes(start)), row(ranks), bytes(len)),
            }
        }
    }

    #[inline(always)]
    fn read_direct(&self, index: usize, folder: &mut Folder, round: &Round<'_>) {
        let Folding { op, goal, input, output, .. } = &self.folding;
        let ((start, len), ranks) = (self.slice(0, index), goal.ranks_for(self.me, self.size));
        let len = if *goal == Goal::Scatter { len / self.size } else { len };
        let skip = if *goal == Goal::Scatter { len * self.me } else { 0 };
        let form = Form {
            is_left_to_right: goal.is_scan(),
            takes_partials: false,
            gives_partials: self.gives_partials,
        };
        // SAFETY: the task's buffers are valid, and all ranks whose operand is needed posted this piece.
        unsafe {
            let operand = |rank| if rank == self.me { input.add(start) } else { round.data(rank) }.add(skip);
            if let (0, Some(total)) = (self.me, self.total) {
                let out = (total.add(op.widened(start)), len);
                folder.fold(op, Form { gives_partials: true, ..form }, out, self.size, operand);
            }
            let out = (output.wrapping_add(if self.gives_partials { op.widened(start) } else { start }), len);
            if ranks > 0 && self.tree_fold().is_some() {
                folder.fold(op, Form { takes_partials: true, ..form }, out, 1, |_| round.folded);
            } else if ranks > 0 {
                folder.fold(op, form, out, ranks, operand);
            }
        }
    }
}

impl Fold {
    /// Whether its first round tells the ranks how to lay out a later call.
    #[inline]
    pub(in crate::collective) fn is_trial(&self) -> bool {
        matches!(self.forecast, Forecast::TooClose(_))
    }
}

impl Machine for Fold {
    #[inline]
    fn rounds(&self) -> usize {
        self.pieces + self.levels * self.lag
    }

    #[inline]
    fn lead(&self) -> usize {
        if self.lag == 0 { DEPTH } else { self.lag }
    }

    #[inline]
    fn tree_fold(&self) -> TreeFold<'_> {
        let Folding { op, goal, len, .. } = &self.folding;
        (self.size > MOST_WITHOUT_TREE && *len <= INLINE && matches!(goal, Goal::All | Goal::Root(_)))
            .then_some((op, *len))
    }

    #[inline(always)]
    fn write(&mut self, index: usize, group: &Group, workspace: &mut Workspace, draft: &mut Draft) {
        if index == 0 {
            let is_direct = match &mut self.forecast {
                Forecast::TooClose(trial) => workspace.crossovers.start(trial, group, draft),
                forecast => matches!(forecast, Forecast::OneRound),
            };
            self.lay_out(group, is_direct);
        }
        if self.block != 0 {
            return self.write_sliced(index, group, workspace, draft);
        }
        let (start, len) = self.slice(0, index);
        let is_read_by_others = match self.folding.goal {
            Goal::Root(root) => root != self.me || self.tree_fold().is_some(),
            Goal::Scan | Goal::ExclusiveScan if self.total.is_none() => self.me + 1 < self.size,
            _ => self.size > 1,
        };
        if is_read_by_others {
            let room = workspace.rounds.room(&group.segment, draft, len);
            // SAFETY: the task's buffers are valid, and the room is for `len` bytes.
            unsafe { workspace.rounds.write(room, self.folding.input.add(start), len) };
        }
    }

    #[inline(always)]
    fn read(
        &mut self,
        index: usize,
        group: &Group,
        workspace: &mut Workspace,
        round: &Round<'_>,
    ) -> Result<()> {
        match self.block {
            0 => self.read_direct(index, &mut workspace.folder, round),
            _ => self.read_sliced(index, workspace, round),
        }
        if let Forecast::TooClose(trial) = &self.forecast {
            if index == 0 {
                workspace.crossovers.hear(trial, group, round);
            }
            if index + 1 == self.rounds() {
                workspace.crossovers.finish(trial, self.folding.len);
            }
        }
        Ok(())
    }
}
