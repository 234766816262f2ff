//! What one round of each case does in host memory. The same code is timed and checked.

use std::fmt;

use bytemuck::{cast_slice, cast_slice_mut};
use comm_mpi::internal::Blocks;
use unicomm::{Error, Result};

use super::case::{OVERLAPPED, WINDOW};
use super::data::{Checker, Data, Fresh, Source};
use super::{Call, Case, Library, Operation, one_sided};

/// A case that is ready to run. All ranks must run the same number of rounds.
///
/// The loop over rounds is compiled with the case, so that a batch costs one indirect call.
pub struct Rounds<'a>(Box<dyn FnMut(u64) -> Result<()> + 'a>);

impl<'a> Rounds<'a> {
    /// Rounds that each call `round` once.
    pub fn new(mut round: impl FnMut() -> Result<()> + 'a) -> Self {
        Self(Box::new(move |rounds| (0..rounds).try_for_each(|_| round())))
    }

    /// The same rounds, with `finish` after each run of them, for calls that return before they are complete.
    pub fn then(mut self, finish: impl Fn() -> Result<()> + 'a) -> Self {
        Self(Box::new(move |rounds| self.run(rounds).and_then(|()| finish())))
    }

    /// Runs this many rounds.
    pub fn run(&mut self, rounds: u64) -> Result<()> {
        (self.0)(rounds)
    }
}

impl fmt::Debug for Rounds<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Rounds").finish_non_exhaustive()
    }
}

/// A rank's private input and output: ordinary heap memory, as the peers' programs use.
#[derive(Debug)]
pub struct Buffers {
    input: Vec<f32>,
    output: Vec<f32>,
    /// The floats at the start of each that are not used.
    skipped: usize,
}

impl Buffers {
    /// Buffers for cases of up to `largest` bytes on two ranks.
    pub fn new(largest: usize) -> Self {
        Self::holding(2 * largest.next_multiple_of(size_of::<f32>()))
    }

    /// An input and an output of `bytes` each, with every page touched.
    pub fn holding(bytes: usize) -> Self {
        let floats = bytes.div_ceil(size_of::<f32>());
        Self { input: vec![1.0; floats], output: vec![1.0; floats], skipped: 0 }
    }

    /// Buffers as long, which begin `bytes` past the start of their allocations, rounded down to a float.
    pub fn offset(self, bytes: usize) -> Self {
        let (len, skipped) = (self.input.len() - self.skipped, bytes / size_of::<f32>());
        drop(self);
        Self { skipped, ..Self::holding((len + skipped) * size_of::<f32>()) }
    }

    /// Sets a case up for timing. Collective.
    pub fn prepare<'a>(&'a mut self, library: &'a impl Library, case: Case) -> Result<Rounds<'a>> {
        self.rounds(library, case, Fresh)
    }

    /// Runs a few rounds of a case on known data, and describes this rank's first wrong result. Collective.
    pub fn check(&mut self, library: &impl Library, case: Case) -> Result<Option<String>> {
        let checker = Checker::new(library.place());
        self.rounds(library, case, &checker)?.run(Checker::ROUNDS)?;
        Ok(checker.fault())
    }

    fn rounds<'a>(
        &'a mut self,
        library: &'a impl Library,
        case: Case,
        data: impl Data + 'a,
    ) -> Result<Rounds<'a>> {
        let (Case { operation, bytes }, (me, ranks)) = (case, library.place());
        let (input_blocks, output_blocks) = operation.blocks(ranks);
        let (input, output) = (&mut self.input[self.skipped..], &mut self.output[self.skipped..]);
        let most = size_of_val(output) / input_blocks.max(output_blocks);
        if operation.is_pairwise() && ranks != 2 || bytes > most {
            let wanted = if operation.is_pairwise() { "two ranks and " } else { "" };
            let detail = format!("asked for {case} on {ranks} ranks; use {wanted}up to {most} bytes");
            return Err(Error::invalid("timing", detail));
        }
        let bytes = bytes - bytes % operation.element_bytes();
        let input: &mut [u8] = &mut cast_slice_mut(input)[..input_blocks * bytes];
        let output: &mut [u8] = &mut cast_slice_mut(output)[..output_blocks * bytes];

        if operation.is_one_sided() {
            let absent = || Error::invalid("timing", format!("this library has no {}", operation.name()));
            return one_sided::rounds(
                library.one_sided().ok_or_else(absent)?,
                operation,
                input,
                output,
                data,
            );
        }
        Ok(two_sided(library, operation.of(bytes), (me, ranks), input, output, data))
    }
}

/// Rounds that each have new contents, and the next of `ranks` ranks as their root.
fn each<'a>(
    ranks: usize,
    data: impl Data + 'a,
    mut round: impl FnMut(usize) -> Result<()> + 'a,
) -> Rounds<'a> {
    let mut root = 0;
    Rounds::new(move || {
        data.advance();
        root = if root + 1 == ranks { 0 } else { root + 1 };
        round(root)
    })
}

