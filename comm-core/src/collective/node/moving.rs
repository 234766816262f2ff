//! The machine for every collective that moves data without combining it.
//!
//! Each rank posts a *stream* of bytes, a piece in each round, and takes from each other rank's
//! stream the *extent* that is meant for it. Large blocks can skip the ring: the first round then
//! carries only addresses, each rank reads its extents through the kernel, and a last round says
//! whether all could.

use std::time::Instant;

use super::{Machine, Workspace};
use crate::Result;
use crate::base::copy::{SINGLE_COPY_FROM, Way, prepare_to_fill};
use crate::base::exit_state::{Departure, ExitState};
use crate::collective::Pattern;
use crate::group::Group;
use crate::shm::rounds::{self, DEPTH, Draft, Round};

/// `len` bytes at offset `from` in one place, which belong at offset `to` in another.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Extent {
    pub(crate) from: usize,
    pub(crate) to: usize,
    pub(crate) len: usize,
}

impl Extent {
    /// The part that lies in the `len` source bytes from `start`, with `from` counted from `start`.
    #[inline]
    pub(crate) fn within(self, start: usize, len: usize) -> Option<Self> {
        let (first, end) = (self.from.max(start), (self.from + self.len).min(start + len));
        (first < end).then(|| Self {
            from: first - start,
            to: self.to + (first - self.from),
            len: end - first,
        })
    }
}

/// A rank's two buffers, and the part of one that goes straight to the other.
struct Buffers {
    outgoing: *const u8,
    incoming: *mut u8,
    incoming_len: usize,
    /// The stream is these two extents of `outgoing`, one after the other.
    stream: [Extent; 2],
    own: Extent,
}

impl Buffers {
    /// A stream of the first `len` bytes.
    #[inline]
    fn whole(len: usize) -> [Extent; 2] {
        [Extent { from: 0, to: 0, len }, Extent::default()]
    }

    /// A stream of all `len` bytes but the rank's own, starting after those. Ranks start at different
    /// readers that way, so that in each round all have something to read.
    #[inline]
    fn around(own: Extent, len: usize) -> [Extent; 2] {
        let after = own.from + own.len;
        [Extent { from: 0, to: after, len: len - after }, Extent { from: len - after, to: 0, len: own.from }]
    }

    #[inline]
    fn stream_len(&self) -> usize {
        self.stream[0].len + self.stream[1].len
    }

    /// Copies what the stream has of the `len` bytes from `start` to `room`.
    ///
    /// # Safety
    /// The buffers are valid, and so is `room` for that many bytes.
    #[inline]
    unsafe fn post(&self, workspace: &Workspace, start: usize, len: usize, room: *mut u8) {
        for part in self.stream.iter().filter_map(|part| part.within(start, len)) {
            // SAFETY: the caller's promise.
            unsafe {
                workspace.rounds.writer.write(room.add(part.from), self.outgoing.add(part.to), part.len)
            };
        }
    }

    /// Copies what `extent` wants of a piece that holds the `len` bytes of a stream from `start`.
    ///
    /// # Safety
    /// The buffers are valid, the extent lies in `incoming`, and `piece` holds what it overlaps.
    #[inline]
    unsafe fn take(
        &self,
        workspace: &Workspace,
        extent: Extent,
        start: usize,
        len: usize,
        piece: impl FnOnce() -> *const u8,
    ) {
        if let Some(part) = extent.within(start, len) {
            let copier = workspace.folder.copier.for_filling(self.incoming_len);
            // SAFETY: the caller's promise.
            unsafe { copier.copy(self.incoming.add(part.to), piece().add(part.from), part.len) };
        }
    }

