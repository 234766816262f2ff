//! Sums up a value from every rank, and which ranks share a node, without any rank fetching from all.
//!
//! A node's lowest rank fetches from the ranks of its node, rank 0 from each of those, and every rank from rank 0.

use std::collections::BTreeMap;

use super::bootstrap::Bootstrap;
use crate::{Error, Result};

/// The ranks of a node, as runs of a first rank, a stride and a count. Launchers' layouts take one run or few.
pub(crate) type Runs = Vec<[u32; 3]>;

/// For each first byte that values have: the lowest rank with such a value, and its value.
pub type Examples = BTreeMap<Option<u8>, (usize, Vec<u8>)>;

/// `ranks` ascend.
pub(crate) fn runs_of(ranks: impl IntoIterator<Item = usize>) -> Runs {
    let mut runs = Runs::new();
    for rank in ranks.into_iter().map(|rank| rank as u32) {
        match runs.last_mut() {
            Some([first, stride, count @ 1]) => (*stride, *count) = (rank - *first, 2),
            Some([first, stride, count]) if rank == *first + *stride * *count => *count += 1,
            _ => runs.push([rank, 1, 1]),
        }
    }
    runs
}

pub(crate) fn ranks_in(runs: &Runs) -> impl Iterator<Item = usize> {
    runs.iter().flat_map(|run| (0..run[2] as usize).map(|step| run[0] as usize + step * run[1] as usize))
}

/// Collective, with three fences. `on_node` has the ranks of this one's node in ascending order, and `key` is put
/// with `value`. Nodes come in the order of their lowest ranks, and end early if one of those has failed.
pub fn census(
    bootstrap: &mut dyn Bootstrap,
    on_node: &[usize],
    key: &str,
    value: &[u8],
) -> Result<(Vec<Runs>, Examples)> {
    let (rank, size, node_key, job_key) =
        (bootstrap.rank(), bootstrap.size(), format!("{key}-node"), format!("{key}-job"));
    let put = |bootstrap: &mut dyn Bootstrap, key: &str, sum: (Vec<Runs>, Examples)| {
        bootstrap.put(key, &postcard::to_allocvec(&sum).map_err(malformed)?)
    };
    let get = |bootstrap: &mut dyn Bootstrap, rank, key: &str| {
        postcard::from_bytes::<(Vec<Runs>, Examples)>(&bootstrap.get(rank, key)?).map_err(malformed)
    };
    // A rank that fails still makes every fence.
    let mut done = bootstrap.put(key, value);
    bootstrap.fence(true)?;
    if on_node[0] == rank {
        let mut values = on_node
            .iter()
            .map(|&rank| bootstrap.get(rank, key).map(|value| (value.first().copied(), (rank, value))));
        let examples = values.try_fold(Examples::new(), |all, next| Ok(merge(all, [next?])));
        done = done.and(
            examples.and_then(|it| put(bootstrap, &node_key, (vec![runs_of(on_node.iter().copied())], it))),
        );
    }
    bootstrap.fence(true)?;
    if rank == 0 {
        let (mut nodes, mut examples, mut is_listed) = (Vec::new(), Examples::new(), vec![false; size]);
        for lowest in 0..size {
            if !is_listed[lowest] {
                let Ok((node, more)) = get(bootstrap, lowest, &node_key) else { break };
                node.iter()
                    .flat_map(ranks_in)
                    .take_while(|&rank| rank < size)
                    .for_each(|rank| is_listed[rank] = true);
                nodes.extend(node);
                examples = merge(examples, more);
            }
        }
        done = done.and(put(bootstrap, &job_key, (nodes, examples)));
    }
    done.and(bootstrap.fence(true))?;
    get(bootstrap, 0, &job_key)
}

fn merge(mut all: Examples, more: impl IntoIterator<Item = (Option<u8>, (usize, Vec<u8>))>) -> Examples {
    for (kind, example) in more {
        if all.get(&kind).is_none_or(|known| example < *known) {
            all.insert(kind, example);
        }
    }
    all
}

pub(crate) fn malformed(cause: impl std::fmt::Display) -> Error {
    Error::startup(format!(
        "the ranks' lists of who is on which node do not fit together: {cause}; see the other ranks' errors"
    ))
}
