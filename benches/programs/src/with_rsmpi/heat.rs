//! `examples/heat/solve.rs`, with the `mpi` crate.

use mpi::Rank;
use mpi::collective::SystemOperation;
use mpi::request::{self, WaitGuard};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Source};

use crate::plate::Strip;

const HALO_TAG: mpi::Tag = 0;

pub(crate) fn solve(world: &SimpleCommunicator, size: usize, steps: usize) -> Strip {
    let me = world.rank();
    let ranks = world.size() as usize;
    let first_row = |rank: usize| rank * (size / ranks) + rank.min(size % ranks);
    let rows = first_row(me as usize)..first_row(me as usize + 1);
    let up = (rows.start > 0).then(|| me - 1);
    let down = (rows.end < size).then(|| me + 1);
    let mut strip = Strip::new(rows.start, rows.len(), size);
    // The requests would borrow the strip while it computes, so they get rows of their own.
    let mut rows = [(); 2].map(|()| [vec![0.0; size], vec![0.0; size]]);

    for step in 1..=steps {
        advance(world, &mut strip, [up, down], &mut rows);

        if step.is_multiple_of(steps.div_ceil(10)) || step == steps {
            let mut residual = 0.0;
            world.all_reduce_into(&strip.largest_change(), &mut residual, SystemOperation::max());
            if me == 0 {
                let bar = "#".repeat(30 * step / steps);
                println!("[{bar:.<30}] step {step:>5} of {steps}, residual {residual:.3e}");
            }
        }
    }
    strip
}

fn advance(
    world: &SimpleCommunicator,
    strip: &mut Strip,
    neighbours: [Option<Rank>; 2],
    rows: &mut [[Vec<f64>; 2]; 2],
) {
    let (count, size) = (strip.rows.len(), rows[0][0].len());
    if count == 0 {
        return;
    }
    request::scope(|scope| {
        let [upper, lower] = &mut *rows;
        // The guards wait as they are dropped.
        let _guards =
            [(neighbours[0], 1, upper), (neighbours[1], count, lower)].map(|(neighbour, y, [edge, halo])| {
                let neighbour = world.process_at_rank(neighbour?);
                edge.copy_from_slice(&strip.cells[y * size..][..size]);
                let receive = neighbour.immediate_receive_into_with_tag(scope, &mut halo[..], HALO_TAG);
                let send = neighbour.immediate_send_with_tag(scope, &edge[..], HALO_TAG);
                Some((WaitGuard::from(receive), WaitGuard::from(send)))
            });
        strip.compute_interior();
    });
    for (side, y) in [0, count + 1].into_iter().enumerate().filter(|(side, _)| neighbours[*side].is_some()) {
        strip.cells[y * size..][..size].copy_from_slice(&rows[side][1]);
    }
    strip.finish_step();
}
