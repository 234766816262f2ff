//! Where the bytes of a box lie in an array, and copying them out of it and into it.

use std::ops::Range;

/// A box as equally long runs of bytes. Its bytes are numbered from 0, in the order of the file.
#[derive(Debug)]
pub(super) struct Strided {
    start: usize,
    run: usize,
    /// The count and the stride of each loop around a run, the innermost first.
    loops: Vec<(usize, usize)>,
    len: usize,
}

/// The distance in bytes between neighbours along each dimension of a row-major array.
pub(super) fn row_major_strides(shape: &[usize], element: usize) -> Vec<usize> {
    (1..=shape.len()).map(|inner| element * shape[inner..].iter().product::<usize>()).collect()
}

impl Strided {
    /// Takes the first index, the length and the stride of each dimension, from the one that is fastest in the file.
    pub(super) fn new(element: usize, dimensions: impl Iterator<Item = [usize; 3]>) -> Self {
        let mut new = Self { start: 0, run: element, loops: Vec::new(), len: element };
        for [first, count, stride] in dimensions {
            (new.start, new.len) = (new.start.saturating_add(first * stride), new.len * count);
            match new.loops.last_mut() {
                _ if count == 1 => {}
                None if stride == new.run => new.run *= count,
                Some((inner, inner_stride)) if *inner * *inner_stride == stride => *inner *= count,
                _ => new.loops.push((count, stride)),
            }
        }
        new
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn run_count(&self) -> usize {
        self.len.checked_div(self.run).unwrap_or(0)
    }

    /// Where byte `index` of the box lies.
    pub(super) fn position(&self, index: usize) -> usize {
        let (mut position, mut rest) = (self.start + index % self.run, index / self.run);
        for &(count, stride) in &self.loops {
            (position, rest) = (position + rest % count * stride, rest / count);
        }
        position
    }

    /// The positions from the first of these bytes to the last, if there are any. The strides must grow outwards.
    pub(super) fn span(&self, bytes: &Range<usize>) -> Option<Range<usize>> {
        (!bytes.is_empty()).then(|| self.position(bytes.start)..self.position(bytes.end - 1) + 1)
    }

    /// Where these bytes lie, if they are in one run.
    pub(super) fn as_run(&self, bytes: &Range<usize>) -> Option<Range<usize>> {
        self.span(bytes).filter(|_| bytes.start % self.run + bytes.len() <= self.run)
    }

    /// The bytes of the box that lie at `positions`. The strides must grow outwards.
    pub(super) fn within(&self, positions: &Range<usize>) -> Range<usize> {
        if self.len == 0 {
            0..0
        } else {
            self.count_before(positions.start)..self.count_before(positions.end)
        }
    }

    fn count_before(&self, position: usize) -> usize {
        let (mut rest, mut inner_len, mut before) = (position.saturating_sub(self.start), self.len, 0);
        for &(count, stride) in self.loops.iter().rev() {
            if rest / stride >= count {
                return before + inner_len;
            }
            inner_len /= count;
            (before, rest) = (before + rest / stride * inner_len, rest % stride);
        }
        before + rest.min(self.run)
    }

    /// All bytes of the box, cut at the end of each run and into pieces of at most `longest`.
    pub(super) fn pieces(&self, longest: usize) -> impl Iterator<Item = Range<usize>> {
        (0..self.run_count()).flat_map(move |run| {
            let end = (run + 1) * self.run;
            (run * self.run..end).step_by(longest).map(move |start| start..end.min(start + longest))
        })
    }

    /// Fills `packed` with the bytes of the box from `first` on. `array` begins at the position `origin`.
    pub(super) fn pack(&self, first: usize, array: &[u8], origin: usize, packed: &mut [u8]) {
        self.each_run(first..first + packed.len(), |at, index, len| {
            packed[index - first..][..len].copy_from_slice(&array[at - origin..][..len]);
        });
    }

    /// The reverse of [`pack`](Self::pack).
    pub(super) fn unpack(&self, first: usize, array: &mut [u8], origin: usize, packed: &[u8]) {
        self.each_run(first..first + packed.len(), |at, index, len| {
            array[at - origin..][..len].copy_from_slice(&packed[index - first..][..len]);
        });
    }

    /// Gives `copy` the position, the number and the length of each run among `bytes`.
    fn each_run(&self, bytes: Range<usize>, mut copy: impl FnMut(usize, usize, usize)) {
        let ((count, stride), mut index) = (self.loops.first().copied().unwrap_or((1, 0)), bytes.start);
        while index < bytes.end {
            let (at, left, skipped) = (self.position(index), bytes.end - index, index % self.run);
            let (len, runs) = match skipped > 0 || left < self.run {
                true => (left.min(self.run - skipped), 1),
                false => (self.run, (left / self.run).min(count - index / self.run % count)),
            };
            macro_rules! copy_runs {
                ($len:expr) => {
                    (0..runs).for_each(|run| copy(at + run * stride, index + run * $len, $len))
                };
            }
            // With a constant length, a short run is copied by one instruction instead of a call.
            match len {
                4 => copy_runs!(4),
                8 => copy_runs!(8),
                16 => copy_runs!(16),
                _ => copy_runs!(len),
            }
            index += runs * len;
        }
    }
}
