//! One allocation on every rank, and this rank's mappings of the others'.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

use bytemuck::{Pod, Zeroable};
use comm_core::{Result, Team};

use crate::driver::{Address, IpcHandle, Memory};
use crate::local::{Allocation, retire};
use crate::team::agreement::{agree, gather};
use crate::team::peers::{Peers, Route};
use crate::tracker::{Tracked, lock};
use crate::{Device, Stream};

const CALL: &str = "alloc";

#[derive(Debug)]
pub(crate) struct Segment {
    pub(crate) own: Allocation,
    /// Each rank's allocation as it is mapped here, or 0.
    pub(crate) bases: Vec<Address>,
    /// The same in device memory, for kernels, and then the `name`.
    pub(super) table: Allocation,
    /// Its address on rank 0, which tells it from the team's other segments on every rank.
    name: Address,
    imports: Mutex<Vec<Tracked<Address>>>,
    /// Whether another rank may still have it mapped.
    is_lent: AtomicBool,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Offer {
    handle: IpcHandle,
    base: Address,
}

impl Segment {
    /// Allocates on every rank, and gives what each offers. Collective.
    pub(super) fn allocate(
        team: &Team,
        peers: &Peers,
        device: &Device,
        bytes: usize,
    ) -> Result<(Self, Vec<Offer>)> {
        let local = || {
            // On AMD, a running kernel sees what a peer has written only in fine-grained memory.
            let own = Allocation::new(device, bytes, Memory::FineGrained)?;
            let table = Allocation::new(device, (team.size() + 1) * size_of::<Address>(), Memory::Device)?;
            let handle = match peers.routes.contains(&Route::Mapped) {
                // SAFETY: that is the base of a live allocation.
                true => unsafe { device.enter()?.export(own.start()) }?,
                false => IpcHandle::zeroed(),
            };
            Ok((Offer { handle, base: own.start() }, own, table))
        };
        let (offer, own, table) = agree(team, CALL, local())?;
        let is_lent = peers.routes.iter().filter(|&&route| route != Route::Staged).count() > 1;
        let mut segment = Self {
            name: 0,
            own,
            bases: vec![0; team.size()],
            table,
            imports: Mutex::default(),
            is_lent: is_lent.into(),
        };
        let offers = gather(team, offer)?;
        segment.name = offers[0].base;
        Ok((segment, offers))
    }

    /// Maps one rank's allocation.
    pub(super) fn map(&mut self, rank: usize, route: Route, offer: &Offer) -> Result<()> {
        let device = self.own.device();
        self.bases[rank] = match route {
            Route::Direct => offer.base,
            Route::Staged => 0,
            Route::Mapped => {
                // SAFETY: the exporter is another process, which frees only once all have closed.
                let base = unsafe { device.enter()?.import(&offer.handle) }?;
                // SAFETY: the tracker calls this once, after the work that uses the mapping.
                let import =
                    Tracked::new(device, "IPC mapping", base, |driver, base| unsafe { driver.close(base) });
                lock(&self.imports).push(import);
                base
            }
        };
        Ok(())
    }

    /// Completes the segment if `mapped` is a success on every rank, and otherwise frees it. Collective.
    pub(super) fn complete(self, team: &Team, control: &Stream, mapped: Result<()>) -> Result<Self> {
        let table = [&self.bases[..], &[self.name]].concat();
        let outcome = agree(team, CALL, mapped.and_then(|()| control.set_up(&self.table, &table)));
        if outcome.is_err() && agree(team, CALL, self.close()).is_ok() {
            self.set_free();
        }
        outcome.map(|()| self)
    }

    /// Closes this rank's mappings, which no queued work uses.
    pub(super) fn close(&self) -> Result<()> {
        std::mem::take(&mut *lock(&self.imports)).into_iter().try_for_each(Tracked::free)
    }

    /// Notes that every rank has closed its mappings.
    pub(super) fn set_free(&self) {
        self.is_lent.store(false, Relaxed);
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        let imports = std::mem::take(self.imports.get_mut().unwrap_or_else(PoisonError::into_inner));
        retire(self.own.device(), imports);
        if *self.is_lent.get_mut() {
            self.own.abandon();
        }
    }
}
