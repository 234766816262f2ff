//! `examples/heat/solve.rs`, with the `mpi` crate.

use mpi::Rank;
use mpi::collective::SystemOperation;
use mpi::request::{self, WaitGuard};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Source};

use crate::plate::{Strip, rows_of};

const HALO_TAG: mpi::Tag = 0;

pub(crate) fn solve(world: &SimpleCommunicator, size: usize, steps: usize) -> Strip {
    let me = world.rank();
    let rows = rows_of(me as usize, world.size() as usize, size);
    let up = (rows.start > 0).then(|| me - 1);
    let down = (rows.end < size).then(|| me + 1);
    let mut strip = Strip::new(rows, size);

    for step in 1..=steps {
        advance(world, &mut strip, up, down);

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

fn advance(world: &SimpleCommunicator, strip: &mut Strip, up: Option<Rank>, down: Option<Rank>) {
    let Strip { above, rows, below, next } = strip;
    let (Some(top), Some(bottom)) = (rows.first(), rows.last()) else { return };

    request::scope(|scope| {
        // The guards wait as they are dropped.
        let _guards = [(up, top, above), (down, bottom, below)].map(|(neighbour, edge, halo)| {
            let neighbour = world.process_at_rank(neighbour?);
            let receive = neighbour.immediate_receive_into_with_tag(scope, &mut halo[..], HALO_TAG);
            let send = neighbour.immediate_send_with_tag(scope, &edge[..], HALO_TAG);
            Some((WaitGuard::from(receive), WaitGuard::from(send)))
        });
        next.compute_interior(rows);
    });

    strip.finish_step();
}
