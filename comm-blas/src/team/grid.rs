//! A team laid out in rows and columns.

use std::cell::RefCell;
use std::ops::Range;

use comm_core::internal::OuterCall;
use comm_core::{Error, Result, Team};
use comm_gpu::Gpu;

/// The ranks of a team in rows and columns, over which matrices are cut into blocks. Rank `r` is in row
/// `r / columns` and column `r % columns`.
///
/// End it with [`finalize`](Self::finalize). Dropping it instead is like dropping a [`Team`].
#[derive(Debug)]
pub struct Grid {
    /// `None` once a broadcast has failed.
    pub(super) axes: RefCell<Option<Axes>>,
    pub(super) team: Team,
    columns: usize,
}

/// This rank's row and column.
#[derive(Debug)]
pub(super) struct Axes {
    /// Made by the first product on GPUs, for each of the teams that has more than one rank.
    pub(super) gpus: [Option<Gpu>; 2],
    pub(super) teams: [Team; 2],
}

impl Grid {
    /// The squarest grid of all ranks, with no more rows than columns. Collective.
    #[track_caller]
    pub fn new(team: &Team) -> Result<Self> {
        let _call = OuterCall::here();
        let size = team.size();
        let rows = (1..=size.isqrt()).rev().find(|&rows| size.is_multiple_of(rows)).unwrap_or(1);
        Self::with_columns(team, size / rows)
    }

    /// A grid whose number of columns divides the number of ranks. Collective.
    #[track_caller]
    pub fn with_columns(team: &Team, columns: usize) -> Result<Self> {
        let _call = OuterCall::here();
        // This comes first, so that ranks that disagree learn of it.
        let teams = team.split_2d(columns)?.into();
        if !team.size().is_multiple_of(columns) {
            let detail = format!("{} ranks do not fill rows of {columns} columns", team.size());
            return Err(Error::invalid("making a grid", detail));
        }
        let axes = RefCell::new(Some(Axes { gpus: [None, None], teams }));
        Ok(Self { axes, team: team.duplicate()?, columns })
    }

    /// The number of its rows and of its columns.
    pub fn shape(&self) -> (usize, usize) {
        (self.team.size() / self.columns, self.columns)
    }

    /// This rank's row and column.
    pub fn position(&self) -> (usize, usize) {
        (self.team.rank() / self.columns, self.team.rank() % self.columns)
    }

    /// This rank's rows and columns of a matrix of that size, when it is cut evenly. Either may be empty.
    pub fn block_of(&self, rows: usize, columns: usize) -> (Range<usize>, Range<usize>) {
        let part = |len: usize, parts: usize, at: usize| {
            let start = |at: usize| at * (len / parts) + at.min(len % parts);
            start(at)..start(at + 1)
        };
        (part(rows, self.shape().0, self.position().0), part(columns, self.columns, self.position().1))
    }

    /// Ends it once all its ranks have called this.
    #[track_caller]
    pub fn finalize(self) -> Result<()> {
        let _call = OuterCall::here();
        let Axes { gpus, teams } = self.axes.into_inner().ok_or_else(broken)?;
        gpus.into_iter().flatten().try_for_each(Gpu::finalize)?;
        teams.into_iter().chain([self.team]).try_for_each(Team::finalize)
    }
}

pub(super) fn broken() -> Error {
    Error::unusable(
        "an earlier product on this grid failed while ranks were waiting for it; make another grid",
    )
}
