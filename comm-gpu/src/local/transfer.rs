//! Copies on one GPU, and between it and the host.
//!
//! The program's own memory never goes to the driver, whose copies of pageable memory block in a way that
//! nothing can end. It passes through two pinned halves, so that the host fills one while the GPU empties
//! the other.

use bytemuck::Pod;
use comm_bytes::Bytes;
use comm_core::{Error, Result};

use super::pinned::Pinned;
use super::{Allocation, Event, Slice, Span, Stream, retire};
use crate::Device;
use crate::driver::{Address, Memory};
use crate::tracker::lock;

/// The bytes of each half, on the program's streams and on those that only set tables up.
const PROGRAMS_HALF: usize = 2 << 20;
const OWN_HALF: usize = 64 << 10;

pub(crate) struct Bounce {
    memory: Allocation,
    /// For each half, the last copy that used it.
    uses: [Event; 2],
    turn: usize,
}

impl Bounce {
    fn new(device: &Device, half_bytes: usize) -> Result<Self> {
        let memory = Allocation::new(device, 2 * half_bytes, Memory::Pinned)?;
        Ok(Self { memory, uses: [Event::new(device)?, Event::new(device)?], turn: 0 })
    }

    fn half_bytes(&self) -> usize {
        self.memory.bytes() / 2
    }

    /// Waits until no copy uses a half, and gives its start.
    fn settle(&self, half: usize, stream: &Stream) -> Result<Address> {
        if !self.uses[half].is_done()? {
            stream.wait_for(|| self.uses[half].is_done())?;
        }
        Ok(self.memory.start() + (half * self.half_bytes()) as u64)
    }
}

