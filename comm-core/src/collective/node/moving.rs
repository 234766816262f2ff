//! The machine for every collective that moves data without combining it.
//!
//! Each rank posts a *stream* of bytes, a piece in each round, and takes from each other rank's stream the *extent* that
//! is meant for it. A stream of several blocks begins with that for the next rank, so that in each round all have
//! something to read.
//!
//! Large equal blocks can skip the ring: the first round then carries only addresses, each rank reads its extents through
//! the kernel, and a last round says whether all could.
//!
//! Where blocks vary no rank knows all the counts, so the first round has the length of each stream and a share of the
//! [`checksum`]. A stream of several blocks then begins with a table of where each lies. If the counts disagree, a second
//! round has them all.

use std::ops::Range;
use std::time::Instant;

use super::{Machine, Workspace};
use crate::base::copy::{SINGLE_COPY_FROM, Way, prepare_to_fill};
use crate::base::exit_state::{Departure, ExitState};
use crate::collective::task::{Moving, Pattern, checksum};
use crate::group::Group;
use crate::shm::rounds::{self, DEPTH, Draft, Round};
use crate::{Error, Result};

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

/// For one peer: the start and length of its block in the stream, or after a mismatch the bytes to and from it.
type Entry = [usize; 2];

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
    /// The round after one whose counts disagreed.
    Mismatched,
}

/// A move of equal blocks, whose task names local ranks.
pub(crate) type Move = Mover<false>;
/// A move of blocks that differ in length or lie anywhere in their buffers, whose task names ranks of the team.
pub(crate) type VaryingMove = Mover<true>;

pub(crate) struct Mover<const VARIES: bool> {
    moving: Moving,
    /// Blocks of no more bytes are left out.
    longer_than: usize,
    stream_len: usize,
    incoming_len: usize,
    /// What is left to copy of the rank's own block, from its outgoing buffer to its incoming one.
    own: Extent,
    /// The rank's share of the checksum.
    share: u64,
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
        let mut this = Self::start(group, Moving::new(pattern, block, outgoing, incoming), 0);
        // Saturating, because a rank that is not the root has no buffer to bound the product.
        let longest = block.saturating_mul(if pattern.is_personal() { size - 1 } else { size.min(2) - 1 });
        let [destinations, sources] = this.partners(group);
        this.stream_len = if destinations.is_empty() || destinations == (me..me + 1) { 0 } else { longest };
        this.incoming_len =
            if pattern == (Pattern::Broadcast { root: me }) { 0 } else { block * sources.len() };
        prepare_to_fill(incoming, this.incoming_len);
        // Where all ranks write and read in every round, nobody waits for a first piece.
        let piece = group.job.piece_size(if pattern.is_rooted() { longest } else { usize::MAX });
        this.piece = piece.min(rounds::capacity(&group.segment.layout));
        this.pieces = this.pieces_for(longest);
        if size > 1 && block >= SINGLE_COPY_FROM {
            this.phase = Phase::Choosing;
        }
        this
    }
}

impl VaryingMove {
    /// Moves the blocks that go from one rank of this node to another and are `longer_than` some bytes.
    #[inline(always)]
    pub(crate) fn new(group: &Group, moving: Moving, longer_than: usize) -> Self {
        let mut this = Self::start(group, moving, longer_than);
        let (mut stream_len, mut incoming_len) = (0, 0);
        this.for_each_posted(group, |_, extent| stream_len += extent.len);
        let lengths = (0..group.local_size()).map(|peer| this.blocks(group, peer).map(|block| block.len()));
        this.share = checksum(group.local_rank, lengths.inspect(|[_, expects]| incoming_len += expects));
        (this.stream_len, this.incoming_len) = (stream_len, incoming_len);
        prepare_to_fill(moving.incoming, if group.span.is_none() { incoming_len } else { 0 });
        this.piece = group.job.piece_size(usize::MAX).min(rounds::capacity(&group.segment.layout) / 2);
        this
    }
}

