//! The machine for moves whose blocks differ in length, or lie anywhere in their buffers.
//!
//! No rank knows all the counts, so a stream's first piece comes after a table: for each rank, where its block is in this
//! stream and the bytes that this rank expects from it. The sync slot carries a share of the [`checksum`].

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::{Extent, Machine, Workspace};
use crate::Result;
use crate::base::copy::{piece_size, prepare_to_fill};
use crate::collective::task::{Moving, Pattern, checksum};
use crate::group::Group;
use crate::shm::rounds::{self, Draft, Round};

/// A line of the table.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    from: usize,
    sends: usize,
    expects: usize,
}

/// From this rank's stream to its outgoing buffer, and from the peer's stream to the incoming one.
struct Peer {
    posts: Extent,
    takes: Extent,
}

pub(crate) struct VaryingMove {
    moving: Moving,
    peers: Vec<Peer>,
    /// The peers whose blocks make up the stream.
    streamed: Range<usize>,
    stream_len: usize,
    incoming_len: usize,
    piece: usize,
    rounds: usize,
}

impl VaryingMove {
    /// Moves the blocks that go from one rank of this node to another and are `longer_than` some bytes.
    pub(crate) fn new(group: &Group, moving: Moving, longer_than: usize) -> Self {
        let (me, size) = (group.local_rank, group.local_size());
        let [destinations, sources] = moving.partners(group.rank, group.size());
        let extent = |block: Option<Range<usize>>| {
            let block = block.filter(|block| block.len() > longer_than).unwrap_or_default();
            Extent { from: 0, to: block.start, len: block.len() }
        };
        let peer = |&rank: &usize| Peer {
            posts: extent(destinations.contains(&rank).then(|| moving.sends(rank))),
            takes: extent(sources.contains(&rank).then(|| moving.expects(rank))),
        };
        let mut peers = Vec::from_iter(group.topology.neighbours().iter().map(peer));
        // Ranks start at different readers, so that in each round all have something to read.
        let streamed =
            me + 1..if moving.pattern == Pattern::AllGather { me + size.min(2) } else { me + size };
        let mut stream_len = 0;
        for peer in streamed.clone() {
            let posts = &mut peers[if peer < size { peer } else { peer - size }].posts;
            (posts.from, stream_len) = (stream_len, stream_len + posts.len);
        }
        let incoming_len = peers.iter().map(|peer| peer.takes.len).sum();
        prepare_to_fill(moving.incoming, if group.span.is_none() { incoming_len } else { 0 });
        let piece = piece_size(usize::MAX).min(rounds::capacity(&group.segment.layout) / 2);
        Self { moving, peers, streamed, stream_len, incoming_len, piece, rounds: 1 }
    }

    /// Where the piece starts in a round's data.
    fn piece_offset(&self, index: usize) -> usize {
        if index == 0 { self.peers.len() * size_of::<Entry>() } else { 0 }
    }

    fn read_tables(&mut self, group: &Group, round: &Round<'_>) -> Result<()> {
        let (me, size) = (group.local_rank, group.local_size());
        // SAFETY: every rank's first round starts with a table of `size` entries, at a line's start.
        let entry = |rank: usize, peer: usize| unsafe { round.data(rank).cast::<Entry>().add(peer).read() };
        let (mut longest, mut sum, mut is_sound) = (0, 0u64, true);
        for (rank, Peer { takes, .. }) in self.peers.iter_mut().enumerate() {
            let [stream_len, share, ..] = round.payload(rank);
            (longest, sum) = (longest.max(stream_len as usize), sum.wrapping_add(share));
            if takes.len > 0 {
                // The checksum makes all ranks fail together; memory safety rests on this exact check.
                let Entry { from, sends, .. } = entry(rank, me);
                (takes.from, is_sound) = (from, is_sound && sends == takes.len);
            }
        }
        self.rounds = longest.div_ceil(self.piece).max(1);
        if sum == 0 && is_sound {
            return Ok(());
        }
        let pair = |from, to| {
            [group.rank_at(from), group.rank_at(to), entry(from, to).sends, entry(to, from).expects]
        };
        let mut pairs = (0..size).flat_map(|sender| (0..size).map(move |receiver| pair(sender, receiver)));
        let found = pairs.find(|[.., sends, expects]| sends != expects).zip(self.moving.counts());
        Err(found
            .map(|(pair, counts)| counts.differ(pair))
            .expect("equal blocks and equal counts have no checksum"))
    }
}

impl Machine for VaryingMove {
    fn rounds(&self) -> usize {
        self.rounds
    }

    fn write(&mut self, index: usize, group: &Group, workspace: &mut Workspace, draft: &mut Draft) {
        let (start, offset, size) = (index * self.piece, self.piece_offset(index), self.peers.len());
        let len = self.stream_len.saturating_sub(start).min(self.piece);
        let room = workspace.rounds.room_apart(&group.segment, draft, offset + len);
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
            if index == 0 {
                for (rank, Peer { posts, takes }) in self.peers.iter().enumerate() {
                    let entry = Entry { from: posts.from, sends: posts.len, expects: takes.len };
                    room.cast::<Entry>().add(rank).write(entry);
                }
                let lengths = self.peers.iter().map(|peer| [peer.posts.len, peer.takes.len]);
                draft.payload = [self.stream_len as u64, checksum(group.local_rank, lengths), 0, 0];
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
        if index == 0 {
            self.read_tables(group, round)?;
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
                let piece =
                    if is_own { outgoing.add(posts.to + start) } else { round.data(source).add(offset) };
                if piece.add(part.from) != incoming.add(part.to) {
                    copier.copy(incoming.add(part.to), piece.add(part.from), part.len);
                }
            }
        }
        Ok(())
    }
}
