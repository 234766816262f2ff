//! Cutting a buffer into parts, which reads and copies nothing.

use std::iter::FusedIterator;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use crate::{Bytes, Error};

impl Bytes {
    /// The bytes before `at` and the bytes from `at` on. Either part may be empty.
    pub fn split_at(self, at: usize) -> Result<(Bytes, Bytes), Error> {
        if at > self.len {
            return Err(self.out_of_range(format!("split at {at}")));
        }
        Ok((self.part(0, at), self.part(at, self.len - at)))
    }

    /// A buffer of the bytes in `range`.
    ///
    /// A part of loaded memory shares that memory, and keeps all of it alive. A part of a window that
    /// is not loaded is a window of its own, which will load only its own range.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Bytes, Error> {
        // Wide enough that `..=usize::MAX` is out of range like any other.
        let start = match range.start_bound() {
            Bound::Included(&start) => start as u128,
            Bound::Excluded(&start) => start as u128 + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end as u128 + 1,
            Bound::Excluded(&end) => end as u128,
            Bound::Unbounded => self.len as u128,
        };
        if start > end || end > self.len as u128 {
            return Err(self.out_of_range(format!("slice {start}..{end}")));
        }
        Ok(self.part(start as usize, (end - start) as usize))
    }

    /// Part `index` of `count` consecutive parts, cut only at multiples of `unit` bytes, such as the
    /// size of an element or a row. Their lengths differ by at most one unit, the longer ones first.
    ///
    /// ```
    /// let rows = comm_bytes::Bytes::from_static(b"aabbccddee");
    /// assert_eq!(rows.shard(0, 2, 2)?, b"aabbcc");
    /// assert_eq!(rows.shard(1, 2, 2)?, b"ddee");
    /// # Ok::<(), comm_bytes::Error>(())
    /// ```
    pub fn shard(&self, index: usize, count: usize, unit: usize) -> Result<Bytes, Error> {
        if index >= count {
            let detail = format!("there is no part {index} among {count}; parts count from 0");
            return Err(Error::InvalidArgument { operation: "shard", detail });
        }
        if !self.len.is_multiple_of(unit) {
            return Err(Error::ElementSize {
                element: "units",
                size: unit,
                len: self.len,
                path: self.path(),
            });
        }
        let units = self.len.checked_div(unit).unwrap_or(0);
        let boundary = |index: usize| (units / count * index + index.min(units % count)) * unit;
        Ok(self.part(boundary(index), boundary(index + 1) - boundary(index)))
    }

    /// Consecutive parts of `size` bytes, of which the last may be shorter.
    ///
    /// Each part of a window loads by itself and frees its memory when dropped, so a file of any
    /// length can be read in `size` bytes of memory.
    pub fn chunks(&self, size: usize) -> Result<Chunks, Error> {
        if size == 0 {
            let detail = "the size of a chunk must be at least 1".into();
            return Err(Error::InvalidArgument { operation: "chunks", detail });
        }
        Ok(Chunks { whole: self.clone(), next: 0, size })
    }

    /// The `len` bytes from `from`, which lie within this buffer.
    fn part(&self, from: usize, len: usize) -> Bytes {
        match self.unloaded() {
            Some(window) if len < self.len => {
                Bytes::from_window(Arc::clone(&window.file), window.offset + from as u64, len)
            }
            _ => Bytes { store: self.store.clone(), start: self.start + from, len },
        }
    }

    #[cold]
    pub(crate) fn out_of_range(&self, action: String) -> Error {
        Error::OutOfRange { action, len: self.len, path: self.path() }
    }
}

/// The iterator that [`Bytes::chunks`] returns.
#[derive(Clone, Debug)]
pub struct Chunks {
    whole: Bytes,
    next: usize,
    size: usize,
}

impl Iterator for Chunks {
    type Item = Bytes;

    fn next(&mut self) -> Option<Bytes> {
        let (from, len) = (self.next, self.size.min(self.whole.len - self.next));
        self.next += len;
        (len > 0).then(|| self.whole.part(from, len))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let count = (self.whole.len - self.next).div_ceil(self.size);
        (count, Some(count))
    }
}

impl ExactSizeIterator for Chunks {}
impl FusedIterator for Chunks {}
