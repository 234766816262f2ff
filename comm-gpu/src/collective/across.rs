//! Reductions, broadcasts and all-gathers in a team of several cliques.
//!
//! They go a piece at a time. The members of a clique fold the piece, each its own lanes. It goes up the
//! [tree](super::tree) and down again, and then each member collects the lanes of the others.

use std::ops::Range;

use comm_core::internal::agreement::{Call, Signature};
use comm_core::{Op, Result};

use super::order::Turn;
use super::task::Task;
use super::tree::{Cell, Level};
use super::{Clique, Tree, number};
use crate::driver::Address;
use crate::kernels::{Arithmetic, Fold, Kernel, Pack, Place, VECTOR};
use crate::local::{Allocation, Span};
use crate::team::agreement::agree;
use crate::{Gpu, Stream};

/// A region holds this much for each lane, up to a limit.
const BYTES_PER_LANE: usize = 4 << 20;
const LONGEST_REGION: usize = 32 << 20;

/// The parts of the bounce space. Each has the cells of a piece, in their order.
#[derive(Clone, Copy)]
enum Region {
    /// This rank's input.
    Packed,
    /// What this rank has folded so far, and what it has received to fold with that.
    Partials,
    Incoming,
    Results,
}

const REGIONS: usize = Region::Results as usize + 1;

#[derive(Debug)]
pub(crate) struct Across {
    /// For calls with one block, and for those with one for each rank.
    even: Layout,
    by_rank: Layout,
    clique_numbers: Vec<usize>,
    lanes: usize,
    region_bytes: usize,
    /// The addresses of the partials, the incoming and the partials again, and then each member's input.
    operands: Allocation,
}

#[derive(Debug)]
struct Layout {
    cells: usize,
    /// The cells of this rank's lanes.
    own: Range<usize>,
    levels: Vec<Level>,
    /// For each lane or rank, its position and the member that has it.
    places: Vec<Place>,
    table: Allocation,
}

/// A part of every block of a call.
struct Piece<'a> {
    across: &'a Across,
    turn: &'a Turn<'a>,
    task: &'a Task,
    layout: &'a Layout,
    is_by_rank: bool,
    /// Where it begins in a block, and its length there.
    at: usize,
    bytes: usize,
    /// The bytes from one cell to the next, and by how much partial results are longer.
    stride: usize,
    widening: usize,
}

impl Across {
    /// The bytes of bounce space that it needs.
    pub(crate) fn bytes(tree: &Tree) -> usize {
        let cells = tree.even_cells().len().max(tree.clique_numbers().len());
        REGIONS
            * (tree.lanes * BYTES_PER_LANE)
                .min(LONGEST_REGION)
                .max((cells * 2 * VECTOR).next_multiple_of(256))
    }

    pub(crate) fn new(tree: &Tree, rank: usize, clique: &Clique, control: &Stream) -> Result<Self> {
        let place = |position: usize, lane| Place {
            position: position as u32,
            member: tree.carrier(lane, clique.ranks.len()) as u32,
        };
        let layout = |cells: &[Cell], places: Vec<Place>| {
            let (own, levels) = tree.levels(rank, cells);
            control.table(&places).map(|table| Layout { cells: cells.len(), own, levels, places, table })
        };
        let by_rank = tree.cells_by_rank();
        let mut sorted = by_rank.clone();
        sorted.sort_unstable();
        let places =
            by_rank.iter().map(|cell| place(sorted.partition_point(|other| other < cell), cell.lane));

        let region_bytes = Self::bytes(tree) / REGIONS;
        let start = |rank, region: Region| clique.bounce(rank) + (region as usize * region_bytes) as u64;
        let own = [Region::Partials, Region::Incoming, Region::Partials].map(|region| start(rank, region));
        let inputs = clique.ranks.iter().map(|&member| start(member, Region::Packed));
        Ok(Self {
            even: layout(&tree.even_cells(), (0..tree.lanes).map(|lane| place(lane, lane)).collect())?,
            by_rank: layout(&sorted, places.collect())?,
            clique_numbers: tree.clique_numbers(),
            lanes: tree.lanes,
            region_bytes,
            operands: control.table(&Vec::from_iter(own.into_iter().chain(inputs)))?,
        })
    }

    /// It is a reduction of bytes that nobody gives or gets.
    pub(super) fn barrier(&self, turn: &Turn<'_>) -> Result<()> {
        let fold = Some(number::arithmetic::<u8>("barrier", Op::Or, 1)?);
        self.run(turn, &Task { block: VECTOR, fold, ..Task::default() })
    }

