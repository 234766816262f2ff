//! Collectives among ranks that have all mapped each other: after a barrier, each reads what it needs.

use comm_core::{Error, Result};

use super::pool::HALF;
use super::{Agreed, Buffers};
use crate::driver::Address;
use crate::heap::Location;
use crate::kernels::{Barrier, Kernel};
use crate::local::Span;

/// Up to here a copy to the bounce space costs less than the second barrier that it saves.
pub(super) const SHORT: usize = 256 << 10;

/// A part of every block of every rank's input, where peers can read it.
pub(super) struct Round {
    /// Where the part of each rank's first block is mapped here.
    sources: Vec<Address>,
    stride: usize,
    /// Where the part begins in a block, and its length.
    pub(super) at: usize,
    pub(super) bytes: usize,
}

impl Round {
    pub(super) fn source(&self, rank: usize, block: usize) -> Span {
        Span { start: self.sources[rank] + (block * self.stride) as u64, bytes: self.bytes }
    }
}

impl Agreed<'_> {
    /// Holds the stream until every rank's has come this far.
    pub(super) fn barrier(&self) -> Result<()> {
        if self.gpu.size() == 1 {
            return Ok(());
        } else if !self.spins {
            return self.gpu.host_collectives.barrier(&self.call);
        }
        let barrier = Barrier { team: self.call.team, epoch: self.gpu.pool.barriers.next() };
        // SAFETY: every rank is mapped, and counts its barriers alike.
        unsafe { self.gpu.kernels.run(Kernel::Barrier, 0, &barrier, self.call.stream) }
    }

    /// All ranks from this one on, so that they do not all read from the same peer at once.
    pub(super) fn ranks(&self) -> impl Iterator<Item = usize> + use<> {
        (self.gpu.rank()..self.gpu.size()).chain(0..self.gpu.rank())
    }

    /// Whether peers can read the inputs where they are, and should.
    pub(super) fn is_direct(&self) -> bool {
        self.buffers.input.bytes > SHORT && self.calls.iter().all(|call| call.input().is_some())
    }

    /// Runs `read` for each round, once every rank's part is in place.
    pub(super) fn rounds(&self, is_direct: bool, read: impl Fn(&Round) -> Result<()>) -> Result<()> {
        let Buffers { input, block, .. } = self.buffers;
        if self.gpu.size() == 1 {
            return read(&Round { sources: vec![input.start], stride: block, at: 0, bytes: block });
        }
        if !is_direct {
            return self.bounced(|round, _| self.barrier().and_then(|()| read(round)));
        }
        let heap = self.gpu.heap.borrow();
        let sources = self.calls.iter().enumerate().map(|(rank, call)| {
            // Only the root of a broadcast needs to have its data there.
            let Some(location) = call.input() else { return Ok(0) };
            let span = heap.directory().resolve(rank, location, input.bytes);
            span.map(|span| span.start)
                .ok_or_else(|| Error::unusable(format!("the data of rank {rank} is not in the heap")))
        });
        let round = Round { sources: sources.collect::<Result<_>>()?, stride: block, at: 0, bytes: block };
        self.barrier()?;
        read(&round)?;
        // Later work may change the input.
        self.barrier()
    }

    /// Copies the input to the bounce space a part at a time, and runs `body`, which must begin with a barrier.
    ///
    /// A half is written again two rounds later. By then every rank has come to the barrier of the round
    /// between, and so has done with it.
    pub(super) fn bounced(&self, body: impl Fn(&Round, Location) -> Result<()>) -> Result<()> {
        let (gpu, Buffers { input, block, gives, .. }) = (self.gpu, self.buffers);
        let bounce = gpu.pool.bounce.as_ref().expect("mapped ranks have bounce space");
        let blocks = input.bytes / block;
        let stride = if input.bytes <= HALF { block } else { HALF / blocks / 256 * 256 };
        for at in (0..block).step_by(stride) {
            let half = gpu.pool.rounds.next() % 2 * HALF as u64;
            let sources = (0..gpu.size()).map(|rank| bounce.address(rank) + half).collect();
            let round = Round { sources, stride, at, bytes: stride.min(block - at) };
            if gives && stride == block {
                self.copy(Span { bytes: input.bytes, ..round.source(gpu.rank(), 0) }, input)?;
            } else if gives {
                (0..blocks).try_for_each(|index| {
                    self.copy(round.source(gpu.rank(), index), input.part(index * block + at, round.bytes))
                })?;
            }
            body(&round, bounce.location + half)?;
        }
        Ok(())
    }

    /// The round's part of a block of the output.
    pub(super) fn target(&self, round: &Round, block: usize) -> Span {
        self.buffers.output.part(block * self.buffers.block + round.at, round.bytes)
    }

    pub(super) fn copy(&self, to: Span, from: Span) -> Result<()> {
        assert_eq!(to.bytes, from.bytes);
        if to == from {
            return Ok(());
        }
        // SAFETY: both are parts of checked buffers or of the bounce space, which overlap only if they are equal.
        unsafe { self.call.stream.copy_raw(to.start, from.start, to.bytes) }
    }

    pub(super) fn broadcast(&self, root: usize) -> Result<()> {
        let is_direct = self.buffers.block > SHORT && self.calls[root].input().is_some();
        self.rounds(is_direct, |round| match self.buffers.gets {
            true => self.copy(self.target(round, 0), round.source(root, 0)),
            false => Ok(()),
        })
    }

    /// Copies one block of each rank's input to that rank's block of the output.
    pub(super) fn collect(&self, block: usize) -> Result<()> {
        self.rounds(self.is_direct(), |round| {
            self.ranks().try_for_each(|rank| self.copy(self.target(round, rank), round.source(rank, block)))
        })
    }
}
