//! What a program says about a halo exchange, and the checks on it.

use std::any::type_name;
use std::collections::BTreeMap;

use bytemuck::Pod;
use comm_core::{Error, Result, Team};

use super::cells::Cells;
use super::pass::Pass;
use super::{Halo, Sizes, regions};
use crate::Grid;
use crate::agreement::{agree, compare};

pub(super) const CALL: &str = "building a halo";

/// The cells that go to one rank and come from it.
#[derive(Debug, Default)]
pub(super) struct Route {
    pub(super) sent: Vec<Cells>,
    pub(super) received: Vec<Cells>,
}

pub(super) type Routes = BTreeMap<usize, Route>;

/// Says which cells of a rank's local array are copies of which cells on other ranks.
///
/// [`build`](Self::build) checks it, and makes the [`Halo`] that runs it.
#[derive(Clone, Debug)]
#[must_use = "a plan does nothing until it is built"]
pub struct HaloPlan {
    base: Base,
    /// For each rank, the indices that go to it and those that come from it.
    lists: BTreeMap<usize, [Vec<usize>; 2]>,
    fields: usize,
    components: usize,
}

#[derive(Clone, Debug)]
enum Base {
    Grid { grid: Box<Grid>, widths: Vec<usize>, has_corners: bool },
    Lists { cells: usize },
}

impl HaloPlan {
    /// Fills the ghost cells beside each face of the rank's block, `widths[d]` deep along dimension `d`.
    ///
    /// The local array is that of `grid.block().with_ghosts(widths)`. A width may be 0, or reach past any number
    /// of blocks. Ghost cells beyond an end that is not periodic are left alone, and so are those of an empty block.
    pub fn faces(grid: &Grid, widths: &[usize]) -> Self {
        Self::on(Base::Grid { grid: grid.clone().into(), widths: widths.into(), has_corners: false })
    }

    /// Like [`faces`](Self::faces), with the ghost cells at the edges and corners too.
    pub fn with_corners(grid: &Grid, widths: &[usize]) -> Self {
        Self::on(Base::Grid { grid: grid.clone().into(), widths: widths.into(), has_corners: true })
    }

    /// A plan for a local array of `cells` cells, ghost cells included, to which [`send`](Self::send) and
    /// [`receive`](Self::receive) add the lists of an unstructured mesh.
    ///
    /// ```
    /// # use comm_core::internal::facade as unicomm;
    /// # use comm_patterns::HaloPlan;
    /// unicomm::threads(2, |team| {
    ///     let (me, other) = (team.rank(), 1 - team.rank());
    ///     let plan = HaloPlan::from_lists(5).send(other, &[2, 0]).receive(other, &[3, 4]);
    ///     let mut values = [10 * me, 10 * me + 1, 10 * me + 2, 0, 0];
    ///     plan.build(&team)?.exchange(&team, &mut [&mut values])?;
    ///     assert_eq!(values[3..], [10 * other + 2, 10 * other]);
    ///     team.finalize()
    /// })?;
    /// # Ok::<(), unicomm::Error>(())
    /// ```
    pub fn from_lists(cells: usize) -> Self {
        Self::on(Base::Lists { cells })
    }

    fn on(base: Base) -> Self {
        Self { base, lists: BTreeMap::new(), fields: 1, components: 1 }
    }

    /// Sends these cells to `rank`, which may be this one, after those that were listed for it before.
    pub fn send(mut self, rank: usize, cells: &[usize]) -> Self {
        self.lists.entry(rank).or_default()[0].extend(cells);
        self
    }

    /// Fills these cells with those that `rank` sends, in the same order. No cell may be filled twice.
    pub fn receive(mut self, rank: usize, cells: &[usize]) -> Self {
        self.lists.entry(rank).or_default()[1].extend(cells);
        self
    }

    /// Exchanges `count` arrays at once, in one message to each neighbour. The default is 1.
    pub fn fields(self, count: usize) -> Self {
        Self { fields: count, ..self }
    }

    /// Makes each cell `count` consecutive elements. The default is 1.
    pub fn components(self, count: usize) -> Self {
        Self { components: count, ..self }
    }

