//! Which GPU each rank has, and how this rank reaches it.

use std::hash::{BuildHasher, RandomState};
use std::sync::{LazyLock, Once};

use bytemuck::{Pod, Zeroable};
use comm_core::internal::agreement::Call;
use comm_core::internal::{Settings, warn};
use comm_core::{Choice, Error, Op, Result, Team};

use super::agreement::{agree, gather};
use crate::Device;
use crate::driver::{Access, Address, RawContext};
use crate::kernels::Kernel;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Route {
    /// The rank is this one, or another thread of this process. Its addresses hold here.
    Direct,
    /// Its memory is mapped through IPC handles.
    Mapped,
    /// Data goes through pinned memory and the team.
    #[default]
    Staged,
}

/// How this rank reaches another.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Path {
    pub(crate) route: Route,
    /// The register that flushes its GPU's host data path, or 0.
    pub(crate) flush: Address,
    pub(crate) has_atomics: bool,
}

#[derive(Debug)]
pub(crate) struct Peers {
    pub(crate) paths: Vec<Path>,
    /// Whether any ranks of the team have the same GPU.
    pub(crate) share_a_device: bool,
    /// Whether any are threads of one process with the same GPU, whose streams can then block each other.
    pub(crate) share_a_queue: bool,
    /// The [`Kernel::resident_bytes`] of the team's smallest GPU.
    pub(crate) resident_bytes: usize,
    /// Whether the user has asked for mapping, so that a refusal by the driver is an error.
    must_map: bool,
    /// Why this rank stages inside its node, if it knows and the user has not asked for that.
    reason: Option<String>,
}

/// What each rank tells the others.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Endpoint {
    uuid: [u8; 16],
    process: u64,
    context: u64,
    vendor: u64,
    map: u64,
    spin: u64,
    multiprocessors: u64,
    has_flush_register: u64,
}

/// Process ids repeat between nodes and containers, so each process draws a number.
fn this_process() -> u64 {
    static RANDOM: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    RANDOM.hash_one(std::process::id())
}

fn has_repeats<K: Ord>(all: &[Endpoint], key: impl Fn(&Endpoint) -> K) -> bool {
    all.iter().map(key).collect::<std::collections::BTreeSet<_>>().len() < all.len()
}

impl Peers {
    /// Collective. The paths are only plans until a first segment has been mapped.
    pub(super) fn exchange(team: &Team, device: &Device, settings: &Settings) -> Result<Self> {
        let mine = Endpoint {
            uuid: device.info().uuid,
            process: this_process(),
            context: device.context().0 as u64,
            vendor: device.vendor() as u64,
            map: settings.gpu_map as u64,
            spin: settings.gpu_spin as u64,
            multiprocessors: device.info().multiprocessors as u64,
            has_flush_register: device.driver().flush_register(device.number()).is_some().into(),
        };
        let all = gather(team, mine)?;
        if let Some(rank) = all.iter().position(|other| other.spin != all[0].spin) {
            return Err(Error::mismatch(format!(
                "ranks 0 and {rank} have different values of UNICOMM_GPU_SPIN"
            )));
        }
        let mut peers = Self {
            paths: vec![Path::default(); team.size()],
            share_a_device: has_repeats(&all, |other| other.uuid),
            share_a_queue: has_repeats(&all, |other| (other.process, other.uuid)),
            resident_bytes: Kernel::resident_bytes(
                all.iter().map(|it| it.multiprocessors).min().unwrap_or(0) as usize,
            ),
            must_map: settings.gpu_map == Choice::On,
            reason: None,
        };
        peers.paths[team.rank()] = Path { route: Route::Direct, flush: 0, has_atomics: true };
        let on_node = team.topology().ranks_on(team.topology().node());
        let planned = on_node.iter().filter(|&&rank| rank != team.rank()).try_for_each(|&rank| {
            peers.plan(rank, device, &mine, &all[rank]).or_else(|error| peers.fall_back(rank, error))
        });
        agree(team, Call::NewGpu, planned)?;
        peers.settle(team).map(|()| peers)
    }

