//! The machine that carries the root's `Bytes` to the other ranks.
//!
//! The root's parts, end to end, make a stream. In each round the root reads the next piece of it
//! straight into its staging ring, and every rank copies out what falls in its window. The root runs
//! several rounds ahead, so reading the file overlaps the copying, and it reads the file in order.

use comm_bytes::Bytes;
use comm_bytes::internal::copy_to_pointer;

use crate::Result;
use crate::collective::node::{Extent, Machine, Workspace};
use crate::group::Group;
use crate::shm::rounds::{self, DEPTH, Draft, Round};

/// Longer pieces would save no more system calls, and would leave the cache.
const LONGEST_PIECE: usize = 128 << 10;

pub(super) struct Relay<'a> {
    root: usize,
    stream_len: usize,
    piece: usize,
    rounds: usize,
    /// On the root: the parts that have not been posted whole, and how much of the first has.
    parts: &'a [&'a Bytes],
    posted: usize,
    /// On the root: why it stopped reading.
    outcome: &'a mut Result<()>,
    /// Where this rank's bytes begin in the stream, and where they go.
    offset: usize,
    incoming: &'a mut [u8],
}

impl<'a> Relay<'a> {
    /// All ranks give the same `root` and `stream_len`, which the root's `parts` add up to.
    pub(super) fn new(
        group: &Group,
        (root, stream_len): (usize, usize),
        parts: &'a [&'a Bytes],
        (offset, incoming): (usize, &'a mut [u8]),
        outcome: &'a mut Result<()>,
    ) -> Self {
        let piece = rounds::capacity(&group.segment.layout).min(LONGEST_PIECE);
        let rounds = stream_len.div_ceil(piece).max(1);
        Self { root, stream_len, piece, rounds, parts, posted: 0, outcome, offset, incoming }
    }

    fn piece_len(&self, round: usize) -> usize {
        self.piece.min(self.stream_len - round * self.piece)
    }

    /// Copies the next `len` bytes of the stream to `room`.
    ///
    /// # Safety
    /// `room` is valid for `len` bytes, and no other rank touches them meanwhile.
    unsafe fn fill(&mut self, room: *mut u8, len: usize) -> Result<()> {
        let mut done = 0;
        while done < len {
            let part = self.parts[0];
            let count = (part.len() - self.posted).min(len - done);
            // SAFETY: the caller's promise, and the ring is no part of any `Bytes`.
            unsafe { copy_to_pointer(part, self.posted, room.add(done), count)? };
            (done, self.posted) = (done + count, self.posted + count);
            if self.posted == part.len() {
                (self.parts, self.posted) = (&self.parts[1..], 0);
            }
        }
        Ok(())
    }
}

impl Machine for Relay<'_> {
    fn rounds(&self) -> usize {
        self.rounds
    }

    fn write(&mut self, index: usize, group: &Group, workspace: &mut Workspace, draft: &mut Draft) {
        if group.local_rank == self.root && self.outcome.is_ok() {
            let len = self.piece_len(index);
            let room = workspace.rounds.room_apart(&group.segment, draft, len);
            // SAFETY: the room has `len` bytes, which are this rank's until it posts the round.
            *self.outcome = unsafe { self.fill(room, len) };
        }
        draft.payload[0] = self.outcome.is_err().into();
    }

    fn read(&mut self, index: usize, _: &Group, workspace: &mut Workspace, round: &Round<'_>) -> Result<()> {
        let window = Extent { from: self.offset, to: 0, len: self.incoming.len() };
        if round.payload(self.root)[0] != 0 {
            // Every rank learns of the failure in this round, and none can have written beyond these.
            self.rounds = self.rounds.min(index + DEPTH);
        } else if let Some(part) = window.within(index * self.piece, self.piece_len(index)) {
            let into = self.incoming[part.to..][..part.len].as_mut_ptr();
            // SAFETY: the root posted the whole piece, in which the part lies.
            unsafe { workspace.folder.copier.copy(into, round.data(self.root).add(part.from), part.len) };
        }
        Ok(())
    }
}
