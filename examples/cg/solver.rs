//! The communication: a halo exchange and two sums in each step, and the checkpoint.

use std::path::Path;

use unicomm::patterns::{Block, Grid, Halo, HaloPlan, npy};
use unicomm::{Op, Result, Team};

use crate::poisson;

/// The length of the residual at which the solver stops, and the error that a cell may then have.
const RESIDUAL: f64 = 1e-11;
const ERROR: f64 = 1e-7;

pub(crate) struct Solver<'a> {
    world: &'a Team,
    pub(crate) grid: Grid,
    block: Block,
    halo: Halo<f64>,
    /// The local arrays of the estimate, the residual and the search direction, one after another.
    state: Vec<f64>,
}

impl<'a> Solver<'a> {
    /// A solver whose estimate is zero.
    pub(crate) fn new(world: &'a Team, size: usize) -> Result<Self> {
        let grid = Grid::new(world, &[size; 3], &[false; 3])?;
        let halo = HaloPlan::faces(&grid, &[1; 3]).build(world)?;
        let block = grid.block().with_ghosts(&[1; 3])?;
        let mut residual = vec![0.0; block.local_len()];
        poisson::cells(&block).for_each(|(at, place)| residual[at] = poisson::right_hand_side(place, size));
        let state = [&vec![0.0; block.local_len()][..], &residual, &residual].concat();
        Ok(Self { world, grid, block, halo, state })
    }

    /// Takes up to `most` steps. Returns how many it took, and the length of the residual.
    pub(crate) fn iterate(&mut self, most: usize) -> Result<(usize, f64)> {
        let Self { world, block, halo, state, .. } = self;
        let (estimate, rest) = state.split_at_mut(block.local_len());
        let (residual, direction) = rest.split_at_mut(block.local_len());
        let own = || block.rows().flat_map(|(_, cells)| cells);
        let dot = |a: &[f64], b: &[f64]| {
            let mut sum = [own().map(|at| a[at] * b[at]).sum::<f64>()];
            world.all_reduce(&mut sum, Op::Sum).map(|()| sum[0])
        };

        let (mut product, mut square, mut steps) =
            (vec![0.0; block.local_len()], dot(residual, residual)?, 0);
        while steps < most && square.sqrt() > RESIDUAL {
            halo.exchange(world, &mut [direction])?;
            poisson::multiply(block, direction, &mut product);
            let length = square / dot(direction, &product)?;
            for at in own() {
                estimate[at] += length * direction[at];
                residual[at] -= length * product[at];
            }
            let before = std::mem::replace(&mut square, dot(residual, residual)?);
            own().for_each(|at| direction[at] = residual[at] + square / before * direction[at]);
            steps += 1;
        }
        Ok((steps, square.sqrt()))
    }

    /// The three vectors go into one array of four dimensions, so a kill leaves all of them old or all new.
    fn block_of_state(&self) -> Result<Block> {
        let (block, with) = (&self.block, |first: usize, rest: &[usize]| [&[first], rest].concat());
        Block::new(&with(3, block.global_shape()), &with(0, block.start()), &with(3, block.shape()))?
            .with_ghosts(&with(0, block.ghosts()))
    }

    pub(crate) fn save(&self, path: &Path) -> Result<()> {
        npy::write(self.world, path, &self.block_of_state()?, &self.state)
    }

    pub(crate) fn load(&mut self, path: &Path) -> Result<()> {
        self.state.fill(0.0);
        npy::read(self.world, path, &self.block_of_state()?, &mut self.state)
    }

    /// How many of this rank's cells are not close to the known solution.
    pub(crate) fn wrong_cells(&self) -> usize {
        let size = self.block.global_shape()[0];
        let is_close =
            |(at, place): (usize, _)| (self.state[at] - poisson::solution(place, size)).abs() < ERROR;
        poisson::cells(&self.block).filter(|&cell| !is_close(cell)).count()
    }
}
