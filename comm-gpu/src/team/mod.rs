//! A team's GPUs, as one of its ranks sees them.

pub(crate) mod agreement;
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

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;

use comm_core::{Choice, Error, Result, Team};

pub(crate) use self::health::Health;
pub(crate) use self::launch::Kernels;
pub use self::launch::{KernelTeam, Module};
use self::peers::{Peers, Route};
pub(crate) use self::per_device::PerDevice;
use self::service::Service;
use self::sharing::Sharing;
use self::stream_state::{StreamState, StreamStates};
pub(crate) use self::submission::Submission;
use crate::collective::Pool;
use crate::heap::Heap;
use crate::kernels::Peer;
use crate::local::Allocation;
use crate::staging::{HostCollectives, Staging};
use crate::{Device, Stream};

/// The verbs of a [`Team`] for arrays in GPU memory.
///
/// Each call queues its work on a [`Stream`] and returns. Errors that arise later, such as a lost rank, come
/// from [`Stream::synchronize`] and from the next call. All ranks must call the collectives in the same
/// order, with arguments that agree. A collective returns once every rank has called it.
///
/// It can move to another thread but not be shared. End it with [`finalize`](Self::finalize). Dropping it
/// instead waits for no other rank, but ends their waits with [`Error::PeerLost`], and memory that they have
/// mapped stays allocated until they have dropped theirs.
pub struct Gpu {
    // The threads come first, so that they stop before what they use is dropped. The launcher thread is the last of
    // them, since it sees to what the proxy thread has posted.
    watcher: Service<()>,
    pub(crate) staging: Option<Staging>,
    pub(crate) host_collectives: HostCollectives,
    launcher: Service<()>,
    _handler_buffers: Option<Arc<Allocation>>,
    pub(crate) team: Team,
    pub(crate) health: Arc<Health>,
    pub(crate) device: Device,
    pub(crate) peers: Peers,
    pub(crate) heap: RefCell<Heap>,
    pub(crate) pool: Pool,
    pub(crate) kernels: Arc<Kernels>,
    /// For setting memory up.
    pub(crate) control: Stream,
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

    /// This team's state for a stream, which must be on its device and not be captured.
    pub(crate) fn state_of(&self, operation: &'static str, stream: &Stream) -> Result<Arc<StreamState>> {
        stream.check_device(operation, &self.device)?;
        stream.refuse_capture(operation)?;
        let (state, is_first_use) = self.states.take(stream.activity())?;
        if is_first_use {
            stream.serve(&self.health);
        }
        Ok(state)
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Gpu");
        fields.field("rank", &self.rank()).field("size", &self.size()).field("device", &self.device);
        fields.finish_non_exhaustive()
    }
}
