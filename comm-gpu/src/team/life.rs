//! How a team's ranks set their GPUs up together, and how they part.

use std::cell::RefCell;
use std::sync::Arc;

use comm_core::internal::{OuterCall, Watch};
use comm_core::{Choice, Error, Result, Team};

use super::agreement::{agree, on_all};
use super::peers::{Peers, Route};
use super::roll::Roll;
use super::service::Service;
use super::watcher::Watcher;
use super::{Gpu, Health, Kernels};
use crate::Device;
use crate::collective::{Call, Kind, Pool};
use crate::driver::{Memory, Until, choose};
use crate::heap::{Heap, Site};
use crate::kernels::{self, Peer, Status};
use crate::local::{Allocation, Horizon};
use crate::staging::Staging;
use crate::tracker::lock;

const NEW: &str = "Gpu::new";

impl Gpu {
    /// Opens a GPU on every rank of `team`, and maps their memory where it can. Collective.
    ///
    /// The job's ranks on a node take the devices that they can see in turn, unless `UNICOMM_GPU_DEVICE`
    /// names one. If any rank has no GPU, all get an error, and `team` stays usable.
    #[track_caller]
    pub fn new(team: &Team) -> Result<Self> {
        Self::open(team, None)
    }

    /// Like [`new`](Self::new), on the device that this rank sees as `number`.
    #[track_caller]
    pub fn with_device(team: &Team, number: usize) -> Result<Self> {
        Self::open(team, Some(number))
    }

    #[track_caller]
    fn open(parent: &Team, number: Option<usize>) -> Result<Self> {
        let _call = OuterCall::here();
        let team = parent.duplicate()?;
        let watch = Watch::new(&team);
        let settings = watch.settings().clone();
        let local = || {
            let driver = choose(&settings)?;
            let number =
                number.or(settings.gpu_device).unwrap_or(watch.place_on_node() % driver.devices().len());
            let device = Device::on(driver, number)?;
            let status = Allocation::new(&device, size_of::<Status>(), Memory::Pinned)?;
            let table = Allocation::new(&device, team.size() * size_of::<Peer>(), Memory::Device)?;
            Ok((device.urgent_stream()?, Kernels::load(&device)?, status, table, device))
        };
        let (control, mut kernels, status, table, device) = agree(&team, NEW, local())?;
        let health = Arc::new(Health::new(&team, watch, status));

        let mut peers = Peers::meet(&team, &device, &settings)?;
        let mut heap = Heap::begin(&team, &mut peers, &control, settings.gpu_map == Choice::On)?;
        let is_mapped = on_all(&team, !peers.routes.contains(&Route::Staged))?;
        let site = Site { team: &team, peers: &peers, control: &control, settle: &|| Ok(()) };
        let pool = Pool::new(&mut heap, &site, is_mapped, settings.timeout.is_some())?;

        let peer = |rank| Peer { work: pool.work.address(rank), flush: peers.flushes[rank] };
        let entries: Vec<_> = (0..team.size()).map(peer).collect();
        kernels.team = kernels::Team {
            rank: team.rank() as u32,
            size: team.size() as u32,
            work: pool.work.address(team.rank()),
            peers: table.start(),
            status: health.status(),
        };
        let (kernels, lanes) = (Arc::new(kernels), Arc::default());
        let teams = if is_mapped { None } else { Some([team.duplicate()?, team.duplicate()?]) };
        let threads = || {
            if !peers.spins || !is_mapped {
                // A driver that lacks stream waits should say so now, and on every rank.
                // SAFETY: that is a word of the heap, and any value ends the wait.
                unsafe {
                    device.enter()?.wait_value(
                        pool.arrivals(team.rank()).start,
                        Until::AtLeast,
                        0,
                        control.raw(),
                    )
                }?;
            }
            control.set_up(&table, &entries)?;
            let watcher = Watcher {
                health: health.clone(),
                lanes: Arc::clone(&lanes),
                stream: device.urgent_stream()?,
                word: Allocation::new(&device, 8, Memory::Pinned)?,
                arrivals: pool.arrivals(team.rank()),
                roll: Roll::new(&device, team.rank(), &peers, &pool)?,
            };
            let staging =
                teams.map(|teams| Staging::start(teams, &device, &health, heap.directory(), &kernels));
            Ok((staging.transpose()?, Service::start("unicomm gpu", |stop| watcher.run(stop))?))
        };
        let (staging, watcher) = agree(&team, NEW, threads())?;
        let heap = RefCell::new(heap);
        Ok(Self {
            watcher,
            staging,
            team,
            health,
            device,
            peers,
            heap,
            pool,
            kernels,
            control,
            lanes,
            _peer_table: table,
        })
    }

    /// Waits for the work that is queued on this GPU, and ends the team's use of it once all ranks have
    /// called this. Symmetric arrays that are still held become local memory.
    #[track_caller]
    pub fn finalize(mut self) -> Result<()> {
        let _call = OuterCall::here();
        let (lanes, control) = (lock(&self.lanes).clone(), self.control.clone());
        self.health.check()?;
        self.lane("finalize", &control)?;
        self.announce(Call::new(Kind::Finalize), Ok(()))?;
        control.wait_for(|| Ok(!lanes.iter().any(|lane| lane.is_busy())))?;
        self.settle()?;
        self.team.barrier()?;

        // The threads' teams last until no rank's threads can miss them.
        let _teams = self.staging.as_mut().map(Staging::finish);
        let closed = Horizon::now(&self.device)
            .map(|horizon| horizon.wait())
            .and_then(|()| self.heap.borrow().close());
        self.watcher.finish();
        agree(&self.team, "finalize", closed)?;
        self.heap.borrow().set_free();
        Ok(())
    }

    /// Waits until the staged puts whose streams have passed them have landed.
    pub(crate) fn settle(&self) -> Result<()> {
        let Some(staging) = &self.staging else { return Ok(()) };
        // The host waits, since a wait on an urgent stream could block the queue of the courier's.
        let lane = self.lane("alloc", &self.control)?;
        let step = staging.flush(&lane, &self.control).map_err(|error| self.health.fail(error))?;
        self.control.wait_for(|| Ok(lane.done() >= step && self.control.is_done()?))
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let is_busy = lock(&self.lanes).iter().any(|lane| lane.is_busy());
        if is_busy || std::thread::panicking() {
            let detail = format!(
                "rank {} dropped its Gpu while work was queued; finalize it, or quiet and synchronize first",
                self.rank()
            );
            self.health.fail(Error::unusable(detail));
        } else if !self.health.has_failed() && !self.health.has_fault() {
            self.health.end_well();
        }
        // Kernels on streams that this team has not been told of would spin for ever.
        self.health.abort_spins();
    }
}
