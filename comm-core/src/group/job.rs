//! One rank's part in a job: what all its teams have in common.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use crate::base::background::is_only_thread;
use crate::base::copy::{CROWDED_PIECE, Caches, Copier, Writer, piece_size};
use crate::base::exit_state::ExitState;
use crate::base::label::WORLD;
use crate::base::reduce::Simd;
use crate::base::settings::{Choice, Settings};
use crate::base::statistics::CounterPool;
use crate::base::system::{lock, this_thread};
use crate::group::closing::ClosingTeams;
use crate::group::trace::{Trace, TraceWriter};
use crate::group::{CLOSED, Group};
use crate::net::Network;
use crate::seam::bootstrap::{Bootstrap, SharedBootstrap};
use crate::seam::closing::Closing;
use crate::seam::roster::Roster;
use crate::shm::team_segment::TeamSegment;
use crate::shm::{Node, machine, ring_size};
use crate::{Error, Result};

pub(crate) struct Job {
    pub(crate) rank: usize,
    pub(crate) node: Arc<Node>,
    /// Only with `UNICOMM_TRACE`. The trace writer comes before the network, through which it sends its last events.
    pub(crate) trace: Option<Arc<Trace>>,
    pub(crate) trace_writer: Mutex<Option<TraceWriter>>,
    /// Only in a job on several nodes. It comes before the bootstrap, which must outlast a link over MPI.
    pub(crate) network: Option<Arc<Network>>,
    pub(crate) settings: Settings,
    pub(crate) simd: Simd,
    pub(crate) copier: Copier,
    pub(crate) ring_size: usize,
    /// Whether the node's ranks outnumber their cores. They all find the same.
    pub(crate) is_crowded: bool,
    /// Whether a waiting rank may hold on to its core.
    pub(crate) spins: bool,
    /// Whether it shares its core, and has a session of its own, as MPICH's launcher gives each rank. Linux shares a core
    /// equally between sessions whoever yields, so a rank that waits would take as much time as one that works.
    pub(crate) yields_in_vain: bool,
    /// Whether a control group gives the node's ranks less processor time than they could use. Waiting then uses it up.
    pub(crate) is_throttled: bool,
    /// The segment of the team that was dropped last, for the next team of the same ranks.
    pub(crate) spare_segment: Mutex<Option<TeamSegment>>,
    pub(crate) counter_pool: CounterPool,
    /// The contexts that the user holds.
    pub(crate) contexts: AtomicUsize,
    /// The teams that a back end's threads drive, for work that no call of the program is waiting in.
    pub(crate) watched: AtomicUsize,
    /// Grows when another thread than a waiting one advances this rank's calls.
    pub(crate) background_steps: AtomicU64,
    /// Whether a thread is keeping its wait in the rank's wait status.
    pub(crate) is_status_taken: AtomicBool,
    /// When the rank published its last error, if that still stands.
    pub(crate) failed_at: Mutex<Option<Instant>>,
    pub(crate) closing: Arc<ClosingTeams>,
    groups: Mutex<Vec<Weak<Group>>>,
    bootstrap: SharedBootstrap,
    /// A forked child has a copy of the bootstrap, but no right to it.
    process: u32,
}

