//! Arrays in one GPU's memory, and the views through which calls take them.

use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use bytemuck::Pod;
use comm_core::{Error, Result};

use super::Allocation;
use crate::Device;
use crate::driver::{Address, Memory};
use crate::team::PerDevice;

/// An array in the memory of one GPU, which other ranks cannot name. Made by [`Device::alloc`].
///
/// Dropping it does not wait, and its memory lasts until the work queued on any [`Stream`](crate::Stream)
/// is done.
#[derive(Debug)]
pub struct Array<T> {
    memory: Allocation,
    len: usize,
    element: PhantomData<fn() -> T>,
}

impl Device {
    /// Allocates `len` zeroed elements. Not collective. The driver may first wait for the whole device.
    #[track_caller]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Array<T>> {
        let memory = Allocation::new(self, bytes_of::<T>("alloc", len)?, Memory::Device)?;
        // With no `Gpu` on the device, no stream there waits for a rank, and making one is harmless.
        let stream =
            PerDevice::find(self).map_or_else(|| self.urgent_stream(), |shared| Ok(shared.stream.clone()))?;
        stream.zero(Span { start: memory.start(), bytes: memory.bytes() })?;
        Ok(Array { memory, len, element: PhantomData })
    }

    /// Views `len` elements of memory that the program got elsewhere, such as from cudarc or PyTorch.
    /// It is an error if they do not lie in one allocation of this device.
    ///
    /// # Safety
    ///
    /// The memory stays allocated until the work that is queued through the view is done.
    pub unsafe fn slice_from_raw<T: Pod>(&self, start: *mut T, len: usize) -> Result<Slice<'_, T>> {
        const CALL: &str = "slice_from_raw";
        let bytes = bytes_of::<T>(CALL, len)?;
        let problem = match self.enter()?.device_of(start as Address, bytes)? {
            _ if len == 0 => None,
            _ if !start.is_aligned() => Some("are not aligned for their type".to_owned()),
            Some(number) if number == self.number() => None,
            Some(number) => Some(format!("are on device {number}, not on {self}")),
            None => Some("do not lie in one allocation of device memory".to_owned()),
        };
        match problem {
            Some(problem) => Err(Error::invalid(CALL, format!("the {bytes} bytes at {start:p} {problem}"))),
            None => Ok(Slice::whole(self, start as Address, len)),
        }
    }
}

/// The length in bytes of an array that could exist.
pub(crate) fn bytes_of<T>(operation: &'static str, len: usize) -> Result<usize> {
    if align_of::<T>() > 256 {
        return Err(Error::invalid(operation, "GPU memory is aligned to 256 bytes, and the type needs more"));
    }
    let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes < 1 << 47);
    bytes.ok_or_else(|| {
        Error::out_of_memory(format!("no GPU has room for {len} elements of {} bytes", size_of::<T>()))
    })
}

impl<T: Pod> Array<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Some of the elements. The range is checked when the view is used.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Slice<'_, T> {
        Slice::from(self).slice(range)
    }

    /// The device address of the first element, for kernels.
    pub fn as_mut_ptr(&self) -> *mut T {
        self.memory.start() as *mut T
    }
}

impl<'a, T: Pod> From<&'a Array<T>> for Slice<'a, T> {
    fn from(array: &'a Array<T>) -> Self {
        Self::whole(array.memory.device(), array.memory.start(), array.len)
    }
}

/// Elements in the memory of this rank's GPU. Calls that take one also take a reference to a whole array.
///
/// The host never holds a reference into GPU memory, so views may overlap, and any may be written.
#[derive(Clone, Copy, Debug)]
pub struct Slice<'a, T> {
    device: &'a Device,
    /// The elements from which the range is cut.
    base: Address,
    of: usize,
    from: usize,
    to: usize,
    element: PhantomData<fn() -> T>,
}

impl<'a, T: Pod> Slice<'a, T> {
    pub(crate) fn whole(device: &'a Device, base: Address, len: usize) -> Self {
        Self { device, base, of: len, from: 0, to: len, element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.to.saturating_sub(self.from)
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The GPU that holds them.
    pub fn device(&self) -> &'a Device {
        self.device
    }

    /// Some of the elements. The range is checked when the view is used.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Self {
        if !self.is_in_range() {
            return self;
        }
        let from = match range.start_bound() {
            Bound::Included(&from) => from,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let to = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&to) => to,
            Bound::Unbounded => self.len(),
        };
        Self { base: self.start(), of: self.len(), from, to, ..self }
    }

    fn is_in_range(&self) -> bool {
        self.from <= self.to && self.to <= self.of
    }

    fn start(&self) -> Address {
        self.base + (self.from * size_of::<T>()) as u64
    }

    /// Checks the range and the device.
    #[doc(hidden)]
    #[inline]
    pub fn span(&self, operation: &'static str, device: &Device) -> Result<Span> {
        if !self.is_in_range() {
            let Self { from, to, of, .. } = self;
            return Err(Error::invalid(
                operation,
                format!("the range {from}..{to} is not within {of} elements"),
            ));
        }
        if self.device != device {
            return Err(Error::invalid(
                operation,
                format!("the data is on {}, not on {device}", self.device),
            ));
        }
        Ok(Span { start: self.start(), bytes: self.len() * size_of::<T>() })
    }
}

/// A range of addresses that has been checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    /// The first.
    pub start: Address,
    /// How many there are.
    pub bytes: usize,
}

impl Span {
    /// Whether they have a byte in common.
    pub fn overlaps(self, other: Self) -> bool {
        self.start.max(other.start) < self.end().min(other.end())
    }

    pub(crate) fn end(self) -> Address {
        self.start + self.bytes as u64
    }

    /// At most `bytes` from position `at`, which is not past the end.
    pub(crate) fn part(self, at: usize, bytes: usize) -> Self {
        Self { start: self.start + at as u64, bytes: bytes.min(self.bytes - at) }
    }
}
