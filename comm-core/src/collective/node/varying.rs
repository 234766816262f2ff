//! The machine for moves whose blocks differ in length, or lie anywhere in their buffers.
//!
//! No rank knows all the counts, so the first round has the length of each stream and a share of the [`checksum`]. A stream
//! of several blocks begins with a table of where each lies. If the counts disagree, a second round has them all.

use std::ops::Range;

use super::{Extent, Machine, Workspace};
use crate::base::copy::prepare_to_fill;
use crate::collective::task::{Moving, Pattern, checksum};
use crate::group::Group;
use crate::shm::rounds::{self, Draft, Round};
use crate::{Error, Result};

/// For one peer: the start and length of its block in the stream, or after a mismatch the bytes to and from it.
type Entry = [usize; 2];

/// The words of the first round's payload before a stream that is short enough to go there.
const WORDS: usize = 2;

/// From this rank's stream to its outgoing buffer, and from the peer's stream to the incoming one.
pub(super) struct Peer {
    posts: Extent,
    takes: Extent,
}

pub(crate) struct VaryingMove {
    moving: Moving,
    longer_than: usize,
    peers: Vec<Peer>,
    /// The peers whose blocks make up the stream.
    streamed: Range<usize>,
    stream_len: usize,
    incoming_len: usize,
    piece: usize,
    rounds: usize,
    /// Of the checksum.
    share: u64,
    has_tables: bool,
    is_mismatched: bool,
}

impl VaryingMove {
    /// Moves the blocks that go from one rank of this node to another and are `longer_than` some bytes.
    #[inline(always)]
    pub(crate) fn new(group: &Group, moving: Moving, longer_than: usize) -> Self {
        let (me, size) = (group.local_rank, group.local_size());
        // Ranks start at different readers, so that in each round all have something to read.
        let streamed =
            me + 1..if moving.pattern == Pattern::AllGather { me + size.min(2) } else { me + size };
        let piece = group.job.piece_size(usize::MAX).min(rounds::capacity(&group.segment.layout) / 2);
        let has_tables = moving.pattern.is_personal() && size > 2;
        let (peers, stream_len, incoming_len, share, is_mismatched) = Default::default();
        Self {
            moving,
            longer_than,
            peers,
            streamed,
            stream_len,
            incoming_len,
            piece,
            rounds: 1,
            share,
            has_tables,
            is_mismatched,
        }
    }

    /// Comes before the first round. `peers` is empty.
    #[inline]
    fn lay_out(&mut self, group: &Group, mut peers: Vec<Peer>) {
        let (moving, longer_than, size) = (&self.moving, self.longer_than, group.local_size());
        let [destinations, sources] = moving.partners(group.rank, group.size());
        let extent = |block: Option<Range<usize>>| {
            let block = block.filter(|block| block.len() > longer_than).unwrap_or_default();
            Extent { from: 0, to: block.start, len: block.len() }
        };
        let peer = |&rank: &usize| Peer {
            posts: extent(destinations.contains(&rank).then(|| moving.sends(rank))),
            takes: extent(sources.contains(&rank).then(|| moving.expects(rank))),
        };
        peers.extend(group.topology.neighbours().iter().map(peer));
        let mut stream_len = 0;
        for peer in self.streamed.clone() {
            let posts = &mut peers[if peer < size { peer } else { peer - size }].posts;
            (posts.from, stream_len) = (stream_len, stream_len + posts.len);
        }
        let incoming_len = peers.iter().map(|peer| peer.takes.len).sum();
        prepare_to_fill(moving.incoming, if group.span.is_none() { incoming_len } else { 0 });
        self.share = checksum(group.local_rank, peers.iter().map(|peer| [peer.posts.len, peer.takes.len]));
        (self.peers, self.stream_len, self.incoming_len) = (peers, stream_len, incoming_len);
    }

    /// Where the piece starts in a round's data.
    fn piece_offset(&self, index: usize) -> usize {
        if index == 0 && self.has_tables { self.peers.len() * size_of::<Entry>() } else { 0 }
    }

    fn is_in_payload(&self, stream_len: usize) -> bool {
        !self.has_tables && stream_len <= rounds::INLINE - 8 * WORDS
    }

    /// Says whether the counts agree.
    fn read_lengths(&mut self, me: usize, round: &Round<'_>) -> Result<bool> {
        let (mut longest, mut sum, mut is_sound) = (self.stream_len, self.share, true);
        for (rank, Peer { takes, .. }) in self.peers.iter_mut().enumerate().filter(|&(rank, _)| rank != me) {
            let [stream_len, share, ..] = round.payload(rank);
            (longest, sum) = (longest.max(stream_len as usize), sum.wrapping_add(share));
            if takes.len > 0 {
                let [from, len] = if self.has_tables {
                    // SAFETY: all ranks have tables, or none.
                    unsafe { entry(round, rank, me) }
                } else {
                    [0, stream_len as usize]
                };
                (takes.from, is_sound) = (from, is_sound && len == takes.len);
            }
        }
        self.rounds = if sum == 0 { longest.div_ceil(self.piece).max(1) } else { 2 };
        // The checksum makes all ranks fail together; memory safety rests on the exact check.
        let Peer { posts, takes } = &self.peers[me];
        match sum != 0 || is_sound && posts.len == takes.len {
            true => Ok(sum == 0),
            false => Err(Error::mismatch("the ranks disagree about the counts of a collective")),
        }
    }

