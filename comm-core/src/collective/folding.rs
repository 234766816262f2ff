//! The machine for every reduction on one node.
//!
//! Each element is the left fold of the ranks' elements in rank order, whichever rank computes it.
//! So the two algorithms, and all ranks, give the same bits.
//!
//! * *Direct*: each rank posts its vector, and whoever needs a result folds it. One round for a short
//!   vector, but the work grows with the ranks.
//! * *Sliced*: the vector is cut into a block for each rank, which folds that block for all and posts
//!   the result a little later. Each rank reads about twice the vector, however many ranks there are.
//!
//! [`crossover`](super::crossover) chooses between them.

use super::crossover::{Contest, Forecast, Trial};
use super::engine::{Collective, Machine, Workspace};
use super::rounds::{self, DEPTH, Draft, Round};
use super::{Folding, Task};
use crate::Result;
use crate::base::copy::{Copier, piece_size};
use crate::base::reduce::{Kernel, Op, Reduce};
use crate::base::sync;
use crate::group::Group;

/// The fewest bytes that are worth giving a rank to fold.
const SMALLEST_BLOCK: usize = 512;

/// Folding this many bytes from all ranks at a time keeps the partial result in the first-level cache.
#[inline]
pub(crate) fn strip(op: &impl Combine) -> usize {
    ((8 << 10) / op.element()).max(1) * op.element()
}

/// An operator on runs of elements that need not be aligned.
pub(crate) trait Combine {
    /// The bytes in an element, at least 1.
    fn element(&self) -> usize;

    /// Whether ranks may be folded out of their order.
    fn commutes(&self) -> bool;

    /// # Safety
    /// All three are valid for `len` bytes, a whole number of elements. `out` may equal either
    /// operand and does not otherwise overlap them.
    unsafe fn combine(&self, out: *mut u8, left: *const u8, right: *const u8, len: usize);
}

/// One of the built-in operators.
#[derive(Clone, Copy)]
pub(crate) struct BuiltIn {
    kernel: Kernel,
    element: usize,
}

impl BuiltIn {
    /// `T` must support `op`.
    #[inline]
    pub(crate) fn new<T: Reduce>(op: Op, group: &Group) -> Self {
        Self { kernel: T::kernel(op, group.job.simd), element: size_of::<T>() }
    }
}

impl Combine for BuiltIn {
    #[inline]
    fn element(&self) -> usize {
        self.element
    }

    fn commutes(&self) -> bool {
        true
    }

    #[inline]
    unsafe fn combine(&self, out: *mut u8, left: *const u8, right: *const u8, len: usize) {
        sync::note_read(left, len);
        sync::note_read(right, len);
        sync::note_write(out, len);
        // SAFETY: the caller's promise is the kernel's requirement.
        unsafe { (self.kernel)(out, left, right, (len as u32 / self.element as u32) as usize) }
    }
}

/// Sets `len` bytes at `out` to the fold of the first `ranks` operands, at least one.
///
/// # Safety
/// As for [`Combine::combine`], for `out` and each operand; `len` is below 4 GiB.
#[inline]
pub(crate) unsafe fn fold(
    op: &impl Combine,
    (copier, scratch): (&Copier, &mut Vec<u8>),
    out: *mut u8,
    len: usize,
    ranks: usize,
    operand: impl Fn(usize) -> *const u8,
) {
    // SAFETY: the caller's promise. `out` may be any rank's operand, so it is written last.
    unsafe {
        match ranks {
            1 if out.cast_const() == operand(0) => {}
            1 => copier.copy(out, operand(0), len),
            2 => op.combine(out, operand(0), operand(1), len),
            _ => {
                let strip = strip(op);
                let partial = reserve(scratch, strip);
                for at in (0..len).step_by(strip) {
                    let (len, mut left) = (strip.min(len - at), operand(0).add(at));
                    for rank in 1..ranks {
                        let into = if rank + 1 == ranks { out.add(at) } else { partial };
                        op.combine(into, left, operand(rank).add(at), len);
                        left = partial;
                    }
                }
            }
        }
    }
}

/// A pointer to at least `len` bytes of `buffer`.
#[inline]
pub(crate) fn reserve(buffer: &mut Vec<u8>, len: usize) -> *mut u8 {
    if buffer.len() < len {
        buffer.resize(len, 0);
    }
    buffer.as_mut_ptr()
}

/// Who gets which fold.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Goal {
    /// Every rank gets the fold of all.
    All,
    Root(usize),
    /// Rank `r` gets block `r` of the fold of all.
    Scatter,
    /// Rank `r` gets the fold of the ranks up to `r`.
    Scan,
    /// Rank `r` gets the fold of the ranks before `r`, and rank 0 nothing.
    ExclusiveScan,
}

impl Goal {
    /// How many ranks go into the result of `rank`; 0 if it gets none.
    #[inline]
    pub(crate) fn ranks_for(self, rank: usize, size: usize) -> usize {
        match self {
            Self::Root(root) if root != rank => 0,
            Self::All | Self::Root(_) | Self::Scatter => size,
            Self::Scan => rank + 1,
            Self::ExclusiveScan => rank,
        }
    }

