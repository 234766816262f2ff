//! How a team's ranks set their GPUs up together, and how they part.

use std::cell::RefCell;
use std::sync::Arc;

use comm_core::internal::agreement::{Call, Signature};
use comm_core::internal::{OuterCall, Watch};
use comm_core::{Error, Result, Team};

use super::agreement::{agree, gather, on_all};
use super::launcher::Launcher;
use super::peers::{Peers, Route};
use super::service::Service;
use super::sharing::Sharing;
use super::stragglers::Stragglers;
use super::stream_state::StreamStates;
use super::waits::{Awaited, Wait};
use super::watcher::Watcher;
use super::{Gpu, Health, Kernels, PerDevice, Submission};
use crate::Device;
use crate::collective::Pool;
use crate::driver::{Memory, choose};
use crate::heap::{Block, Heap, Site};
use crate::kernels::{self, Peer, Status};
use crate::local::{Allocation, CAPTURED, Horizon, is_any_captured};
use crate::staging::{Handler, HostCollectives, Staging};

const NEW: Call = Call::NewGpu;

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
            let status = Allocation::new(&device, size_of::<Status>() + team.size() * 8, Memory::Pinned)?;
            let table = Allocation::new(&device, team.size() * size_of::<Peer>(), Memory::Device)?;
            let (per_device, sharing) = (PerDevice::get(&device)?, Sharing::join(&watch, &device));
            Ok((device.urgent_stream()?, Kernels::load(&device)?, status, table, per_device, sharing, device))
        };
        let (control, mut kernels, status, table, per_device, sharing, device) = agree(&team, NEW, local())?;
        let health = Arc::new(Health::new(&team, watch, status));

        let mut peers = Peers::exchange(&team, &device, &settings)?;
        let mut heap = Heap::begin(&team, &mut peers, &control)?;
        peers.warn_of_staging(&team)?;
        let is_mapped = on_all(&team, peers.by(Route::Staged).next().is_none())?;
        let site = Site { team: &team, peers: &peers, control: &control, settle: &|| Ok(()) };
        let pool = Pool::new(&mut heap, &site, is_mapped)?;
        let peer_entries = peer_entries(&team, &peers, &pool.work)?;
        let on_node = team.topology().ranks_on(team.topology().node());
        kernels.team = kernels::Team {
            rank: team.rank() as u32,
            size: team.size() as u32,
            local_rank: on_node.iter().take_while(|&&rank| rank != team.rank()).count() as u32,
            local_size: on_node.len() as u32,
            work: pool.work.address(team.rank()),
            peers: table.start(),
            status: health.status(),
            requests: per_device.requests.address(),
            call: 0,
        };

        let (kernels, states) = (Arc::new(kernels), Arc::new(StreamStates::new(!is_mapped)));
        let (for_collectives, for_proxy) =
            (team.duplicate()?, (!is_mapped).then(|| team.duplicate()).transpose()?);
        let memory = || {
            control.set_up(&table, &peer_entries)?;
            states.prepare_control(control.activity())?;
            per_device.add_team(&health, &states)?;
            let launcher = Launcher {
                health: health.clone(),
                per_device: per_device.clone(),
                states: states.clone(),
                kernels: kernels.clone(),
                directory: heap.directory().clone(),
                busy_since: Arc::default(),
                stream: device.urgent_stream()?,
                word: Allocation::new(&device, 8, Memory::Pinned)?,
            };
            Ok((launcher, (!is_mapped).then(|| Handler::allocate(&device).map(Arc::new)).transpose()?))
        };
        let (launcher, handler_buffers) = agree(&team, NEW, memory())?;
        let threads = || {
            let watcher = Watcher {
                health: health.clone(),
                per_device: per_device.clone(),
                states: states.clone(),
                launcher: launcher.busy_since.clone(),
            };
            let stragglers = Stragglers::new(team.rank(), peers.by(Route::Staged).collect());
            let launcher = Service::start("unicomm launch", |stop| launcher.run(stop))?;
            let handler = handler_buffers.clone().map(|buffers| Handler {
                health: health.clone(),
                per_device: per_device.clone(),
                directory: heap.directory().clone(),
                team: kernels.team,
                lock: peer_entries[team.rank()].lock,
                buffers,
                launcher: launcher.thread(),
                progress: Default::default(),
            });
            Ok((
                for_proxy.zip(handler).map(|(team, handler)| Staging::start(team, handler)).transpose()?,
                HostCollectives::start(for_collectives, &health)?,
                Service::start("unicomm gpu", |stop| watcher.run(stragglers, stop))?,
                launcher,
            ))
        };
        let (staging, host_collectives, watcher, launcher) = agree(&team, NEW, threads())?;
        Ok(Self {
            watcher,
            staging,
            host_collectives,
            launcher,
            _handler_buffers: handler_buffers,
            team,
            health,
            device,
            peers,
            heap: RefCell::new(heap),
            pool,
            kernels,
            control,
            states,
            per_device,
            sharing,
            peer_entries,
            _peer_table: table,
        })
    }

    /// Waits for the work that is queued on this GPU, and ends the team's use of it once all ranks have
    /// called this. Symmetric arrays that are still held become local memory.
    #[track_caller]
    pub fn finalize(mut self) -> Result<()> {
        let _call = OuterCall::here();
        self.health.check()?;
        self.state_of("finalize", &self.control)?;
        let captured = is_any_captured(&self.device).then(|| Error::invalid("finalize", CAPTURED));
        self.announce(Signature::new(Call::Finalize), None, captured.map_or(Ok(()), Err))?;
        self.control.wait_for(|| Ok(!self.states.is_any_busy()))?;
        self.settle()?;
        self.team.barrier()?;

        // The threads' teams last until no rank's threads can miss them.
        let _teams = (self.staging.as_mut().map(Staging::finish), self.host_collectives.finish());
        self.launcher.finish();
        let closed = Horizon::now(&self.device)
            .map(|horizon| horizon.wait())
            .and_then(|()| self.heap.borrow().close());
        self.watcher.finish();
        agree(&self.team, Call::Finalize, closed)?;
        self.heap.borrow().set_free();
        Ok(())
    }

    /// Waits until the staged puts whose streams have passed them have landed.
    pub(crate) fn settle(&self) -> Result<()> {
        let Some(staging) = &self.staging else { return Ok(()) };
        // The host waits, since a wait on an urgent stream could block the queue of the launcher thread's.
        let state = self.state_of("alloc", &self.control)?;
        let (call, mut step) =
            (Submission::new(self, Wait::here("alloc", Awaited::Unmapped), state, &self.control), 0);
        call.run(|| staging.flush(&call).map(|flush| step = flush))?;
        self.control.wait_for(|| Ok(call.state.done() >= step && self.control.is_done()?))
    }
}

/// How kernels reach each rank, given the team's work space. Collective.
fn peer_entries(team: &Team, peers: &Peers, work: &Block) -> Result<Vec<Peer>> {
    let needs_lock = gather(team, u8::from(peers.needs_lock()))?;
    let entries = peers.paths.iter().zip(needs_lock).enumerate().map(|(rank, (path, needs_lock))| {
        let work = work.address(rank);
        let lock =
            if work != 0 && needs_lock != 0 { work + kernels::lock_row(team.size()) as u64 } else { 0 };
        Peer { work, flush: path.flush, lock, has_atomics: path.has_atomics.into() }
    });
    Ok(entries.collect())
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if self.states.is_any_busy() || std::thread::panicking() {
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
