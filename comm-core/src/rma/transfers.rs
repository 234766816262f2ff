//! Copies into and out of symmetric arrays.

use std::sync::Arc;

use bytemuck::{Pod, bytes_of, bytes_of_mut, must_cast_slice, must_cast_slice_mut};

use super::segment::{Counted, Place, Reach, Segment};
use super::{Access, Remote, RemoteAtomic};
use crate::base::atom::Signal;
use crate::base::atom::sealed::Word;
use crate::base::copy::{STREAM_FROM, make_way};
use crate::base::statistics::Operation;
use crate::base::update::Action;
use crate::group::Group;
use crate::{Error, Result};

/// `count` elements, so far apart in the array and in the local slice.
#[derive(Clone, Copy)]
pub(crate) struct Strides {
    pub(crate) remote: usize,
    pub(crate) local: usize,
    pub(crate) count: usize,
}

impl Strides {
    /// An element's size and the stride in the array, which may be anything if there is only one.
    fn in_bytes<T>(self) -> (usize, usize) {
        (size_of::<T>(), if self.count > 1 { self.remote * size_of::<T>() } else { 0 })
    }

    /// The elements from the first to the last at `stride`, or more than any array has.
    fn span(self, stride: usize) -> usize {
        self.count.checked_sub(1).map_or(0, |steps| steps.saturating_mul(stride).saturating_add(1))
    }
}

