//! The libraries that can be timed in this process, behind one set of calls.

use comm_mpi::internal::Direct;
use unicomm::{Op, Result, Team};

/// Messages and collectives. Rounds are compiled for each library, so the trait costs none of them a call.
pub trait Library {
    /// This rank's number, and the number of ranks.
    fn place(&self) -> (usize, usize);
    /// Waits for every rank.
    fn barrier(&self) -> Result<()>;
    /// Sends a message.
    fn send(&self, data: &[u8], to: usize) -> Result<()>;
    /// Receives a message that fills `into`.
    fn recv(&self, into: &mut [u8], from: usize) -> Result<()>;
    /// Copies the root's `data` to every rank.
    fn broadcast(&self, data: &mut [u8], root: usize) -> Result<()>;
    /// Sums `data` over all ranks, in place.
    fn sum(&self, data: &mut [f32]) -> Result<()>;
    /// Collects every rank's `mine`.
    fn all_gather(&self, mine: &[u8], all: &mut [u8]) -> Result<()>;
    /// Exchanges blocks of `each` bytes.
    fn all_to_all(&self, outgoing: &[u8], incoming: &mut [u8], each: usize) -> Result<()>;
    /// The team for one-sided calls, if the library has them.
    fn one_sided(&self) -> Option<&Team> {
        None
    }
}

impl Library for Team {
    #[inline]
    fn place(&self) -> (usize, usize) {
        (self.rank(), self.size())
    }

    #[inline(always)]
    fn barrier(&self) -> Result<()> {
        Team::barrier(self)
    }

    #[inline(always)]
    fn send(&self, data: &[u8], to: usize) -> Result<()> {
        Team::send(self, data, to, 0)
    }

    #[inline(always)]
    fn recv(&self, into: &mut [u8], from: usize) -> Result<()> {
        Team::recv(self, into, from, 0).map(drop)
    }

    #[inline(always)]
    fn broadcast(&self, data: &mut [u8], root: usize) -> Result<()> {
        Team::broadcast(self, data, root)
    }

    #[inline(always)]
    fn sum(&self, data: &mut [f32]) -> Result<()> {
        self.all_reduce(data, Op::Sum)
    }

    #[inline(always)]
    fn all_gather(&self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        Team::all_gather(self, mine, all)
    }

    #[inline(always)]
    fn all_to_all(&self, outgoing: &[u8], incoming: &mut [u8], _: usize) -> Result<()> {
        Team::all_to_all(self, outgoing, incoming)
    }

    fn one_sided(&self) -> Option<&Team> {
        Some(self)
    }
}

impl Library for Direct<'_> {
    fn place(&self) -> (usize, usize) {
        (self.communicator().rank(), self.communicator().size())
    }

    fn barrier(&self) -> Result<()> {
        Direct::barrier(self)
    }

    fn send(&self, data: &[u8], to: usize) -> Result<()> {
        Direct::send(self, data, to)
    }

    fn recv(&self, into: &mut [u8], from: usize) -> Result<()> {
        Direct::recv(self, into, from)
    }

    fn broadcast(&self, data: &mut [u8], root: usize) -> Result<()> {
        Direct::broadcast(self, data, root)
    }

    fn sum(&self, data: &mut [f32]) -> Result<()> {
        Direct::sum(self, data)
    }

    fn all_gather(&self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        Direct::all_gather(self, mine, all)
    }

    fn all_to_all(&self, outgoing: &[u8], incoming: &mut [u8], each: usize) -> Result<()> {
        Direct::all_to_all(self, outgoing, incoming, each)
    }
}
