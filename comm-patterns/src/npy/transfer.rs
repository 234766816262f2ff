//! Moving the ranks' blocks to a file or from it, in few system calls.
//!
//! Blocks that lie in the file in long runs are written as they are. Otherwise the ranks use two-phase I/O: each has a
//! *domain*, one range of the file that is as long as its block, and they exchange what belongs there in rounds.

use std::cell::Cell;
use std::fs::File;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::{io, mem};

use comm_core::{Result, Team};
use rustix::fs::{Advice, fadvise};

use super::strided::{Strided, row_major_strides};
use crate::Block;

/// The most that one system call moves.
const CHUNK: usize = 2 << 20;
/// Runs that are on average closer together than this are too many for a system call each.
const LONG_RUN: usize = 256 << 10;

thread_local! {
    static SPARE: Cell<[Vec<u8>; 3]> = Cell::default();
}

/// The thread keeps these for its next transfer. Faulting in new ones can take as long as the write.
struct Buffers([Vec<u8>; 3]);

impl Buffers {
    fn take() -> Self {
        Self(SPARE.try_with(Cell::take).unwrap_or_default())
    }
}

impl Drop for Buffers {
    fn drop(&mut self) {
        let kept = mem::take(&mut self.0).map(|mut buffer| {
            buffer.truncate(CHUNK);
            buffer.shrink_to(CHUNK);
            buffer
        });
        let _ = SPARE.try_with(|spare| spare.set(kept));
    }
}

/// The start and then the shape of each rank's box.
pub(super) struct Boxes(Vec<Vec<usize>>);

impl Boxes {
    /// Collective. All ranks have the same number of dimensions.
    pub(super) fn gather(team: &Team, block: &Block) -> Result<Self> {
        let mine = [block.start(), block.shape()].concat();
        let mut all = vec![0; mine.len() * team.size()];
        team.all_gather(&mine, &mut all)?;
        Ok(Self((0..team.size()).map(|rank| all[rank * mine.len()..][..mine.len()].to_vec()).collect()))
    }

    fn of(&self, rank: usize) -> (&[usize], &[usize]) {
        self.0[rank].split_at(self.0[rank].len() / 2)
    }

    /// Says what is wrong if the box of `me` meets another. If no rank finds anything, the boxes tile the array.
    pub(super) fn check_tiling(&self, me: usize, global_shape: &[usize]) -> Result<(), String> {
        let ranges = |rank| {
            let (start, shape) = self.of(rank);
            start.iter().zip(shape).map(|(&start, len)| start..start + len)
        };
        let meets = |rank| ranges(me).zip(ranges(rank)).all(|(a, b)| a.start.max(b.start) < a.end.min(b.end));
        if let Some(other) = (0..self.0.len()).find(|&rank| rank != me && meets(rank)) {
            let [mine, theirs] = [me, other].map(|rank| Vec::from_iter(ranges(rank)));
            return Err(format!("the blocks {mine:?} of rank {me} and {theirs:?} of rank {other} overlap"));
        }
        let cells = |shape: &[usize]| shape.iter().product::<usize>();
        let covered = (0..self.0.len()).map(|rank| cells(self.of(rank).1)).fold(0, usize::saturating_add);
        match cells(global_shape) {
            all if covered < all => Err(format!(
                "the blocks leave a gap: they hold {covered} of the {all} cells of {global_shape:?}"
            )),
            _ => Ok(()),
        }
    }
}

/// One write or read of an array. Positions in the file count from its first element.
pub(super) struct Transfer<'a> {
    team: &'a Team,
    file: &'a File,
    header_len: usize,
    in_memory: Strided,
    /// By rank.
    in_file: Vec<Strided>,
}

/// What a rank exchanges in one round of two-phase I/O.
struct Round {
    /// By rank, the bytes of this rank's block that are in that rank's chunk of the file.
    of_block: Vec<Range<usize>>,
    /// By rank, the bytes of that rank's block that are in this rank's chunk, and the positions that they span.
    of_chunk: Vec<Range<usize>>,
    span: Range<usize>,
}

