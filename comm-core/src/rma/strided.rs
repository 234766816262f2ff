//! Copies runs that lie apart into and out of symmetric arrays.

use std::slice;

use super::Access;
use super::segment::{Place, Reach};
use crate::Result;
use crate::base::statistics::Operation;
use crate::net::Frame;

/// Between nodes, runs are packed into frames of this size, unless each is worth a frame of its own.
const PACKED: usize = 256 << 10;
const LONGEST_PACKED_RUN: usize = 4 << 10;

/// `count` runs of `element` items, which start so many items apart in an array and in private memory.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Spacing {
    pub element: usize,
    pub count: usize,
    pub remote: usize,
    pub local: usize,
}

impl Spacing {
    /// The items from the first to the last in the array, or more than any has.
    pub fn span(self) -> usize {
        let steps = self.count.checked_sub(1);
        steps.map_or(0, |steps| steps.saturating_mul(self.remote).saturating_add(self.element))
    }
}

impl Access {
    /// # Safety
    /// `T` is the array's element type, and the runs from `data` are readable.
    #[inline]
    pub(crate) unsafe fn put_spaced<T>(&self, to: Place<'_>, data: *const T, spacing: Spacing) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy_spaced::<T, true>(to, data.cast_mut(), spacing) }
    }

    /// # Safety
    /// `T` is the array's element type, and the runs from `into` are writable and do not overlap.
    #[inline]
    pub(crate) unsafe fn get_spaced<T>(&self, from: Place<'_>, into: *mut T, spacing: Spacing) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy_spaced::<T, false>(from, into, spacing) }
    }

    /// # Safety
    /// As for one of those two.
    #[inline]
    unsafe fn copy_spaced<T, const IS_PUT: bool>(
        &self,
        place: Place<'_>,
        local: *mut T,
        spacing: Spacing,
    ) -> Result<()> {
        let (name, operation) =
            if IS_PUT { ("put_strided", Operation::Put) } else { ("get_strided", Operation::Get) };
        let (count, len) = (spacing.count, spacing.element * size_of::<T>());
        // The stride may be anything if there is only one run.
        let stride = if count > 1 { spacing.remote.saturating_mul(size_of::<T>()) } else { 0 };
        let run = |step: usize| local.wrapping_add(step * spacing.local).cast::<u8>();
        // Copies some of the runs to or from places that lie `stride` bytes apart.
        let copy = |steps: std::ops::Range<usize>, start: *mut u8, stride: usize| {
            for (index, step) in steps.enumerate() {
                let other = start.wrapping_add(index * stride);
                let [to, from] = if IS_PUT { [other, run(step)] } else { [run(step), other] };
                // SAFETY: the caller's promise, the places have been resolved or allocated, and any bytes are a `T`.
                unsafe { self.copier.copy(to, from, len) };
            }
        };
        match place.resolve::<T>(self, (name, Some(operation)), spacing.span(), count * len)? {
            Reach::OnNode(start) => copy(0..count, start.cast(), stride),
            Reach::Remote(_) if len == 0 => {}
            Reach::Remote(at) if len > LONGEST_PACKED_RUN => {
                // SAFETY: the caller's promise.
                (0..count).try_for_each(|step| unsafe {
                    match IS_PUT {
                        true => self.put_remote(
                            name,
                            at.skip(step * stride),
                            slice::from_raw_parts(run(step), len),
                        ),
                        false => self.get_remote(
                            name,
                            at.skip(step * stride),
                            slice::from_raw_parts_mut(run(step), len),
                        ),
                    }
                })?
            }
            Reach::Remote(at) => {
                let mut packed = Vec::new();
                for first in (0..count).step_by(PACKED / len) {
                    let (steps, (window, offset)) =
                        (first..count.min(first + PACKED / len), at.skip(first * stride).address());
                    let [element, stride, count] = [len, stride, steps.len()].map(|value| value as u64);
                    packed.resize(steps.len() * len, 0);
                    if IS_PUT {
                        copy(steps, packed.as_mut_ptr(), len);
                        self.write_remote(name, at, &packed, |_, _| Frame::PutStrided {
                            window,
                            offset,
                            element,
                            stride,
                        })?;
                    } else {
                        let request =
                            |request| Frame::GetStrided { request, window, offset, element, stride, count };
                        self.ask_remote(name, at, &mut packed, request)?;
                        copy(steps, packed.as_mut_ptr(), len);
                    }
                }
            }
        }
        Ok(())
    }
}
