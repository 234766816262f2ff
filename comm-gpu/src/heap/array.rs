//! Symmetric arrays and flags, and places in them.

use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use comm_core::internal::OuterCall;
use comm_core::internal::agreement::{Call, Signature};
use comm_core::{Error, Operation, Result};

use super::{Block, Location, Site, Use, split};
use crate::driver::Address;
use crate::local::bytes_of;
use crate::{Gpu, Slice, kernels};

/// An array with the same length on every rank of a team, in the memory of each one's GPU.
///
/// Dropping it does not wait. Its memory is used again once every rank has dropped it, and the work that
/// each had queued on any [`Stream`](crate::Stream) by then is done.
#[derive(Debug)]
pub struct Symmetric<T> {
    block: Block,
    rank: usize,
    len: usize,
    element: PhantomData<fn() -> T>,
}

/// Symmetric 64-bit flags for signals and waits.
#[derive(Debug)]
pub struct Flags(Symmetric<u64>);

/// A place in one rank's part of a [`Symmetric`] array.
#[derive(Clone, Copy, Debug)]
pub struct Remote<'a, T> {
    array: &'a Symmetric<T>,
    rank: usize,
    index: usize,
}

/// One rank's flag.
#[derive(Clone, Copy, Debug)]
pub struct RemoteFlag<'a>(Remote<'a, u64>);

/// The device header's `unicomm::Array<T>`, to pass to a kernel by value. It is valid while the array and
/// its [`Gpu`] live.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(transparent)]
pub struct KernelArray(kernels::Array);

/// A place that has been checked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub(crate) rank: usize,
    pub(crate) location: Location,
    /// Where it is mapped here, or 0.
    pub(crate) address: Address,
}

impl Gpu {
    /// Allocates `len` zeroed elements on every rank. Collective. If any rank's GPU has no room, all get
    /// [`Error::OutOfMemory`], and the team stays usable.
    #[track_caller]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Symmetric<T>> {
        let _call = OuterCall::here();
        self.take(Call::AllocOnGpu, len)
    }

    /// Likewise for `len` flags.
    #[track_caller]
    pub fn alloc_flags(&self, len: usize) -> Result<Flags> {
        let _call = OuterCall::here();
        self.take(Call::AllocFlags, len).map(Flags)
    }

    fn take<T: Pod>(&self, call: Call, len: usize) -> Result<Symmetric<T>> {
        let bytes =
            self.begin_on_host(call, Signature::of::<T>(call, len), bytes_of::<T>(call.name(), len))?;
        self.health.enter(Operation::Alloc, bytes)?;
        let site =
            Site { team: &self.team, peers: &self.peers, control: &self.control, settle: &|| self.settle() };
        let purpose = if call == Call::AllocFlags { Use::Flags } else { Use::Data };
        let block = self.heap.borrow_mut().take(&site, bytes, purpose)?;
        Ok(Symmetric { block, rank: self.rank(), len, element: PhantomData })
    }
}

impl<T: Pod> Symmetric<T> {
    /// Element `index` on `rank`. Both are checked when the place is used.
    pub fn at(&self, rank: usize, index: usize) -> Remote<'_, T> {
        Remote { array: self, rank, index }
    }

    /// The number of elements on each rank.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Some of this rank's elements. The range is checked when the view is used.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Slice<'_, T> {
        Slice::from(self).slice(range)
    }

    /// The device address of this rank's first element, for kernels.
    pub fn as_mut_ptr(&self) -> *mut T {
        self.block.address(self.rank) as *mut T
    }

    /// The array, for a kernel that includes the device header.
    pub fn kernel_array(&self) -> KernelArray {
        let (bases, offset) = (self.block.segment.table.start(), split(self.block.location).1 as u64);
        KernelArray(kernels::Array { bases, offset, len: self.len as u64 })
    }
}

impl<'a, T: Pod> From<&'a Symmetric<T>> for Slice<'a, T> {
    fn from(array: &'a Symmetric<T>) -> Self {
        Self::whole(array.block.segment.own.device(), array.block.address(array.rank), array.len)
    }
}

impl Flags {
    /// Flag `index` on `rank`. Both are checked when the flag is used.
    pub fn at(&self, rank: usize, index: usize) -> RemoteFlag<'_> {
        RemoteFlag(self.0.at(rank, index))
    }

    /// The number of flags on each rank.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Some of this rank's flags, to read or to reset while no rank signals them.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Slice<'_, u64> {
        self.0.slice(range)
    }

    /// The flags, as an `Array<u64>` for a kernel that includes the device header.
    pub fn kernel_array(&self) -> KernelArray {
        self.0.kernel_array()
    }
}

impl<T> Remote<'_, T> {
    /// Checks that `count` elements from here are in an array of `gpu`.
    #[inline]
    pub(crate) fn place(self, operation: &'static str, gpu: &Gpu, count: usize) -> Result<Place> {
        let Self { array: Symmetric { block, len, .. }, rank, index } = self;
        if !Arc::ptr_eq(&block.directory, gpu.heap.borrow().directory()) {
            return Err(Error::invalid(
                operation,
                "the array belongs to another Gpu; use the one that allocated it",
            ));
        }
        gpu.check_rank(operation, "target", rank)?;
        if index > *len || count > len - index {
            let detail = format!("{count} elements from index {index} go past the end of an array of {len}");
            return Err(Error::invalid(operation, detail));
        }
        let skipped = (index * size_of::<T>()) as u64;
        let address = match block.address(rank) {
            0 => 0,
            start => start + skipped,
        };
        Ok(Place { rank, location: block.location + skipped, address })
    }
}

impl RemoteFlag<'_> {
    #[inline]
    pub(crate) fn place(self, operation: &'static str, gpu: &Gpu) -> Result<Place> {
        self.0.place(operation, gpu, 1)
    }
}
