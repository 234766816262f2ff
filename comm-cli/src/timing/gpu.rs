//! What one round of each case does in GPU memory.

use comm_gpu::{Array, Flags, Gpu, Slice, Stream, Symmetric};
use unicomm::{Cmp, Error, Op, Result, Signal, Team};

use super::case::WINDOW;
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
        let is_message = matches!(operation, PingPong | Stream | Halo | Burst);
        let is_reduction = matches!(operation, AllReduce | AllReduceSymmetric | Reduce | ReduceScatter);
        let is_move =
            matches!(operation, Broadcast | Gather | Scatter | AllGather | AllToAll | AllToAllVarying);
        is_message || is_reduction || is_move || matches!(operation, Barrier | PutSignal | Put | Get)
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
    bytes: usize,
    round: u64,
    /// The blocks of an all-to-all with counts, both ways.
    counts: Vec<usize>,
    input: Array<u8>,
    output: Array<u8>,
    window: Symmetric<u8>,
    flag: Flags,
    terms: Array<f32>,
    symmetric_terms: Symmetric<f32>,
    /// This rank's block of a reduce-scatter.
    block: Array<f32>,
}

/// The lengths of a rank's blocks, of which every other is half as long.
fn uneven(bytes: usize, rank: usize, ranks: usize) -> impl Iterator<Item = usize> {
    (0..ranks).map(move |other| bytes >> ((rank + other) % 2))
}

impl<'a> Work<'a> {
    fn new(on: &'a OnGpu, Case { operation, bytes }: Case) -> Result<Self> {
        use Operation::*;
        let (gpu, device) = (&on.gpu, on.gpu.device());
        if !OnGpu::has(operation) || operation.is_pairwise() && gpu.size() != 2 {
            let detail = format!("GPUs have no {} among {} ranks", operation.name(), gpu.size());
            return Err(Error::invalid("timing", detail));
        }
        let counts = Vec::from_iter(uneven(bytes, gpu.rank(), gpu.size()));
        let (input_blocks, output_blocks) = operation.blocks(gpu.size());
        let (input, output) = match operation {
            AllToAllVarying => (counts.iter().sum(), counts.iter().sum()),
            Put | PutSignal => (bytes, 0),
            Get => (0, bytes),
            _ if operation.element_bytes() > 1 => (0, 0),
            _ => (input_blocks * bytes, output_blocks * bytes),
        };
        let len_for = |users: &[Operation]| {
            if users.contains(&operation) { bytes / operation.element_bytes() } else { 0 }
        };
        Ok(Self {
            on,
            operation,
            bytes,
            round: 0,
            counts,
            input: device.alloc(input)?,
            output: device.alloc(output)?,
            window: gpu.alloc(len_for(&[PutSignal, Put, Get]))?,
            flag: gpu.alloc_flags(1)?,
            terms: device.alloc(input_blocks * len_for(&[AllReduce, Reduce, ReduceScatter]))?,
            symmetric_terms: gpu.alloc(len_for(&[AllReduceSymmetric]))?,
            block: device.alloc(len_for(&[ReduceScatter]))?,
        })
    }

    fn root(&self) -> usize {
        self.round as usize % self.on.gpu.size()
    }

    /// The ranks before and after this one, in a ring.
    fn neighbours(&self) -> [usize; 2] {
        let gpu = &self.on.gpu;
        [gpu.size() - 1, 1].map(|step| (gpu.rank() + step) % gpu.size())
    }