    pub(super) fn is_scan(self) -> bool {
        matches!(self, Self::Scan | Self::ExclusiveScan)
    }
}

/// The longest element that the machine can take: a slice of one for each rank must fit in half a round.
pub(crate) fn longest_element(group: &Group) -> usize {
    rounds::capacity(group) / (2 * group.size())
}

pub(crate) struct Fold<C> {
    op: C,
    goal: Goal,
    input: *const u8,
    output: *mut u8,
    len: usize,
    /// The bytes of the vector that each rank folds for all; 0 in the direct algorithm.
    block: usize,
    /// The bytes of the vector, or of each block, that a round takes.
    piece: usize,
    pieces: usize,
    /// How many rounds after a piece its results are posted; 0 if they are not.
    lag: usize,
    /// The results that wait for their round.
    results: Vec<u8>,
    /// The tuner that chooses the algorithm when the machine starts, if the cost model cannot.
    trial: Option<Trial>,
}

impl<C: Combine> Fold<C> {
    /// # Safety
    /// `input` has `len` bytes. So has `output`, which is `input`, unless the goal is `Scatter`: then
    /// it is apart and has one block. Both stay valid while the machine runs, and on one node an element
    /// is no longer than [`longest_element`].
    #[inline(always)]
    pub(crate) unsafe fn new(
        group: &Group,
        op: C,
        goal: Goal,
        input: *const u8,
        output: *mut u8,
        len: usize,
    ) -> Self {
        let size = group.size();
        let forecast = |contest, judge| Forecast::new(group, contest, judge, len, size.saturating_sub(2));
        let forecast = match goal {
            Goal::All => forecast(Contest::All, 0),
            Goal::Root(root) => forecast(Contest::Root, root),
            Goal::Scan | Goal::ExclusiveScan => forecast(Contest::Scan, size - 1),
            Goal::Scatter => Forecast::TwoRounds,
        };
        let trial = if let Forecast::TooClose(trial) = forecast { Some(trial) } else { None };
        let mut fold = Self {
            op,
            goal,
            input,
            output,
            len,
            block: 0,
            piece: 0,
            pieces: 0,
            lag: 0,
            results: Vec::new(),
            trial,
        };
        fold.lay_out(group, !matches!(forecast, Forecast::TwoRounds));
        fold
    }

    #[inline(always)]
    fn lay_out(&mut self, group: &Group, is_direct: bool) {
        let (goal, len) = (self.goal, self.len);
        let (size, element, capacity) = (group.size(), self.op.element(), rounds::capacity(group));
        let whole_elements = |bytes: usize| (bytes / element).max(1) * element;
        let block = match goal {
            Goal::Scatter => len / size,
            _ if is_direct => 0,
            _ => len.div_ceil(size).max(SMALLEST_BLOCK).next_multiple_of(element),
        };
        let (span, most) = match block {
            0 => (len, piece_size(usize::MAX).min(capacity)),
            // A round has a slice of each block, and as many results in a scan but else one.
            _ => (
                block,
                (capacity / if goal.is_scan() { 2 * size } else { size + 1 }).min(piece_size(usize::MAX)),
            ),
        };
        let (piece, pieces) = if span <= most {
            (span, 1)
        } else {
            let piece = whole_elements(if most >= 64 && element <= 64 { most / 64 * 64 } else { most });
            (piece, span.div_ceil(piece))
        };
        let lag = if block == 0 || goal == Goal::Scatter { 0 } else { pieces.min(2) };
        (self.block, self.piece, self.pieces, self.lag) = (block, piece, pieces, lag);
    }

    /// The offset and length of piece `index` of `rank`'s block, or of the vector if there are no blocks.
    #[inline]
    fn slice(&self, rank: usize, index: usize) -> (usize, usize) {
        let end = if self.block == 0 { self.len } else { self.len.min((rank + 1) * self.block) };
        let start = end.min(rank * self.block + index * self.piece);
        (start, self.piece.min(end - start))
    }

    /// The ranks that have a block.
    fn owners(&self) -> usize {
        self.len.div_ceil(self.block)
    }

    /// The bytes of a rank's results for one piece.
    fn results_len(&self, size: usize) -> usize {
        self.piece * if self.goal.is_scan() { size } else { 1 }
    }

    /// Where results start in the data of round `index`: after the slices, if it has any.
    fn results_offset(&self, index: usize) -> usize {
        if index < self.pieces { self.owners() * self.piece } else { 0 }
    }

