//! What one round of each case does, through unicomm's public API and on fresh data.

use std::fmt;

use unicomm::{Cmp, Error, Op, Result, Signal, Team};

use super::case::WINDOW;
use super::{Case, Operation};

const FLOATS_PER_LINE: usize = 16;

/// A case that is ready to run. Both ranks must run the same number of rounds.
///
/// The loop over rounds is compiled with the case, so that a batch costs one indirect call.
pub struct Rounds<'a>(Box<dyn FnMut(u64) -> Result<()> + 'a>);

impl<'a> Rounds<'a> {
    /// Rounds that each call `round` once.
    pub fn new(mut round: impl FnMut() -> Result<()> + 'a) -> Self {
        Self(Box::new(move |rounds| (0..rounds).try_for_each(|_| round())))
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
}

impl Buffers {
    /// Buffers for cases of up to `largest` bytes, with every page touched.
    pub fn new(largest: usize) -> Self {
        let floats = 2 * largest.div_ceil(size_of::<f32>());
        Self { input: vec![1.0; floats], output: vec![1.0; floats] }
    }

    /// Sets a case up on a team of two ranks. Collective.
    pub fn prepare<'a>(&'a mut self, team: &'a Team, case: Case) -> Result<Rounds<'a>> {
        let (len, most) = (case.bytes / size_of::<f32>(), self.input.len() / 2 * size_of::<f32>());
        if team.size() != 2 || case.bytes > most || !case.bytes.is_multiple_of(size_of::<f32>()) {
            let detail = format!(
                "asked for {case} on {} ranks; use two ranks and a multiple of 4 bytes up to {most}",
                team.size()
            );
            return Err(Error::invalid("timing", detail));
        }
        let (me, peer) = (team.rank(), 1 - team.rank());
        let (input_blocks, output_blocks) = match case.operation {
            Operation::AllGather => (1, 2),
            Operation::AllToAll => (2, 2),
            _ => (1, 1),
        };
        let input = &mut self.input[..input_blocks * len];
        let output = &mut self.output[..output_blocks * len];

        Ok(match case.operation {
            Operation::Barrier => Rounds::new(move || team.barrier()),
            Operation::Stream => Rounds::new(move || volley(team, WINDOW, input, output)),
            Operation::PingPong => Rounds::new(move || volley(team, 1, input, output)),
            Operation::AllReduce => {
                Rounds::new(move || team.all_reduce(produce(output), Op::Sum).map(|()| consume(output)))
            }
            Operation::Broadcast => {
                let mut root = 0;
                Rounds::new(move || {
                    root = 1 - root;
                    if me == root {
                        team.broadcast(produce(input), root)
                    } else {
                        team.broadcast(output, root).map(|()| consume(output))
                    }
                })
            }
            Operation::AllGather => {
                Rounds::new(move || team.all_gather(produce(input), output).map(|()| consume(output)))
            }
            Operation::AllToAll => {
                Rounds::new(move || team.all_to_all(produce(input), output).map(|()| consume(output)))
            }
            Operation::PutSignal => {
                let (array, flag, mut count) = (team.alloc::<f32>(len)?, team.alloc_atomic::<u64>(1)?, 0);
                let mine = array.as_mut_ptr();
                Rounds::new(move || {
                    count += 1;
                    for turn in 0..2 {
                        if turn == me {
                            let signal = Signal::Set(count);
                            team.put_signal(array.at(peer, 0), produce(input), flag.at(peer, 0), signal)?;
                        } else {
                            team.wait_until(flag.at(me, 0), Cmp::Ge, count)?;
                            // SAFETY: the peer writes again only after this rank's next signal.
                            unsafe { consume_at(mine, len) };
                        }
                    }
                    Ok(())
                })
            }
            Operation::AllReduceSymmetric => {
                let mut array = team.alloc::<f32>(len)?;
                let mine = array.as_mut_ptr();
                Rounds::new(move || {
                    // SAFETY: the peer touches this rank's part only inside the collective.
                    unsafe { produce_at(mine, len) };
                    team.all_reduce_symmetric(&mut array, Op::Sum)?;
                    // SAFETY: as above.
                    unsafe { consume_at(mine, len) };
                    Ok(())
                })
            }
            Operation::Put => {
                let array = team.alloc::<f32>(len)?;
                Rounds::new(move || team.put(array.at(peer, 0), produce(input)))
            }
            Operation::Get => {
                let array = team.alloc::<f32>(len)?;
                Rounds::new(move || team.get(array.at(peer, 0), output).map(|()| consume(output)))
            }
            Operation::FetchAdd => {
                let counter = team.alloc_atomic::<u64>(1)?;
                Rounds::new(move || team.fetch_add(counter.at(0, 0), 1).map(drop))
            }
        })
    }
}

/// Rank 0 sends `count` messages, and rank 1 answers with one.
fn volley(team: &Team, count: usize, input: &mut [f32], output: &mut [f32]) -> Result<()> {
    let peer = 1 - team.rank();
    for message in 0..count + 1 {
        if (message < count) == (peer == 1) {
            team.send(produce(input), peer, 0)?;
        } else {
            team.recv(output, peer, 0)?;
            consume(output);
        }
    }
    Ok(())
}

/// Writes to every cache line.
pub(super) fn produce(data: &mut [f32]) -> &mut [f32] {
    // SAFETY: the slice is borrowed exclusively.
    unsafe { produce_at(data.as_mut_ptr(), data.len()) };
    data
}

/// Reads from every cache line.
pub(super) fn consume(data: &[f32]) {
    // SAFETY: the slice is borrowed.
    unsafe { consume_at(data.as_ptr(), data.len()) }
}

/// # Safety
///
/// `start` must point to `len` floats that nothing else is using.
unsafe fn produce_at(start: *mut f32, len: usize) {
    for index in (0..len).step_by(FLOATS_PER_LINE) {
        // SAFETY: the caller's promise.
        unsafe { start.add(index).write_volatile(1.0) };
    }
}

/// # Safety
///
/// `start` must point to `len` floats that nothing is writing.
unsafe fn consume_at(start: *const f32, len: usize) {
    for index in (0..len).step_by(FLOATS_PER_LINE) {
        // SAFETY: the caller's promise.
        unsafe { start.add(index).read_volatile() };
    }
}
