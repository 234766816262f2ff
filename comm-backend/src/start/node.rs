//! How the processes of a node find each other and come to share its memory, in two fences.

use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, Weak};

use comm_core::internal::{Bootstrap, Host, Invitation, Node, Role, Settings, lock};
use comm_core::{Error, Result};

use super::job_header::JobHeader;

/// That leaves each rank 36 bits of the 56 in the name of a team or a window.
const MOST_IN_JOB: usize = 1 << 20;

/// Joins this process to its node. Whoever binds the job's socket first hosts the node, and whoever
/// reaches that socket is on it, whatever the launcher believes. A job of one rank has no job header.
///
/// The inner error is this rank's alone. It has made both fences, and has yet to tell the others.
pub(super) fn join_node(
    bootstrap: &mut dyn Bootstrap,
    settings: &Settings,
    made_up_node: u64,
) -> Result<(Result<Arc<Node>>, Option<JobHeader>)> {
    let (rank, size) = (bootstrap.rank(), bootstrap.size());
    if rank >= size || size > MOST_IN_JOB {
        return Err(Error::startup(format!(
            "{} says that this is rank {rank} of {size}; a rank must be below the size, and the size at most \
             {MOST_IN_JOB}",
            bootstrap.name()
        )));
    }
    if size == 1 {
        let node = Arc::new(Node::create(1)?);
        return node.register(0, settings).map(|()| (Ok(node), None));
    }

    let (header, is_readable) = JobHeader::publish(bootstrap, settings)?;
    let mut fenced = None;
    let node = is_readable.and_then(|()| {
        let (node, host) = open_once(header.invitation.on(made_up_node), rank, size)?;
        let mut register_and_fence =
            || fenced = Some(node.register(rank, settings).and_then(|()| bootstrap.fence(false)));
        match host.map(|host| host.serve_during(node.as_fd(), &mut register_and_fence)) {
            None => register_and_fence(),
            Some(Err(cause)) if node.ranks_here().count() < size => return Err(cannot_share(rank, cause)),
            Some(_) => {}
        }
        Ok(node)
    });
    match fenced.unwrap_or_else(|| bootstrap.fence(false)) {
        Ok(()) => Ok((node, Some(header))),
        Err(error) => Err(node.err().unwrap_or(error)),
    }
}

/// The ranks on this one's node, in ascending order, for a job that makes no team. Collective, with two fences.
pub fn ranks_on_this_node(bootstrap: &mut dyn Bootstrap, settings: &Settings) -> Result<Vec<usize>> {
    Ok(join_node(bootstrap, settings, 0)?.0?.ranks_here().collect())
}

/// This process's one view of the job's node, and the socket to serve if this call has made it.
/// Ranks that are threads of one process share it, since a second descriptor would cost them their locks.
fn open_once(invitation: Invitation, rank: usize, size: usize) -> Result<(Arc<Node>, Option<Host>)> {
    static OPEN: Mutex<Vec<(Invitation, Weak<Node>)>> = Mutex::new(Vec::new());
    let mut open = lock(&OPEN);
    open.retain(|(_, node)| node.strong_count() > 0);
    if let Some(node) = open.iter().filter(|it| it.0 == invitation).find_map(|(_, node)| node.upgrade()) {
        return Ok((node, None));
    }
    let (node, host) = match invitation.host_or_fetch().map_err(|cause| cannot_share(rank, cause))? {
        Role::Host(host) => (Arc::new(Node::create(size)?), Some(host)),
        Role::Guest(file) => (Arc::new(Node::open(file.into(), size)?), None),
    };
    open.push((invitation, Arc::downgrade(&node)));
    Ok((node, host))
}

fn cannot_share(rank: usize, cause: io::Error) -> Error {
    Error::system(format!("share memory between rank {rank} and the others"), cause)
}
