//! Times batches of rounds on two pinned ranks, and labels each with the placement of their cores.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use comm_bytes::internal::{Mapping, MemoryFile};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use unicomm::{Error, Result, Team};

use super::{BATCHES, Rounds};

/// Rounds are doubled until a batch takes this long, which hides the barriers at its ends.
pub(super) const SHORTEST_BATCH: Duration = Duration::from_millis(2);
/// A flag crosses in about 60 ns between cores that share a cache, and 250 ns between others.
const FAR_CROSSING: Duration = Duration::from_nanos(140);
const BOUNCES: u32 = 500;
/// How long a rank spins on a flag before it takes its peer for lost.
const PATIENCE: Duration = Duration::from_secs(60);

/// How the two ranks' cores lie to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Placement {
    /// They share a cache.
    Near,
    /// They share none.
    Far,
}

impl Placement {
    /// Both placements.
    pub const ALL: [Self; 2] = [Self::Near, Self::Far];

    /// Its name in results, and in the peers' programs.
    pub fn name(self) -> &'static str {
        match self {
            Self::Near => "near",
            Self::Far => "far",
        }
    }

    /// The placement with this [`name`](Self::name).
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|placement| placement.name() == name)
    }
}

/// Rounds that were timed together, under one placement. Both ranks get the same.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Batch {
    /// The placement before and after them.
    pub placement: Placement,
    /// How many there were.
    pub rounds: u64,
    /// How long they took in all.
    pub elapsed: Duration,
}

/// One rank's end of the timer. Every method is collective.
///
/// The ranks meet through a page of their own, so that the library under test is not also the clock.
#[derive(Debug)]
pub struct Harness {
    page: Mapping,
    /// Carries nothing. A long spin asks it whether the peer is still there.
    watch: Team,
    me: usize,
    barriers: u64,
    bounces: u64,
    tells_placements: bool,
}

impl Harness {
    /// Pins the calling thread to a core of its own, for good. The team must be two ranks on one node.
    pub fn start(team: &Team) -> Result<Self> {
        Self::on(team, 1, Path::new("/dev/shm"))
    }

    /// [`start`](Self::start) for ranks on two nodes that are namespaces of one machine, and share `directory`.
    pub fn across(team: &Team, directory: &Path) -> Result<Self> {
        Self::on(team, 2, directory)
    }

    fn on(team: &Team, wanted_nodes: usize, directory: &Path) -> Result<Self> {
        let (ranks, nodes) = (team.size(), team.topology().node_count());
        if (ranks, nodes) != (2, wanted_nodes) {
            let wanted = if wanted_nodes == 1 { "one node" } else { "two nodes" };
            let detail = format!("the team has {ranks} ranks on {nodes} nodes; start two ranks on {wanted}");
            return Err(Error::invalid("timing", detail));
        }
        pin(team)?;
        Ok(Self {
            page: share_page(team, directory)?,
            watch: team.duplicate()?,
            me: team.rank(),
            barriers: 0,
            bounces: 0,
            tells_placements: true,
        })
    }

    /// Takes the cores for near from now on, where they have one placement that is neither near nor far.
    pub fn pool_placements(&mut self) {
        self.tells_placements = false;
    }

    /// Warms up, chooses the number of rounds, and times a few batches of that many.
    pub fn measure(&mut self, work: &mut Rounds<'_>) -> Result<Vec<Batch>> {
        let rounds = self.calibrate(work)?;
        (0..BATCHES).filter_map(|_| self.batch(work, rounds).transpose()).collect()
    }

    /// Warms up, and finds how many rounds make a batch.
    pub fn calibrate(&mut self, work: &mut Rounds<'_>) -> Result<u64> {
        let mut rounds = 2;
        self.time(|_| work.run(rounds))?;
        while self.time(|_| work.run(rounds))? < SHORTEST_BATCH {
            rounds *= 2;
        }
        Ok(rounds)
    }

    /// Times one batch, or gives `None` if the placement changed under it.
    pub fn batch(&mut self, work: &mut Rounds<'_>, rounds: u64) -> Result<Option<Batch>> {
        let placement = self.placement()?;
        let elapsed = self.elapsed(work, rounds)?;
        Ok((self.placement()? == placement).then_some(Batch { placement, rounds, elapsed }))
    }

    /// Bounces a flag to find out how the cores lie now.
    pub fn placement(&mut self) -> Result<Placement> {
        if !self.tells_placements {
            return Ok(Placement::Near);
        }
        Ok(if self.crossing()? > FAR_CROSSING.as_secs_f64() { Placement::Far } else { Placement::Near })
    }

    pub(super) fn elapsed(&mut self, work: &mut Rounds<'_>, rounds: u64) -> Result<Duration> {
        self.time(|_| work.run(rounds))
    }