    fn write_sliced(&mut self, index: usize, group: &Group, workspace: &mut Workspace, draft: &mut Draft) {
        let (me, offset) = (group.rank, self.results_offset(index));
        let has_results = self.lag > 0 && index >= self.lag && self.slice(me, index - self.lag).1 > 0;
        let results_len = if has_results { self.results_len(group.size()) } else { 0 };
        let room = match self.trial {
            Some(_) if index == 0 => workspace.rounds.room_apart(group, draft, offset + results_len),
            _ => workspace.rounds.room(group, draft, offset + results_len),
        };
        // SAFETY: the promise of `new`, and the room holds a piece for each owner and then the results.
        unsafe {
            for owner in (0..self.owners()).filter(|&owner| owner != me && index < self.pieces) {
                let (start, len) = self.slice(owner, index);
                workspace.rounds.writer.write(room.add(owner * self.piece), self.input.add(start), len);
            }
            if has_results {
                let results = &self.results[index % self.lag * results_len..][..results_len];
                workspace.rounds.writer.write(room.add(offset), results.as_ptr(), results_len);
            }
        }
    }

    fn read_sliced(&mut self, index: usize, group: &Group, workspace: &mut Workspace, round: &Round<'_>) {
        let (me, size, copier) = (group.rank, group.size(), workspace.rounds.copier);
        let (start, len) = self.slice(me, index);
        let (input, piece, results_len) = (self.input, self.piece, self.results_len(size));
        // SAFETY: the promise of `new`. All ranks called the same collective, so they laid out this
        // round's data as this one did.
        unsafe {
            let operand =
                |rank: usize| if rank == me { input.add(start) } else { round.data(rank).add(me * piece) };
            let tools = (&copier, &mut workspace.scratch);
            if self.goal == Goal::Scatter {
                return fold(&self.op, tools, self.output.add(index * piece), len, size, operand);
            }
            // In a scan, result `r` of a piece is the fold of the ranks up to `r`.
            let wanted = self
                .goal
                .ranks_for(me, size)
                .checked_sub(1)
                .map(|last| if self.goal.is_scan() { last * piece } else { 0 });
            if len > 0 {
                let results =
                    reserve(&mut self.results, self.lag * results_len).add(index % self.lag * results_len);
                if self.goal.is_scan() {
                    copier.copy(results, operand(0), len);
                    for rank in 1..size {
                        self.op.combine(
                            results.add(rank * piece),
                            results.add((rank - 1) * piece),
                            operand(rank),
                            len,
                        );
                    }
                } else {
                    fold(&self.op, tools, results, len, size, operand);
                }
                if let Some(wanted) = wanted {
                    copier.copy(self.output.add(start), results.add(wanted), len);
                }
            }
            if let (Some(wanted), Some(earlier)) = (wanted, index.checked_sub(self.lag)) {
                for owner in (0..self.owners()).filter(|&owner| owner != me) {
                    let (start, len) = self.slice(owner, earlier);
                    let results = round.data(owner).wrapping_add(self.results_offset(index) + wanted);
                    copier.copy(self.output.add(start), results, len);
                }
            }
        }
    }
}

impl<C: Combine> Collective for Fold<C> {
    fn task(&self) -> Task<'_> {
        Task::Fold(Folding {
            op: &self.op,
            goal: self.goal,
            input: self.input,
            output: self.output,
            len: self.len,
        })
    }
}

impl<C: Combine> Machine for Fold<C> {
    #[inline]
    fn rounds(&self) -> usize {
        self.pieces + self.lag
    }

    #[inline]
    fn lead(&self) -> usize {
        if self.lag == 0 { DEPTH } else { self.lag }
    }

    #[inline(always)]
    fn write(&mut self, index: usize, group: &Group, workspace: &mut Workspace, draft: &mut Draft) {
        if let (0, Some(trial)) = (index, &mut self.trial)
            && !workspace.crossovers.start(trial, group, draft)
        {
            self.lay_out(group, false);
        }
        if self.block != 0 {
            return self.write_sliced(index, group, workspace, draft);
        }
        let (start, len) = self.slice(0, index);
        let is_read_by_others = match self.goal {
            Goal::Root(root) => root != group.rank,
            Goal::Scan | Goal::ExclusiveScan => group.rank + 1 < group.size(),
            _ => group.size() > 1,
        };
        if is_read_by_others {
            let room = workspace.rounds.room(group, draft, len);
            // SAFETY: the promise of `new`, and the room is for `len` bytes.
            unsafe { workspace.rounds.writer.write(room, self.input.add(start), len) };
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
        let ranks = self.goal.ranks_for(group.rank, group.size());
        if self.block != 0 {
            self.read_sliced(index, group, workspace, round);
        } else if ranks > 0 {
            let (start, len) = self.slice(0, index);
            // SAFETY: the promise of `new`; all ranks whose operand is needed posted this piece.
            unsafe {
                let operand =
                    |rank| if rank == group.rank { self.input.add(start) } else { round.data(rank) };
                fold(
                    &self.op,
                    (&workspace.rounds.copier, &mut workspace.scratch),
                    self.output.add(start),
                    len,
                    ranks,
                    operand,
                );
            }
        }
        if let Some(trial) = &self.trial {
            if index == 0 {
                workspace.crossovers.hear(trial, group, round);
            }
            if index + 1 == self.rounds() {
                workspace.crossovers.finish(trial, self.len);
            }
        }
        Ok(())
    }
}
