//! Copies into and out of symmetric arrays.

use std::sync::Arc;

use bytemuck::{Pod, must_cast_slice, must_cast_slice_mut};

use super::segment::{Place, Reach, Segment};
use super::{Access, Remote, RemoteAtomic};
use crate::Result;
use crate::base::atom::Signal;
use crate::base::atom::sealed::Word;
use crate::base::copy::{STREAM_FROM, make_way};
use crate::base::statistics::Operation;
use crate::base::update::Action;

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
                self.write_long(place.segment, place.rank, to, from, len);
            }
        }
    }

    /// # Safety
    /// As for `Copier::copy`.
    #[inline(never)]
    unsafe fn write_long(&self, segment: &Segment, rank: usize, to: *mut u8, from: *const u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.writer_for(segment.group.members[rank]).write_last(to, from, len) }
    }

    #[inline(always)]
    #[track_caller]
    pub(crate) fn put_slice<T: Pod>(&self, to: Remote<'_, T>, data: &[T]) -> Result<()> {
        let Place { segment, rank, index } = to.place;
        if self.try_put(to.place, data) { Ok(()) } else { self.put_slowly(segment, rank, index, data) }
    }

    /// Makes a put that needs nothing but the copy, and says whether it is one.
    #[inline(always)]
    pub(crate) fn try_put<T: Pod>(&self, to: Place<'_>, data: &[T]) -> bool {
        // SAFETY: just resolved.
        to.at_once(self, data.len()).map(|address| unsafe { self.write(to, address, data) }).is_some()
    }

    /// The slow paths take a place in pieces, which lets the caller keep it in registers.
    #[cold]
    #[inline(never)]
    #[track_caller]
    pub(crate) fn put_slowly<T: Pod>(
        &self,
        segment: &Segment,
        rank: usize,
        index: usize,
        data: &[T],
    ) -> Result<()> {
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
            let [to, flag] = [to.place, flag.place].map(|place| (place.segment, place.rank, place.index));
            return self.put_and_signal_slowly((to.0, to.1), to.2, data, (flag.0, flag.1), flag.2, signal);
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
        let (action, value) = signal.as_update();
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
        let Place { segment, rank, index } = from.place;
        if self.try_get(from.place, into) { Ok(()) } else { self.get_slowly(segment, rank, index, into) }
    }

    /// As [`try_put`](Self::try_put).
    #[inline(always)]
    pub(crate) fn try_get<T: Pod>(&self, from: Place<'_>, into: &mut [T]) -> bool {
        let Some(address) = from.at_once::<T>(self, into.len()) else { return false };
        // SAFETY: just resolved for that many elements, and any bytes are a `T`.
        unsafe { self.copier.fetch(into.as_mut_ptr().cast(), address.cast(), size_of_val(into)) };
        true
    }

    #[cold]
    #[inline(never)]
    #[track_caller]
    pub(crate) fn get_slowly<T: Pod>(
        &self,
        segment: &Segment,
        rank: usize,
        index: usize,
        into: &mut [T],
    ) -> Result<()> {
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
}
