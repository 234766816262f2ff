//! How the processes of a node find each other and come to share its memory, in two fences.

use std::os::fd::AsFd;

use super::handover::Invitation;
use super::{MOST_RANKS, Node};
use crate::bootstrap::Bootstrap;
use crate::error::list_ranks;
use crate::{Error, Result};

const KEY: &str = "unicomm-invitation";

/// Ranks of different versions may lay out shared memory differently.
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Joins this process to its node. Whoever binds the job's socket first hosts the node, and whoever
/// reaches that socket is on it, whatever the launcher believes.
pub(crate) fn meet(bootstrap: &mut dyn Bootstrap, ring_size: usize) -> Result<Node> {
    let (rank, size) = (bootstrap.rank(), bootstrap.size());
    if rank >= size || size > MOST_RANKS {
        return Err(Error::startup(format!(
            "{} says that this is rank {rank} of {size}; a rank must be below the size, and the size at most \
             {MOST_RANKS}",
            bootstrap.name()
        )));
    }
    if size == 1 {
        let node = Node::create(1, true)?;
        return node.sit(0, ring_size).map(|()| node);
    }

    let invitation = invite(bootstrap)?;
    let mut sit_and_fence = |node: &Node| node.sit(rank, ring_size).and_then(|()| bootstrap.fence(false));
    let failed = |cause| Error::system(format!("share memory between rank {rank} and the others"), cause);
    let node = match invitation.host().map_err(failed)? {
        Some(host) => {
            let node = Node::create(size, false)?;
            host.serve_during(node.file.as_fd(), || sit_and_fence(&node)).map_err(failed)??;
            node
        }
        None => {
            let node = Node::open(invitation.fetch().map_err(failed)?.into(), size, false)?;
            sit_and_fence(&node)?;
            node
        }
    };
    check_roster(&node, rank, ring_size).map(|()| node)
}

fn invite(bootstrap: &mut dyn Bootstrap) -> Result<Invitation> {
    if bootstrap.rank() == 0 {
        let invitation =
            Invitation::random().map_err(|cause| Error::system("make the job's secret", cause))?;
        bootstrap.put(KEY, &[bytemuck::bytes_of(&invitation), VERSION.as_bytes()].concat())?;
    }
    bootstrap.fence(true)?;
    let value = bootstrap.get(0, KEY)?;
    match value.split_at_checked(size_of::<Invitation>()) {
        Some((invitation, version)) if version == VERSION.as_bytes() => {
            Ok(bytemuck::pod_read_unaligned(invitation))
        }
        other => Err(Error::startup(format!(
            "rank {} has unicomm {VERSION} and rank 0 has {:?}; build all of a job's programs with one version",
            bootstrap.rank(),
            String::from_utf8_lossy(other.unwrap_or_default().1),
        ))),
    }
}

/// Every rank reads the same roster, so every rank comes to the same verdict.
fn check_roster(node: &Node, rank: usize, ring_size: usize) -> Result<()> {
    let elsewhere: Vec<usize> = (0..node.ranks).filter(|&peer| node.ring_size_of(peer).is_none()).collect();
    if !elsewhere.is_empty() {
        return Err(Error::startup(format!(
            "rank {rank} cannot share memory with {}, on another node or in another network namespace; this \
             version of unicomm runs a job on one node",
            list_ranks(&elsewhere)
        )));
    }
    let differs = |peer| Some((peer, node.ring_size_of(peer).filter(|&size| size != ring_size)?));
    match (0..node.ranks).find_map(differs) {
        None => Ok(()),
        Some((peer, theirs)) => Err(Error::setting(
            "UNICOMM_RING_SIZE",
            format!(
                "rank {rank} has {ring_size} bytes and rank {peer} has {theirs}; give all ranks the same value"
            ),
        )),
    }
}