impl<const VARIES: bool> Mover<VARIES> {
    #[inline(always)]
    fn start(group: &Group, moving: Moving, longer_than: usize) -> Self {
        let mut this = Self {
            moving,
            longer_than,
            stream_len: 0,
            incoming_len: 0,
            own: Extent::default(),
            share: 0,
            piece: 1,
            pieces: 1,
            phase: Phase::Staging(0),
            began: None,
            refused: false,
        };
        let [sent, expected] = this.blocks(group, group.local_rank);
        // A collective in place has its own block where it belongs.
        if moving.outgoing.wrapping_add(sent.start) != moving.incoming.wrapping_add(expected.start) {
            this.own = Extent { from: sent.start, to: expected.start, len: sent.len().min(expected.len()) };
        }
        this
    }

    #[inline(always)]
    fn pieces_for(&self, stream_len: usize) -> usize {
        (stream_len.saturating_sub(1) >> self.piece.trailing_zeros()) + 1
    }

    /// The local ranks that this one may have a block for, and those that may have one for it.
    #[inline(always)]
    fn partners(&self, group: &Group) -> [Range<usize>; 2] {
        let size = group.local_size();
        if VARIES { [0..size, 0..size] } else { self.moving.partners(group.local_rank, size) }
    }

    /// The bytes of the outgoing buffer that are for a local rank, and those of the incoming one that come from it.
    #[inline(always)]
    fn blocks(&self, group: &Group, peer: usize) -> [Range<usize>; 2] {
        let ([destinations, sources], rank) = match VARIES {
            true => (self.moving.partners(group.rank, group.size()), group.rank_at(peer)),
            false => (self.partners(group), peer),
        };
        let kept = |partners: Range<usize>, block: Range<usize>| {
            if partners.contains(&rank) && block.len() > self.longer_than { block } else { 0..0 }
        };
        [kept(destinations, self.moving.sends(rank)), kept(sources, self.moving.expects(rank))]
    }

    /// Calls `visit` with each part of this rank's stream, as an extent of the outgoing buffer, and its first reader.
    #[inline(always)]
    fn for_each_posted(&self, group: &Group, mut visit: impl FnMut(usize, Extent)) {
        let (me, size, pattern) = (group.local_rank, group.local_size(), self.moving.pattern);
        if !VARIES {
            let own = self.moving.sends(me);
            let (to, wrapped) =
                if pattern.is_personal() { (own.end, own.start.min(self.stream_len)) } else { (0, 0) };
            visit(me + 1, Extent { from: 0, to, len: self.stream_len - wrapped });
            return visit(0, Extent { from: self.stream_len - wrapped, to: 0, len: wrapped });
        }
        let mut from = 0;
        for peer in me + 1..me + if pattern == Pattern::AllGather { size.min(2) } else { size } {
            let peer = if peer < size { peer } else { peer - size };
            let [block, _] = self.blocks(group, peer);
            visit(peer, Extent { from, to: block.start, len: block.len() });
            from += block.len();
        }
    }

    /// Calls `visit` with each other rank that may have a block for this one, nearest first, and with that block's place.
    #[inline(always)]
    fn for_each_source(&self, group: &Group, mut visit: impl FnMut(usize, Range<usize>)) {
        let (me, [_, sources]) = (group.local_rank, self.partners(group));
        for step in 0..sources.len() {
            let source = match sources.len() {
                1 => sources.start,
                size => me + if step <= me { 0 } else { size } - step,
            };
            if source != me {
                let [_, block] = self.blocks(group, source);
                visit(source, block);
            }
        }
    }

    /// The bytes of the table that comes before the piece of a round.
    #[inline(always)]
    fn table_len(&self, group: &Group, index: usize) -> usize {
        let has_table = VARIES && index == 0 && self.moving.pattern.is_personal() && group.local_size() > 2;
        usize::from(has_table) * group.local_size() * size_of::<Entry>()
    }

    /// Copies up to `len` more bytes of the rank's own block.
    #[inline(always)]
    fn copy_own(&mut self, workspace: &Workspace, len: usize) {
        let (Extent { from, to, len: left }, Moving { outgoing, incoming, .. }) = (self.own, self.moving);
        if let len @ 1.. = len.min(left) {
            // SAFETY: the task's buffers are valid, and the extent lies in both.
            unsafe {
                workspace.folder.copier.fill(incoming.add(to), outgoing.add(from), len, self.incoming_len)
            };
            self.own = Extent { from: from + len, to: to + len, len: left - len };
        }
    }

