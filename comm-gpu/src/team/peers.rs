//! Which GPU each rank has, and how this rank reaches it.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use comm_core::internal::Settings;
use comm_core::{Choice, Error, Result, Team};

use super::agreement::{agree, gather};
use crate::Device;
use crate::driver::{Address, RawContext};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// The rank is this one, or another thread of this process. Its addresses hold here.
    Direct,
    /// Its memory is mapped through IPC handles.
    Mapped,
    /// Data goes through pinned memory and the team.
    Staged,
}

#[derive(Debug)]
pub(crate) struct Peers {
    pub(crate) routes: Vec<Route>,
    /// For each rank, the register that flushes its GPU's host data path, or 0.
    pub(crate) flushes: Vec<Address>,
    /// Whether waits are kernels. Those of different processes on one GPU would only take turns.
    pub(crate) spins: bool,
    /// Whether any ranks of the team are threads of one process.
    pub(crate) has_siblings: bool,
    /// Those of the team's smallest GPU.
    pub(crate) multiprocessors: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Card {
    uuid: [u8; 16],
    process: u64,
    context: u64,
    vendor: u64,
    map: u64,
    spin: u64,
    multiprocessors: u64,
}

/// Process ids repeat between nodes and containers, so each process draws a number.
fn this_process() -> u64 {
    static RANDOM: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    RANDOM.hash_one(std::process::id())
}

fn has_repeats<K: Ord>(cards: &[Card], key: impl Fn(&Card) -> K) -> bool {
    cards.iter().map(key).collect::<std::collections::BTreeSet<_>>().len() < cards.len()
}

impl Peers {
    /// Collective. The routes are only hopes until a first segment has been mapped.
    pub(super) fn meet(team: &Team, device: &Device, settings: &Settings) -> Result<Self> {
        let mine = Card {
            uuid: device.info().uuid,
            process: this_process(),
            context: device.context().0 as u64,
            vendor: device.vendor() as u64,
            map: settings.gpu_map as u64,
            spin: settings.gpu_spin as u64,
            multiprocessors: device.info().multiprocessors as u64,
        };
        let cards = gather(team, mine)?;
        if let Some(rank) = cards.iter().position(|card| card.spin != cards[0].spin) {
            return Err(Error::mismatch(format!(
                "ranks 0 and {rank} have different values of UNICOMM_GPU_SPIN"
            )));
        }
        let mut peers = Self {
            routes: vec![Route::Staged; team.size()],
            flushes: vec![0; team.size()],
            spins: match settings.gpu_spin {
                Choice::Auto => !has_repeats(&cards, |card| card.uuid),
                choice => choice == Choice::On,
            },
            has_siblings: has_repeats(&cards, |card| card.process),
            multiprocessors: cards.iter().map(|card| card.multiprocessors).min().unwrap_or(0) as usize,
        };
        let near = team.topology().ranks_on(team.topology().node());
        let planned = near.iter().try_for_each(|&rank| {
            (peers.routes[rank], peers.flushes[rank]) =
                if rank == team.rank() { (Route::Direct, 0) } else { plan(device, &mine, &cards[rank])? };
            Ok(())
        });
        agree(team, "Gpu::new", planned)?;
        peers.settle(team).map(|()| peers)
    }

    /// Keeps only the mappings that work both ways. Collective.
    pub(crate) fn settle(&mut self, team: &Team) -> Result<()> {
        let mine: Vec<u8> = self.routes.iter().map(|&route| u8::from(route != Route::Staged)).collect();
        let mut theirs = vec![0; team.size()];
        team.all_to_all(&mine, &mut theirs)?;
        for rank in (0..team.size()).filter(|&rank| mine[rank] & theirs[rank] == 0) {
            (self.routes[rank], self.flushes[rank]) = (Route::Staged, 0);
        }
        Ok(())
    }
}

/// The route to a rank of this node, and its flush register.
fn plan(device: &Device, mine: &Card, theirs: &Card) -> Result<(Route, Address)> {
    let driver = device.enter()?;
    let number = driver.devices().iter().position(|device| device.uuid == theirs.uuid);
    let is_allowed = mine.vendor == theirs.vendor && ![mine.map, theirs.map].contains(&(Choice::Off as u64));
    let is_proven = number.map_or(Ok(false), |number| driver.can_reach(device.number(), number))?;
    if !is_allowed || !is_proven && mine.map != Choice::On as u64 {
        return Ok((Route::Staged, 0));
    }
    let other = number.filter(|&number| number != device.number());
    let flush = other.map_or(Ok(None), |number| driver.flush_register(number))?.unwrap_or(0);
    if mine.process != theirs.process {
        return Ok((Route::Mapped, flush));
    }
    if other.is_some() {
        // SAFETY: the other thread holds its device until the ranks have agreed on the outcome of this.
        unsafe { driver.enable_peer(RawContext(theirs.context as usize)) }?;
    }
    Ok((Route::Direct, flush))
}