    /// Makes the exchange, for arrays of `T`. Collective; a grid must have been made on this team.
    ///
    /// # Errors
    ///
    /// If the ranks' plans disagree, all get [`Error::Mismatch`]. If one rank's plan is invalid, all get
    /// [`Error::InvalidArgument`]. The team stays usable.
    #[track_caller]
    pub fn build<T: Pod>(&self, team: &Team) -> Result<Halo<T>> {
        let (routes, sizes) = agree(team, CALL, self.routes::<T>(team))?;
        let cells = match &self.base {
            Base::Grid { grid, widths, has_corners } => {
                let kind = if *has_corners { "faces and corners" } else { "faces" };
                format!("{kind} of widths {widths:?} on {}", grid.describe())
            }
            Base::Lists { .. } => "lists".into(),
        };
        let element = format!("{} x {} ({} bytes)", self.components, type_name::<T>(), sizes.cell);
        let claim = format!("built a halo for {} fields of {element} from {cells}", self.fields);
        compare(team, CALL, &claim, Ok(()))?;
        // On a grid no cell is both read and written, and a rank's own cells have the same shape at both ends.
        let own = routes.get(&team.rank()).filter(|_| matches!(self.base, Base::Grid { .. }));
        let pairs = own.iter().flat_map(|own| own.sent.iter().zip(&own.received));
        let shortcut =
            Pass::new(pairs.map(|(from, to)| (from.clone(), to.first() * sizes.cell)).collect(), sizes.cell);
        Halo::connect(team, routes, shortcut, sizes)
    }

    fn routes<T>(&self, team: &Team) -> Result<(Routes, Sizes)> {
        match &self.base {
            Base::Grid { .. } if !self.lists.is_empty() => Err(Error::invalid(
                CALL,
                "`send` and `receive` are for a plan from `from_lists`, not on a grid",
            )),
            Base::Grid { grid, widths, has_corners } => {
                grid.require_team(CALL, team)?;
                let block = grid.block().with_ghosts(widths)?;
                let sizes = self.sizes::<T>(block.local_len())?;
                // Planning takes time and memory in proportion to the ghost cells, so absurd ones must stop here.
                let bytes = block.local_len() * sizes.cell.max(1);
                Vec::<u8>::new().try_reserve_exact(bytes).map_err(|_| {
                    let shape = block.local_shape();
                    Error::out_of_memory(format!(
                        "a halo's local array of {shape:?} cells cannot fit in memory"
                    ))
                })?;
                Ok((regions::routes(grid, &block, *has_corners), sizes))
            }
            &Base::Lists { cells } => {
                self.check_lists(cells, team.size())?;
                let sizes = self.sizes::<T>(cells)?;
                let route = |(&rank, lists): (&usize, &[Vec<usize>; 2])| {
                    let [sent, received] = lists.each_ref().map(|list| Cells::from_indices(list, sizes.cell));
                    (rank, Route { sent, received })
                };
                let used = self.lists.iter().filter(|(_, lists)| lists.iter().any(|list| !list.is_empty()));
                Ok((used.map(route).collect(), sizes))
            }
        }
    }

    fn sizes<T>(&self, cells: usize) -> Result<Sizes> {
        let Self { fields, components, .. } = *self;
        let factors = [cells, components, size_of::<T>(), fields].map(|factor| factor.max(1));
        if factors.into_iter().try_fold(1, usize::checked_mul).is_none() {
            let detail = format!("{fields} fields of {cells} cells of {components} components are too many");
            return Err(Error::invalid(CALL, detail));
        }
        Ok(Sizes { fields, local_len: cells * components, cell: components * size_of::<T>() })
    }

    fn check_lists(&self, cells: usize, size: usize) -> Result<()> {
        let refuse = |detail: String| Err(Error::invalid(CALL, detail));
        for (&rank, lists) in &self.lists {
            if rank >= size {
                return refuse(format!("there is no rank {rank} in a team of {size}"));
            } else if let Some(index) = lists.iter().flatten().find(|&&index| index >= cells) {
                return refuse(format!(
                    "a list for rank {rank} has cell {index}, in an array of {cells} cells"
                ));
            }
        }
        let mut filled = Vec::from_iter(self.lists.values().flat_map(|[_, received]| received));
        filled.sort_unstable();
        match filled.windows(2).find(|pair| pair[0] == pair[1]) {
            Some(pair) => refuse(format!("cell {} is received twice", pair[0])),
            None => Ok(()),
        }
    }
}