    /// Reads the first round of blocks that vary: how many rounds follow, and where in each stream this rank's block lies.
    #[inline(always)]
    fn read_counts(&mut self, group: &Group, offsets: &mut Vec<usize>, round: &Round<'_>) -> Result<()> {
        let (mut longest, mut sum, mut is_sound) = (self.stream_len, self.share, true);
        offsets.resize(group.local_size(), 0);
        self.for_each_source(group, |source, block| {
            let [stream_len, share, ..] = round.payload(source);
            (longest, sum) = (longest.max(stream_len as usize), sum.wrapping_add(share));
            let [from, len] = match self.table_len(group, 0) {
                _ if block.is_empty() => return,
                0 => [0, stream_len as usize],
                // SAFETY: all ranks have tables, or none.
                _ => unsafe { entry(round, source, group.local_rank) },
            };
            (offsets[source], is_sound) = (from, is_sound && len == block.len());
        });
        self.pieces = self.pieces_for(longest);
        // The checksum makes all ranks fail together; memory safety rests on the exact check.
        if sum != 0 {
            self.phase = Phase::Mismatched;
        } else if !is_sound {
            return Err(Error::mismatch("the ranks disagree about the counts of a collective"));
        }
        Ok(())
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
        if self.moving.pattern == Pattern::AllGather {
            self.phase = Phase::Offering;
        } else {
            self.read_directly(0, group, workspace, round)?;
        }
        self.copy_own(workspace, usize::MAX);
        Ok(())
    }

