//! How a team's ranks set their GPUs up together, and how they part.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use comm_core::internal::agreement::{Call, Signature};
use comm_core::internal::{OuterCall, Watch};
use comm_core::{Choice, Error, Result, Team};

use super::agreement::{agree, gather, on_all};
use super::launcher::Launcher;
use super::peers::{Peers, Route};
use super::service::Service;
use super::sharing::Sharing;
use super::stragglers::Stragglers;
use super::stream_state::StreamStates;
use super::waits::{Awaited, Wait};
use super::watcher::Watcher;
use super::{Gpu, Health, Kernels, PerDevice};
use crate::Device;
use crate::collective::{Across, Clique, Order, Tree};
use crate::driver::{Memory, choose};
use crate::heap::{Block, Heap, Site, Use};
use crate::kernels::{self, Peer, work_bytes};
use crate::local::{Allocation, CAPTURED, Horizon, is_any_captured};
use crate::nccl::Communicator;
use crate::pause::Pause;
use crate::staging::{Exchange, Handler, Requester, Staging};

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
            let (status, control) = (Health::allocate(&device, team.size())?, device.urgent_stream()?);
            let (per_device, sharing) = (PerDevice::get(&device)?, Sharing::join(&watch, &device));
            Ok((Kernels::load(&control)?, control, status, per_device, sharing, device))
        };
        let (mut kernels, control, status, per_device, sharing, device) = agree(&team, NEW, local())?;
        let health = Arc::new(Health::new(&team, watch, status));

        let mut peers = Peers::exchange(&team, &device, &settings)?;
        let mut heap = Heap::begin(&team, &mut peers, &control)?;
        peers.warn_of_staging(&team)?;
        let is_mapped = on_all(&team, peers.by(Route::Staged).next().is_none())?;
        let (tree, me) = (Tree::exchange(&team, &peers)?, team.rank());
        let site = Site { team: &team, peers: &peers, control: &control, settle: &|| Ok(()) };
        let work = heap.take(&site, work_bytes(team.size()), Use::Flags)?;
        let across_bytes = (!tree.is_one_clique()).then(|| Across::bytes(&tree));
        let clique =
            Clique::new(&mut heap, &site, &health, (tree.clique_of(me).to_vec(), tree.lanes), across_bytes)?;
        let nccl = if tree.is_one_clique() { None } else { connect(&team, &device, &peers, &health)? };
        let peer_entries = peer_entries(&team, &peers, &work)?;
        let table = agree(&team, NEW, control.table(&peer_entries))?;
        let on_node = team.topology().ranks_on(team.topology().node());
        kernels.team = kernels::Team {
            rank: me as u32,
            size: team.size() as u32,
            local_rank: on_node.iter().take_while(|&&rank| rank != me).count() as u32,
            local_size: on_node.len() as u32,
            work: work.address(me),
            peers: table.start(),
            status: health.status.start(),
            requests: per_device.requests.address(),
            ..kernels.team
        };

        let (kernels, states) = (Arc::new(kernels), Arc::new(StreamStates::new(!is_mapped)));
        let has_exchange = !tree.is_one_clique() || peers.share_a_queue;
        let duplicate = |is_needed: bool| is_needed.then(|| team.duplicate()).transpose();
        let (for_proxy, for_exchange) =
            (duplicate(!is_mapped)?, duplicate(has_exchange)?.zip(duplicate(has_exchange)?));
        let memory = || {
            let agreements = device.own_stream()?;
            [&control, &agreements].iter().try_for_each(|stream| states.prepare_own(stream.activity()))?;
            per_device.add_team(&health, &states)?;
            let launcher = Launcher {
                health: health.clone(),
                per_device: per_device.clone(),
                states: states.clone(),
                kernels: kernels.clone(),
                directory: heap.directory().clone(),
                busy_since: Arc::default(),
                stream: device.urgent_stream()?,
                members: clique.ranks.clone(),
                words: Allocation::new(&device, 8 * clique.ranks.len(), Memory::Pinned)?,
            };
            let buffers = |is_needed: bool| is_needed.then(|| Requester::allocate(&device)).transpose();
            let buffers = [buffers(!is_mapped)?, buffers(has_exchange && nccl.is_none())?];
            let across = across_bytes.map(|_| Across::new(&tree, me, &clique, &control)).transpose()?;
            Ok((launcher, buffers, agreements, across, Order::new(&device)?))
        };
        let (launcher, request_buffers, agreements, across, order) = agree(&team, NEW, memory())?;
        let threads = || {
            let watcher = Watcher {
                health: health.clone(),
                per_device: per_device.clone(),
                states: states.clone(),
                launcher: launcher.busy_since.clone(),
            };
            let stragglers = Stragglers::new(me, peers.by(Route::Staged).collect());
            let launcher = Service::start("unicomm launch", |stop| launcher.run(stop))?;
            let requester = |buffers| Requester {
                health: health.clone(),
                per_device: per_device.clone(),
                team: kernels.team,
                buffers,
                launcher: launcher.thread(),
            };
            let [of_proxy, of_exchange] = request_buffers.clone().map(|buffers| buffers.map(requester));
            let handler =
                of_proxy.map(|it| Handler::new(it, heap.directory().clone(), peer_entries[me].lock));
            Ok((
                for_proxy.zip(handler).map(|(team, handler)| Staging::start(team, handler)).transpose()?,
                for_exchange.map(|teams| Exchange::new(teams, &health, of_exchange)).transpose()?,
                Service::start("unicomm gpu", |stop| watcher.run(stragglers, stop))?,
                launcher,
            ))
        };
        let (staging, exchange, watcher, launcher) = agree(&team, NEW, threads())?;
        let gpu = Self {
            watcher,
            staging,
            exchange,
            launcher,
            _request_buffers: request_buffers,
            nccl,
            team,
            health,
            device,
            peers,
            heap: RefCell::new(heap),
            _work: work,
            clique,
            across,
            order,
            is_captured: Cell::new(false),
            kernels,
            control,
            agreements,
            states,
            per_device,
            sharing,
            peer_entries,
            _peer_table: table,
        };
        gpu.connect_tree().map_err(|error| gpu.health.check().err().unwrap_or(error))?;
        Ok(gpu)
    }

    /// Waits for the work that is queued on this GPU, and ends the team's use of it once all ranks have
    /// called this. Symmetric arrays that are still held become local memory.
    #[track_caller]
    pub fn finalize(mut self) -> Result<()> {
        const CALL: Call = Call::Finalize;
        let _call = OuterCall::here();
        self.health.check()?;
        self.attach(CALL.name(), &self.control)?;
        let drained = match is_any_captured(&self.device) {
            true => Err(Error::invalid(CALL.name(), CAPTURED)),
            false => self.control.wait_for(|| Ok(!self.states.is_any_busy())),
        };
        self.begin_on_host(CALL, Signature::new(CALL), drained)?;
        self.settle()?;
        self.team.barrier()?;

        // The threads' teams last until no rank's threads can miss them.
        let _teams =
            (self.staging.as_mut().map(Staging::finish), self.exchange.as_mut().map(Exchange::finish));
        self.launcher.finish();
        let closed = self.end_graphs().and_then(|()| Horizon::now(&self.device)).and_then(|horizon| {
            horizon.wait();
            let began = Pause::new();
            self.nccl
                .take()
                .map_or(Ok(()), |nccl| nccl.finalize(&|| self.health.note_host_wait(began.waited())))?;
            self.heap.borrow_mut().close()
        });
        self.watcher.finish();
        agree(&self.team, CALL, closed)?;
        self.heap.borrow_mut().set_free();
        Ok(())
    }

    /// Waits until the staged puts whose streams have passed them have landed.
    pub(crate) fn settle(&self) -> Result<()> {
        let Some(staging) = &self.staging else { return Ok(()) };
        // The host waits, since a wait on an urgent stream could block the queue of the launcher thread's.
        let call = self.attach("alloc", &self.control)?.waiting(Wait::here("alloc", Awaited::Unmapped));
        let mut step = 0;
        call.run(|| staging.flush(&call).map(|flush| step = flush))?;
        self.control.wait_for(|| Ok(call.state.done() >= step && self.control.is_done()?))
    }
}

/// Starts NCCL for a team of several cliques, if it can and should be used. Collective.
fn connect(team: &Team, device: &Device, peers: &Peers, health: &Health) -> Result<Option<Communicator>> {
    let is_wanted = team.topology().node_count() > 1 || health.settings().gpu_nccl == Choice::On;
    let obstacle = match peers.share_a_device {
        true => Some("some ranks of the team share a GPU"),
        false => (!is_wanted).then_some("the team is on one node"),
    };
    let nccl = Communicator::connect(team, device, health.settings(), obstacle)?;
    nccl.iter().for_each(|nccl| _ = health.nccl.set(nccl.monitor()));
    Ok(nccl)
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
        _ = self.end_graphs();
        // Kernels on streams that this team has not been told of would spin for ever.
        self.health.abort_spins();
    }
}
