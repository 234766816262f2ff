//! Times the examples' own code. `with_rsmpi` is its twin.

mod common;
#[path = "../../../examples/heat/solve.rs"]
mod heat;
#[path = "../../../examples/sample_sort/keys.rs"]
mod keys;
#[path = "../../../examples/heat/plate.rs"]
mod plate;
#[path = "../../../examples/sample_sort/sort.rs"]
mod sort;

use std::error::Error;
use std::time::Instant;

use unicomm::{Op, Team};

use common::Task;
use common::footprint::{HALO, LONG, Memory, STEPS};

fn main() -> Result<(), Box<dyn Error>> {
    let task = Task::from_arguments()?;
    let world = unicomm::init()?;
    let (me, ranks) = (world.rank(), world.size());
    world.barrier()?;
    if me == 0 {
        println!("ranks {ranks}");
    }
    common::bind(me, ranks)?;

    match task {
        Task::Heat { size, steps } => {
            world.barrier()?;
            let start = Instant::now();
            let strip = heat::solve(&world, size, steps)?;
            let elapsed = start.elapsed();
            let plate = gather(&world, &Vec::from_iter(strip.temperatures().iter().map(|it| it.to_bits())))?;
            plate.into_iter().for_each(|plate| common::report(elapsed, plate.into_iter()));
        }
        Task::Sort { total, times } => {
            let (inputs, mut sorted) = (common::keys_of(me, ranks, total, times), Vec::new());
            world.barrier()?;
            let start = Instant::now();
            for keys in inputs {
                sorted = sort::sort(&world, keys)?;
            }
            world.barrier()?;
            let elapsed = start.elapsed();
            gather(&world, &sorted)?.into_iter().for_each(|all| common::report(elapsed, all.into_iter()));
        }
        Task::Footprint(start) => {
            let ready = start.elapsed();
            world.barrier()?;
            let idle = Memory::read()?;
            world.barrier()?;
            exercise(&world)?;
            world.barrier()?;
            start.report(me, ready, [idle, Memory::read()?])?;
            world.barrier()?;
        }
    }
    Ok(world.finalize()?)
}

/// Everybody's words, on rank 0.
fn gather(world: &Team, mine: &[u64]) -> unicomm::Result<Option<Vec<u64>>> {
    let counts = sort::lengths_on_every_rank(world, mine)?;
    let mut all = vec![0; if world.rank() == 0 { counts.iter().sum() } else { 0 }];
    world.gather_varying(mine, &mut all, &counts, 0)?;
    Ok((world.rank() == 0).then_some(all))
}

fn exercise(world: &Team) -> unicomm::Result<()> {
    let (me, ranks) = (world.rank(), world.size());
    let (left, right) = ((me + ranks - 1) % ranks, (me + 1) % ranks);
    let (edge, mut halo, mut long) = (vec![1.0; HALO], vec![0.0; HALO], vec![1.0; LONG]);
    for step in 0..STEPS {
        world.send_recv(&edge, right, &mut halo, left, 0)?;
        world.send_recv(&edge, left, &mut halo, right, 0)?;
        let mut count = [halo[0]];
        world.all_reduce(&mut count, Op::Sum)?;
        assert_eq!(count, [ranks as f64]);
        if step % 10 == 0 {
            world.all_reduce(&mut long, Op::Max)?;
            world.broadcast(&mut long, 0)?;
        }
    }
    Ok(())
}