fn two_sided<'a>(
    library: &'a impl Library,
    Case { operation, bytes }: Case,
    (me, ranks): (usize, usize),
    input: &'a mut [u8],
    output: &'a mut [u8],
    data: impl Data + 'a,
) -> Rounds<'a> {
    let (left, right, floats) = ((me + ranks - 1) % ranks, (me + 1) % ranks, bytes / size_of::<f32>());
    let uneven = move |shift: usize| (0..ranks).map(move |rank| bytes >> ((rank + shift) % 2));
    match operation {
        Operation::Barrier => Rounds::new(move || library.call(Call::Barrier)),
        Operation::Duplicate => Rounds::new(move || library.call(Call::Duplicate)),
        Operation::Stream => Rounds::new(move || volley(library, me, WINDOW, input, output, data)),
        Operation::PingPong => Rounds::new(move || volley(library, me, 1, input, output, data)),
        Operation::Halo | Operation::Burst => {
            let is_halo = operation == Operation::Halo;
            let partners =
                if is_halo { vec![[left, right], [right, left]] } else { vec![[left, right]; WINDOW] };
            each(ranks, data, move |_| {
                library.call(Call::Exchange {
                    outgoing: data.write(input),
                    incoming: output,
                    partners: &partners,
                })?;
                let (from_left, from_right) = output.split_at(if is_halo { bytes } else { output.len() });
                data.read(from_left, Source::Rank(left));
                data.read(from_right, Source::Part(right, bytes));
                Ok(())
            })
        }
        Operation::AllReduce => {
            let sums = cast_slice_mut(output);
            each(ranks, data, move |_| {
                library.call(Call::AllReduce(data.write_terms(sums))).map(|()| data.read_sums(sums, ranks, 0))
            })
        }
        Operation::AllReduceOverlapped => {
            let sums = cast_slice_mut(output);
            each(ranks, data, move |_| {
                library
                    .call(Call::AllReduceParts(data.write_terms(sums), OVERLAPPED))
                    .map(|()| data.read_sums(sums, ranks, 0))
            })
        }
        Operation::Reduce => {
            let sums = cast_slice_mut(output);
            each(ranks, data, move |root| {
                library.call(Call::Reduce { data: data.write_terms(sums), root })?;
                data.read_sums(&sums[..if me == root { floats } else { 0 }], ranks, 0);
                Ok(())
            })
        }
        Operation::ReduceScatter => each(ranks, data, move |_| {
            let (all, mine) = (data.write_terms(cast_slice_mut(input)), cast_slice_mut(output));
            library
                .call(Call::ReduceScatter { all, mine })
                .map(|()| data.read_sums(cast_slice(output), ranks, me * floats))
        }),
        Operation::Scan => {
            let sums = cast_slice_mut(output);
            each(ranks, data, move |_| {
                library.call(Call::Scan(data.write_terms(sums))).map(|()| data.read_sums(sums, me + 1, 0))
            })
        }
        Operation::Broadcast => each(ranks, data, move |root| match me == root {
            true => library.call(Call::Broadcast { data: data.write(input), root }),
            false => library
                .call(Call::Broadcast { data: output, root })
                .map(|()| data.read(output, Source::Rank(root))),
        }),
        Operation::Gather => each(ranks, data, move |root| {
            library.call(Call::Gather { mine: data.write(input), all: output, root })?;
            data.read(if me == root { output } else { &[] }, Source::EachRank { block: 0 });
            Ok(())
        }),
        Operation::Scatter => each(ranks, data, move |root| {
            let all = if me == root { data.write(input) } else { &*input };
            library
                .call(Call::Scatter { all, mine: output, root })
                .map(|()| data.read(output, Source::Part(root, me * bytes)))
        }),
        Operation::AllGather => each(ranks, data, move |_| {
            library.call(Call::AllGather { mine: data.write(input), all: output })?;
            data.read(output, Source::EachRank { block: 0 });
            Ok(())
        }),
        Operation::AllToAll => each(ranks, data, move |_| {
            library.call(Call::AllToAll { outgoing: data.write(input), incoming: output, each: bytes })?;
            data.read(output, Source::EachRank { block: me });
            Ok(())
        }),
        Operation::AllGatherVarying => {
            let blocks = Blocks::new(uneven(0).collect());
            let (mine, all) = (&mut input[..blocks.lengths()[me]], &mut output[..blocks.total()]);
            each(ranks, data, move |_| {
                library.call(Call::AllGatherVarying { mine: data.write(mine), all, blocks: &blocks })?;
                data.read_blocks(all, blocks.lengths(), |_| 0);
                Ok(())
            })
        }
        _ => {
            let blocks = Blocks::new(uneven(me).collect());
            let (outgoing, incoming) = (&mut input[..blocks.total()], &mut output[..blocks.total()]);
            each(ranks, data, move |_| {
                library.call(Call::AllToAllVarying {
                    outgoing: data.write(outgoing),
                    incoming,
                    blocks: &blocks,
                })?;
                data.read_blocks(incoming, blocks.lengths(), |rank| uneven(rank).take(me).sum());
                Ok(())
            })
        }
    }
}

/// Rank 0 sends `count` messages, and rank 1 answers with one.
fn volley(
    library: &impl Library,
    me: usize,
    count: usize,
    input: &mut [u8],
    output: &mut [u8],
    data: impl Data,
) -> Result<()> {
    let peer = 1 - me;
    for message in 0..count + 1 {
        data.advance();
        if (message < count) == (peer == 1) {
            library.send(data.write(input), peer)?;
        } else {
            library.recv(output, peer)?;
            data.read(output, Source::Rank(peer));
        }
    }
    Ok(())
}
