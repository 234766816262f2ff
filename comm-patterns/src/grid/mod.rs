//! The ranks of a team as a Cartesian grid over a global array.

mod shape;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use comm_core::{Error, Result, Team};

use crate::Block;
use crate::agreement::{agree, compare};

const MAKING: &str = "making a grid";

/// As in numpy.
const MOST_DIMENSIONS: usize = 64;

/// The ranks of a team laid out in any number of dimensions, each with one [`Block`] of a global array.
///
/// Ranks keep their numbers in the team. The grid places them so that each node gets a compact part of the
/// array, so find a rank with [`rank_at`](Self::rank_at) and not by arithmetic. Along each dimension the blocks
/// differ by at most one cell, and the last are empty if there are more ranks than cells.
///
/// ```
/// # use comm_core::internal::facade as unicomm;
/// # use comm_patterns::Grid;
/// unicomm::threads(6, |team| {
///     let grid = Grid::new(&team, &[300, 200], &[false, true])?;
///     assert_eq!(grid.block().shape().iter().product::<usize>(), 10_000);
///     let row = grid.team_along(&team, &[1])?;
///     assert_eq!((row.rank(), row.size()), (grid.coordinates()[1], grid.shape()[1]));
///     row.finalize()?;
///     team.finalize()
/// })?;
/// # Ok::<(), unicomm::Error>(())
/// ```
#[derive(Clone)]
pub struct Grid {
    shape: Vec<usize>,
    periodic: Vec<bool>,
    coordinates: Vec<usize>,
    block: Block,
    /// The rank at each position in row-major order, and the position of each rank.
    ranks: Arc<[usize]>,
    positions: Arc<[usize]>,
}

impl Grid {
    /// Shares an array of `global_shape` out among the team, in blocks with the least surface. Collective.
    ///
    /// A dimension that is `periodic` wraps around. There are 1 to 64 dimensions.
    #[track_caller]
    pub fn new(team: &Team, global_shape: &[usize], periodic: &[bool]) -> Result<Self> {
        Self::with_shape(team, global_shape, periodic, &vec![0; global_shape.len()])
    }

    /// Like [`new`](Self::new), with `shape[d]` ranks along dimension `d`. Where that is 0, the grid chooses.
    #[track_caller]
    pub fn with_shape(
        team: &Team,
        global_shape: &[usize],
        periodic: &[bool],
        shape: &[usize],
    ) -> Result<Self> {
        let grid = agree(team, MAKING, Self::lay_out(team, global_shape, periodic, shape))?;
        compare(team, MAKING, &format!("made {}", grid.describe()), Ok(grid))
    }

    fn lay_out(team: &Team, global_shape: &[usize], periodic: &[bool], wanted: &[usize]) -> Result<Self> {
        let refuse = |detail| Error::invalid(MAKING, detail);
        let (dimensions, size) = (global_shape.len(), team.size());
        if !(1..=MOST_DIMENSIONS).contains(&dimensions) {
            return Err(refuse(format!("a grid has 1 to {MOST_DIMENSIONS} dimensions, not {dimensions}")));
        }
        for (name, len) in [("periodic", periodic.len()), ("shape", wanted.len())] {
            if len != dimensions {
                return Err(refuse(format!("`{name}` has {len} entries for {dimensions} dimensions")));
            }
        }
        let shape = shape::choose(global_shape, periodic, size, |d, count| [0, count].contains(&wanted[d]))
            .ok_or_else(|| {
            refuse(format!("{size} ranks do not fill a grid of {wanted:?}, where 0 is any"))
        })?;
        let ranks = shape::place(team.topology(), global_shape, periodic, &shape);
        let mut positions = vec![0; size];
        ranks.iter().enumerate().for_each(|(position, &rank)| positions[rank] = position);
        let coordinates = coordinates_of(positions[team.rank()], &shape);
        let block = block_at(global_shape, &shape, &coordinates)?;
        let (ranks, positions) = (ranks.into(), positions.into());
        Ok(Self { shape, periodic: periodic.into(), coordinates, block, ranks, positions })
    }

    /// The number of ranks along each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Whether each dimension wraps around.
    pub fn periodic(&self) -> &[bool] {
        &self.periodic
    }

    /// This rank's place along each dimension.
    pub fn coordinates(&self) -> &[usize] {
        &self.coordinates
    }

    /// The rank at `coordinates`, which wrap around in periodic dimensions. `None` if they are outside the grid.
    pub fn rank_at(&self, coordinates: &[isize]) -> Option<usize> {
        let inside = |d: usize| {
            let (at, len) = (coordinates[d], self.shape[d] as isize);
            (self.periodic[d] || (0..len).contains(&at)).then(|| at.rem_euclid(len) as usize)
        };
        let dimensions = (coordinates.len() == self.shape.len()).then_some(0..coordinates.len())?;
        Some(self.rank_within(dimensions.map(inside).collect::<Option<Vec<_>>>()?))
    }

