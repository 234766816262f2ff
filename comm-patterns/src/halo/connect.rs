//! Gives each pair of neighbours its buffers and flags, and checks that both expect the same.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};
use comm_core::{Error, Op, Result, Team};

use super::cells::Cells;
use super::pass::Pass;
use super::plan::{CALL, Routes};
use super::{Channel, Halo, Packed, Path, Sizes, Stage, State};
use crate::agreement::agree;

/// Buffers and flags with different writers lie this many bytes apart, since cache lines are fetched in pairs.
const SPACING: usize = 128;
const WORDS_FOR_A_FLAG: usize = SPACING / size_of::<u64>();

/// What a rank publishes about one of its neighbours, for that neighbour to read.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    /// The neighbour's rank plus one, so that an unused entry is nobody's.
    key: usize,
    /// The cells that go to it, and that come from it.
    sent: usize,
    received: usize,
    /// Where its first buffer begins in this rank's part, and which word is its flag.
    buffer: usize,
    flag: usize,
}

impl Sizes {
    /// The bytes of a message of so many cells from each field, or more than can be allocated.
    fn message(self, cells: usize) -> usize {
        cells.saturating_mul(self.cell * self.fields)
    }

    /// The same with the padding that follows it.
    fn buffer(self, cells: usize) -> usize {
        self.message(cells).checked_next_multiple_of(SPACING).unwrap_or(usize::MAX)
    }
}

impl<T: Pod> Halo<T> {
    /// Collective. Only neighbours talk to each other, apart from short reductions.
    #[track_caller]
    pub(super) fn connect(team: &Team, routes: Routes, shortcut: Pass<usize>, sizes: Sizes) -> Result<Self> {
        let (me, on_node) = (team.rank(), team.topology().ranks_on(team.topology().node()));
        let count = |list: &[Cells]| list.iter().map(Cells::len).sum();
        let (mut entries, mut room) = (Vec::new(), 0_usize);
        for (&rank, route) in &routes {
            let (sent, received, flag) = (count(&route.sent), count(&route.received), entries.len());
            entries.push(Entry {
                key: rank + 1,
                sent,
                received,
                buffer: room,
                flag: flag * WORDS_FOR_A_FLAG,
            });
            room = room.saturating_add(match on_node.binary_search(&rank) {
                Ok(_) => sizes.buffer(sent.max(received)),
                Err(_) => sizes.buffer(received).saturating_mul(2),
            });
        }
        let mut most = [entries.len(), room];
        team.all_reduce(&mut most, Op::Max)?;
        let replies = swap_entries(team, &entries, most[0])?;
        let (buffers, flags) = (team.alloc::<u8>(most[1])?, team.alloc_atomic(most[0] * WORDS_FOR_A_FLAG)?);

        let channel = |(mine, theirs): (&Entry, &Entry)| {
            let (rank, own) = (mine.key - 1, buffers.as_mut_ptr().wrapping_add(mine.buffer));
            let (path, outgoing, incoming) = match buffers.as_mut_ptr_on(rank) {
                _ if rank == me => (Path::Own, [own; 2], [own; 2]),
                Some(part) => {
                    let other = part.wrapping_add(theirs.buffer);
                    (Path::OnNode, [own, other], [other, own])
                }
                None => {
                    let bytes = sizes.message(mine.sent);
                    let refuse =
                        |()| Error::out_of_memory(format!("no room to pack a halo of {bytes} bytes"));
                    let mut private = bytemuck::try_zeroed_vec(bytes).map_err(refuse)?;
                    let (outgoing, targets) = (private.as_mut_ptr(), [0, sizes.buffer(mine.sent)]);
                    let path = Path::Remote { private, targets: targets.map(|at| theirs.buffer + at) };
                    (path, [outgoing; 2], [own, own.wrapping_add(sizes.buffer(mine.received))])
                }
            };
            let (sent, received) = (mine.sent * sizes.cell, mine.received * sizes.cell);
            Ok(Channel {
                rank,
                path,
                sent,
                received,
                outgoing,
                incoming,
                flag: mine.flag,
                their_flag: theirs.flag,
            })
        };
        let channels: Vec<_> = agree(team, CALL, entries.iter().zip(&replies).map(channel).collect())?;

        let mut by_path = <[(Vec<_>, [Vec<_>; 2]); 3]>::default();
        for (channel, route) in channels.into_iter().zip(routes.into_values()) {
            let (channels, pieces) = &mut by_path[match channel.path {
                Path::Remote { .. } => 0,
                Path::OnNode => 1,
                Path::Own => 2,
            }];
            for (pieces, list) in pieces.iter_mut().zip([route.sent, route.received]) {
                let mut at = 0;
                for cells in list {
                    // The copies rely on this.
                    assert!(cells.end() * sizes.cell <= sizes.local_len * size_of::<T>());
                    let len = cells.len() * sizes.cell;
                    pieces.push((cells, Packed { channel: channels.len(), at }));
                    at += len;
                }
            }
            channels.push(channel);
        }
        let stage = |(channels, pieces): (Vec<_>, [_; 2])| {
            let [sent, received] = pieces.map(|pieces| Pass::new(pieces, sizes.cell));
            Stage { channels, sent, received }
        };
        let stages = by_path.into_iter().filter(|(channels, _)| !channels.is_empty()).map(stage).collect();
        Ok(Self {
            me,
            sizes,
            stages,
            shortcut,
            buffers,
            flags,
            step: 0,
            state: State::Idle,
            element: PhantomData,
        })
    }
}

/// Returns each neighbour's entry about this rank, or gives every rank a `Mismatch`. No rank has more than `most`.
#[track_caller]
fn swap_entries(team: &Team, entries: &[Entry], most: usize) -> Result<Vec<Entry>> {
    let (me, table) = (team.rank(), team.alloc::<Entry>(most)?);
    team.put(table.at(me, 0), entries)?;
    team.barrier()?;
    let (mut replies, mut theirs, mut checked) = (Vec::new(), vec![Entry::default(); most], Ok(()));
    for mine in entries {
        let rank = mine.key - 1;
        team.get(table.at(rank, 0), &mut theirs)?;
        let reply = theirs.iter().copied().find(|entry| entry.key == me + 1).unwrap_or_default();
        for (from, sent, to, expected) in
            [(me, mine.sent, rank, reply.received), (rank, reply.sent, me, mine.received)]
        {
            if sent != expected && checked.is_ok() {
                checked = Err(Error::mismatch(format!(
                    "the ranks disagree about a halo: rank {from} sends {sent} cells to rank {to}, which \
                     receives {expected} from it"
                )));
            }
        }
        replies.push(reply);
    }
    agree(team, CALL, checked).map(|()| replies)
}