    /// The ranks have agreed on the task.
    pub(super) fn run<'a>(&'a self, turn: &'a Turn<'a>, task: &'a Task) -> Result<()> {
        let is_by_rank = task.shape.splits || task.shape.joins;
        let layout = if is_by_rank { &self.by_rank } else { &self.even };
        let widening = if task.fold.is_some_and(|how| number::partial(how) != how.operand) { 2 } else { 1 };
        let cells_per_block = if is_by_rank { 1 } else { layout.cells };
        let longest = self.region_bytes / widening / layout.cells / VECTOR * VECTOR * cells_per_block;
        (0..task.block).step_by(longest).try_for_each(|at| {
            let bytes = longest.min(task.block - at);
            let stride = bytes.div_ceil(cells_per_block).next_multiple_of(VECTOR);
            Piece { across: self, turn, task, layout, is_by_rank, at, bytes, stride, widening }.run()
        })
    }
}

impl Gpu {
    /// Has NCCL connect each rank to its peers in the tree, which would otherwise block a first call. Collective.
    pub(crate) fn connect_tree(&self) -> Result<()> {
        let (Some(across), Some(_)) = (&self.across, &self.nccl) else { return Ok(()) };
        let levels = across.even.levels.iter().chain(&across.by_rank.levels);
        let peers =
            std::collections::BTreeSet::from_iter(levels.flat_map(|level| &level.runs).map(|run| run.peer));
        self.collective(Signature::new(Call::NewGpu), Ok(()), &self.agreements, |turn, ()| {
            let sides = peers.iter().flat_map(|&peer| [(peer, true), (peer, false)]).zip(0..);
            let transfer = |((peer, is_send), index): (_, u64)| {
                let start = self.clique.bounce(self.rank()) + index * VECTOR as u64;
                turn.transfer(peer, Span { start, bytes: VECTOR }, is_send)
            };
            turn.exchange(sides.map(transfer).collect(), true, || Ok(()))
        })?;
        agree(&self.team, Call::NewGpu, self.agreements.synchronize())
    }
}

