//! Runs a job's ranks as loom's threads, through every schedule.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::Result;
use crate::api::team::Team;
use crate::base::settings::{Choice, Settings};
use crate::base::sync::{Clock, modelled, yield_now};
use crate::group::job::Job;
use crate::shm::Node;

/// Called by every rank once it has done what leads up to the part of interest. All before that has one
/// schedule. It orders nothing, as far as loom can tell.
pub(super) type Begin<'a> = &'a dyn Fn();

type Body = dyn Fn(&Team, Begin<'_>) -> Result<()> + Send + Sync;

#[derive(Clone)]
pub(super) struct Model {
    pub(super) name: String,
    pub(super) clock: Clock,
    /// How often a schedule may interrupt a rank that could go on. `LOOM_MAX_PREEMPTIONS` overrides it.
    pub(super) preemptions: usize,
    /// See [`modelled::explore`].
    pub(super) yields: usize,
    pub(super) ranks: usize,
    pub(super) body: Arc<Body>,
}

impl Model {
    pub(super) fn new(
        name: impl Into<String>,
        ranks: usize,
        body: impl Fn(&Team, Begin<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let (name, body) = (name.into(), Arc::new(body));
        Self { name, clock: Clock::default(), preemptions: 2, yields: 3, ranks, body }
    }

    /// Returns the number of executions.
    pub(super) fn check(&self) -> usize {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound.get_or_insert(self.preemptions);
        (builder.expect_explicit_explore, builder.max_branches) = (true, 10_000);
        let executions = Arc::new(AtomicUsize::new(0));
        let (model, count) = (self.clone(), executions.clone());
        builder.check(move || {
            count.fetch_add(1, Relaxed);
            let model = model.clone();
            spawn(move || model.execute()).join().unwrap();
        });
        executions.load(Relaxed)
    }

    fn execute(&self) {
        modelled::begin_execution(self.clock);
        let (size, yields, off) = (self.ranks, self.yields, Choice::Off);
        let settings =
            Settings { spin: off, non_temporal: off, ring_size: Some(64 << 10), ..Settings::default() };
        let (node, absent) = (Arc::new(Node::create(size).unwrap()), Arc::new(AtomicUsize::new(size)));
        (0..size).for_each(|rank| node.register(rank, &settings).unwrap());
        let start = |rank| {
            let (node, settings, absent, body) =
                (node.clone(), settings.clone(), absent.clone(), self.body.clone());
            spawn(move || {
                let job = Job::new((node, None), rank, settings, Arc::default()).unwrap();
                let team = crate::api::start::start(&job, size).unwrap();
                let begin = || {
                    if absent.fetch_sub(1, Relaxed) == 1 {
                        modelled::explore(yields);
                    }
                    while absent.load(Relaxed) > 0 {
                        yield_now();
                    }
                };
                body(&team, &begin).unwrap();
                team
            })
        };
        let ranks = Vec::from_iter((0..size).map(start));
        let _teams = Vec::from_iter(ranks.into_iter().map(|rank| rank.join().unwrap()));
        loom::stop_exploring();
    }
}

/// Loom's own stacks are too small.
fn spawn<R: Send + 'static>(body: impl FnOnce() -> R + Send + 'static) -> loom::thread::JoinHandle<R> {
    loom::thread::Builder::new().stack_size(1 << 15).spawn(body).unwrap()
}
