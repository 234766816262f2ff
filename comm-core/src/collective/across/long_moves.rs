//! The bandwidth algorithms for collectives that move data. Each is one chapter.

use std::ops::Range;

use super::long_folds::{Vector, descend};
use super::script::Script;
use super::stages::{Crew, Stage, Tree};
use super::task::{Position, Task};
use super::traffic::bytes;
use crate::collective::moving::Pattern;

/// How many peers a rank exchanges with at a time. More would only fill the receivers' queues.
const PEERS_AT_ONCE: usize = 16;

pub(super) fn write(script: &mut Script, tree: &Tree, position @ (me, size): Position, task: &Task<'_>) {
    match *task {
        Task::Move { pattern, block, outgoing, incoming } => {
            let part = |start: *const u8, index: usize, is_used: bool| {
                bytes(start, index.wrapping_mul(block), if is_used { block } else { 0 })
            };
            match pattern {
                Pattern::Broadcast { root } => broadcast(script, tree, root, bytes(incoming, 0, block)),
                Pattern::AllGather => {
                    script.copy(part(incoming, me, true).cast(), part(outgoing, 0, true));
                    share(script, tree, bytes(incoming, 0, size * block), |rank| {
                        rank * block..(rank + 1) * block
                    });
                }
                Pattern::Gather { root } => {
                    exchange(
                        script,
                        position,
                        |to| part(outgoing, 0, to == root),
                        |from| part(incoming, from, me == root),
                    );
                }
                Pattern::Scatter { root } => {
                    exchange(
                        script,
                        position,
                        |to| part(outgoing, to, me == root),
                        |from| part(incoming, 0, from == root),
                    );
                }
                Pattern::AllToAll => {
                    exchange(
                        script,
                        position,
                        |to| part(outgoing, to, true),
                        |from| part(incoming, from, true),
                    );
                }
            }
        }
        Task::Exchange { outgoing, incoming, windows } => exchange(
            script,
            position,
            |to| bytes(outgoing, windows[to].0.from, windows[to].0.len),
            |from| bytes(incoming, windows[from].1.to, windows[from].1.len),
        ),
        Task::Share { buffer, windows } => {
            let all = bytes(buffer, 0, windows.iter().map(|window| window.len).sum());
            share(script, tree, all, |rank| windows[rank].to..windows[rank].to + windows[rank].len);
        }
        Task::Meet | Task::Fold(_) => {}
    }
}

/// Every block goes straight to the rank that it is for.
fn exchange(
    script: &mut Script,
    (me, size): Position,
    outgoing: impl Fn(usize) -> *mut [u8],
    incoming: impl Fn(usize) -> *mut [u8],
) {
    for distance in 1..size {
        let (to, from) = ((me + distance) % size, (me + size - distance) % size);
        script.recv(from, incoming(from));
        script.send(to, outgoing(to));
        if distance % PEERS_AT_ONCE == 0 {
            script.wait();
        }
    }
    script.copy(incoming(me).cast(), outgoing(me));
}

/// Between the nodes, with the root standing for its own, and then inside each.
fn broadcast(script: &mut Script, tree: &Tree, root: usize, data: *mut [u8]) {
    let (topology, nodes) = (&tree.topology, tree.topology.node_count());
    let place = |node| Some((node, topology.ranks_on(node).binary_search(&root).ok()?));
    let (home, local_rank) = (0..nodes).find_map(place).unwrap_or_default();
    let first_local = |node| if node == home { local_rank } else { 0 };
    if tree.local_rank == first_local(topology.node()) {
        spread(
            script,
            (topology.node(), nodes),
            home,
            |node| topology.ranks_on(node)[first_local(node)],
            data,
        );
    }
    let on_node = topology.neighbours();
    spread(
        script,
        (tree.local_rank, on_node.len()),
        first_local(topology.node()),
        |local_rank| on_node[local_rank],
        data,
    );
}

/// Broadcasts in a crew from member `first`, which deals the data out in halves for all to double again.
fn spread(
    script: &mut Script,
    (own, size): Position,
    first: usize,
    rank_at: impl Fn(usize) -> usize,
    data: *mut [u8],
) {
    let crew =
        Crew { size, own: (own + size - first) % size, rank_at: |place| rank_at((place + first) % size) };
    let (work, mut stages) = (Vector { start: data.cast(), element: 1 }, Vec::new());
    crew.climb(u32::MAX, 0..data.len(), &mut stages);
    for stage in &stages {
        match stage {
            Stage::Halve { peer, give, is_left: true, is_edge: true, .. } => {
                script.send(*peer, work.at(give))
            }
            Stage::Halve { peer, keep, is_left: false, is_edge: true, .. } => {
                script.recv(*peer, work.at(keep))
            }
            _ => continue,
        }
        script.wait();
    }
    descend(script, &stages, work, true);
}

/// Gives every rank all of `all`, of which each has its `block`. The first rank of each node collects
/// its node's blocks, doubles the nodes that it has in each step, and broadcasts the whole inside.
fn share(script: &mut Script, tree: &Tree, all: *mut [u8], block: impl Fn(usize) -> Range<usize>) {
    let (topology, all_bytes) = (&tree.topology, Vector { start: all.cast(), element: 1 });
    let (on_node, node, nodes) = (topology.neighbours(), topology.node(), topology.node_count());
    // The blocks of `count` nodes from `first` on, joined where they touch.
    let runs = |first: usize, count: usize| {
        let mut runs: Vec<Range<usize>> = Vec::new();
        for next in
            (first..first + count).flat_map(|node| topology.ranks_on(node % nodes)).map(|&rank| block(rank))
        {
            match runs.last_mut() {
                Some(last) if last.end == next.start => last.end = next.end,
                _ => runs.push(next),
            }
        }
        runs.into_iter().map(|run| all_bytes.at(&run))
    };
    if tree.local_rank == 0 {
        on_node[1..].iter().for_each(|&rank| script.recv(rank, all_bytes.at(&block(rank))));
        for distance in (0..nodes.next_power_of_two().ilog2()).map(|level| 1 << level) {
            let (count, first_of) =
                (distance.min(nodes - distance), |node: usize| topology.ranks_on(node % nodes)[0]);
            script.wait();
            runs(node + distance, count).for_each(|run| script.recv(first_of(node + distance), run));
            runs(node, count).for_each(|run| script.send(first_of(node + nodes - distance), run));
        }
    } else {
        script.send(on_node[0], all_bytes.at(&block(on_node[tree.local_rank])));
    }
    script.wait();
    spread(script, (tree.local_rank, on_node.len()), 0, |local_rank| on_node[local_rank], all);
}