    /// The rank that is `offset` places from this one along `dimension`, if there is one.
    pub fn neighbour(&self, dimension: usize, offset: isize) -> Option<usize> {
        let len = *self.shape.get(dimension)? as isize;
        let offset = if self.periodic[dimension] { offset % len } else { offset };
        let mut coordinates = Vec::from_iter(self.coordinates.iter().map(|&at| at as isize));
        coordinates[dimension] = coordinates[dimension].checked_add(offset)?;
        self.rank_at(&coordinates)
    }

    /// This rank's block, with no ghost cells.
    pub fn block(&self) -> &Block {
        &self.block
    }

    /// The block of `rank`, if there is such a rank.
    pub fn block_of(&self, rank: usize) -> Option<Block> {
        let coordinates = coordinates_of(*self.positions.get(rank)?, &self.shape);
        block_at(self.block.global_shape(), &self.shape, &coordinates).ok()
    }

    /// Makes the team of the ranks whose coordinates differ from this rank's only in `dimensions`, in the
    /// row-major order of those. In two dimensions `&[1]` is this rank's row, and `&[0]` its column.
    /// Collective over the grid's team.
    #[track_caller]
    pub fn team_along(&self, team: &Team, dimensions: &[usize]) -> Result<Team> {
        const CALL: &str = "team_along";
        let count = self.shape.len();
        let checked = match dimensions.iter().find(|&&d| d >= count) {
            Some(d) => {
                Err(Error::invalid(CALL, format!("a grid of {count} dimensions has no dimension {d}")))
            }
            None => self.require_team(CALL, team),
        };
        agree(team, CALL, checked)?;
        let along = Vec::from_iter((0..count).filter(|d| dimensions.contains(d)));
        compare(team, CALL, &format!("made teams along {along:?} of {}", self.describe()), Ok(()))?;
        let first = (0..count).map(|d| if along.contains(&d) { 0 } else { self.coordinates[d] });
        team.split(position_of(first, &self.shape), self.positions[team.rank()])
    }

    /// The rank at coordinates that are all in the grid.
    pub(crate) fn rank_within(&self, coordinates: impl IntoIterator<Item = usize>) -> usize {
        self.ranks[position_of(coordinates, &self.shape)]
    }

    pub(crate) fn require_team(&self, operation: &'static str, team: &Team) -> Result<()> {
        let (rank, size) = (self.rank_within(self.coordinates.iter().copied()), self.ranks.len());
        if (rank, size) == (team.rank(), team.size()) {
            return Ok(());
        }
        let given = format!("rank {} of {}", team.rank(), team.size());
        let detail = format!("the grid was made by rank {rank} of {size}, not {given}; pass the grid's team");
        Err(Error::invalid(operation, detail))
    }

    /// All that the ranks of one grid have in common.
    pub(crate) fn describe(&self) -> String {
        let (shape, cells, periodic) = (&self.shape, self.block.global_shape(), &self.periodic);
        format!("a grid of {shape:?} ranks over {cells:?} cells, periodic {periodic:?}")
    }
}

impl fmt::Debug for Grid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Grid");
        fields.field("shape", &self.shape).field("coordinates", &self.coordinates);
        fields.field("periodic", &self.periodic).field("block", &self.block).finish_non_exhaustive()
    }
}

/// A dimension of `len` cells, cut evenly into `parts`. The first parts have the cells that are left over.
#[derive(Clone, Copy)]
pub(crate) struct Cut {
    pub(crate) len: usize,
    pub(crate) parts: usize,
}

impl Cut {
    pub(crate) fn cells_of(self, part: usize) -> Range<usize> {
        let start = |part: usize| part * (self.len / self.parts) + part.min(self.len % self.parts);
        start(part)..start(part + 1)
    }

    pub(crate) fn owner_of(self, cell: usize) -> usize {
        let (short, longer) = (self.len / self.parts, self.len % self.parts);
        if cell < longer * (short + 1) { cell / (short + 1) } else { (cell - longer) / short }
    }
}

fn block_at(global_shape: &[usize], shape: &[usize], coordinates: &[usize]) -> Result<Block> {
    let cells = |d: usize| Cut { len: global_shape[d], parts: shape[d] }.cells_of(coordinates[d]);
    let (start, lens): (Vec<_>, Vec<_>) = (0..shape.len()).map(|d| (cells(d).start, cells(d).len())).unzip();
    Block::new(global_shape, &start, &lens)
}

/// The place of `coordinates` in the row-major order of `shape`.
pub(crate) fn position_of(coordinates: impl IntoIterator<Item = usize>, shape: &[usize]) -> usize {
    coordinates.into_iter().zip(shape).fold(0, |position, (at, len)| position * len + at)
}

/// The inverse of [`position_of`].
pub(crate) fn coordinates_of(mut position: usize, shape: &[usize]) -> Vec<usize> {
    let mut coordinates = vec![0; shape.len()];
    for (at, len) in coordinates.iter_mut().zip(shape).rev() {
        (*at, position) = (position % len, position / len);
    }
    coordinates
}
