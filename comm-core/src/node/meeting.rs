//! How the processes of a node find each other and come to share its memory, in two fences.

use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, Weak};

use super::handover::{Host, Invitation};
use super::{MOST_RANKS, Node};
use crate::bootstrap::Bootstrap;
use crate::error::list_ranks;
use crate::job::lock;
use crate::{Error, Result};

const KEY: &str = "unicomm-invitation";

/// Ranks of different versions may lay out shared memory differently.
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Joins this process to its node. Whoever binds the job's socket first hosts the node, and whoever
/// reaches that socket is on it, whatever the launcher believes.
pub(crate) fn meet(bootstrap: &mut dyn Bootstrap, ring_size: usize) -> Result<Arc<Node>> {
    let (rank, size) = (bootstrap.rank(), bootstrap.size());
    if rank >= size || size > MOST_RANKS {
        return Err(Error::startup(format!(
            "{} says that this is rank {rank} of {size}; a rank must be below the size, and the size at most \
             {MOST_RANKS}",
            bootstrap.name()
        )));
    }
    if size == 1 {
        let node = Arc::new(Node::create(1)?);
        return node.sit(0, ring_size).map(|()| node);
    }

    let invitation = invite(bootstrap)?;
    let failed = |cause| Error::system(format!("share memory between rank {rank} and the others"), cause);
    let (node, host) = open_once(invitation, size, failed)?;
    let mut sit_and_fence = || node.sit(rank, ring_size).and_then(|()| bootstrap.fence(false));
    match host {
        Some(host) => host.serve_during(node.file.as_fd(), sit_and_fence).map_err(failed)??,
        None => sit_and_fence()?,
    }
    check_roster(&node, rank, ring_size).map(|()| node)
}

/// This process's one view of the job's node, and the socket to serve if this call has made it.
/// Ranks that are threads of one process share it, since a second descriptor would cost them their locks.
fn open_once(
    invitation: Invitation,
    size: usize,
    failed: impl Fn(io::Error) -> Error,
) -> Result<(Arc<Node>, Option<Host>)> {
    static OPEN: Mutex<Vec<(Invitation, Weak<Node>)>> = Mutex::new(Vec::new());
    let mut open = lock(&OPEN);
    open.retain(|(_, node)| node.strong_count() > 0);
    if let Some(node) =
        open.iter().filter(|(known, _)| *known == invitation).find_map(|(_, node)| node.upgrade())
    {
        return Ok((node, None));
    }
    let host = invitation.host().map_err(&failed)?;
    let node = Arc::new(match host {
        Some(_) => Node::create(size)?,
        None => Node::open(invitation.fetch().map_err(&failed)?.into(), size)?,
    });
    open.push((invitation, Arc::downgrade(&node)));
    Ok((node, host))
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