    /// Copies this rank's blocks from the addresses in round `index`.
    fn read_directly(
        &mut self,
        index: usize,
        group: &Group,
        workspace: &Workspace,
        round: &Round<'_>,
    ) -> Result<()> {
        let (mut refused, mut gone) = (!workspace.single_copy[0].is_allowed(), None);
        self.for_each_source(group, |source, block| {
            let address = round.payload(source)[0] + self.moving.sends(group.local_rank).start as u64;
            let (rank, into) = (group.rank_at(source), self.moving.incoming.wrapping_add(block.start));
            // SAFETY: the block lies in the incoming buffer.
            refused = refused
                || !unsafe { group.job.node.read_from(group.members[rank], address, into, block.len()) };
            gone = gone.or(Some(rank).filter(|&rank| !group.still_offers(rank)));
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
            let Moving { pattern, block, .. } = self.moving;
            workspace.single_copy[usize::from(pattern.is_rooted())].record(way, began, block);
        }
    }
}

/// # Safety
/// `rank` has posted a table in this round.
unsafe fn entry(round: &Round<'_>, rank: usize, peer: usize) -> Entry {
    // SAFETY: the caller's promise.
    unsafe { round.data(rank).cast::<Entry>().add(peer).read() }
}

/// The error for the first pair of ranks whose counts differ, from the round in which all have posted theirs.
#[cold]
fn find_disagreement(moving: Moving, group: &Group, round: &Round<'_>) -> Error {
    // SAFETY: all ranks have found the same sum, and so have posted their counts.
    let pair = |from, to| unsafe {
        [group.rank_at(from), group.rank_at(to), entry(round, from, to)[0], entry(round, to, from)[1]]
    };
    let size = group.local_size();
    let mut pairs = (0..size).flat_map(|sender| (0..size).map(move |receiver| pair(sender, receiver)));
    let found = pairs.find(|[.., sends, expects]| sends != expects).zip(moving.counts());
    found.map(|(pair, counts)| counts.differ(pair)).expect("equal blocks and equal counts have no checksum")
}

impl<const VARIES: bool> Machine for Mover<VARIES> {
    #[inline]
    fn rounds(&self) -> usize {
        match self.phase {
            Phase::Choosing | Phase::Mismatched => 2,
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
        let Moving { pattern, block, outgoing, incoming, .. } = self.moving;
        match self.phase {
            Phase::Choosing => {
                let way = workspace.single_copy[usize::from(pattern.is_rooted())].pick(block);
                let address = outgoing.expose_provenance() as u64;
                draft.payload = [address, way.is_some().into(), (way == Some(Way::Alternative)).into(), 0];
            }
            Phase::Offering => {
                draft.payload[0] = incoming.wrapping_add(group.local_rank * block).expose_provenance() as u64;
            }
            Phase::Confirming(_) => draft.payload[0] = self.refused.into(),
            Phase::Mismatched => {
                let size = group.local_size();
                let table = workspace.rounds.room_apart(&group.segment, draft, size * size_of::<Entry>());
                for peer in 0..size {
                    // SAFETY: the room is for the table, and begins at a line.
                    unsafe {
                        table.cast::<Entry>().add(peer).write(self.blocks(group, peer).map(|it| it.len()))
                    };
                }
            }
            Phase::Staging(first) => {
                let (start, table_len) = ((index - first) * self.piece, self.table_len(group, index));
                let len = self.stream_len.saturating_sub(start).min(self.piece);
                draft.payload = [self.stream_len as u64, self.share, 0, 0];
                let room = workspace.rounds.room_after(
                    &group.segment,
                    draft,
                    2 * usize::from(VARIES),
                    table_len + len,
                );
                if !VARIES && pattern.is_rooted() {
                    draft.expect(if len == 0 { block } else { 0 });
                }
                // SAFETY: the task's buffers are valid. The room is for the table and `len` bytes, and with a table it
                // begins at a line.
                self.for_each_posted(
                    group,
                    #[inline(always)]
                    |peer, extent| unsafe {
                        if let Some(part) = extent.within(start, len) {
                            workspace.rounds.write(
                                room.add(table_len + part.from),
                                outgoing.add(part.to),
                                part.len,
                            );
                        }
                        if table_len > 0 {
                            room.cast::<Entry>().add(peer).write([extent.from, extent.len]);
                        }
                    },
                );
            }
        }
    }

    /// The own block is copied while the others catch up. A scatter's root leaves it for last, since all wait for its
    /// stream. Other ranks copy it piece by piece, while it is in the cache.
    #[inline(always)]
    fn after_post(&mut self, index: usize, workspace: &Workspace) {
        let len = match self.phase {
            Phase::Staging(first) if self.stream_len <= (index + 1 - first) * self.piece => usize::MAX,
            Phase::Staging(_) if !matches!(self.moving.pattern, Pattern::Scatter { .. }) => self.piece,
            _ if self.stream_len == 0 => usize::MAX,
            _ => 0,
        };
        self.copy_own(workspace, len);
    }

    #[inline(always)]
    fn read(
        &mut self,
        index: usize,
        group: &Group,
        workspace: &mut Workspace,
        round: &Round<'_>,
    ) -> Result<()> {
        if VARIES && index == 0 {
            self.read_counts(group, &mut workspace.offsets, round)?;
        }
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
            Phase::Mismatched if index == 0 => {}
            Phase::Mismatched => return Err(find_disagreement(self.moving, group, round)),
            Phase::Staging(first) => {
                let (me, size) = (group.local_rank, group.local_size());
                self.for_each_source(
                    group,
                    #[inline(always)]
                    |source, block| {
                        let from = match self.moving.pattern.is_personal() {
                            _ if VARIES => workspace.offsets[source],
                            true => block.len() * (me + if me > source { 0 } else { size } - source - 1),
                            false => 0,
                        };
                        let extent = Extent { from, to: block.start, len: block.len() };
                        if let Some(part) = extent.within((index - first) * self.piece, self.piece) {
                            // SAFETY: the task's buffers are valid. The source has called the same collective, and sends a
                            // block of this length, so it has posted this piece.
                            unsafe {
                                let data = round.data(source).add(self.table_len(group, index) + part.from);
                                let into = self.moving.incoming.add(part.to);
                                workspace.folder.copier.fill(into, data, part.len, self.incoming_len);
                            }
                        }
                    },
                );
                if index + 1 == self.rounds() {
                    self.record(workspace, Way::Usual);
                }
            }
        }
        Ok(())
    }
}
