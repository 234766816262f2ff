//! A checkpoint: a cube of f64 on each of two ranks, written to one file and synced.

use std::path::Path;

use anyhow::{Result, ensure};
use comm_cli::timing::{Batch, Harness, Rounds};
use unicomm::Team;
use unicomm::patterns::{Block, npy};

/// The cells along a side of each cube.
pub(super) const SIDES: &[usize] = &[14, 56, 140];

/// Each rank has one half of the file.
pub(super) fn planes(
    world: &Team,
    harness: &mut Harness,
    side: usize,
    directory: &Path,
) -> Result<Vec<Batch>> {
    time(world, harness, side, 0, &directory.join("checkpoint.npy"))
}

/// Each rank has one half of each row.
pub(super) fn strided(
    world: &Team,
    harness: &mut Harness,
    side: usize,
    directory: &Path,
) -> Result<Vec<Batch>> {
    time(world, harness, side, 2, &directory.join("checkpoint.npy"))
}

fn time(world: &Team, harness: &mut Harness, side: usize, cut: usize, path: &Path) -> Result<Vec<Batch>> {
    let along_cut = |len: usize, other: usize| [0, 1, 2].map(|d| if d == cut { len } else { other });
    let block = Block::new(&along_cut(2 * side, side), &along_cut(world.rank() * side, 0), &[side; 3])?;
    let cells = Vec::from_iter((0..block.local_len()).map(|at| (2 * at + world.rank()) as f64));
    let batches = harness.measure(&mut Rounds::new(|| npy::write(world, path, &block, &cells)))?;

    let mut again = vec![0.0; cells.len()];
    npy::read(world, path, &block, &mut again)?;
    ensure!(again == cells, "the checkpoint gave a wrong result");
    Ok(batches)
}
