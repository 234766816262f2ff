//! Symmetric arrays that live across steps, each beside a copy of what every rank's part must hold.

use std::ops::Range;
use std::thread;

use comm_test::data::{assert_same, pattern};
use comm_test::serial::Serial;
use unicomm::bytes::Bytes;
use unicomm::{Atomics, Cmp, Result, Signal, Symmetric};

use super::messages::poll;
use super::step::Step;

const MOST_ARRAYS: usize = 3;

#[derive(Default)]
pub(super) struct Arrays(Vec<Array>);

/// Between steps, no rank is reading or writing it.
struct Array {
    memory: Symmetric<u8>,
    parts: Vec<Vec<u8>>,
    /// Counts the writes to each part.
    flag: Atomics<u64>,
    /// What this rank's flag has come to.
    signals: u64,
}

impl Arrays {
    pub(super) fn run(&mut self, step: &mut Step<'_>) -> Result<()> {
        if self.0.is_empty() || self.0.len() < MOST_ARRAYS && step.shared.one_in(4) {
            self.0.push(Array::new(step)?);
        }
        let index = step.shared.below(self.0.len());
        let array = &mut self.0[index];
        match step.shared.below(8) {
            0..4 => array.write(step)?,
            4 => array.change_locally(step)?,
            _ => array.run_collective(step)?,
        }
        if !step.shared.one_in(3) {
            array.read(step)?;
        }
        if step.shared.one_in(5) {
            self.0.remove(index);
        }
        Ok(())
    }
}

impl Array {
    fn new(step: &mut Step<'_>) -> Result<Self> {
        let (team, len) = (step.team, step.length().next_multiple_of(step.team.size()));
        let memory = match step.shared.one_in(4) {
            true => team.alloc_aligned(len, 1 << step.shared.below(22))?,
            false => team.alloc(len)?,
        };
        Ok(Self { memory, parts: vec![vec![0; len]; team.size()], flag: team.alloc_atomic(1)?, signals: 0 })
    }

    /// Cuts each part into pieces, each of which one rank may write. Owners learn of that by their flags.
    fn write(&mut self, step: &mut Step<'_>) -> Result<()> {
        let (team, me, len) = (step.team, step.team.rank(), self.memory.len());
        for owner in 0..team.size() {
            let mut cuts = Vec::from_iter((0..step.shared.below(5)).map(|_| step.shared.below(len + 1)));
            cuts.extend([0, len]);
            cuts.sort_unstable();
            for &[start, end] in cuts.array_windows() {
                if step.shared.one_in(4) {
                    continue;
                }
                let (writer, stride) = (step.any_rank(), stride(step, end - start));
                let data = pattern(&[step.shared.key()], (end - start).div_ceil(stride));
                let part = &mut self.parts[owner][start..end];
                match stride {
                    1 => part.copy_from_slice(&data),
                    _ => part.iter_mut().step_by(stride).zip(&data).for_each(|(old, new)| *old = *new),
                }
                self.signals += u64::from(owner == me);
                if writer == me {
                    self.put(step, (owner, start, stride), &data)?;
                }
            }
        }
        if step.shared.one_in(2) {
            let flag = self.flag.at(me, 0);
            let seen = match step.own.below(3) {
                0 => poll(|| team.test(flag, Cmp::Ge, self.signals))?,
                1 => team.wait_until_any(&[flag], Cmp::Ge, self.signals)?.1,
                _ => team.wait_until(flag, Cmp::Ge, self.signals)?,
            };
            assert_eq!(seen, self.signals, "the count of signals");
            self.check(step, me, 0..len, "the last signal")?;
        }
        team.barrier()
    }

    fn put(
        &self,
        step: &mut Step<'_>,
        (owner, start, stride): (usize, usize, usize),
        data: &[u8],
    ) -> Result<()> {
        let (team, data) = (step.team, &step.buffer(data)[..]);
        let (to, flag) = (self.memory.at(owner, start), self.flag.at(owner, 0));
        match step.own.below(12) {
            _ if stride > 1 => team.put_strided(to, stride, data, 1, data.len())?,
            0..4 => return team.put_signal(to, data, flag, Signal::Add(1)),
            4 => {
                let context = team.context()?;
                let put =
                    move || context.put_signal(to, data, flag, Signal::Add(1)).and_then(|()| context.quiet());
                return thread::scope(|threads| threads.spawn(put).join().unwrap());
            }
            5 => team.put_bytes(to, &Bytes::from(data.to_vec()))?,
            6 | 7 => team.scope(|scope| scope.put(to, data).map(drop))?,
            8 => {
                team.put(to, &vec![0xee; data.len()])?;
                team.fence()?;
                team.put(to, data)?;
            }
            _ => team.put(to, data)?,
        }
        if step.own.one_in(2) {
            team.fence()?
        } else {
            team.quiet()?
        }
        team.atomic_add(flag, 1)
    }

