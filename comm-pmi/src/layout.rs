//! Which ranks are on which node.
//!
//! Launchers get this wrong or leave it out, and containers share host names, so the ranks find out for
//! themselves, as they do for a team. It takes four fences at any size. Rank 0 fetches one value for each
//! node, and every other rank fetches two in all.

use std::fmt::Write;

use comm_backend::ranks_on_this_node;
use comm_core::internal::{Bootstrap, Settings};
use comm_core::{Error, Result};

const NODE_KEY: &str = "layout/node";
const TABLE_KEY: &str = "layout/table";

/// Nodes are numbered in the order of their lowest ranks.
#[derive(Debug, PartialEq)]
pub(crate) struct Layout {
    pub(crate) nodes: Vec<Node>,
    /// The node of this rank.
    pub(crate) here: usize,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Node {
    pub(crate) host_name: String,
    /// In rising order, and never empty.
    pub(crate) ranks: Vec<usize>,
}

impl Layout {
    /// Collective.
    pub(crate) fn discover(bootstrap: &mut dyn Bootstrap, settings: &Settings) -> Result<Self> {
        let (rank, size) = (bootstrap.rank(), bootstrap.size());
        if size == 1 {
            return Ok(Self { nodes: vec![Node::this(vec![0])], here: 0 });
        }

        let ranks = ranks_on_this_node(bootstrap, settings)?;
        if ranks.first() == Some(&rank) {
            bootstrap.put(NODE_KEY, Node::this(ranks).line().as_bytes())?;
        }
        bootstrap.fence(true)?;

        if rank == 0 {
            let nodes = chain(size, |lowest| bootstrap.get(lowest, NODE_KEY))?;
            bootstrap.put(TABLE_KEY, nodes.iter().map(Node::line).collect::<String>().as_bytes())?;
        }
        bootstrap.fence(true)?;
        Self::parse(&bootstrap.get(0, TABLE_KEY)?, rank, size)
    }

    fn parse(table: &[u8], rank: usize, size: usize) -> Result<Self> {
        let mut lines = table.split_inclusive(|&byte| byte == b'\n');
        let nodes = chain(size, |_| lines.next().map(<[u8]>::to_vec).ok_or_else(malformed))?;
        let here = nodes.iter().position(|node| node.ranks.binary_search(&rank).is_ok());
        Ok(Self { here: here.ok_or_else(malformed)?, nodes })
    }
}

/// Reads every node's line: the lowest rank that no node has listed yet is the lowest of the next node.
fn chain(size: usize, mut line_of: impl FnMut(usize) -> Result<Vec<u8>>) -> Result<Vec<Node>> {
    let (mut nodes, mut listed) = (Vec::new(), vec![false; size]);
    for lowest in 0..size {
        if listed[lowest] {
            continue;
        }
        let node = Node::parse(&line_of(lowest)?, size).filter(|node| node.ranks[0] == lowest);
        let node = node.ok_or_else(malformed)?;
        if node.ranks.iter().any(|&rank| std::mem::replace(&mut listed[rank], true)) {
            return Err(malformed());
        }
        nodes.push(node);
    }
    Ok(nodes)
}

impl Node {
    fn this(ranks: Vec<usize>) -> Self {
        let host_name = rustix::system::uname().nodename().to_string_lossy().replace(char::is_control, "?");
        Self { host_name, ranks }
    }

    fn line(&self) -> String {
        format!("{} {}\n", ranges(&self.ranks), self.host_name)
    }

    fn parse(line: &[u8], size: usize) -> Option<Self> {
        let (ranges, host_name) = str::from_utf8(line).ok()?.strip_suffix('\n')?.split_once(' ')?;
        let mut ranks: Vec<usize> = Vec::new();
        for range in ranges.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last): (usize, usize) = (first.parse().ok()?, last.parse().ok()?);
            if first > last || last >= size || ranks.last().is_some_and(|&previous| previous >= first) {
                return None;
            }
            ranks.extend(first..=last);
        }
        Some(Self { host_name: host_name.to_owned(), ranks })
    }
}

/// Writes rising ranks as `0-3,8`.
pub fn ranges(ranks: &[usize]) -> String {
    let mut text = String::new();
    for run in ranks.chunk_by(|left, right| left + 1 == *right) {
        _ = write!(text, "{}{}", if text.is_empty() { "" } else { "," }, run[0]);
        if let [_, .., last] = run {
            _ = write!(text, "-{last}");
        }
    }
    text
}

fn malformed() -> Error {
    Error::startup(
        "the ranks' lists of who is on which node do not fit together; run one build on every rank",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_survives_being_written_down() {
        let nodes = [("a b", vec![0, 2, 3, 4, 7]), ("", vec![1]), ("c", vec![5, 6])];
        let nodes = Vec::from(nodes.map(|(name, ranks)| Node { host_name: name.to_owned(), ranks }));
        let table: String = nodes.iter().map(Node::line).collect();
        assert_eq!(table, "0,2-4,7 a b\n1 \n5-6 c\n");
        assert_eq!(Layout::parse(table.as_bytes(), 6, 8).unwrap(), Layout { nodes, here: 2 });
    }

    #[test]
    fn a_table_must_list_each_rank_once() {
        for table in
            ["", "0-1 a\n", "0-3 a\n", "0,2 a\n1-2 b\n", "1-2 a\n0 b\n", "0,2,1 a\n", "0-2 a", " a\n"]
        {
            assert!(Layout::parse(table.as_bytes(), 0, 3).is_err(), "{table:?}");
        }
    }
}