    /// Copies the `len` bytes from `start` of the rank's own block.
    ///
    /// # Safety
    /// The buffers are valid.
    #[inline]
    unsafe fn keep(&self, workspace: &Workspace, start: usize, len: usize) {
        // A collective in place has its own block where it belongs.
        if self.outgoing.wrapping_add(self.own.from) == self.incoming.wrapping_add(self.own.to) {
            return;
        }
        let start = self.own.from + start;
        // SAFETY: the caller's promise; the own extent lies in both buffers.
        unsafe { self.take(workspace, self.own, start, len, || self.outgoing.wrapping_add(start)) }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// The first round of a large move: addresses, and rank 0's choice.
    Choosing,
    /// In an all-gather by single copy: where each rank has put its own block.
    Offering,
    /// The round after a single copy, which has this index: who could not.
    Confirming(usize),
    /// Pieces go through the ring, from this round on.
    Staging(usize),
}

/// A move of equal blocks.
pub(crate) struct Move {
    pattern: Pattern,
    block: usize,
    buffers: Buffers,
    piece: usize,
    pieces: usize,
    phase: Phase,
    /// When the copying began, if rank 0 wants it timed.
    began: Option<Instant>,
    refused: bool,
}

impl Move {
    /// # Safety
    /// The buffers have the blocks that the pattern gives this rank, overlap only in a broadcast or in
    /// the rank's own block, and stay valid while the machine runs.
    #[inline(always)]
    pub(crate) unsafe fn new(
        group: &Group,
        pattern: Pattern,
        block: usize,
        outgoing: *const u8,
        incoming: *mut u8,
    ) -> Self {
        let (me, size) = (group.local_rank, group.local_size());
        let own = |from, to| Extent { from: from * block, to: to * block, len: block };
        let (none, whole) = (Buffers::whole(0), Buffers::whole(block));
        let (stream, own) = match pattern {
            Pattern::Broadcast { root } => (if me == root { whole } else { none }, Extent::default()),
            Pattern::Gather { root } if me == root => (none, own(0, me)),
            Pattern::Gather { .. } => (whole, Extent::default()),
            Pattern::Scatter { root } if me == root => {
                (Buffers::around(own(me, 0), size * block), own(me, 0))
            }
            Pattern::Scatter { .. } => (none, Extent::default()),
            Pattern::AllGather => (whole, own(0, me)),
            Pattern::AllToAll => (Buffers::around(own(me, me), size * block), own(me, me)),
        };
        // Saturating, because a rank that is not the root has no buffer to bound the product.
        let longest = if size == 1 {
            0
        } else if pattern.is_personal() {
            block.saturating_mul(size - 1)
        } else {
            block
        };
        let incoming_len = match pattern {
            Pattern::Broadcast { root } if me == root => 0,
            Pattern::Gather { root } if me != root => 0,
            Pattern::Broadcast { .. } | Pattern::Scatter { .. } => block,
            Pattern::Gather { .. } | Pattern::AllGather | Pattern::AllToAll => block * size,
        };
        prepare_to_fill(incoming, incoming_len);
        let stream = if size == 1 { none } else { stream };
        // Where all ranks write and read in every round, nobody waits for a first piece.
        let piece = group.job.piece_size(if pattern.is_rooted() { longest } else { usize::MAX });
        let piece = piece.min(rounds::capacity(&group.segment.layout));
        Self {
            pattern,
            block,
            buffers: Buffers { outgoing, incoming, incoming_len, stream, own },
            piece,
            pieces: (longest.saturating_sub(1) >> piece.trailing_zeros()) + 1,
            phase: if size > 1 && block >= SINGLE_COPY_FROM { Phase::Choosing } else { Phase::Staging(0) },
            began: None,
            refused: false,
        }
    }

    /// Calls `visit` with each rank that has an extent of its stream for this one, nearest first.
    #[inline(always)]
    fn for_each_source(&self, group: &Group, mut visit: impl FnMut(usize, Extent)) {
        let (me, size, len) = (group.local_rank, group.local_size(), self.block);
        let blocks_before =
            |source: usize| if me > source { me - source - 1 } else { me + size - source - 1 };
        let from = |source| if self.pattern.is_personal() { blocks_before(source) * len } else { 0 };
        match self.pattern {
            Pattern::Broadcast { root } | Pattern::Scatter { root } if me != root => {
                visit(root, Extent { from: from(root), to: 0, len });
            }
            Pattern::Broadcast { .. } | Pattern::Scatter { .. } => {}
            Pattern::Gather { root } if me != root => {}
            _ => {
                for source in (0..me).rev().chain((me + 1..size).rev()) {
                    visit(source, Extent { from: from(source), to: source * len, len });
                }
            }
        }
    }

    #[cold]
    fn choose(&mut self, group: &Group, workspace: &mut Workspace, round: &Round<'_>) -> Result<()> {
        let [_, timed, direct, _] = round.payload(0);
        self.began = (timed != 0 && group.local_rank == 0).then(Instant::now);
        if direct == 0 {
            self.phase = Phase::Staging(1);
            return Ok(());
        }
        // The kernel copies several times faster between addresses that are aligned alike. An all-gather's block has
        // the same offset in every rank's result, so that is where the others read it.
        if self.pattern == Pattern::AllGather {
            self.phase = Phase::Offering;
        } else {
            self.read_directly(0, group, workspace, round)?;
        }
        // SAFETY: the promise of `new`.
        unsafe { self.buffers.keep(workspace, 0, self.block) };
        Ok(())
    }

