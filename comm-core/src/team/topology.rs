//! Which ranks of a team share a node.

/// How a team's ranks are spread over nodes, which are numbered from 0 without gaps.
#[derive(Clone, Debug)]
pub struct Topology {
    node: usize,
    nodes: Vec<Vec<usize>>,
}

impl Topology {
    pub(super) fn one_node(size: usize) -> Self {
        Self { node: 0, nodes: vec![(0..size).collect()] }
    }

    /// The node of this rank.
    pub fn node(&self) -> usize {
        self.node
    }

    /// The number of nodes that hold ranks of the team.
    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// The team's ranks on `node`, in ascending order; none if there is no such node.
    pub fn ranks_on(&self, node: usize) -> &[usize] {
        self.nodes.get(node).map_or(&[], Vec::as_slice)
    }
}