    fn terms(&self) -> Slice<'_, f32> {
        match self.operation {
            Operation::AllReduceSymmetric => self.symmetric_terms.slice(..),
            _ => self.terms.slice(..),
        }
    }

    fn queue(&mut self) -> Result<()> {
        self.round += 1;
        let (OnGpu { gpu, stream }, Self { input, output, window, flag, round, counts, .. }) =
            (self.on, &*self);
        let (me, peer, root, [left, right]) = (gpu.rank(), gpu.rank() ^ 1, self.root(), self.neighbours());
        // Rank 0 sends some messages, and rank 1 answers with one.
        let volley = |count: usize| {
            (0..=count).try_for_each(|message| match (message < count) == (me == 0) {
                true => gpu.send(input, peer, stream),
                false => gpu.recv(output, peer, stream),
            })
        };
        // Each block goes to one rank, and its place in the output is filled by another.
        let exchange = |partners: &[[usize; 2]]| {
            gpu.group(stream, |group| {
                partners.iter().enumerate().try_for_each(|(block, &[from, to])| {
                    let range = block * self.bytes..(block + 1) * self.bytes;
                    group.send(input.slice(range.clone()), to)?;
                    group.recv(output.slice(range), from)
                })
            })
        };
        match self.operation {
            Operation::PingPong => volley(1),
            Operation::Stream => volley(WINDOW),
            Operation::Halo => exchange(&[[left, right], [right, left]]),
            Operation::Burst => exchange(&[[left, right]; WINDOW]),
            Operation::Barrier => gpu.barrier(stream),
            Operation::Broadcast => gpu.broadcast(if me == root { input } else { output }, root, stream),
            Operation::Gather => gpu.gather(input, output, root, stream),
            Operation::Scatter => gpu.scatter(input, output, root, stream),
            Operation::AllGather => gpu.all_gather(input, output, stream),
            Operation::AllToAll => gpu.all_to_all(input, output, stream),
            Operation::AllToAllVarying => gpu.all_to_all_varying(input, counts, output, counts, stream),
            Operation::Put => gpu.put(window.at(peer, 0), input, stream),
            Operation::Get => gpu.get(window.at(peer, 0), output, stream),
            Operation::PutSignal => (0..2).try_for_each(|turn| match turn == me {
                true => {
                    gpu.put_signal(window.at(peer, 0), input, flag.at(peer, 0), Signal::Set(*round), stream)
                }
                false => gpu.wait_until(flag.at(me, 0), Cmp::Ge, *round, stream),
            }),
            Operation::Reduce => gpu.reduce(self.terms(), Op::Sum, root, stream),
            Operation::ReduceScatter => gpu.reduce_scatter(self.terms(), &self.block, Op::Sum, stream),
            _ => gpu.all_reduce(self.terms(), Op::Sum, stream),
        }
    }

    /// One round, between an upload of known data and a download of the result.
    fn check(&mut self, checker: &Checker) -> Result<()> {
        use Operation::*;
        let OnGpu { gpu, stream } = self.on;
        let (me, size, bytes, [left, right]) = (gpu.rank(), gpu.size(), self.bytes, self.neighbours());
        checker.advance();
        let input = if self.operation == Get { self.window.slice(..) } else { self.input.slice(..) };
        stream.upload(input, checker.write(&mut vec![0; input.len()]))?;
        stream.upload(self.terms(), checker.write_terms(&mut vec![0.0; self.terms().len()]))?;

        gpu.barrier(stream)?;
        self.queue()?;
        gpu.barrier(stream)?;

        let is_put = matches!(self.operation, Put | PutSignal);
        let (found, root) =
            (read(stream, if is_put { self.window.slice(..) } else { self.output.slice(..) })?, self.root());
        match self.operation {
            Put | PutSignal | Get | PingPong | Stream | Burst => checker.read(&found, Source::Rank(left)),
            Halo => {
                checker.read(&found[..bytes], Source::Rank(left));
                checker.read(&found[bytes..], Source::Part(right, bytes));
            }
            Broadcast if me != root => checker.read(&found, Source::Rank(root)),
            Gather | Reduce if me != root => {}
            Gather | AllGather => checker.read(&found, Source::EachRank { block: 0 }),
            Scatter => checker.read(&found, Source::Part(root, me * bytes)),
            AllToAll => checker.read(&found, Source::EachRank { block: me }),
            AllToAllVarying => {
                checker.read_blocks(&found, &self.counts, |rank| uneven(bytes, rank, size).take(me).sum())
            }
            ReduceScatter => {
                checker.read_sums(&read(stream, self.block.slice(..))?, size, me * self.block.len())
            }
            _ => checker.read_sums(&read(stream, self.terms())?, size, 0),
        }
        stream.synchronize()
    }
}

fn read<T: bytemuck::Pod>(stream: &Stream, view: Slice<'_, T>) -> Result<Vec<T>> {
    let mut found = vec![T::zeroed(); view.len()];
    stream.download(view, &mut found).map(|()| found)
}