    /// Copies this rank's extents from the addresses in round `index`.
    fn read_directly(
        &mut self,
        index: usize,
        group: &Group,
        workspace: &Workspace,
        round: &Round<'_>,
    ) -> Result<()> {
        let (mut refused, mut gone) = (!workspace.single_copy[0].is_allowed(), None);
        self.for_each_source(group, |source, extent| {
            let offset = if self.pattern.is_personal() { group.local_rank * self.block } else { 0 };
            let (address, into) =
                (round.payload(source)[0] + offset as u64, self.buffers.incoming.wrapping_add(extent.to));
            // SAFETY: the extent lies in `incoming`.
            refused = refused
                || !unsafe {
                    group.job.node.read_from(group.members[group.rank_at(source)], address, into, extent.len)
                };
            gone = gone.or(Some(group.rank_at(source)).filter(|&rank| !group.still_offers(rank)));
        });
        if let Some(rank) = gone {
            let departure =
                group.departure_of(rank).unwrap_or(Departure { rank, exit_state: ExitState::Failed });
            return Err(group.lose("a collective", departure));
        }
        (self.phase, self.refused) = (Phase::Confirming(index + 1), refused);
        Ok(())
    }

    fn record(&self, workspace: &Workspace, way: Way) {
        if let Some(began) = self.began {
            workspace.single_copy[usize::from(self.pattern.is_rooted())].record(way, began, self.block);
        }
    }
}

impl Machine for Move {
    #[inline]
    fn rounds(&self) -> usize {
        match self.phase {
            Phase::Choosing => 2,
            Phase::Offering => 3,
            Phase::Confirming(index) => index + 1,
            Phase::Staging(first) => first + self.pieces,
        }
    }

    #[inline]
    fn lead(&self) -> usize {
        if matches!(self.phase, Phase::Staging(_)) { DEPTH } else { 1 }
    }

    #[inline(always)]
    fn write(&mut self, index: usize, group: &Group, workspace: &mut Workspace, draft: &mut Draft) {
        match self.phase {
            Phase::Choosing => {
                let way = workspace.single_copy[usize::from(self.pattern.is_rooted())].pick(self.block);
                let address = self.buffers.outgoing.expose_provenance() as u64;
                draft.payload = [address, way.is_some().into(), (way == Some(Way::Alternative)).into(), 0];
            }
            Phase::Offering => {
                draft.payload[0] =
                    self.buffers.incoming.wrapping_add(self.buffers.own.to).expose_provenance() as u64;
            }
            Phase::Confirming(_) => draft.payload[0] = self.refused.into(),
            Phase::Staging(first) => {
                let start = (index - first) * self.piece;
                let len = self.buffers.stream_len().saturating_sub(start).min(self.piece);
                let room = workspace.rounds.room(&group.segment, draft, len);
                if self.pattern.is_rooted() {
                    draft.expect(if len == 0 { self.block } else { 0 });
                }
                // SAFETY: the promise of `new`, and the room is for `len` bytes.
                unsafe { self.buffers.post(workspace, start, len, room) };
            }
        }
    }

    /// The own block is copied here, while the others catch up, and piece by piece, while it is in the cache.
    #[inline(always)]
    fn after_post(&mut self, index: usize, workspace: &Workspace) {
        if let Phase::Staging(first) = self.phase {
            let is_last = index + 1 == first + self.pieces;
            let len = if is_last { self.block } else { self.piece };
            // SAFETY: the promise of `new`.
            unsafe { self.buffers.keep(workspace, (index - first) * self.piece, len) };
        }
    }

    #[inline(always)]
    fn read(
        &mut self,
        index: usize,
        group: &Group,
        workspace: &mut Workspace,
        round: &Round<'_>,
    ) -> Result<()> {
        match self.phase {
            Phase::Choosing => self.choose(group, workspace, round)?,
            Phase::Offering => self.read_directly(index, group, workspace, round)?,
            Phase::Confirming(_) if (0..group.local_size()).all(|rank| round.payload(rank)[0] == 0) => {
                self.record(workspace, Way::Alternative)
            }
            Phase::Confirming(_) => {
                workspace.single_copy.iter_mut().for_each(|choice| choice.give_up());
                (self.phase, self.began) = (Phase::Staging(index + 1), None);
            }
            Phase::Staging(first) => {
                let start = (index - first) * self.piece;
                self.for_each_source(group, |source, extent| {
                    // SAFETY: the promise of `new`; the source called the same collective, so it posted this piece.
                    unsafe { self.buffers.take(workspace, extent, start, self.piece, || round.data(source)) };
                });
                if index + 1 == self.rounds() {
                    self.record(workspace, Way::Usual);
                }
            }
        }
        Ok(())
    }
}
