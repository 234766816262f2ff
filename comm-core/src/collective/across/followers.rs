//! Short non-blocking collectives that travel with an earlier one, so that those in flight together share frames.
//!
//! Each rank offers the calls that wait in its queue, as far as they are short. The leader keeps those that its whole node has
//! offered with the same signature, and each hop of the exchange keeps those that both sides have. So all ranks finish the
//! same ones. The rest run in their own turn, which is also when a mismatch among them is found.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::exchange::{ALIGNMENT, Exchange, HEADER, Header, Payload, append_part, parts};
use super::nodes::Nodes;
use super::records::{self, RECORD};
use super::traffic::bytes;
use crate::base::bursts::{Bursts, PAUSE};
use crate::base::reduce::{Folder, Form};
use crate::collective::Signature;
use crate::collective::task::{Folding, Footprint, Pattern, Task};
use crate::group::Group;
use crate::shm::rounds::Round;

/// The most calls and bytes that a rank offers, and the most bytes that a leader takes from its node.
const MOST_CALLS: usize = 32;
const MOST_BYTES: usize = 64 << 10;
const MOST_BYTES_ON_NODE: usize = 1 << 20;

/// A call that was held back for longer has waited in vain, perhaps until the helper thread came. So many bursts are then
/// not held back, which saves about as much as that has cost.
const TOO_LATE: Duration = Duration::from_micros(200);
const BURSTS_AFTER_MISS: i32 = 256;

#[derive(Default)]
pub(in crate::collective) struct Followers {
    /// The collectives that have been started and whose turn has not come. The first `finished` have travelled ahead.
    queue: VecDeque<Queued>,
    finished: usize,
    /// The memory of the one whose turn it is.
    running: Footprint,
    /// This rank's offer, as [`parts`].
    pub(super) offer: Vec<u8>,
    bursts: Bursts,
    /// When the last call of this burst returned, and whether the queue has been left alone since the first.
    started_at: Option<Instant>,
    is_held: bool,
}

struct Queued {
    signature: Signature,
    task: Task,
    /// What it takes of an offer, if it can follow another call.
    room: Option<usize>,
    footprint: Footprint,
}

/// The room that a call takes, if it can follow another. It is the same on all ranks.
fn room_for(nodes: &Nodes, signature: Signature, task: Task) -> Option<usize> {
    let len = match task {
        _ if signature.is_refused() || Payload::of(nodes, &task).is_none() => return None,
        Task::Barrier => 0,
        Task::Fold(Folding { op, goal, len, .. }) => (op.commutes() && !goal.is_scan()).then_some(len)?,
        Task::Move(moving) if moving.counts.is_some() => return None,
        Task::Move(moving) if matches!(moving.pattern, Pattern::Broadcast { .. }) => RECORD + moving.block,
        Task::Move(moving) => (RECORD + moving.block) * nodes.node_of.len(),
    };
    Some((HEADER + len).next_multiple_of(ALIGNMENT)).filter(|&room| room <= budget(nodes))
}

fn budget(nodes: &Nodes) -> usize {
    MOST_BYTES.min(MOST_BYTES_ON_NODE / nodes.largest).min(nodes.capacity)
}

impl Followers {
    /// Notes a call that is being started. Says whether to leave the queue alone for now, since more are likely to follow.
    /// A call with an attachment may touch any memory.
    pub(in crate::collective) fn push(
        &mut self,
        (group, nodes): (&Group, &Nodes),
        (signature, task): (Signature, Task),
        has_attachment: bool,
    ) -> bool {
        if self.started_at.is_none_or(|then| then.elapsed() > PAUSE) {
            self.end_burst();
            self.bursts.begin(u32::MAX);
        }
        let (room, footprint) = match has_attachment {
            true => (None, Footprint { reads: 0..0, writes: 0..usize::MAX }),
            false => (room_for(nodes, signature, task), Footprint::of(group, &task)),
        };
        self.queue.push_back(Queued { signature, task, room, footprint });
        self.bursts.count();
        let is_first_or_held = self.bursts.len == 1 || self.is_held;
        let expected = self.bursts.expected().map_or(0, |len| len.min(MOST_CALLS as u32 + 1));
        self.is_held = is_first_or_held && self.bursts.len < expected && room.is_some();
        self.is_held
    }