    /// Reads a few ranges of any parts.
    fn read(&self, step: &mut Step<'_>) -> Result<()> {
        for _ in 0..step.own.below(4) {
            let mut ends = [(); 2].map(|()| step.own.below(self.memory.len() + 1));
            ends.sort_unstable();
            let owner = step.own.below(self.parts.len());
            self.check(step, owner, ends[0]..ends[1], "a barrier or a phase")?;
        }
        step.team.barrier()
    }

    fn check(&self, step: &mut Step<'_>, owner: usize, range: Range<usize>, after: &str) -> Result<()> {
        let (team, from) = (step.team, self.memory.at(owner, range.start));
        let what = format!("a get of {range:?} from rank {owner} after {after}");
        let expected = &self.parts[owner][range];
        let mut into = step.blank(expected.len());
        match step.own.below(6) {
            0 if expected.len() <= LONGEST_STRIDED => {
                let expected = Vec::from_iter(expected.iter().copied().step_by(3));
                team.get_strided(from, 3, &mut into[..], 1, expected.len())?;
                assert_same(&into[..expected.len()], &expected, what + ", with a stride");
                return Ok(());
            }
            1 => team.scope(|scope| scope.get(from, &mut into[..]).map(drop))?,
            _ => team.get(from, &mut into[..])?,
        }
        assert_same(&into, expected, what);
        Ok(())
    }

    fn change_locally(&mut self, step: &mut Step<'_>) -> Result<()> {
        let (me, len) = (step.team.rank(), self.memory.len());
        let before = std::mem::take(&mut self.parts[me]);
        self.parts.fill_with(|| pattern(&[step.shared.key()], len));
        step.team.with_local(&mut self.memory, |mine| {
            assert_same(mine, &before, "with_local");
            step.dawdle();
            mine.copy_from_slice(&self.parts[me]);
        })
    }

    fn run_collective(&mut self, step: &mut Step<'_>) -> Result<()> {
        let (team, size, op) = (step.team, step.team.size(), step.shared.pick(u8::OPERATORS));
        let (before, each) = (self.parts.clone(), self.memory.len() / size);
        let block = |rank: usize| rank * each..(rank + 1) * each;
        let reduced = || {
            before[1..].iter().fold(before[0].clone(), |mut result, part| {
                result.iter_mut().zip(part).for_each(|(left, right)| *left = u8::apply(op, *left, *right));
                result
            })
        };
        let mut fill_blocks = |source: &dyn Fn(usize, usize) -> Range<usize>| {
            for (to, from) in (0..size).flat_map(|to| (0..size).map(move |from| (to, from))) {
                self.parts[to][block(from)].copy_from_slice(&before[from][source(from, to)]);
            }
        };
        match step.shared.below(5) {
            0 => {
                fill_blocks(&|from, _| block(from));
                team.all_gather_symmetric(&mut self.memory)
            }
            1 => {
                fill_blocks(&|_, to| block(to));
                team.all_to_all_symmetric(&mut self.memory)
            }
            2 => {
                let root = step.any_rank();
                self.parts.fill(before[root].clone());
                team.broadcast_symmetric(&mut self.memory, root)
            }
            3 => {
                let result = reduced();
                (0..size)
                    .for_each(|rank| self.parts[rank][block(rank)].copy_from_slice(&result[block(rank)]));
                team.reduce_scatter_symmetric(&mut self.memory, op)
            }
            _ => {
                self.parts.fill(reduced());
                team.all_reduce_symmetric(&mut self.memory, op)
            }
        }
    }
}

/// Strided calls move a byte at a time here, so they are kept short.
const LONGEST_STRIDED: usize = 64 << 10;

fn stride(step: &mut Step<'_>, span: usize) -> usize {
    if span <= LONGEST_STRIDED { step.shared.pick(&[1, 1, 1, 1, 2, 7]) } else { 1 }
}
