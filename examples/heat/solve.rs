//! The communication: halos go to the neighbours at each step, and now and then all ranks find the residual.

use unicomm::patterns::{Grid, HaloPlan};
use unicomm::{Op, Team};

use crate::plate::Strip;

/// Advances this rank's strip of the plate, in step with the other ranks.
pub(crate) fn solve(world: &Team, size: usize, steps: usize) -> unicomm::Result<Strip> {
    // The grid has one dimension, and each of its cells is a whole row of the plate.
    let grid = Grid::new(world, &[size], &[false])?;
    let mut halo = HaloPlan::faces(&grid, &[1]).components(size).build(world)?;
    let mut strip = Strip::new(grid.block().start()[0], grid.block().shape()[0], size);

    for step in 1..=steps {
        halo.start(world, &[&strip.cells])?;
        strip.compute_interior();
        halo.finish(world, &mut [&mut strip.cells])?;
        strip.finish_step();

        if step.is_multiple_of(steps.div_ceil(10)) || step == steps {
            let mut residual = [strip.largest_change()];
            world.all_reduce(&mut residual, Op::Max)?;
            if world.rank() == 0 {
                let bar = "#".repeat(30 * step / steps);
                println!("[{bar:.<30}] step {step:>5} of {steps}, residual {:.3e}", residual[0]);
            }
        }
    }
    Ok(strip)
}
