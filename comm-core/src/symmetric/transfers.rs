//! Copies into and out of symmetric arrays.

use bytemuck::Pod;

use super::atom::sealed::Word;
use super::segment::{Caller, Place};
use super::{Remote, RemoteAtomic, Signal};
use crate::context::Context;
use crate::copy::STREAM_FROM;
use crate::statistics::Operation;
use crate::team::Group;
use crate::{Error, Result};

/// `count` elements, so far apart in the array and in the local slice.
#[derive(Clone, Copy)]
pub(super) struct Strides {
    pub(super) remote: usize,
    pub(super) local: usize,
    pub(super) count: usize,
}

impl Strides {
    /// The elements from the first to the last at `stride`, or more than any array has.
    fn span(self, stride: usize) -> usize {
        self.count.checked_sub(1).map_or(0, |steps| steps.saturating_mul(stride).saturating_add(1))
    }
}

impl Context {
    /// # Safety
    /// `to` is what `place` resolved to for `data.len()` elements.
    #[inline(always)]
    pub(crate) unsafe fn write<T: Pod>(&self, place: Place<'_>, to: *mut T, data: &[T]) {
        let (to, from, len) = (to.cast(), data.as_ptr().cast(), size_of_val(data));
        // SAFETY: the caller's promise. No slice of this array exists while a place in it does, so
        // the two do not overlap.
        unsafe {
            if len < STREAM_FROM {
                self.copier.copy(to, from, len);
            } else {
                self.write_long(&place.segment.group, place.rank, to, from, len);
            }
        }
    }

    /// # Safety
    /// As for `Copier::copy`.
    #[inline(never)]
    unsafe fn write_long(&self, owners: &Group, rank: usize, to: *mut u8, from: *const u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.writer_for(owners.members[rank]).write(to, from, len) }
    }

    #[inline(always)]
    pub(super) fn put_slice<T: Pod>(&self, to: Remote<'_, T>, data: &[T]) -> Result<()> {
        let address = to.place.resolve(self, ("put", Some(Operation::Put)), data.len(), size_of_val(data))?;
        // SAFETY: just resolved.
        unsafe { self.write(to.place, address, data) };
        Ok(())
    }

    #[inline(always)]
    pub(super) fn put_and_signal<T: Pod>(
        &self,
        to: Remote<'_, T>,
        data: &[T],
        flag: RemoteAtomic<'_, u64>,
        signal: Signal,
    ) -> Result<()> {
        // The flag is checked first, so that a call with a bad one changes nothing.
        let cell = flag.cell(self, ("put_signal", None))?;
        let address =
            to.place.resolve(self, ("put_signal", Some(Operation::Put)), data.len(), size_of_val(data))?;
        // SAFETY: just resolved.
        unsafe { self.write(to.place, address, data) };
        match signal {
            Signal::Set(value) => u64::atomic_store(cell, value),
            Signal::Add(value) => _ = u64::atomic_add(cell, value),
        }
        flag.place.wake();
        Ok(())
    }

    #[inline(always)]
    pub(super) fn get_slice<T: Pod>(&self, from: Remote<'_, T>, into: &mut [T]) -> Result<()> {
        let address =
            from.place.resolve::<T>(self, ("get", Some(Operation::Get)), into.len(), size_of_val(into))?;
        // SAFETY: just resolved for that many elements, and any bytes are a `T`.
        unsafe { self.copier.copy(into.as_mut_ptr().cast(), address.cast(), size_of_val(into)) };
        Ok(())
    }

    fn resolve_strided<T>(
        &self,
        place: Place<'_>,
        caller: Caller,
        strides: Strides,
        local_len: usize,
    ) -> Result<*mut T> {
        let Strides { remote, local, count } = strides;
        if remote == 0 || local == 0 {
            return Err(Error::invalid(caller.0, "a stride counts elements and must be at least 1"));
        }
        if strides.span(local) > local_len {
            let detail = format!(
                "{count} elements with a stride of {local} run past the end of a slice of {local_len}"
            );
            return Err(Error::invalid(caller.0, detail));
        }
        place.resolve(self, caller, strides.span(remote), count * size_of::<T>())
    }

    pub(super) fn put_every<T: Pod>(&self, to: Remote<'_, T>, data: &[T], strides: Strides) -> Result<()> {
        let address =
            self.resolve_strided::<T>(to.place, ("put_strided", Some(Operation::Put)), strides, data.len())?;
        for (step, element) in data.iter().step_by(strides.local).take(strides.count).enumerate() {
            // SAFETY: the whole span was resolved.
            unsafe {
                self.copier.copy(
                    address.add(step * strides.remote).cast(),
                    std::ptr::from_ref(element).cast(),
                    size_of::<T>(),
                )
            };
        }
        Ok(())
    }

    pub(super) fn get_every<T: Pod>(
        &self,
        from: Remote<'_, T>,
        into: &mut [T],
        strides: Strides,
    ) -> Result<()> {
        let address = self.resolve_strided::<T>(
            from.place,
            ("get_strided", Some(Operation::Get)),
            strides,
            into.len(),
        )?;
        for (step, element) in into.iter_mut().step_by(strides.local).take(strides.count).enumerate() {
            // SAFETY: the whole span was resolved, and any bytes are a `T`.
            unsafe {
                self.copier.copy(
                    std::ptr::from_mut(element).cast(),
                    address.add(step * strides.remote).cast(),
                    size_of::<T>(),
                )
            };
        }
        Ok(())
    }
}
