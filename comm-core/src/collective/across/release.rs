//! The machine with which a leader tells its node the outcome of the header exchange.

use std::ops::Range;
use std::ptr;

use super::exchange::{Header, MOST_KEPT};
use super::records::records;
use crate::Result;
use crate::collective::node::{Machine, Workspace};
use crate::group::Group;
use crate::shm::rounds::{self, Draft, Round};

const WORD: usize = size_of::<usize>();

/// In the last word of the leader's payload.
const IS_SORTED: u64 = 1;
const ENDS_NAPS: u64 = 2;

#[derive(Default)]
pub(super) struct Release {
    pub(super) checksum: u64,
    pub(super) flags: u64,
    /// This rank's part of what has come with the header.
    pub(super) result: Option<*const [u8]>,
    /// What the leader posts, and its length. If it is sorted, it begins with a table of where each rank's part starts.
    posted: Option<*const [u8]>,
    len: usize,
    is_sorted: bool,
    /// Whether the others may nap until the leader wakes them, which they learn from it. Yielding is cheaper, so that is only
    /// where ranks yield in vain.
    pub(super) ends_naps: bool,
    /// The bytes in each round, and those that are for this rank.
    piece: usize,
    part: Range<usize>,
    /// Where the leader sorts, and where the others put together what takes several rounds.
    buffer: Vec<u8>,
}

impl Release {
    pub(super) fn new(group: &Group) -> Self {
        let ends_naps = group.local_rank == 0 && group.local_size() > 1 && group.job.yields_in_vain;
        Self { piece: rounds::capacity(&group.segment.layout), ends_naps, ..Self::default() }
    }

    pub(super) fn reset(&mut self) {
        let mut buffer = std::mem::take(&mut self.buffer);
        buffer.clear();
        buffer.shrink_to(MOST_KEPT);
        *self = Self { buffer, piece: self.piece, ends_naps: self.ends_naps, ..Self::default() };
    }

    /// For the leader. `result` stays as it is until the call is over.
    pub(super) fn load(&mut self, header: Header, result: &[u8], is_shared: bool) {
        (self.checksum, self.flags, self.result) =
            (header.checksum, header.flags, Some(ptr::from_ref(result)));
        (self.posted, self.len) = (self.result, if is_shared { result.len() } else { 0 });
    }

    /// Has the leader post `stream` sorted by destination, so that each rank reads only its own records.
    pub(super) fn sort(&mut self, group: &Group, stream: &[u8]) {
        let is_here = |&(_, to, _): &(usize, usize, _)| to < group.size() && !group.is_remote(to);
        let local =
            || records(stream).filter(is_here).map(|(_, to, record)| (group.local_rank_of(to), record));
        let mut starts = vec![0; group.local_size() + 1];
        starts[0] = WORD * starts.len();
        local().for_each(|(rank, record)| starts[rank + 1] += record.len());
        (1..starts.len()).for_each(|rank| starts[rank] += starts[rank - 1]);
        (self.len, self.part, self.is_sorted) = (starts[group.local_size()], starts[0]..starts[1], true);
        self.buffer.extend_from_slice(bytemuck::cast_slice(&starts));
        self.buffer.resize(self.len, 0);
        for (rank, record) in local() {
            self.buffer[starts[rank]..][..record.len()].copy_from_slice(record);
            starts[rank] += record.len();
        }
        self.posted = Some(ptr::from_ref(&self.buffer[..]));
        self.result = Some(ptr::from_ref(&self.buffer[self.part.clone()]));
    }

    fn piece(&self, index: usize) -> Range<usize> {
        index * self.piece..self.len.min((index + 1) * self.piece)
    }
}

impl Machine for Release {
    fn rounds(&self) -> usize {
        self.len.div_ceil(self.piece).max(1)
    }

    fn write(&mut self, index: usize, group: &Group, workspace: &mut Workspace, draft: &mut Draft) {
        if let Some(posted) = self.posted {
            let piece = self.piece(index);
            let form = u64::from(self.is_sorted) * IS_SORTED + u64::from(self.ends_naps) * ENDS_NAPS;
            draft.payload = [self.len as u64, self.checksum, self.flags, form];
            let room = workspace.rounds.room_apart(&group.segment, draft, piece.len());
            // SAFETY: the piece lies in what is posted, and the room is for it.
            unsafe { workspace.rounds.writer.write(room, posted.cast::<u8>().add(piece.start), piece.len()) };
        }
    }

    fn read(
        &mut self,
        index: usize,
        group: &Group,
        workspace: &mut Workspace,
        round: &Round<'_>,
    ) -> Result<()> {
        if group.local_rank == 0 {
            if index == 0 && self.ends_naps {
                workspace.rounds.end_naps(&group.segment);
            }
            return Ok(());
        }
        let [len, checksum, flags, form] = round.payload(0);
        self.ends_naps = form & ENDS_NAPS != 0;
        (self.len, self.checksum, self.flags) = (len as usize, checksum, flags);
        let piece = self.piece(index);
        // SAFETY: the leader has posted that many bytes, which stay as they are while the round is open.
        let data = unsafe { std::slice::from_raw_parts(round.data(0), piece.len()) };
        if index == 0 {
            let start = |rank: usize| bytemuck::pod_read_unaligned(&data[WORD * rank..][..WORD]);
            self.part = if form & IS_SORTED != 0 {
                start(group.local_rank)..start(group.local_rank + 1)
            } else {
                0..self.len
            };
        }
        let [start, end] =
            [self.part.start, self.part.end].map(|at| at.clamp(piece.start, piece.end) - piece.start);
        self.result = Some(ptr::from_ref(&data[start..end]));
        if self.rounds() > 1 {
            self.buffer.extend_from_slice(&data[start..end]);
            self.result = Some(ptr::from_ref(&self.buffer[..]));
        }
        Ok(())
    }
}
