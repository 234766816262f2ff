//! One rank's part in a job: how it joins, and what all its teams have in common.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::bootstrap::Bootstrap;
use crate::copy::{Copier, Writer};
use crate::link::{Enrolment, Link};
use crate::node::{self, Fate, MOST_RANKS, Node, Region, machine};
use crate::reduce::Simd;
use crate::settings::{Choice, Settings};
use crate::statistics::Ledger;
use crate::team::{CLOSED, Group, Layout, Team};
use crate::{Error, Result};

pub(crate) struct Job {
    pub(crate) rank: usize,
    pub(crate) node: Arc<Node>,
    pub(crate) settings: Settings,
    pub(crate) simd: Simd,
    pub(crate) copier: Copier,
    pub(crate) ring_size: usize,
    /// Whether a waiting rank may hold on to its core.
    pub(crate) spins: bool,
    pub(crate) ledger: Ledger,
    /// The contexts that the user holds.
    pub(crate) contexts: AtomicUsize,

    groups: Mutex<Vec<Weak<Group>>>,
    bootstrap: Mutex<Option<Box<dyn Bootstrap>>>,
}

/// A number that no other live thread has, and that is cheaper to get than a `ThreadId`.
#[inline]
pub(crate) fn this_thread() -> usize {
    thread_local!(static ANCHOR: u8 = const { 0 });
    ANCHOR.with(|anchor| std::ptr::from_ref(anchor).addr())
}

/// Locks data that a panic cannot leave half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Joins the job that `bootstrap` describes, and returns the team of all its ranks.
///
/// In a job on several nodes every rank calls `open`, with the same choice of link. It must make the
/// same number of fences on each, also where it fails.
pub fn join(
    mut bootstrap: Box<dyn Bootstrap>,
    settings: Settings,
    _open: impl FnOnce(&Enrolment<'_>, &mut dyn Bootstrap) -> Result<Box<dyn Link>>,
) -> Result<Team> {
    let (rank, size) = (bootstrap.rank(), bootstrap.size());
    let node = node::meet(&mut *bootstrap, ring_size(&settings))?;
    Job::start(node, rank, size, settings, Some(bootstrap))
}

/// Runs a job whose ranks are threads of this process, and returns their results in rank order.
///
/// If a rank panics, so does this call, once all have ended. Of several errors it returns the one
/// that led to the others.
pub fn threads<R: Send>(
    ranks: usize,
    settings: Settings,
    body: impl Fn(Team) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    if !(1..=MOST_RANKS).contains(&ranks) {
        return Err(Error::invalid("threads", format!("a job has 1 to {MOST_RANKS} ranks, not {ranks}")));
    }
    let node = Arc::new(Node::create(ranks)?);
    (0..ranks).try_for_each(|rank| node.sit(rank, ring_size(&settings)))?;
    let run = |rank: usize| {
        let mut job = None;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let world = Job::start(node.clone(), rank, ranks, settings.clone(), None)?;
            job = Some(world.group().job.clone());
            body(world)
        }));
        let fate = match outcome {
            Ok(Ok(_)) => Fate::Left,
            Ok(Err(_)) => Fate::Failed,
            Err(_) => Fate::Panicked,
        };
        node.depart(rank, fate);
        // Teams that the body has returned or leaked end with it.
        job.inspect(|job| job.end_teams(fate));
        outcome
    };
    let outcomes: Vec<_> = std::thread::scope(|scope| {
        let spawn = |rank| {
            // Ranks run what would be `main`, so they get a stack as large as its usual one.
            let thread = std::thread::Builder::new().name(format!("rank {rank}")).stack_size(8 << 20);
            thread.spawn_scoped(scope, move || run(rank)).inspect_err(|_| node.depart(rank, Fate::Failed))
        };
        let spawned: Vec<_> = (0..ranks).map(spawn).collect();
        let finish = |thread: std::io::Result<std::thread::ScopedJoinHandle<'_, _>>| match thread {
            Ok(thread) => thread.join().and_then(|outcome| outcome),
            Err(cause) => Ok(Err(Error::system("start a thread for each rank", cause))),
        };
        spawned.into_iter().map(finish).collect()
    });
    let results: Vec<Result<R>> =
        outcomes.into_iter().map(|outcome| outcome.unwrap_or_else(|panic| resume_unwind(panic))).collect();
    let mut errors = results.iter().filter_map(|result| result.as_ref().err());
    match errors.find(|error| !matches!(error, Error::PeerLost { .. })) {
        Some(cause) => Err(cause.clone()),
        None => results.into_iter().collect(),
    }
}

