//! Sums up a value from every rank, and which ranks share a node, without any rank fetching from all.
//!
//! A node's lowest rank fetches from the ranks of its node, rank 0 from each of those, and every rank from rank 0.

use std::collections::BTreeMap;

use comm_core::internal::{Bootstrap, Runs, ranks_in, runs_of};
use comm_core::{Error, Result};

/// Some nodes, and for each kind of value on them: the lowest rank with such a value, and its value.
type Summary = (Vec<Runs>, BTreeMap<String, (usize, Vec<u8>)>);

/// A rank's means to take part in one.
pub struct Census<'a> {
    bootstrap: &'a mut dyn Bootstrap,
    on_node: &'a [usize],
}

impl<'a> Census<'a> {
    /// `on_node` has the ranks of this one's node, in ascending order.
    pub fn new(bootstrap: &'a mut dyn Bootstrap, on_node: &'a [usize]) -> Self {
        Self { bootstrap, on_node }
    }

    /// Collective, with three fences. Ranks give few different `kind`s. Nodes come in the order of their lowest
    /// ranks, and end early if one of those has failed.
    pub fn take(&mut self, key: &str, kind: &str, value: &[u8]) -> Result<Summary> {
        let (rank, size) = (self.bootstrap.rank(), self.bootstrap.size());
        let (node_key, job_key) = (format!("{key}-node"), format!("{key}-job"));
        // A rank that fails still makes every fence.
        let mut done = self.bootstrap.put(key, &[kind.as_bytes(), b"\0", value].concat());
        self.bootstrap.fence(true)?;
        if self.on_node[0] == rank {
            let mut node: Summary = (vec![runs_of(self.on_node.iter().copied())], BTreeMap::new());
            let fetched = self.on_node.iter().try_for_each(|&rank| {
                fetch(self.bootstrap, rank, key)
                    .map(|(kind, value)| _ = node.1.entry(kind).or_insert((rank, value)))
            });
            done = done.and(fetched).and_then(|()| self.put(&node_key, &node));
        }
        self.bootstrap.fence(true)?;
        if rank == 0 {
            let (mut job, mut is_listed) = (Summary::default(), vec![false; size]);
            let mut lowest = 0;
            while lowest < size
                && let Ok((nodes, examples)) = self.get(lowest, &node_key)
            {
                let ranks = nodes.iter().flat_map(ranks_in).take_while(|&rank| rank < size);
                ranks.for_each(|rank| is_listed[rank] = true);
                lowest = (lowest + 1..size).find(|&rank| !is_listed[rank]).unwrap_or(size);
                job.0.extend(nodes);
                for (kind, example) in examples {
                    let known = job.1.entry(kind).or_insert_with(|| example.clone());
                    *known = example.min(std::mem::take(known));
                }
            }
            done = done.and(self.put(&job_key, &job));
        }
        done.and(self.bootstrap.fence(true))?;
        self.get(0, &job_key)
    }

    fn put(&mut self, key: &str, summary: &Summary) -> Result<()> {
        self.bootstrap.put(key, &postcard::to_allocvec(summary).map_err(malformed)?)
    }

    fn get(&mut self, rank: usize, key: &str) -> Result<Summary> {
        postcard::from_bytes(&self.bootstrap.get(rank, key)?).map_err(malformed)
    }
}

impl std::fmt::Debug for Census<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Census").finish_non_exhaustive()
    }
}

/// The kind and the value that `rank` gave to a census.
pub(super) fn fetch(bootstrap: &mut dyn Bootstrap, rank: usize, key: &str) -> Result<(String, Vec<u8>)> {
    let entry = bootstrap.get(rank, key)?;
    let mut parts = entry.splitn(2, |&byte| byte == 0).map(Vec::from);
    Ok((String::from_utf8_lossy(&parts.next().unwrap_or_default()).into(), parts.next().unwrap_or_default()))
}

pub(super) fn malformed(cause: impl std::fmt::Display) -> Error {
    Error::startup(format!(
        "the ranks' lists of who is on which node do not fit together: {cause}; see the other ranks' errors"
    ))
}