impl Job {
    pub(crate) fn new(
        (node, network): (Arc<Node>, Option<Network>),
        rank: usize,
        settings: Settings,
        bootstrap: SharedBootstrap,
    ) -> Result<Arc<Self>> {
        let simd = settings.simd.unwrap_or_else(Simd::best);
        if !simd.is_available() {
            return Err(Error::setting("UNICOMM_SIMD", format!("this processor lacks {simd}; use auto")));
        }
        // The copies take `shared` for what a writer and its reader have between them.
        let shared = machine::shared_cache_size() * 2 / node.cache_sharers(rank).max(2);
        let caches = Caches { private: machine::private_cache_size(), shared };
        let is_crowded = node.is_crowded();
        let spins = settings.spin == Choice::On || settings.spin == Choice::Auto && !is_crowded;
        Ok(Arc::new(Self {
            rank,
            simd,
            copier: Copier::new(simd, caches, settings.non_temporal != Choice::Off),
            ring_size: ring_size(&settings),
            is_crowded,
            spins,
            yields_in_vain: !spins && leads_its_session(),
            is_throttled: settings.spin == Choice::Auto && node.is_throttled(),
            spare_segment: Mutex::default(),
            node,
            trace: settings.trace.as_ref().map(|_| Trace::new(settings.trace_limit)),
            trace_writer: Mutex::default(),
            network: network.map(Arc::new),
            settings,
            counter_pool: CounterPool::default(),
            contexts: AtomicUsize::new(0),
            watched: AtomicUsize::new(0),
            background_steps: AtomicU64::new(0),
            is_status_taken: AtomicBool::new(false),
            failed_at: Mutex::default(),
            closing: Arc::default(),
            groups: Mutex::default(),
            bootstrap,
            process: std::process::id(),
        }))
    }

    /// A number that ranks of the job have in common if and only if they share a node.
    pub(crate) fn node_of(&self, rank: usize) -> u32 {
        self.network.as_ref().map_or(0, |network| network.placement.node_of[rank])
    }

    pub(crate) fn is_on_node(&self, rank: usize) -> bool {
        self.node_of(rank) == self.node_of(self.rank)
    }

    /// Sends the short frames that have been gathered, before a wait.
    #[inline]
    pub(crate) fn end_burst(&self) {
        self.network.iter().for_each(|network| network.end_burst());
    }

    /// Whether, as far as can be told, the rank does nothing else while the calling thread waits. A team counts as being
    /// on the thread that last waited in it.
    pub(crate) fn has_one_thread(&self) -> bool {
        let is_here =
            |group: Arc<Group>| group.gate() & CLOSED != 0 || group.thread.load(Relaxed) == this_thread();
        let are_teams_here = lock(&self.groups).iter().filter_map(Weak::upgrade).all(is_here);
        // Nothing tells which thread holds a context.
        are_teams_here && (self.contexts.load(Relaxed) == 0 || is_only_thread())
    }

    /// Whether that is certain. The caller has `held` of the rank's teams and contexts borrowed.
    pub(crate) fn is_single_threaded(&self, held: usize) -> bool {
        let handles = self.node.count_team(self.rank, 0) as usize + self.contexts.load(Relaxed);
        // The program can start nothing in a team that is closing.
        let held = held + self.groups().iter().filter(|group| group.is_closing()).count();
        self.watched.load(Relaxed) == 0 && (handles <= held || self.has_one_thread() && is_only_thread())
    }

    /// The team's endpoint is held, and is what orders this with a wait's next turn.
    #[inline]
    pub(crate) fn count_background_step(&self) {
        self.background_steps.store(self.background_steps.load(Relaxed) + 1, Relaxed);
    }

    /// Whether a team that works, other than `except`, has owned requests.
    pub(crate) fn has_owned_requests(&self, except: Option<&Group>) -> bool {
        let is_other = |group: &Group| except.is_none_or(|except| !std::ptr::eq(except, group));
        let has_any = |group: &Group| group.gate() & CLOSED == 0 && group.owned_requests.load(Relaxed) > 0;
        lock(&self.groups).iter().filter_map(Weak::upgrade).any(|group| is_other(&group) && has_any(&group))
    }

    /// Whether a rank of the job is known to be out of it.
    pub(crate) fn has_exited(&self, rank: usize) -> bool {
        match &self.network {
            Some(network) if !self.is_on_node(rank) => !network.lock().is_left(rank),
            _ => self.node.exit_state_of(rank).is_some(),
        }
    }

    /// Says that this rank has no team left.
    pub(crate) fn finish(&self) {
        match &self.network {
            Some(network) => network.lock().say_farewell(self.node.describe_exit(self.rank)),
            None => self.node.finish(self.rank),
        }
    }

    pub(crate) fn has_bootstrap(&self) -> bool {
        lock(&self.bootstrap).is_some()
    }