/// A ring that is well above a core's private cache has left its reader's cache by the time it is
/// written again, which makes the write cheap.
fn ring_size(settings: &Settings) -> usize {
    let fitted = || (4 * machine::private_cache_size()).clamp(2 << 20, 4 << 20);
    settings.ring_size.unwrap_or_else(fitted).next_power_of_two()
}

impl Job {
    fn start(
        node: Arc<Node>,
        rank: usize,
        size: usize,
        settings: Settings,
        bootstrap: Option<Box<dyn Bootstrap>>,
    ) -> Result<Team> {
        let simd = settings.simd.unwrap_or_else(Simd::best);
        if !simd.is_available() {
            return Err(Error::setting("UNICOMM_SIMD", format!("this processor lacks {simd}; use auto")));
        }
        let uncached_from =
            if settings.non_temporal == Choice::Off { usize::MAX } else { machine::shared_cache_size() / 2 };
        let job = Arc::new(Self {
            rank,
            simd,
            copier: Copier::new(simd, uncached_from),
            ring_size: ring_size(&settings),
            spins: settings.spin == Choice::On || settings.spin == Choice::Auto && !node.is_crowded(),
            node,
            settings,
            ledger: Ledger::default(),
            contexts: AtomicUsize::new(0),

            groups: Mutex::default(),
            bootstrap: Mutex::new(bootstrap),
        });
        let layout = Layout::new(size, job.ring_size);
        let region = Region::open_first(&job.node, layout.len())?;
        let world = Team::new(&job, region, (0..size).collect(), rank, true);
        // No rank may use or let go of the region before all hold it.
        world.synchronize(crate::collective::Call::Init).map(|()| world)
    }

    /// Whether, as far as can be told, the rank does nothing else while the calling thread waits.
    pub(crate) fn has_one_thread(&self) -> bool {
        let is_here =
            |group: Arc<Group>| group.gate() & CLOSED != 0 || group.thread.load(Relaxed) == this_thread();
        self.contexts.load(Relaxed) == 0 && lock(&self.groups).iter().filter_map(Weak::upgrade).all(is_here)
    }

    pub(crate) fn writer(&self) -> Writer {
        Writer::new(self.copier, self.settings.non_temporal)
    }

    pub(crate) fn adopt(&self, group: &Arc<Group>) {
        let mut groups = lock(&self.groups);
        groups.retain(|group| group.strong_count() > 0);
        groups.push(Arc::downgrade(group));
    }

    fn end_teams(&self, fate: Fate) {
        let groups = std::mem::take(&mut *lock(&self.groups));
        groups.iter().filter_map(Weak::upgrade).for_each(|group| group.end(fate));
    }

    /// Ends every team of this rank and tells the launcher.
    pub(crate) fn leave(&self) -> Result<()> {
        self.end_teams(Fate::Left);
        self.node.depart(self.rank, Fate::Left);
        lock(&self.bootstrap).take().map_or(Ok(()), Bootstrap::finalize)
    }

    /// Tells the launcher which rank of the job made this one fail.
    pub(crate) fn blame(&self, rank: usize) {
        if let Some(bootstrap) = &mut *lock(&self.bootstrap) {
            bootstrap.blame(rank);
        }
    }

    pub(crate) fn abort(&self, status: i32) -> ! {
        use std::io::Write;
        let _ = std::io::stdout().flush();
        if let Some(bootstrap) = &mut *lock(&self.bootstrap) {
            bootstrap.abort(status, "");
        }
        // Only the low byte reaches the parent, and a failure must not wrap round to success.
        std::process::exit(if status != 0 && status as u8 == 0 { 1 } else { status })
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("rank", &self.rank).finish_non_exhaustive()
    }
}