impl Piece<'_> {
    /// The two barriers also keep a member from changing a region that others still read for the last piece.
    fn run(&self) -> Result<()> {
        let (turn, Task { shape, fold, .. }, me) = (self.turn, *self.task, self.turn.gpu.rank());
        let has = |cliques: &Range<usize>, rank: usize| cliques.contains(&self.across.clique_numbers[rank]);
        let own_block =
            || self.layout.places[me].position as usize..self.layout.places[me].position as usize + 1;

        match self.task.input {
            Some(input) if shape.splits => self.pack(input, false)?,
            Some(input) if !shape.joins => self.copy(self.start(me, Region::Packed), self.of(input))?,
            _ => {}
        }
        turn.among_members(&Task::default(), false)?;
        match (fold, shape.source, self.task.input) {
            (Some(how), ..) => self.fold_up(how)?,
            (None, Some(root), _) => {
                if turn.gpu.clique.member(root).is_some() {
                    let [to, from] = [(me, Region::Results), (root, Region::Packed)]
                        .map(|(rank, region)| self.span(rank, region, &self.layout.own));
                    self.copy(to.start, from)?;
                }
                for level in &self.layout.levels {
                    let [sends, receives] =
                        [&level.own, &level.other].map(|side| has(side, root).then_some(Region::Results));
                    self.exchange(level, [sends, receives], false)?;
                }
            }
            (None, None, input) => {
                let to = self.span(me, Region::Results, &own_block());
                input.map_or(Ok(()), |input| self.copy(to.start, self.of(input)))?;
            }
        }
        for level in self.layout.levels.iter().rev().filter(|_| !shape.splits) {
            let needs = |side| {
                let is_wanted = shape.target.is_none_or(|root| has(side, root));
                (is_wanted && !shape.source.is_some_and(|root| has(side, root))).then_some(Region::Results)
            };
            self.exchange(level, [needs(&level.own), needs(&level.other)], true)?;
        }
        turn.among_members(&Task::default(), false)?;
        match self.task.output {
            Some(output) if shape.splits => self.copy(
                self.of(output).start,
                self.span(me, Region::Results, &own_block()).part(0, self.bytes),
            ),
            Some(output) if shape.source != Some(me) => self.pack(output, true),
            _ => Ok(()),
        }
    }

    fn fold_up(&self, whole: Arithmetic) -> Result<()> {
        let (partial, levels) = (number::partial(whole), &self.layout.levels);
        let first = Arithmetic { result: partial, divisor: 1, ..whole };
        self.fold(
            first,
            (3, self.turn.gpu.clique.ranks.len()),
            Region::Packed,
            &self.layout.own,
            Region::Partials,
        )?;
        for (index, level) in levels.iter().enumerate() {
            self.exchange(level, [Some(Region::Partials), Some(Region::Incoming)], false)?;
            let (how, to) = match index + 1 == levels.len() {
                true => (Arithmetic { operand: partial, ..whole }, Region::Results),
                false => (Arithmetic { operand: partial, ..first }, Region::Partials),
            };
            for run in level.runs.iter().filter(|run| run.keeps) {
                self.fold(how, (level.is_right.into(), 2), Region::Partials, &run.cells, to)?;
            }
        }
        Ok(())
    }

    /// Folds some cells of `count` operands from the `first` on, which are laid out like the region `from`.
    fn fold(
        &self,
        how: Arithmetic,
        (first, count): (usize, usize),
        from: Region,
        cells: &Range<usize>,
        to: Region,
    ) -> Result<()> {
        let (gpu, me) = (self.turn.gpu, self.turn.gpu.rank());
        let Span { start, bytes } = self.span(me, from, cells);
        let fold = Fold {
            sources: self.across.operands.start() + (first * size_of::<Address>()) as u64,
            offset: start - self.start(me, from),
            count: count as u64,
            output: self.span(me, to, cells).start,
            bytes: bytes as u64,
            how,
        };
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the cells lie in the regions of this rank and of its clique, and begin at whole vectors.
        unsafe { gpu.kernels.run(Kernel::Fold, bytes, &fold, self.turn.stream) }
    }

    /// Moves the runs that this rank gives and those that it keeps, from and to these regions. On the way up the
    /// former are sent, and on the way down the latter.
    fn exchange(&self, level: &Level, [given, kept]: [Option<Region>; 2], is_down: bool) -> Result<()> {
        let transfers = level.runs.iter().filter_map(|run| {
            let span = self.span(self.turn.gpu.rank(), if run.keeps { kept } else { given }?, &run.cells);
            (span.bytes > 0).then(|| self.turn.transfer(run.peer, span, run.keeps == is_down))
        });
        self.turn.exchange(transfers.collect(), true, || Ok(()))
    }

    /// Copies the blocks of a buffer to their cells, or the members' results to a buffer.
    fn pack(&self, buffer: Span, unpacks: bool) -> Result<()> {
        let (gpu, lane) = (self.turn.gpu, self.stride * self.layout.cells / self.across.lanes);
        let [total, pitch, width, stride] = match self.is_by_rank {
            true => [buffer.bytes - self.at, self.task.block, self.bytes, self.stride],
            false => [self.bytes, lane, lane, lane],
        };
        let region = if unpacks { Region::Results } else { Region::Packed };
        let pack = Pack {
            vector: buffer.start + self.at as u64,
            total: total as u64,
            pitch: pitch as u64,
            width: width as u64,
            places: self.layout.table.start(),
            count: self.layout.places.len() as u64,
            members: gpu.clique.arguments.members,
            offset: (region as usize * self.across.region_bytes) as u64,
            stride: stride as u64,
            member: gpu.clique.arguments.index,
            unpacks: unpacks.into(),
        };
        // SAFETY: the buffer has been checked, and the places are cells of the piece.
        unsafe { gpu.kernels.run(Kernel::Pack, self.packed_bytes(), &pack, self.turn.stream) }
    }

    fn copy(&self, to: Address, from: Span) -> Result<()> {
        // SAFETY: one side is in this rank's bounce space, and the other in a checked buffer or another region.
        unsafe { self.turn.stream.copy_raw(to, from.start, from.bytes) }
    }

    /// The piece's part of a buffer of one block.
    fn of(&self, buffer: Span) -> Span {
        buffer.part(self.at, self.bytes)
    }

    fn packed_bytes(&self) -> usize {
        if self.is_by_rank { self.layout.cells * self.stride } else { self.bytes }
    }

    fn start(&self, rank: usize, region: Region) -> Address {
        self.turn.gpu.clique.bounce(rank) + (region as usize * self.across.region_bytes) as u64
    }

    /// What some cells hold in a member's region.
    fn span(&self, rank: usize, region: Region, cells: &Range<usize>) -> Span {
        let widening = if matches!(region, Region::Partials | Region::Incoming) { self.widening } else { 1 };
        let [from, to] =
            [cells.start, cells.end].map(|cell| (cell * self.stride).min(self.packed_bytes()) * widening);
        Span { start: self.start(rank, region) + from as u64, bytes: to - from }
    }
}
