//! A contiguous copy of an array that is strided, unaligned or in the other byte order.

use super::{Access, Span};
use crate::element::Dtype;
use crate::error::Refusal;

/// Where an array's elements are.
pub(super) struct Layout<'a> {
    pub(super) start: *mut u8,
    pub(super) dtype: Dtype,
    pub(super) shape: &'a [isize],
    /// With the bytes in a unit of them. `None` is C's order.
    pub(super) strides: Option<(&'a [isize], isize)>,
    pub(super) is_swapped: bool,
    pub(super) is_writable: bool,
}

impl<'a> Layout<'a> {
    pub(super) fn new(start: *mut u8, dtype: Dtype, shape: &'a [isize]) -> Self {
        Self { start, dtype, shape, strides: None, is_swapped: false, is_writable: true }
    }

    /// In bytes.
    pub(super) fn len(&self) -> Result<usize, Refusal> {
        let len =
            self.shape.iter().try_fold(self.dtype.size as isize, |len, &extent| len.checked_mul(extent));
        len.and_then(|len| len.try_into().ok())
            .ok_or_else(|| "is larger than any memory; pass a part of it".into())
    }

    /// The extent and the stride in bytes of each dimension that has several indices, innermost first.
    fn dimensions(&self) -> impl Iterator<Item = (isize, isize)> {
        let mut dense = self.dtype.size as isize;
        let dimension = move |(at, &extent): (usize, &isize)| {
            let stride = self.strides.map_or(dense, |(strides, unit)| strides[at].wrapping_mul(unit));
            dense *= extent;
            (extent, stride)
        };
        self.shape.iter().enumerate().rev().map(dimension).filter(|&(extent, _)| extent > 1)
    }

    /// The address after the last element.
    pub(super) fn end(&self) -> usize {
        let reach =
            self.dimensions().map(|(extent, stride)| (extent - 1).saturating_mul(stride.max(0)) as usize);
        reach.fold(self.start.addr() + self.dtype.size, usize::saturating_add)
    }

    /// Whether each stride steps over all that the shorter ones reach, as after any slicing or transposing.
    fn are_elements_apart(&self) -> bool {
        let mut dimensions =
            Vec::from_iter(self.dimensions().map(|(extent, stride)| (stride.unsigned_abs(), extent)));
        dimensions.sort_unstable();
        let widen = |reach: usize, (stride, extent): (usize, isize)| {
            stride.checked_mul(extent as usize - 1)?.checked_add(reach).filter(|_| stride >= reach)
        };
        dimensions.into_iter().try_fold(self.dtype.size, widen).is_some()
    }

    pub(super) fn is_plain(&self) -> bool {
        let dense =
            |dense: isize, (extent, stride): (isize, isize)| (stride == dense).then_some(dense * extent);
        !self.is_swapped
            && self.start.addr().is_multiple_of(self.dtype.part())
            && self.dimensions().try_fold(self.dtype.size as isize, dense).is_some()
    }
}

pub(super) struct Staged {
    copy: Vec<u128>,
    len: usize,
    start: *mut u8,
    /// The bytes that are contiguous in the original, and the dimensions around them, innermost first.
    run: usize,
    dimensions: Vec<(isize, isize)>,
    /// The size of the numbers whose bytes are to be reversed.
    swapped: Option<usize>,
    access: Access,
}

impl Staged {
    /// An output is copied too, since a call may fill only a part of it.
    ///
    /// # Safety
    /// The elements are alive, and there are some.
    pub(super) unsafe fn of(layout: &Layout<'_>, access: Access) -> Result<Self, Refusal> {
        let (len, mut run, mut dimensions) = (layout.len()?, layout.dtype.size, Vec::new());
        if access == Access::Write && !layout.are_elements_apart() {
            return Err("has elements that share memory, but the call writes to it; pass a copy".into());
        }
        for (extent, stride) in layout.dimensions() {
            if dimensions.is_empty() && stride == run as isize {
                run *= extent as usize;
            } else {
                dimensions.push((extent, stride));
            }
        }
        let copy = bytemuck::allocation::try_zeroed_vec(len.div_ceil(size_of::<u128>()))
            .map_err(|()| format!("needs a contiguous copy of {len} bytes, for which there is no memory"))?;
        let swapped = layout.is_swapped.then(|| layout.dtype.part());
        let mut staged = Self { copy, len, start: layout.start, run, dimensions, swapped, access };
        // SAFETY: the caller's promise.
        unsafe { staged.transfer::<true>() };
        staged.swap();
        Ok(staged)
    }

    pub(super) fn span(&mut self) -> Span {
        Span::new(self.copy.as_mut_ptr().cast(), self.len)
    }

    /// Does nothing for an input, or the second time.
    ///
    /// # Safety
    /// The original is alive.
    pub(super) unsafe fn write_back(&mut self) {
        if std::mem::replace(&mut self.access, Access::Read) == Access::Write {
            self.swap();
            // SAFETY: the caller's promise, and an output is writable.
            unsafe { self.transfer::<false>() };
        }
    }

    fn swap(&mut self) {
        if let Some(part) = self.swapped {
            bytemuck::cast_slice_mut::<_, u8>(&mut self.copy).chunks_mut(part).for_each(<[u8]>::reverse);
        }
    }

    /// # Safety
    /// The original is alive, and writable unless it is the source.
    unsafe fn transfer<const INWARD: bool>(&mut self) {
        let (&(count, stride), outer) = self.dimensions.split_first().unwrap_or((&(1, 0), &[]));
        let (mut index, mut row, copy) =
            (vec![0; outer.len()], self.start, self.copy.as_mut_ptr().cast::<u8>());
        for offset in (0..self.len).step_by(self.run * count as usize) {
            let copy_runs = |run: usize| {
                for at in 0..count {
                    let (theirs, ours) =
                        (row.wrapping_offset(at * stride), copy.wrapping_add(offset + at as usize * run));
                    // SAFETY: one is a run of the original, and the other its place in the copy.
                    unsafe {
                        if INWARD {
                            ours.copy_from_nonoverlapping(theirs, run)
                        } else {
                            theirs.copy_from_nonoverlapping(ours, run)
                        }
                    }
                }
            };
            // A constant length makes each copy one instruction.
            match self.run {
                4 => copy_runs(4),
                8 => copy_runs(8),
                run => copy_runs(run),
            }
            for (at, &(extent, stride)) in index.iter_mut().zip(outer) {
                *at = (*at + 1) % extent;
                row = row.wrapping_offset(if *at == 0 { (1 - extent) * stride } else { stride });
                if *at != 0 {
                    break;
                }
            }
        }
    }
}
