//! The libraries that can be timed in this process, behind one set of calls.

use comm_mpi::internal::{Blocks, Direct};
use unicomm::{Op, Result, Team};

/// A collective, or a set of non-blocking calls, with its arguments. Reductions are sums.
#[derive(Debug)]
#[expect(missing_docs, reason = "each is the call of that name")]
pub enum Call<'a> {
    Barrier,
    /// Makes a copy of the team, holds a barrier in it, and ends it.
    Duplicate,
    /// Cuts both buffers into a block for each entry, which gives the block's source and its destination.
    Exchange {
        outgoing: &'a [u8],
        incoming: &'a mut [u8],
        partners: &'a [[usize; 2]],
    },
    AllReduce(&'a mut [f32]),
    /// Non-blocking all-reduces of so many parts.
    AllReduceParts(&'a mut [f32], usize),
    Reduce {
        data: &'a mut [f32],
        root: usize,
    },
    ReduceScatter {
        all: &'a [f32],
        mine: &'a mut [f32],
    },
    Scan(&'a mut [f32]),
    Broadcast {
        data: &'a mut [u8],
        root: usize,
    },
    Gather {
        mine: &'a [u8],
        all: &'a mut [u8],
        root: usize,
    },
    Scatter {
        all: &'a [u8],
        mine: &'a mut [u8],
        root: usize,
    },
    AllGather {
        mine: &'a [u8],
        all: &'a mut [u8],
    },
    AllGatherVarying {
        mine: &'a [u8],
        all: &'a mut [u8],
        blocks: &'a Blocks,
    },
    AllToAll {
        outgoing: &'a [u8],
        incoming: &'a mut [u8],
        each: usize,
    },
    AllToAllVarying {
        outgoing: &'a [u8],
        incoming: &'a mut [u8],
        blocks: &'a Blocks,
    },
}

/// Messages and collectives. Rounds are compiled for each library and call, so the trait costs none of them anything.
pub trait Library {
    /// This rank's number, and the number of ranks.
    fn place(&self) -> (usize, usize);
    /// Sends a message.
    fn send(&self, data: &[u8], to: usize) -> Result<()>;
    /// Receives a message that fills `into`.
    fn recv(&self, into: &mut [u8], from: usize) -> Result<()>;
    /// Makes a call, and waits for its end.
    fn call(&self, call: Call<'_>) -> Result<()>;
    /// The team for one-sided calls, if the library has them.
    fn one_sided(&self) -> Option<&Team> {
        None
    }
}

/// A buffer, with its rank and its tag.
type Message<B> = (B, usize, u32);

/// The receives and the sends of an exchange.
#[inline(always)]
fn messages<'a>(
    outgoing: &'a [u8],
    incoming: &'a mut [u8],
    partners: &'a [[usize; 2]],
) -> (impl Iterator<Item = Message<&'a mut [u8]>>, impl Iterator<Item = Message<&'a [u8]>>) {
    let (len, tagged) = ((outgoing.len() / partners.len()).max(1), || partners.iter().zip(0..));
    (
        incoming.chunks_mut(len).zip(tagged()).map(|(into, (&[from, _], tag))| (into, from, tag)),
        outgoing.chunks(len).zip(tagged()).map(|(data, (&[_, to], tag))| (data, to, tag)),
    )
}

#[inline(always)]
fn parts(data: &mut [f32], count: usize) -> impl Iterator<Item = &mut [f32]> {
    data.chunks_mut((data.len() / count).max(1))
}

impl Library for Team {
    #[inline]
    fn place(&self) -> (usize, usize) {
        (self.rank(), self.size())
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
    fn call(&self, call: Call<'_>) -> Result<()> {
        match call {
            Call::Barrier => self.barrier(),
            Call::Duplicate => {
                self.duplicate().and_then(|copy| copy.barrier().and_then(|()| copy.finalize()))
            }
            Call::Exchange { outgoing, incoming, partners } => self.scope(|scope| {
                let (mut receives, mut sends) = messages(outgoing, incoming, partners);
                receives.try_for_each(|(into, from, tag)| scope.recv(into, from, tag).map(drop))?;
                sends.try_for_each(|(data, to, tag)| scope.send(data, to, tag).map(drop))
            }),
            Call::AllReduce(data) => self.all_reduce(data, Op::Sum),
            Call::AllReduceParts(data, count) => self.scope(|scope| {
                parts(data, count).try_for_each(|part| scope.all_reduce(part, Op::Sum).map(drop))
            }),
            Call::Reduce { data, root } => self.reduce(data, Op::Sum, root),
            Call::ReduceScatter { all, mine } => self.reduce_scatter(all, mine, Op::Sum),
            Call::Scan(data) => self.scan(data, Op::Sum),
            Call::Broadcast { data, root } => self.broadcast(data, root),
            Call::Gather { mine, all, root } => self.gather(mine, all, root),
            Call::Scatter { all, mine, root } => self.scatter(all, mine, root),
            Call::AllGather { mine, all } => self.all_gather(mine, all),
            Call::AllGatherVarying { mine, all, blocks } => {
                self.all_gather_varying(mine, all, blocks.lengths())
            }
            Call::AllToAll { outgoing, incoming, .. } => self.all_to_all(outgoing, incoming),
            Call::AllToAllVarying { outgoing, incoming, blocks } => {
                self.all_to_all_varying(outgoing, blocks.lengths(), incoming, blocks.lengths())
            }
        }
    }

    fn one_sided(&self) -> Option<&Team> {
        Some(self)
    }
}

impl Library for Direct<'_> {
    fn place(&self) -> (usize, usize) {
        (self.communicator().rank(), self.communicator().size())
    }

    fn send(&self, data: &[u8], to: usize) -> Result<()> {
        Direct::send(self, data, to)
    }

    fn recv(&self, into: &mut [u8], from: usize) -> Result<()> {
        Direct::recv(self, into, from)
    }

    #[inline(always)]
    fn call(&self, call: Call<'_>) -> Result<()> {
        match call {
            Call::Barrier => self.barrier(),
            Call::Duplicate => self.duplicate(),
            Call::Exchange { outgoing, incoming, partners } => {
                let (receives, sends) = messages(outgoing, incoming, partners);
                self.exchange(receives, sends)
            }
            Call::AllReduce(data) => self.sum(data),
            Call::AllReduceParts(data, count) => self.sum_each(parts(data, count)),
            Call::Reduce { data, root } => self.reduce(data, root),
            Call::ReduceScatter { all, mine } => self.reduce_scatter(all, mine),
            Call::Scan(data) => self.scan(data),
            Call::Broadcast { data, root } => self.broadcast(data, root),
            Call::Gather { mine, all, root } => self.gather(mine, all, root),
            Call::Scatter { all, mine, root } => self.scatter(all, mine, root),
            Call::AllGather { mine, all } => self.all_gather(mine, all),
            Call::AllGatherVarying { mine, all, blocks } => self.all_gather_varying(mine, all, blocks),
            Call::AllToAll { outgoing, incoming, each } => self.all_to_all(outgoing, incoming, each),
            Call::AllToAllVarying { outgoing, incoming, blocks } => {
                self.all_to_all_varying(outgoing, incoming, blocks)
            }
        }
    }
}