    /// Chooses the path to a rank of this node. As in NCCL, a GPU that cannot be seen is simply tried.
    fn plan(&mut self, rank: usize, device: &Device, mine: &Endpoint, theirs: &Endpoint) -> Result<()> {
        if [mine.map, theirs.map].contains(&(Choice::Off as u64)) {
            return Ok(());
        }
        let driver = device.enter()?;
        let number = driver.devices().iter().position(|device| device.uuid == theirs.uuid);
        let access = match number {
            Some(number) if number == device.number() => Some(Access::Atomics),
            _ => number.map(|number| driver.access(device.number(), number)).transpose()?,
        };
        let obstacle = match access {
            _ if mine.vendor != theirs.vendor => Some("its GPU is of another vendor"),
            _ if self.must_map => None,
            Some(Access::None) => Some("the driver reports no peer access between the two GPUs"),
            None if theirs.has_flush_register != 0 => {
                Some("its GPU needs flushing after a write, for which it must be visible to both ranks")
            }
            _ => None,
        };
        if let Some(obstacle) = obstacle {
            self.record_obstacle(rank, obstacle);
            return Ok(());
        }
        let (is_sibling, has_atomics) = (mine.process == theirs.process, access == Some(Access::Atomics));
        if is_sibling && number != Some(device.number()) {
            // SAFETY: the other thread holds its device until the ranks have agreed on the outcome of this.
            unsafe { driver.enable_peer(RawContext(theirs.context as usize)) }?;
        }
        // Only writes over PCIe pass through the host data path, and AMD's other link has atomics.
        let flush =
            number.filter(|_| !has_atomics).and_then(|number| driver.flush_register(number)).unwrap_or(0);
        self.paths[rank] =
            Path { route: if is_sibling { Route::Direct } else { Route::Mapped }, flush, has_atomics };
        Ok(())
    }

    fn record_obstacle(&mut self, rank: usize, reason: impl std::fmt::Display) {
        self.reason.get_or_insert_with(|| {
            format!("rank {rank} of its team through the host, which is slow: {reason}")
        });
    }

    /// Stages a rank that the driver has refused to map, unless that must be an error.
    pub(crate) fn fall_back(&mut self, rank: usize, error: Error) -> Result<()> {
        self.paths[rank] = Path::default();
        self.record_obstacle(rank, &error);
        if self.must_map { Err(error) } else { Ok(()) }
    }

    /// Keeps only what works both ways. Collective.
    pub(crate) fn settle(&mut self, team: &Team) -> Result<()> {
        let offer = |path: &Path| [path.route != Route::Staged, path.has_atomics].map(u8::from);
        let (mine, mut theirs) = (Vec::from_iter(self.paths.iter().map(offer)), vec![[0; 2]; team.size()]);
        team.all_to_all(&mine, &mut theirs)?;
        for (path, [is_mapped, has_atomics]) in self.paths.iter_mut().zip(theirs) {
            path.has_atomics &= has_atomics != 0;
            if is_mapped == 0 {
                *path = Path::default();
            }
        }
        Ok(())
    }

    /// Has the first rank that knows a reason for staging inside a node give it, once in its life. Collective.
    pub(super) fn warn_of_staging(&self, team: &Team) -> Result<()> {
        static WARNED: Once = Once::new();
        let mut first = [if self.reason.is_some() { team.rank() } else { usize::MAX }];
        team.all_reduce(&mut first, Op::Min)?;
        if let Some(reason) = self.reason.as_ref().filter(|_| first == [team.rank()]) {
            WARNED.call_once(|| warn(format!("the GPU of rank {} reaches {reason}", team.rank())));
        }
        Ok(())
    }

    /// The ranks that this one reaches by a route.
    pub(crate) fn by(&self, route: Route) -> impl Iterator<Item = usize> {
        (0..self.paths.len()).filter(move |&rank| self.paths[rank].route == route)
    }

    /// Whether some rank maps this one without atomics, so that its flags must change under a lock.
    pub(super) fn needs_lock(&self) -> bool {
        self.paths.iter().any(|path| path.route != Route::Staged && !path.has_atomics)
    }
}