impl Stream {
    /// Queues a copy from one view on this GPU into another of the same length, which it does not overlap.
    pub fn copy<'a, T: Pod>(
        &self,
        from: impl Into<Slice<'a, T>>,
        into: impl Into<Slice<'a, T>>,
    ) -> Result<()> {
        let (from, to) = (from.into().span("copy", self.device())?, into.into().span("copy", self.device())?);
        same_length("copy", to, from.bytes)?;
        if to.overlaps(from) {
            return Err(Error::invalid("copy", "the source and the destination overlap"));
        }
        // SAFETY: both are views of this device's memory.
        self.heed(unsafe { self.copy_raw(to.start, from.start, to.bytes) })
    }

    /// Queues a copy of `data` to a view of the same length. `data` may be changed on return.
    ///
    /// It can wait for earlier work on the stream, if that includes uploads or `data` is longer than 4 MiB.
    pub fn upload<'a, T: Pod>(&self, to: impl Into<Slice<'a, T>>, data: &[T]) -> Result<()> {
        let to = to.into().span("upload", self.device())?;
        same_length("upload", to, size_of_val(data))?;
        self.refuse_capture("upload")?;
        self.upload_with(to, |at, into, bytes| {
            // SAFETY: the range is within `data`, and `into` has room.
            unsafe { into.copy_from_nonoverlapping(data.as_ptr().cast::<u8>().add(at), bytes) };
            Ok(())
        })
    }

    /// Like [`upload`](Self::upload), for a buffer with as many bytes as the view.
    ///
    /// A window of a file is read a few megabytes at a time, while the last piece is on its way, and stays
    /// unloaded. A buffer from [`Device::pinned`](crate::Device::pinned) is read by the GPU itself.
    pub fn upload_bytes<'a, T: Pod>(&self, to: impl Into<Slice<'a, T>>, data: &Bytes) -> Result<()> {
        let to = to.into().span("upload_bytes", self.device())?;
        same_length("upload_bytes", to, data.len())?;
        self.refuse_capture("upload_bytes")?;
        if data.storage::<Pinned>().is_some() {
            // SAFETY: the clone keeps the memory, and keeps it from being changed, until the copy is done.
            self.heed(unsafe { self.copy_raw(to.start, data.read()?.as_ptr() as Address, to.bytes) })?;
            retire(self.device(), data.clone());
            return Ok(());
        }
        self.upload_with(to, |at, into, bytes| {
            // SAFETY: `into` has room, and is no part of `data`.
            Ok(unsafe { comm_bytes::internal::copy_to_pointer(data, at, into, bytes) }?)
        })
    }

    /// Copies a view to `into`, which has the same length, after all earlier work on the stream. It waits
    /// for that, and reports errors as [`synchronize`](Self::synchronize) does.
    pub fn download<'a, T: Pod>(&self, from: impl Into<Slice<'a, T>>, into: &mut [T]) -> Result<()> {
        let from = from.into().span("download", self.device())?;
        same_length("download", from, size_of_val(into))?;
        self.refuse_capture("download")?;
        self.with_bounce(|bounce| {
            let (step, pieces) = (bounce.half_bytes(), from.bytes.div_ceil(bounce.half_bytes()));
            for piece in 0..=pieces {
                if piece < pieces {
                    let (part, half) = (from.part(piece * step, step), bounce.settle(piece % 2, self)?);
                    // SAFETY: the part is of this device's memory, and fits the half.
                    unsafe { self.copy_raw(half, part.start, part.bytes) }?;
                    bounce.uses[piece % 2].record(self)?;
                }
                if let Some(piece) = piece.checked_sub(1) {
                    let (at, half) = (piece * step, bounce.settle(piece % 2, self)? as *const u8);
                    // SAFETY: the copy to the half is done, the part is within `into`, and any bytes are a `T`.
                    unsafe {
                        half.copy_to_nonoverlapping(
                            into.as_mut_ptr().cast::<u8>().add(at),
                            from.part(at, step).bytes,
                        )
                    };
                }
            }
            Ok(())
        })?;
        self.synchronize()
    }

    /// Makes a table in device memory, and waits.
    pub(crate) fn table<T: Pod>(&self, entries: &[T]) -> Result<Allocation> {
        let table = Allocation::new(self.device(), size_of_val(entries), Memory::Device)?;
        self.set_up(&table, entries).map(|()| table)
    }

    /// Fills a table that this crate has allocated, and waits.
    pub(crate) fn set_up<T: Pod>(&self, table: &Allocation, entries: &[T]) -> Result<()> {
        self.upload(Slice::whole(table.device(), table.start(), table.bytes() / size_of::<T>()), entries)?;
        self.synchronize()
    }

    /// `fill` writes so many bytes, from a position in the data, to a pointer.
    fn upload_with(&self, to: Span, mut fill: impl FnMut(usize, *mut u8, usize) -> Result<()>) -> Result<()> {
        self.with_bounce(|bounce| {
            for at in (0..to.bytes).step_by(bounce.half_bytes()) {
                bounce.turn ^= 1;
                let (part, half) = (to.part(at, bounce.half_bytes()), bounce.settle(bounce.turn, self)?);
                fill(at, half as *mut u8, part.bytes)?;
                // SAFETY: the part is of this device's memory, and fits the half.
                unsafe { self.copy_raw(part.start, half, part.bytes) }?;
                bounce.uses[bounce.turn].record(self)?;
            }
            Ok(())
        })
    }

    pub(super) fn prepare_transfers(&self) -> Result<()> {
        Bounce::new(self.device(), PROGRAMS_HALF).map(|bounce| *lock(self.bounce()) = Some(bounce))
    }

    fn with_bounce(&self, body: impl FnOnce(&mut Bounce) -> Result<()>) -> Result<()> {
        let mut slot = lock(self.bounce());
        let bounce = slot.take().map_or_else(|| Bounce::new(self.device(), OWN_HALF), Ok)?;
        self.heed(body(slot.insert(bounce)))
    }

    /// # Safety
    ///
    /// The ranges do not overlap, and each is in memory that this device reaches and that outlasts the copy.
    #[inline]
    pub(crate) unsafe fn copy_raw(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller vouches for the ranges, and the stream is alive.
        unsafe { self.device().enter()?.copy(to, from, bytes, self.raw()) }
    }
}

fn same_length(operation: &'static str, view: Span, other: usize) -> Result<()> {
    if view.bytes == other {
        return Ok(());
    }
    Err(Error::invalid(
        operation,
        format!("one side has {} bytes and the other {other}; they must be equal", view.bytes),
    ))
}
