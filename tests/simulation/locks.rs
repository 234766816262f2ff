//! What a lock costs between nodes, counted in frames.

use std::sync::Barrier;
use std::time::Duration;

use comm_core::internal::testing;

use crate::link::Fabric;
use crate::simulate;

/// A turn takes three requests with their answers, a call when it has come with the request for that, and a release.
/// Besides, each rank once watches one other, and meets rank 0.
const MOST_FRAMES_FOR_A_TURN: usize = 12;

#[test]
fn a_contended_lock_costs_the_same_at_any_size() {
    const TURNS: usize = 3;
    for nodes in [3, 48] {
        let (fabric, line) = (Fabric::new(nodes, 5), Barrier::new(nodes));
        let frames = || (0..nodes).map(|rank| fabric.frames_of(rank)).sum::<usize>();
        simulate(&Vec::from_iter(0..nodes as u32), &fabric, |team| {
            let lock = team.alloc_lock()?;
            let (_, before, contacts, _) =
                (line.wait(), frames(), testing::counts(team).contacts, line.wait());
            let hold = || {
                std::thread::sleep(Duration::from_millis(1));
                Ok(())
            };
            (0..TURNS).for_each(|_| team.with_lock(&lock, hold).unwrap());
            let (_, each, _) = (line.wait(), (frames() - before) / (nodes * TURNS), line.wait());
            let new_contacts = testing::counts(team).contacts - contacts;
            assert!((1..=MOST_FRAMES_FOR_A_TURN).contains(&each), "{each} frames a turn on {nodes} nodes");
            assert!(team.rank() == 0 || new_contacts <= 3, "{new_contacts} new contacts on {nodes} nodes");
            Ok(())
        });
    }
}
