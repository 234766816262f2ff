//! What a job is, which the driver and each rank work out from the seed and the job's number.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use comm_test::random::Random;

/// The jobs with numbers below this last through the soak: one on one node, and one on two.
pub(crate) const LASTING_JOBS: usize = 2;

/// The steps of a round, after which its teams and arrays are gone.
pub(crate) const STEPS: usize = 60;

/// The steps of a round in a job that recovers, and the fewest rounds of a long one.
pub(crate) const SHORT_STEPS: usize = 8;
pub(crate) const LONG_ROUNDS: usize = 48;

pub(crate) const NODES: [&str; 4] = ["n1", "n2", "n3", "n4"];

#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) seed: usize,
    pub(crate) job: usize,
    pub(crate) first_round: usize,
    pub(crate) ranks: usize,
    /// The node of each rank, if there are several.
    pub(crate) hosts: Option<Vec<&'static str>>,
    pub(crate) settings: Vec<(&'static str, &'static str)>,
    /// At most one for each rank.
    pub(crate) kills: Vec<Kill>,
    /// Whether the survivors shrink their team and carry on.
    pub(crate) recovers: bool,
    /// Whether they do so often enough for their memory to be judged.
    pub(crate) is_long: bool,
}

/// The kernel sends SIGKILL to `rank` when `delay` has passed since that rank reached `from`, in `round` or a later one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kill {
    pub(crate) rank: usize,
    /// Whether the node's other ranks and its agent get the signal too.
    pub(crate) takes_node: bool,
    pub(crate) round: usize,
    pub(crate) from: Moment,
    pub(crate) delay: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Moment {
    Init,
    /// This step of a round.
    Step(usize),
    Agree,
    Shrink,
    /// The end of the job, which comes after this many steps.
    Finalize(usize),
}

impl Plan {
    pub(crate) fn new(seed: usize, job: usize, first_round: usize) -> Self {
        let mut random = Random::new(&[seed, job]);
        let is_lasting = job < LASTING_JOBS;
        let ranks = match () {
            () if is_lasting => 4 + random.below(2),
            // Collectives take another form above 16 ranks.
            () if random.one_in(25) => 17 + random.below(3),
            () => 2 + random.below(5),
        };
        let hosts = (job % 2 == 1).then(|| {
            let on_first = 1 + random.below(ranks - 1);
            let mut hosts = Vec::from_iter((0..ranks).map(|rank| if rank < on_first { "n1" } else { "n2" }));
            random.shuffle(&mut hosts);
            hosts
        });
        let settings = vec![
            ("UNICOMM_RING_SIZE", random.pick(&["auto", "64k"])),
            ("UNICOMM_SINGLE_COPY", random.pick(&["auto", "on", "off"])),
            ("UNICOMM_NON_TEMPORAL", random.pick(&["auto", "on", "off"])),
            ("UNICOMM_SPIN", random.pick(&["auto", "auto", "auto", "on"])),
            ("UNICOMM_STATISTICS", random.pick(&["off", "off", "off", "on"])),
        ];
        let kill = (!is_lasting).then(|| {
            let (from, microseconds) = match random.below(5) {
                0 => (Moment::Init, 30..10_000),
                1 => (Moment::Finalize(random.below(10)), 3..500),
                _ => (Moment::Step(random.below(STEPS / 2)), 10..20_000),
            };
            Kill {
                rank: random.below(ranks),
                takes_node: false,
                round: 0,
                from,
                delay: random.microseconds(microseconds),
            }
        });
        let kills = Vec::from_iter(kill);
        Self { seed, job, first_round, ranks, hosts, settings, kills, recovers: false, is_long: false }
    }

    /// A job that loses from one of its ranks to all but one. In a short job, most kills fall close together.
    pub(crate) fn recovering(seed: usize, job: usize) -> Self {
        let mut random = Random::new(&[seed, job, 1]);
        let is_long = job % 40 < 2;
        let ranks = match () {
            () if is_long => 12,
            () if random.one_in(12) => 17 + random.below(4),
            () => 4 + random.below(7),
        };
        let nodes = 2 + random.below(NODES.len() - 1);
        let hosts = (job % 2 == 1).then(|| {
            let node_of = |rank| if rank < nodes { rank } else { random.below(nodes) };
            let mut hosts = Vec::from_iter((0..ranks).map(node_of).map(|node| NODES[node]));
            random.shuffle(&mut hosts);
            hosts
        });
        let mut order = Vec::from_iter(0..ranks);
        random.shuffle(&mut order);
        let spared = if is_long { 3 } else { 1 + random.below(ranks / 2) };
        let (spared, victims) = order.split_at(spared);

        let (mut kills, mut taken_node) = (Vec::new(), None);
        let host_of = |rank: usize| hosts.as_ref().map(|hosts| hosts[rank]);
        if hosts.is_some() && !random.one_in(4) {
            taken_node = victims.iter().find(|&&rank| spared.iter().all(|&it| host_of(it) != host_of(rank)));
        }
        for rank in victims {
            let takes_node = taken_node == Some(rank);
            if !takes_node && taken_node.is_some_and(|&taker| host_of(taker) == host_of(*rank)) {
                continue;
            }
            let (from, microseconds) = match random.below(5) {
                0 => (Moment::Agree, 1..1500),
                1 | 2 => (Moment::Shrink, 1..3000),
                _ => (Moment::Step(random.below(SHORT_STEPS / 2)), 10..10_000),
            };
            let round = random.below(if is_long { LONG_ROUNDS * 3 / 4 } else { victims.len().div_ceil(2) });
            kills.push(Kill {
                rank: *rank,
                takes_node,
                round,
                from,
                delay: random.microseconds(microseconds),
            });
        }
        Self { ranks, hosts, kills, recovers: true, is_long, ..Self::new(seed, job, 0) }
    }

    pub(crate) fn node_count(&self) -> usize {
        self.hosts.as_ref().map_or(1, |hosts| BTreeSet::from_iter(hosts).len())
    }

    /// The ranks that will be killed.
    pub(crate) fn victims(&self) -> impl Iterator<Item = usize> {
        let is_beside =
            |rank: usize, other: usize| self.hosts.iter().any(|hosts| hosts[rank] == hosts[other]);
        let strikes =
            move |kill: &Kill, rank| kill.rank == rank || kill.takes_node && is_beside(kill.rank, rank);
        (0..self.ranks).filter(move |&rank| self.kills.iter().any(|kill| strikes(kill, rank)))
    }

    /// A generator for one purpose within the job.
    pub(crate) fn random(&self, purpose: &[usize]) -> Random {
        Random::new(&[&[self.seed, self.job], purpose].concat())
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts = self.hosts.as_ref().map_or("one node".into(), |hosts| hosts.join(","));
        write!(f, "job {}, {} ranks on {hosts}", self.job, self.ranks)
    }
}
