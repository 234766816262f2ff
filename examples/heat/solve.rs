//! The communication: halos go to the neighbours at each step, and now and then all ranks find the residual.

use unicomm::{Op, Team};

use crate::plate::{Strip, rows_of};

const HALO_TAG: u32 = 0;

/// Advances this rank's strip of the plate, in step with the other ranks.
pub(crate) fn solve(world: &Team, size: usize, steps: usize) -> unicomm::Result<Strip> {
    let me = world.rank();
    let rows = rows_of(me, world.size(), size);
    let up = (rows.start > 0).then(|| me - 1);
    let down = (rows.end < size).then(|| me + 1);
    let mut strip = Strip::new(rows, size);

    for step in 1..=steps {
        advance(world, &mut strip, up, down)?;

        if step.is_multiple_of(steps.div_ceil(10)) || step == steps {
            let mut residual = [strip.largest_change()];
            world.all_reduce(&mut residual, Op::Max)?;
            if me == 0 {
                let bar = "#".repeat(30 * step / steps);
                println!("[{bar:.<30}] step {step:>5} of {steps}, residual {:.3e}", residual[0]);
            }
        }
    }
    Ok(strip)
}

/// One step. Neighbours swap their edge rows while each works on the rows that do not need them.
fn advance(world: &Team, strip: &mut Strip, up: Option<usize>, down: Option<usize>) -> unicomm::Result<()> {
    let Strip { above, rows, below, next } = strip;
    let (Some(top), Some(bottom)) = (rows.first(), rows.last()) else { return Ok(()) };

    // A scope ends when everything begun in it is complete.
    world.scope(|scope| {
        for (neighbour, edge, halo) in [(up, top, above), (down, bottom, below)] {
            if let Some(neighbour) = neighbour {
                scope.recv(halo, neighbour, HALO_TAG)?;
                scope.send(edge, neighbour, HALO_TAG)?;
            }
        }
        next.compute_interior(rows);
        Ok(())
    })?;

    strip.finish_step();
    Ok(())
}
