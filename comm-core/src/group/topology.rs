//! Which ranks of a team share a node.

use std::collections::BTreeMap;

/// How a team's ranks are spread over nodes, which are numbered from 0 without gaps.
#[derive(Clone, Debug)]
pub struct Topology {
    node: usize,
    nodes: Vec<Vec<usize>>,
    pub(super) link: Option<&'static str>,
}

impl Topology {
    /// Ranks with the same place share a node. Nodes are numbered in the order of their lowest ranks.
    pub(crate) fn new(places: impl IntoIterator<Item = u32>, rank: usize) -> Self {
        let (mut numbers, mut topology) = (BTreeMap::new(), Self { node: 0, nodes: Vec::new(), link: None });
        for (member, place) in places.into_iter().enumerate() {
            let node = *numbers.entry(place).or_insert(topology.nodes.len());
            topology.nodes.resize_with(numbers.len(), Vec::new);
            topology.nodes[node].push(member);
            if member == rank {
                topology.node = node;
            }
        }
        topology
    }

    /// The ranks on this rank's node, itself included.
    pub(crate) fn neighbours(&self) -> &[usize] {
        self.ranks_on(self.node)
    }

    /// The node of this rank.
    pub fn node(&self) -> usize {
        self.node
    }

    /// The number of nodes that hold ranks of the team.
    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// What carries data between the nodes, as `UNICOMM_LINK` spells it, or `None` if there is only one.
    pub fn link(&self) -> Option<&'static str> {
        self.link
    }

    /// The team's ranks on `node`, in ascending order; none if there is no such node.
    pub fn ranks_on(&self, node: usize) -> &[usize] {
        self.nodes.get(node).map_or(&[], Vec::as_slice)
    }
}
