//! The heartbeat that the MPI and UCX links keep over this one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use comm_backend::{Heartbeat, Ping};
use comm_core::internal::Loss;

use super::{is_alone, on_loopback};
use crate::rig::drive;

/// Rank 0's main link, over which only some peers answer.
#[derive(Default)]
struct Main {
    answering: BTreeSet<usize>,
    pinged: BTreeSet<usize>,
    losses: BTreeMap<usize, Loss>,
}

impl Ping for Main {
    fn ping(&mut self, peer: usize) {
        self.pinged.insert(peer);
    }

    fn awaits_answer(&self, peer: usize) -> bool {
        !self.answering.contains(&peer)
    }
}

struct Job {
    /// By rank. `None` once it has ended.
    ranks: Vec<Option<Heartbeat>>,
    main: Main,
}

impl Job {
    fn new(size: usize) -> Self {
        let open =
            |rank| Heartbeat::new(on_loopback().open(rank, size).unwrap(), rank, Duration::from_secs(2));
        let mut ranks = Vec::from_iter((0..size).map(open));
        let addresses = Vec::from_iter(ranks.iter().map(Heartbeat::address));
        ranks.iter_mut().for_each(|rank| rank.start(addresses.clone().into()).unwrap());
        Self { ranks: ranks.into_iter().map(Some).collect(), main: Main::default() }
    }

    fn watch(&mut self, peer: usize) {
        self.ranks[0].as_mut().unwrap().watch(peer);
    }

    /// Polls the first `running` ranks for `rounds` times 10 ms or more, and then until `is_over`.
    fn run(&mut self, running: usize, rounds: u32, is_over: impl Fn(&Main) -> bool) {
        let (mut left, mut last) = (rounds, Instant::now());
        drive(&mut [], |_| {
            if last.elapsed() > Duration::from_millis(10) {
                (left, last) = (left.saturating_sub(1), Instant::now());
            }
            for heartbeat in self.ranks[..running].iter_mut().flatten() {
                heartbeat.rest();
                let lost = heartbeat.poll(&mut self.main);
                self.main.losses.extend(lost);
            }
            left == 0 && is_over(&self.main)
        });
    }
}

#[test]
fn the_death_of_any_peer_is_noticed_and_nothing_else() {
    // It takes some hundred descriptors.
    if !is_alone(&[]) {
        return;
    }
    const SIZE: usize = 80;
    let mut job = Job::new(SIZE);
    (1..SIZE).for_each(|peer| job.watch(peer));
    job.run(SIZE, 50, |_| true);
    // Rank 1 ends in good order, rank 2 loses only its heartbeat, the last dies, and the rest are stopped.
    job.ranks[1].take().unwrap().end();
    job.main.answering.insert(2);
    (job.ranks[2], job.ranks[SIZE - 1]) = (None, None);
    job.run(1, 50, |main| !main.losses.is_empty());
    assert_eq!(job.main.losses, [(SIZE - 1, Loss::Closed)].into());
    assert_eq!(job.main.pinged, [2, SIZE - 1].into());
}

#[test]
fn a_refused_call_is_a_death_unless_a_live_peer_has_refused_one() {
    // A child that another test is starting would keep the ports open for a moment.
    if !is_alone(&[]) {
        return;
    }
    let mut job = Job::new(4);
    job.ranks.truncate(1);
    job.watch(1);
    job.run(1, 0, |main| !main.losses.is_empty());
    job.main.answering.insert(2);
    job.watch(2);
    job.run(1, 0, |main| main.pinged.contains(&2));
    job.watch(3);
    job.run(1, 40, |_| true);
    assert_eq!((job.main.losses, job.main.pinged), ([(1, Loss::Reset)].into(), [1, 2].into()));
}