impl<'a> Transfer<'a> {
    pub(super) fn new(
        team: &'a Team,
        (file, header_len): (&'a File, usize),
        (block, boxes): (&Block, &Boxes),
        element: usize,
        is_column_major: bool,
    ) -> Self {
        let mut fastest_first = Vec::from_iter(0..block.shape().len());
        if !is_column_major {
            fastest_first.reverse();
        }
        let (mut file_strides, mut stride) = (vec![0; fastest_first.len()], element);
        for &d in &fastest_first {
            (file_strides[d], stride) = (stride, stride * block.global_shape()[d]);
        }
        let strided = |(start, shape): (&[usize], &[usize]), strides: &[usize]| {
            Strided::new(element, fastest_first.iter().map(|&d| [start[d], shape[d], strides[d]]))
        };
        // An empty local array may have dimensions so long that its strides would overflow.
        let element_in_memory = if block.local_len() == 0 { 0 } else { element };
        let memory_strides = row_major_strides(block.local_shape(), element_in_memory);
        let in_memory = strided((block.ghosts(), block.shape()), &memory_strides);
        let in_file = (0..team.size()).map(|rank| strided(boxes.of(rank), &file_strides)).collect();
        Self { team, file, header_len, in_memory, in_file }
    }

    /// Collective. The inner error is this rank's own, and the blocks must tile the array.
    pub(super) fn write(&self, local: &[u8]) -> Result<io::Result<()>> {
        let mine = &self.in_file[self.team.rank()];
        let Buffers([chunk, outgoing, incoming]) = &mut Buffers::take();
        let Some(rounds) = self.rounds() else {
            return Ok(mine.pieces(CHUNK).try_for_each(|bytes| {
                if let Some(run) = self.in_memory.as_run(&bytes) {
                    return self.write_at(&local[run], mine.position(bytes.start));
                }
                chunk.resize(bytes.len(), 0);
                self.in_memory.pack(bytes.start, local, 0, chunk);
                self.write_at(chunk, mine.position(bytes.start))
            }));
        };
        let mut outcome = Ok(());
        for Round { of_block, of_chunk, span } in rounds {
            for (first, packed) in parts(outgoing, &of_block) {
                self.in_memory.pack(first, local, 0, packed);
            }
            self.exchange((outgoing, &of_block), (incoming, &of_chunk))?;
            chunk.resize(span.len(), 0);
            for ((first, packed), theirs) in parts(incoming, &of_chunk).zip(&self.in_file) {
                theirs.unpack(first, chunk, span.start, packed);
            }
            outcome = outcome.and_then(|()| self.write_at(chunk, span.start));
        }
        Ok(outcome)
    }

    /// Collective. The inner error is this rank's own.
    pub(super) fn read(&self, local: &mut [u8]) -> Result<io::Result<()>> {
        let mine = &self.in_file[self.team.rank()];
        let Buffers([chunk, outgoing, incoming]) = &mut Buffers::take();
        let Some(rounds) = self.rounds() else {
            return Ok(mine.pieces(CHUNK).try_for_each(|bytes| {
                if let Some(run) = self.in_memory.as_run(&bytes) {
                    return self.read_at(&mut local[run], mine.position(bytes.start));
                }
                chunk.resize(bytes.len(), 0);
                self.read_at(chunk, mine.position(bytes.start))?;
                self.in_memory.unpack(bytes.start, local, 0, chunk);
                Ok(())
            }));
        };
        let mut outcome = Ok(());
        for Round { of_block, of_chunk, span } in rounds {
            chunk.resize(span.len(), 0);
            outcome = outcome.and_then(|()| self.read_at(chunk, span.start));
            for ((first, packed), theirs) in parts(outgoing, &of_chunk).zip(&self.in_file) {
                theirs.pack(first, chunk, span.start, packed);
            }
            self.exchange((outgoing, &of_chunk), (incoming, &of_block))?;
            for (first, packed) in parts(incoming, &of_block) {
                self.in_memory.unpack(first, local, 0, packed);
            }
        }
        Ok(outcome)
    }

    fn write_at(&self, bytes: &[u8], position: usize) -> io::Result<()> {
        let offset = (self.header_len + position) as u64;
        self.file.write_all_at(bytes, offset)?;
        // This advice starts the writeback, so the disk works while the next chunk is copied.
        if bytes.len() >= LONG_RUN {
            let _ = fadvise(self.file, offset, NonZeroU64::new(bytes.len() as u64), Advice::DontNeed);
        }
        Ok(())
    }

    fn read_at(&self, bytes: &mut [u8], position: usize) -> io::Result<()> {
        self.file.read_exact_at(bytes, (self.header_len + position) as u64)
    }

    fn exchange(
        &self,
        (outgoing, sent): (&[u8], &[Range<usize>]),
        (incoming, received): (&mut Vec<u8>, &[Range<usize>]),
    ) -> Result<()> {
        let [sent, received] = [sent, received].map(|parts| Vec::from_iter(parts.iter().map(Range::len)));
        incoming.resize(received.iter().sum(), 0);
        self.team.all_to_all_varying(outgoing, &sent, incoming, &received)
    }

    /// The rounds of two-phase I/O, or `None` if the runs are few enough without it. All ranks decide alike.
    fn rounds(&self) -> Option<impl Iterator<Item = Round>> {
        let (ranks, me) = (self.team.size(), self.team.rank());
        let whole = hull(self.in_file.iter().filter_map(|block| block.span(&(0..block.len()))));
        if self.in_file.iter().map(Strided::run_count).sum::<usize>() <= ranks + whole.len() / LONG_RUN {
            return None;
        }
        let total: usize = self.in_file.iter().map(Strided::len).sum();
        let scaled = |bytes: usize| (bytes as u128 * whole.len() as u128 / total as u128) as usize;
        let (mut domains, mut before) = (Vec::new(), 0);
        for block in &self.in_file {
            domains.push(whole.start + scaled(before)..whole.start + scaled(before + block.len()));
            before += block.len();
        }
        // Where readers overlap, a chunk goes to several of them.
        let chunk_len = scaled(CHUNK.min(total)).clamp(4096, CHUNK);
        let count = domains.iter().map(|domain| domain.len().div_ceil(chunk_len)).max()?;
        Some((0..count).map(move |round| {
            let chunk = |rank: usize| {
                let bound = |round: usize| domains[rank].end.min(domains[rank].start + round * chunk_len);
                bound(round)..bound(round + 1)
            };
            let of_block = (0..ranks).map(|rank| self.in_file[me].within(&chunk(rank))).collect();
            let of_chunk = Vec::from_iter(self.in_file.iter().map(|block| block.within(&chunk(me))));
            let span =
                hull(self.in_file.iter().zip(&of_chunk).filter_map(|(block, bytes)| block.span(bytes)));
            Round { of_block, of_chunk, span }
        }))
    }
}

fn hull(ranges: impl Iterator<Item = Range<usize>>) -> Range<usize> {
    ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default()
}

/// Makes `buffer` as long as all `ranges`, and gives the start of each with its part.
fn parts<'a>(
    buffer: &'a mut Vec<u8>,
    ranges: &[Range<usize>],
) -> impl Iterator<Item = (usize, &'a mut [u8])> {
    buffer.resize(ranges.iter().map(Range::len).sum(), 0);
    let mut rest = &mut buffer[..];
    ranges
        .iter()
        .map(move |range| (range.start, rest.split_off_mut(..range.len()).expect("it is long enough")))
}
