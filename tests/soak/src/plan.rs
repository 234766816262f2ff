//! What a job is, which the driver and each rank work out from the seed and the job's number.

use std::fmt;
use std::time::Duration;

use comm_test::random::Random;

/// The jobs with numbers below this last through the soak: one on one node, and one on two.
pub(crate) const LASTING_JOBS: usize = 2;

/// The steps of a round, after which its teams and arrays are gone.
pub(crate) const STEPS: usize = 60;

#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) seed: usize,
    pub(crate) job: usize,
    pub(crate) first_round: usize,
    pub(crate) ranks: usize,
    /// The node of each rank, if there are two.
    pub(crate) hosts: Option<Vec<&'static str>>,
    pub(crate) settings: Vec<(&'static str, &'static str)>,
    pub(crate) kill: Option<Kill>,
}

/// The kernel sends SIGKILL to `rank` when `delay` has passed since that rank reached `from`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kill {
    pub(crate) rank: usize,
    pub(crate) from: Moment,
    pub(crate) delay: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Moment {
    Init,
    /// This step of the first round.
    Step(usize),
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
            Kill { rank: random.below(ranks), from, delay: random.microseconds(microseconds) }
        });
        Self { seed, job, first_round, ranks, hosts, settings, kill }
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