    /// Comes at the end of the call that has pushed.
    pub(in crate::collective) fn note_started(&mut self) {
        self.started_at = Some(Instant::now());
    }

    /// For a wait, or the helper thread.
    #[inline]
    pub(in crate::collective) fn end_burst(&mut self) {
        let started_at = self.started_at.take();
        if std::mem::take(&mut self.is_held) && started_at.is_some_and(|then| then.elapsed() > TOO_LATE) {
            self.bursts.back_off(BURSTS_AFTER_MISS);
        }
    }

    /// The next collective's turn has come. Says whether it is finished already. A blocking one finds the queue empty.
    #[inline]
    pub(in crate::collective) fn pop(&mut self) -> bool {
        self.running = self.queue.pop_front().map(|call| call.footprint).unwrap_or_default();
        self.finished.checked_sub(1).map(|rest| self.finished = rest).is_some()
    }

    /// Takes the next call that has travelled, for the caller to finish.
    pub(super) fn finish_next(&mut self) -> Option<Task> {
        self.finished += 1;
        self.queue.get(self.finished - 1).map(|call| call.task)
    }

    /// Makes this rank's offer.
    #[inline]
    pub(super) fn make_offer(&mut self, group: &Group, nodes: &Nodes) {
        self.offer.clear();
        let mut left = budget(nodes);
        let waiting = self.queue.iter().skip(self.finished).take(MOST_CALLS);
        for (index, Queued { signature, task, room, footprint }) in waiting.clone().enumerate() {
            let mut earlier = waiting.clone().take(index).map(|call| &call.footprint).chain([&self.running]);
            let room = room.filter(|_| !earlier.any(|earlier| earlier.conflicts_with(footprint)));
            let Some(rest) = room.and_then(|room| left.checked_sub(room)) else { break };
            // SAFETY: the buffers of a task that has been started are valid.
            append_part(&mut self.offer, Header::new(*signature), |offer| unsafe {
                match task {
                    Task::Barrier => {}
                    Task::Fold(fold) => offer.extend_from_slice(&*bytes(fold.input, 0..fold.len)),
                    Task::Move(moving) => records::append(offer, group, moving),
                }
            });
            left = rest;
        }
    }

    /// For the leader: adds the calls that its whole node offers to the exchange. The others' offers are in `round`.
    pub(super) fn collect(
        &self,
        (group, nodes): (&Group, &Nodes),
        round: &Round<'_>,
        folder: &mut Folder,
        exchange: &mut Exchange,
    ) {
        let offer_of = |local_rank| match local_rank {
            0 => &self.offer[..],
            // SAFETY: the rank has posted that many bytes, which stay as they are until this one posts.
            _ => unsafe {
                std::slice::from_raw_parts(round.data(local_rank), round.payload(local_rank)[0] as usize)
            },
        };
        let (mut offers, mut operands) =
            (Vec::from_iter((0..group.local_size()).map(offer_of).map(parts)), Vec::new());
        for &Queued { signature, task, .. } in self.queue.iter().skip(self.finished) {
            operands.clear();
            let next = offers.iter_mut().map_while(Iterator::next);
            operands.extend(next.filter(|(header, _)| header.signature == signature).map(|(_, data)| data));
            let Some(payload) = Payload::of(nodes, &task).filter(|_| operands.len() == group.local_size())
            else {
                break;
            };
            let part = exchange.add(signature, payload);
            if let Task::Fold(Folding { op, len, .. }) = task {
                part.resize(HEADER + op.widened(len), 0);
                let (form, out) =
                    (Form { gives_partials: true, ..Form::default() }, part[HEADER..].as_mut_ptr());
                // SAFETY: ranks with the same signature have offered `len` bytes, and the part has room for their fold.
                unsafe { folder.fold(&op, form, (out, len), operands.len(), |rank| operands[rank].as_ptr()) };
            } else {
                operands.iter().for_each(|records| part.extend_from_slice(records));
            }
        }
    }
}
