//! What one round of each case does in GPU memory.

use comm_gpu::{Array, Flags, Gpu, Slice, Stream, Symmetric};
use unicomm::{Cmp, Error, Op, Result, Signal, Team};

use super::data::{Checker, Data, Source};
use super::{Case, Operation, Rounds};

/// A team's GPUs, and the stream on which rounds are queued.
#[derive(Debug)]
pub struct OnGpu {
    gpu: Gpu,
    stream: Stream,
}

impl OnGpu {
    /// Whether GPUs have this operation.
    pub fn has(operation: Operation) -> bool {
        use Operation::*;
        matches!(
            operation,
            Barrier
                | AllReduce
                | Broadcast
                | AllGather
                | AllToAll
                | PutSignal
                | AllReduceSymmetric
                | Put
                | Get
        )
    }

    /// Opens each rank's GPU. Collective.
    pub fn open(team: &Team) -> Result<Self> {
        let gpu = Gpu::new(team)?;
        Ok(Self { stream: gpu.device().stream()?, gpu })
    }

    /// This rank's part of the team.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// Gives the GPUs back. Collective.
    pub fn finalize(self) -> Result<()> {
        self.gpu.finalize()
    }

    /// Sets a case up for timing. A run of rounds is queued whole, and ends when the GPU has done it. Collective.
    pub fn prepare(&self, case: Case) -> Result<Rounds<'_>> {
        let mut work = Work::new(self, case)?;
        Ok(Rounds::new(move || work.queue()).then(|| {
            self.gpu.quiet(&self.stream)?;
            self.stream.synchronize()
        }))
    }

    /// Runs a few rounds of a case on known data, and describes this rank's first wrong result. Collective.
    pub fn check(&self, case: Case) -> Result<Option<String>> {
        let checker = Checker::new((self.gpu.rank(), self.gpu.size()));
        let mut work = Work::new(self, case)?;
        (0..Checker::ROUNDS).try_for_each(|_| work.check(&checker))?;
        Ok(checker.fault())
    }
}

/// The arrays of one case. Those that it does not use are empty.
struct Work<'a> {
    on: &'a OnGpu,
    operation: Operation,
    round: u64,
    input: Array<u8>,
    output: Array<u8>,
    window: Symmetric<u8>,
    flag: Flags,
    sums: Array<f32>,
    symmetric_sums: Symmetric<f32>,
}

impl<'a> Work<'a> {
    fn new(on: &'a OnGpu, Case { operation, bytes }: Case) -> Result<Self> {
        use Operation::*;
        let (gpu, device) = (&on.gpu, on.gpu.device());
        if !OnGpu::has(operation) || operation.is_pairwise() && gpu.size() != 2 {
            let detail = format!("GPUs have no {} among {} ranks", operation.name(), gpu.size());
            return Err(Error::invalid("timing", detail));
        }
        let bytes_for = |users: &[Operation]| if users.contains(&operation) { bytes } else { 0 };
        let (input_blocks, output_blocks) = operation.blocks(gpu.size());
        Ok(Self {
            on,
            operation,
            round: 0,
            input: device
                .alloc(input_blocks * bytes_for(&[Broadcast, AllGather, AllToAll, PutSignal, Put]))?,
            output: device.alloc(output_blocks * bytes_for(&[Broadcast, AllGather, AllToAll, Get]))?,
            window: gpu.alloc(bytes_for(&[PutSignal, Put, Get]))?,
            flag: gpu.alloc_flags(1)?,
            sums: device.alloc(bytes_for(&[AllReduce]) / size_of::<f32>())?,
            symmetric_sums: gpu.alloc(bytes_for(&[AllReduceSymmetric]) / size_of::<f32>())?,
        })
    }

    fn root(&self) -> usize {
        self.round as usize % self.on.gpu.size()
    }

    fn sums(&self) -> Slice<'_, f32> {
        if self.operation == Operation::AllReduce {
            self.sums.slice(..)
        } else {
            self.symmetric_sums.slice(..)
        }
    }

    fn queue(&mut self) -> Result<()> {
        self.round += 1;
        let (OnGpu { gpu, stream }, Self { input, output, window, flag, round, .. }) = (self.on, &*self);
        let (me, peer, root) = (gpu.rank(), gpu.rank() ^ 1, self.root());
        match self.operation {
            Operation::Barrier => gpu.barrier(stream),
            Operation::Broadcast => gpu.broadcast(if me == root { input } else { output }, root, stream),
            Operation::AllGather => gpu.all_gather(input, output, stream),
            Operation::AllToAll => gpu.all_to_all(input, output, stream),
            Operation::Put => gpu.put(window.at(peer, 0), input, stream),
            Operation::Get => gpu.get(window.at(peer, 0), output, stream),
            Operation::PutSignal => (0..2).try_for_each(|turn| match turn == me {
                true => {
                    gpu.put_signal(window.at(peer, 0), input, flag.at(peer, 0), Signal::Set(*round), stream)
                }
                false => gpu.wait_until(flag.at(me, 0), Cmp::Ge, *round, stream),
            }),
            _ => gpu.all_reduce(self.sums(), Op::Sum, stream),
        }
    }

    /// One round, between an upload of known data and a download of the result.
    fn check(&mut self, checker: &Checker) -> Result<()> {
        use Operation::*;
        let OnGpu { gpu, stream } = self.on;
        let (me, peer) = (gpu.rank(), gpu.rank() ^ 1);
        checker.advance();
        let input = if self.operation == Get { self.window.slice(..) } else { self.input.slice(..) };
        stream.upload(input, checker.write(&mut vec![0; input.len()]))?;
        let mut sums = vec![0.0; self.sums().len()];
        stream.upload(self.sums(), checker.write_terms(&mut sums))?;

        gpu.barrier(stream)?;
        self.queue()?;
        gpu.barrier(stream)?;

        stream.download(self.sums(), &mut sums)?;
        checker.read_sums(&sums, gpu.size(), 0);
        let (output, source) = match self.operation {
            Put | PutSignal => (self.window.slice(..), Source::Rank(peer)),
            Get => (self.output.slice(..), Source::Rank(peer)),
            Broadcast if me != self.root() => (self.output.slice(..), Source::Rank(self.root())),
            AllGather => (self.output.slice(..), Source::EachRank { block: 0 }),
            AllToAll => (self.output.slice(..), Source::EachRank { block: me }),
            _ => return stream.synchronize(),
        };
        let mut found = vec![0; output.len()];
        stream.download(output, &mut found).map(|()| checker.read(&found, source))
    }
}
