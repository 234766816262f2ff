//! The 3-D halo: a cube of f64 on each of two ranks, with one layer of ghost cells at its faces.

use std::path::Path;

use anyhow::{Result, ensure};
use comm_cli::timing::{Batch, Harness, Rounds};
use unicomm::Team;
use unicomm::patterns::{Grid, HaloPlan};

/// The cells along a side of each cube.
pub(super) const SIDES: &[usize] = &[10, 40, 100, 220];

/// All six faces of a periodic grid. The two that go to the other rank are made of whole rows.
pub(super) fn planes(world: &Team, harness: &mut Harness, side: usize, _: &Path) -> Result<Vec<Batch>> {
    time(world, harness, side, 0, true)
}

/// The same, where the two that go to the other rank have one cell of each row.
pub(super) fn strided(world: &Team, harness: &mut Harness, side: usize, _: &Path) -> Result<Vec<Batch>> {
    time(world, harness, side, 2, true)
}

/// A grid that is not periodic, so that only the face between the ranks moves.
pub(super) fn one_face(world: &Team, harness: &mut Harness, side: usize, _: &Path) -> Result<Vec<Batch>> {
    time(world, harness, side, 0, false)
}

fn time(world: &Team, harness: &mut Harness, side: usize, cut: usize, wraps: bool) -> Result<Vec<Batch>> {
    let (me, shape) = (world.rank(), [0, 1, 2].map(|d| if d == cut { 2 } else { 1 }));
    let grid = Grid::with_shape(world, &shape.map(|ranks| ranks * side), &[wraps; 3], &shape)?;
    let mut halo = HaloPlan::faces(&grid, &[1; 3]).build(world)?;
    let mut cells = Vec::from_iter((0..halo.local_len()).map(|at| (2 * at + me) as f64));
    let batches = harness.measure(&mut Rounds::new(|| halo.exchange(world, &mut [&mut cells])))?;

    let strides = [(side + 2).pow(2), side + 2, 1];
    let first: usize = strides.iter().sum();
    let last = first + (side - 1) * strides[cut];
    let (ghost, source) = if me == 0 { (last + strides[cut], first) } else { (first - strides[cut], last) };
    ensure!(cells[ghost] == (2 * source + 1 - me) as f64, "the halo gave a wrong result");
    Ok(batches)
}
