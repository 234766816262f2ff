//! The machine for moves with a count for each rank.
//!
//! No rank knows all the counts, so a stream's first piece comes after a table: for each rank, its
//! window of this stream and the bytes that this rank expects from it. The sync slot carries a checksum
//! to which a rank adds what it sends and from which it takes what it expects. The sum over all ranks
//! is zero if the counts agree, so all learn of a mismatch without each reading every table.

use bytemuck::{Pod, Zeroable};

use super::Call;
use super::engine::{Machine, Workspace};
use super::moving::{Buffers, Window};
use super::rounds::{self, Draft, Round};
use crate::base::copy::{piece_size, prepare_to_fill};
use crate::group::Group;
use crate::{Error, Result};

/// What a rank has to do with one other.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    from: usize,
    sends: usize,
    expects: usize,
}

/// How a rank's outgoing buffer is divided.
pub(crate) enum Outgoing<'a> {
    Nothing,
    /// All of it goes to this rank.
    To(usize),
    /// All of it goes to every rank.
    ToAll,
    /// So many elements go to each rank.
    Counts(&'a [usize]),
}

pub(crate) struct VaryingMove {
    call: Call,
    element: usize,
    buffers: Buffers,
    table: Vec<Entry>,
    /// What this rank takes from each stream, once the tables have been read.
    windows: Vec<Window>,
    piece: usize,
    rounds: usize,
}

/// Mixes a pair of ranks and a length into 64 bits. For one pair, no two lengths give the same.
fn fingerprint(sender: usize, receiver: usize, len: usize) -> u64 {
    let mix = |mut word: u64| {
        for odd in [0xbf58_476d_1ce4_e5b9, 0x94d0_49bb_1331_11eb] {
            word = (word ^ word >> 31).wrapping_mul(odd);
        }
        word ^ word >> 31
    };
    mix(mix((sender as u64) << 32 | receiver as u64).wrapping_add(len as u64))
}

/// A rank's share of the checksum, from the bytes that it sends to and expects from each rank.
pub(super) fn checksum(me: usize, lengths: impl Iterator<Item = (usize, usize)>) -> u64 {
    lengths.enumerate().fold(0, |sum, (rank, (sends, expects))| {
        sum.wrapping_add(fingerprint(me, rank, sends)).wrapping_sub(fingerprint(rank, me, expects))
    })
}

#[cold]
pub(super) fn counts_differ(
    call: Call,
    (sender, sends): (usize, usize),
    (receiver, expects): (usize, usize),
) -> Error {
    Error::mismatch(format!(
        "the ranks disagree about the counts of {}: rank {sender} sends {sends} elements to rank {receiver}, \
         which expects {expects}",
        call.name(),
    ))
}

