//! The twin of `with_unicomm`, written with the `mpi` crate. The code that computes is the examples' own.

#[path = "../common/mod.rs"]
mod common;
mod heat;
#[path = "../../../../examples/sample_sort/keys.rs"]
mod keys;
#[path = "../../../../examples/heat/plate.rs"]
mod plate;
mod sort;

use std::error::Error;
use std::time::Instant;

use mpi::collective::SystemOperation;
use mpi::datatype::PartitionMut;
use mpi::point_to_point::send_receive_into;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};

use common::Task;
use common::footprint::{HALO, LONG, Memory, STEPS};

fn main() -> Result<(), Box<dyn Error>> {
    let task = Task::from_arguments()?;
    let universe = mpi::initialize().ok_or("MPI was initialized before")?;
    let world = universe.world();
    let (me, ranks) = (world.rank() as usize, world.size() as usize);
    world.barrier();
    if me == 0 {
        println!("ranks {ranks}");
    }
    common::bind(me, ranks)?;

    match task {
        Task::Heat { size, steps } => {
            world.barrier();
            let start = Instant::now();
            let strip = heat::solve(&world, size, steps);
            let elapsed = start.elapsed();
            let plate = gather(&world, &Vec::from_iter(strip.temperatures().iter().map(|it| it.to_bits())));
            plate.into_iter().for_each(|plate| common::report(elapsed, plate.into_iter()));
        }
        Task::Sort { total, times } => {
            let (inputs, mut sorted) = (common::keys_of(me, ranks, total, times), Vec::new());
            world.barrier();
            let start = Instant::now();
            for keys in inputs {
                sorted = sort::sort(&world, keys);
            }
            world.barrier();
            let elapsed = start.elapsed();
            gather(&world, &sorted).into_iter().for_each(|all| common::report(elapsed, all.into_iter()));
        }
        Task::Footprint(start) => {
            let ready = start.elapsed();
            world.barrier();
            let idle = Memory::read()?;
            world.barrier();
            exercise(&world);
            world.barrier();
            start.report(me, ready, [idle, Memory::read()?])?;
            world.barrier();
        }
    }
    Ok(())
}

/// Everybody's words, on rank 0.
fn gather(world: &SimpleCommunicator, mine: &[u64]) -> Option<Vec<u64>> {
    let (counts, root) = (sort::lengths_on_every_rank(world, mine), world.process_at_rank(0));
    if world.rank() != 0 {
        root.gather_varcount_into(mine);
        return None;
    }
    let (starts, total) = sort::pack(&counts);
    let mut all = vec![0; total];
    root.gather_varcount_into_root(mine, &mut PartitionMut::new(&mut all[..], counts, starts));
    Some(all)
}

fn exercise(world: &SimpleCommunicator) {
    let (me, ranks) = (world.rank(), world.size());
    let [left, right] = [me + ranks - 1, me + 1].map(|rank| world.process_at_rank(rank % ranks));
    let (edge, mut halo) = (vec![1.0; HALO], vec![0.0; HALO]);
    // The crate has no all-reduce in place.
    let (long, mut result) = (vec![1.0; LONG], vec![0.0; LONG]);
    for step in 0..STEPS {
        send_receive_into(&edge[..], &right, &mut halo[..], &left);
        send_receive_into(&edge[..], &left, &mut halo[..], &right);
        let mut count = 0.0;
        world.all_reduce_into(&halo[0], &mut count, SystemOperation::sum());
        assert_eq!(count, f64::from(ranks));
        if step % 10 == 0 {
            world.all_reduce_into(&long[..], &mut result[..], SystemOperation::max());
            world.process_at_rank(0).broadcast_into(&mut result[..]);
        }
    }
}
