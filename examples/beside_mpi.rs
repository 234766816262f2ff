//! An MPI program that hands the work inside each node to unicomm.
//!
//! ```sh
//! cargo build --example beside_mpi --features rsmpi
//! mpiexec -n 4 target/debug/examples/beside_mpi
//! ```

use mpi::collective::SystemOperation;
use mpi::traits::{Communicator as _, CommunicatorCollectives};
use unicomm::mpi::Communicator;
use unicomm::{Config, Op};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // The program owns MPI, and finalizes it when this is dropped.
    let universe = mpi::initialize().ok_or("MPI was already initialized")?;
    let world = universe.world();
    let (rank, size) = (world.rank() as u64, world.size() as u64);

    // unicomm adds up inside each node.
    let node = world.split_shared(0);
    let communicator = Communicator::from_rsmpi(&node)?;
    let team = Config::new().init_with_mpi(&communicator)?;
    let mut on_node = [rank + 1];
    team.all_reduce(&mut on_node, Op::Sum)?;
    let share = if team.rank() == 0 { on_node[0] } else { 0 };
    team.finalize()?;
    communicator.finalize()?;

    // MPI adds up the nodes.
    let mut total = 0;
    world.all_reduce_into(&share, &mut total, SystemOperation::sum());
    assert_eq!(total, size * (size + 1) / 2);
    if rank == 0 {
        println!("{size} ranks add up to {total}");
    }
    Ok(())
}