impl VaryingMove {
    /// `expected` gives the elements that come from each rank.
    ///
    /// # Safety
    /// The counts add up to the lengths of the buffers, which stay valid while the machine runs.
    pub(crate) unsafe fn new(
        group: &Group,
        call: Call,
        element: usize,
        (outgoing, division): (*const [u8], Outgoing<'_>),
        (incoming, expected): (*mut u8, &dyn Fn(usize) -> usize),
    ) -> Self {
        let (me, size, len) = (group.rank, group.size(), outgoing.len());
        let mut table: Vec<_> =
            (0..size).map(|rank| Entry { expects: expected(rank) * element, ..Entry::default() }).collect();
        let mut own = Window { to: table[..me].iter().map(|entry| entry.expects).sum(), ..Window::default() };
        let mut stream = Buffers::whole(0);
        match division {
            Outgoing::Nothing => {}
            Outgoing::To(rank) => {
                (table[rank].sends, stream) = (len, Buffers::whole(if rank == me { 0 } else { len }))
            }
            Outgoing::ToAll => {
                table.iter_mut().for_each(|entry| entry.sends = len);
                stream = Buffers::whole(if size == 1 { 0 } else { len });
            }
            Outgoing::Counts(counts) => {
                let mut from = 0;
                for rank in (me + 1..size).chain(0..=me) {
                    (table[rank].from, table[rank].sends) = (from, counts[rank] * element);
                    from += table[rank].sends;
                }
                own.from = table[..me].iter().map(|entry| entry.sends).sum();
                stream = Buffers::around(Window { len: table[me].sends, ..own }, len);
            }
        }
        own.len = table[me].sends;
        let incoming_len = table.iter().map(|entry| entry.expects).sum();
        prepare_to_fill(incoming, incoming_len);
        let buffers = Buffers { outgoing: outgoing.cast(), incoming, incoming_len, stream, own };
        let piece = piece_size(usize::MAX).min(rounds::capacity(group) / 2);
        Self { call, element, buffers, table, windows: Vec::new(), piece, rounds: 1 }
    }

    /// Where the piece starts in a round's data.
    fn piece_offset(&self, index: usize) -> usize {
        if index == 0 { size_of_val(&*self.table) } else { 0 }
    }

    fn read_tables(&mut self, group: &Group, round: &Round<'_>) -> Result<()> {
        let (me, size) = (group.rank, group.size());
        // SAFETY: every rank's first round starts with a table of `size` entries, at a line's start.
        let entry = |rank: usize, peer: usize| unsafe { round.data(rank).cast::<Entry>().add(peer).read() };
        let agrees = |&(sender, receiver): &(usize, usize)| {
            entry(sender, receiver).sends == entry(receiver, sender).expects
        };
        let (mut longest, mut checksum, mut to, mut is_sound) = (0, 0u64, 0, true);
        for rank in 0..size {
            let [stream_len, share, ..] = round.payload(rank);
            (longest, checksum) = (longest.max(stream_len as usize), checksum.wrapping_add(share));
            let len = self.table[rank].expects;
            // The checksum makes all ranks fail together; memory safety rests on this exact check.
            is_sound &= (len == 0 && rank != me) || agrees(&(rank, me));
            let from = if len == 0 || rank == me { None } else { Some(entry(rank, me).from) };
            self.windows.push(from.map_or(Window::default(), |from| Window { from, to, len }));
            to += len;
        }
        let mut pairs = (0..size).flat_map(|sender| (0..size).map(move |receiver| (sender, receiver)));
        if let Some((sender, receiver)) =
            (checksum != 0 || !is_sound).then(|| pairs.find(|pair| !agrees(pair))).flatten()
        {
            let (sends, expects) = (entry(sender, receiver).sends, entry(receiver, sender).expects);
            return Err(counts_differ(
                self.call,
                (sender, sends / self.element),
                (receiver, expects / self.element),
            ));
        }
        self.rounds = longest.div_ceil(self.piece).max(1);
        Ok(())
    }
}

impl Machine for VaryingMove {
    fn rounds(&self) -> usize {
        self.rounds
    }

    fn write(&mut self, index: usize, group: &Group, workspace: &mut Workspace, draft: &mut Draft) {
        let (start, offset) = (index * self.piece, self.piece_offset(index));
        let len = self.buffers.stream_len().saturating_sub(start).min(self.piece);
        let room = workspace.rounds.room_apart(group, draft, offset + len);
        // SAFETY: the promise of `new`, and the room is for the table and `len` bytes.
        unsafe {
            workspace.rounds.copier.copy(room, self.table.as_ptr().cast(), offset);
            self.buffers.post(workspace, start, len, room.add(offset));
        }
        if index == 0 {
            let share = checksum(group.rank, self.table.iter().map(|entry| (entry.sends, entry.expects)));
            draft.payload = [self.buffers.stream_len() as u64, share, 0, 0];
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
        let (start, offset) = (index * self.piece, self.piece_offset(index));
        // SAFETY: the promise of `new`; each window, the own one too, has the length that its source sends.
        unsafe {
            for (source, &window) in self.windows.iter().enumerate() {
                self.buffers.take(workspace, window, start, self.piece, || round.data(source).add(offset));
            }
            self.buffers.keep(
                workspace,
                start,
                if index + 1 == self.rounds { self.buffers.own.len } else { self.piece },
            );
        }
        Ok(())
    }
}