    pub(crate) fn needs_every_rank(&self) -> bool {
        self.network.as_ref().is_some_and(|network| network.link_name == "mpi")
            || lock(&self.bootstrap).as_ref().is_some_and(|bootstrap| bootstrap.needs_every_rank())
    }

    /// Tells the launcher that this rank goes on without these ranks of the job.
    pub(crate) fn go_on_without(&self, ranks: &[usize]) {
        if let Some(bootstrap) = lock(&self.bootstrap).as_mut().filter(|_| !ranks.is_empty()) {
            bootstrap.go_on_without(ranks);
        }
    }

    /// Whether the ranks outnumber their cores, and the user has not said how they are to wait.
    pub(crate) fn takes_turns(&self) -> bool {
        !self.spins && self.settings.spin == Choice::Auto
    }

    /// The bytes that go through a ring at a time, of `total`. Where ranks share cores, each piece may cost a task switch.
    #[inline]
    pub(crate) fn piece_size(&self, total: usize) -> usize {
        if self.is_crowded { CROWDED_PIECE } else { piece_size(total) }
    }

    pub(crate) fn writer(&self) -> Writer {
        Writer::new(self.copier, self.settings.non_temporal)
    }

    pub(crate) fn adopt(&self, group: &Arc<Group>) {
        crate::group::fork::withhold_team(group);
        let mut groups = lock(&self.groups);
        groups.retain(|group| group.strong_count() > 0);
        groups.push(Arc::downgrade(group));
    }

    pub(super) fn groups(&self) -> Vec<Arc<Group>> {
        lock(&self.groups).iter().filter_map(Weak::upgrade).collect()
    }

    pub(crate) fn has_open_world(&self) -> bool {
        self.groups().iter().any(|group| group.name == WORLD && group.check().is_ok() && !group.is_closing())
    }

    pub(crate) fn end_teams(&self, exit_state: ExitState) {
        let groups = std::mem::take(&mut *lock(&self.groups));
        groups.iter().filter_map(Weak::upgrade).for_each(|group| group.end(exit_state));
        self.finish();
    }

    /// Ends every team of this rank and tells the launcher.
    pub(crate) fn leave(&self) -> Result<()> {
        drop(lock(&self.trace_writer).take());
        self.network.iter().for_each(|network| network.lock().stop_detector());
        self.end_teams(ExitState::Left);
        self.node.depart(self.rank, ExitState::Left);
        // After a failure the launcher is left to the exit status, since `MPI_Finalize` would wait for ever.
        self.network.iter().try_for_each(|network| network.close(Closing::new(&self.settings)))?;
        lock(&self.bootstrap).take().map_or(Ok(()), Bootstrap::finalize)
    }

    /// Tells the launcher which rank of the job made this one fail.
    pub(crate) fn blame(&self, rank: usize) {
        if let Some(bootstrap) = &mut *lock(&self.bootstrap) {
            bootstrap.blame(rank);
        }
    }

    pub(crate) fn abort(&self, status: i32) -> ! {
        self.trace.iter().for_each(|trace| trace.flush());
        crate::base::exit::let_output_drain();
        // Only the low byte reaches the parent, and a failure must not wrap round to success.
        let low_byte = (status as u8).max((status != 0).into());
        let is_up_to_the_ranks = self.process == std::process::id()
            && lock(&self.bootstrap).as_mut().is_some_and(|bootstrap| {
                bootstrap.abort(status, "");
                // A launcher that leaves the survivors of a loss alone may do so now too.
                self.settings.keep_going || !bootstrap.has_launcher()
            });
        if is_up_to_the_ranks {
            self.node.kill_ranks();
            self.network.iter().for_each(|network| network.spread_abort(low_byte));
        }
        std::process::exit(low_byte.into())
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            std::mem::forget(self.bootstrap.clone());
        }
    }
}

/// rustix's `getsid` panics in a PID namespace that the session's leader is outside of.
fn leads_its_session() -> bool {
    // SAFETY: the call takes no pointer.
    u32::try_from(unsafe { libc::getsid(0) }) == Ok(std::process::id())
}