impl Access {
    /// # Safety
    /// `to` is what `place` resolved to for `data.len()` elements.
    #[inline(always)]
    unsafe fn write<T: Pod>(&self, place: Place<'_>, to: *mut T, data: &[T]) {
        let (to, from, len) = (to.cast(), data.as_ptr().cast(), size_of_val(data));
        // SAFETY: the caller's promise. No slice of this array exists while a place in it does, so
        // the two do not overlap.
        unsafe {
            if len < STREAM_FROM {
                make_way(len);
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
        unsafe { self.writer_for(owners.members[rank]).write_last(to, from, len) }
    }

    #[inline(always)]
    #[track_caller]
    pub(crate) fn put_slice<T: Pod>(&self, to: Remote<'_, T>, data: &[T]) -> Result<()> {
        let Some(address) = to.place.at_once(self, data.len()) else {
            return self.put_slowly(to.place.segment, to.place.rank, to.place.index, data);
        };
        // SAFETY: just resolved.
        unsafe { self.write(to.place, address, data) };
        Ok(())
    }

    /// The slow paths take a place in pieces, which lets the caller keep it in registers.
    #[cold]
    #[inline(never)]
    #[track_caller]
    fn put_slowly<T: Pod>(&self, segment: &Segment, rank: usize, index: usize, data: &[T]) -> Result<()> {
        let _call = self.call("put", Some(rank));
        let place = Place { segment, rank, index };
        let to = place.resolve::<T>(self, ("put", Some(Operation::Put)), data.len(), size_of_val(data))?;
        // SAFETY: just resolved.
        unsafe { self.write_anywhere("put", place, &to, data) }
    }

    /// # Safety
    /// `to` is what `place` resolved to for the bytes of `data`.
    pub(crate) unsafe fn write_anywhere<T, D: Pod>(
        &self,
        operation: &'static str,
        place: Place<'_>,
        to: &Reach<'_, T>,
        data: &[D],
    ) -> Result<()> {
        match *to {
            // SAFETY: the caller's promise.
            Reach::OnNode(address) => unsafe { self.write(place, address.cast(), data) },
            Reach::Remote(remote) => self.put_remote(operation, remote, must_cast_slice(data))?,
        }
        Ok(())
    }

    #[inline(always)]
    #[track_caller]
    pub(crate) fn put_and_signal<T: Pod>(
        &self,
        to: Remote<'_, T>,
        data: &[T],
        flag: RemoteAtomic<'_, u64>,
        signal: Signal,
    ) -> Result<()> {
        let (Some(cell), Some(address)) = (flag.cell_at_once(self), to.place.at_once(self, data.len()))
        else {
            let (Place { segment, rank, index }, flag) = (to.place, flag.place);
            return self.put_and_signal_slowly(
                (segment, rank),
                index,
                data,
                (flag.segment, flag.rank),
                flag.index,
                signal,
            );
        };
        // SAFETY: just resolved.
        unsafe { self.write(to.place, address, data) };
        match signal {
            Signal::Set(value) => u64::atomic_update(cell, Action::Store, value, 0),
            Signal::Add(value) => u64::atomic_update(cell, Action::Add, value, 0),
        };
        flag.place.wake();
        Ok(())
    }

    #[cold]
    #[inline(never)]
    #[track_caller]
    fn put_and_signal_slowly<T: Pod>(
        &self,
        (segment, rank): (&Segment, usize),
        index: usize,
        data: &[T],
        (flags, flag_rank): (&Segment, usize),
        flag_index: usize,
        signal: Signal,
    ) -> Result<()> {
        let _call = self.call("put_signal", Some(rank));
        let (name, place) = ("put_signal", Place { segment, rank, index });
        let flag_place = Place { segment: flags, rank: flag_rank, index: flag_index };
        // The flag is checked first, so that a call with a bad one changes nothing.
        let flag = flag_place.resolve::<u64>(self, (name, None), 1, 0)?;
        let to = place.resolve::<T>(self, (name, Some(Operation::Put)), data.len(), size_of_val(data))?;
        let (action, value) = match signal {
            Signal::Set(value) => (Action::Store, value),
            Signal::Add(value) => (Action::Add, value),
        };
        if let (Reach::Remote(to), Reach::Remote(flag)) = (&to, &flag)
            && to.peer == flag.peer
            && Arc::ptr_eq(&to.group.job, &flag.group.job)
        {
            return self.put_signal_remote(*to, must_cast_slice(data), *flag, (action, value));
        }
        // SAFETY: just resolved.
        unsafe { self.write_anywhere(name, place, &to, data)? };
        // The flag takes another way than the data, and must not overtake it.
        if let Reach::Remote(to) = to {
            self.flush_ranks(name, [(&**to.group, to.rank)].into_iter())?;
        }
        self.update_anywhere(name, (flag_place, flag), action, [value, 0], false).map(drop)
    }

    #[inline(always)]
    #[track_caller]
    pub(crate) fn get_slice<T: Pod>(&self, from: Remote<'_, T>, into: &mut [T]) -> Result<()> {
        let Some(address) = from.place.at_once::<T>(self, into.len()) else {
            return self.get_slowly(from.place.segment, from.place.rank, from.place.index, into);
        };
        // SAFETY: just resolved for that many elements, and any bytes are a `T`.
        unsafe { self.copier.copy(into.as_mut_ptr().cast(), address.cast(), size_of_val(into)) };
        Ok(())
    }

    #[cold]
    #[inline(never)]
    #[track_caller]
    fn get_slowly<T: Pod>(&self, segment: &Segment, rank: usize, index: usize, into: &mut [T]) -> Result<()> {
        let _call = self.call("get", Some(rank));
        let (place, len) = (Place { segment, rank, index }, size_of_val(into));
        match place.resolve::<T>(self, ("get", Some(Operation::Get)), into.len(), len)? {
            // SAFETY: as in `get_slice`.
            Reach::OnNode(address) => unsafe {
                self.copier.copy(into.as_mut_ptr().cast(), address.cast(), len)
            },
            Reach::Remote(remote) => self.get_remote("get", remote, must_cast_slice_mut(into))?,
        }
        Ok(())
    }

    fn resolve_strided<'a, T>(
        &self,
        place: Place<'a>,
        caller: Counted,
        strides: Strides,
        local_len: usize,
    ) -> Result<Reach<'a, T>> {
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

    pub(crate) fn put_every<T: Pod>(&self, to: Remote<'_, T>, data: &[T], strides: Strides) -> Result<()> {
        let elements = data.iter().step_by(strides.local).take(strides.count);
        let caller = ("put_strided", Some(Operation::Put));
        let address = match self.resolve_strided::<T>(to.place, caller, strides, data.len())? {
            Reach::OnNode(address) => address,
            Reach::Remote(_) if size_of::<T>() == 0 => return Ok(()),
            Reach::Remote(remote) => {
                return self.put_strided_remote(remote, strides.in_bytes::<T>(), elements.map(bytes_of));
            }
        };
        for (step, element) in elements.enumerate() {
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

    pub(crate) fn get_every<T: Pod>(
        &self,
        from: Remote<'_, T>,
        into: &mut [T],
        strides: Strides,
    ) -> Result<()> {
        let reach = self.resolve_strided::<T>(
            from.place,
            ("get_strided", Some(Operation::Get)),
            strides,
            into.len(),
        )?;
        let elements = into.iter_mut().step_by(strides.local).take(strides.count);
        let address = match reach {
            Reach::OnNode(address) => address,
            Reach::Remote(_) if size_of::<T>() == 0 => return Ok(()),
            Reach::Remote(remote) => {
                return self.get_strided_remote(remote, strides.in_bytes::<T>(), elements.map(bytes_of_mut));
            }
        };
        for (step, element) in elements.enumerate() {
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
