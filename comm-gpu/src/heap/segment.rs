//! One allocation on every rank, and this rank's mappings of the others'.

use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::{Pod, Zeroable};
use comm_core::internal::Lease;
use comm_core::internal::agreement::Call;
use comm_core::{Result, Team};

use crate::driver::{Address, IpcHandle, Memory};
use crate::local::{Allocation, retire};
use crate::team::agreement::{agree, gather};
use crate::team::peers::{Peers, Route};
use crate::tracker::{Tracked, lock};
use crate::{Device, Stream};

const CALL: Call = Call::AllocOnGpu;

/// This rank's hold on its peers' heaps. It lets go when its last mapping has been closed.
#[derive(Debug)]
pub(super) struct Hold(pub(super) Arc<Lease>);

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.let_go();
    }
}

#[derive(Debug)]
pub(crate) struct Segment {
    pub(crate) own: Allocation,
    pub(super) memory: Memory,
    /// Each rank's allocation as it is mapped here, or 0.
    pub(crate) bases: Vec<Address>,
    /// The same in device memory, for kernels. Then come the `name`, and where each rank has mapped this one's.
    pub(super) table: Allocation,
    /// Its address on rank 0, which tells it from the team's other segments on every rank.
    name: Address,
    imports: Mutex<Vec<Tracked<Address>>>,
    /// Whether another rank may still have it mapped.
    is_lent: AtomicBool,
    hold: Option<Arc<Hold>>,
}

/// What a rank tells the others of an allocation that they should map.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Export {
    handle: IpcHandle,
    is_exported: u64,
    base: Address,
}

impl Export {
    /// It has a handle if it is `for_processes`, unless the driver refuses with the error that comes with it.
    ///
    /// # Safety
    ///
    /// `base` begins an allocation of the device, which is freed only once the others have closed their mappings.
    pub(super) unsafe fn new(device: &Device, base: Address, for_processes: bool) -> (Self, Result<()>) {
        // SAFETY: the caller's promise.
        let handle = for_processes.then(|| device.enter().and_then(|driver| unsafe { driver.export(base) }));
        match handle.transpose() {
            Ok(Some(handle)) => (Self { handle, is_exported: 1, base }, Ok(())),
            outcome => (Self { base, ..Self::zeroed() }, outcome.map(drop)),
        }
    }

    /// Gives the allocation's address here, or 0 if it cannot be reached.
    pub(super) fn map(
        &self,
        device: &Device,
        route: Route,
        hold: &Arc<Hold>,
        imports: &mut Vec<Tracked<Address>>,
    ) -> Result<Address> {
        match route {
            Route::Direct => return Ok(self.base),
            Route::Mapped if self.is_exported != 0 => {}
            _ => return Ok(0),
        }
        // SAFETY: the exporter is another process, which frees only once all have closed.
        let base = unsafe { device.enter()?.import(&self.handle) }?;
        // A mapping that cannot be closed is held until the process ends.
        let hold = ManuallyDrop::new(hold.clone());
        imports.push(Tracked::new(device, "IPC mapping", base, move |driver, base| {
            // SAFETY: the tracker calls this once, after the work that uses the mapping.
            unsafe { driver.close(base) }.map(|()| drop(ManuallyDrop::into_inner(hold)))
        }));
        Ok(base)
    }
}

impl Segment {
    /// Allocates on every rank. Gives what each offers, and whether this rank's could be exported. Collective.
    pub(super) fn allocate(
        team: &Team,
        peers: &Peers,
        hold: &Arc<Hold>,
        device: &Device,
        (bytes, memory): (usize, Memory),
    ) -> Result<(Self, Vec<Export>, Result<()>)> {
        let local = || {
            let own = Allocation::new(device, bytes, memory)?;
            Ok((own, Allocation::new(device, (2 * team.size() + 1) * size_of::<Address>(), Memory::Device)?))
        };
        let (own, table) = agree(team, CALL, local())?;
        // SAFETY: a segment that is lent is freed only when the lease is over.
        let (offer, exported) =
            unsafe { Export::new(device, own.start(), peers.by(Route::Mapped).next().is_some()) };
        let mut segment = Self {
            name: 0,
            own,
            memory,
            bases: vec![0; team.size()],
            table,
            imports: Mutex::default(),
            is_lent: (peers.by(Route::Staged).count() + 1 < team.size()).into(),
            hold: Some(hold.clone()),
        };
        let offers = gather(team, offer)?;
        segment.name = offers[0].base;
        Ok((segment, offers, exported))
    }

    /// Maps one rank's allocation, if that rank has exported it.
    pub(super) fn map(&mut self, rank: usize, route: Route, offer: &Export) -> Result<()> {
        let hold = self.hold.as_ref().expect("it is taken only on drop");
        self.bases[rank] = offer.map(self.own.device(), route, hold, &mut lock(&self.imports))?;
        Ok(())
    }

    /// Completes the segment if `mapped` is a success on every rank, and otherwise frees it. Collective.
    pub(super) fn complete(self, team: &Team, control: &Stream, mapped: Result<()>) -> Result<Self> {
        let mut theirs = vec![0; team.size()];
        team.all_to_all(&self.bases, &mut theirs)?;
        let table = [&self.bases[..], &[self.name], &theirs].concat();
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
        let Some(hold) = self.hold.take() else { return };
        if *self.is_lent.get_mut() {
            let lease = hold.0.clone();
            self.own.free_when(move || lease.is_over());
        }
        retire(self.own.device(), (imports, hold));
    }
}
