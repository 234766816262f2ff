//! The ways in which a rank can end its job. `cargo xtask cluster-test` runs them under each launcher.

use std::{env, process};

/// `CLUSTER_TEST_CASE` picks the ending. In the plain one every rank leaves without finalizing.
#[test]
fn launched() -> unicomm::Result<()> {
    let case = env::var("CLUSTER_TEST_CASE").unwrap_or_else(|_| "drop".to_owned());
    let world = unicomm::init()?;
    let (rank, size) = (world.rank(), world.size());
    let mut count = [1];
    world.all_reduce(&mut count, unicomm::Op::Sum)?;
    assert_eq!(count, [size]);

    // A launcher serves a process once, so starting MPI now would abort.
    #[cfg(feature = "mpi")]
    if env::var_os("UNICOMM_BOOTSTRAP").is_none()
        && world.topology().link() != Some("mpi")
        && ["PMIX_RANK", "PMI_FD"].iter().any(|name| env::var_os(name).is_some())
    {
        assert!(matches!(unicomm::mpi::Communicator::world(), Err(unicomm::Error::Setting { .. })));
    }

    match case.as_str() {
        "drop" => {}
        "late" => meet_after_rank_0_has_ended(&world)?,
        "unsent" => receive_dropped_sends_of_rank_0(&world)?,
        "abort" if rank + 1 == size => {
            eprintln!("the last rank aborts");
            // Its low byte is zero, which must not pass for success.
            world.abort(256)
        }
        "error" if rank + 1 == size => {
            eprintln!("the last rank fails");
            process::exit(3)
        }
        // The others swallow their error, so that the job's status comes from the last rank alone.
        "abort" | "error" => {
            assert!(world.barrier().is_err(), "a barrier passed without the last rank");
            return Ok(());
        }
        _ => panic!("there is no case {case:?}"),
    }
    println!("\npassed: rank {rank} of {size} on {} nodes", world.topology().node_count());
    Ok(())
}

/// Rank 0 is exiting by the time that the others ask for its data.
fn receive_dropped_sends_of_rank_0(world: &unicomm::Team) -> unicomm::Result<()> {
    let data = |rank| vec![rank; 1 << 20];
    if world.rank() == 0 {
        return (1..world.size()).try_for_each(|rank| world.start_send(data(rank), rank, 0).map(drop));
    }
    std::thread::sleep(std::time::Duration::from_millis(500));
    assert!(world.recv_vec::<usize>(0, 0)?.0 == data(world.rank()));
    Ok(())
}

/// Most ranks need each other's addresses, and rank 0's, only once its process and any store in it have gone.
fn meet_after_rank_0_has_ended(world: &unicomm::Team) -> unicomm::Result<()> {
    let (spare, rank) = (world.duplicate()?, world.rank());
    if rank == 0 {
        return Ok(());
    }
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert!(matches!(spare.recv::<u8>(&mut [], 0, 0), Err(unicomm::Error::PeerLost { rank: 0, .. })));
    for other in 1..world.size() {
        let mut theirs = [0];
        world.send_recv(&[rank], other, &mut theirs, other, 0)?;
        assert_eq!(theirs, [other]);
    }
    Ok(())
}
