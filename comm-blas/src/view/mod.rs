//! Checked views of slices and device arrays.

mod matrix;
mod operand;
mod scalar;
mod vector;

use std::marker::PhantomData;

use bytemuck::Pod;
use comm_core::{Error, Result};
use comm_gpu::internal::Address;
use comm_gpu::{Device, Slice};

pub use self::matrix::{Matrix, MatrixMut, Order};
pub(crate) use self::operand::{Op, Operand};
pub use self::scalar::Scalar;
pub use self::vector::{Vector, VectorMut};

/// Borrowed elements. The view that holds them knows whether they may be written.
#[derive(Clone, Copy, Debug)]
enum Memory<'a, T> {
    Host { start: Address, len: usize, borrow: PhantomData<&'a [T]> },
    Device(Slice<'a, T>),
}

impl<T: Pod> Memory<'_, T> {
    fn len(&self) -> usize {
        match self {
            Self::Host { len, .. } => *len,
            Self::Device(slice) => slice.len(),
        }
    }

    /// `len` elements from `at`, all of which exist.
    fn part(self, at: usize, len: usize) -> Self {
        match self {
            Self::Host { start, borrow, .. } => {
                Self::Host { start: start + (at * size_of::<T>()) as Address, len, borrow }
            }
            Self::Device(slice) => Self::Device(slice.slice(at..at + len)),
        }
    }
}

/// `lines` runs of `inner` neighbouring elements, `leading` apart, which lie within `memory` and do not
/// overlap. A line is a column in column order, a row in row order, and one element of a vector.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lines<'a, T> {
    memory: Memory<'a, T>,
    pub(crate) inner: usize,
    pub(crate) lines: usize,
    leading: usize,
}

/// The elements from the first of `count` runs of `len` to the end of the last, unless that overflows.
fn extent(len: usize, count: usize, step: usize) -> Option<usize> {
    if len == 0 || count == 0 { Some(0) } else { (count - 1).checked_mul(step)?.checked_add(len) }
}

fn check_extent(operation: &'static str, what: &str, needed: Option<usize>, len: usize) -> Result<usize> {
    needed.filter(|&needed| needed <= len).ok_or_else(|| {
        let needed = needed.map_or(format!("more than {}", usize::MAX), |needed| needed.to_string());
        Error::invalid(operation, format!("{what} spans {needed} elements, but its buffer has {len}"))
    })
}

impl<'a, T: Pod> Lines<'a, T> {
    fn new(name: &'static str, data: Self, inner: usize, lines: usize, leading: usize) -> Result<Self> {
        if data.lines > 1 && data.leading != 1 {
            return Err(Error::invalid(name, "the buffer is itself strided; view the whole of its memory"));
        }
        let memory = data.memory.part(0, data.lines);
        check_extent(name, "the view", extent(inner, lines, leading), memory.len())?;
        Ok(Self { memory, inner, lines, leading })
    }

    /// A rectangle that lies within it.
    fn part(self, (skip_inner, inner): (usize, usize), (skip_lines, lines): (usize, usize)) -> Self {
        let at = if inner == 0 || lines == 0 { 0 } else { skip_lines * self.leading + skip_inner };
        Self { memory: self.memory.part(at, self.memory.len() - at), inner, lines, ..self }
    }

    /// Where it is, if that is on `device`, or without one on the host.
    pub(crate) fn locate(&self, call: &'static str, role: &str, device: Option<&Device>) -> Result<Operand> {
        let refuse = |detail: String| Err(Error::invalid(call, detail));
        let start = match (self.memory, device) {
            (Memory::Host { start, .. }, None) => start,
            (Memory::Device(slice), Some(device)) if slice.device() == device => {
                slice.span(call, device)?.start
            }
            (Memory::Device(slice), _) => {
                let wanted = device.map_or("the host".to_owned(), Device::to_string);
                return refuse(format!("{role} is on {}, but must be on {wanted}", slice.device()));
            }
            (Memory::Host { .. }, Some(device)) => {
                return refuse(format!("{role} is on the host, but must be on {device}"));
            }
        };
        let (inner, lines, size) = (self.inner, self.lines, size_of::<T>());
        // GPUs load a complex number whole, and Rust aligns only its parts.
        if device.is_some() && inner > 0 && lines > 0 && !start.is_multiple_of(size as Address) {
            return refuse(format!("{role} is not aligned to the {size} bytes of an element"));
        }
        // A distance that is never stepped must not exceed the library's integers.
        let leading = if inner == 0 || lines <= 1 { inner.max(1) } else { self.leading };
        Ok(Operand { start, size, inner, lines, leading, count: 1, step: 0, op: Op::Plain })
    }

    /// Checks that `count` such views, `step` elements apart, fit in the buffer.
    pub(crate) fn check_batch(
        &self,
        call: &'static str,
        role: &str,
        count: usize,
        step: usize,
    ) -> Result<()> {
        let all = extent(self.inner, self.lines, self.leading).and_then(|one| extent(one, count, step));
        check_extent(call, role, all, self.memory.len()).map(drop)
    }
}
