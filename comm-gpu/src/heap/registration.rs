//! The program's own buffers, mapped by the members of this rank's clique so that they can read them in place.

use std::sync::{Arc, Weak};

use bytemuck::{Pod, Zeroable};
use comm_core::internal::OuterCall;
use comm_core::internal::agreement::{Call, Signature};
use comm_core::{Error, Result};

use super::Directory;
use super::segment::{Export, Hold};
use crate::driver::{Address, Extent};
use crate::kernels::Offer;
use crate::local::{Allocation, Loan, Span, retire, retire_when};
use crate::team::agreement::{agree, gather};
use crate::team::peers::Route;
use crate::tracker::Tracked;
use crate::{Gpu, Slice};

/// Up to here data goes through the bounce space wherever it is, and is not looked up.
const NEVER_OFFERED: usize = 32 << 10;

/// Stands for one call of [`Gpu::register`]. If it is dropped, the memory stays registered until the `Gpu` ends.
#[derive(Debug)]
#[must_use = "pass it to `Gpu::deregister` before the memory is freed"]
pub struct Registration {
    number: usize,
    heap: Weak<Directory>,
}

#[derive(Debug)]
pub(super) struct Registered {
    span: Span,
    /// The allocation that it is in, unless there is no need to map that.
    extent: Option<Extent>,
    /// Where each rank has mapped the allocation, or 0.
    table: Arc<Allocation>,
    imports: Vec<Tracked<Address>>,
    /// It is there while another rank may have the allocation mapped.
    loan: Option<Loan>,
    hold: Arc<Hold>,
}

impl Gpu {
    /// Lets the mapped ranks read this rank's `data` where it is, as they can a symmetric array. Long collectives
    /// and sends from any part of it then need no copy. Collective, but each rank's view can have any length.
    ///
    /// The others map the whole allocation that the view is in, so it must be one that the driver can share
    /// between processes. Memory from [`slice_from_raw`](crate::Device::slice_from_raw) must be
    /// [deregistered](Self::deregister) before it is freed.
    #[track_caller]
    pub fn register<'a, T: Pod>(&self, data: impl Into<Slice<'a, T>>) -> Result<Registration> {
        const CALL: Call = Call::Register;
        let (_call, data, (team, device)) = (OuterCall::here(), data.into(), (&self.team, &self.device));
        let route = |rank: usize| self.peers.paths[rank].route;
        let local = || {
            let span = data.span(CALL.name(), device)?;
            let is_needed = span.bytes > 0
                && self.clique.ranks.len() > 1
                && self.heap.borrow().directory().offer(span).is_none();
            let extent = if is_needed { device.enter()?.allocation_at(span.start)? } else { None };
            let is_exported = self.clique.ranks.iter().any(|&rank| route(rank) == Route::Mapped);
            let (export, exported) = extent.map_or((Export::zeroed(), Ok(())), |extent| {
                // SAFETY: the view keeps the allocation, and then the loan or the promise of `slice_from_raw` does.
                unsafe { Export::new(device, extent.base, is_exported) }
            });
            exported?;
            let table = Arc::new(self.control.table(&vec![0 as Address; team.size()])?);
            let (loan, hold) = (extent.map(|extent| Loan::new(extent.base)), self.heap.borrow().hold.clone());
            Ok((Registered { span, extent, table, imports: Vec::new(), loan, hold }, export))
        };
        let (mut registered, export) = self.begin_on_host(CALL, Signature::new(CALL), local())?;

        let (exports, mut here, mut there) =
            (gather(team, export)?, vec![0; team.size()], vec![0; team.size()]);
        let mapped = self.clique.ranks.iter().try_for_each(|&rank| {
            here[rank] = exports[rank].map(device, route(rank), &registered.hold, &mut registered.imports)?;
            Ok(())
        });
        team.all_to_all(&here, &mut there)?;
        if let Err(error) =
            agree(team, CALL, mapped.and_then(|()| self.control.set_up(&registered.table, &there)))
        {
            _ = self.unmap(registered);
            return Err(error);
        }
        let mut heap = self.heap.borrow_mut();
        heap.registrations += 1;
        let number = heap.registrations;
        heap.registered.insert(number, registered);
        Ok(Registration { number, heap: Arc::downgrade(heap.directory()) })
    }

    /// Undoes a [`register`](Self::register), once the team's earlier calls are done. Collective. A graph that uses
    /// the memory keeps working, with a copy.
    #[track_caller]
    pub fn deregister(&self, registration: Registration) -> Result<()> {
        const CALL: Call = Call::Deregister;
        let (_call, Registration { number, heap }) = (OuterCall::here(), registration);
        let checked = match heap.as_ptr() == Arc::as_ptr(self.heap.borrow().directory()) {
            true => Ok(()),
            false => Err(Error::invalid(CALL.name(), "the registration belongs to another Gpu")),
        };
        self.begin_on_host(CALL, Signature::of::<u8>(CALL, number), checked)?;
        let registered = self.heap.borrow_mut().registered.remove(&number).expect("it is undone only once");
        let table = Span { start: registered.table.start(), bytes: registered.table.bytes() };
        if self.has_graphs() {
            self.heap.borrow_mut().old_tables.push(registered.table.clone());
        }
        agree(&self.team, CALL, self.control.zero(table))?;
        self.unmap(registered)
    }

    /// Collective. No queued work uses the mappings.
    fn unmap(&self, mut registered: Registered) -> Result<()> {
        agree(&self.team, Call::Deregister, registered.close()).map(|()| registered.set_free())
    }

    /// Where the members of the clique can read some of this rank's memory, if they can and should.
    pub(crate) fn offer(&self, operation: &'static str, span: Span) -> Result<Offer> {
        if span.bytes <= NEVER_OFFERED {
            return Ok(Offer::default());
        }
        let heap = self.heap.borrow();
        let holds = |it: &&Registered| it.span.start <= span.start && span.end() <= it.span.end();
        let registered =
            heap.registered.values().rev().filter(holds).find_map(|it| Some((it.extent?, &it.table)));
        match (heap.directory().offer(span), registered) {
            (None, Some((extent, _))) if self.device.enter()?.allocation_at(span.start)? != Some(extent) => {
                let detail = format!(
                    "the memory at {:#x} was freed while it was registered; deregister memory before it is freed",
                    span.start
                );
                Err(Error::invalid(operation, detail))
            }
            (None, Some((extent, table))) => {
                Ok(Offer { bases: table.start(), offset: span.start - extent.base })
            }
            (in_heap, _) => Ok(in_heap.unwrap_or_default()),
        }
    }
}

impl Registered {
    /// Closes this rank's mappings, which no queued work uses.
    pub(super) fn close(&mut self) -> Result<()> {
        self.imports.drain(..).try_for_each(Tracked::free)
    }

    /// Notes that every rank has done so.
    pub(super) fn set_free(&mut self) {
        self.loan = None;
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        let (device, lease) = (self.table.device(), self.hold.0.clone());
        if let Some(loan) = self.loan.take() {
            retire_when(device, loan, move || lease.is_over());
        }
        retire(device, std::mem::take(&mut self.imports));
    }
}
