//! What one round of each case does in host memory. The same code is timed and checked.

use std::{fmt, slice};

use bytemuck::cast_slice_mut;
use unicomm::{Cmp, Error, Op, Result, Signal, Team};

use super::case::WINDOW;
use super::data::{Checker, Data, Fresh, Source};
use super::{Case, Library, Operation};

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
    pub(super) fn then(mut self, finish: impl Fn() -> Result<()> + 'a) -> Self {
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
        let most = size_of_val(output) / output_blocks;
        if operation.is_pairwise() && ranks != 2 || bytes > most {
            let wanted = if operation.is_pairwise() { "two ranks and " } else { "" };
            let detail = format!("asked for {case} on {ranks} ranks; use {wanted}up to {most} bytes");
            return Err(Error::invalid("timing", detail));
        }
        let bytes = bytes - bytes % operation.element_bytes();
        let input: &mut [u8] = &mut cast_slice_mut(input)[..input_blocks * bytes];
        let output: &mut [u8] = &mut cast_slice_mut(output)[..output_blocks * bytes];

        Ok(match operation {
            Operation::Barrier => Rounds::new(move || library.barrier()),
            Operation::Stream => Rounds::new(move || volley(library, me, WINDOW, input, output, data)),
            Operation::PingPong => Rounds::new(move || volley(library, me, 1, input, output, data)),
            Operation::AllReduce => {
                let sums = cast_slice_mut(output);
                Rounds::new(move || {
                    data.advance();
                    library.sum(data.write_terms(sums)).map(|()| data.read_sums(sums))
                })
            }
            Operation::Broadcast => {
                let mut root = 0;
                Rounds::new(move || {
                    data.advance();
                    root = if root + 1 == ranks { 0 } else { root + 1 };
                    if me == root {
                        library.broadcast(data.write(input), root)
                    } else {
                        library.broadcast(output, root).map(|()| data.read(output, Source::Rank(root)))
                    }
                })
            }
            Operation::AllGather => Rounds::new(move || {
                data.advance();
                library
                    .all_gather(data.write(input), output)
                    .map(|()| data.read(output, Source::EachRank { block: 0 }))
            }),
            Operation::AllToAll => Rounds::new(move || {
                data.advance();
                library
                    .all_to_all(data.write(input), output, bytes)
                    .map(|()| data.read(output, Source::EachRank { block: me }))
            }),
            _ => {
                let absent = || Error::invalid("timing", format!("this library has no {}", operation.name()));
                one_sided(library.one_sided().ok_or_else(absent)?, operation, input, output, data)?
            }
        })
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

fn one_sided<'a, D: Data + 'a>(
    team: &'a Team,
    operation: Operation,
    input: &'a mut [u8],
    output: &'a mut [u8],
    data: D,
) -> Result<Rounds<'a>> {
    let (me, peer, len) = (team.rank(), team.rank() ^ 1, input.len());
    if operation == Operation::AllReduceSymmetric {
        let mut array = team.alloc::<f32>(len / size_of::<f32>())?;
        let (mine, len) = (array.as_mut_ptr(), array.len());
        return Ok(Rounds::new(move || {
            data.advance();
            // SAFETY: peers touch this rank's part only inside the collective.
            data.write_terms(unsafe { slice::from_raw_parts_mut(mine, len) });
            team.all_reduce_symmetric(&mut array, Op::Sum)?;
            // SAFETY: as above.
            data.read_sums(unsafe { slice::from_raw_parts(mine, len) });
            Ok(())
        }));
    }
    if operation == Operation::FetchAdd {
        let (counter, mut count) = (team.alloc_atomic::<u64>(1)?, 0);
        return Ok(Rounds::new(move || {
            let old = team.fetch_add(counter.at(0, 0), 1)?;
            if D::IS_CHECKED {
                // One rank found the count of the earlier rounds, and the other one more.
                let mut both = [old];
                team.all_reduce(&mut both, Op::Sum)?;
                data.read_count(both[0], 2 * count + 1);
                count += 2;
            }
            Ok(())
        }));
    }

    let array = team.alloc::<u8>(len)?;
    let mine = array.as_mut_ptr();
    Ok(match operation {
        Operation::PutSignal => {
            let (flag, mut count) = (team.alloc_atomic::<u64>(1)?, 0);
            Rounds::new(move || {
                data.advance();
                count += 1;
                for turn in 0..2 {
                    if turn == me {
                        team.put_signal(
                            array.at(peer, 0),
                            data.write(input),
                            flag.at(peer, 0),
                            Signal::Set(count),
                        )?;
                    } else {
                        team.wait_until(flag.at(me, 0), Cmp::Ge, count)?;
                        // SAFETY: the peer writes again only after this rank's next signal.
                        data.read(unsafe { slice::from_raw_parts(mine, len) }, Source::Rank(peer));
                    }
                }
                Ok(())
            })
        }
        Operation::Put => Rounds::new(move || {
            data.advance();
            team.put(array.at(peer, 0), data.write(input))?;
            if D::IS_CHECKED {
                team.barrier()?;
                // SAFETY: nobody writes between the two barriers.
                data.read(unsafe { slice::from_raw_parts(mine, len) }, Source::Rank(peer));
                team.barrier()?;
            }
            Ok(())
        })
        .then(|| team.quiet()),
        _ => Rounds::new(move || {
            if D::IS_CHECKED {
                data.advance();
                team.barrier()?;
                // SAFETY: nobody reads between the two barriers.
                data.write(unsafe { slice::from_raw_parts_mut(mine, len) });
                team.barrier()?;
            }
            team.get(array.at(peer, 0), output).map(|()| data.read(output, Source::Rank(peer)))
        }),
    })
}