    /// The seconds that a flag now takes from one core to the other.
    pub(super) fn crossing(&mut self) -> Result<f64> {
        let (me, before) = (self.me, self.bounces);
        self.bounces += u64::from(BOUNCES);
        let elapsed = self.time(|harness| {
            let (ball, watch) = (&harness.control().ball, &harness.watch);
            for count in before + 1..before + 1 + u64::from(BOUNCES) {
                if me == 0 {
                    ball[1].post(count);
                    ball[0].reach(count, 1, watch)?;
                } else {
                    ball[1].reach(count, 0, watch)?;
                    ball[0].post(count);
                }
            }
            Ok(())
        })?;
        Ok(elapsed.as_secs_f64() / f64::from(2 * BOUNCES))
    }

    /// The time on rank 0's clock from when both ranks start `work` until both have finished it.
    fn time(&mut self, work: impl FnOnce(&Self) -> Result<()>) -> Result<Duration> {
        self.meet()?;
        let start = Instant::now();
        work(self)?;
        self.meet()?;
        // Relaxed: the barriers on either side order this store and the load below.
        if self.me == 0 {
            self.control().nanoseconds.store(start.elapsed().as_nanos() as u64, Ordering::Relaxed);
        }
        self.meet()?;
        Ok(Duration::from_nanos(self.control().nanoseconds.load(Ordering::Relaxed)))
    }

    fn meet(&mut self) -> Result<()> {
        self.barriers += 1;
        let (arrived, peer) = (&self.control().arrived, 1 - self.me);
        arrived[self.me].post(self.barriers);
        arrived[peer].reach(self.barriers, peer, &self.watch)
    }

    fn control(&self) -> &Control {
        // SAFETY: the mapping is page-aligned, holds a `Control`, began as zeros, and is used only
        // through these atomics.
        unsafe { self.page.start().cast().as_ref() }
    }
}

#[repr(C)]
struct Control {
    arrived: [Flag; 2],
    ball: [Flag; 2],
    nanoseconds: AtomicU64,
}

/// A growing count with one writer. It has two cache lines, because processors fetch them in pairs.
#[repr(align(128))]
struct Flag(AtomicU64);

impl Flag {
    fn post(&self, count: u64) {
        // Release: pairs with the load in `reach`.
        self.0.store(count, Ordering::Release);
    }

    /// Spins without a pause instruction, which would take as long as the crossing that is measured.
    fn reach(&self, count: u64, writer: usize, watch: &Team) -> Result<()> {
        let mut since = None;
        // Acquire: pairs with the store in `post`.
        while !(0..1 << 24).any(|_| self.0.load(Ordering::Acquire) >= count) {
            watch.try_probe::<u8>(writer, 0)?;
            if since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                let detail = format!("timing: rank {writer} has not answered for {PATIENCE:?}");
                return Err(Error::timeout(PATIENCE, vec![writer], detail));
            }
        }
        Ok(())
    }
}

/// The cores on which the calling thread may run.
pub fn allowed_cores() -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(None).map_err(|cause| Error::system("read the allowed cores", cause))?;
    Ok((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect())
}

/// Takes one of the allowed cores by rank, which also suits ranks that their launcher has bound.
fn pin(team: &Team) -> Result<()> {
    let allowed = allowed_cores()?;
    let core = allowed[team.rank() % allowed.len()];
    let mut cores = [0; 2];
    team.all_gather(&[core], &mut cores)?;
    if cores[0] == cores[1] {
        return Err(Error::invalid("timing", format!("both ranks are on core {core}; allow them one each")));
    }
    let mut only = CpuSet::new();
    only.set(core);
    sched_setaffinity(None, &only).map_err(|cause| Error::system(format!("move to core {core}"), cause))
}

/// Maps one zeroed page on both ranks, through a file that is gone again when this returns.
fn share_page(team: &Team, directory: &Path) -> Result<Mapping> {
    let failed = |cause| Error::system(format!("share a page through {}", directory.display()), cause);
    let len = size_of::<Control>();
    let file = if team.rank() == 0 {
        let named = tempfile::NamedTempFile::new_in(directory).map_err(failed)?;
        named.as_file().set_len(len as u64).map_err(failed)?;
        team.send(named.path().as_os_str().as_bytes(), 1, 0)?;
        team.barrier()?;
        named.into_file()
    } else {
        let (path, _) = team.recv_vec::<u8>(0, 0)?;
        let file = File::options().read(true).write(true).open(OsStr::from_bytes(&path)).map_err(failed)?;
        team.barrier()?;
        file
    };
    MemoryFile::from(OwnedFd::from(file)).map(0, len, align_of::<Control>()).map_err(failed)
}
