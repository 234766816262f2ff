//! Short blocks on their way between nodes. Each is a record: its source, its destination, its length, and its bytes.

use std::ops::Range;

use super::nodes::Nodes;
use super::traffic::bytes;
use crate::Result;
use crate::collective::node::{Machine, Workspace};
use crate::collective::task::{Moving, Pattern, checksum};
use crate::group::Group;
use crate::shm::rounds::{Draft, Round};

/// The bytes of a record before its block.
pub(super) const RECORD: usize = size_of::<[u32; 3]>();
const TO_ALL: u32 = u32::MAX;

/// Each record of `stream`, whole, with its source and destination. It stops at one that is cut short.
pub(super) fn records(mut stream: &[u8]) -> impl Iterator<Item = (usize, usize, &[u8])> {
    std::iter::from_fn(move || {
        let [source, destination, len]: [u32; 3] = bytemuck::pod_read_unaligned(stream.get(..RECORD)?);
        Some((source as usize, destination as usize, stream.split_off(..RECORD + len as usize)?))
    })
}

/// A rank's blocks for others, each with its destination.
fn blocks(group: &Group, moving: &Moving, among: Range<usize>) -> impl Iterator<Item = (u32, Range<usize>)> {
    let [destinations, _] = moving.partners(group.rank, group.size());
    let is_shared = matches!(moving.pattern, Pattern::Broadcast { .. } | Pattern::AllGather);
    let ranks = destinations.skip(among.start).take(if is_shared { 1 } else { among.len() });
    ranks
        .filter(move |&rank| is_shared || rank != group.rank)
        .map(move |rank| (if is_shared { TO_ALL } else { rank as u32 }, moving.sends(rank)))
        .filter(|(_, block)| !block.is_empty())
}

/// Adds all of this rank's records to `stream`.
///
/// # Safety
/// The task's buffers are valid.
pub(super) unsafe fn append(stream: &mut Vec<u8>, group: &Group, moving: &Moving) {
    for (destination, block) in blocks(group, moving, 0..group.size()) {
        stream.extend_from_slice(bytemuck::bytes_of(&[group.rank as u32, destination, block.len() as u32]));
        // SAFETY: the caller's promise.
        stream.extend_from_slice(unsafe { &*bytes(moving.outgoing, block) });
    }
}

/// Copies the blocks for `me` to where they belong. Returns `None` unless they are those that it expects.
///
/// # Safety
/// The task's buffers are valid.
pub(super) unsafe fn unload(
    moving: &Moving,
    (me, size): (usize, usize),
    longest: usize,
    stream: &[u8],
) -> Option<()> {
    let ([destinations, sources], mut count) = (moving.partners(me, size), 0);
    let own = destinations
        .contains(&me)
        .then(|| moving.sends(me))
        .filter(|own| own.len() <= longest && sources.contains(&me));
    // SAFETY: the caller's promise, and each block is as long as its place.
    unsafe {
        if let Some(own) = own {
            moving
                .incoming
                .add(moving.expects(me).start)
                .copy_from(moving.outgoing.add(own.start), own.len());
        }
        let is_for_me =
            |&(source, to, _): &(usize, usize, _)| source != me && (to == me || to == TO_ALL as usize);
        for (source, _, record) in records(stream).filter(is_for_me) {
            let place = sources
                .contains(&source)
                .then(|| moving.expects(source))
                .filter(|place| RECORD + place.len() == record.len())?;
            moving.incoming.add(place.start).copy_from_nonoverlapping(record[RECORD..].as_ptr(), place.len());
            count += 1;
        }
    }
    let is_due = |&source: &usize| source != me && (1..=longest).contains(&moving.expects(source).len());
    (count == sources.filter(is_due).count()).then_some(())
}

/// The machine that brings the records of a node's ranks to its leader.
pub(super) struct Collect<'a> {
    moving: &'a Moving,
    longest: usize,
    /// How many destinations a rank deals with in each round.
    per_round: usize,
    rounds: usize,
    /// The local ranks that may have records, or counts.
    senders: Range<usize>,
    /// The leader's stream, sum of checksums, and whether any block is too long for a record.
    gathered: (&'a mut Vec<u8>, &'a mut u64, &'a mut bool),
}

impl<'a> Collect<'a> {
    pub(super) fn new(
        group: &Group,
        nodes: &Nodes,
        moving: &'a Moving,
        gathered: (&'a mut Vec<u8>, &'a mut u64, &'a mut bool),
    ) -> Self {
        let longest =
            if moving.counts.is_some() { nodes.longest_block(moving.pattern) } else { moving.block };
        let senders = match moving.pattern {
            Pattern::Broadcast { root } | Pattern::Scatter { root } if moving.counts.is_none() => {
                match group.is_remote(root) {
                    true => 0..0,
                    false => group.local_rank_of(root)..group.local_rank_of(root) + 1,
                }
            }
            _ => 0..group.local_size(),
        };
        let per_round = nodes.capacity / (RECORD + longest);
        let rounds = if moving.pattern.is_personal() && !senders.is_empty() {
            group.size().div_ceil(per_round)
        } else {
            1
        };
        Self { moving, longest, per_round, rounds, senders, gathered }
    }

    /// This rank's blocks for round `index`, each with its destination.
    fn blocks(&self, group: &Group, index: usize) -> impl Iterator<Item = (u32, Range<usize>)> {
        blocks(group, self.moving, index * self.per_round..(index + 1) * self.per_round)
            .filter(|(_, block)| block.len() <= self.longest)
    }
}

impl Machine for Collect<'_> {
    fn rounds(&self) -> usize {
        self.rounds
    }

    fn write(&mut self, index: usize, group: &Group, workspace: &mut Workspace, draft: &mut Draft) {
        let len = self.blocks(group, index).map(|(_, block)| RECORD + block.len()).sum();
        // SAFETY: the task's buffers are valid, and the room is for these records.
        unsafe {
            let mut room = if group.local_rank == 0 {
                self.gathered.0.reserve(len);
                self.gathered.0.as_mut_ptr().add(self.gathered.0.len())
            } else {
                draft.payload[0] = len as u64;
                workspace.rounds.room_apart(&group.segment, draft, len)
            };
            for (destination, block) in self.blocks(group, index) {
                room.cast::<[u32; 3]>().write_unaligned([group.rank as u32, destination, block.len() as u32]);
                let data = self.moving.outgoing.add(block.start);
                workspace.folder.copier.copy(room.add(RECORD), data, block.len());
                room = room.add(RECORD + block.len());
            }
            if group.local_rank == 0 {
                self.gathered.0.set_len(self.gathered.0.len() + len);
            }
        }
        if let (0, Some(counts)) = (index, self.moving.counts()) {
            let lengths = counts.blocks.iter().map(|[sends, expects]| [sends.len(), expects.len()]);
            draft.payload[1] = checksum(group.rank, lengths);
            draft.payload[2] = counts.blocks.iter().any(|[sends, _]| sends.len() > self.longest).into();
        }
    }

    fn read(&mut self, _: usize, group: &Group, _: &mut Workspace, round: &Round<'_>) -> Result<()> {
        let (stream, sum, has_long) = &mut self.gathered;
        for sender in self.senders.clone().filter(|_| group.local_rank == 0) {
            let [len, share, is_long, _] = round.payload(sender);
            // SAFETY: the sender has posted that many bytes, which stay as they are while the round is open.
            stream.extend_from_slice(unsafe { std::slice::from_raw_parts(round.data(sender), len as usize) });
            (**sum, **has_long) = (sum.wrapping_add(share), **has_long || is_long != 0);
        }
        Ok(())
    }
}
