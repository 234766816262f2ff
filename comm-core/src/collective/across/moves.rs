//! Writes the schedule of a move with long blocks.

use std::ops::Range;

use super::folds::halvings;
use super::nodes::{Hop, Nodes};
use super::schedule::{Queue, Schedule};
use super::traffic::bytes;
use crate::collective::node::{Move, VaryingMove};
use crate::collective::task::{Moving, Pattern};
use crate::group::Group;

/// How many peers a rank exchanges with at a time. More would only fill the receivers' queues.
const PEERS_AT_ONCE: usize = 16;

pub(super) fn write(schedule: &mut Schedule, group: &Group, nodes: &Nodes, moving: Moving) {
    match moving.pattern {
        Pattern::Broadcast { root } => {
            broadcast(schedule, group, nodes, root, bytes(moving.incoming, 0..moving.block))
        }
        Pattern::AllGather => {
            within_node(schedule, group, nodes, moving, 0);
            all_gather(schedule, group, nodes, moving);
        }
        _ => {
            // Shorter blocks have gone with the header.
            let longer_than = nodes.longest_block(moving.pattern);
            within_node(schedule, group, nodes, moving, longer_than);
            straight(schedule, group, moving, longer_than);
        }
    }
}

/// Moves the blocks whose source and destination are both on this node.
fn within_node(schedule: &mut Schedule, group: &Group, nodes: &Nodes, moving: Moving, longer_than: usize) {
    let pattern = match moving.pattern {
        Pattern::Gather { root } | Pattern::Scatter { root } if group.is_remote(root) => return,
        Pattern::Gather { root } => Pattern::Gather { root: group.local_rank_of(root) },
        Pattern::Scatter { root } => Pattern::Scatter { root: group.local_rank_of(root) },
        pattern => pattern,
    };
    if moving.counts.is_some() || !nodes.are_in_order {
        return schedule.on_node(VaryingMove::new(group, moving, longer_than));
    }
    let outgoing = moving.outgoing.wrapping_add(moving.sends(group.rank_at(0)).start);
    let incoming = moving.incoming.wrapping_add(moving.expects(group.rank_at(0)).start);
    // SAFETY: the node's ranks are consecutive, and so are their blocks from there on.
    schedule.on_node(unsafe { Move::new(group, pattern, moving.block, outgoing, incoming) });
}

/// Each block for another node goes straight to its rank.
fn straight(schedule: &mut Schedule, group: &Group, moving: Moving, longer_than: usize) {
    let (me, size) = (group.rank, group.size());
    let [destinations, sources] = moving.partners(me, size);
    let distances = match moving.pattern {
        Pattern::Gather { root } if root != me => (root + size - me) % size..=(root + size - me) % size,
        Pattern::Scatter { root } if root != me => (me + size - root) % size..=(me + size - root) % size,
        _ => 1..=size - 1,
    };
    for distance in distances {
        let (to, from) = ((me + distance) % size, (me + size - distance) % size);
        if sources.contains(&from) && group.is_remote(from) && moving.expects(from).len() > longer_than {
            schedule.recv(from, bytes(moving.incoming, moving.expects(from)));
        }
        if destinations.contains(&to) && group.is_remote(to) && moving.sends(to).len() > longer_than {
            schedule.send(to, bytes(moving.outgoing, moving.sends(to)));
        }
        if distance % PEERS_AT_ONCE == 0 {
            schedule.wait();
        }
    }
}

/// Cuts a range into pieces of about equal length. If no node has anybody to hand them to, there is one.
fn pieces(nodes: &Nodes, range: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
    let len = if nodes.largest == 1 {
        range.len()
    } else {
        range.len().div_ceil(range.len().div_ceil(nodes.piece).max(1))
    };
    range.clone().step_by(len.max(1)).map(move |start| start..range.end.min(start + len))
}

/// Has `root`, a local rank, hand `data` round the node.
fn hand_round(schedule: &mut Schedule, group: &Group, root: usize, data: *mut [u8]) {
    // SAFETY: it is the same part of the task's buffer on every rank.
    schedule.on_node(unsafe {
        Move::new(group, Pattern::Broadcast { root }, data.len(), data.cast(), data.cast())
    });
}