    #[cold]
    fn find_disagreement(&self, group: &Group, round: &Round<'_>) -> Error {
        // SAFETY: all ranks have found the same sum, and so have posted their counts.
        let pair = |from, to| unsafe {
            [group.rank_at(from), group.rank_at(to), entry(round, from, to)[0], entry(round, to, from)[1]]
        };
        let size = group.local_size();
        let mut pairs = (0..size).flat_map(|sender| (0..size).map(move |receiver| pair(sender, receiver)));
        let found = pairs.find(|[.., sends, expects]| sends != expects).zip(self.moving.counts());
        found
            .map(|(pair, counts)| counts.differ(pair))
            .expect("equal blocks and equal counts have no checksum")
    }

    /// # Safety
    /// There is room for an entry for each peer, at a line's start.
    unsafe fn write_table(&self, room: *mut u8, entry: impl Fn(&Peer) -> Entry) {
        for (rank, peer) in self.peers.iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { room.cast::<Entry>().add(rank).write(entry(peer)) };
        }
    }
}

/// # Safety
/// `rank` has posted a table in this round.
unsafe fn entry(round: &Round<'_>, rank: usize, peer: usize) -> Entry {
    // SAFETY: the caller's promise.
    unsafe { round.data(rank).cast::<Entry>().add(peer).read() }
}

impl Machine for VaryingMove {
    fn rounds(&self) -> usize {
        self.rounds
    }

    fn write(&mut self, index: usize, group: &Group, workspace: &mut Workspace, draft: &mut Draft) {
        if index == 0 {
            self.lay_out(group, std::mem::take(&mut workspace.spare_peers));
            draft.payload = [self.stream_len as u64, self.share, 0, 0];
        }
        let (start, offset, size) = (index * self.piece, self.piece_offset(index), self.peers.len());
        if self.is_mismatched {
            let room = workspace.rounds.room_apart(&group.segment, draft, size * size_of::<Entry>());
            // SAFETY: the room is for the table.
            return unsafe { self.write_table(room, |peer| [peer.posts.len, peer.takes.len]) };
        }
        let len = self.stream_len.saturating_sub(start).min(self.piece);
        let room = match self.is_in_payload(self.stream_len) {
            true => draft.payload[WORDS..].as_mut_ptr().cast(),
            false => workspace.rounds.room_apart(&group.segment, draft, offset + len),
        };
        // SAFETY: the task's buffers are valid, and the room is for the table and `len` bytes.
        unsafe {
            for peer in
                self.streamed.clone().map(|peer| &self.peers[if peer < size { peer } else { peer - size }])
            {
                if let Some(part) = peer.posts.within(start, len) {
                    let data = self.moving.outgoing.add(part.to);
                    workspace.rounds.writer.write(room.add(offset + part.from), data, part.len);
                }
            }
            if offset > 0 {
                self.write_table(room, |peer| [peer.posts.from, peer.posts.len]);
            }
        }
    }

    fn read(
        &mut self,
        index: usize,
        group: &Group,
        workspace: &mut Workspace,
        round: &Round<'_>,
    ) -> Result<()> {
        if self.is_mismatched {
            return Err(self.find_disagreement(group, round));
        } else if index == 0 && !self.read_lengths(group.local_rank, round)? {
            self.is_mismatched = true;
            return Ok(());
        }
        let (start, offset, Moving { outgoing, incoming, .. }) =
            (index * self.piece, self.piece_offset(index), self.moving);
        let copier = workspace.folder.copier.for_filling(self.incoming_len);
        for (source, Peer { posts, takes }) in self.peers.iter().enumerate() {
            // The own block is copied piece by piece too, and its rest in the last round.
            let is_own = source == group.local_rank;
            let len = if is_own && index + 1 == self.rounds { takes.len } else { self.piece };
            let Some(part) = takes.within(start, len) else { continue };
            // SAFETY: the task's buffers are valid, and each block has the length that its source sends.
            unsafe {
                let piece = match takes.len {
                    _ if is_own => outgoing.add(posts.to + start),
                    len if self.is_in_payload(len) => round.data(source).add(8 * WORDS),
                    _ => round.data(source).add(offset),
                };
                if piece.add(part.from) != incoming.add(part.to) {
                    copier.copy(incoming.add(part.to), piece.add(part.from), part.len);
                }
            }
        }
        if index + 1 == self.rounds {
            self.peers.clear();
            workspace.spare_peers = std::mem::take(&mut self.peers);
        }
        Ok(())
    }
}
