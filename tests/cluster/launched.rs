//! Runs every case in whatever job a launcher started, or on one rank if none did.

use std::env;
use std::time::Duration;

use unicomm::Result;

use crate::support::run::{Case, Deadline};
use crate::*;

const TOPICS: &[&[(&str, Case)]] = &[
    allocation::CASES,
    atomics::CASES,
    background::CASES,
    bad_input::CASES,
    borrows::CASES,
    collectives::CASES,
    contexts::CASES,
    flow_control::CASES,
    messages::CASES,
    mismatch::CASES,
    one_sided::CASES,
    owned::CASES,
    phases::CASES,
    reductions::CASES,
    scopes::CASES,
    teams::CASES,
];

/// The only test that calls `init` in the harness's own process, which can join one job in its life.
#[test]
fn every_case() -> Result<()> {
    let _deadline = Deadline::after(Duration::from_secs(600), "every case");
    let ranks = env::var("CLUSTER_TEST_RANKS").map_or(1, |text| text.parse().unwrap());
    let world = unicomm::init()?;
    assert_eq!(world.size(), ranks, "the job does not have the size that CLUSTER_TEST_RANKS gives");
    if let (0, Some(link)) = (world.rank(), world.topology().link()) {
        let (nodes, first) =
            (world.topology().node_count(), world.topology().ranks_on(world.topology().node()));
        println!("\n{nodes} nodes, the first with the ranks {first:?}, over {link}");
    }
    #[cfg(feature = "mpi")]
    if world.topology().link() == Some("mpi") {
        let communicator = unicomm::mpi::Communicator::world()?;
        println!("\nwith the {} ABI", communicator.abi());
        communicator.finalize()?;
    }
    for (name, case) in TOPICS.concat() {
        let _deadline = Deadline::new(format!("{name} on rank {} of {ranks}", world.rank()));
        case(&world).and_then(|()| world.barrier()).unwrap();
    }
    let rank = world.rank();
    world.finalize()?;
    if rank == 0 {
        println!("every case passed on {ranks} ranks");
    }
    Ok(())
}