/// The root, and the leader of each other node, deal a piece out in halves and double it again.
fn broadcast(schedule: &mut Schedule, group: &Group, nodes: &Nodes, root: usize, data: *mut [u8]) {
    let (cube, home) = (nodes.cube, nodes.node_of[root] as usize);
    // The hypercube is turned so that the root's node comes first.
    let carrier =
        |node: usize| if node == 0 { root } else { group.topology.ranks_on((node + home) % cube.0)[0] };
    let (own, chunks) = ((nodes.own + cube.0 - home) % cube.0, 1 << cube.levels());
    let halvings = if carrier(own) == group.rank { halvings(&cube.hops(own), chunks) } else { Vec::new() };
    // Whether the two nodes of a hop are parent and child in a binomial tree from the first.
    let is_edge = |level: u32| cube.corner_of(own) < 2 << level;
    for piece in pieces(nodes, 0..data.len()) {
        let at = |part: &Range<usize>| {
            let [start, end] = [part.start, part.end]
                .map(|chunk| piece.start + (chunk as u128 * piece.len() as u128 / chunks as u128) as usize);
            bytes(data.cast(), start..end)
        };
        for (hop, keep, give) in &halvings {
            match *hop {
                Hop::Swap { peer, level, is_left: true } if is_edge(level) => {
                    schedule.send(carrier(peer), at(give))
                }
                Hop::Swap { peer, level, is_left: false } if is_edge(level) => {
                    schedule.recv(carrier(peer), at(keep));
                    schedule.wait();
                }
                _ => {}
            }
        }
        for (hop, keep, give) in halvings.iter().rev() {
            // A parent already has what its child does.
            let (incoming, outgoing) = match *hop {
                Hop::Swap { level, is_left: true, .. } if is_edge(level) => (&(0..0), keep),
                Hop::Swap { level, .. } if is_edge(level) => (give, &(0..0)),
                _ => (give, keep),
            };
            schedule.recv(carrier(hop.peer()), at(incoming));
            schedule.send(carrier(hop.peer()), at(outgoing));
            schedule.wait();
        }
        if own != 0 {
            schedule.after(schedule.mark(Queue::Wire));
        }
        hand_round(schedule, group, group.local_rank_of(carrier(own)), bytes(data.cast(), piece));
    }
}

/// Once it has its node's blocks, each leader doubles the nodes that it has in each step, and hands round what comes.
fn all_gather(schedule: &mut Schedule, group: &Group, nodes: &Nodes, moving: Moving) {
    let (topology, count, is_leader) = (&group.topology, nodes.cube.0, group.local_rank == 0);
    // The blocks of some nodes from `first` on, joined where they touch and cut into pieces.
    let runs = |first: usize, len: usize| {
        let mut runs: Vec<Range<usize>> = Vec::new();
        for next in (first..first + len)
            .flat_map(|node| topology.ranks_on(node % count))
            .map(|&rank| moving.expects(rank))
        {
            match runs.last_mut() {
                Some(last) if last.end == next.start => last.end = next.end,
                _ => runs.push(next),
            }
        }
        Vec::from_iter(
            runs.into_iter().flat_map(|run| pieces(nodes, run)).map(|piece| bytes(moving.incoming, piece)),
        )
    };
    let (leader, gathered) = (|node: usize| topology.ranks_on(node % count)[0], schedule.mark(Queue::Node));
    for distance in (0..count.next_power_of_two().ilog2()).map(|level| 1 << level) {
        let len = distance.min(count - distance);
        let incoming = runs(nodes.own + distance, len);
        if is_leader {
            incoming.iter().for_each(|&piece| schedule.recv(leader(nodes.own + distance), piece));
            schedule.after(gathered);
            runs(nodes.own, len)
                .into_iter()
                .for_each(|piece| schedule.send(leader(nodes.own + count - distance), piece));
        }
        for piece in incoming.into_iter().filter(|_| nodes.are_in_order) {
            if is_leader {
                schedule.wait_oldest();
                schedule.after(schedule.mark(Queue::Wire));
            }
            hand_round(schedule, group, 0, piece);
        }
        schedule.wait();
    }
    // Otherwise a run is a single block, which is not worth rounds of its own.
    if !nodes.are_in_order {
        schedule.after(schedule.mark(Queue::Wire));
        hand_round(schedule, group, 0, bytes(moving.incoming, 0..moving.expects(group.size() - 1).end));
    }
}
