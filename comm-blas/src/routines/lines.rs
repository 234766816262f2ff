//! Copies of the lines of a matrix, on the host and on a stream.

use bytemuck::Pod;
use comm_core::Result;
use comm_gpu::Stream;
use comm_gpu::internal::Pitched;

use crate::view::Operand;

/// Copies the lines of `from` to those of `to`, or across them if it `turns`.
///
/// # Safety
///
/// Both are valid on the host, have the sizes for that, and do not overlap.
pub(crate) unsafe fn copy_on_host<T: Pod>(to: Operand, from: Operand, turns: bool) {
    /// Lines in a tile, so that a turned copy uses the whole of each cache line that it reads.
    const TILE: usize = 16;
    let (target, source) = (to.pointer::<T>(), from.pointer::<T>());
    // SAFETY: each index is within its matrix.
    unsafe {
        if to.is_empty() {
        } else if turns {
            for first in (0..to.lines).step_by(TILE) {
                for at in 0..to.inner {
                    for line in first..to.lines.min(first + TILE) {
                        *target.add(line * to.leading + at) = *source.add(at * from.leading + line);
                    }
                }
            }
        } else if to.is_dense() && from.is_dense() {
            target.copy_from_nonoverlapping(source, to.inner * to.lines);
        } else {
            for line in 0..to.lines {
                target
                    .add(line * to.leading)
                    .copy_from_nonoverlapping(source.add(line * from.leading), to.inner);
            }
        }
    }
}

/// Queues a copy of the lines of `from` to those of `to`.
///
/// # Safety
///
/// Both are in pinned memory or that of the stream's device, have one size that is not empty, and do not overlap.
pub(crate) unsafe fn copy_on_stream(stream: &Stream, to: Operand, from: Operand) -> Result<()> {
    let (driver, width) = (stream.device().enter()?, to.inner * to.size);
    let pitched = |of: Operand| Pitched { start: of.start, pitch: of.leading * of.size };
    // SAFETY: the caller vouches for both, and neither kind of memory is freed while a stream is busy.
    unsafe {
        if to.is_dense() && from.is_dense() {
            driver.copy(to.start, from.start, width * to.lines, stream.raw())
        } else {
            driver.copy_2d(pitched(to), pitched(from), width, to.lines, stream.raw())
        }
    }
}
