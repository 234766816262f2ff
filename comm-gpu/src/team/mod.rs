//! A team's GPUs, as one of its ranks sees them.

pub(crate) mod agreement;
mod graphs;
mod health;
mod launch;
mod launcher;
mod life;
mod one_sided;
pub(crate) mod peers;
mod per_device;
pub(crate) mod service;
mod sharing;
mod stragglers;
pub(crate) mod stream_state;
mod submission;
pub(crate) mod waits;
pub(crate) mod watcher;

use std::cell::{Cell, RefCell};
use std::fmt;
use std::sync::Arc;

use comm_core::{Choice, Error, Result, Team};

pub(crate) use self::graphs::Replays;
pub(crate) use self::health::Health;
pub(crate) use self::launch::Kernels;
pub use self::launch::{KernelTeam, Module};
use self::peers::{Peers, Route};
pub(crate) use self::per_device::PerDevice;
use self::service::Service;
use self::sharing::Sharing;
use self::stream_state::StreamStates;
pub(crate) use self::submission::Submission;
use crate::collective::{Across, Clique, Order};
use crate::heap::{Block, Heap};
use crate::kernels::Peer;
use crate::local::Allocation;
use crate::nccl::Communicator;
use crate::staging::{Exchange, Staging};
use crate::{Device, Stream};

/// The verbs of a [`Team`] for arrays in GPU memory.
///
/// Each call queues its work on a [`Stream`] and returns. Errors that arise later, such as a lost rank or
/// a [`Mismatch`](Error::Mismatch), come from [`Stream::synchronize`] and from the next call. All ranks must call
/// the collectives in the same order, with arguments that agree. A rank's collectives, sends and receives run in
/// the order of the calls, whatever their streams.
///
/// It can move to another thread but not be shared. End it with [`finalize`](Self::finalize). Dropping it
/// instead waits for no other rank, but ends their waits with [`Error::PeerLost`], and memory that they have
/// mapped stays allocated until they have dropped theirs.
pub struct Gpu {
    // The threads come first, so that they stop before what they use is dropped. The launcher thread is the last of
    // them, since it sees to what the proxy thread has posted.
    watcher: Service<()>,
    pub(crate) staging: Option<Staging>,
    /// It is there unless kernels do all of every collective and message.
    pub(crate) exchange: Option<Exchange>,
    launcher: Service<()>,
    _request_buffers: [Option<Arc<Allocation>>; 2],
    pub(crate) nccl: Option<Communicator>,
    pub(crate) team: Team,
    pub(crate) health: Arc<Health>,
    pub(crate) device: Device,
    pub(crate) peers: Peers,
    pub(crate) heap: RefCell<Heap>,
    /// The device header's work space.
    _work: Block,
    pub(crate) clique: Clique,
    /// It is there if the team has other cliques.
    pub(crate) across: Option<Across>,
    pub(crate) order: Order,
    is_captured: Cell<bool>,
    pub(crate) kernels: Arc<Kernels>,
    /// For setting memory up.
    pub(crate) control: Stream,
    /// For comparing the calls that have no stream. A wait on an urgent stream could block the launcher thread's.
    pub(crate) agreements: Stream,
    states: Arc<StreamStates>,
    per_device: Arc<PerDevice>,
    sharing: Sharing,
    /// How kernels reach each rank, here and on the device.
    peer_entries: Vec<Peer>,
    _peer_table: Allocation,
}

impl Gpu {
    /// This rank's number in the team.
    pub fn rank(&self) -> usize {
        self.team.rank()
    }

    /// The number of ranks in the team.
    pub fn size(&self) -> usize {
        self.team.size()
    }

    /// This rank's GPU, which makes streams and local arrays.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Whether that rank's memory is mapped here, so that kernels can reach it. The host's calls reach
    /// every rank, the others through pinned memory.
    pub fn is_mapped(&self, rank: usize) -> bool {
        self.peers.paths.get(rank).is_some_and(|path| path.route != Route::Staged)
    }

    /// Whether NCCL or RCCL carries the collectives and messages between nodes. Otherwise the hosts do.
    pub fn uses_nccl(&self) -> bool {
        self.nccl.is_some()
    }

    /// Reports what [`Stream::synchronize`] would, without waiting. A program that waits for its streams
    /// through the vendor's library calls this afterwards, before it trusts the results.
    pub fn check(&self) -> Result<()> {
        self.control.heed(self.control.is_done()).and_then(|_| self.health.verdict())
    }

    /// The job's settings.
    #[doc(hidden)]
    pub fn settings(&self) -> &comm_core::internal::Settings {
        self.health.settings()
    }

    pub(crate) fn check_rank(&self, operation: &'static str, role: &str, rank: usize) -> Result<()> {
        if rank < self.size() {
            return Ok(());
        }
        let detail = format!("the {role} is rank {rank}, but the team's ranks are 0 to {}", self.size() - 1);
        Err(Error::invalid(operation, detail))
    }

    /// Whether this rank should leave its GPU to others while it waits.
    pub(crate) fn shares_device(&self) -> bool {
        match self.settings().gpu_spin {
            Choice::Auto => self.peers.share_a_device || self.sharing.is_shared(&self.health.watch),
            spin => spin != Choice::On,
        }
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Gpu");
        fields.field("rank", &self.rank()).field("size", &self.size()).field("device", &self.device);
        fields.finish_non_exhaustive()
    }
}
